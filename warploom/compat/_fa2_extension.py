"""The one function of `flash_attn_2_cuda` that a caller imports: TransformerEngine fails without it."""

from torch import Tensor

from warploom.compat._fa2_passes import _flash_attn_varlen_backward
from warploom.compat._shared import refuse

__all__ = ["varlen_bwd"]


def varlen_bwd(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    alibi_slopes: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    zero_tensors: bool,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    deterministic: bool,
    generator: None,
    rng_state: Tensor | None,
) -> list[Tensor]:
    """Returns dq, dk, dv and an empty tensor."""
    refuse(generator=generator)
    dq, dk, dv = (x.new_empty(x.shape) if d is None else d for d, x in ((dq, q), (dk, k), (dv, v)))
    tensors = dout, q, k, v, out, softmax_lse, dq, dk, dv
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    options = dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap, alibi_slopes
    arguments = *tensors, *lengths, *options, deterministic, rng_state, zero_tensors
    return [dq, dk, dv, _flash_attn_varlen_backward(*arguments)]
