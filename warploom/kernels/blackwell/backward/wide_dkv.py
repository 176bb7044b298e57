"""dK and dV for the widest heads, for a pair of CTAs. A tile is 256 keys, of which each CTA has half.

Tensor memory has room for one gradient at a time. So a tile takes two *sweeps* over its query blocks, and dQ
is left to `wide_dq`. That is eight MMAs for five, but all at the full rate, and with no accumulator for dQ.

    first sweep    | S (128) | dP, then dS (128) | dK (256) |
    second sweep   | S (128) | P                 | dV (256) |

S is free as soon as it is read. A name with `_t` is read transposed, and a pair must load that apart.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, cute
from cutlass.memory.smem import SmemAllocator

from warploom.kernels.blackwell import mma, tmem
from warploom.kernels.blackwell.backward import roles, wide_dq
from warploom.kernels.blackwell.backward.roles import Buffer, Cta, Roles, make_streams, operand
from warploom.kernels.blackwell.backward.softmax_grad import Block, Half, StagedStatistics, statistics_layout
from warploom.kernels.blackwell.cluster import Cluster, Relay
from warploom.kernels.blackwell.tmem import LANES
from warploom.kernels.common.call import Call
from warploom.kernels.common.loads import Lagging, load_backward
from warploom.kernels.common.order import Work
from warploom.kernels.common.query_blocks import QueryBlocks
from warploom.kernels.common.split_sum import Target
from warploom.kernels.common.tile import Tile, Tiling
from warploom.kernels.common.tma import Mapped, Stream
from warploom.kernels.common.tracing import Record
from warploom.kernels.spec import KernelSpec

_QUERIES = 128
_RUN = _QUERIES // 2  # a warpgroup's part of a block, and a CTA's
_DP_COLUMN, _GRADIENT_COLUMN = 128, 256


class Shapes(Record):
    def __init__(self, spec: KernelSpec) -> None:
        self.spec, self.tiling = spec, Tiling.of(spec)
        self.buffers = {
            "k": Buffer(LANES, spec.qk_dim),
            "v": Buffer(LANES, spec.v_dim),
            "q": Buffer(_RUN, spec.qk_dim),
            "d_out": Buffer(_RUN, spec.v_dim),
            "q_t": Buffer(_QUERIES, max(spec.qk_dim, spec.v_dim) // 2),  # the second sweep has dO here
        }

    def statistics_layout(self) -> cute.Layout:
        return statistics_layout(self.spec)


class Pipeline(Record):
    """What the roles share."""

    def __init__(self, shapes: Shapes, maps: tuple[Mapped, ...], blocks: QueryBlocks, work: Work) -> None:
        spec, smem, cluster = shapes.spec, SmemAllocator(), Cluster(shapes.spec)
        streams = make_streams(smem, spec, shapes.buffers, maps[:-1])
        self.k, self.v, self.q, self.d_out = map(cluster.split_rows, streams[:-1])
        self.q_t = cluster.split_columns(streams[-1])
        self.d_out_t = copy.copy(self.q_t)  # the second sweep's, in the same ring and with the same cursor
        self.d_out_t.source = maps[-1]
        self.statistics = StagedStatistics(smem, spec, blocks)
        self.cta = Cta(smem, shapes.tiling, work, cluster, dq_warps=0)
        self.channels = [*streams, self.statistics]

    def sweeps(self, wrap: Callable[[Stream], Any]) -> list[tuple[Any, ...]]:
        """The order of the loads. A transposed operand meets dS or P, a block behind the others."""
        q, q_t, d_out, d_out_t = map(wrap, (self.q, self.q_t, self.d_out, self.d_out_t))
        return [(q, Lagging(q_t), d_out), (q, Lagging(d_out_t))]


def load(pipe: Pipeline) -> None:
    sweeps = [(pipe.statistics, *streams) for streams in pipe.sweeps(lambda stream: stream)]
    load_backward(pipe.cta.tiles, (pipe.k, pipe.v), sweeps, pipe.statistics.riders)


def relay(pipe: Pipeline) -> None:
    load_backward(pipe.cta.tiles, (Relay(pipe.k), Relay(pipe.v)), pipe.sweeps(Relay))


class MmaWarp(Record):
    def __init__(self, pipe: Pipeline) -> None:
        self.pipe, self.cta, self.issuer = pipe, pipe.cta, pipe.cta.issuer()

    def run(self) -> None:
        self.cta.issue_mmas(self.issuer, (self.pipe.k, self.pipe.v), [self.dk_step, self.dv_step])

    @cute.jit
    def dk_step(self, number: Int32, more: Any) -> None:
        if more:
            self.cta.make(self.issuer, 0, self.pipe.k, self.pipe.q, self.cta.scores)
        if number >= 0:
            self.add_to_gradient(self.pipe.q_t, first=number == 0)
        if more:
            self.cta.make(self.issuer, _DP_COLUMN, self.pipe.v, self.pipe.d_out, self.cta.d_scores)
            self.cta.reclaim_scores(first=number < 0)

    @cute.jit
    def dv_step(self, number: Int32, more: Any) -> None:
        if more:
            self.cta.make(self.issuer, 0, self.pipe.k, self.pipe.q, self.cta.scores)
        if number >= 0:
            self.add_to_gradient(self.pipe.d_out_t, first=number == 0)
        if more:
            mma.signal(self.cta.d_scores)  # there is no dP, but its columns are free for the next P
            self.cta.reclaim_scores(first=number < 0)

    def add_to_gradient(self, stream: Stream, first: Any) -> None:
        stream.wait()
        self.cta.reclaim_d_scores()
        factors = mma.InTensorMemory(_DP_COLUMN, _RUN, _RUN)
        self.issuer.multiply(_GRADIENT_COLUMN, factors, operand(stream, True), accumulate=~first)
        mma.release(stream)


class SoftmaxGrad(Record):
    def __init__(self, pipe: Pipeline, dk: Target, dv: Target, group: Int32) -> None:
        self.pipe, self.cta, self.half = pipe, pipe.cta, Half(pipe.cta, group, pipe.statistics.read)
        self.dk, self.dv = dk, dv

    def run(self) -> None:
        self.cta.for_each_tile(self.run_tile)

    def run_tile(self, tile: Tile) -> None:
        half, walk = self.half, self.cta.tiles.walk(tile)
        half.visit(walk, self.dk_step)
        half.store_gradients(walk, (self.dk, _GRADIENT_COLUMN, self.cta.spec.qk_dim, self.cta.options.scale))
        half.visit(walk, self.dv_step)
        half.store_gradients(walk, (self.dv, _GRADIENT_COLUMN, self.cta.spec.v_dim, Float32(1)))

    def dk_step(self, block: Block) -> None:
        self.pipe.statistics.wait()
        self.half.make_d_scores(block)
        self.pipe.statistics.release()  # the lanes have met since they read them

    def dv_step(self, block: Block) -> None:
        self.pipe.statistics.wait()
        chunks = self.half.load_scores()
        tmem.release(self.cta.scores)
        self.half.softmax_under_dp(block, chunks)
        for index, weights in enumerate(chunks):
            self.half.put_over_dp(block.dropped(weights), index)
        tmem.finish_stores()
        tmem.release(self.cta.d_scores)
        self.pipe.statistics.release()


@cute.kernel
def backward(shapes: Constexpr, maps: Any, dk: Target, dv: Target, blocks: QueryBlocks, work: Work) -> None:
    pipe = Pipeline(shapes, maps, blocks, work)
    Roles(
        load=partial(load, pipe),
        mma=lambda: MmaWarp(pipe).run(),
        relay=partial(relay, pipe),
        softmax_grad=lambda group: SoftmaxGrad(pipe, dk, dv, group).run(),
    ).run(pipe.cta, pipe.channels)


def launch(spec: KernelSpec, call: Call, stream: CUstream) -> None:
    shapes = Shapes(spec)
    roles.launch_by_keys(
        backward, shapes, {**shapes.buffers, "d_out_t": shapes.buffers["q_t"]}, call, stream, wide_dq.launch
    )
