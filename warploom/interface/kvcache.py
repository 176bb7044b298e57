"""Attention on a cache of keys and values. docs/serving.md gives its meaning in full."""

from typing import Any

import torch
from torch import Tensor

from warploom.core import kvcache
from warploom.core.arguments import NO_WINDOW, Scale, Tiling, Window, make_problem
from warploom.core.checks import check_flag, check_no_gradient, checks_values
from warploom.core.conditions import is_traced
from warploom.core.extras import check_listed_keys
from warploom.core.new_rows import check_new, check_rotary
from warploom.core.problem import Problem
from warploom.interface.append import append_and_attend
from warploom.interface.attention import attend, check_out, returned
from warploom.interface.targets import target_of
from warploom.reference import append as reference

_NAME = "flash_attn_with_kvcache"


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
    cache_leftpad: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    num_splits: int | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    rotary_interleaved: bool = True,
    rotary_seqlens: Tensor | None = None,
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
    key_ranges: Tensor | None = None,
    draft_mask: Tensor | None = None,
    return_max_logit: bool = False,
    qv: Tensor | None = None,
    key_indices: Tensor | None = None,
) -> Any:
    """Write k and v into the cache after each sequence's `cache_seqlens` rows, and attend to all of them.

    The caches are (batch, capacity, heads, dim), or (pages, page size, heads, dim) with a `page_table`.
    `cache_seqlens` is left as it is. Rows that do not fit are dropped. There is no backward.
    Sequences may share rows, but not one that the call writes. Only WARPLOOM_CHECK_LENGTHS=1 checks that.
    """
    batch = kvcache.check_cache(q, k_cache, v_cache, cu_seqlens_q)
    table = kvcache.table_for(q, k_cache, batch, page_table, cache_batch_idx)
    if table is None and k_cache.shape[0] > batch:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]
    capacity = k_cache.shape[1] * (1 if table is None else table.shape[1])
    before = kvcache.check_seqlens(q, batch, capacity, cache_seqlens)
    rotary = check_rotary(q, k, batch, rotary_cos, rotary_sin, rotary_interleaved, rotary_seqlens)
    new, lengths, checks = None, before if isinstance(before, Tensor) else None, checks_values(q)
    if k is not None or v is not None:
        offsets = cu_seqlens_q if cu_seqlens_k_new is None else cu_seqlens_k_new
        new = check_new(q, (k_cache, v_cache), k, v, offsets, before, batch, capacity, rotary)
        if checks:  # or else the append works them out
            used, lengths, _ = reference.lengths_around(new, batch, capacity)
    elif cu_seqlens_k_new is not None:
        raise ValueError("cu_seqlens_k_new is given, but k is not")
    elif not (before is None or isinstance(before, Tensor)):
        lengths = torch.full((batch,), before, dtype=torch.int32, device=q.device)
    if lengths is not None and checks:
        kvcache.check_fits(before, lengths, capacity)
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
        key_ranges=key_ranges,
        draft_mask=draft_mask,
        return_max_logit=return_max_logit,
        qv=qv,
        key_indices=key_indices,
        is_cache=True,
    )
    if cache_leftpad is not None:
        problem = kvcache.check_leftpad(problem, cache_leftpad, before)
    if checks:
        check_listed_keys(problem)
    check_no_gradient(_NAME, q=q, k=k, v=v, k_cache=k_cache, v_cache=v_cache, learnable_sink=learnable_sink)
    if new is None:
        return attend(for_kernels(problem, before), False, return_lse, out)

    return_lse = check_flag("return_lse", return_lse)
    if out is not None:
        check_out(problem, out)
    if checks:
        reference.check_positions(problem, new, used)
        names = ("page_table", page_table), ("cache_batch_idx", cache_batch_idx)
        kvcache.check_unshared(problem, used, " with ".join(name for name, x in names if x is not None))
    if results := append_and_attend(problem, new, out):
        return returned(problem, results, return_lse, out)
    kvcache.check_writes(problem, new, out)
    problem, writes = reference.prepare(problem, new)
    try:
        for write in writes:
            write.cache[write.slots] = write.new
        return attend(for_kernels(problem, before, new.k.shape[-3]), False, return_lse, out)
    except BaseException:  # not all can be checked beforehand: a kernel may fail to load, or memory run out
        for write in writes:
            write.cache[write.slots] = write.old
        raise


def for_kernels(problem: Problem, cache_seqlens: int | Tensor | None, new_rows: int = 0) -> Problem:
    """No kernel reads fp32. Under autocast they get the rows in use, if the host knows which those are."""
    if problem.cast_to is None or problem.k.dtype != torch.float32 or problem.page_table is not None:
        return problem
    if not isinstance(cache_seqlens, int) or is_traced(problem.q) or target_of(problem.q) is None:
        return problem
    k, v = (x[:, : cache_seqlens + new_rows].to(problem.cast_to) for x in (problem.k, problem.v))
    if problem.extras is not None and (qv := problem.extras.qv) is not None:
        problem = problem._replace(extras=problem.extras._replace(qv=qv.to(problem.cast_to)))
    return problem._replace(q=problem.q.to(problem.cast_to), k=k, v=v, cast_to=None)
