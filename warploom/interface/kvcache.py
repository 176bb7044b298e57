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
from warploom.core.checks import (
    check_count,
    check_flag,
    check_no_gradient,
    checks_values,
)
from warploom.core.conditions import is_traced
from warploom.core.kvcache import (
    check_cache,
    check_fits,
    check_unshared,
    check_writes,
    lengths_for,
    overflow_moves_queries,
    table_for,
)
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
    sm_margin: int = 0,
) -> Any:
    """Write k and v into the cache after each sequence's `cache_seqlens` rows, and attend to all of them.

    The caches are (batch, capacity, heads, dim), or (pages, page size, heads, dim) with a `page_table`.
    `cache_seqlens` is left as it is. Rows that do not fit are dropped. There is no backward.
    Sequences may share rows, but not one that the call writes. Only WARPLOOM_CHECK_LENGTHS=1 checks that.
    """
    batch = check_cache(q, k_cache, v_cache, cu_seqlens_q)
    table = table_for(q, k_cache, batch, page_table, cache_batch_idx)
    if table is None and k_cache.shape[0] > batch:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]
    capacity = k_cache.shape[1] * (1 if table is None else table.shape[1])
    if not (cache_seqlens is None or isinstance(cache_seqlens, Tensor)):
        cache_seqlens = check_count("cache_seqlens", cache_seqlens)
    lengths = before = lengths_for(q, batch, capacity, cache_seqlens)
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
        check_fits(cache_seqlens, lengths, capacity)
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
        sm_margin=sm_margin,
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
    if out is not None:
        check_out(problem, out)
    check_writes(problem, k, v, rotary is not None, out)
    if checks_values(q):
        names = ("page_table", page_table), ("cache_batch_idx", cache_batch_idx)
        check_unshared(problem, before, " with ".join(name for name, x in names if x is not None))
    is_known_to_fit = isinstance(cache_seqlens, int) and k.ndim == 4
    if not is_known_to_fit and overflow_moves_queries(problem):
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


def _for_kernels(problem: Problem, cache_seqlens: int | Tensor | None, new_rows: int = 0) -> Problem:
    """No kernel reads fp32. Under autocast they get the rows in use, if the host knows which those are."""
    if problem.cast_to is None or problem.k.dtype != torch.float32 or problem.page_table is not None:
        return problem
    if not isinstance(cache_seqlens, int) or is_traced(problem.q) or target_of(problem.q) is None:
        return problem
    k, v = (x[:, : cache_seqlens + new_rows].to(problem.cast_to) for x in (problem.k, problem.v))
    return problem._replace(q=problem.q.to(problem.cast_to), k=k, v=v, cast_to=None)


def _rotate_queries(q: Tensor, lengths: Lengths, rotary: Rotary, before: Tensor, moves: bool) -> Tensor:
    """With no mask, all of a sequence's queries stand where its first new key does, as in FlashAttention."""
    tokens = locate_tokens(q, lengths, before.shape[0])
    return rotary.apply(q, before[tokens.sequence] + tokens.offset * int(moves))
