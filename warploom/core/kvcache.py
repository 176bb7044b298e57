"""The arguments of a call on a KV cache: their checks, and the page table and lengths that they come to."""

from collections import defaultdict
from collections.abc import Hashable
from itertools import permutations
from typing import Any

import torch
from torch import Tensor

from warploom.core.arguments import problem_for
from warploom.core.buffers import check_apart, check_editable, check_writable
from warploom.core.checks import (
    check_count,
    check_indices,
    check_like,
    check_local,
    check_tensor,
    checks_values,
)
from warploom.core.conditions import has_memory
from warploom.core.layouts import is_mappable, span
from warploom.core.new_rows import New
from warploom.core.problem import UNSPLIT, Problem
from warploom.core.sequences import diagonal_offsets, locate

OPTIONS = "cache_seqlens", "cache_batch_idx", "cache_leftpad"  # that only a call on a cache has
Spans = tuple[tuple[int, int], ...]
_APART: dict[Hashable, Spans] = {}
_MOST_CACHES = 4096


def check_cache(q: Tensor, k_cache: Tensor, v_cache: Tensor, cu_seqlens_q: Tensor | None) -> int:
    """Returns the batch size."""
    check_local("q", q)
    for name, cache in ("k_cache", k_cache), ("v_cache", v_cache):
        check_tensor(name, cache, q)
        if cache.ndim != 4:
            raise ValueError(f"{name} must be (batch or pages, rows, heads, dim), not {tuple(cache.shape)}")
    check_like("v_cache", v_cache, (*k_cache.shape[:3], v_cache.shape[3]), k_cache.dtype, k_cache, "k_cache")
    if q.ndim != (4 if cu_seqlens_q is None else 3):
        raise ValueError(
            f"q must be (batch, length, heads, dim), or packed with cu_seqlens_q, not {tuple(q.shape)}"
        )
    if k_cache.shape[3] != q.shape[-1]:
        raise ValueError(f"k_cache has head dim {k_cache.shape[3]}, but q has {q.shape[-1]}")
    if cu_seqlens_q is None:
        return q.shape[0]
    check_indices("cu_seqlens_q", cu_seqlens_q, q, "q")
    return max(cu_seqlens_q.shape[0] - 1, 0)


def table_for(
    q: Tensor, k_cache: Tensor, batch: int, page_table: Tensor | None, entries: Tensor | None
) -> Tensor | None:
    """The page table for this batch. An entry of a cache without pages is one long page."""
    if page_table is not None:
        check_indices("page_table", page_table, q, "q", rank=2)
    name, count = ("k_cache", k_cache.shape[0]) if page_table is None else ("page_table", page_table.shape[0])
    if entries is None:
        if count < batch or (count > batch and page_table is not None):
            raise ValueError(f"q has a batch of {batch}, but {name} has a batch of {count}")
        return page_table
    check_like("cache_batch_idx", entries, (batch,), torch.int32, q)
    if checks_values(q):
        for index, entry in enumerate(entries.tolist()):
            if not 0 <= entry < count:
                raise ValueError(f"cache_batch_idx[{index}] is {entry}, but {name} has a batch of {count}")
    if page_table is None:
        return entries[:, None]
    if batch and not count:
        raise ValueError("page_table has no rows for cache_batch_idx to choose from")
    inside = entries.clamp(0, count - 1)
    return page_table[inside].masked_fill((inside != entries)[:, None], -1)


def check_seqlens(q: Tensor, batch: int, capacity: int, cache_seqlens: Any) -> int | Tensor | None:
    if isinstance(cache_seqlens, Tensor):
        check_like("cache_seqlens", cache_seqlens, (batch,), torch.int32, q)
    elif (
        cache_seqlens is not None
        and (cache_seqlens := check_count("cache_seqlens", cache_seqlens)) > capacity
    ):
        raise ValueError(f"cache_seqlens is {cache_seqlens}, but the cache holds {capacity} rows")
    return cache_seqlens  # type: ignore[no-any-return]


def check_leftpad(problem: Problem, leftpad: Tensor, before: int | Tensor | None) -> Problem:
    """The problem with its left pads. `before` is the rows in use, of which they are the first."""
    check_like("cache_leftpad", leftpad, (problem.batch,), torch.int32, problem.q)
    if problem.splits is None or problem.splits == UNSPLIT:
        raise ValueError("cache_leftpad is given without num_splits, but only a call on a cache takes it")
    if checks_values(problem.q):
        used = torch.as_tensor(problem.key_rows if before is None else before).expand(leftpad.shape).tolist()
        for index, (pad, rows) in enumerate(zip(leftpad.tolist(), used, strict=True)):
            if not 0 <= pad <= rows:
                raise ValueError(f"cache_leftpad[{index}] is {pad}, but that sequence has {rows} rows in use")
    return problem._replace(leftpad=leftpad.contiguous())


def problem_of_step(
    function: str, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]
) -> tuple[Problem, int | Tensor | None]:
    """As `flash_attn_with_kvcache` makes it, for a step that appends nothing. Also its `cache_seqlens`."""
    seqlens, entries, leftpad = (options.pop(name, None) for name in OPTIONS)
    for name in options.keys() & {"cu_seqlens_k", "seqused_q", "seqused_k"}:
        raise TypeError(f"{function}() got {name} with a cache's arguments, but no call takes both")
    batch = check_cache(q, k, v, options.get("cu_seqlens_q"))
    table = options["page_table"] = table_for(q, k, batch, options.get("page_table"), entries)
    if table is None and k.shape[0] > batch:
        k, v = k[:batch], v[:batch]
    used = check_seqlens(q, batch, k.shape[1] * (1 if table is None else table.shape[1]), seqlens)
    options["seqused_k"] = q.new_full((batch,), used, dtype=torch.int32) if isinstance(used, int) else used
    if options.get("num_splits") is None:
        options["num_splits"] = 0
    problem = problem_for(function, q, k, v, options, is_cache=True)
    return problem if leftpad is None else check_leftpad(problem, leftpad, used), used


def check_fits(cache_seqlens: Any, lengths: Tensor, capacity: int) -> None:
    given = torch.as_tensor(cache_seqlens).expand(lengths.shape).tolist()
    for index, (before, after) in enumerate(zip(given, lengths.tolist(), strict=True)):
        if before < 0 or max(before, after) > capacity:
            raise ValueError(
                f"cache_seqlens[{index}] is {before}: with any new rows it must lie in [0, {capacity}]"
            )


def check_unshared(problem: Problem, before: Tensor, name: str) -> None:
    """Opt-in: a slot that takes a new row must have no other use. `name` is what chose the pages."""
    table, size = problem.page_table, problem.k.shape[1]
    if table is None:
        return
    sequences = locate(problem)
    queries, start = sequences.queries.length, sequences.keys.start
    after = start + sequences.keys.length
    # A page that lies outside a sequence's window may have been freed and given out again.
    offset = start + diagonal_offsets(problem, sequences)
    first = start if problem.left is None else start.maximum(offset - problem.left)
    last = after if problem.right is None else after.minimum(offset + queries + problem.right)
    bounds = torch.stack([before.long(), after, first, last * (queries > 0)], -1)
    # For each entry of the table, the rows of its page that are written, and those that are read.
    origins = torch.arange(table.shape[1], device=table.device) * size
    rows = (bounds[:, None] - origins[:, None]).clamp(0, size)
    writes, reads = rows[..., 0] < rows[..., 1], rows[..., 2] < rows[..., 3]
    at_risk = (writes | reads) & torch.isin(table, table[writes])
    users = defaultdict(list)
    for page, (sequence, _), spans in zip(
        table[at_risk].tolist(), at_risk.nonzero().tolist(), rows[at_risk].tolist(), strict=True
    ):
        users[page].append((sequence, spans))
    for page, entries in users.items():
        for (writer, (begin, stop, _, _)), (other, spans) in permutations(entries, 2):
            for verb, (low, high) in ("appends to", spans[:2]), ("reads", spans[2:]):
                if max(begin, low) < min(stop, high):
                    raise ValueError(
                        f"{name} makes sequence {writer} append to k_cache[{page}, {max(begin, low)}], which "
                        f"sequence {other} also {verb}: copy what is shared before appending to it"
                    )


def check_writes(problem: Problem, new: New, out: Tensor | None) -> None:
    for name, cache in ("k_cache", problem.k), ("v_cache", problem.v):
        check_writable(name, cache)
        check_editable(name, cache)
        check_apart(**{name: cache}, out=out)
    # A latent cache's values are the leading dims of its keys. Then both writes agree.
    is_latent = _coincide(problem.k, problem.v) and _coincide(new.k, new.v)
    if not (is_latent and not new.rotary and problem.descales.k is problem.descales.v):
        check_apart(k_cache=problem.k, v_cache=problem.v)


def spans_to_write(problem: Problem, new: New, out: Tensor | None) -> Spans | None:
    """`check_writes` for plain tensors. Returns the caches' memory, or None if a kernel cannot write them.

    A server passes the same caches at every step, so what follows from their layout is remembered.
    """
    k, v = problem.k, problem.v
    key = k.data_ptr(), v.data_ptr(), k.shape, v.shape, k.stride(), v.stride(), k.dtype, k.is_cuda
    if (spans := _APART.get(key)) and out is None:
        if not torch.is_inference_mode_enabled():
            check_editable("k_cache", k)
            check_editable("v_cache", v)
        return spans
    check_writes(problem, new, out)
    spans = (span(k), span(v)) if is_mappable(k) and is_mappable(v) else None
    if spans and not _coincide(k, v):
        if len(_APART) > _MOST_CACHES:
            _APART.clear()
        _APART[key] = spans
    return spans


def _coincide(a: Tensor, b: Tensor) -> bool:
    if a is b:
        return True
    return has_memory(a) and has_memory(b) and a.data_ptr() == b.data_ptr() and a.stride() == b.stride()
