"""Attention on a cache of keys and values. docs/serving.md gives its meaning in full."""

from typing import Any

import torch
from torch import Tensor

from warploom.core.arguments import (
    NO_WINDOW,
    Scale,
    Tiling,
    Window,
    autocast_dtype,
    cast_like,
    make_problem,
)
from warploom.core.buffers import check_apart, check_editable, check_writable
from warploom.core.checks import (
    check_count,
    check_flag,
    check_indices,
    check_like,
    check_local,
    check_no_gradient,
    check_tensor,
    checks_values,
)
from warploom.core.conditions import has_memory, is_traced, known
from warploom.core.problem import Lengths, Problem
from warploom.interface.attention import attend, check_out
from warploom.interface.targets import target_of
from warploom.reference.append import Rotary, check_new, check_rotary, locate_tokens, plan_append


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
    softmax_scale: Scale = None,
    causal: bool = False,
    bottom_right: bool = True,
    window_size: Window = NO_WINDOW,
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
    if not (cache_seqlens is None or isinstance(cache_seqlens, Tensor)):
        cache_seqlens = check_count("cache_seqlens", cache_seqlens)
    lengths = before = _lengths(q, batch, capacity, cache_seqlens)
    if k is not None or v is not None:
        if k is None or v is None or before is None:
            raise ValueError("to append to the cache, give all of k, v and cache_seqlens")
        if autocast_dtype(q) is not None:
            k, v = cast_like(k, k_cache), cast_like(v, v_cache)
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
    if lengths is not None and checks_values(q):
        _check_fits(cache_seqlens, lengths, capacity)
    problem = make_problem(
        q,
        k_cache,
        v_cache,
        cu_seqlens_q,
        seqused_k=lengths,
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
        is_cache=True,
    )
    rotary = check_rotary(q, k, rotary_cos, rotary_sin, rotary_interleaved)
    check_no_gradient(
        "flash_attn_with_kvcache",
        q=q,
        k=k,
        v=v,
        k_cache=k_cache,
        v_cache=v_cache,
        learnable_sink=learnable_sink,
    )
    if k is None or v is None or before is None or lengths is None:
        return attend(_for_kernels(problem, cache_seqlens), False, return_lse, out)

    check_flag("return_lse", return_lse)
    _check_writes(problem, k, v, rotary, out)
    is_known_to_fit = isinstance(cache_seqlens, int) and k.ndim == 4
    if not is_known_to_fit and _overflow_moves_queries(problem):
        problem = problem._replace(dropped=(lengths - capacity).clamp(min=0))
    if rotary:
        check_no_gradient("flash_attn_with_kvcache", rotary_cos=rotary_cos, rotary_sin=rotary_sin)
        k = rotary.apply(k, before[tokens.sequence] + tokens.offset)
        moves = problem.left is not None or problem.right is not None
        problem = problem._replace(q=_rotate_queries(problem.q, problem.q_lengths, rotary, before, moves))
    writes = plan_append(k_cache, v_cache, k, v, tokens, before, table, problem.descales)
    try:
        for write in writes:
            write.cache[write.slots] = write.new
        return attend(_for_kernels(problem, cache_seqlens, k.shape[-3]), False, return_lse, out)
    except BaseException:  # not all can be checked beforehand: a kernel may fail to load, or memory run out
        for write in writes:
            write.cache[write.slots] = write.old
        raise


def _check_writes(problem: Problem, k: Tensor, v: Tensor, rotary: Rotary | None, out: Tensor | None) -> None:
    if out is not None:
        check_out(problem, out)
    for name, cache in ("k_cache", problem.k), ("v_cache", problem.v):
        check_writable(name, cache)
        check_editable(name, cache)
        check_apart(**{name: cache}, out=out)
    # A latent cache's values are the leading dims of its keys. Then both writes agree.
    is_latent = _coincide(problem.k, problem.v) and _coincide(k, v)
    if not (is_latent and rotary is None and problem.descales.k is problem.descales.v):
        check_apart(k_cache=problem.k, v_cache=problem.v)


def _coincide(a: Tensor, b: Tensor) -> bool:
    if a is b:
        return True
    return has_memory(a) and has_memory(b) and a.data_ptr() == b.data_ptr() and a.stride() == b.stride()


def _for_kernels(problem: Problem, cache_seqlens: int | Tensor | None, new_rows: int = 0) -> Problem:
    """No kernel reads fp32. Under autocast they get the rows in use, if the host knows which those are."""
    if problem.cast_to is None or problem.k.dtype != torch.float32 or problem.page_table is not None:
        return problem
    if not isinstance(cache_seqlens, int) or is_traced(problem.q) or target_of(problem.q) is None:
        return problem
    k, v = (x[:, : cache_seqlens + new_rows].to(problem.cast_to) for x in (problem.k, problem.v))
    return problem._replace(q=problem.q.to(problem.cast_to), k=k, v=v, cast_to=None)


def _check_cache(q: Tensor, k_cache: Tensor, v_cache: Tensor, cu_seqlens_q: Tensor | None) -> int:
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
    if batch and not count:
        raise ValueError("page_table has no rows for cache_batch_idx to choose from")
    inside = entries.clamp(0, count - 1)
    return page_table[inside].masked_fill((inside != entries)[:, None], -1)


def _lengths(q: Tensor, batch: int, capacity: int, cache_seqlens: int | Tensor | None) -> Tensor | None:
    if isinstance(cache_seqlens, Tensor):
        check_like("cache_seqlens", cache_seqlens, (batch,), torch.int32, q)
        return cache_seqlens
    if cache_seqlens is None:
        return None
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
