"""To FP8 and back. A value is its FP8 code times an fp32 scale, as in FBGEMM and FlashAttention-3."""

from typing import Literal, NamedTuple

import torch
from einops import reduce
from torch import Tensor
from torch.nn.functional import pad

from warploom.core.checks import (
    check_count,
    check_dtype,
    check_lengths,
    check_local,
    check_no_gradient,
    check_tensor,
)
from warploom.core.conditions import known
from warploom.core.problem import FP8_DTYPES
from warploom.core.sequences import spans_of

# The dtypes whose whole range an fp32 scale can reach.
UNQUANTIZED_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class _Rows(NamedTuple):
    """The sequence that each row of a dense or packed tensor belongs to."""

    batch: int
    sequence: Tensor | None  # (tokens,) if packed; `batch` for the rows after the last sequence
    unused: Tensor | None  # broadcasts to the tensor


def quantize_fp8(
    x: Tensor,
    dtype: torch.dtype = torch.float8_e4m3fn,
    *,
    per: Literal["tensor", "head", "row"] = "tensor",
    key_heads: int | None = None,
    cu_seqlens: Tensor | None = None,
    seqused: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return contiguous FP8 codes of x's shape, and their fp32 scale, which is finite and positive.

    The scale is () per tensor, (..., 1) per row, and (batch, key_heads) per head, as attention's descales
    are. For grouped queries, pass k's number of heads as `key_heads`. Rows that `cu_seqlens` and `seqused`
    leave out become 0. NaN stays NaN; inf stays inf in e5m2 and becomes NaN in e4m3. None affects a scale.
    """
    _check_values(x, UNQUANTIZED_DTYPES)
    check_dtype("dtype", dtype, FP8_DTYPES)
    check_no_gradient("quantize_fp8", x=x)
    if per not in ("tensor", "head", "row"):
        raise ValueError(f"per must be 'tensor', 'head' or 'row', not {per!r}")
    if key_heads is not None and per != "head":
        raise ValueError(f"key_heads is given, but per is {per!r}: only 'head' groups heads")
    rows = _locate_rows(x, cu_seqlens, seqused, per_head=per == "head")

    values = _without_unused(as_float(x).contiguous(), rows)
    largest = row_maxima(values.abs().nan_to_num_(0.0, 0.0))
    if per == "tensor":
        largest = pad(largest.flatten(), (1, 0)).amax()  # the 0 serves an empty tensor
    elif per == "head":
        largest = _head_maxima(largest, rows, x.shape[-2] if key_heads is None else key_heads)
    scale = scale_for(largest, torch.finfo(dtype).max)
    return _encode(values / (_spread(scale, x, rows) if per == "head" else scale), dtype), scale


def dequantize_fp8(
    x: Tensor,
    scale: Tensor,
    dtype: torch.dtype = torch.float32,
    *,
    cu_seqlens: Tensor | None = None,
    seqused: Tensor | None = None,
) -> Tensor:
    """Undo `quantize_fp8`. The scale's shape tells whether it is per tensor, per head or per row."""
    _check_values(x, FP8_DTYPES)
    check_tensor("scale", scale, x, "x")
    check_dtype("scale", scale.dtype, (torch.float32,))
    check_dtype("dtype", dtype, UNQUANTIZED_DTYPES)
    check_no_gradient("dequantize_fp8", x=x, scale=scale)
    per_head = scale.ndim == 2 and x.ndim > 2
    rows = _locate_rows(x, cu_seqlens, seqused, per_head)
    if per_head and scale.shape[0] == rows.batch and _divides(scale.shape[1], x.shape[-2]):
        scale = _spread(scale, x, rows)
    elif scale.ndim != 0 and (scale.ndim != x.ndim or scale.shape != (*x.shape[:-1], 1)):
        raise ValueError(
            f"scale has shape {tuple(scale.shape)}, but x of shape {tuple(x.shape)} takes () per tensor, "
            f"{(*x.shape[:-1], 1)} per row, or (batch, key heads) per head"
        )
    return _without_unused(x.float() * scale, rows).to(dtype).contiguous()


def as_float(x: Tensor) -> Tensor:
    """x in fp32. Quotients of a ZeroTensor would be ZeroTensors, which cannot be edited in place."""
    is_zero = not torch.compiler.is_compiling() and x._is_zerotensor()
    return torch.zeros(x.shape, dtype=torch.float32, device=x.device) if is_zero else x.float()


def row_maxima(magnitudes: Tensor) -> Tensor:
    """The largest entry of each row, as (..., 1): 0 for a row with no entry."""
    if magnitudes.ndim == 1 or known(magnitudes.shape[-1] == 0):  # a traced vector may turn out empty
        magnitudes = pad(magnitudes, (1, 0))
    return magnitudes.amax(-1, keepdim=True)


def scale_for(largest: Tensor, top_code: float) -> Tensor:
    """The scale that takes `largest` to `top_code`. Its floor avoids 0 / 0 and has a finite reciprocal."""
    return (largest / top_code).clamp_(min=torch.finfo(torch.float32).smallest_normal)


def _check_values(x: Tensor, dtypes: tuple[torch.dtype, ...]) -> None:
    check_tensor("x", x)
    check_dtype("x", x.dtype, dtypes)
    if x.ndim == 0:
        raise ValueError("x must have at least one dimension, not be a scalar")


def _locate_rows(x: Tensor, cu_seqlens: Tensor | None, seqused: Tensor | None, per_head: bool) -> _Rows:
    packed, ragged = cu_seqlens is not None, cu_seqlens is not None or seqused is not None
    if (per_head or ragged) and x.ndim != (3 if packed else 4):
        raise ValueError(
            f"x has shape {tuple(x.shape)}, but lengths and scales per head need "
            "(batch, length, heads, dim), or (tokens, heads, dim) with cu_seqlens"
        )
    batch, lengths = check_lengths("x", x, cu_seqlens, seqused)
    if not ragged:
        return _Rows(batch, None, None)
    check_local("x", x)
    _, start, length = spans_of(x, lengths, batch)
    position = torch.arange(x.shape[-3], device=x.device)
    if not packed:
        return _Rows(batch, None, (position >= length[:, None])[..., None, None])
    sequence = torch.searchsorted(start + length, position, right=True)
    unused = (sequence == batch) | (position < pad(start, (0, 1))[sequence])
    return _Rows(batch, sequence, unused[:, None, None])


def _without_unused(values: Tensor, rows: _Rows) -> Tensor:
    return values if rows.unused is None else values.masked_fill(rows.unused, 0)


def _divides(key_heads: int, heads: int) -> bool:
    return key_heads > 0 and heads > 0 and heads % key_heads == 0


def _head_maxima(per_row: Tensor, rows: _Rows, key_heads: int) -> Tensor:
    """From (..., heads, 1) to (batch, key heads)."""
    heads = per_row.shape[-2]
    key_heads = check_count("key_heads", key_heads)
    if not _divides(key_heads, heads):
        raise ValueError(f"x has {heads} heads, which is not a positive multiple of key_heads, {key_heads}")
    per_row = reduce(per_row, "... (key_head group) 1 -> ... key_head", "max", key_head=key_heads)
    if rows.sequence is None:
        return pad(per_row, (0, 0, 1, 0)).amax(1)  # the 0 serves a length of 0
    maxima = per_row.new_zeros(rows.batch + 1, key_heads)
    return maxima.scatter_reduce_(0, rows.sequence[:, None].expand_as(per_row), per_row, "amax")[:-1]


def _spread(scale: Tensor, x: Tensor, rows: _Rows) -> Tensor:
    """From (batch, key heads) to a shape that broadcasts to x."""
    per_head = scale.repeat_interleave(x.shape[-2] // scale.shape[1], dim=1)[..., None]
    if rows.sequence is None:
        return per_head[:, None]
    return pad(per_head, (0, 0, 0, 0, 0, 1), value=1.0)[rows.sequence]


def _encode(scaled: Tensor, dtype: torch.dtype) -> Tensor:
    # The largest value can pass the top code only by fp32's rounding, which the cast rounds away.
    # But e4m3 has no inf, and the cast would hide one as 448.
    if dtype == torch.float8_e4m3fn:
        scaled = scaled.nan_to_num_(torch.nan, torch.nan, torch.nan)
    return scaled.to(dtype)
