"""The separate passes with dropout, for interfaces whose callers carry a seed from one to the other."""

import math
from typing import Any

import torch
from torch import Tensor

from warploom.core.arguments import check_upstream, problem_for
from warploom.core.buffers import check_apart, check_buffer
from warploom.core.checks import check_count, check_flag, check_like
from warploom.core.conditions import is_traced, without_autocast
from warploom.core.dropout import check_dropout, with_dropout
from warploom.core.layouts import deliver
from warploom.core.problem import Dropout, Problem
from warploom.core.sequences import locate
from warploom.interface import dispatch, execute, launch, ops
from warploom.interface.attention import attend
from warploom.interface.passes import flash_attn_backward
from warploom.reference.attention.schedule import Group
from warploom.reference.attention.tiles import QueryBlocks

_ROUNDING = 128  # of both sides of FlashAttention-2's matrix of weights


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    deterministic: bool = False,
    out: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor, Problem]:
    """Return out and the LSE, both differentiable, and the problem, which holds the seed."""
    problem = with_dropout(problem_for("forward", q, k, v, options), dropout_p)
    out, lse = attend(problem, deterministic, True, out)
    return out, lse, problem


def seed_of(problem: Problem) -> Tensor:
    """Two int64, which are zeros without dropout."""
    return problem.dropout.seed if problem.dropout else problem.q.new_zeros(2, dtype=torch.int64)


@torch.no_grad()
def backward(
    d_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    buffers: launch.Buffers,
    dropout_p: float,
    rng_state: Any,
    deterministic: bool = False,
    **options: Any,
) -> tuple[Tensor, ...]:
    """As `flash_attn_backward`, with the mask that the seed `rng_state` gave the forward."""
    if not (p := check_dropout(dropout_p)):
        named = buffers._asdict() | options
        return flash_attn_backward(d_out, q, k, v, out, lse, deterministic=deterministic, **named)
    problem = problem_for("backward", q, k, v, options)
    check_like("rng_state", rng_state, (2,), torch.int64, q)
    check_upstream(problem, out, lse, d_out, None)
    for name, buffer, x in zip(buffers._fields, buffers, (problem.q, problem.k, problem.v), strict=True):
        if buffer is not None:
            check_buffer(name, buffer, x.shape, x.dtype, q)
    check_apart(**buffers._asdict())
    problem = problem._replace(dropout=Dropout(p, rng_state.contiguous()))
    given = (out, lse), d_out, None, check_flag("deterministic", deterministic)
    if is_traced(out, lse, d_out, rng_state, *buffers, *problem.tensors):
        gradients = ops.backward(problem, *given, False)
    else:
        route = dispatch.route(problem, "backward", deterministic)
        gradients = execute.backward(problem, route, *given, buffers)
    return tuple(map(deliver, gradients[:3], buffers))


@torch.no_grad()
def signed_weights(problem: Problem, max_seqlen_q: Any = None, max_seqlen_k: Any = None) -> Tensor:
    """FlashAttention-2's `S_dmask`, for tests: (batch, heads, queries, keys), and empty without dropout.

    A weight is exp(logit - its row's largest), and negative if it was dropped. No kernel stores them.
    """
    q, k = problem.q, problem.k
    if problem.dropout is None:
        return q.new_empty(0)
    height = q.shape[1] if q.ndim == 4 else check_count("max_seqlen_q", _read(max_seqlen_q))
    width = problem.key_rows if k.ndim == 4 else check_count("max_seqlen_k", _read(max_seqlen_k))
    height, width = (-(-side // _ROUNDING) * _ROUNDING for side in (height, width))
    shape = problem.batch, q.shape[-2], height, width
    if dispatch.is_empty(problem) or 0 in shape:
        return q.new_zeros(shape)
    sequence = torch.arange(problem.batch, device=q.device)
    with without_autocast(q):
        blocks = QueryBlocks(problem, locate(problem), Group(sequence, 0 * sequence, height, width))
        # A window may move a sequence's tiles past the last key. One more column takes what lies there.
        logits = blocks.q.new_full((*shape[:3], width + 1), -math.inf)
        dropped = torch.zeros_like(logits, dtype=torch.bool)
        for keys in blocks.key_tiles():
            tile = blocks.by_head(blocks.to_logits_(blocks.scores(keys), keys))
            places = keys.position[:, None].clamp(max=width).expand_as(tile)
            logits.scatter_(3, places, tile)
            dropped.scatter_(3, places, blocks.by_head(blocks.dropout_factors(keys)) == 0)
    weights = logits.sub_(logits.amax(3, keepdim=True).nan_to_num(neginf=0)).exp_()
    return torch.where(dropped, -weights, weights)[..., :width].to(q.dtype)


def _read(length: Any) -> Any:
    return length.cpu() if isinstance(length, Tensor) else length
