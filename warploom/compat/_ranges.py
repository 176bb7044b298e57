"""The peers' further masks, as `key_ranges`. None reads a length on the host."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from warploom.core import kvcache
from warploom.core.arguments import make_problem
from warploom.core.checks import check_indices, check_lengths, check_like, check_tensor
from warploom.core.problem import Lengths
from warploom.core.sequences import locate, spans_of
from warploom.reference.append import locate_tokens

_LENGTHS = "cu_seqlens_q", "cu_seqlens_k", "seqused_q", "seqused_k", "page_table"
_NO_END = torch.iinfo(torch.int32).max


class Rows(NamedTuple):
    """Where each query stands. The tensors have q's shape, less the heads and dims."""

    batch: int
    sequence: Tensor
    from_end: Tensor  # -1 for its sequence's last query
    len_k: Tensor
    is_used: Tensor

    @property
    def position(self) -> Tensor:
        """Among the keys, with the last query at the last key."""
        return self.len_k + self.from_end

    def spread(self, name: str, per_sequence: Tensor, dtypes: tuple[torch.dtype, ...] = ()) -> Tensor:
        """Check an argument with an entry for each sequence, and give each query its own."""
        check_tensor(name, per_sequence, self.sequence)
        dtype = per_sequence.dtype if per_sequence.dtype in dtypes else torch.int32
        check_like(name, per_sequence, (self.batch,), dtype, self.sequence)
        return per_sequence[self.sequence] if self.batch else self.sequence


def rows_of(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Rows:
    """`options` has any of the call's `_LENGTHS`."""
    with torch.no_grad():
        problem = make_problem(q, k, v, **{name: options.get(name) for name in _LENGTHS})  # type: ignore[arg-type]
    return locate_rows(q, problem.q_lengths, problem.batch, locate(problem).keys.length)


def rows_in_cache(q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None, options: Any) -> Rows:
    """The same for a call on a cache, after any append."""
    cu_q, table, leftpad = map(options.get, ("cu_seqlens_q", "page_table", "cache_leftpad"))
    batch = kvcache.check_cache(q, k_cache, v_cache, cu_q)
    if table is not None:
        check_indices("page_table", table, q, "q", rank=2)
    capacity = k_cache.shape[1] * (1 if table is None else table.shape[1])
    before = kvcache.check_seqlens(q, batch, capacity, options.get("cache_seqlens"))
    len_k = q.new_zeros(batch, dtype=torch.int64).add(capacity if before is None else before)
    len_k = len_k.clamp(0, capacity)
    if k is not None:
        check_tensor("k", k, q)
        offsets = cu_q if (own := options.get("cu_seqlens_k_new")) is None else own
        if k.ndim == 4:
            len_k = len_k + k.shape[1]
        elif k.ndim == 3 and offsets is not None:  # or else the call itself refuses k
            check_like("cu_seqlens_k_new", offsets, (batch + 1,), torch.int32, q)
            len_k = len_k + spans_of(k, Lengths(offsets), batch).length
    if leftpad is not None:
        check_like("cache_leftpad", leftpad, (batch,), torch.int32, q)
        len_k = (len_k - leftpad.clamp(min=0)).clamp(min=0)
    return locate_rows(q, Lengths(cu_q), batch, len_k)


def locate_rows(q: Tensor, lengths: Lengths, batch: int, len_k: Tensor) -> Rows:
    shape = q.shape[:-2]
    if batch == 0:
        zeros = q.new_zeros(shape, dtype=torch.int64)
        return Rows(0, zeros, zeros, zeros, zeros.bool())
    tokens = locate_tokens(q, lengths, batch)
    sequence = tokens.sequence.view(shape)
    from_end = tokens.offset.view(shape) - spans_of(q, lengths, batch).length[sequence]
    return Rows(batch, sequence, from_end, len_k[sequence], tokens.used.view(shape) & (from_end < 0))


def between(start: Tensor, end: Tensor) -> Tensor:
    return torch.stack([start, end], -1).clamp(0, _NO_END).int()[..., None, :]


def from_chunks(rows: Rows, size: int) -> Tensor:
    """A query sees the chunk of keys in which it stands."""
    start = rows.position // size * size
    return between(start, start + size)


def from_leftpad(q: Tensor, k: Tensor, v: Tensor, lengths: dict[str, Any], leftpad_k: Tensor) -> Tensor:
    rows = rows_of(q, k, v, lengths)
    return between(rows.spread("leftpad_k", leftpad_k), rows.len_k)


def unused_rows(out_partial: Tensor, cu_seqlens: Tensor | None, seqused: Tensor | None) -> Tensor:
    """Of a stack of results, the rows that lie in no sequence."""
    if out_partial.ndim != (5 if cu_seqlens is None else 4) or not len(out_partial):
        raise ValueError(
            "out_partial must be (splits, batch, length, heads, dim), or packed with cu_seqlens, "
            f"not {tuple(out_partial.shape)}"
        )
    first = out_partial[0]
    batch, lengths = check_lengths("out_partial", first, cu_seqlens, seqused)
    return ~locate_rows(first, lengths, batch, first.new_zeros(batch)).is_used
