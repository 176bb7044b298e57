"""The backward of a pair of CTAs at dims 96 and 128. A tile is 256 keys, of which each CTA has half.

Each CTA makes dQ for half of a block's queries over all 256 keys, which halves the traffic to the
accumulator. They exchange half of dS for that, under the MMAs for dK and the next dP. Tensor memory:

    | S (128)                   | dP, dS (128) | dK (128) | dV (128) |
    | P (32) | dQ (64) | P (32) |

A pair splits a B operand along N, so one that is also read transposed (a name with `_t`) is loaded twice.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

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
from warploom.kernels.blackwell.cluster import LEADER, Cluster, Relay, in_cta
from warploom.kernels.blackwell.tmem import LANES
from warploom.kernels.common import tma
from warploom.kernels.common.call import Call, element_type
from warploom.kernels.common.channel import Channel
from warploom.kernels.common.dq_reduce import dq_reduce
from warploom.kernels.common.loads import Lagging, load_backward
from warploom.kernels.common.operand import Operand
from warploom.kernels.common.order import Work
from warploom.kernels.common.query_blocks import QueryBlocks
from warploom.kernels.common.row_sums import ReadingSums, sums_by_keys
from warploom.kernels.common.split_sum import Target
from warploom.kernels.common.tile import Tile, Tiling
from warploom.kernels.common.tma import Mapped, TileShape
from warploom.kernels.common.tracing import WARP_SIZE, Record, select, warp_index
from warploom.kernels.spec import KernelSpec

_QUERIES, _KEYS = 128, 2 * LANES
_RUN = _QUERIES // 2  # a warpgroup's part of a block, and a CTA's
_DQ_COLUMN, _DP_COLUMN, _DK_COLUMN, _DV_COLUMN = 32, 128, 256, 384
_BETWEEN_WEIGHTS = 96  # each warpgroup writes P at the outer end of its S
_D_SCORES = TileShape(_KEYS, _RUN, 64)


class Shapes(Record):
    def __init__(self, spec: KernelSpec) -> None:
        self.spec, self.tiling = spec, Tiling.of(spec)
        self.buffers = {
            "k": Buffer(LANES, spec.qk_dim),
            "v": Buffer(LANES, spec.v_dim),
            "k_t": Buffer(_KEYS, spec.qk_dim // 2),
            "q": Buffer(_RUN, spec.qk_dim),
            "d_out": Buffer(_RUN, spec.v_dim),
            "d_out_t": Buffer(_QUERIES, spec.v_dim // 2),
            "q_t": Buffer(_QUERIES, spec.qk_dim // 2),
        }
        taken = sum(each.size for each in self.buffers.values()) + _D_SCORES.size + LANES * _RUN
        self.dq_stages = dq_stages(spec, taken + precise_room(spec))
        self.registers = (56, 88, 184) if spec.has_derivative else roles.REGISTERS

    def statistics_layout(self) -> cute.Layout:
        return statistics_layout(self.spec)

    def accumulator_layout(self) -> cute.Layout:
        """(row, column). Each CTA has half of the rows, and its upper lanes the upper half of the columns."""
        dim = self.spec.qk_dim
        shape = (_RUN, 2), (4, dim // 8, 2)
        return cute.make_layout(shape, stride=((4, _RUN * dim), (1, 4 * _QUERIES, 2 * _QUERIES)))


class Exchange(Channel):
    """A CTA needs its queries' dS for the other's keys too.

    The warpgroup that has the other's queries writes after the end of the buffer, and sends that by TMA.
    """

    def __init__(self, smem: Any, buffer: cute.Pointer, cluster: Cluster) -> None:
        super().__init__(smem, 1, consumer_warps=1, producer_warps=roles.GRAD_WARPS)
        self.buffer, self._rank = buffer, cluster.rank
        cluster.expect_relay(self)

    def first_row(self, group: Int32) -> Int32:
        return select(group == self._rank, self._rank * LANES, _KEYS)

    def panel(self, stage: Int32, group: int) -> cute.Pointer:
        return self.buffer + self.first_row(group) * _RUN

    @cute.jit
    def send(self, group: Int32) -> None:
        """For each warp, once its lanes have fenced their stores and met."""
        if group == self._rank:
            self.arrive(self.full)
        else:
            self._send_rows((warp_index() & tmem.WARPS - 1) * WARP_SIZE)
        self.advance()

    def _send_rows(self, row: Int32) -> None:
        size, source = WARP_SIZE * _RUN * _D_SCORES.itemsize, (self.buffer + (_KEYS + row) * _RUN).toint()
        target, full = (
            in_cta(x, 1 - self._rank) for x in (self.buffer + (self._rank * LANES + row) * _RUN, self.full)
        )
        with cute.arch.elect_one():
            cute.arch.inline_ptx(
                f"mbarrier.arrive.expect_tx.relaxed.cluster.shared::cluster.b64 _, [{{$r0}}], {size};",
                read_only_args=[full],
            )
            cute.arch.inline_ptx(
                "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes "
                f"[{{$r0}}], [{{$r1}}], {size}, [{{$r2}}];",
                read_only_args=[target, source, full],
            )


class Pipeline(Record):
    """What the roles share. S is released once P is in its place, and dP once dS is."""

    def __init__(self, shapes: Shapes, maps: tuple[Mapped, ...], blocks: QueryBlocks, work: Work) -> None:
        spec, smem, cluster = shapes.spec, SmemAllocator(), Cluster(shapes.spec)
        d_scores = tma.allocate(smem, element_type(spec), _D_SCORES.size + LANES * _RUN)
        k, v, k_t, q, d_out, d_out_t, q_t = streams = make_streams(smem, spec, shapes.buffers, maps)
        self.k, self.v, self.q, self.d_out = map(cluster.split_rows, (k, v, q, d_out))
        self.k_t, self.d_out_t, self.q_t = map(cluster.split_columns, (k_t, d_out_t, q_t))
        self.held, self.streamed = (k, v, k_t), (q, q_t, d_out, d_out_t)
        self.dq, self.exchange = (
            DqChannels(smem, spec, cluster, shapes.dq_stages),
            Exchange(smem, d_scores, cluster),
        )
        staged = partial(ReadingSums, smem, spec, self.exchange.panel, roles.GRAD_WARPS, self.exchange)
        self.row_sums = sums_by_keys(spec, smem, roles.GRAD_WARPS, staged)
        self.scores_read = cluster.to_mmas(smem, 1, roles.GRAD_WARPS)
        self.statistics = StagedStatistics(smem, spec, blocks)
        self.cta = Cta(smem, shapes.tiling, work, cluster, roles.DQ_WARPS)
        self.channels = [self.dq, self.exchange, self.row_sums, self.scores_read, *streams, self.statistics]


def _in_order(streamed: Sequence[Any]) -> tuple[Any, ...]:
    """The transposed Q meets dS, a block behind the others."""
    q, q_t, d_out, d_out_t = streamed
    return q, Lagging(q_t), d_out, d_out_t


def load(pipe: Pipeline) -> None:
    sweep = pipe.statistics, *_in_order(pipe.streamed)
    load_backward(pipe.cta.tiles, pipe.held, [sweep], pipe.statistics.riders)


def relay(pipe: Pipeline) -> None:
    load_backward(pipe.cta.tiles, list(map(Relay, pipe.held)), [_in_order(list(map(Relay, pipe.streamed)))])


class MmaWarp(Record):
    def __init__(self, pipe: Pipeline) -> None:
        self.pipe, self.cta, self.issuer = pipe, pipe.cta, pipe.cta.issuer()

    def run(self) -> None:
        self.cta.issue_mmas(self.issuer, self.pipe.held, [self.step])

    @cute.jit
    def step(self, number: Int32, more: Any) -> None:
        mma.acquire(self.pipe.dq.made)
        if more:
            self.cta.make(self.issuer, 0, self.pipe.k, self.pipe.q, self.cta.scores)
        if number >= 0:
            self.add_to_dk(first=number == 0)
        if more:
            self.cta.make(self.issuer, _DP_COLUMN, self.pipe.v, self.pipe.d_out, self.cta.d_scores)
            tmem.wait(self.pipe.scores_read)  # dQ may now take the columns between the runs of P
            self.pipe.scores_read.advance()
        if number >= 0:
            self.make_dq()
        if more:
            self.add_to_dv(first=number < 0)

    def add_to_dk(self, first: Any) -> None:
        self.pipe.q_t.wait()
        self.cta.reclaim_d_scores()
        d_scores = mma.InTensorMemory(_DP_COLUMN, _RUN, _RUN)
        self.issuer.multiply(_DK_COLUMN, d_scores, operand(self.pipe.q_t, True), accumulate=~first)
        mma.release(self.pipe.q_t)

    def make_dq(self) -> None:
        pipe, d_scores = self.pipe, Operand.of(self.pipe.exchange.buffer, _D_SCORES, is_transposed=True)
        pipe.exchange.wait()
        self.issuer.multiply(_DQ_COLUMN, d_scores, operand(pipe.k_t, True), accumulate=False)
        mma.publish(pipe.dq.made)
        mma.release(pipe.exchange)

    def add_to_dv(self, first: Any) -> None:
        self.cta.reclaim_scores(first)
        self.pipe.d_out_t.wait()
        weights = mma.InTensorMemory(0, _RUN, _BETWEEN_WEIGHTS)
        self.issuer.multiply(_DV_COLUMN, weights, operand(self.pipe.d_out_t, True), accumulate=~first)
        mma.release(self.pipe.d_out_t)


class SoftmaxGrad(Record):
    def __init__(self, pipe: Pipeline, dk: Target, dv: Target, group: Int32) -> None:
        self.pipe, self.cta, self.half = (
            pipe,
            pipe.cta,
            Half(pipe.cta, group, pipe.statistics.read, pipe.row_sums),
        )
        self.stager = mma.Stager(pipe.exchange.buffer, _D_SCORES, pipe.exchange.first_row(group))
        spec, scale = self.cta.spec, self.cta.options.scale
        self.gradients = (dv, _DV_COLUMN, spec.v_dim, Float32(1)), (dk, _DK_COLUMN, spec.qk_dim, scale)

    def run(self) -> None:
        self.cta.for_each_tile(self.run_tile)

    def run_tile(self, tile: Tile) -> None:
        walk = self.cta.tiles.walk(tile)
        self.half.visit(walk, self.step)
        self.half.store_gradients(walk, *self.gradients)

    def step(self, block: Block) -> None:
        pipe, half = self.pipe, self.half
        pipe.statistics.wait()
        chunks = half.load_scores()
        tmem.before_signal()
        pipe.scores_read.publish()
        for index, chunk in enumerate(chunks):
            weights = half.softmax(block, chunk, index).fold_into(chunk)
            half.put_over_scores(block.dropped(weights), index, _BETWEEN_WEIGHTS)
        tmem.finish_stores()
        tmem.release(self.cta.scores)
        tmem.wait(self.cta.d_scores)
        d_scores = [half.put_over_dp(half.d_scores(block, x, index), index) for index, x in enumerate(chunks)]
        tmem.finish_stores()
        tmem.release(self.cta.d_scores)
        pipe.exchange.acquire()
        pipe.row_sums.acquire()
        stage_d_scores(self.stager, d_scores)
        cute.arch.sync_warp()
        pipe.exchange.send(half.group)
        pipe.row_sums.publish()
        pipe.statistics.release()  # the lanes have met since they read them


@cute.jit
def collect_dq(pipe: Pipeline) -> None:
    """The second CTA's first warp also relays the exchange, since its MMA warp is busy with the loads."""
    tiles, relays = pipe.cta.tiles, (pipe.cta.cluster.rank != LEADER) & (warp_index() == tmem.WARPS)
    collector, tile = Collector(pipe.cta, pipe.dq, _DQ_COLUMN, pipe.cta.spec.qk_dim // 2), tiles.next()
    while tile.exists:
        for _ in cutlass.range(tiles.walk(tile).count, unroll=1):
            if relays:
                Relay(pipe.exchange).load()
            collector.collect()
        tile = tiles.next()


@cute.kernel
def backward(shapes: Constexpr, maps: Any, dk: Target, dv: Target, blocks: QueryBlocks, work: Work) -> None:
    pipe = Pipeline(shapes, maps, blocks, work)
    Roles(
        load=partial(load, pipe),
        mma=lambda: MmaWarp(pipe).run(),
        relay=partial(relay, pipe),
        softmax_grad=lambda group: SoftmaxGrad(pipe, dk, dv, group).run(),
        collect_dq=partial(collect_dq, pipe),
        dq_reduce=partial(dq_reduce, pipe.dq.staged, pipe.row_sums, pipe.cta.tiles, blocks),
    ).run(pipe.cta, pipe.channels, shapes.registers)


def launch(spec: KernelSpec, call: Call, stream: CUstream) -> None:
    shapes = Shapes(spec)
    roles.launch_by_keys(backward, shapes, shapes.buffers, call, stream)
