"""Calls the kernels: allocates what they write, and works out their scalars. No buffer is cleared here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from warploom.core.calls import layout
from warploom.core.decoding import most_queries
from warploom.core.layouts import allocate, readable, writable
from warploom.core.mask_operands import MaskOperands
from warploom.core.problem import Problem
from warploom.core.signature import MAX_ROWS
from warploom.core.splits import backward_splits, split_count
from warploom.interface.dispatch import Route
from warploom.kernels import abi
from warploom.kernels.spec import ROW_STATE, KernelSpec


class Buffers(NamedTuple):
    """Where the caller would like the gradients."""

    dq: Tensor | None = None
    dk: Tensor | None = None
    dv: Tensor | None = None


NO_BUFFERS = Buffers()


def forward(
    problem: Problem,
    route: Route,
    buffer: Tensor | None = None,
    lse: Tensor | None = None,
    first: Callable[[], None] | None = None,
) -> tuple[Tensor, ...]:
    """Return out and the LSE, which are the given buffers if the kernel could write those.

    A precise forward also returns what its backward needs: out's residual, and the state of each row.
    A serving forward calls `first` before its kernels, once they are loaded and all is allocated.
    """
    q, target, spec, device = problem.q, route.target, route.spec, problem.q.device
    out = writable(buffer, problem.out_shape, problem.out_dtype, device)
    if lse is None:
        lse = allocate(problem.lse_shape, torch.float32, device)
    residual = row_state = None
    if spec.precise:
        residual = allocate(problem.out_shape, q.dtype, device)
        row_state = allocate((len(ROW_STATE), *_by_head(lse).shape), torch.float32, device)
    (left, right), sm_count = _window(spec, problem), _sms(problem, route)
    made = _Made(problem, target.sm_count, sm_count, left, right, 1, out, lse, residual, row_state)
    made.masks = problem.extras and MaskOperands.of(problem, problem.extras)
    if spec.serving:
        _serve(made, route, first)
    else:
        target.function(spec)(*layout(spec, device, _Made).arguments(made))
    return (out, lse) if residual is None or row_state is None else (out, lse, residual, row_state)


def _serve(made: "_Made", route: Route, first: Callable[[], None] | None) -> None:
    problem, target, specs, calls = made.problem, route.target, [route.spec], [first] if first else []
    if route.beside:
        specs, made.most_queries = (
            [route.beside, *specs],
            most_queries(problem.q.shape[-2] // problem.k.shape[-2]),
        )
    elif route.spec.decode:
        made.most_queries = MAX_ROWS
    for spec in specs:
        made.splits = split_count(spec, problem, target.sm_count)
        calls.append(partial(target.function(spec), *layout(spec, made.out.device, _Made).arguments(made)))
    for call in calls:
        call()


def backward(
    problem: Problem,
    route: Route,
    out: Tensor,
    lse: Tensor,
    d_out: Tensor,
    d_lse: Tensor | None,
    buffers: Buffers = NO_BUFFERS,
    precision: Sequence[Tensor] = (),
    dq_share: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    q, k, v, sink = problem.q, problem.k, problem.v, problem.sink
    target, spec, device, dtype = route.target, route.spec, q.device, q.dtype
    dq = writable(buffers.dq, q.shape, dtype, device)
    dk = writable(buffers.dk, k.shape, dtype, device)
    dv = writable(buffers.dv, v.shape, dtype, device)
    sink_terms = None if sink is None else allocate(problem.lse_shape, torch.float32, device)
    (left, right), (residual, row_state) = _window(spec, problem), precision or (None, None)
    out, d_out = readable(_cast(out, dtype)), _cast(d_out, dtype)
    splits = backward_splits(spec, problem, target.sm_count) if spec.revision else 1
    made = _Made(
        problem, target.sm_count, _sms(problem, route), left, right, splits, out, lse, residual, row_state,
        d_out, dq, dk, dv, d_lse, sink_terms, dq_share,
    )  # fmt: skip
    made.masks = problem.extras and MaskOperands.of(problem, problem.extras)
    target.function(spec)(*layout(spec, device, _Made).arguments(made))
    if sink is None or sink_terms is None:
        return dq, dk, dv, None
    return dq, dk, dv, _by_head(sink_terms).sum((0, 2)).to(sink.dtype)


@dataclass(slots=True)  # quicker to make and to read than a named tuple
class _Made:
    """The arguments that a launch makes itself. The others are the problem's."""

    problem: Problem
    all_sms: int
    sm_count: int
    left: int
    right: int
    splits: int
    out: Tensor
    lse: Tensor
    residual: Tensor | None = None
    row_state: Tensor | None = None
    d_out: Tensor | None = None
    dq: Tensor | None = None
    dk: Tensor | None = None
    dv: Tensor | None = None
    d_lse: Tensor | None = None
    sink_terms: Tensor | None = None
    dq_share: Tensor | None = None
    most_queries: int = -1
    masks: MaskOperands | None = None
    nothing: None = None


def _sms(problem: Problem, route: Route) -> int:
    """For the persistent grid. A tiled kernel's splits follow the whole GPU, so they ignore a margin."""
    spare = route.target.sm_count - problem.sm_margin
    return spare if spare > 0 else 1


def _window(spec: KernelSpec, problem: Problem) -> tuple[int, int]:
    """Its sides as 32-bit numbers. An unbounded one is wide enough to hide nothing."""
    left, right, everything = problem.left, problem.right, problem.q.shape[-3] + problem.key_rows
    leftwards = everything if problem.dropped is None or spec.revision == 0 else everything + abi.MOST_DROPPED
    return (
        leftwards if left is None or left > leftwards else left,
        everything if right is None or right > everything else right,
    )


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)  # `to` is slow even when it does nothing


def _by_head(rows: Tensor) -> Tensor:
    """A value for each row, as (batch, heads, length)."""
    return rows if rows.ndim == 3 else rows[None]
