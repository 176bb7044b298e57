"""Attention on a cache of keys and values. docs/serving.md gives its meaning in full."""

from typing import Any

import torch
from torch import Tensor

from warploom.interface import dispatch
from warploom.interface.append import Rotary, append, check_new, check_rotary, locate_tokens
from warploom.interface.arguments import Tiling, Window, make_problem
from warploom.interface.attention import attend, check_out
from warploom.interface.checks import (
    check_count,
    check_flag,
    check_indices,
    check_like,
    check_no_gradient,
    check_tensor,
    checks_values,
)
from warploom.interface.conditions import is_traced, known
from warploom.interface.problem import Lengths, Problem


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    *,
    cache_seqlens: int | Tensor | None = None,
    page_table: Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    num_splits: int | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    rotary_interleaved: bool = True,
    softmax_scale: float | None = None,
    causal: bool = False,
    bottom_right: bool = True,
    window_size: Window = (-1, -1),
    softcap: float | None = 0.0,
    alibi_slopes: Tensor | None = None,
    learnable_sink: Tensor | None = None,
    return_lse: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    out: Tensor | None = None,
    config: Tiling = None,
) -> Any:
    """Write k and v into the cache after each sequence's `cache_seqlens` rows, and attend to all of them.

    The caches are (batch, capacity, heads, dim), or (pages, page size, heads, dim) with a `page_table`.
    `cache_seqlens` is left as it is. Rows that do not fit are dropped. There is no backward.
    """
    batch = _check_cache(q, k_cache, v_cache, cu_seqlens_q)
    table = _table(q, k_cache, batch, page_table, cache_batch_idx)
    if table is None and k_cache.shape[0] > batch:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]
    capacity = k_cache.shape[1] * (1 if table is None else table.shape[1])
    lengths = before = _lengths(q, batch, capacity, cache_seqlens)
    if k is not None or v is not None:
        if k is None or v is None or before is None:
            raise ValueError("to append to the cache, give all of k, v and cache_seqlens")
        offsets = cu_seqlens_q if cu_seqlens_k_new is None else cu_seqlens_k_new
        tokens = locate_tokens(k, check_new(k, v, k_cache, v_cache, offsets, batch), batch)
        if isinstance(cache_seqlens, int) and k.ndim == 4 and cache_seqlens + k.shape[1] > capacity:
            raise ValueError(
                f"cache_seqlens is {cache_seqlens}, which leaves no room for k in {capacity} rows"
            )
        before = before.clamp(0, capacity)
        lengths = before + tokens.counts
    elif cu_seqlens_k_new is not None:
        raise ValueError("cu_seqlens_k_new is given, but k is not")
    if checks_values(q) and lengths is not None:
        _check_fits(cache_seqlens, lengths, capacity)
    problem = make_problem(
        *(q, k_cache, v_cache, cu_seqlens_q, None, None, lengths),
        page_table=table,
        num_splits=0 if num_splits is None else num_splits,
        softmax_scale=softmax_scale,
        causal=causal,
        bottom_right=bottom_right,
        window_size=window_size,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        learnable_sink=learnable_sink,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        config=config,
    )
    tensors = {
        "q": q,
        "k": k,
        "v": v,
        "k_cache": k_cache,
        "v_cache": v_cache,
        "learnable_sink": learnable_sink,
    }
    check_no_gradient("flash_attn_with_kvcache", **tensors)
    rotary = check_rotary(q, k, rotary_cos, rotary_sin, rotary_interleaved)
    if k is None or v is None or before is None:
        return attend(problem, False, return_lse, out)

    # A call that is going to fail must do so before it writes.
    check_flag("return_lse", return_lse)
    if out is not None:
        check_out(problem, out)
    if not is_traced(q) and (target := dispatch.route(problem)):
        dispatch.spec_for("forward", problem, target.arch)
    if lengths is not None and _overflow_moves_queries(problem):
        problem = problem._replace(dropped=(lengths - capacity).clamp(min=0))
    if rotary:
        k = rotary.apply(k, before[tokens.sequence] + tokens.offset)
        moves = problem.left is not None or problem.right is not None
        problem = problem._replace(q=_rotate_queries(problem.q, problem.q_lengths, rotary, before, moves))
    append(k_cache, v_cache, k, v, tokens, before, table, problem.descales)
    return attend(problem, False, return_lse, out)


def _check_cache(q: Tensor, k_cache: Tensor, v_cache: Tensor, cu_seqlens_q: Tensor | None) -> int:
    """Returns the batch size."""
    check_tensor("q", q)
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


def _table(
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
    inside = entries.clamp(0, count - 1)
    return page_table[inside].masked_fill((inside != entries)[:, None], -1)


def _lengths(q: Tensor, batch: int, capacity: int, cache_seqlens: int | Tensor | None) -> Tensor | None:
    if isinstance(cache_seqlens, Tensor):
        check_like("cache_seqlens", cache_seqlens, (batch,), torch.int32, q)
        return cache_seqlens
    if cache_seqlens is None:
        return None
    check_count("cache_seqlens", cache_seqlens)
    if cache_seqlens > capacity:
        raise ValueError(f"cache_seqlens is {cache_seqlens}, but the cache holds {capacity} rows")
    return torch.full((batch,), cache_seqlens, dtype=torch.int32, device=q.device)


def _check_fits(cache_seqlens: Any, lengths: Tensor, capacity: int) -> None:
    given = torch.as_tensor(cache_seqlens).expand(lengths.shape).tolist()
    for index, (before, after) in enumerate(zip(given, lengths.tolist(), strict=True)):
        if before < 0 or max(before, after) > capacity:
            raise ValueError(
                f"cache_seqlens[{index}] is {before}: with any new rows it must lie in [0, {capacity}]"
            )


def _overflow_moves_queries(problem: Problem) -> bool:
    """Whether the offset matters. A lone causal query sees every key wherever it stands."""
    if not problem.bottom_right:
        return False
    is_alone = problem.q.ndim == 4 and known(problem.q.shape[1] == 1)
    is_placed = problem.left is not None or problem.alibi_slopes is not None
    return is_placed or (problem.right is not None and not is_alone)


def _rotate_queries(q: Tensor, lengths: Lengths, rotary: Rotary, before: Tensor, moves: bool) -> Tensor:
    """With no mask, all of a sequence's queries stand where its first new key does, as in FlashAttention."""
    tokens = locate_tokens(q, lengths, len(before))
    return rotary.apply(q, before[tokens.sequence] + tokens.offset * int(moves))
