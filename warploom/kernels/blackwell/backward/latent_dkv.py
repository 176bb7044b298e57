"""dK and dV at dims such as 192/128, for a pair of CTAs. A tile is 256 keys, of which each CTA has half.

Both gradients fit in tensor memory, but only if S and dP take turns in one slot, and P and dS in another.
dQ is left to `wide_dq`.

    | S or dP (128) | P or dS (64) | dK (192) | dV (128) |

P is computed under dK and dP, and dS under dV and the next S. The loads are those of `pair`.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, cute
from cutlass.memory.smem import SmemAllocator

from warploom.kernels.blackwell import mma, tmem
from warploom.kernels.blackwell.backward import pair, roles, wide_dq
from warploom.kernels.blackwell.backward.roles import Buffer, Cta, Roles, make_streams, operand
from warploom.kernels.blackwell.backward.softmax_grad import Block, Half, StagedStatistics, statistics_layout
from warploom.kernels.blackwell.cluster import Cluster
from warploom.kernels.blackwell.tmem import CHUNK, LANES
from warploom.kernels.common.call import Call, element_type
from warploom.kernels.common.order import Work
from warploom.kernels.common.query_blocks import QueryBlocks
from warploom.kernels.common.split_sum import Target
from warploom.kernels.common.tile import Tile, Tiling
from warploom.kernels.common.tma import Mapped, Stream
from warploom.kernels.common.tracing import Record
from warploom.kernels.spec import KernelSpec

_QUERIES = 128
_RUN = _QUERIES // 2  # a warpgroup's part of a block, and a CTA's
_FACTORS_COLUMN, _DK_COLUMN = 128, 192
_REGISTERS = 56, 24, 216  # a thread holds P and dP at once, and collect_dq is idle


class Shapes(Record):
    def __init__(self, spec: KernelSpec) -> None:
        self.spec, self.tiling = spec, Tiling.of(spec)
        self.buffers = {
            "k": Buffer(LANES, spec.qk_dim),
            "v": Buffer(LANES, spec.v_dim),
            "q": Buffer(_RUN, spec.qk_dim),
            "d_out": Buffer(_RUN, spec.v_dim),
            "q_t": Buffer(_QUERIES, spec.qk_dim // 2),
            "d_out_t": Buffer(_QUERIES, spec.v_dim // 2),
        }

    def statistics_layout(self) -> cute.Layout:
        return statistics_layout(self.spec)


class Pipeline(Record):
    """What the roles share. `cta.scores` is the first slot, and `factors` the second."""

    def __init__(self, shapes: Shapes, maps: tuple[Mapped, ...], blocks: QueryBlocks, work: Work) -> None:
        spec, smem, cluster = shapes.spec, SmemAllocator(), Cluster(shapes.spec)
        streams = make_streams(smem, spec, shapes.buffers, maps)
        self.k, self.v, self.q, self.d_out = map(cluster.split_rows, streams[:4])
        self.q_t, self.d_out_t = map(cluster.split_columns, streams[4:])
        self.held, self.streamed = (self.k, self.v), (self.q, self.q_t, self.d_out, self.d_out_t)
        self.factors = cluster.to_mmas(smem, 1, roles.GRAD_WARPS, is_released=True)
        self.statistics = StagedStatistics(smem, spec, blocks)
        self.cta = Cta(smem, shapes.tiling, work, cluster, dq_warps=0)
        self.dv_column = _DK_COLUMN + spec.qk_dim
        self.channels = [*streams, self.factors, self.statistics]


class MmaWarp(Record):
    def __init__(self, pipe: Pipeline) -> None:
        self.pipe, self.cta, self.issuer = pipe, pipe.cta, pipe.cta.issuer()

    def run(self) -> None:
        self.cta.issue_mmas(self.issuer, self.pipe.held, [self.step])

    @cute.jit
    def step(self, number: Int32, more: Any) -> None:
        if more:
            self.fill_slot(self.pipe.k, self.pipe.q)
        if number >= 0:
            self.add_to(_DK_COLUMN, self.pipe.q_t, first=number == 0)
        if more:
            self.fill_slot(self.pipe.v, self.pipe.d_out)
            if number < 0:
                self.cta.gradients.acquire()  # the fence of the wait that follows covers this one
            self.add_to(self.pipe.dv_column, self.pipe.d_out_t, first=number < 0)

    def fill_slot(self, held: Stream, streamed: Stream) -> None:
        mma.acquire(self.cta.scores)
        self.cta.make(self.issuer, 0, held, streamed, self.cta.scores)
        self.cta.scores.advance()

    def add_to(self, column: int, stream: Stream, first: Any) -> None:
        stream.wait()
        tmem.wait(self.pipe.factors)
        factors = mma.InTensorMemory(_FACTORS_COLUMN, _RUN, _RUN // 2)
        self.issuer.multiply(column, factors, operand(stream, True), accumulate=~first)
        mma.release(self.pipe.factors)
        mma.release(stream)


class SoftmaxGrad(Record):
    def __init__(self, pipe: Pipeline, dk: Target, dv: Target, group: Int32) -> None:
        self.pipe, self.cta, self.half = pipe, pipe.cta, Half(pipe.cta, group, pipe.statistics.read)
        spec, scale = self.cta.spec, self.cta.options.scale
        self.gradients = (dv, pipe.dv_column, spec.v_dim, Float32(1)), (dk, _DK_COLUMN, spec.qk_dim, scale)

    def run(self) -> None:
        self.cta.for_each_tile(self.run_tile)

    def run_tile(self, tile: Tile) -> None:
        walk = self.cta.tiles.walk(tile)
        self.half.visit(walk, self.step)
        self.half.store_gradients(walk, *self.gradients)

    def step(self, block: Block) -> None:
        pipe, half, dtype = self.pipe, self.half, element_type(self.cta.spec)
        pipe.statistics.wait()
        weights = half.load_scores()
        tmem.release(self.cta.scores)
        plain = (half.softmax(block, x, n).fold_into(x) for n, x in enumerate(weights))
        self.hand_over([block.dropped(x).rounded(dtype) for x in plain])
        d_scores = half.load_scores()  # the slot now holds dP
        tmem.release(self.cta.scores)
        self.hand_over([half.from_dp(block, x, weights[n], n).rounded(dtype) for n, x in enumerate(d_scores)])
        pipe.statistics.release()  # the lanes have met since they read them

    def hand_over(self, chunks: Sequence[cute.Tensor]) -> None:
        mma.acquire(self.pipe.factors)
        first = self.half.lanes + _FACTORS_COLUMN + self.half.group * (_RUN // 2)
        for index, chunk in enumerate(chunks):
            tmem.store(first + index * CHUNK // 2, chunk)
        tmem.finish_stores()
        tmem.before_signal()
        self.pipe.factors.publish()


@cute.kernel
def backward(shapes: Constexpr, maps: Any, dk: Target, dv: Target, blocks: QueryBlocks, work: Work) -> None:
    pipe = Pipeline(shapes, maps, blocks, work)
    Roles(
        load=partial(pair.load, pipe),
        mma=lambda: MmaWarp(pipe).run(),
        relay=partial(pair.relay, pipe),
        softmax_grad=lambda group: SoftmaxGrad(pipe, dk, dv, group).run(),
    ).run(pipe.cta, pipe.channels, _REGISTERS)


def launch(spec: KernelSpec, call: Call, stream: CUstream) -> None:
    shapes = Shapes(spec)
    roles.launch_by_keys(backward, shapes, shapes.buffers, call, stream, wide_dq.launch)
