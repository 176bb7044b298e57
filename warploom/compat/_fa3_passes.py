"""FlashAttention-3's private passes, which TransformerEngine and Megatron call."""

from typing import Any

from torch import Tensor

from warploom.compat import _calls
from warploom.compat._shared import check_metadata, check_switches, descales, splits, window
from warploom.core.checks import check_flag, check_hint
from warploom.integrations import precision
from warploom.interface.passes import flash_attn_backward

Results = tuple[Tensor, Tensor, Tensor, Tensor]


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    qv: Tensor | None = None,
    out_: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    page_table: Tensor | None = None,
    kv_batch_idx: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    seqlens_rotary: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Results:
    """Any of the public calls. Returns out, the LSE, and the two buffers of the splits, which are empty."""
    check_switches(pack_gqa=pack_gqa)
    check_metadata(scheduler_metadata)
    check_hint("max_seqlen_q", max_seqlen_q)
    check_hint("max_seqlen_k", max_seqlen_k)
    options: dict[str, Any] = {
        "qv": qv,
        "out": out_,
        "page_table": page_table,
        "softmax_scale": softmax_scale,
        "causal": causal,
        "window_size": window((window_size_left, window_size_right)),
        "attention_chunk": attention_chunk,
        "softcap": softcap,
        "sm_margin": sm_margin,
        "return_lse": True,
        **descales(k, q_descale, k_descale, v_descale),
    }
    of_a_cache = {
        "cu_seqlens_k_new": cu_seqlens_k_new,
        "cache_batch_idx": kv_batch_idx,
        "cache_leftpad": leftpad_k,
        "rotary_cos": rotary_cos,
        "rotary_sin": rotary_sin,
        "rotary_seqlens": seqlens_rotary,
    }
    if all(x is None for x in (k_new, v_new, *of_a_cache.values())):
        check_flag("rotary_interleaved", rotary_interleaved)
        options |= {"seqused_q": seqused_q, "seqused_k": seqused_k}
        options["num_splits"] = splits(num_splits, k, page_table)
        out, lse = _calls.attend(q, k, v, cu_seqlens_q, cu_seqlens_k, **options)
        return with_buffers(out, lse, k)
    for name, given in ("cu_seqlens_k", cu_seqlens_k), ("seqused_q", seqused_q):
        if given is not None:
            raise NotImplementedError(
                f"warploom does not have {name} beside k_new, kv_batch_idx, leftpad_k or a rotary embedding"
            )
    options |= {"cu_seqlens_q": cu_seqlens_q, "cache_seqlens": seqused_k, "num_splits": num_splits}
    options |= {**of_a_cache, "rotary_interleaved": rotary_interleaved}
    out, lse = _calls.attend_to_cache(q, k, v, k_new, v_new, **options)
    return with_buffers(out, lse, k)


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    sequed_q: Tensor | None = None,  # the peer's spelling
    sequed_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    deterministic: bool = False,
    sm_margin: int = 0,
) -> Tensor:
    """Writes dq, dk and dv. The result is empty: the peer's is a scratch buffer of its kernel."""
    check_hint("max_seqlen_q", max_seqlen_q)
    check_hint("max_seqlen_k", max_seqlen_k)
    precision.cannot_apply(precision.PRIVATE_PASSES)
    flash_attn_backward(
        *(dout, q, k, v, out, softmax_lse),
        dq=dq,
        dk=dk,
        dv=dv,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        seqused_q=sequed_q,
        seqused_k=sequed_k,
        softmax_scale=softmax_scale,
        causal=check_flag("is_causal", is_causal),
        window_size=window((window_size_left, window_size_right)),
        softcap=softcap,
        deterministic=deterministic,
        sm_margin=sm_margin,
    )
    return softmax_lse.new_empty(0)


def with_lse(out: Tensor, lse: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """A keyless row's LSE is -inf, but +inf if k itself is empty."""
    return out, lse if k.numel() else -lse


def with_buffers(out: Tensor, lse: Tensor, k: Tensor) -> Results:
    return *with_lse(out, lse, k), lse.new_empty(0), lse.new_empty(0)
