"""Calls the kernels: allocates what they write, and lays out their arguments. No buffer is cleared here."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warploom.core.layouts import allocate, batched, overlap, readable, writable
from warploom.core.problem import Problem
from warploom.interface.dispatch import spec_for
from warploom.interface.splits import split_count
from warploom.interface.targets import Target
from warploom.kernels.spec import ROW_STATE, KernelSpec, most_blocks, plan_ints

_DENSE = (None,) * 4


class Buffers(NamedTuple):
    """Where the caller would like the gradients."""

    dq: Tensor | None = None
    dk: Tensor | None = None
    dv: Tensor | None = None


def forward(
    problem: Problem, target: Target, buffer: Tensor | None = None, lse: Tensor | None = None
) -> tuple[Tensor, ...]:
    """Return out and the LSE, which are the given buffers if the kernel could write those.

    A precise forward also returns what its backward needs: out's residual, and the state of each row.
    """
    q, spec, device = problem.q, spec_for("forward", problem, target.arch), problem.q.device
    out = writable(buffer, problem.out_shape, problem.out_dtype, device, problem[:3])
    if lse is None or any(overlap(lse, x) for x in (*problem[:3], out)):
        lse = allocate(problem.lse_shape, torch.float32, device)
    precision: tuple[Tensor, ...] = ()
    if spec.precise:
        row_state = allocate((len(ROW_STATE), *_by_head(lse).shape), torch.float32, q.device)
        precision = allocate(problem.out_shape, q.dtype, q.device), row_state
    plan = None if spec.static_schedule else _plan(spec, problem, q, spec.positions)
    serving = _serving(spec, problem, target) if spec.serving else ()
    target.function(spec)(*_call(spec, problem, target, batched(out), lse, precision), plan, *serving)
    return out, lse, *precision


def backward(
    problem: Problem,
    target: Target,
    out: Tensor,
    lse: Tensor,
    d_out: Tensor,
    d_lse: Tensor | None,
    deterministic: bool,
    buffers: Buffers,
    precision: Sequence[Tensor] = (),
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    q, k, v, sink = problem.q, problem.k, problem.v, problem.sink
    spec = spec_for("backward", problem, target.arch, deterministic)
    inputs = q, k, v, out, d_out
    dq, dk, dv = (
        writable(buffer, x.shape, x.dtype, x.device, inputs)
        for buffer, x in zip(buffers, (q, k, v), strict=True)
    )
    sink_terms = None if sink is None else allocate(problem.lse_shape, torch.float32, q.device)
    target.function(spec)(
        *_call(spec, problem, target, readable(_cast(out, q.dtype)), _cast(lse, torch.float32), precision),
        readable(_cast(d_out, q.dtype)),
        *map(batched, (dq, dk, dv)),
        *(
            _absent(q.device, torch.float32, 3) if x is None else _by_head(x.float())
            for x in (d_lse, sink_terms)
        ),
        *_scratch(spec, problem),
    )
    if sink is None or sink_terms is None:
        return dq, dk, dv, None
    return dq, dk, dv, _by_head(sink_terms).sum((0, 2)).to(sink.dtype)


def _serving(spec: KernelSpec, problem: Problem, target: Target) -> tuple[Any, ...]:
    device, splits = problem.q.device, split_count(spec, problem, target.sm_count)
    one = _absent(device, torch.float32, 2) if spec.fp8_cache else None
    if splits == 1:
        partials = _absent(device, torch.float32, 5), _absent(device, torch.float32, 4)
    else:
        shapes = (1, *problem.out_shape)[-4:], (1, *problem.lse_shape)[-3:]
        partials = (
            allocate((splits, *shapes[0]), torch.float32, device),
            allocate((splits, *shapes[1]), torch.float32, device),
        )
    return problem.page_table, *(one if x is None else x for x in problem.descales), splits, *partials


def _scratch_blocks(spec: KernelSpec, batch: int, shape: tuple[int, ...]) -> int:
    """How many query blocks each head has in the backward's scratch. `shape` is q's."""
    rows, tile = shape[-3], spec.config.tile_q
    if len(shape) == 3:
        return most_blocks(rows, batch, tile)
    return batch * -(-rows // tile)


def _scratch(spec: KernelSpec, problem: Problem) -> tuple[Tensor | None, ...]:
    q, tile_q, tile_k = problem.q, spec.config.tile_q, spec.config.tile_k
    blocks = q.shape[-2], _scratch_blocks(spec, problem.batch, q.shape)
    return (
        allocate((*blocks, spec.statistics * tile_q), torch.float32, q.device),
        allocate((*blocks, 0 if spec.dq_apart else tile_q * spec.qk_dim), torch.float32, q.device),
        allocate(blocks, torch.int32, q.device) if spec.deterministic else None,
        allocate((*blocks, tile_q), torch.float32, q.device) if spec.corrects_dq else None,
        _plan(spec, problem, q, tile_q) if spec.ragged else None,
        _plan(spec, problem, problem.k, tile_k),
    )


def _plan(spec: KernelSpec, problem: Problem, own: Tensor, tile: int) -> Tensor:
    blocks = most_blocks(math.prod(tuple(own.shape)[:-2]), problem.batch, tile) if spec.ragged else 0
    return allocate((plan_ints(blocks),), torch.int32, own.device)


def _call(
    spec: KernelSpec, problem: Problem, target: Target, out: Tensor, lse: Tensor, precision: Sequence[Tensor]
) -> tuple[Any, ...]:
    """The arguments that both passes start with."""
    q, k, v = readable(problem.q), readable(problem.k), readable(problem.v)
    device, slopes, sink = q.device, problem.alibi_slopes, problem.sink
    lengths: Sequence[Tensor | None] = _DENSE
    if spec.ragged:
        absent = _absent(device, torch.int32, 1)
        lengths = [absent if x is None else x for x in problem.q_lengths + problem.k_lengths]
    left, right = problem.left, problem.right
    everything = q.shape[1] + (k.shape[1] if problem.page_table is None else problem.key_rows)
    return (
        q,
        k,
        v,
        out,
        _by_head(lse),
        *lengths,
        problem.scale,
        problem.softcap,
        everything if left is None or left > everything else left,
        everything if right is None or right > everything else right,
        None if slopes is None else slopes.float(),
        _absent(device, torch.float32, 1) if sink is None else sink.float().contiguous(),
        problem.batch,
        target.sm_count,
        *((batched(precision[0]), precision[1]) if precision else (None, None)),
    )


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)  # `to` is slow even when it does nothing


def _by_head(rows: Tensor) -> Tensor:
    """A value for each row, as (batch, heads, length)."""
    return rows if rows.ndim == 3 else rows[None]


@cache
def _absent(device: torch.device, dtype: torch.dtype, rank: int) -> Tensor:
    """An empty tensor tells a kernel that an optional argument was not given."""
    return allocate((0,) * rank, dtype, device)
