"""Runs a pass on plain tensors, outside autograd: on a target's kernels, or else the reference path."""

from collections.abc import Sequence

import torch
from torch import Tensor

from warploom.core.layouts import overlap
from warploom.core.problem import Problem
from warploom.interface import launch
from warploom.interface.launch import Buffers
from warploom.interface.targets import Target
from warploom.reference import attention as reference

_NO_BUFFERS = Buffers()


def wants_determinism(asked: bool) -> bool:
    return asked or torch.are_deterministic_algorithms_enabled()


def forward(
    problem: Problem, target: Target | None, out: Tensor | None = None, lse: Tensor | None = None
) -> tuple[Tensor, ...]:
    """Return out, the LSE, and whatever else the backward needs. A kernel may use the given buffers.

    The reference path's LSE may be wider than `problem.lse_dtype`.
    """
    if target is None:
        return reference.forward(problem)
    if out is not None or lse is not None:
        out, lse = _clear_of(problem.tensors[3:], out, lse)
    return launch.forward(problem, target, out, lse)


def backward(
    problem: Problem,
    target: Target | None,
    results: Sequence[Tensor],
    d_out: Tensor,
    d_lse: Tensor | None,
    deterministic: bool,
    buffers: Buffers = _NO_BUFFERS,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Return dq, dk, dv and the sinks' gradient. `results` are the forward's."""
    out, lse, *precision = results
    if target is None:
        return reference.backward(problem, out, lse, d_out, d_lse)
    if buffers is not _NO_BUFFERS:
        buffers = Buffers(*_clear_of((*problem.tensors[3:], lse, d_lse), *buffers))
    ordered = wants_determinism(deterministic)
    return launch.backward(problem, target, out, lse, d_out, d_lse, ordered, buffers, precision)


def _clear_of(inputs: Sequence[Tensor | None], *buffers: Tensor | None) -> list[Tensor | None]:
    """A kernel must not write what it has yet to read. `launch` sees to q, k, v, out and d_out."""
    read = [x for x in inputs if x is not None]
    return [None if x is None or any(overlap(x, other) for other in read) else x for x in buffers]
