"""Context parallelism: each rank keeps its queries, and the keys go round a ring (Liu et al., 2023).

The zigzag order that balances a causal mask is from Zilin Zhu's ring-flash-attention.
"""

import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from warploom.core.arguments import Scale, make_problem
from warploom.core.checks import check_count, check_flag, check_local
from warploom.core.conditions import is_traced
from warploom.core.transforms import FirstOrder, Results, map_by_heads
from warploom.interface.passes import flash_attn_backward, flash_attn_forward
from warploom.reference.merge import merge_attention

_ALL = slice(None)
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
) -> Any:
    """Attention over a sequence that is shared among the ranks of `group`. Every rank must call it.

    q, k and v are this rank's rows, (batch, length, heads, dim), with the same shapes on every rank. A causal
    mask needs them to be the rows that `ring_positions` names. Returns these rows' `out`, or `(out, lse)`.
    """
    check_local("q", q)
    problem = make_problem(
        q, k, v, softmax_scale=softmax_scale, softcap=softcap, causal=causal, learnable_sink=learnable_sink
    )
    q, k, v = problem.q, problem.k, problem.v  # autocast may have cast them
    scale = problem.scale if problem.traced_scale is None else problem.traced_scale.item()
    options = {"softmax_scale": scale, "softcap": softcap, "sm_margin": check_count("sm_margin", sm_margin)}
    if problem.fp8:
        raise TypeError(f"k is {k.dtype}, and ring_attention does not take FP8")
    ring = _Ring.of(group, causal, check_flag("zigzag", zigzag))
    if os.environ.get("WARPLOOM_CHECK_LENGTHS") == "1":
        ring.check_agreement(q, k, v)
    if causal and q.shape[1] != k.shape[1]:
        raise ValueError(f"q has {q.shape[1]} rows and k has {k.shape[1]}: a causal ring needs them equal")
    if causal and zigzag and ring.size > 1 and q.shape[1] % 2:
        raise ValueError(f"q has {q.shape[1]} rows, and zigzag needs an even number on each rank")
    deterministic, return_lse = (
        check_flag("deterministic", deterministic),
        check_flag("return_lse", return_lse),
    )
    out, lse = _RingAttention.apply(ring, options, deterministic, q, k, v, learnable_sink)  # type: ignore[no-untyped-call]
    return (out, lse) if return_lse else out


def ring_positions(length: int, *, group: "dist.ProcessGroup | None" = None, zigzag: bool = True) -> Tensor:
    """Which rows of a sequence of `length` this rank holds, as int64 on the CPU.

    With `zigzag`, rank r of n has pieces r and 2n - 1 - r of 2n. Without, it has piece r of n.
    """
    length = check_count("length", length)
    ring = _Ring.of(group, True, check_flag("zigzag", zigzag))
    count = 2 * ring.size if zigzag and ring.size > 1 else ring.size
    if length % count:
        raise ValueError(f"length is {length}, and {ring.size} ranks need a multiple of {count}")
    pieces = torch.arange(length).view(count, length // count)
    return pieces[[ring.rank] if count == ring.size else [ring.rank, count - 1 - ring.rank]].flatten()


class _Block(NamedTuple):
    """The part of one step's scores that the mask leaves."""

    queries: slice = _ALL
    keys: slice = _ALL
    causal: bool = False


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
    size: int
    causal: bool
    zigzag: bool

    @classmethod
    def of(cls, group: "dist.ProcessGroup | None", causal: bool, zigzag: bool) -> "_Ring":
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError(
                "a ring needs a process group: call torch.distributed.init_process_group first"
            )
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group must be a ProcessGroup that holds this rank, or None, not {group!r}")
        return cls(group, dist.get_rank(group), dist.get_world_size(group), causal, zigzag)

    def check_agreement(self, *operands: Tensor) -> None:
        """The opt-in check. It waits for every rank."""
        calls: list[Any] = [None] * self.size
        own = [(*x.shape, x.dtype) for x in operands], f"causal={self.causal}, zigzag={self.zigzag}"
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
            dist.P2POp(operation, x, group=self.group, tag=tag + index, group_peer=peer % self.size)
            for index, pair in enumerate(zip(sent, received, strict=True))
            for operation, x, peer in (
                (dist.isend, pair[0], self.rank + 1),
                (dist.irecv, pair[1], self.rank - 1),
            )
        ]
        return _Transfer(sent, received, dist.batch_isend_irecv(operations))

    def visit(self, k: Tensor, v: Tensor) -> Iterator[tuple[_Block | None, Tensor, Tensor]]:
        """Each rank's keys, this rank's first. The next ones travel while the caller computes."""
        for step in range(self.size):
            transfer = self.pass_on([k, v], _KEYS_TAG) if step + 1 < self.size else None
            yield self._block((self.rank - step) % self.size, k.shape[1] // 2), k, v
            if transfer:
                k, v = transfer.wait()

    def _block(self, source: int, half: int) -> _Block | None:
        if not self.causal or source == self.rank:
            return _Block(causal=self.causal)
        if not self.zigzag:
            return _Block() if source < self.rank else None
        # An earlier rank's two pieces enclose this rank's, and a later rank's lie between them.
        return _Block(keys=slice(half)) if source < self.rank else _Block(queries=slice(half, None))


def _plain_copy(x: Tensor) -> Tensor:
    return torch.empty(x.shape, dtype=x.dtype, device=x.device).copy_(x)


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


class _RingAttention(FirstOrder):
    """The sinks join the first step only, which covers every row: so each counts once."""

    @staticmethod
    def forward(
        ring: _Ring,
        options: dict[str, Any],
        deterministic: bool,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sink: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        steps = ring.visit(k, v)
        next(steps)
        out, lse = flash_attn_forward(q, k, v, causal=ring.causal, learnable_sink=sink, **options)
        out = _widened(out)
        for block, their_k, their_v in steps:
            if block:
                rows, keys, _ = block
                part, part_lse = flash_attn_forward(q[:, rows], their_k[:, keys], their_v[:, keys], **options)
                out[:, rows], lse[..., rows] = merge_attention(
                    [out[:, rows], part], [lse[..., rows], part_lse]
                )
        return out.to(q.dtype), lse

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.ring, options, deterministic, *operands = inputs
        ctx.save_for_backward(*operands, *output)
        ctx.options = {**options, "deterministic": deterministic}
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        (q, k, v, sink, out, lse), (d_out, d_lse) = ctx.saved_tensors, upstream
        d_out = torch.zeros_like(out) if d_out is None else d_out
        gradients = _RingGradients.apply(ctx.ring, ctx.options, q, k, v, sink, out, lse, d_out, d_lse)  # type: ignore[no-untyped-call]
        return None, None, None, *gradients, *[None] * (sink is None)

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
    def forward(ring: _Ring, options: dict[str, Any], *tensors: Any) -> tuple[Tensor, ...]:
        q, k, v, sink, out, lse, d_out, d_lse = tensors

        def gradients(block: _Block, k: Tensor, v: Tensor, sink: Tensor | None = None) -> tuple[Tensor, ...]:
            rows, keys, causal = block
            operands = d_out[:, rows], q[:, rows], k[:, keys], v[:, keys], out[:, rows], lse[..., rows]
            upstream = None if d_lse is None else d_lse[..., rows]
            return flash_attn_backward(
                *operands, d_lse=upstream, causal=causal, learnable_sink=sink, **options
            )

        steps = ring.visit(k, v)
        next(steps)
        own = gradients(_Block(causal=ring.causal), k, v, sink)
        dq, dk, dv = map(_widened, own[:3])
        # The sums for dK and dV follow their keys round the ring, one step behind.
        transfer = ring.pass_on([dk, dv], _GRADIENTS_TAG) if ring.size > 1 else _Transfer([], [dk, dv], [])
        for block, their_k, their_v in steps:
            shares = gradients(block, their_k, their_v) if block else ()
            dk, dv = transfer.wait()
            if block:
                dq[:, block.queries] += shares[0]
                dk[:, block.keys] += shares[1]
                dv[:, block.keys] += shares[2]
            transfer = ring.pass_on([dk, dv], _GRADIENTS_TAG)
        dk, dv = transfer.wait()
        return dq.to(q.dtype), dk.to(k.dtype), dv.to(v.dtype), *own[3:]
