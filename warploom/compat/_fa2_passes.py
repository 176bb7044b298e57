"""FlashAttention-2's private passes, from which context parallelism is built."""

import math
from typing import Any

import torch
from torch import Tensor

from warploom.compat._ranges import from_leftpad
from warploom.compat._shared import check_switches, checked_table, keyless_as_positive, splits, window
from warploom.core.checks import check_flag, check_hint, check_tensor
from warploom.integrations import dropout, precision
from warploom.interface.launch import Buffers

Results = tuple[Tensor, Tensor, Tensor, Tensor]


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> Results:
    """Returns out, the LSE, the weights if `return_softmax`, and the `rng_state` for the backward."""
    options = _options(softmax_scale, causal, window_size_left, window_size_right, softcap, alibi_slopes)
    return _forward(q, k, v, dropout_p, return_softmax, (), options)


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
    num_splits: int = 0,
) -> Results:
    options = _options(softmax_scale, causal, window_size_left, window_size_right, softcap, alibi_slopes)
    lengths = _lengths(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, zero_tensors)
    lengths |= {"seqused_k": seqused_k, "page_table": checked_table(block_table, q)}
    options |= {**lengths, "num_splits": splits(num_splits, k, block_table)}
    if leftpad_k is not None:
        options["key_ranges"] = from_leftpad(q, k, v, lengths, leftpad_k)
    return _forward(q, k, v, dropout_p, return_softmax, (max_seqlen_q, max_seqlen_k), options)


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    """Writes dq, dk and dv. The result is empty: the peer's is a scratch buffer of its kernel."""
    options = _options(softmax_scale, causal, window_size_left, window_size_right, softcap, alibi_slopes)
    operands = dout, q, k, v, out, _keyless_as_negative(softmax_lse)
    precision.cannot_apply(precision.PRIVATE_PASSES)
    dropout.backward(*operands, Buffers(dq, dk, dv), dropout_p, rng_state, deterministic, **options)
    return softmax_lse.new_empty(0)


def _flash_attn_varlen_backward(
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
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> Tensor:
    options = _options(softmax_scale, causal, window_size_left, window_size_right, softcap, alibi_slopes)
    options |= _lengths(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, zero_tensors)
    operands = dout, q, k, v, out, _keyless_as_negative(softmax_lse)
    precision.cannot_apply(precision.PRIVATE_PASSES)
    dropout.backward(*operands, Buffers(dq, dk, dv), dropout_p, rng_state, deterministic, **options)
    return softmax_lse.new_empty(0)


def _get_block_size_n(device: Any, head_dim: int, is_dropout: bool, is_causal: bool) -> int:
    """How many keys share a scale in the weights that `return_attn_probs` gives. Here a whole row does."""
    return torch.iinfo(torch.int32).max


def _options(
    scale: float, causal: bool, left: int, right: int, softcap: float, slopes: Tensor | None
) -> dict[str, Any]:
    band = {"causal": causal, "window_size": window((left, right))}
    return {"softmax_scale": scale, "softcap": softcap, "alibi_slopes": slopes, **band}


def _lengths(cu_q: Tensor, cu_k: Tensor, max_q: int, max_k: int, zero_tensors: bool) -> dict[str, Any]:
    check_hint("max_seqlen_q", max_q)
    check_hint("max_seqlen_k", max_k)
    check_switches(zero_tensors=zero_tensors)  # rows outside all sequences always get zeros
    return {"cu_seqlens_q": cu_q, "cu_seqlens_k": cu_k}


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    return_softmax: bool,
    longest: tuple[int, ...],
    options: dict[str, Any],
) -> Results:
    return_softmax = check_flag("return_softmax", return_softmax)
    with torch.no_grad():
        out, lse, problem = dropout.forward(q, k, v, dropout_p, **options)
    weights = dropout.signed_weights(problem, *longest) if return_softmax else q.new_empty(0)
    return out, keyless_as_positive(lse), weights, dropout.seed_of(problem)


def _keyless_as_negative(lse: Tensor) -> Tensor:
    check_tensor("softmax_lse", lse)
    return lse.masked_fill(lse.isposinf(), -math.inf)
