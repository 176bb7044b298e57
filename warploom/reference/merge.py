"""Joins attention over separate sets of keys into attention over them all."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from warploom.core.checks import check_tensor

Parts = Sequence[Tensor] | Tensor


def merge_attention(outs: Parts, lses: Parts) -> tuple[Tensor, Tensor]:
    """Return (out, lse) over all the parts' keys, differentiable in both arguments.

    The parts are listed, or stacked on a first axis, and laid out as the attention calls return them.
    A row whose LSE is infinite, of either sign, saw no key: whatever its `out` holds has no effect.
    Sums are in fp32 or wider, and `out` has the widest dtype of its parts.
    """
    outs, lses = _listed("outs", outs), _listed("lses", lses)
    _check_parts(outs, lses)
    dtype = outs[0].dtype
    for part in outs[1:]:
        dtype = torch.promote_types(dtype, part.dtype)
    logits = torch.stack(lses)
    logits = logits.to(torch.promote_types(torch.promote_types(dtype, logits.dtype), torch.float32))

    empty = logits.isinf()
    keyless = empty.all(0)
    # A softmax of nothing but -inf would put NaN in the gradients.
    logits = logits.masked_fill(empty, -math.inf).masked_fill(keyless, 0)
    # The backward of `weights[index]` would fill a tensor of all the parts for each of them.
    weights, empty = logits.softmax(0).mT[..., None].unbind(), empty.mT[..., None]
    out = outs[0].masked_fill(empty[0], 0) * weights[0]
    for index in range(1, len(outs)):
        out = out + outs[index].masked_fill(empty[index], 0) * weights[index]
    return out.to(dtype).contiguous(), logits.logsumexp(0).masked_fill(keyless, -math.inf)


def _listed(name: str, parts: Parts) -> list[Tensor]:
    if isinstance(parts, Tensor) and parts.ndim:
        return list(parts.unbind())
    if not isinstance(parts, list | tuple):
        raise TypeError(f"{name} must be a list of tensors, or a stack of them, not {type(parts).__name__}")
    return list(parts)


def _check_parts(outs: list[Tensor], lses: list[Tensor]) -> None:
    if not outs or len(outs) != len(lses):
        raise ValueError(
            f"outs has {len(outs)} parts and lses has {len(lses)}: both need the same, at least 1"
        )
    check_tensor("outs[0]", outs[0])
    shape = tuple(outs[0].shape)
    if len(shape) not in (3, 4):
        raise ValueError(f"outs[0] must be (batch, length, heads, dim) or (tokens, heads, dim), not {shape}")
    for name, parts, expected in ("outs", outs, shape), ("lses", lses, (*shape[:-3], shape[-2], shape[-3])):
        for index, part in enumerate(parts):
            check_tensor(f"{name}[{index}]", part, outs[0], "outs[0]")
            if not part.is_floating_point():
                raise TypeError(f"{name}[{index}] must be a floating-point tensor, not {part.dtype}")
            if part.shape != expected:
                raise ValueError(f"{name}[{index}] must have shape {expected}, not {tuple(part.shape)}")
