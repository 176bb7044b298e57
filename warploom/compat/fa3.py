"""FlashAttention-3's interface, for `flash_attn_interface`."""

from typing import Any

import torch
from torch import Tensor

from warploom.compat import _calls
from warploom.compat._fa3_passes import _flash_attn_backward, _flash_attn_forward, with_buffers, with_lse
from warploom.compat._shared import (
    check_metadata,
    check_switches,
    combine,
    descales,
    metadata,
    splits,
    unpack,
    window,
)
from warploom.core.arguments import Window
from warploom.core.checks import check_count, check_hint, check_tensor

__all__ = [
    "_flash_attn_backward",
    "_flash_attn_forward",
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Returns `out`, or `(out, lse)` with `return_attn_probs`."""
    check_switches(pack_gqa=pack_gqa)
    result = _calls.attend(
        q,
        k,
        v,
        None,
        None,
        qv=qv,
        attention_chunk=attention_chunk,
        window_size=window(window_size),
        softmax_scale=softmax_scale,
        causal=causal,
        **descales(k, q_descale, k_descale, v_descale),
        softcap=softcap,
        sm_margin=sm_margin,
        num_splits=splits(num_splits, k),
        deterministic=deterministic,
        return_lse=return_attn_probs,
    )
    return with_lse(result[0], result[1], k) if return_attn_probs else result


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`qkv` is (batch, length, 3, heads, dim), or has the heads of q, k and v in turn on one axis."""
    check_tensor("qkv", qkv)
    heads = None if num_heads_q is None else check_count("num_heads_q", num_heads_q)
    if heads is not None and qkv.ndim == 4:
        others = qkv.shape[2] - heads
        if others <= 0 or others % 2:
            raise ValueError(
                f"num_heads_q is {heads}, so k and v cannot share the rest of qkv's {qkv.shape[2]} heads"
            )
        q, k, v = qkv[:, :, :heads], *qkv[:, :, heads:].chunk(2, 2)
    else:
        q, k, v = unpack("qkv", qkv, 5)
    scales = q_descale, k_descale, v_descale
    return flash_attn_func(
        *(q, k, v, softmax_scale, causal, None, *scales, window_size, attention_chunk, softcap),
        deterministic=deterministic,
        sm_margin=sm_margin,
        return_attn_probs=return_attn_probs,
    )


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """q, k and v are (tokens, heads, dim)."""
    check_switches(pack_gqa=pack_gqa)
    result = _calls.attend(
        q,
        k,
        v,
        cu_seqlens_q,
        cu_seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        seqused_q=seqused_q,
        seqused_k=seqused_k,
        qv=qv,
        attention_chunk=attention_chunk,
        window_size=window(window_size),
        softmax_scale=softmax_scale,
        causal=causal,
        **descales(k, q_descale, k_descale, v_descale),
        softcap=softcap,
        sm_margin=sm_margin,
        num_splits=splits(num_splits, k),
        deterministic=deterministic,
        return_lse=return_attn_probs,
    )
    return with_lse(result[0], result[1], k) if return_attn_probs else result


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Appends k and v in place. After the LSE come the two buffers of the splits, which are empty."""
    check_switches(pack_gqa=pack_gqa)
    check_metadata(scheduler_metadata)
    check_hint("max_seqlen_q", max_seqlen_q)
    out, lse = _calls.attend_to_cache(
        *(q, k_cache, v_cache, k, v),
        cache_seqlens=cache_seqlens,
        cache_batch_idx=cache_batch_idx,
        cache_leftpad=cache_leftpad,
        page_table=page_table,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k_new=cu_seqlens_k_new,
        num_splits=num_splits,
        rotary_cos=rotary_cos,
        rotary_sin=rotary_sin,
        rotary_interleaved=rotary_interleaved,
        rotary_seqlens=rotary_seqlens,
        return_lse=True,
        qv=qv,
        attention_chunk=attention_chunk,
        window_size=window(window_size),
        softmax_scale=softmax_scale,
        causal=causal,
        **descales(k_cache, q_descale, k_descale, v_descale),
        softcap=softcap,
        sm_margin=sm_margin,
    )
    return with_buffers(out, lse, k_cache) if return_softmax_lse else out


def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """The LSEs, given and returned, have their heads last."""
    return combine(out_partial, lse_partial, out, out_dtype)


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """A token to pass as `scheduler_metadata`. The kernels plan their work themselves, at each call."""
    return metadata(cache_seqlens, cu_seqlens_q)
