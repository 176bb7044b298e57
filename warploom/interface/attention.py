"""The public attention calls. docs/attention.md gives their meaning in full."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from warploom.core import repeats
from warploom.core.arguments import NO_WINDOW, Scale, Tiling, Window, make_problem
from warploom.core.buffers import check_buffer
from warploom.core.checks import check_flag, check_hint
from warploom.core.conditions import is_traced
from warploom.core.dropout import with_dropout
from warploom.core.layouts import deliver
from warploom.core.problem import Problem
from warploom.core.signature import Signature
from warploom.interface import autograd, dispatch, execute, ops
from warploom.reference import attention as reference
from warploom.store import tables


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    num_splits: int | None = None,
    softmax_scale: Scale = None,
    causal: bool = False,
    bottom_right: bool = True,
    window_size: Window = NO_WINDOW,
    softcap: float | None = 0.0,
    alibi_slopes: Tensor | None = None,
    learnable_sink: Tensor | None = None,
    dropout_p: float = 0.0,
    deterministic: bool = False,
    precise: bool = False,
    return_lse: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    out: Tensor | None = None,
    config: Tiling = None,
    sm_margin: int = 0,
    key_ranges: Tensor | None = None,
    mask: Any = None,
    bias: Tensor | None = None,
    return_max_logit: bool = False,
    qv: Tensor | None = None,
    key_indices: Tensor | None = None,
) -> Any:
    """Attention over (batch, length, heads, dim) tensors. Returns `out`, or `(out, lse)` with `return_lse`.

    Row i sees key j when `i + offset - left <= j <= i + offset + right`, where `window_size` is
    (left, right), `causal` sets right to 0, and the offset is `len_k - len_q` if `bottom_right`, else 0.
    k and v may have fewer heads than q. A row that sees no key gives 0, with an LSE of -inf.
    `precise` keeps the gradients accurate where a flash backward loses them: see docs/precise.md.
    `sm_margin` leaves so many SMs free, for communication that runs beside the call.
    With few queries, a row's keys are split among at most `num_splits` SMs: see docs/serving.md.
    `key_ranges` and `mask` hide more keys, and `bias` is added to the logits: see docs/masks.md.
    `return_max_logit` adds each head's largest logit as a last result.
    `qv` is absorbed MLA's, and `key_indices` lists the keys that each query sees: see docs/large-heads.md.
    """
    is_plain = (
        alibi_slopes is learnable_sink is q_descale is k_descale is v_descale is key_ranges is bias is None
        and out is mask is qv is key_indices is None
        and config is None
        and num_splits is None
        and _are_off(bottom_right, precise, return_max_logit, softcap, dropout_p, sm_margin)
    )
    if is_plain and (known := repeats.recall(q, k, v, softmax_scale, causal, window_size, tables.bucketing)):
        return attend(known[0], deterministic, return_lse, None, known[1])
    problem = make_problem(
        q,
        k,
        v,
        num_splits=num_splits,
        softmax_scale=softmax_scale,
        causal=causal,
        bottom_right=bottom_right,
        window_size=window_size,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        learnable_sink=learnable_sink,
        precise=precise,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        config=config,
        sm_margin=sm_margin,
        key_ranges=key_ranges,
        mask=mask,
        bias=bias,
        return_max_logit=return_max_logit,
        qv=qv,
        key_indices=key_indices,
    )
    return attend(with_dropout(problem, dropout_p), deterministic, return_lse, out)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | Tensor | None = None,
    max_seqlen_k: int | Tensor | None = None,
    *,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    page_table: Tensor | None = None,
    num_splits: int | None = None,
    softmax_scale: Scale = None,
    causal: bool = False,
    bottom_right: bool = True,
    window_size: Window = NO_WINDOW,
    softcap: float | None = 0.0,
    alibi_slopes: Tensor | None = None,
    learnable_sink: Tensor | None = None,
    dropout_p: float = 0.0,
    deterministic: bool = False,
    precise: bool = False,
    return_lse: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    out: Tensor | None = None,
    config: Tiling = None,
    sm_margin: int = 0,
    key_ranges: Tensor | None = None,
    mask: Any = None,
    bias: Tensor | None = None,
    return_max_logit: bool = False,
    qv: Tensor | None = None,
    key_indices: Tensor | None = None,
) -> Any:
    """Attention over sequences of different lengths, with the options of `flash_attn_func`.

    A side with `cu_seqlens` is packed as (tokens, heads, dim); one without is (batch, length, heads, dim).
    `seqused` counts the rows of each sequence that are in use. The others have no effect, and give 0.
    The maximum lengths are hints, which change no result.
    With `page_table`, k and v are (pages, page size, heads, dim): see docs/serving.md, also for `num_splits`.
    """
    check_hint("max_seqlen_q", max_seqlen_q)
    check_hint("max_seqlen_k", max_seqlen_k)
    is_plain = (
        alibi_slopes is learnable_sink is q_descale is k_descale is v_descale is key_ranges is bias is None
        and out is mask is qv is key_indices is None
        and config is None
        and num_splits is None
        and seqused_q is seqused_k is page_table is None
        and _are_off(bottom_right, precise, return_max_logit, softcap, dropout_p, sm_margin)
    )
    offsets = cu_seqlens_q, cu_seqlens_k
    if is_plain and (
        known := repeats.recall(q, k, v, softmax_scale, causal, window_size, tables.bucketing, offsets)
    ):
        return attend(known[0], deterministic, return_lse, None, known[1])
    problem = make_problem(
        q,
        k,
        v,
        cu_seqlens_q,
        cu_seqlens_k,
        seqused_q,
        seqused_k,
        page_table=page_table,
        num_splits=num_splits,
        softmax_scale=softmax_scale,
        causal=causal,
        bottom_right=bottom_right,
        window_size=window_size,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        learnable_sink=learnable_sink,
        precise=precise,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        config=config,
        sm_margin=sm_margin,
        key_ranges=key_ranges,
        mask=mask,
        bias=bias,
        return_max_logit=return_max_logit,
        qv=qv,
        key_indices=key_indices,
    )
    return attend(with_dropout(problem, dropout_p), deterministic, return_lse, out)


def _are_off(
    bottom_right: Any, precise: Any, return_max_logit: Any, softcap: Any, dropout_p: Any, sm_margin: Any
) -> bool:
    """Whether these options are exactly at their defaults."""
    return (
        bottom_right is True
        and precise is return_max_logit is False
        and type(softcap) is type(dropout_p) is float
        and type(sm_margin) is int
        and not (softcap or dropout_p or sm_margin)
    )


def attend(
    problem: Problem,
    deterministic: bool,
    return_lse: bool,
    buffer: Tensor | None,
    signature: Signature | None = None,
) -> Any:
    """A call comes with its `signature` only if it is not traced."""
    if type(deterministic) is not bool or type(return_lse) is not bool:
        deterministic = check_flag("deterministic", deterministic)
        return_lse = check_flag("return_lse", return_lse)
    if buffer is not None:
        check_out(problem, buffer)
    results: Sequence[Tensor]
    if signature is None and is_traced(buffer, *problem.tensors):
        problem, results = ops.forward(problem, deterministic)
    elif (route := dispatch.route(problem, signature=signature)) is None:
        results = _by_reference(problem, deterministic, return_lse)
    elif problem.needs_gradient:
        results = autograd.record(problem, route, deterministic, *problem.differentiable)
    else:
        results = execute.forward(problem, route, None if problem.cast_to else buffer)
    return returned(problem, results, return_lse, buffer)


def returned(problem: Problem, results: Sequence[Tensor], return_lse: bool, buffer: Tensor | None) -> Any:
    out = results[0] if problem.cast_to is None else results[0].to(problem.cast_to)
    out = out if buffer is None else deliver(out, buffer)
    if problem.extras is not None and (top := problem.extras.max_logit) is not None:
        return (out, results[1], top) if return_lse else (out, top)
    return (out, results[1]) if return_lse else out


def _by_reference(problem: Problem, deterministic: bool, return_lse: bool) -> Sequence[Tensor]:
    if (
        problem.q.is_cuda
        and not (return_lse or deterministic)
        and (out := reference.by_sdpa(problem)) is not None
    ):
        return (out,)
    if problem.needs_gradient:
        out, lse = autograd.record(problem, None, deterministic, *problem.differentiable)
    else:
        out, lse = reference.forward(problem)
    return out, lse.to(problem.lse_dtype)


def check_out(problem: Problem, buffer: Tensor) -> None:
    check_buffer("out", buffer, problem.out_shape, problem.cast_to or problem.out_dtype, problem.q)
    if problem.needs_gradient or (buffer.requires_grad and torch.is_grad_enabled()):
        raise ValueError("out= does not work with autograd: leave it out, or use torch.no_grad()")
