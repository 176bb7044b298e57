"""The two calls of SGLang's own fork of FlashAttention-3, which adds sinks, `out` and paged varlen calls."""

from typing import Any

from torch import Tensor

from warploom.compat import _calls
from warploom.compat._fa3_passes import with_buffers
from warploom.compat._shared import (
    check_metadata,
    check_switches,
    checked_table,
    descales,
    refuse,
    splits,
    window,
)
from warploom.core.arguments import Window
from warploom.core.checks import check_flag, check_hint, check_tensor

__all__ = ["flash_attn_varlen_func", "flash_attn_with_kvcache"]


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    page_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int | None = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    only_qv: bool = False,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
) -> Any:
    """Returns `out`, or with the LSE what FlashAttention-3's cache call returns."""
    _check(pack_gqa, sinks)
    if _is_latent_alone(only_qv, qv) and qv is not None:
        q, k, qv, k_descale = qv, v, None, v_descale
    out, lse = _calls.attend(
        *(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k),
        seqused_q=seqused_q,
        seqused_k=seqused_k,
        page_table=checked_table(page_table, q, "page_table"),
        num_splits=splits(num_splits, v, page_table),
        **_options(softmax_scale, causal, window_size, attention_chunk, softcap, sm_margin, sinks, out),
        **descales(v, q_descale, k_descale, v_descale),
        qv=qv,
    )
    return with_buffers(out, lse, v) if return_softmax_lse else out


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
    attention_chunk: int | None = None,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    only_qv: bool = False,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
) -> Any:
    """Appends k and v in place."""
    _check(pack_gqa, sinks)
    if _is_latent_alone(only_qv, qv) and qv is not None:
        refuse(**{"rotary_cos beside only_qv": rotary_cos})
        q, k_cache, k, qv, k_descale = qv, v_cache, v, None, v_descale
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
        **_options(softmax_scale, causal, window_size, attention_chunk, softcap, sm_margin, sinks, out),
        **descales(v_cache, q_descale, k_descale, v_descale),
        qv=qv,
    )
    return with_buffers(out, lse, v_cache) if return_softmax_lse else out


def _is_latent_alone(only_qv: bool, qv: Tensor | None) -> bool:
    """Then the scores are qv's with v, and neither q nor k is read."""
    if check_flag("only_qv", only_qv) and qv is None:
        raise ValueError("only_qv is True, but qv is not given")
    return only_qv


def _check(pack_gqa: bool | None, sinks: Tensor | None) -> None:
    check_switches(pack_gqa=pack_gqa)
    if sinks is not None:
        check_tensor("sinks", sinks)


def _options(
    scale: float | None,
    causal: bool,
    window_size: Window,
    chunk: int | None,
    softcap: float,
    sm_margin: int,
    sinks: Tensor | None,
    out: Tensor | None,
) -> dict[str, Any]:
    mask = {"causal": causal, "window_size": window(window_size), "attention_chunk": chunk}
    scores = {"softmax_scale": scale, "softcap": softcap, "learnable_sink": sinks}
    return {**mask, **scores, "sm_margin": sm_margin, "out": out, "return_lse": True}
