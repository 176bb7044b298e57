"""The separate passes with dropout, for interfaces whose callers carry a seed from one to the other."""

import math
from typing import Any

import torch
from torch import Tensor

from warploom.core.arguments import problem_for
from warploom.core.checks import check_count, check_like
from warploom.core.conditions import without_autocast
from warploom.core.dropout import check_dropout, with_dropout
from warploom.core.problem import Dropout, Problem
from warploom.core.sequences import locate
from warploom.core.state import state_of
from warploom.interface import dispatch, launch
from warploom.interface.attention import attend
from warploom.interface.passes import run_backward, run_forward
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
    """As `flash_attn_backward`, with the mask that the seed `rng_state` gave the forward.

    These callers hand on no state, so a precise backward runs its forward once more.
    """
    problem, state = problem_for("backward", q, k, v, options), None
    if p := check_dropout(dropout_p):
        check_like("rng_state", rng_state, (2,), torch.int64, q)
        problem = problem._replace(dropout=Dropout(p, rng_state.contiguous()))
    if problem.precise:
        state = state_of(*run_forward(problem))
    return run_backward(problem, out, lse, d_out, None, buffers, deterministic, state)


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
