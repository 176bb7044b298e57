"""FlashAttention-4's interface, for `flash_attn.cute`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from warploom.compat._shared import combine, refuse, splits, window
from warploom.core.arguments import Window
from warploom.interface import attention

__all__ = ["TensorwiseScales", "flash_attn_combine", "flash_attn_func", "flash_attn_varlen_func"]


class TensorwiseScales(NamedTuple):
    """What FP8 values are multiplied by: fp32 (batch, key heads), or None for 1."""

    q: Tensor | None = None
    k: Tensor | None = None
    v: Tensor | None = None


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qv: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (None, None),
    learnable_sink: Tensor | None = None,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    score_mod: Any = None,
    score_mod_bwd: Any = None,
    mask_mod: Any = None,
    aux_tensors: Any = None,
    aux_scalars: Any = None,
    block_sparse_tensors: Any = None,
    block_sparse_tensors_bwd: Any = None,
    return_lse: bool = False,
    gather_bwd_recompute_p: bool = False,
    gather_bwd_token_chunk: int | None = None,
    config: Any = None,
    scales: TensorwiseScales | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Returns `(out, lse)`. The LSE is None unless it is asked for or an input requires a gradient."""
    refuse(qv=qv, gather_kv_indices=gather_kv_indices, pack_gqa=pack_gqa, config=config)
    refuse(score_mod=score_mod, score_mod_bwd=score_mod_bwd, mask_mod=mask_mod)
    refuse(aux_tensors=aux_tensors, aux_scalars=aux_scalars, block_sparse_tensors=block_sparse_tensors)
    refuse(gather_bwd_recompute_p=gather_bwd_recompute_p, gather_bwd_token_chunk=gather_bwd_token_chunk)
    refuse(block_sparse_tensors_bwd=block_sparse_tensors_bwd)
    return _attend(
        q,
        k,
        v,
        (None, None),
        learnable_sink,
        scales,
        return_lse,
        window_size=window(window_size),
        softmax_scale=softmax_scale,
        causal=causal,
        softcap=softcap,
        num_splits=splits(num_splits, k),
        deterministic=deterministic,
    )


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qv: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    min_seqlen_k: int | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    page_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (None, None),
    learnable_sink: Tensor | None = None,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    score_mod: Any = None,
    score_mod_bwd: Any = None,
    mask_mod: Any = None,
    block_sparse_tensors: Any = None,
    aux_tensors: Any = None,
    aux_scalars: Any = None,
    return_lse: bool = False,
    scheduler_metadata: Any = None,
    seqlen_k_per_split: int | None = None,
    disable_scheduler_metadata: bool = False,
    gather_bwd_recompute_p: bool = False,
    gather_bwd_token_chunk: int | None = None,
    config: Any = None,
    scales: TensorwiseScales | None = None,
) -> tuple[Tensor, Tensor | None]:
    """A side is (tokens, heads, dim) if it has `cu_seqlens`, and (batch, length, heads, dim) if not."""
    refuse(qv=qv, gather_kv_indices=gather_kv_indices, pack_gqa=pack_gqa, config=config)
    refuse(score_mod=score_mod, score_mod_bwd=score_mod_bwd, mask_mod=mask_mod)
    refuse(aux_tensors=aux_tensors, aux_scalars=aux_scalars, block_sparse_tensors=block_sparse_tensors)
    refuse(gather_bwd_recompute_p=gather_bwd_recompute_p, gather_bwd_token_chunk=gather_bwd_token_chunk)
    refuse(min_seqlen_k=min_seqlen_k, seqlen_k_per_split=seqlen_k_per_split)
    refuse(scheduler_metadata=scheduler_metadata, disable_scheduler_metadata=disable_scheduler_metadata)
    return _attend(
        q,
        k,
        v,
        (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k),
        learnable_sink,
        scales,
        return_lse,
        seqused_q=seqused_q,
        seqused_k=seqused_k,
        page_table=page_table,
        window_size=window(window_size),
        softmax_scale=softmax_scale,
        causal=causal,
        softcap=softcap,
        num_splits=splits(num_splits, k, page_table),
        deterministic=deterministic,
    )


def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    cu_seqlens: Tensor | None = None,
    seqused: Tensor | None = None,
    virtual_batch_idx: Tensor | None = None,
    return_lse: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """The LSEs, given and returned, have their heads last."""
    refuse(cu_seqlens=cu_seqlens, seqused=seqused, virtual_batch_idx=virtual_batch_idx)
    out, lse = combine(out_partial, lse_partial, out, out_dtype)
    return out, lse if return_lse else None


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: tuple[Any, ...],
    sink: Tensor | None,
    scales: TensorwiseScales | None,
    return_lse: bool,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    if scales is not None:
        # By name, so that the peer's own class works too.
        if type(scales).__name__ != TensorwiseScales.__name__:
            raise NotImplementedError(
                f"scales is {type(scales).__name__}: warploom has only TensorwiseScales"
            )
        options.update(q_descale=scales.q, k_descale=scales.k, v_descale=scales.v)
    with_lse = return_lse or any(isinstance(x, Tensor) and x.requires_grad for x in (q, k, v, sink))
    result = attention.flash_attn_varlen_func(
        q, k, v, *lengths, learnable_sink=sink, return_lse=with_lse, **options
    )
    return (result[0], result[1]) if with_lse else (result, None)
