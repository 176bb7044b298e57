"""What the peers' interfaces have in common."""

import math
from typing import Any

import torch
from torch import Tensor

from warploom.core.arguments import Splits, Window
from warploom.core.checks import check_count, check_flag, check_indices, check_like, check_tensor
from warploom.core.layouts import deliver
from warploom.core.problem import FP8_DTYPES
from warploom.kernels.spec import MAX_SPLITS
from warploom.reference.merge import merge_attention


def refuse(**options: Any) -> None:
    """Each of these options must be None, False or 0: what it asks for otherwise, warploom lacks."""
    for name, value in options.items():
        if not (value is None or (isinstance(value, int) and not value)):
            raise NotImplementedError(f"warploom does not have {name}: leave it at its default")


def check_switches(**switches: Any) -> None:
    """These choose how the peer's kernels work, and change no result."""
    for name, value in switches.items():
        if value is not None:
            check_flag(name, value)


def check_metadata(scheduler_metadata: Any) -> None:
    """The peer's plan for its tiles. warploom's kernels make their own, on the device."""
    if not (scheduler_metadata is None or isinstance(scheduler_metadata, Tensor | tuple)):
        raise TypeError(
            "scheduler_metadata must be None or what get_scheduler_metadata returned, "
            f"not {type(scheduler_metadata).__name__}"
        )


def metadata(*lengths: Tensor | None) -> Tensor:
    """What `get_scheduler_metadata` returns. Servers copy it into a buffer, so it has one element."""
    device = next((x.device for x in lengths if isinstance(x, Tensor)), None)
    return torch.zeros(1, dtype=torch.int32, device=device)


def descales(k: Tensor, *given: Tensor | None) -> dict[str, Any]:
    """They say how FP8 values were stored, and FlashAttention-3 reads them for no other dtype.

    vLLM passes a checkpoint's own beside a 16-bit cache too, where applying them would be wrong.
    """
    named = {f"{name}_descale": x for name, x in zip("qkv", given, strict=True) if x is not None}
    for name, x in named.items():
        check_tensor(name, x)
    return named if isinstance(k, Tensor) and k.dtype in FP8_DTYPES else {}


def checked_table(table: Tensor | None, q: Tensor, name: str = "block_table") -> Tensor | None:
    """So that an error has the peer's name for it."""
    if table is not None:
        check_tensor("q", q)
        check_indices(name, table, q, "q", rank=2)
    return table


def keyless_as_positive(lse: Tensor) -> Tensor:
    """FlashAttention-2's LSE for a row that sees no key."""
    return lse.masked_fill(lse.isneginf(), math.inf)


def unpack(name: str, packed: Tensor, rank: int) -> tuple[Tensor, ...]:
    """`name` has a letter for each tensor in it."""
    check_tensor(name, packed)
    if packed.ndim != rank or packed.shape[-3] != len(name):
        rows = "batch, length" if rank == 5 else "tokens"
        raise ValueError(f"{name} must be ({rows}, {len(name)}, heads, dim), not {tuple(packed.shape)}")
    return packed.unbind(-3)


def splits(num_splits: int, k: Tensor, page_table: Tensor | None = None) -> Any:
    """The peers' default is 1, which must not take a training call to the serving kernels."""
    check_count("num_splits", num_splits)
    check_tensor("k", k)
    if num_splits > 1 or page_table is not None or k.dtype in FP8_DTYPES:
        return min(num_splits, MAX_SPLITS)
    return Splits.NEVER if num_splits == 1 else None


def window(window_size: Window) -> Window:
    """The peers take any negative side as unbounded."""
    if not isinstance(window_size, tuple | list):
        return window_size
    return tuple(-1 if isinstance(side, int) and side < 0 else side for side in window_size)


def combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    unused: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Merge splits whose LSEs have their heads last."""
    check_tensor("out_partial", out_partial)
    check_like("lse_partial", lse_partial, out_partial.shape[:-1], torch.float32, out_partial, "out_partial")
    if unused is not None:
        lse_partial = lse_partial.masked_fill(unused[..., None], -math.inf)
    merged, lse = merge_attention(out_partial, lse_partial.mT)
    if out is not None:
        check_like("out", out, merged.shape, out_dtype or out.dtype, merged, "out_partial")
    return deliver(merged.to(out_dtype or merged.dtype), out), lse.mT
