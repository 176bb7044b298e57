"""The backward's softmax, and the launches of its three kernels."""

import operator
from collections.abc import Sequence
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, cute

from warploom.kernels.common.call import Call, Options, run_of
from warploom.kernels.common.dropout import rescaled
from warploom.kernels.common.fragment import Fragment
from warploom.kernels.common.gradients import map_operands, surround
from warploom.kernels.common.order import Work
from warploom.kernels.common.own_dq import Accumulator
from warploom.kernels.common.plan import launch_planner
from warploom.kernels.common.query_blocks import QueryBlocks, block_of
from warploom.kernels.common.row_sums import OwnSums
from warploom.kernels.common.scores import HeadChain, ScoreChain
from warploom.kernels.common.softmax_grad import (
    multiply_by_weights,
    recompute_weights,
    rest_of,
    subtract_delta,
)
from warploom.kernels.common.split_sum import Partial, Target
from warploom.kernels.common.tile import Tiling
from warploom.kernels.common.tracing import Record, elements, quotient, variables
from warploom.kernels.large.rings import Sources
from warploom.kernels.large.shapes import GRADIENTS, Shapes
from warploom.kernels.spec import KernelSpec

Statistics = list[list[Any]]  # by kind, then by the thread's row: a value for each of its columns


class _Scratch(Record):
    """As `surround` asks."""

    def __init__(self, spec: KernelSpec) -> None:
        self.spec = spec

    def statistics_layout(self) -> cute.Layout:
        return cute.make_layout((self.spec.config.tile_q, self.spec.statistics))


class SoftmaxGrad(Record):
    """Of a thread's scores in one tile. `like` says where its rows lie."""

    def __init__(
        self, shapes: Shapes, walk: Any, options: Options, blocks: QueryBlocks, like: Fragment
    ) -> None:
        self._spec, self._walk, self._blocks, tile = shapes.spec, walk, blocks, walk.tile
        self._by_queries, self._kinds = shapes.tiling.by_queries, shapes.spec.statistics
        self.chain = ScoreChain(self._spec, options, self._by_queries)
        self._first = blocks.first(
            self._spec, tile.sequence, tile.start if self._by_queries else tile.other_start
        )
        self._own = variables(Float32, (self._kinds, like.height), 0.0)
        self._sums, self._like = OwnSums(self._spec, like.height), like
        if self._by_queries:
            self._read_own(like)

    def _of_block(self, head: Int32, block: Int32) -> cute.Tensor:
        layout = _Scratch(self._spec).statistics_layout()
        return block_of(self._blocks.scratch.statistics, head, self._first + block, layout)

    @cute.jit
    def _read_own(self, like: Fragment) -> None:
        tile = self._walk.tile
        if tile.first_row < tile.length:
            block = self._of_block(tile.head, quotient(tile.first_row, self._spec.config.tile_q))
            for row in cutlass.range_constexpr(like.height):
                for kind in cutlass.range_constexpr(self._kinds):
                    self._own[kind, row] = block[like.first_row + like.row_offsets[row], kind]

    def statistics(self, head: Int32, block: Int32, like: Fragment) -> Statistics:
        """Call it before the wait for the scores, which then hides its loads."""
        kinds, rows = range(self._kinds), range(like.height)
        if self._by_queries:
            return [[[self._own[kind, row]] * like.width for row in rows] for kind in kinds]
        source, run = self._of_block(head, block), like.run if like.lanes > 1 else 4
        starts = [like.first_column + like.column_offset(column) for column in range(0, like.width, run)]
        return [
            [[x for at in starts for x in elements(run_of(source[None, kind], at, run).load())]] * like.height
            for kind in kinds
        ]

    def weights(
        self,
        chain: HeadChain,
        block: Int32,
        masked: bool,
        products: Sequence[Fragment],
        statistics: Statistics,
    ) -> Fragment:
        """What the block's operand is summed by: P from S, or dS from S and dP."""
        scores, first_column = products[0], self._walk.first_column(block)
        derivative = chain.apply(scores, first_column, masked)
        if masked:
            self._walk.mask(scores, block, chain.head)
        by_row = [[each[index] for each in statistics].__getitem__ for index in range(scores.height)]
        for row, own in zip(scores.each_row(), by_row, strict=True):
            recompute_weights(self.chain, row, own, masked)
        if len(products) == 1:
            return chain.dropped(scores, first_column)
        d_scores = chain.dropped(products[1], first_column)
        for row, own in zip(d_scores.each_row(), by_row, strict=True):
            subtract_delta(self.chain, row, own)
        multiply_by_weights(self.chain, d_scores, scores)
        rest = rest_of(self.chain, derivative, d_scores, *by_row)
        derivative.multiply(d_scores)
        self._sums.put(d_scores, rest, like=scores)
        return d_scores

    def finish(self, plane: Int32 = 0) -> None:
        """A precise dQ needs each row's sum of dS. Threads that no shuffle joins each have a plane."""
        if self._by_queries and self._spec.corrects_dq:
            like, target = self._like, Accumulator(self._spec, self._blocks)
            for offset, total in zip(like.row_offsets, elements(self._sums.totals), strict=True):
                total, is_first = (
                    Fragment.across_lanes(like, total, operator.add),
                    cute.arch.lane_idx() & like.lanes - 1 == 0,
                )
                target.add_row_sum(self._walk.tile, like.first_row + offset, plane, total, is_first)


def destination(shapes: Shapes, target: Target, blocks: QueryBlocks, options: Options) -> tuple[Any, Float32]:
    """Where a kernel's sum goes, and by what it is scaled on the way."""
    if shapes.tiling.by_queries and shapes.spec.corrects_dq:
        return Accumulator(shapes.spec, blocks), Float32(1)
    return target, rescaled(options, Float32(1) if shapes.products is GRADIENTS["dv"] else options.scale)


def launch_backward(kernel: Any, threads: int, spec: KernelSpec, call: Call, stream: CUstream) -> None:
    by_keys, by_queries = Tiling.of(spec), Tiling(spec, True, spec.config.tile_q, spec.config.tile_k)
    partials = dict(zip(("dk", "dv"), Partial.of(call.gradients), strict=True))

    def launch(name: str, tiling: Tiling, plan: cute.Tensor) -> None:
        shapes, work = Shapes(tiling, GRADIENTS[name]), Work.of(tiling, call, plan)
        sources = Sources(map_operands(spec, call, {each: shapes.piece(each) for each in shapes.names}))
        target = Target(getattr(call.gradients, name), partials.get(name))
        kernel(shapes, sources, target, QueryBlocks.of(spec, call), work).launch(
            **work.launch_options(tiling, call.sm_count, threads), stream=stream
        )

    with surround(_Scratch(spec), call, stream):
        launch("dk", by_keys, call.key_plan)
        launch_planner(call, {by_keys: call.key_plan}, stream)  # its count of claimed tiles starts anew
        launch("dv", by_keys, call.key_plan)
        plan = call.query_plan if spec.ragged else call.key_plan  # both are free by now
        launch_planner(call, {by_queries: plan}, stream)
        launch("dq", by_queries, plan)
