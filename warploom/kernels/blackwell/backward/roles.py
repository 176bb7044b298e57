"""The warps of each backward kernel, and the operands that its producer loads.

    role             warps   takes                       gives
    schedule         1       the plan                    tiles
    load (producer)  1       tiles                       the tile's operands, then each block's (TMA)
    mma              1       operands, P, dS             S, dP, and the gradients
    softmax_grad     8       S, dP, statistics           P, dS; at the end, the tile's gradients
    collect_dq       4       dQ in tensor memory         dQ in shared memory
    dq_reduce        1       dQ in shared memory         the accumulator of dQ (bulk reduction)

A kernel that makes no partial dQ leaves the last two idle.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Int32, cute

from warploom.kernels.blackwell import mma, tmem
from warploom.kernels.blackwell.cluster import Cluster
from warploom.kernels.common import tma
from warploom.kernels.common.call import Call, element_type
from warploom.kernels.common.channel import Channel
from warploom.kernels.common.gradients import map_operands, surround
from warploom.kernels.common.operand import Operand
from warploom.kernels.common.order import Work
from warploom.kernels.common.split_sum import Partial, Target
from warploom.kernels.common.tile import Tiling
from warploom.kernels.common.tma import Mapped, Stream, TileShape
from warploom.kernels.common.tracing import WARP_SIZE, Record, quotient, set_registers, warp_index
from warploom.kernels.spec import KernelSpec

GROUPS = 2  # warpgroups of softmax_grad
GRAD_WARPS, DQ_WARPS = GROUPS * tmem.WARPS, tmem.WARPS + 1
THREADS = 16 * WARP_SIZE
# Of the first warpgroup, which has a role for each warp, of collect_dq, and of softmax_grad.
REGISTERS = 56, 104, 176
_MMA_WARP, _LOAD_WARP, _SCHEDULE_WARP, _REDUCE_WARP = range(4)
_LAUNCH_REGISTERS = 128


class Buffer(NamedTuple):
    """An operand's ring in shared memory, as one CTA has it."""

    rows: int
    columns: int
    stages: int = 1

    @property
    def shape(self) -> TileShape:
        return TileShape(self.rows, self.columns, tma.panel_width(self.columns))

    @property
    def size(self) -> int:
        return self.stages * self.shape.size


def make_streams(
    smem: Any, spec: KernelSpec, buffers: Mapping[str, Buffer], maps: Sequence[Mapped]
) -> list[Stream]:
    # All tiles come before any barrier, which would push the next to a new multiple of its alignment.
    pointers = [tma.allocate(smem, element_type(spec), each.size) for each in buffers.values()]
    return [
        Stream(smem, source, each.shape, pointer, each.stages, consumer_warps=1, zero_tail=spec.ragged)
        for each, source, pointer in zip(buffers.values(), maps, pointers, strict=True)
    ]


def operand(stream: Stream, is_transposed: bool = False) -> Operand:
    """The stream's current stage."""
    return Operand.of(stream.buffer, stream.shape, is_transposed).stage(stream.stage)


class Cta(Record):
    """What the roles of any of the kernels share, besides operands."""

    def __init__(self, smem: Any, tiling: Tiling, work: Work, cluster: Cluster, dq_warps: int) -> None:
        self.spec, self.tiling, self.options, self.cluster = tiling.spec, tiling, work.options, cluster
        self.first_row = cluster.rank * tmem.LANES  # of the tile
        # S and dP lie in tensor memory, and so do the tile's gradients once they are complete.
        self.scores, self.d_scores, self.gradients = (
            cluster.from_mmas(smem, 1, GRAD_WARPS) for _ in range(3)
        )
        self.drained = cluster.from_mmas(smem, 1, consumer_warps=0)
        self.tiles = cluster.scheduler(smem, tiling, work, 2 + GRAD_WARPS + dq_warps)
        self.memory = tmem.Allocation(smem, cluster)
        self.channels = [self.scores, self.d_scores, self.gradients, self.drained, self.tiles]

    def issuer(self) -> mma.Issuer:
        return mma.Issuer(self.memory.base(), self.cluster.ctas)

    @cute.jit
    def issue_mmas(self, issuer: mma.Issuer, held: Sequence[Stream], sweeps: Constexpr) -> None:
        """Each sweep over a tile's blocks is a function `step(n, more)`: end block n, start the next."""
        tile = self.tiles.next()
        while tile.exists:
            for index in cutlass.range_constexpr(len(held)):
                held[index].wait()
            for index in cutlass.range_constexpr(len(sweeps)):
                self._sweep(issuer, sweeps[index], self.tiles.walk(tile).count)
            for index in cutlass.range_constexpr(len(held)):
                mma.release(held[index])
            tile = self.tiles.next()
        mma.signal(self.drained)

    @cute.jit
    def _sweep(self, issuer: mma.Issuer, step: Constexpr, steps: Int32) -> None:
        for number in cutlass.range(-1, steps, unroll=1):
            issuer.begin_step(number + 1)
            step(number, number + 1 < steps)
        if steps == 0:
            self.gradients.acquire()
        mma.publish(self.gradients)

    def make(self, issuer: mma.Issuer, column: int, held: Stream, streamed: Stream, result: Channel) -> None:
        """S or dP, where no later MMA reads the same buffer of `streamed`."""
        streamed.wait()
        issuer.multiply(column, operand(held), operand(streamed), accumulate=False)
        mma.signal(result)
        mma.release(streamed)

    @cute.jit
    def reclaim_scores(self, first: Any) -> None:
        """For the MMA warp. At a sweep's first block, the last sweep's gradients must be out too."""
        if first:
            self.gradients.acquire()  # the fence of the wait that follows covers this one
        mma.reclaim(self.scores)
        self.scores.advance()

    def reclaim_d_scores(self) -> None:
        mma.reclaim(self.d_scores)
        self.d_scores.advance()

    @cute.jit
    def for_each_tile(self, work: Constexpr) -> None:
        tile = self.tiles.next()
        while tile.exists:
            work(tile)
            tile = self.tiles.next()


def _idle() -> None: ...


class Roles(Record):
    """Each is called with no argument, but `softmax_grad` with the number of its warpgroup."""

    def __init__(
        self,
        load: Callable[[], None],
        mma: Callable[[], None],
        softmax_grad: Callable[[Int32], None],
        relay: Callable[[], None] = _idle,  # the MMA warp of a pair's second CTA
        collect_dq: Callable[[], None] = _idle,
        dq_reduce: Callable[[], None] = _idle,
    ) -> None:
        self.load, self.mma, self.softmax_grad = load, mma, softmax_grad
        self.relay, self.collect_dq, self.dq_reduce = relay, collect_dq, dq_reduce

    @cute.jit
    def run(self, cta: Cta, channels: Sequence[Channel], registers: Constexpr = REGISTERS) -> None:
        warp = warp_index()
        cta.cluster.meet()  # a pair allocates together, so both must have started
        if warp == _MMA_WARP:
            cta.memory.allocate()
        cta.cluster.initialise(*channels, *cta.channels)
        if warp < tmem.WARPS:
            set_registers(registers[0], _LAUNCH_REGISTERS)
            if warp == _MMA_WARP:
                cta.cluster.lead_or_relay(self.mma, self.relay)
                cta.drained.wait()  # so that no MMA or commit outlives the CTA
            elif warp == _LOAD_WARP:
                self.load()
            elif warp == _SCHEDULE_WARP:
                cta.tiles.run()
            else:
                self.dq_reduce()
        elif warp < 2 * tmem.WARPS:
            set_registers(registers[1], _LAUNCH_REGISTERS)
            self.collect_dq()
        else:
            set_registers(registers[2], _LAUNCH_REGISTERS)
            self.softmax_grad(quotient(warp, tmem.WARPS) - 2)
        cta.memory.free(owner=warp == _MMA_WARP)


def launch_by_keys(
    kernel: Any, shapes: Any, buffers: Mapping[str, Buffer], call: Call, stream: CUstream, then: Any = None
) -> None:
    """For a kernel whose tiles are keys, and `then` the launch of any for dQ, with the small ones around."""
    work = Work.of(shapes.tiling, call, call.key_plan)
    maps = map_operands(shapes.spec, call, {name: each.shape for name, each in buffers.items()})
    targets = map(Target, (call.gradients.dk, call.gradients.dv), Partial.of(call.gradients))
    with surround(shapes, call, stream) as blocks:
        kernel(shapes, maps, *targets, blocks, work).launch(
            **work.launch_options(shapes.tiling, call.sm_count, THREADS), stream=stream
        )
        if then:
            then(shapes.spec, call, stream)
