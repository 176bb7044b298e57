"""Joins an eager call on plain tensors to autograd, without the cost of an operator."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from warploom.core.conditions import is_traced
from warploom.core.problem import Lengths, Problem
from warploom.interface import dispatch, execute, ops
from warploom.interface.dispatch import Route

_NO_TENSORS: dict[str, Any] = dict.fromkeys(["q", "k", "v", "alibi_slopes", "sink", "q_lengths", "k_lengths"])


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, problem: Problem, route: Route | None, deterministic: bool, *differentiable: Tensor
    ) -> tuple[Tensor, ...]:
        results = execute.forward(problem, route)
        _save(ctx, problem, results)
        # The backward may run after an `emulate` block has ended.
        ctx.target, ctx.deterministic = route and route.target, deterministic
        return results[:2]

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        problem, results = _restore(ctx)
        d_out = torch.zeros_like(results[0]) if d_out is None else d_out
        # With create_graph, the operator leaves a node that refuses a second derivative.
        if torch.is_grad_enabled() or is_traced(d_out, d_lse, results[0]):
            gradients = ops.backward(problem, results, d_out, d_lse, ctx.deterministic)
        else:
            target = ctx.target
            route = target and Route(
                target, dispatch.spec_for("backward", problem, target.arch, ctx.deterministic)
            )
            gradients = execute.backward(problem, route, results, d_out, d_lse, ctx.deterministic)
        return None, None, None, *gradients[: 3 if problem.sink is None else 4]


# `Attention.apply` first looks for a `torch.func` transform, which takes microseconds. None comes here.
record: Callable[..., tuple[Tensor, Tensor]] = super(torch.autograd.Function, Attention).apply


def _save(ctx: Any, problem: Problem, results: tuple[Tensor, ...]) -> None:
    """Tensors go through `save_for_backward`, so that checkpointing frees them and an edit is noticed."""
    operands = problem.q, problem.k, problem.v, problem.alibi_slopes, problem.sink
    ctx.save_for_backward(*operands, *problem.q_lengths, *problem.k_lengths, *results)
    ctx.problem = problem._replace(**_NO_TENSORS)
    ctx.set_materialize_grads(False)


def _restore(ctx: Any) -> tuple[Problem, list[Tensor]]:
    """The problem, and the forward's results."""
    q, k, v, slopes, sink, q_offsets, q_used, k_offsets, k_used, *results = ctx.saved_tensors
    lengths = {"q_lengths": Lengths(q_offsets, q_used), "k_lengths": Lengths(k_offsets, k_used)}
    return ctx.problem._replace(q=q, k=k, v=v, alibi_slopes=slopes, sink=sink, **lengths), results
