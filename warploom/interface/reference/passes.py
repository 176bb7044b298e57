"""The forward and the backward: shares the work between fused kernels and tiles, and joins autograd."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from warploom.interface.problem import Problem, restore, save
from warploom.interface.reference import fused, tiled
from warploom.interface.reference.sequences import batched, locate, on_host
from warploom.interface.reference.tiled import Gradients, Upstream


def attention(problem: Problem, return_lse: bool) -> tuple[Tensor, Tensor | None]:
    """Return out, and the LSE if it is asked for. Both are contiguous and differentiable."""
    q = problem.q
    if problem.precise:
        out, lse = attention(_widened(problem), return_lse)
        return out.to(q.dtype), None if lse is None else lse.to(problem.lse_dtype)
    with without_autocast(q):
        if q.is_cuda and not return_lse and (by_sdpa := fused.public_sdpa(problem)) is not None:
            return by_sdpa, None
        if problem.needs_gradient:
            out, lse = _Attention.apply(problem, *problem.differentiable)  # type: ignore[no-untyped-call]
        else:
            out, lse = _forward(problem)
    return out, lse.to(problem.lse_dtype) if return_lse else None


def _widened(problem: Problem) -> Problem:
    """Precision the plain way: both passes in float64, or in float32 on a device that lacks it."""
    wide = torch.float32 if problem.q.device.type == "mps" else torch.float64
    q, k, v = (x.to(wide) for x in (problem.q, problem.k, problem.v))
    return problem._replace(q=q, k=k, v=v, precise=False)


def backward(problem: Problem, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None) -> Gradients:
    """Return dq, dk, dv and the sinks' gradient.

    `out` and `lse` may be merged over more keys than the problem holds. Then dk and dv are those of its
    keys, and dq is their share. A precise problem computes its own again, since they are rounded.
    """
    if problem.fp8:
        raise TypeError(f"k is {problem.k.dtype}, but FP8 attention has no backward")
    if problem.precise:
        wide = _widened(problem)
        *gradients, d_sink = backward(wide, *_forward(wide), d_out, d_lse)
        dq, dk, dv = (x.to(problem.q.dtype) for x in gradients)
        return dq, dk, dv, d_sink
    upstream = Upstream(out, lse, d_out, d_lse)
    with torch.no_grad(), without_autocast(problem.q):
        if d_lse is not None:  # torch's kernel has no such input
            return tiled.backward(problem, locate(problem), upstream)
        if on_host(problem.q) and (piece := fused.whole(problem)):
            dq, dk, dv = (x.contiguous() for x in fused.cpu_backward(problem, piece, upstream))
            return dq, dk, dv, None
        pieces, rest = fused.take_sequences(problem, locate(problem))
        dq, dk, dv, d_sink = tiled.backward(problem, rest, upstream)
        for piece in pieces:
            parts = fused.cpu_backward(problem, piece, upstream)
            batched(dq)[piece.queries], batched(dk)[piece.keys], batched(dv)[piece.keys] = parts
        return dq, dk, dv, d_sink


def _forward(problem: Problem) -> tuple[Tensor, Tensor]:
    with torch.no_grad():
        if problem.dropped is not None and (not on_host(problem.q) or problem.dropped.any()):
            return tiled.forward(problem, locate(problem))  # torch's masks have no such offset
        if on_host(problem.q) and (piece := fused.whole(problem)):
            out, lse = fused.cpu_forward(problem, piece)
            return out.contiguous().detach(), lse.contiguous()
        pieces, rest = fused.take_sequences(problem, locate(problem))
        out, lse = tiled.forward(problem, rest)
        for piece in pieces:
            batched(out)[piece.queries], piece.of_lse(lse)[:] = fused.cpu_forward(problem, piece)
        return out, lse


def without_autocast(x: Tensor) -> AbstractContextManager[Any]:
    device = x.device.type
    active = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.autocast(device, enabled=False) if active else nullcontext()


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, problem: Problem, *differentiable: Tensor) -> tuple[Tensor, Tensor]:
        out, lse = _forward(problem)
        save(ctx, problem, out, lse)
        return out, lse

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        problem, (out, lse) = restore(ctx)
        gradients = backward(problem, out, lse, torch.zeros_like(out) if d_out is None else d_out, d_lse)
        return None, *gradients[: len(problem.differentiable)]
