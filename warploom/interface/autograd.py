"""Joins an eager call on plain tensors to autograd, without the cost of an operator."""

from typing import Any

import torch
from torch import Tensor

from warploom.core.conditions import is_traced
from warploom.core.problem import Problem, restore, save
from warploom.interface import execute, ops
from warploom.interface.targets import Target


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, problem: Problem, target: Target | None, deterministic: bool, *differentiable: Tensor
    ) -> tuple[Tensor, ...]:
        results = execute.forward(problem, target)
        save(ctx, problem, *results)
        # The backward may run after an `emulate` block has ended.
        ctx.target, ctx.deterministic = target, deterministic
        return results[:2]

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        problem, results = restore(ctx)
        d_out = torch.zeros_like(results[0]) if d_out is None else d_out
        # With create_graph, the operator leaves a node that refuses a second derivative.
        if torch.is_grad_enabled() or is_traced(d_out, d_lse, results[0]):
            gradients = ops.backward(problem, results, d_out, d_lse, ctx.deterministic)
        else:
            gradients = execute.backward(problem, ctx.target, results, d_out, d_lse, ctx.deterministic)
        return None, None, None, *gradients[: 3 if problem.sink is None else 4]
