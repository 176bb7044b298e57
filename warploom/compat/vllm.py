"""The interface of vLLM's own fork of FlashAttention, for `vllm.vllm_flash_attn`."""

from typing import Any

import torch
from torch import Tensor

from warploom.compat import _calls, _latent
from warploom.compat._ranges import between, rows_of
from warploom.compat._shared import (
    check_metadata,
    check_switches,
    checked_table,
    descales,
    keyless_as_positive,
    refuse,
    splits,
    window,
)
from warploom.compat.fa3 import get_scheduler_metadata
from warploom.core.arguments import Window
from warploom.core.checks import check_count, check_flag, check_like, check_tensor

__all__ = ["flash_attn_varlen_func", "get_scheduler_metadata"]


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    max_seqlen_q: int,
    cu_seqlens_q: Tensor,
    max_seqlen_k: int,
    cu_seqlens_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    q_v: Tensor | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = None,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    return_softmax_lse: bool = False,
    out: Tensor | None = None,
    scheduler_metadata: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    num_splits: int = 0,
    output_scale: Tensor | None = None,
    fa_version: int = 2,
    s_aux: Tensor | None = None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    cp_tot_seqused_k: Tensor | None = None,
    mask_mod: Any = None,
    block_sparse_tensors: Any = None,
    aux_tensors: Any = None,
    aux_tensor_leading_dims: Any = None,
    dynamic_causal: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    gather_kv_valid_length: Tensor | None = None,
) -> Any:
    """Returns `out`, or `(out, lse)`. `fa_version` sets only the conventions of the LSE."""
    refuse(output_scale=output_scale, mask_mod=mask_mod, block_sparse_tensors=block_sparse_tensors)
    refuse(aux_tensors=aux_tensors, aux_tensor_leading_dims=aux_tensor_leading_dims)
    check_switches(return_attn_probs=return_attn_probs)  # vLLM never reads it
    check_metadata(scheduler_metadata)
    check_tensor("q", q)
    if fa_version not in (2, 3, 4):
        raise ValueError(f"fa_version must be 2, 3 or 4, not {fa_version!r}")
    if s_aux is not None:
        check_tensor("s_aux", s_aux, q)
    if gather_kv_valid_length is not None:
        check_like("gather_kv_valid_length", gather_kv_valid_length, q.shape[:-2], torch.int32, q)
        if gather_kv_indices is None:
            raise ValueError("gather_kv_valid_length is given, but gather_kv_indices is not")
        _latent.check_lists(q, gather_kv_indices)
        columns = torch.arange(gather_kv_indices.shape[-1], device=q.device)
        gather_kv_indices = gather_kv_indices.masked_fill(columns >= gather_kv_valid_length[..., None], -1)
    if q_v is not None:
        check_tensor("q_v", q_v, q)
    if softmax_scale is None and q_v is not None:
        softmax_scale = q.shape[-1] ** -0.5  # unlike FlashAttention's, it leaves q_v's dim out
    options: dict[str, Any] = {"seqused_k": seqused_k, "page_table": checked_table(block_table, q)}
    window_size, causal = window(window_size), check_flag("causal", causal)
    shards = _check_shards(q, cp_world_size, cp_rank, cp_tot_seqused_k, window_size, alibi_slopes)
    if dynamic_causal is not None or (causal and shards > 1):
        rows = rows_of(q, k, v, {**options, "cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k})
        end = rows.position + 1
        if shards > 1:  # this rank's key j is key j * shards + cp_rank of the whole sequence
            position = rows.spread("cp_tot_seqused_k", cp_tot_seqused_k) + rows.from_end  # type: ignore[arg-type]
            end = (position - cp_rank) // shards + 1
        if dynamic_causal is not None:
            flags = rows.spread("dynamic_causal", dynamic_causal, (torch.bool, torch.int8, torch.int64))
            end = torch.where(flags != 0, end, rows.len_k)
        options["key_ranges"], causal = between(torch.zeros_like(end), end), False
    result = _calls.attend(
        *(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k),
        qv=q_v,
        key_indices=gather_kv_indices,
        num_splits=splits(num_splits, k, block_table),
        dropout_p=dropout_p,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        learnable_sink=s_aux,
        deterministic=deterministic,
        return_lse=return_softmax_lse,
        out=out,
        **descales(k, q_descale, k_descale, v_descale),
        **options,
    )
    if not return_softmax_lse or fa_version == 3:
        return result
    out, lse = result
    return out, keyless_as_positive(lse) if fa_version == 2 else lse if q_v is None else lse.mT.contiguous()


def _check_shards(q: Tensor, size: int, rank: int, totals: Any, window_size: Window, slopes: Any) -> int:
    """vLLM's context parallelism for decoding deals a sequence's keys out to the ranks in turn."""
    size, rank = check_count("cp_world_size", size), check_count("cp_rank", rank)
    if rank >= size:
        raise ValueError(f"cp_rank is {rank}, but cp_world_size is {size}")
    if totals is not None:
        check_tensor("cp_tot_seqused_k", totals, q)
    has_window = isinstance(window_size, tuple | list) and any(side not in (None, -1) for side in window_size)
    if size > 1 and (has_window or slopes is not None):
        raise NotImplementedError("warploom does not have window_size or alibi_slopes with cp_world_size")
    return size
