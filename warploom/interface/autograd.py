"""Joins an eager call on plain tensors to autograd, without the cost of an operator."""

from collections.abc import Callable
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import Tensor

from warploom.core.conditions import is_traced
from warploom.core.problem import DENSE, Lengths, Problem
from warploom.interface import execute, ops
from warploom.interface.dispatch import Route

# Tensors go through `save_for_backward`, so that checkpointing frees them and an edit is noticed. The rest
# of a problem is kept as a plain tuple, which is quicker than `_replace`.
_SAVED = "q", "k", "v", "alibi_slopes", "sink", "q_lengths", "k_lengths"
_KEPT = [name for name in Problem._fields if name not in _SAVED]
_kept, _in_order = attrgetter(*_KEPT), itemgetter(*map([*_SAVED, *_KEPT].index, Problem._fields))


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, problem: Problem, route: Route | None, deterministic: bool, *differentiable: Tensor
    ) -> tuple[Tensor, ...]:
        results = execute.forward(problem, route)
        _save(ctx, problem, results)
        # The backward may run after an `emulate` block has ended.
        ctx.route, ctx.deterministic = route, deterministic
        return results[:2]

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        problem, results = _restore(ctx)
        d_out = torch.zeros_like(results[0]) if d_out is None else d_out
        # With create_graph, the operator leaves a node that refuses a second derivative.
        if torch.is_grad_enabled() or is_traced(d_out, d_lse, results[0]):
            gradients = ops.backward(problem, results, d_out, d_lse, ctx.deterministic)
        else:
            route = ctx.route and ctx.route.backward(problem, ctx.deterministic)
            gradients = execute.backward(problem, route, results, d_out, d_lse, ctx.deterministic)
        return None, None, None, *gradients[: 3 if problem.sink is None else 4]


# `Attention.apply` first looks for a `torch.func` transform, which takes microseconds. None comes here.
record: Callable[..., tuple[Tensor, Tensor]] = super(torch.autograd.Function, Attention).apply


def _save(ctx: Any, problem: Problem, results: tuple[Tensor, ...]) -> None:
    operands = problem.q, problem.k, problem.v, problem.alibi_slopes, problem.sink
    ctx.save_for_backward(*operands, *problem.q_lengths, *problem.k_lengths, *results)
    ctx.kept = _kept(problem)
    ctx.set_materialize_grads(False)


def _restore(ctx: Any) -> tuple[Problem, list[Tensor]]:
    """The problem, and the forward's results."""
    q, k, v, slopes, sink, q_offsets, q_used, k_offsets, k_used, *results = ctx.saved_tensors
    q_lengths = DENSE if q_offsets is q_used is None else Lengths(q_offsets, q_used)
    k_lengths = DENSE if k_offsets is k_used is None else Lengths(k_offsets, k_used)
    return tuple.__new__(
        Problem, _in_order((q, k, v, slopes, sink, q_lengths, k_lengths, *ctx.kept))
    ), results
