"""The forward and the backward, outside autograd: shares the work between fused kernels and tiles."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from warploom.core.conditions import without_autocast
from warploom.core.problem import Problem
from warploom.core.sequences import Sequences, batched, locate, on_host
from warploom.reference.attention import flash, fused, tiled
from warploom.reference.attention.tiled import Gradients, Upstream


def forward(problem: Problem) -> tuple[Tensor, Tensor]:
    """Return out and the LSE, both contiguous. The LSE has the dtype that it was computed in."""
    with torch.no_grad(), without_autocast(problem.q):
        if problem.precise:
            out, lse = forward(_widened(problem))
            return out.to(problem.q.dtype), lse
        if problem.dropout is None and flash.takes(problem):
            return flash.forward(problem)
        if piece := _whole(problem):
            out, lse = fused.cpu_forward(problem, piece)
            return out.contiguous().detach(), lse.contiguous()
        pieces, rest = _share_out(problem)
        out, lse = tiled.forward(problem, rest)
        for piece in pieces:
            batched(out)[piece.queries], piece.of_lse(lse)[:] = fused.cpu_forward(problem, piece)
        return out, lse


def by_sdpa(problem: Problem) -> Tensor | None:
    """Out from torch's own attention, with its autograd, or None if that cannot give it."""
    if problem.precise or problem.dropped is not None or _hides_last_keys(problem):
        return None
    with without_autocast(problem.q):
        if (out := fused.public_sdpa(problem)) is not None or problem.dropout is None:
            return out
        return flash.forward(problem)[0] if flash.takes(problem) else None


def widest_dtype(x: Tensor) -> torch.dtype:
    return torch.float32 if x.device.type == "mps" else torch.float64


def _widened(problem: Problem) -> Problem:
    """Precision the plain way: both passes in float64, or in float32 on a device that lacks it."""
    q, k, v = (x.to(widest_dtype(x)) for x in (problem.q, problem.k, problem.v))
    return problem._replace(q=q, k=k, v=v, precise=False)


def backward(problem: Problem, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None) -> Gradients:
    """Return dq, dk, dv and the sinks' gradient.

    `out` and `lse` may be merged over more keys than the problem holds. Then dk and dv are those of its
    keys, and dq is their share. A precise problem computes its unmerged rows again, since they are rounded.
    """
    if problem.fp8:
        raise TypeError(f"k is {problem.k.dtype}, but FP8 attention has no backward")
    if problem.precise:
        wide = _widened(problem)
        own_out, own_lse = forward(wide)
        is_own = lse.to(problem.lse_dtype) == own_lse.to(problem.lse_dtype)
        out, lse = torch.where(is_own.mT[..., None], own_out, out), torch.where(is_own, own_lse, lse)
        *gradients, d_sink = backward(wide, out, lse, d_out, d_lse)
        dq, dk, dv = (x.to(problem.q.dtype) for x in gradients)
        return dq, dk, dv, d_sink
    upstream = Upstream(out, lse, d_out, d_lse)
    with torch.no_grad(), without_autocast(problem.q):
        if d_lse is not None:  # torch's kernel has no such input
            return tiled.backward(problem, locate(problem), upstream)
        if problem.dropout is None and flash.takes(problem):
            return flash.backward(problem, upstream)
        if piece := _whole(problem):
            dq, dk, dv = (x.contiguous() for x in fused.cpu_backward(problem, piece, upstream))
            return dq, dk, dv, None
        pieces, rest = _share_out(problem)
        dq, dk, dv, d_sink = tiled.backward(problem, rest, upstream)
        for piece in pieces:
            parts = fused.cpu_backward(problem, piece, upstream)
            batched(dq)[piece.queries], batched(dk)[piece.keys], batched(dv)[piece.keys] = parts
        return dq, dk, dv, d_sink


@contextmanager
def in_a_fixed_order(problem: Problem, deterministic: bool) -> Iterator[None]:
    """For a backward. torch has only a global switch for the order of its own sums."""
    if not (deterministic and _sums_in_any_order(problem)):
        yield
        return
    was_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=only_warned)


def _sums_in_any_order(problem: Problem) -> bool:
    return problem.q.is_cuda


def _hides_last_keys(problem: Problem) -> bool:
    """Whether a dense call has keys after all that its rows see. torch's kernels let NaN in from those."""
    if problem.bottom_right or problem.right is None:
        return False
    return problem.q.shape[-3] + problem.right < problem.key_rows


def _whole(problem: Problem) -> fused.Piece | None:
    suits = on_host(problem.q) and problem.dropped is None and not _hides_last_keys(problem)
    return fused.whole(problem) if suits else None


def _share_out(problem: Problem) -> tuple[list[fused.Piece], Sequences]:
    """The pieces for torch's CPU kernel, and the rest for tiles."""
    if problem.dropped is not None and on_host(problem.q) and problem.dropped.any():
        return [], locate(problem)  # torch's masks have no such offset
    pieces, rest = fused.take_sequences(problem, locate(problem))
    return list(map(_without_hidden_keys, pieces)), rest


def _without_hidden_keys(piece: fused.Piece) -> fused.Piece:
    (_, rows), (entry, keys) = piece.queries, piece.keys
    end = min(keys.stop, keys.start + rows.stop - rows.start) if piece.causal else keys.stop
    return piece._replace(keys=(entry, slice(keys.start, end)))
