"""The interface of FBGEMM's and MSLK's `cutlass_blackwell_fmha`."""

from torch import Tensor

from warploom.compat._shared import refuse, window
from warploom.core.arguments import Window
from warploom.integrations import precision
from warploom.interface import attention

__all__ = ["cutlass_blackwell_fmha_func"]


def cutlass_blackwell_fmha_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seq_len_q: int | None = None,
    max_seq_len_k: int | None = None,
    seqlen_kv: Tensor | None = None,
    page_table: Tensor | None = None,
    seqlen_k: int | None = None,
    window_size: Window = (-1, -1),
    bottom_right: bool = True,
    deterministic: bool = False,
) -> Tensor:
    """Dense or packed. A single query is a call like any other: it is scaled, merged and differentiable."""
    refuse(seqlen_k=seqlen_k)
    out: Tensor = attention.flash_attn_varlen_func(
        q,
        k,
        v,
        cu_seqlens_q,
        cu_seqlens_k,
        max_seq_len_q,
        max_seq_len_k,
        seqused_k=seqlen_kv,
        window_size=window(window_size),
        softmax_scale=softmax_scale,
        causal=causal,
        bottom_right=bottom_right,
        deterministic=deterministic,
        **precision.switched(q, k, v, page_table=page_table),
    )
    return out
