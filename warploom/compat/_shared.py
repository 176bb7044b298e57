"""What the peers' interfaces have in common."""

from typing import Any

import torch
from torch import Tensor

from warploom.interface.attention import flash_attn_varlen_func
from warploom.interface.checks import Window, check_like, check_no_gradient, check_tensor, make_problem
from warploom.interface.conditions import require
from warploom.interface.layouts import deliver
from warploom.interface.merge import merge_attention


def refuse(**options: Any) -> None:
    """Each of these options must be None, False or 0: what it asks for otherwise, warploom lacks."""
    for name, value in options.items():
        if not (value is None or (isinstance(value, int) and not value)):
            raise NotImplementedError(f"warploom does not have {name}: leave it at its default")


def refuse_splits(num_splits: int) -> None:
    """0 leaves the choice to the library, which then does not split."""
    if num_splits not in (0, 1):
        raise NotImplementedError(f"num_splits is {num_splits}, and warploom does not split: pass 0 or 1")


def window(window_size: Window) -> Window:
    """The peers take any negative side as unbounded."""
    if not isinstance(window_size, tuple | list):
        return window_size
    return tuple(-1 if isinstance(side, int) and side < 0 else side for side in window_size)


def combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None, out_dtype: torch.dtype | None
) -> tuple[Tensor, Tensor]:
    """Merge splits whose LSEs have their heads last."""
    check_tensor("out_partial", out_partial)
    check_like("lse_partial", lse_partial, out_partial.shape[:-1], torch.float32, out_partial, "out_partial")
    merged, lse = merge_attention(out_partial, lse_partial.mT)
    if out is not None:
        check_like("out", out, merged.shape, out_dtype or out.dtype, merged, "out_partial")
    return deliver(merged.to(out_dtype or merged.dtype), out), lse.mT


def attend_to_cache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    cache_seqlens: int | Tensor | None,
    cache_batch_idx: Tensor | None,
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: int | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """Append k and v to a (batch, length, heads, dim) cache in place, and attend to its used rows."""
    check_tensor("q", q)
    for name, cache in ("k_cache", k_cache), ("v_cache", v_cache):
        check_tensor(name, cache, q)
        if cache.ndim != 4:
            raise ValueError(f"{name} must be (batch, length, heads, dim), not {tuple(cache.shape)}")
    batch = q.shape[0] if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1
    if isinstance(cache_seqlens, int):
        cache_seqlens = torch.full((batch,), cache_seqlens, dtype=torch.int32, device=q.device)
    for name, vector in ("cache_seqlens", cache_seqlens), ("cache_batch_idx", cache_batch_idx):
        if vector is not None:
            check_like(name, vector, (batch,), torch.int32, q)
    entries = slice(batch) if cache_batch_idx is None else cache_batch_idx
    for name, new in ("k", k), ("v", v):
        if new is not None:
            check_tensor(name, new, q)
    check_no_gradient("flash_attn_with_kvcache", q=q, k=k, v=v, k_cache=k_cache, v_cache=v_cache)
    if k is not None or v is not None:
        if k is None or v is None or cache_seqlens is None:
            raise ValueError("to append to the cache, give all of k, v and cache_seqlens")
        make_problem(q, k, v, cu_seqlens_q, **options)  # a bad call must fail before it writes
        _append(k_cache, v_cache, k, v, cache_seqlens, cache_batch_idx)
        cache_seqlens = cache_seqlens + k.shape[1]
    operands = q, k_cache[entries], v_cache[entries]
    out, lse = flash_attn_varlen_func(
        *operands, cu_seqlens_q, None, max_seqlen_q, seqused_k=cache_seqlens, return_lse=True, **options
    )
    return out, lse


def _append(
    k_cache: Tensor, v_cache: Tensor, k: Tensor, v: Tensor, used: Tensor, entries: Tensor | None
) -> None:
    for name, new, cache in ("k", k, k_cache), ("v", v, v_cache):
        check_like(name, new, (len(used), k.shape[1], *cache.shape[2:]), cache.dtype, cache, f"{name}_cache")
    fits = (used >= 0) & (used <= k_cache.shape[1] - k.shape[1])
    require(fits, "cache_seqlens is negative, or leaves no room in k_cache for k")
    entries = torch.arange(len(used), device=k.device) if entries is None else entries
    rows = used[:, None] + torch.arange(k.shape[1], device=k.device)
    k_cache[entries[:, None], rows], v_cache[entries[:, None], rows] = k, v
