"""Context parallelism: each rank keeps its queries, and the keys go round a ring (Liu et al., 2023)."""

import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from warploom.core.arguments import NO_WINDOW, Scale, Window, make_problem
from warploom.core.checks import (
    check_count,
    check_flag,
    check_indices,
    check_length_values,
    check_local,
    checks_values,
)
from warploom.core.conditions import is_traced
from warploom.core.head_dims import TMA_BYTES, padded, trimmed
from warploom.core.problem import Lengths
from warploom.core.transforms import FirstOrder, Results, map_by_heads
from warploom.integrations.ring_parts import Backward, Forward, PreciseBackward, PreciseForward, at, widened
from warploom.integrations.ring_plan import Block, Plan, hops, positions
from warploom.interface import dispatch
from warploom.reference.attention.passes import widest_dtype

_KEYS_TAG, _GRADIENTS_TAG = 0, 2


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: "dist.ProcessGroup | None" = None,
    softmax_scale: Scale = None,
    causal: bool = False,
    zigzag: bool = True,
    softcap: float | None = 0.0,
    learnable_sink: Tensor | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    sm_margin: int = 0,
    window_size: Window = NO_WINDOW,
    cu_seqlens: Tensor | None = None,
    precise: bool = False,
) -> Any:
    """Attention over a sequence that is shared among the ranks of `group`. Every rank must call it.

    q, k and v are this rank's rows, (batch, length, heads, dim), with the same shapes on every rank. Any mask
    needs them to be the rows that `ring_positions` names. Returns these rows' `out`, or `(out, lse)`.
    With `cu_seqlens` they are (tokens, heads, dim). It holds the offsets of the sequences that are packed
    into all ranks' tokens, and is the same on every rank.
    """
    check_local("q", q)
    own_offsets = None
    if cu_seqlens is not None:
        check_indices("cu_seqlens", cu_seqlens, q, "q")
        if not len(cu_seqlens):
            raise ValueError("cu_seqlens is empty: it needs one entry more than the batch")
        own_offsets = cu_seqlens.new_zeros(1)  # the real ones reach past this rank's rows
    if q.ndim != (4 if cu_seqlens is None else 3):
        raise ValueError(
            f"q must be (batch, length, heads, dim), or packed with cu_seqlens, not {tuple(q.shape)}"
        )
    problem = make_problem(
        *(q, k, v, own_offsets, own_offsets),
        softmax_scale=softmax_scale,
        softcap=softcap,
        causal=causal,
        window_size=window_size,
        learnable_sink=learnable_sink,
        precise=precise,
    )
    q, k, v = problem.q, problem.k, problem.v  # autocast may have cast them
    scale = problem.scale if problem.traced_scale is None else problem.traced_scale.item()
    options = {"softmax_scale": scale, "softcap": softcap, "sm_margin": check_count("sm_margin", sm_margin)}
    if problem.fp8:
        raise TypeError(f"k is {k.dtype}, and ring_attention does not take FP8")
    rows, (rank, size) = q.shape[-3], _place_in(group)
    plan = Plan(size, rows, check_flag("zigzag", zigzag), problem.left, problem.right)
    if cu_seqlens is not None and checks_values(q):
        check_length_values("all ranks", "", Lengths(cu_seqlens), len(cu_seqlens) - 1, size * rows)
    offsets = None if cu_seqlens is None else cu_seqlens.long().cummax(0).values
    ring = _Ring(group, rank, plan, offsets)
    if os.environ.get("WARPLOOM_CHECK_LENGTHS") == "1":
        ring.check_agreement(q, k, v)
    if problem.has_mask or offsets is not None:
        if rows != k.shape[-3]:
            raise ValueError(f"q has {rows} rows and k has {k.shape[-3]}: a masked ring needs them equal")
        if zigzag and size > 1 and rows % 2:
            raise ValueError(f"q has {rows} rows, and zigzag needs an even number on each rank")
    deterministic, return_lse = (
        check_flag("deterministic", deterministic),
        check_flag("return_lse", return_lse),
    )
    # Kernels keep a state. The reference path is precise in float64.
    keeps_state = problem.precise and dispatch.route(problem._replace(batch=problem.batch or 1)) is not None
    if keeps_state:
        q, k, v = (padded(x, TMA_BYTES // x.element_size()) for x in (q, k, v))
    elif problem.precise:
        q, k, v = (x.to(widest_dtype(x)) for x in (q, k, v))
    out, lse, *_ = _RingAttention.apply(ring, options, deterministic, keeps_state, q, k, v, learnable_sink)  # type: ignore[no-untyped-call]
    if problem.precise:
        out, lse = trimmed(out, problem.v).to(problem.out_dtype), lse.to(problem.lse_dtype)
    return (out, lse) if return_lse else out


def ring_positions(length: int, *, group: "dist.ProcessGroup | None" = None, zigzag: bool = True) -> Tensor:
    """Which rows of a sequence of `length` this rank holds, as int64 on the CPU.

    With `zigzag`, rank r of n has pieces r and 2n - 1 - r of 2n. Without, it has piece r of n.
    """
    length = check_count("length", length)
    rank, size = _place_in(group)
    count = 2 * size if check_flag("zigzag", zigzag) and size > 1 else size
    if length % count:
        raise ValueError(f"length is {length}, and {size} ranks need a multiple of {count}")
    return positions(Plan(size, length // size, zigzag).pieces(rank), "cpu")


def _place_in(group: "dist.ProcessGroup | None") -> tuple[int, int]:
    """This rank, and the size of the ring."""
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError("a ring needs a process group: call torch.distributed.init_process_group first")
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a ProcessGroup that holds this rank, or None, not {group!r}")
    return dist.get_rank(group), dist.get_world_size(group)


class _Transfer(NamedTuple):
    sent: list[Tensor]  # kept alive until the transfer ends
    received: list[Tensor]
    requests: list[Any]

    def wait(self) -> list[Tensor]:
        for request in self.requests:
            request.wait()
        return self.received


class _Ring(NamedTuple):
    group: "dist.ProcessGroup | None"
    rank: int
    plan: Plan
    offsets: Tensor | None  # of the packed sequences, over all ranks' rows
    stride: int = 1  # the next rank is so many on

    def check_agreement(self, *operands: Tensor) -> None:
        """The opt-in check. It waits for every rank."""
        calls: list[Any] = [None] * self.plan.size
        offsets = None if self.offsets is None else self.offsets.tolist()
        own = [(*x.shape, x.dtype) for x in operands], self.plan, f"cu_seqlens={offsets}"
        dist.all_gather_object(calls, own, self.group)
        for rank, call in enumerate(calls):
            if call != calls[0]:
                raise ValueError(f"q, k and v are {call} on rank {rank}, but {calls[0]} on rank 0")

    def pass_on(self, tensors: list[Tensor], tag: int) -> _Transfer:
        """Start to send to the next rank, and to receive from the previous one."""
        # A backend sends the bytes at a tensor's pointer, which are its values only if it is plain.
        sent = [_plain_copy(x) if is_traced(x) else x.contiguous() for x in tensors]
        received = [torch.empty_like(x) for x in sent]
        operations = [
            dist.P2POp(operation, x, group=self.group, tag=tag + index, group_peer=peer % self.plan.size)
            for index, pair in enumerate(zip(sent, received, strict=True))
            for operation, x, peer in (
                (dist.isend, pair[0], self.rank + self.stride),
                (dist.irecv, pair[1], self.rank - self.stride),
            )
        ]
        return _Transfer(sent, received, dist.batch_isend_irecv(operations))

    def visit(self, k: Tensor, v: Tensor) -> Iterator[tuple[Block | None, Tensor, Tensor]]:
        """Each rank's keys, this rank's first. The next ones travel while the caller computes."""
        last = hops(self.plan)
        for step in range(last + 1):
            transfer = self.pass_on([k, v], _KEYS_TAG) if step < last else None
            block = self.plan.block(self.rank, (self.rank - step) % self.plan.size, self.offsets, k.device)
            yield block, k, v
            if transfer:
                k, v = transfer.wait()


def _plain_copy(x: Tensor) -> Tensor:
    return torch.empty(x.shape, dtype=x.dtype, device=x.device).copy_(x)


class _RingAttention(FirstOrder):
    @staticmethod
    def forward(
        ring: _Ring, options: dict[str, Any], deterministic: bool, precise: bool, *tensors: Any
    ) -> tuple[Tensor, ...]:
        q, k, v, sink = tensors
        parts = (PreciseForward if precise else Forward)(q, sink, options)
        for step, (block, their_k, their_v) in enumerate(ring.visit(k, v)):
            if block:
                parts.add(step, block, their_k, their_v)
        return parts.results()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.ring, options, deterministic, _, *operands = inputs
        ctx.save_for_backward(*operands, *output)
        ctx.options = {**options, "deterministic": deterministic}
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        (q, k, v, sink, out, lse, *state), (d_out, d_lse, *_) = ctx.saved_tensors, upstream
        given = q, k, v, sink, out, lse, torch.zeros_like(out) if d_out is None else d_out, d_lse, *state
        gradients = _RingGradients.apply(ctx.ring, ctx.options, bool(state), *given)  # type: ignore[no-untyped-call]
        return None, None, None, None, *gradients, *[None] * (sink is None)

    @staticmethod
    def vmap(info: Any, dims: tuple[Any, ...], *arguments: Any) -> Results:
        return map_by_heads(_RingAttention.apply, info.batch_size, dims, arguments)


class _RingGradients(FirstOrder):
    """A node of its own, so that a second derivative reaches it and is refused."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        """Nothing is kept, but `torch.func` wants the method."""

    @staticmethod
    def vmap(info: Any, dims: tuple[Any, ...], *arguments: Any) -> Results:
        return map_by_heads(_RingGradients.apply, info.batch_size, dims, arguments)

    @staticmethod
    def forward(ring: _Ring, options: dict[str, Any], precise: bool, *tensors: Any) -> tuple[Tensor, ...]:
        (q, k, v, sink), upstream = tensors[:4], tensors[4:]
        parts = (PreciseBackward if precise else Backward)(q, sink, upstream, options)
        steps, last = ring.visit(k, v), hops(ring.plan)
        first = next(steps)[0]
        assert first is not None
        dk, dv, *d_sink = parts.add(0, first, k, v)
        dk, dv = widened(dk), widened(dv)
        # The sums for dK and dV follow their keys round the ring, one step behind, and then go home.
        transfer = ring.pass_on([dk, dv], _GRADIENTS_TAG) if last else _Transfer([], [dk, dv], [])
        for step, (block, their_k, their_v) in enumerate(steps, 1):
            shares = parts.add(step, block, their_k, their_v) if block else ()
            dk, dv = transfer.wait()
            if block:
                dk[at(block.keys)] += shares[0]
                dv[at(block.keys)] += shares[1]
            transfer = ring._replace(stride=1 if step < last else -last).pass_on([dk, dv], _GRADIENTS_TAG)
        dk, dv = transfer.wait()
        return parts.dq(), dk.to(k.dtype), dv.to(v.dtype), *d_sink
