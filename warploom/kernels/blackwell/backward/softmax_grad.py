"""What a softmax_grad warpgroup can do. It has half of each block's columns, and a thread has one row."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import cutlass
from cutlass import Constexpr, Float32, Int32, cute

from warploom.kernels.blackwell import tmem
from warploom.kernels.blackwell.backward.roles import GRAD_WARPS, GROUPS, Cta
from warploom.kernels.blackwell.sectors import RowPair
from warploom.kernels.blackwell.tmem import CHUNK
from warploom.kernels.common.call import element_type
from warploom.kernels.common.dropout import rescaled
from warploom.kernels.common.epilogue import clear_if
from warploom.kernels.common.fragment import Fragment
from warploom.kernels.common.loads import StatisticsRiders
from warploom.kernels.common.query_blocks import QueryBlocks, block_of
from warploom.kernels.common.row_sums import RowSums
from warploom.kernels.common.scores import Derivative, HeadChain, ScoreChain
from warploom.kernels.common.softmax_grad import (
    BASE,
    multiply_by_weights,
    recompute_weights,
    rest_of,
    subtract_delta,
)
from warploom.kernels.common.split_sum import Target
from warploom.kernels.common.tma import Riders
from warploom.kernels.common.tracing import Record, pin
from warploom.kernels.common.walk import BackwardWalk
from warploom.kernels.spec import KernelSpec

_STATISTIC_STAGES = 2


def statistics_layout(spec: KernelSpec) -> cute.Layout:
    """(row, statistic), for a block of queries."""
    return cute.make_layout((spec.config.tile_q, spec.statistics))


def precise_room(spec: KernelSpec) -> int:
    """In 16-bit elements of shared memory, beyond what `Chip.fits` leaves."""
    return 2 * _STATISTIC_STAGES * spec.config.tile_q * (spec.staged_statistics - BASE) + spec.row_sum_room


class StagedStatistics(Riders):
    """Each query block's, in shared memory."""

    def __init__(self, smem: Any, spec: KernelSpec, blocks: QueryBlocks) -> None:
        self._spec, self._blocks, self._count = spec, blocks, spec.staged_statistics
        layout = cute.make_layout((self._count * spec.config.tile_q, _STATISTIC_STAGES))
        self._buffer = smem.allocate_tensor(Float32, layout, byte_alignment=16)
        super().__init__(smem, _STATISTIC_STAGES, GRAD_WARPS)
        self.riders = StatisticsRiders(blocks, self._buffer)

    def read(self, block: "Block", group: Int32, index: int, which: int) -> cute.Tensor:
        """One statistic of each query of a warpgroup's chunk."""
        spec, tile, values = self._spec, block.walk.tile, cute.make_rmem_tensor(CHUNK, Float32)
        shape = CHUNK, spec.config.tile_q // GROUPS // CHUNK, GROUPS
        if which < self._count:
            source = cute.make_tensor(
                self._buffer.iterator, cute.make_layout((*shape, self._count, self.stages))
            )
            cute.autovec_copy(source[None, index, group, which, self.stage], values)
        else:
            number = self._blocks.first(spec, tile.sequence, tile.other_start) + block.number
            layout = cute.make_layout((*shape, spec.statistics))
            source = block_of(self._blocks.scratch.statistics, block.chain.head, number, layout)
            cute.autovec_copy(source[None, index, group, which], values)
        return values


class Block(Record):
    """Where a step is: in which walk, at which head and block, and whether that needs a mask."""

    def __init__(self, walk: BackwardWalk, chain: HeadChain, number: Int32, masked: bool) -> None:
        self.walk, self.chain, self.number, self.masked = walk, chain, number, masked
        self.first_column = walk.first_column(number)

    def dropped(self, values: Fragment, like: Fragment | None = None) -> Fragment:
        return self.chain.dropped(values, self.first_column, like)


class Half(Record):
    """Its columns come in chunks. S lies at the start of tensor memory, and dP right after it."""

    def __init__(
        self,
        cta: Cta,
        group: Int32,
        statistics: Callable[[Block, Int32, int, int], cute.Tensor],
        sums: RowSums | None = None,
    ) -> None:
        self.cta, self.group, self._statistics, self._sums = cta, group, statistics, sums or RowSums()
        self._rests: dict[int, Fragment | None] = {}  # of each chunk, from its softmax to its dS
        self.width, self.lanes = cta.tiling.block_rows // GROUPS, cta.memory.own_lanes()
        self.first_column, self.chain = (
            group * self.width,
            ScoreChain(cta.spec, cta.options, cta.tiling.by_queries),
        )
        self._dp = self.lanes + cta.tiling.block_rows + self.first_column

    def visit(self, walk: BackwardWalk, step: Callable[[Block], None]) -> None:
        walk.visit(partial(self.chain.at, walk.tile), lambda *where: step(Block(walk, *where)))

    def load_scores(self) -> list[Fragment]:
        firsts = range(0, self.width, CHUNK)
        chunks = [tmem.row(CHUNK, self.cta.first_row, self.first_column + first) for first in firsts]
        tmem.wait(self.cta.scores)
        tmem.load(self.lanes + self.first_column, *chunks)
        return chunks

    def softmax(self, block: Block, scores: Fragment, index: int) -> Derivative:
        """From a chunk of S to P, in place."""
        derivative = block.chain.apply(scores, block.first_column, block.masked)
        if block.masked:
            block.walk.mask(scores, block.number, block.chain.head)
        statistics = partial(self._statistics, block, self.group, index)
        recompute_weights(self.chain, scores, statistics, block.masked)
        self._rests[index] = rest_of(self.chain, derivative, scores, statistics)
        return derivative

    def softmax_under_dp(self, block: Block, chunks: Sequence[Fragment]) -> list[Derivative]:
        """P for all chunks, and the wait for dP's columns."""
        if self.chain.has_derivative:  # so that what it needs is used up at once
            tmem.wait(self.cta.d_scores)
        derivatives = [self.softmax(block, chunk, index) for index, chunk in enumerate(chunks)]
        if not self.chain.has_derivative:
            for chunk in chunks:
                pin(chunk.values)
            tmem.wait(self.cta.d_scores)
        return derivatives

    def d_scores(self, block: Block, weights: Fragment, index: int) -> Fragment:
        """A chunk of dS. The weights hold the chain's derivative."""
        d_scores = tmem.row(CHUNK)
        tmem.load(self._dp + index * CHUNK, d_scores)
        return self.from_dp(block, d_scores, weights, index)

    def from_dp(self, block: Block, d_scores: Fragment, weights: Fragment, index: int) -> Fragment:
        """From a chunk of dP to dS."""
        d_scores = block.dropped(d_scores, like=weights)
        subtract_delta(self.chain, d_scores, partial(self._statistics, block, self.group, index))
        multiply_by_weights(self.chain, self._rests[index], d_scores)
        multiply_by_weights(self.chain, d_scores, weights)
        self._sums.put(d_scores, self._rests[index], like=weights)
        return d_scores

    def make_d_scores(self, block: Block) -> None:
        """A whole step where no MMA needs P: free S at once, and leave dS in the place of dP."""
        chunks = self.load_scores()
        tmem.release(self.cta.scores)
        for index, derivative in enumerate(self.softmax_under_dp(block, chunks)):
            derivative.multiply(chunks[index])
            self.put_over_dp(self.d_scores(block, chunks[index], index), index)
        tmem.finish_stores()
        tmem.release(self.cta.d_scores)

    def put_over_scores(self, weights: Fragment, index: int, stride: int) -> None:
        """Round a chunk for an MMA. The warpgroups' runs start `stride` columns apart."""
        column = self.group * stride + index * CHUNK // 2
        tmem.store(self.lanes + column, weights.rounded(element_type(self.cta.spec)))

    def put_over_dp(self, values: Fragment, index: int) -> cute.Tensor:
        rounded = values.rounded(element_type(self.cta.spec))
        tmem.store(self._dp + index * CHUNK // 2, rounded)
        return rounded

    def store_gradients(
        self, walk: BackwardWalk, *gradients: tuple[Target, int, int, Float32 | None]
    ) -> None:
        """The epilogue. Each is a target, its first column and width in tensor memory, and any scale."""
        tile, row = walk.tile, self.cta.first_row + tmem.own_lane()
        unused = (walk.count == 0) | (tile.first_row + row >= tile.length)
        places = [tile.result_place(each) for each in (row & ~1, row | 1)]
        tmem.wait(self.cta.gradients)
        for target, column, dim, scale in gradients:
            factor = Float32(1) if scale is None else rescaled(self.cta.options, scale)
            store = partial(self._store, unused, column, dim, factor)
            target.write(tile, partial(_through_pair, store, places))
        tmem.finish_loads()
        tmem.release(self.cta.gradients)

    @cute.jit
    def _store(self, unused: Any, column: Constexpr, dim: Constexpr, scale: Float32, rows: RowPair) -> None:
        """Straight from the registers, so that the tile's buffers are free for the next."""
        for first in cutlass.range(self.group * CHUNK, dim, GROUPS * CHUNK, unroll=1):
            gradient = tmem.row(CHUNK)
            tmem.start_load(self.lanes + column + first, gradient)
            gradient.values.store(gradient.values.load() * scale)
            clear_if(unused, gradient.values)
            rows.store(gradient.values, first)


def _through_pair(store: Any, places: Any, row_at: Any) -> None:
    store(RowPair(places, row_at))
