"""New rows for a cache: their places, their rotary embedding, and the write. None waits for a device."""

from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor

from warploom.core.checks import check_flag, check_float, check_like, check_tensor
from warploom.core.problem import FP8_DTYPES, Descales, Lengths
from warploom.core.sequences import spans_of


class Tokens(NamedTuple):
    """The rows of a dense or packed tensor, one after another."""

    sequence: Tensor
    offset: Tensor  # in the sequence
    used: Tensor
    counts: Tensor  # int32, for each sequence


def locate_tokens(x: Tensor, lengths: Lengths, batch: int) -> Tokens:
    total = x.shape[0] * x.shape[1] if x.ndim == 4 else x.shape[0]  # `torch.jit.trace` fixes a len or numel
    index = torch.arange(total if batch else 0, device=x.device)
    if lengths.offsets is None:
        rows = x.shape[1]
        counts = torch.full((batch,), rows, dtype=torch.int32, device=x.device)
        return Tokens(index // max(rows, 1), index % max(rows, 1), index >= 0, counts)
    spans = spans_of(x, lengths, batch)
    sequence = (torch.searchsorted(spans.start.contiguous(), index, right=True) - 1).clamp(min=0)
    offset = index - spans.start[sequence]
    return Tokens(sequence, offset, (offset >= 0) & (offset < spans.length[sequence]), spans.length.int())


def check_new(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, offsets: Tensor | None, batch: int
) -> Lengths:
    """k and v are dense, or packed by `offsets`. An FP8 cache also takes them in any wider type."""
    check_tensor("k", k, k_cache, "k_cache")
    if k.ndim != 4 and (k.ndim != 3 or offsets is None):
        raise ValueError(
            f"k must be (batch, length, heads, dim), or packed with cu_seqlens_k_new, not {tuple(k.shape)}"
        )
    rows = (batch, k.shape[1]) if k.ndim == 4 else (k.shape[0],)
    for name, new, cache in ("k", k, k_cache), ("v", v, v_cache):
        check_tensor(name, new, cache, f"{name}_cache")
        is_quantized = cache.dtype in FP8_DTYPES and new.is_floating_point() and new.dtype not in FP8_DTYPES
        dtype = new.dtype if is_quantized else cache.dtype
        check_like(name, new, (*rows, *cache.shape[2:]), dtype, cache, f"{name}_cache")
    if k.ndim == 4 or offsets is None:
        return Lengths()
    check_like("cu_seqlens_k_new", offsets, (batch + 1,), torch.int32, k_cache, "k_cache")
    return Lengths(offsets)


class Rotary(NamedTuple):
    cos: Tensor  # (positions, pairs)
    sin: Tensor
    interleaved: bool  # a pair is two adjacent dims, or else one from each half

    def apply(self, x: Tensor, positions: Tensor) -> Tensor:
        """`positions` has one for each row. A row past the end of the tables becomes NaN."""
        inside, pairs = positions.clamp(0, self.cos.shape[0] - 1), self.cos.shape[1]
        dtype = torch.promote_types(x.dtype, torch.float32)
        cos = self.cos[inside].to(dtype).masked_fill((positions > inside)[:, None], torch.nan)
        cos, sin = (each.view(*x.shape[:-2], 1, pairs) for each in (cos, self.sin[inside].to(dtype)))
        dims = "(pair two)" if self.interleaved else "(two pair)"
        a, b = rearrange(x[..., : 2 * pairs].to(dtype), f"... {dims} -> two ... pair", two=2)
        turned = rearrange([a * cos - b * sin, a * sin + b * cos], f"two ... pair -> ... {dims}")
        return torch.cat([turned.to(x.dtype), x[..., 2 * pairs :]], -1)


def check_rotary(
    q: Tensor, k: Tensor | None, cos: Tensor | None, sin: Tensor | None, interleaved: bool
) -> Rotary | None:
    interleaved = check_flag("rotary_interleaved", interleaved)
    if cos is None and sin is None:
        return None
    if cos is None or sin is None or k is None:
        raise ValueError("a rotary embedding needs all of rotary_cos, rotary_sin and new keys k")
    check_tensor("rotary_cos", cos, q)
    if cos.ndim != 2 or len(cos) == 0 or 2 * cos.shape[1] > q.shape[-1]:
        raise ValueError(
            f"rotary_cos must be (positions, at most {q.shape[-1] // 2}), not {tuple(cos.shape)}"
        )
    check_float("rotary_cos", cos, cos.shape, q)
    check_float("rotary_sin", sin, cos.shape, q)
    for name, x in ("q", q), ("k", k):
        if x.dtype in FP8_DTYPES:
            raise TypeError(f"{name} is {x.dtype}: apply a rotary embedding before quantizing")
    return Rotary(cos, sin, interleaved)


class Write(NamedTuple):
    """`cache[slots] = new` appends, and `cache[slots] = old` undoes that."""

    cache: Tensor
    slots: tuple[Tensor, Tensor]
    new: Tensor
    old: Tensor


def plan_append(
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor,
    v: Tensor,
    tokens: Tokens,
    lengths: Tensor,
    table: Tensor | None,
    descales: Descales,
) -> list[Write]:
    """A row with no room, or with a bad page id, is left out. k and v may be views of the caches."""
    pages, size = k_cache.shape[:2]
    columns = 1 if table is None else table.shape[1]
    if not (len(tokens.used) and pages and size and columns):
        return []
    position = lengths[tokens.sequence] + tokens.offset
    inside = position.clamp(0, size * columns - 1)
    page = tokens.sequence if table is None else table[tokens.sequence, inside // size]
    fits = tokens.used & (position == inside) & (page >= 0) & (page < pages)
    # To leave rows out, the host would have to count them. So each repeats the write of one that fits.
    # If none fits, all write back what they find.
    source = torch.where(fits, torch.arange(fits.shape[0], device=fits.device), fits.int().argmax())
    slots = page[source].clamp(0, pages - 1), inside[source] % size
    writes, any_fits = [], fits.any()
    for new, cache, descale in (k, k_cache, descales.k), (v, v_cache, descales.v):
        rows = new.flatten(0, -3)
        if rows.dtype != cache.dtype:
            rows = _quantize(rows, cache.dtype, None if descale is None else descale[tokens.sequence])
        old = cache[slots]
        writes.append(Write(cache, slots, _select(any_fits, rows[source], old), old))
    return writes


def _select(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    if a.dtype not in FP8_DTYPES:
        return torch.where(condition, a, b)
    return torch.where(condition, a.view(torch.uint8), b.view(torch.uint8)).view(
        a.dtype
    )  # Inductor needs that


def _quantize(rows: Tensor, dtype: torch.dtype, descale: Tensor | None) -> Tensor:
    """A value too large for its descale saturates. One that is not finite stays so."""
    scaled, top = (
        rows.float() if descale is None else rows.float() / descale[..., None],
        torch.finfo(dtype).max,
    )
    return torch.where(rows.isfinite(), scaled.clamp(-top, top), torch.nan).to(dtype)
