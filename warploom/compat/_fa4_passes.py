"""FlashAttention-4's private passes, and the forward that its public calls share."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from warploom.compat import _calls, _latent
from warploom.compat._shared import check_metadata, check_switches, refuse, splits, window
from warploom.core.buffers import check_apart, check_buffer
from warploom.core.checks import check_count, check_float, check_hint, check_tensor
from warploom.core.layouts import deliver
from warploom.integrations import precision
from warploom.interface.passes import flash_attn_backward
from warploom.kernels import tuning

_LATENT_DIM = 512  # the peer takes one tensor of this dim, given as k and v, for MLA


class TensorwiseScales(NamedTuple):
    """What FP8 values are multiplied by: fp32 (batch, key heads), or None for 1."""

    q: Tensor | None = None
    k: Tensor | None = None
    v: Tensor | None = None


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: tuple[Any, ...],
    sink: Tensor | None,
    scales: TensorwiseScales | None,
    return_lse: bool,
    *,
    qv: Tensor | None,
    gather_kv_indices: Tensor | None,
    num_splits: int,
    seqlen_k_per_split: int | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    if scales is not None:
        # By name, so that the peer's own class works too.
        if type(scales).__name__ != TensorwiseScales.__name__:
            raise NotImplementedError(
                f"scales is {type(scales).__name__}: warploom has only TensorwiseScales"
            )
        options.update(q_descale=scales.q, k_descale=scales.k, v_descale=scales.v)
    if seqlen_k_per_split is not None:
        check_count("seqlen_k_per_split", seqlen_k_per_split)
        num_splits = 1  # it is there to make results independent of the batch, which one split does too
    with_lse = return_lse or any(isinstance(x, Tensor) and x.requires_grad for x in (q, k, v, qv, sink))
    heads_last = qv is not None or (k is v and isinstance(v, Tensor) and v.shape[-1:] == (_LATENT_DIM,))
    if q is None and k is None and qv is not None:
        q, k, qv = qv, v, None
    options |= {"qv": qv, "key_indices": gather_kv_indices, "learnable_sink": sink}
    options["num_splits"] = splits(num_splits, v, options.get("page_table"))
    result = _calls.attend(q, k, v, *lengths, return_lse=with_lse, **options)
    if not with_lse:
        return result, None
    return result[0], result[1].mT.contiguous() if heads_last else result[1]


def _flash_attn_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qv: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    min_seqlen_k: int | None = None,
    page_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    softcap: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    learnable_sink: Tensor | None = None,
    tile_mn: tuple[int, int] | None = None,
    mma_pv_is_rs: bool | None = None,
    intra_wg_overlap: bool | None = None,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    _arch: int | None = None,
    score_mod: Any = None,
    mask_mod: Any = None,
    block_sparse_tensors: Any = None,
    return_lse: bool = False,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    aux_tensors: Any = None,
    aux_scalars: Any = None,
    scales: TensorwiseScales | None = None,
    gather_kv_indices: Tensor | None = None,
    scheduler_metadata: Any = None,
    seqlen_k_per_split: int | None = None,
    disable_scheduler_metadata: bool = False,
    gather_bwd_recompute_p: bool = False,
    *,
    config: Any = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
) -> tuple[Tensor, Tensor | None, None, None, None]:
    """Returns out, the LSE, and three things that only the peer's own backward needs.

    The descales are how its earlier releases took `scales`.
    """
    if not (q_descale is k_descale is v_descale is None):
        if scales is not None:
            raise ValueError(
                "scales is given beside q_descale, k_descale or v_descale: give one or the other"
            )
        scales = TensorwiseScales(q_descale, k_descale, v_descale)
    refuse(score_mod=score_mod, mask_mod=mask_mod, block_sparse_tensors=block_sparse_tensors)
    refuse(aux_tensors=aux_tensors, aux_scalars=aux_scalars, config=config)
    check_switches(mma_pv_is_rs=mma_pv_is_rs, intra_wg_overlap=intra_wg_overlap, pack_gqa=pack_gqa)
    check_switches(disable_scheduler_metadata=disable_scheduler_metadata)
    check_switches(gather_bwd_recompute_p=gather_bwd_recompute_p)
    check_metadata(scheduler_metadata)
    _check_numbers(min_seqlen_k=min_seqlen_k, _arch=_arch)
    if not (tile_mn is None or isinstance(tile_mn, tuple | list)):
        raise TypeError(f"tile_mn must be a pair of ints or None, not {tile_mn!r}")
    with torch.no_grad():
        out, own_lse = attend(
            *(q, k, v, (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k), learnable_sink, scales),
            return_lse or lse is not None,
            qv=qv,
            gather_kv_indices=gather_kv_indices,
            num_splits=num_splits,
            seqlen_k_per_split=seqlen_k_per_split,
            seqused_q=seqused_q,
            seqused_k=seqused_k,
            page_table=page_table,
            softmax_scale=softmax_scale,
            causal=causal,
            softcap=softcap,
            window_size=window((window_size_left, window_size_right)),
            out=out,
        )
        if lse is not None and own_lse is not None:
            check_buffer("lse", lse, own_lse.shape, own_lse.dtype, out)
            check_apart(out=out, lse=lse)
            own_lse = deliver(own_lse, lse)
    return out, own_lse, None, None, None


def _flash_attn_bwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    dout: Tensor,
    lse: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    softcap: float = 0.0,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    m_block_size: int = 64,
    n_block_size: int = 128,
    num_threads: int = 256,
    pack_gqa: bool = False,
    num_stages_Q: int = 2,
    num_stages_dO: int = 2,
    SdP_swapAB: bool = False,
    dKV_swapAB: bool = False,
    dQ_swapAB: bool = False,
    AtomLayoutMSdP: int = 2,
    AtomLayoutNdKV: int = 2,
    AtomLayoutMdQ: int = 2,
    V_in_regs: bool = False,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    deterministic: bool = False,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    score_mod: Any = None,
    score_mod_bwd: Any = None,
    mask_mod: Any = None,
    aux_tensors: Any = None,
    aux_scalars: Any = None,
    block_sparse_tensors: Any = None,
    dlse: Tensor | None = None,
    learnable_sink: Tensor | None = None,
    *,
    config: Any = None,
) -> tuple[Tensor, ...]:
    """Returns dq, dk, dv, and the gradient of any sinks."""
    refuse(score_mod=score_mod, score_mod_bwd=score_mod_bwd, mask_mod=mask_mod, config=config)
    refuse(aux_tensors=aux_tensors, aux_scalars=aux_scalars, block_sparse_tensors=block_sparse_tensors)
    check_switches(pack_gqa=pack_gqa, V_in_regs=V_in_regs)
    check_switches(SdP_swapAB=SdP_swapAB, dKV_swapAB=dKV_swapAB, dQ_swapAB=dQ_swapAB)
    _check_numbers(m_block_size=m_block_size, n_block_size=n_block_size, num_threads=num_threads)
    _check_numbers(AtomLayoutMSdP=AtomLayoutMSdP, AtomLayoutNdKV=AtomLayoutNdKV, AtomLayoutMdQ=AtomLayoutMdQ)
    _check_numbers(num_stages_Q=num_stages_Q, num_stages_dO=num_stages_dO)
    _check_numbers(max_seqlen_q=max_seqlen_q, max_seqlen_k=max_seqlen_k)
    precision.cannot_apply(precision.PRIVATE_PASSES)
    return flash_attn_backward(
        *(dout, q, k, v, out, lse),
        d_lse=dlse,
        dq=dq,
        dk=dk,
        dv=dv,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        seqused_q=seqused_q,
        seqused_k=seqused_k,
        softmax_scale=softmax_scale,
        causal=causal,
        softcap=softcap,
        window_size=window((window_size_left, window_size_right)),
        learnable_sink=learnable_sink,
        deterministic=deterministic,
    )


def _flash_attn_bwd_sparse_mla(
    q: Tensor | None,
    k: Tensor | None,
    v: Tensor,
    qv: Tensor,
    out: Tensor,
    dout: Tensor,
    lse: Tensor,
    p: Tensor | None,
    row_max: Tensor | None,
    gather_kv_indices: Tensor,
    learnable_sink: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    m_block_size: int = 128,
    n_block_size: int = 64,
    num_threads: int = 256,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    min_seqlen_k: int | None = None,
    deterministic: bool = False,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    dqv: Tensor | None = None,
    recompute_p: bool = False,
    token_chunk: int | None = None,
    o_lo: Tensor | None = None,
) -> tuple[Tensor | None, ...]:
    """Returns dq, dk, dv, dqv and the sinks' gradient. The weights are computed again."""
    refuse(p=p, row_max=row_max, o_lo=o_lo)  # the forward here gives None for them
    check_switches(recompute_p=recompute_p)
    _check_numbers(m_block_size=m_block_size, n_block_size=n_block_size, num_threads=num_threads)
    _check_numbers(max_seqlen_q=max_seqlen_q, max_seqlen_k=max_seqlen_k, min_seqlen_k=min_seqlen_k)
    _check_numbers(token_chunk=token_chunk)
    for name, x in ("qv", qv), ("v", v), ("lse", lse):
        check_tensor(name, x)
    _latent.check_lists(qv, gather_kv_indices)
    with torch.no_grad():
        found = _latent.gradients(
            *(dout, qv[..., :0] if q is None else q, v[..., :0] if k is None else k, v, qv, out, lse.mT),
            key_indices=gather_kv_indices,
            cu_seqlens_q=cu_seqlens_q,
            cu_seqlens_k=cu_seqlens_k,
            seqused_q=seqused_q,
            seqused_k=seqused_k,
            softmax_scale=softmax_scale,
            causal=causal,
            learnable_sink=learnable_sink,
            deterministic=deterministic,
        )
        buffers = {"dq": dq, "dk": dk, "dv": dv, "dqv": dqv}
        for (name, buffer), gradient in zip(buffers.items(), found, strict=False):
            if buffer is not None:  # the peer's own are fp32 for dk and dv
                check_float(name, buffer, gradient.shape, v)
        dq, dk, dv, dqv = map(deliver, found, buffers.values())
    return None if q is None else dq, None if k is None else dk, dv, dqv, found[4] if found[4:] else None


def _validate_head_dims(head_dim: int, head_dim_v: int, compute_capability: int, alignment: int) -> None:
    """TransformerEngine asks this before it chooses a backend, and takes an AssertionError for a no."""
    if not 0 < min(head_dim, head_dim_v) <= max(head_dim, head_dim_v) <= tuning.MAX_HEAD_DIM:
        raise AssertionError(
            f"the head dims are ({head_dim}, {head_dim_v}), and the kernels take up to {tuning.MAX_HEAD_DIM}"
        )


def _check_numbers(**hints: Any) -> None:
    for name, value in hints.items():
        check_hint(name, value)
