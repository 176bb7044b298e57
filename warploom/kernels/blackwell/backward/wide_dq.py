"""dQ above dim 128, for a pair of CTAs. It follows the kernel for dK and dV, and reads the same statistics.

A tile is 256 queries of one head, of which each CTA has half, and it visits blocks of keys as a forward does.
So dQ is summed in tensor memory, in a fixed order, and a thread keeps its query's statistics for the tile.

    S = Q K'    dP = dO V'    dQ += dS K        | S (128) | dP, then dS (128) | dQ (256) |

S is free as soon as it is read. `k_t` is K as it is read transposed, which a pair must load apart.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, cute
from cutlass.memory.smem import SmemAllocator

from warploom.kernels.blackwell import mma, tmem
from warploom.kernels.blackwell.backward import roles
from warploom.kernels.blackwell.backward.roles import Buffer, Cta, Roles, make_streams, operand
from warploom.kernels.blackwell.backward.softmax_grad import Half, statistics_layout
from warploom.kernels.blackwell.cluster import Cluster, Relay
from warploom.kernels.blackwell.tmem import CHUNK, LANES
from warploom.kernels.common.call import Call
from warploom.kernels.common.gradients import map_operands
from warploom.kernels.common.loads import Lagging, load_backward
from warploom.kernels.common.order import Work
from warploom.kernels.common.own_dq import Accumulator
from warploom.kernels.common.plan import launch_planner
from warploom.kernels.common.query_blocks import QueryBlocks, block_of
from warploom.kernels.common.row_sums import OwnSums
from warploom.kernels.common.split_sum import Target
from warploom.kernels.common.tile import Tile, Tiling
from warploom.kernels.common.tma import Mapped, Stream
from warploom.kernels.common.tracing import Record, quotient, variables
from warploom.kernels.spec import KernelSpec

_KEYS = 128
_RUN = _KEYS // 2  # a warpgroup's part of a block, and a CTA's
_DP_COLUMN, _DQ_COLUMN = 128, 256


def _buffers(spec: KernelSpec) -> dict[str, Buffer]:
    return {
        "q": Buffer(LANES, spec.qk_dim),
        "d_out": Buffer(LANES, spec.v_dim),
        "k": Buffer(_RUN, spec.qk_dim),
        "v": Buffer(_RUN, spec.v_dim),
        "k_t": Buffer(_KEYS, spec.qk_dim // 2),
    }


class Pipeline(Record):
    """What the roles share."""

    def __init__(self, tiling: Tiling, maps: tuple[Mapped, ...], work: Work) -> None:
        smem, cluster = SmemAllocator(), Cluster(tiling.spec)
        self.channels = streams = make_streams(smem, tiling.spec, _buffers(tiling.spec), maps)
        self.q, self.d_out, self.k, self.v = map(cluster.split_rows, streams[:-1])
        self.k_t = cluster.split_columns(streams[-1])
        self.cta = Cta(smem, tiling, work, cluster, dq_warps=0)


def load(pipe: Pipeline, wrap: Callable[[Stream], Any] = lambda stream: stream) -> None:
    """The transposed K meets dS, a block behind the others."""
    q, d_out, k, v, k_t = map(wrap, (pipe.q, pipe.d_out, pipe.k, pipe.v, pipe.k_t))
    load_backward(pipe.cta.tiles, (q, d_out), [(k, Lagging(k_t), v)])


class MmaWarp(Record):
    def __init__(self, pipe: Pipeline) -> None:
        self.pipe, self.cta, self.issuer = pipe, pipe.cta, pipe.cta.issuer()

    def run(self) -> None:
        self.cta.issue_mmas(self.issuer, (self.pipe.q, self.pipe.d_out), [self.step])

    @cute.jit
    def step(self, number: Int32, more: Any) -> None:
        if more:
            self.cta.make(self.issuer, 0, self.pipe.q, self.pipe.k, self.cta.scores)
        if number >= 0:
            self.add_to_dq(first=number == 0)
        if more:
            self.cta.make(self.issuer, _DP_COLUMN, self.pipe.d_out, self.pipe.v, self.cta.d_scores)
            self.cta.reclaim_scores(first=number < 0)

    def add_to_dq(self, first: Any) -> None:
        self.pipe.k_t.wait()
        self.cta.reclaim_d_scores()
        d_scores = mma.InTensorMemory(_DP_COLUMN, _RUN, _RUN)
        self.issuer.multiply(_DQ_COLUMN, d_scores, operand(self.pipe.k_t, True), accumulate=~first)
        mma.release(self.pipe.k_t)


class SoftmaxGrad(Record):
    def __init__(self, cta: Cta, dq: cute.Tensor, blocks: QueryBlocks, group: Int32) -> None:
        self.cta, self.dq, self.blocks = cta, dq, blocks
        self.statistics, self.sums = variables(Float32, cta.spec.statistics, 0.0), OwnSums(cta.spec, 1)
        self.half = Half(
            cta,
            group,
            lambda block, group, index, which: variables(Float32, CHUNK, self.statistics[which]),
            self.sums,
        )

    def run(self) -> None:
        self.cta.for_each_tile(self.run_tile)

    def run_tile(self, tile: Tile) -> None:
        spec, walk = self.cta.spec, self.cta.tiles.walk(tile)
        self.fetch_statistics(tile)
        self.sums.totals.fill(0.0)
        self.half.visit(walk, self.half.make_d_scores)
        target: Any = Target(self.dq)
        scale = self.cta.options.scale
        if spec.corrects_dq:
            target, scale = Accumulator(spec, self.blocks), None
            target.add_row_sum(
                tile, self.cta.first_row + tmem.own_lane(), self.half.group, self.sums.totals[0]
            )
        self.half.store_gradients(walk, (target, _DQ_COLUMN, spec.qk_dim, scale))

    @cute.jit
    def fetch_statistics(self, tile: Tile) -> None:
        spec, first_row = self.cta.spec, tile.first_row + self.cta.first_row
        if first_row < tile.length:
            number = self.blocks.first(spec, tile.sequence, tile.start) + quotient(first_row, LANES)
            block = block_of(self.blocks.scratch.statistics, tile.head, number, statistics_layout(spec))
            for which in cutlass.range_constexpr(spec.statistics):
                self.statistics[which] = block[tmem.own_lane(), which]


@cute.kernel
def backward_dq(tiling: Constexpr, maps: Any, dq: cute.Tensor, blocks: QueryBlocks, work: Work) -> None:
    pipe = Pipeline(tiling, maps, work)
    Roles(
        load=partial(load, pipe),
        mma=lambda: MmaWarp(pipe).run(),
        relay=partial(load, pipe, Relay),
        softmax_grad=lambda group: SoftmaxGrad(pipe.cta, dq, blocks, group).run(),
    ).run(pipe.cta, pipe.channels)


def launch(spec: KernelSpec, call: Call, stream: CUstream) -> None:
    tiling = Tiling(spec, by_queries=True, tile_rows=2 * LANES, block_rows=_KEYS)
    plan = call.query_plan if spec.ragged else call.key_plan  # both are free by now
    launch_planner(call, {tiling: plan}, stream)
    work, maps = (
        Work.of(tiling, call, plan),
        map_operands(spec, call, {x: y.shape for x, y in _buffers(spec).items()}),
    )
    backward_dq(tiling, maps, call.gradients.dq, QueryBlocks.of(spec, call), work).launch(
        **work.launch_options(tiling, call.sm_count, roles.THREADS), stream=stream
    )
