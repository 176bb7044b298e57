"""FlashAttention-4's interface, for `flash_attn.cute`."""

from typing import Any

import torch
from torch import Tensor

from warploom.compat._fa4_passes import (
    TensorwiseScales,
    _flash_attn_bwd,
    _flash_attn_bwd_sparse_mla,
    _flash_attn_fwd,
    _validate_head_dims,
    attend,
)
from warploom.compat._ranges import unused_rows
from warploom.compat._shared import check_metadata, check_switches, combine, metadata, refuse, window
from warploom.core.arguments import Window
from warploom.core.checks import check_hint, check_indices, check_like, check_tensor

__all__ = [
    "TensorwiseScales",
    "_flash_attn_bwd",
    "_flash_attn_bwd_sparse_mla",
    "_flash_attn_fwd",
    "_flash_attn_fwd_combine",
    "_validate_head_dims",
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_varlen_func",
    "get_scheduler_metadata",
]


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
    refuse(score_mod=score_mod, score_mod_bwd=score_mod_bwd, mask_mod=mask_mod, config=config)
    refuse(aux_tensors=aux_tensors, aux_scalars=aux_scalars, block_sparse_tensors=block_sparse_tensors)
    check_switches(pack_gqa=pack_gqa, gather_bwd_recompute_p=gather_bwd_recompute_p)
    check_hint("gather_bwd_token_chunk", gather_bwd_token_chunk)
    refuse(block_sparse_tensors_bwd=block_sparse_tensors_bwd)
    return attend(
        q,
        k,
        v,
        (None, None),
        learnable_sink,
        scales,
        return_lse,
        qv=qv,
        gather_kv_indices=gather_kv_indices,
        window_size=window(window_size),
        softmax_scale=softmax_scale,
        causal=causal,
        softcap=softcap,
        num_splits=num_splits,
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
    refuse(score_mod=score_mod, score_mod_bwd=score_mod_bwd, mask_mod=mask_mod, config=config)
    refuse(aux_tensors=aux_tensors, aux_scalars=aux_scalars, block_sparse_tensors=block_sparse_tensors)
    check_switches(pack_gqa=pack_gqa, gather_bwd_recompute_p=gather_bwd_recompute_p)
    check_hint("gather_bwd_token_chunk", gather_bwd_token_chunk)
    check_hint("min_seqlen_k", min_seqlen_k)
    check_switches(disable_scheduler_metadata=disable_scheduler_metadata)
    check_metadata(scheduler_metadata)
    return attend(
        q,
        k,
        v,
        (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k),
        learnable_sink,
        scales,
        return_lse,
        qv=qv,
        gather_kv_indices=gather_kv_indices,
        seqused_q=seqused_q,
        seqused_k=seqused_k,
        page_table=page_table,
        window_size=window(window_size),
        softmax_scale=softmax_scale,
        causal=causal,
        softcap=softcap,
        num_splits=num_splits,
        seqlen_k_per_split=seqlen_k_per_split,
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
    check_tensor("out_partial", out_partial)
    if virtual_batch_idx is not None:  # the order in which the peer's kernel takes the sequences
        check_indices("virtual_batch_idx", virtual_batch_idx, out_partial, "out_partial")
    unused = None if cu_seqlens is seqused is None else unused_rows(out_partial, cu_seqlens, seqused)
    out, lse = combine(out_partial, lse_partial, out, out_dtype, unused)
    return out, lse if return_lse else None


def _flash_attn_fwd_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor,
    lse: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    seqused: Tensor | None = None,
    num_splits_dynamic_ptr: Tensor | None = None,
    virtual_batch_idx: Tensor | None = None,
    semaphore_to_reset: Tensor | None = None,
    *,
    _arch: int | None = None,
) -> None:
    """Writes `out` and `lse`."""
    refuse(num_splits_dynamic_ptr=num_splits_dynamic_ptr, semaphore_to_reset=semaphore_to_reset)
    check_hint("_arch", _arch)
    check_tensor("out", out)
    if lse is not None:
        check_like("lse", lse, out.shape[:-1], torch.float32, out, "out")
    _, merged = flash_attn_combine(
        out_partial, lse_partial, out, out.dtype, cu_seqlens, seqused, virtual_batch_idx
    )
    if lse is not None and merged is not None:
        lse.copy_(merged)


def get_scheduler_metadata(
    max_seqlen_q: int,
    max_seqlen_k: int,
    nheads: int,
    nheads_kv: int,
    headdim: int,
    num_splits: int,
    headdim_v: int | None = None,
    pack_gqa: bool | None = None,
    causal: bool = False,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    seqlen_k_new: int = 0,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqlen_k_per_split: int | None = None,
    _arch: int | None = None,
    *,
    dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """A token to pass as `scheduler_metadata`. The kernels plan their work themselves, at each call."""
    return metadata(cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k)
