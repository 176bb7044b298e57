"""Between padded and packed batches. The names and argument order are flash-attention's."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from warploom.core.checks import check_count, check_like, check_local, check_tensor
from warploom.core.conditions import require
from warploom.reference.offsets import complete_cumsum


def unpad_input(x: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Pack the rows of x, (batch, length, ...), at which `mask`, (batch, length), is not zero.

    Returns the rows as (tokens, ...), their int64 indices into batch * length, int32 `cu_seqlens`, and the
    longest length as a tensor. The number of tokens depends on the mask, so this waits for the device once.
    """
    check_local("x", x)
    check_tensor("mask", mask, x, "x")
    if mask.is_floating_point() or mask.is_complex():
        raise TypeError(
            f"mask must be bool or integer, not {mask.dtype}: an additive mask means the opposite"
        )
    if mask.ndim != 2 or mask.shape != x.shape[:2]:
        raise ValueError(
            f"mask must be (batch, length) and x (batch, length, ...), "
            f"not {tuple(mask.shape)} and {tuple(x.shape)}"
        )
    kept = mask != 0
    lengths = kept.sum(1, dtype=torch.int32)
    indices = kept.flatten().nonzero()[:, 0]
    longest = pad(lengths, (1, 0)).amax()  # the 0 serves an empty batch
    return x.flatten(0, 1).index_select(0, indices), indices, complete_cumsum(lengths), longest


def pad_input(x: Tensor, indices: Tensor, batch: int, length: int | Tensor) -> Tensor:
    """Undo `unpad_input`: spread x, (tokens, ...), over (batch, length, ...), with zeros elsewhere.

    `length` is the mask's. The longest length that `unpad_input` returns is that only if some row is full.
    """
    check_local("x", x)
    if x.ndim == 0:
        raise ValueError("x must be (tokens, ...), not a scalar")
    check_like("indices", indices, x.shape[:1], torch.int64, x, "x")
    batch = check_count("batch", batch)
    length = check_count("length", length.cpu() if isinstance(length, Tensor) else length)
    require(indices >= 0, "indices must not be negative")
    indices = indices.clamp(min=0)  # torch reads the memory of indices, even if that is not their values
    rows = x.new_zeros(batch * length, *x.shape[1:]).index_put_((indices,), x)
    return rows.view(batch, length, *x.shape[1:])
