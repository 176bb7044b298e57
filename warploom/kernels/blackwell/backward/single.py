"""The backward of one CTA. A tile is 128 keys of one key head, and a thread has one of them.

It visits the query blocks that see it, for each query head of its group. P is computed under the dK, dQ and
dP of the block before; dS under dV and the next S. Tensor memory:

    dim 64    | S, P (128) | dP, dS (128)          | dQ (64) | dK (64) | dV (64) |
    dim 128   | S, P (128) | dP, dS, dQ (128)      | dK (128)          | dV (128)          |
    192/128   | S, P (64) | dP, dS (64) | dQ (64)  | dK (192)                   | dV (128) |
    wider     | S, P (64) | dP, dS (64) | dQ (128)      | dK, and then dV (256)            |

Wider heads take two *sweeps* over the blocks, one for dK and dQ and one for dV. A dQ that is wider than its
columns goes in pieces.
"""

from functools import partial
from typing import Any, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, cute
from cutlass.memory.smem import SmemAllocator

from warploom.kernels.blackwell import mma, tmem
from warploom.kernels.blackwell.backward import roles
from warploom.kernels.blackwell.backward.dq import (
    Collector,
    DqChannels,
    dq_stages,
    stage_d_scores,
)
from warploom.kernels.blackwell.backward.roles import Buffer, Cta, Roles, make_streams, operand
from warploom.kernels.blackwell.backward.softmax_grad import (
    Block,
    Half,
    StagedStatistics,
    precise_room,
    statistics_layout,
)
from warploom.kernels.blackwell.budget import TENSOR_COLUMNS
from warploom.kernels.blackwell.cluster import Cluster
from warploom.kernels.blackwell.tmem import LANES
from warploom.kernels.common import tma
from warploom.kernels.common.call import Call, element_type
from warploom.kernels.common.dq_reduce import dq_reduce
from warploom.kernels.common.loads import load_backward
from warploom.kernels.common.operand import Operand
from warploom.kernels.common.order import Work
from warploom.kernels.common.query_blocks import QueryBlocks
from warploom.kernels.common.row_sums import GuardedSums, sums_by_keys
from warploom.kernels.common.split_sum import Target
from warploom.kernels.common.tile import Tile, Tiling
from warploom.kernels.common.tma import Mapped, TileShape
from warploom.kernels.common.tracing import Record
from warploom.kernels.spec import KernelSpec

_LEAST_DQ_ROOM = 12 * 1024  # in 16-bit elements: what a second stage of dO must leave for dQ


class Sweep(NamedTuple):
    """Which gradients a pass over the query blocks makes. dQ comes with dK."""

    dk: bool
    dv: bool


class Shapes(Record):
    def __init__(self, spec: KernelSpec) -> None:
        self.spec, self.tiling, (tile_q, _, stages, *_) = spec, Tiling.of(spec), spec.config
        k, v, q = Buffer(LANES, spec.qk_dim), Buffer(LANES, spec.v_dim), Buffer(tile_q, spec.qk_dim, stages)
        self.d_scores = TileShape(LANES, tile_q, 64)
        rest = k.size + v.size + q.size + self.d_scores.size + precise_room(spec)
        d_out_stages = stages if spec.chip.fits(rest + stages * tile_q * spec.v_dim + _LEAST_DQ_ROOM) else 1
        self.dq_stages = dq_stages(spec, rest + d_out_stages * tile_q * spec.v_dim)
        self.buffers = {"k": k, "v": v, "q": q, "d_out": Buffer(tile_q, spec.v_dim, d_out_stages)}

        room = TENSOR_COLUMNS - 2 * tile_q
        together = spec.qk_dim + spec.v_dim + (64 if tile_q < LANES else 0) <= room
        self.sweeps = [Sweep(True, True)] if together else [Sweep(True, False), Sweep(False, True)]
        room -= spec.qk_dim + spec.v_dim if together else max(spec.qk_dim, spec.v_dim)
        self.dq_over_dp = tile_q == LANES and room < spec.qk_dim
        widths = (each for each in (spec.qk_dim, 128, 64, 32) if spec.qk_dim % each == 0)
        self.dq_width = next(each for each in widths if each <= (128 if self.dq_over_dp else min(room, 128)))
        self.dp_column, self.dq_column = tile_q, tile_q if self.dq_over_dp else 2 * tile_q
        self.dk_column = 2 * tile_q + (0 if self.dq_over_dp else self.dq_width)
        self.dv_column = self.dk_column + spec.qk_dim * together
        # A thread of collect_dq holds all its columns at once.
        self.registers = (48, 144, 160) if self.dq_width > 64 else roles.REGISTERS

    def statistics_layout(self) -> cute.Layout:
        return statistics_layout(self.spec)

    def accumulator_layout(self) -> cute.Layout:
        """(row, column). A thread has a row, so with this order a warp stores 512 adjacent bytes at once."""
        rows = self.spec.config.tile_q
        return cute.make_layout((rows, (4, self.spec.qk_dim // 4)), stride=(4, (1, 4 * rows)))


class Pipeline(Record):
    """What the roles share. S is released once P is in its place, and dP once dS is."""

    def __init__(self, shapes: Shapes, maps: tuple[Mapped, ...], blocks: QueryBlocks, work: Work) -> None:
        self.shapes, spec, smem, cluster = shapes, shapes.spec, SmemAllocator(), Cluster(shapes.spec)
        self.staged_d_scores = tma.allocate(smem, element_type(spec), shapes.d_scores.size)
        self.k, self.v, self.q, self.d_out = streams = make_streams(smem, spec, shapes.buffers, maps)
        self.dq = DqChannels(smem, spec, cluster, shapes.dq_stages)
        staged = partial(GuardedSums, smem, spec, self.panel_of_d_scores, roles.GRAD_WARPS)
        self.row_sums = sums_by_keys(spec, smem, roles.GRAD_WARPS, staged)
        self.statistics = StagedStatistics(smem, spec, blocks)
        self.cta = Cta(smem, shapes.tiling, work, cluster, roles.DQ_WARPS)
        self.channels = [self.dq, self.row_sums, *streams, self.statistics]

    def panel_of_d_scores(self, stage: Int32, panel: int) -> cute.Pointer:
        return self.staged_d_scores + self.shapes.d_scores.offset(0, panel * self.shapes.d_scores.panel)


def load(pipe: Pipeline) -> None:
    sweeps = [(pipe.statistics, pipe.q, pipe.d_out)] * len(pipe.shapes.sweeps)
    load_backward(pipe.cta.tiles, (pipe.k, pipe.v), sweeps, pipe.statistics.riders)


class MmaWarp(Record):
    def __init__(self, pipe: Pipeline) -> None:
        self.pipe, self.shapes, self.cta, self.issuer = pipe, pipe.shapes, pipe.cta, pipe.cta.issuer()
        self.run_width = self.shapes.spec.config.tile_q // roles.GROUPS  # of each warpgroup's P and dS
        self.next_q = pipe.q.fork()

    def run(self) -> None:
        sweeps = [partial(self.step, makes) for makes in self.shapes.sweeps]
        self.cta.issue_mmas(self.issuer, (self.pipe.k, self.pipe.v), sweeps)

    @cute.jit
    def step(self, makes: Constexpr, number: Int32, more: Any) -> None:
        looks_ahead = self.pipe.q.stages > 1
        if cutlass.const_expr(looks_ahead):
            if more:
                self.score()
        if cutlass.const_expr(makes.dk):
            if number >= 0:
                self.add_to_dk(first=number == 0)
                self.make_dq()
        if more:
            if cutlass.const_expr(not looks_ahead):
                self.score()
            self.use_d_out(makes, first=number < 0)

    def score(self) -> None:
        self.next_q.wait()
        self.issuer.multiply(0, operand(self.pipe.k), operand(self.next_q), accumulate=False)
        mma.signal(self.cta.scores)
        self.next_q.advance()

    def use_d_out(self, makes: Sweep, first: Any) -> None:
        pipe, shapes = self.pipe, self.shapes
        pipe.d_out.wait()
        if makes.dk:
            if shapes.dq_over_dp:
                mma.acquire(pipe.dq.made)
            self.issuer.multiply(shapes.dp_column, operand(pipe.v), operand(pipe.d_out), accumulate=False)
            mma.signal(self.cta.d_scores)
        if not makes.dv:
            mma.release(pipe.d_out)
        self.cta.reclaim_scores(first)
        if not makes.dk:
            mma.release(pipe.q)
        if makes.dv:
            weights = mma.InTensorMemory(0, self.run_width, self.run_width)
            self.issuer.multiply(shapes.dv_column, weights, operand(pipe.d_out, True), accumulate=~first)
            mma.release(pipe.d_out)

    def add_to_dk(self, first: Any) -> None:
        self.cta.reclaim_d_scores()
        d_scores = mma.InTensorMemory(self.shapes.dp_column, self.run_width, self.run_width)
        self.issuer.multiply(self.shapes.dk_column, d_scores, operand(self.pipe.q, True), accumulate=~first)
        mma.release(self.pipe.q)

    def make_dq(self) -> None:
        pipe, shapes = self.pipe, self.shapes
        d_scores = Operand.of(pipe.staged_d_scores, shapes.d_scores, is_transposed=True)
        for piece in range(shapes.spec.qk_dim // shapes.dq_width):
            if not shapes.dq_over_dp:
                mma.acquire(pipe.dq.made)
            keys = operand(pipe.k, True).part(shapes.dq_width, piece)
            self.issuer.multiply(shapes.dq_column, d_scores, keys, accumulate=False)
            mma.publish(pipe.dq.made)


class SoftmaxGrad(Record):
    def __init__(self, pipe: Pipeline, dk: Target, dv: Target, group: Int32) -> None:
        self.pipe, self.cta, self.half = (
            pipe,
            pipe.cta,
            Half(pipe.cta, group, pipe.statistics.read, pipe.row_sums),
        )
        self.stager = mma.Stager(pipe.staged_d_scores, pipe.shapes.d_scores, 0, self.half.first_column)
        self.dk = dk, pipe.shapes.dk_column, self.cta.spec.qk_dim, self.cta.options.scale
        self.dv = dv, pipe.shapes.dv_column, self.cta.spec.v_dim, Float32(1)

    def run(self) -> None:
        self.cta.for_each_tile(self.run_tile)

    def run_tile(self, tile: Tile) -> None:
        walk = self.cta.tiles.walk(tile)
        for makes in self.pipe.shapes.sweeps:
            self.half.visit(walk, partial(self.step, makes))
            self.half.store_gradients(walk, *[self.dv] * makes.dv, *[self.dk] * makes.dk)

    def step(self, makes: Sweep, block: Block) -> None:
        pipe, half = self.pipe, self.half
        pipe.statistics.wait()
        chunks = half.load_scores()
        for index, chunk in enumerate(chunks):
            weights = half.softmax(block, chunk, index).fold_into(chunk)
            if makes.dv:
                half.put_over_scores(block.dropped(weights), index, half.width)
        if makes.dv:
            tmem.finish_stores()
        tmem.release(self.cta.scores)
        if makes.dk:  # which takes dS from tensor memory, and dQ from shared memory
            tmem.wait(self.cta.d_scores)
            d_scores = [
                half.put_over_dp(half.d_scores(block, x, index), index) for index, x in enumerate(chunks)
            ]
            pipe.row_sums.acquire()
            stage_d_scores(self.stager, d_scores)
            tmem.finish_stores()
            tmem.release(self.cta.d_scores)
            pipe.row_sums.publish()
        pipe.statistics.release()  # the lanes have met since they read them


@cute.jit
def collect_dq(pipe: Pipeline) -> None:
    shapes, tiles = pipe.shapes, pipe.cta.tiles
    collector, tile = Collector(pipe.cta, pipe.dq, shapes.dq_column, shapes.dq_width), tiles.next()
    while tile.exists:
        for _ in cutlass.range(tiles.walk(tile).count * (shapes.spec.qk_dim // shapes.dq_width), unroll=1):
            collector.collect()
        tile = tiles.next()


@cute.kernel
def backward(shapes: Constexpr, maps: Any, dk: Target, dv: Target, blocks: QueryBlocks, work: Work) -> None:
    pipe = Pipeline(shapes, maps, blocks, work)
    Roles(
        load=partial(load, pipe),
        mma=lambda: MmaWarp(pipe).run(),
        softmax_grad=lambda group: SoftmaxGrad(pipe, dk, dv, group).run(),
        collect_dq=partial(collect_dq, pipe),
        dq_reduce=partial(dq_reduce, pipe.dq.staged, pipe.row_sums, pipe.cta.tiles, blocks),
    ).run(pipe.cta, pipe.channels, shapes.registers)


def launch(spec: KernelSpec, call: Call, stream: CUstream) -> None:
    shapes = Shapes(spec)
    roles.launch_by_keys(backward, shapes, shapes.buffers, call, stream)
