"""Joins the kernels to autograd."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from warploom.interface import launch
from warploom.interface.problem import Problem, restore, save
from warploom.interface.targets import Target


def wants_determinism(asked: bool) -> bool:
    return asked or torch.are_deterministic_algorithms_enabled()


class KernelAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, problem: Problem, target: Target, deterministic: bool, *differentiable: Tensor
    ) -> tuple[Tensor, Tensor]:
        out, lse, *precision = launch.forward(problem, target)
        save(ctx, problem, out, lse, *precision)
        # The backward may run after an `emulate` block has ended.
        ctx.target, ctx.deterministic = target, deterministic
        return out, lse

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        problem, (out, lse, *precision) = restore(ctx)
        d_out = torch.zeros_like(out) if d_out is None else d_out
        deterministic = wants_determinism(ctx.deterministic)
        gradients = launch.backward(
            problem, ctx.target, out, lse, d_out, d_lse, deterministic, launch.Buffers(), precision
        )
        return None, None, None, *gradients[: len(problem.differentiable)]
