"""Attention's backward on Hopper. The pipeline is FlashAttention-3's (Shah et al., 2024).

    role                     warps   takes                  gives
    schedule                 1       the plan               tiles
    load (producer)          1       tiles                  k, v; then each block's q, statistics and dO (TMA)
    softmax_grad (consumer)  8       tiles, k, v, q, dO     partial dQ; dK and dV (TMA)
    dq_reduce                1       tiles, partial dQ      the accumulator of dQ (bulk reduction)

A tile is a block of keys of one key head. It visits the query blocks that see it, with each query head of
its group, so dK and dV are summed in registers. Scores are transposed, with keys as rows:

    S = K Q'      P = exp(S - LSE)       dV += P dO
    dP = V dO'    dS = P (dP - delta)    dK += dS Q    dQ = dS' K

Each of the two warpgroups owns 64 keys, and multiplies by P and dS from its registers. At dims 192/128
there is room for only half of a block's scores, so it takes a block in two *slices*. Wider heads leave no
room at all. Then the two *share* 64 keys: each scores half of the queries, and sums half of the columns.
"""

from functools import partial
from typing import NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, cute
from cutlass.memory.smem import SmemAllocator

from warploom.kernels.common import tma
from warploom.kernels.common.call import Call, element_type
from warploom.kernels.common.channel import NamedBarrier, initialise_together
from warploom.kernels.common.dq_reduce import PartialDq, dq_reduce
from warploom.kernels.common.dropout import rescaled
from warploom.kernels.common.epilogue import clear_if, store_row_if
from warploom.kernels.common.fragment import Fragment
from warploom.kernels.common.gradients import map_operands, surround
from warploom.kernels.common.loads import StatisticsRiders, load_backward
from warploom.kernels.common.operand import Operand
from warploom.kernels.common.order import Work
from warploom.kernels.common.query_blocks import QueryBlocks
from warploom.kernels.common.row_sums import StagedSums, sums_by_keys
from warploom.kernels.common.schedule import Scheduler
from warploom.kernels.common.scores import HeadChain, ScoreChain, operations
from warploom.kernels.common.softmax_grad import (
    Statistics,
    multiply_by_weights,
    recompute_weights,
    rest_of,
    subtract_delta,
)
from warploom.kernels.common.split_sum import Partial
from warploom.kernels.common.tile import Tile, Tiling
from warploom.kernels.common.tma import Mapped, Stream, TileShape
from warploom.kernels.common.tracing import (
    Record,
    at_caller,
    hoist_shared,
    pin,
    quotient,
    thread_index,
    variables,
    warp_index,
)
from warploom.kernels.hopper import mma
from warploom.kernels.hopper.budget import dq_piece, query_slices
from warploom.kernels.spec import KernelSpec

_WARPGROUPS = 2
_LOAD_WARP, _SCHEDULE_WARP, _REDUCE_WARP = 0, 1, 2
_BOTH_GROUPS_BARRIER = 1
_FREE_STATISTICS = 256  # in a stage: `Chip.fits` leaves room for so many
_FREE_ROW_SUMS = 512  # and beside those of 64 queries, for so many 16-bit elements more


class Shapes(Record):
    def __init__(self, spec: KernelSpec) -> None:
        self.spec, self.tiling = spec, Tiling.of(spec)
        tile_q, tile_k, stages = spec.config.tile_q, spec.config.tile_k, spec.config.stages
        self.shared_keys = tile_k == mma.ROWS
        self.parts = parts = _WARPGROUPS if self.shared_keys else 1
        self.slices = query_slices(spec, spec.config)
        # The warpgroups divide a partial dQ by rows if it has enough, or else by columns.
        self.dq_by_rows, self.dq_piece = tile_q > mma.ROWS, dq_piece(spec, spec.config)
        self.dq_widths = [  # of a warpgroup's part of each piece
            min(spec.qk_dim - first, self.dq_piece) // (1 if self.dq_by_rows else _WARPGROUPS)
            for first in range(0, spec.qk_dim, self.dq_piece)
        ]
        q_panel, v_panel = (tma.panel_width(dim // parts) for dim in (spec.qk_dim, spec.v_dim))
        self.q = TileShape(tile_q, spec.qk_dim, q_panel)
        self.k = TileShape(tile_k, spec.qk_dim, tma.panel_width(q_panel, *self.dq_widths))
        self.d_out, self.v = TileShape(tile_q, spec.v_dim, v_panel), TileShape(tile_k, spec.v_dim, v_panel)
        self.scores = TileShape(tile_k, tile_q, 64)
        self.sums_by_mma = spec.corrects_dq and not spec.row_sum_room  # a producer then needs more registers
        self.registers = (232, 40) if self.sums_by_mma else (240, 24)  # the consumers', and the producers'
        # Shared memory's bandwidth bounds the loop, so spare registers keep some columns of K.
        crowded = operations(spec) or spec.has_extras or spec.precise or spec.ragged or spec.mask == "window"
        self.held_columns = 0 if crowded or self.dq_by_rows or self.slices > 1 else 32
        piece = 2 * tile_q * self.dq_piece  # in 16-bit elements
        rest = self.k.size + self.v.size + 2 * parts * self.scores.size + piece
        rest += max(spec.row_sum_room - _FREE_ROW_SUMS, 0)
        self.d_out_stages = stages if spec.chip.fits(rest + stages * (self.q.size + self.d_out.size)) else 1
        rest += stages * self.q.size + self.d_out_stages * self.d_out.size
        rest += 2 * stages * max(spec.staged_statistics * tile_q - _FREE_STATISTICS, 0)
        self.dq_stages = 2 if spec.chip.fits(rest + piece) else 1

    def statistics_layout(self) -> cute.Layout:
        """(row, statistic). The four rows that a thread needs of each 16 lie together."""
        rows = self.spec.config.tile_q
        return cute.make_layout(((2, 4, 2, rows // 16), self.spec.statistics), stride=((1, 4, 2, 16), rows))

    def accumulator_layout(self) -> cute.Layout:
        """(row, column), in the accumulators' order, so that a warp stores 512 adjacent bytes at once."""
        slabs = self.spec.config.tile_q // mma.WARP_ROWS
        shape = (8, 2, slabs), (2, 4, self.spec.qk_dim // 8)
        return cute.make_layout(shape, stride=((16, 2, 128), (1, 4, 128 * slabs)))


class Tensors(NamedTuple):
    q: Mapped
    k: Mapped
    v: Mapped
    d_out: Mapped
    dk: Mapped
    dv: Mapped
    partial_dk: Partial
    partial_dv: Partial


class Pipeline(Record):
    """What the roles share."""

    def __init__(self, shapes: Shapes, tensors: Tensors, work: Work) -> None:
        self.spec, self.shapes, self.tensors, self.options = shapes.spec, shapes, tensors, work.options
        self.blocks = work.blocks
        smem, spec, warps = SmemAllocator(), shapes.spec, _WARPGROUPS * mma.WARPS
        depths = {"k": 1, "v": 1, "q": spec.config.stages, "d_out": shapes.d_out_stages}
        buffers = {
            name: tma.allocate(smem, element_type(spec), n * getattr(shapes, name).size)
            for name, n in depths.items()
        }
        # Two of each, so that one barrier for each block is enough.
        self.d_scores = tma.allocate(smem, element_type(spec), 2 * shapes.scores.size)
        self.weights = (
            tma.allocate(smem, element_type(spec), 2 * shapes.scores.size) if shapes.shared_keys else None
        )
        self.staging = variables(Int32, 1, 0)
        statistics = cute.make_layout((spec.staged_statistics * spec.config.tile_q, spec.config.stages))
        self.statistics = smem.allocate_tensor(Float32, statistics, byte_alignment=16)
        self.dq = PartialDq(smem, spec, shapes.dq_piece, shapes.dq_stages, producer_warps=warps)
        self.k, self.v, self.q, self.d_out = (
            Stream(smem, getattr(tensors, name), getattr(shapes, name), buffers[name], n, warps, spec.ragged)
            for name, n in depths.items()
        )
        self.row_sums = sums_by_keys(
            spec, smem, warps, partial(StagedSums, spec, self.panel_of_d_scores, self.dq)
        )
        self.tiles = Scheduler(smem, shapes.tiling, work, warps + 2)

    def panel_of_d_scores(self, stage: Int32, panel: int) -> cute.Pointer:
        shape = self.shapes.scores
        return self.d_scores + (stage * shape.size + panel * shape.offset(0, shape.panel))


class Operands(Record):
    """One warpgroup's parts of the tiles in shared memory. A name with `_t` is a transpose."""

    def __init__(self, pipe: Pipeline, group: Int32) -> None:
        spec, shapes, self.group = pipe.spec, pipe.shapes, group
        self.key_part: Int32 = 0 if shapes.shared_keys else group
        self.column_part: Int32 = group if shapes.shared_keys else 0
        self.k, self.v = (
            Operand.of(x.buffer, x.shape).part(mma.ROWS, self.key_part).hoisted() for x in (pipe.k, pipe.v)
        )
        self.q, self.d_out = (self._half(Operand.of(x.buffer, x.shape), shapes) for x in (pipe.q, pipe.d_out))
        self.q_t, self.d_out_t = (
            self._half(Operand.of(x.buffer, x.shape, True), shapes) for x in (pipe.q, pipe.d_out)
        )
        rows, columns = (group, 0) if shapes.dq_by_rows else (0, group)
        self.d_scores_t = Operand.of(pipe.d_scores, shapes.scores, True).part(mma.ROWS, rows).hoisted()
        widths, k_t = sorted(set(shapes.dq_widths)), Operand.of(pipe.k.buffer, shapes.k, True)
        self.k_t = {width: k_t.part(width, columns).hoisted() for width in widths}
        self.queries = spec.config.tile_q // shapes.parts // shapes.slices  # that it scores at once
        corner = self.key_part * mma.ROWS, self.column_part * self.queries
        self.d_scores_stager = mma.Stager(pipe.d_scores, shapes.scores, *corner)
        if shapes.shared_keys:
            self.weights, self.d_scores = (
                Operand.of(x, shapes.scores) for x in (pipe.weights, pipe.d_scores)
            )
            self.weights_stager = mma.Stager(pipe.weights, shapes.scores, *corner)

        # Where this thread finds its columns' statistics, and leaves its part of a partial dQ.
        thread = thread_index() - mma.THREADS
        first_statistic = corner[1] + 4 * (thread & 3)
        layout = cute.make_layout(
            ((4, self.queries // 16), shapes.slices, spec.staged_statistics, spec.config.stages),
            stride=((1, 16), self.queries, spec.config.tile_q, spec.staged_statistics * spec.config.tile_q),
        )
        self.statistics = cute.make_tensor(
            hoist_shared(pipe.statistics.iterator + first_statistic, 16), layout
        )
        threads, self.dq = mma.THREADS * (_WARPGROUPS if shapes.dq_by_rows else 1), {}
        for width in widths:
            first_sum = 4 * ((thread & threads - 1) + columns * (width // 8) * threads)
            layout = cute.make_layout((4, width // 8), stride=(1, 4 * threads))
            self.dq[width] = cute.make_tensor(hoist_shared(pipe.dq.piece + first_sum, 16), layout)

    def _half(self, operand: Operand, shapes: Shapes) -> Operand:
        return operand.part(operand.rows // shapes.parts, self.column_part).hoisted()


class KeyGradients(Record):
    """One warpgroup's part of a tile."""

    def __init__(self, pipe: Pipeline, operands: Operands, tile: Tile) -> None:
        self.pipe, self.operands, self.tile = pipe, operands, tile
        spec, shapes = pipe.spec, pipe.shapes
        self.group, self.key_part, self.column_part = operands.group, operands.key_part, operands.column_part
        self.queries, first_key = operands.queries, self.key_part * mma.ROWS
        self.depth = spec.config.tile_q // shapes.slices  # of the MMAs for dK and dV
        self.dk, self.dv = (
            mma.accumulator(dim // shapes.parts, first_key) for dim in (spec.qk_dim, spec.v_dim)
        )
        self.chain, self.walk = ScoreChain(spec, pipe.options), pipe.tiles.walk(tile)
        if pipe.blocks is not None:
            self.first_block = cute.arch.make_warp_uniform(
                pipe.blocks.first(spec, tile.sequence, tile.other_start)
            )
        self.both_groups = NamedBarrier(_BOTH_GROUPS_BARRIER, _WARPGROUPS * mma.WARPS)

    def run(self) -> None:
        pipe = self.pipe
        self.dk.values.fill(0.0)
        self.dv.values.fill(0.0)
        pipe.k.wait()
        pipe.v.wait()
        keys = mma.Stager(pipe.k.buffer, pipe.k.shape, self.key_part * mma.ROWS)
        self.held_keys = keys.read(pipe.shapes.held_columns)
        self.walk.visit(partial(self.chain.at, self.tile), self.step)
        self.epilogue()

    def step(self, chain: HeadChain, block: Int32, masked: bool) -> None:
        pipe, tiles, buffer = self.pipe, self.operands, self.pipe.staging[0]
        last = pipe.shapes.slices - 1
        pipe.q.wait()
        for index in range(last):
            weights, d_scores = self.score(chain, block, masked, index)
            self.add_to(self.dv, weights, tiles.d_out_t.stage(pipe.d_out.stage), index)
            self.add_to(self.dk, d_scores, tiles.q_t.stage(pipe.q.stage), index)
        weights, d_scores = self.score(chain, block, masked, last)
        pipe.row_sums.publish()
        if pipe.shapes.shared_keys:
            tiles.weights_stager.write(weights, buffer)
            self.meet()
            weights, d_scores = tiles.weights.stage(buffer), tiles.d_scores.stage(buffer)
        self.add_to(self.dv, weights, tiles.d_out_t.stage(pipe.d_out.stage), last)
        if not pipe.shapes.shared_keys:
            self.meet()
        dq = self.start_dq(piece=0)
        # The loader takes Q before dO, so to free dO sooner helps only if it has fewer stages.
        frees_d_out_early = pipe.d_out.stages < pipe.q.stages
        if frees_d_out_early:
            mma.wait(self.dv, pending=1)
            pipe.d_out.release()
        self.add_to(self.dk, d_scores, tiles.q_t.stage(pipe.q.stage), last)
        mma.wait(self.dv, dq, pending=1)
        if not frees_d_out_early:
            pipe.d_out.release()
        self.hand_over(dq)
        later_pieces = [self.start_dq(piece) for piece in range(1, pipe.dq.pieces)]
        mma.wait(self.dk, *later_pieces)
        pipe.q.release()  # the lanes have met, in `hand_over`, since they read the statistics
        for dq in later_pieces:
            pipe.dq.acquire()
            self.hand_over(dq)
        pipe.staging[0] ^= 1

    def score(
        self, chain: HeadChain, block: Int32, masked: bool, index: int
    ) -> tuple[cute.Tensor, cute.Tensor]:
        """P and dS of one slice, rounded. dS is also staged for dQ."""
        pipe, tiles, dtype = self.pipe, self.operands, element_type(self.pipe.spec)
        corner = self.key_part * mma.ROWS, (self.column_part + index) * self.queries
        scores, d_scores = (mma.accumulator(self.queries, *corner) for _ in range(2))
        q = tiles.q.stage(pipe.q.stage).part(self.queries, index)
        mma.multiply(scores, tiles.k, q, accumulate=False, held=self.held_keys)
        if index == 0:
            pipe.d_out.wait()
        d_out = tiles.d_out.stage(pipe.d_out.stage).part(self.queries, index)
        mma.multiply(d_scores, tiles.v, d_out, accumulate=False)
        rest = self.softmax_grad(
            chain, block, masked, scores, d_scores, partial(self.read_statistic, chain, block, index)
        )
        kept = chain.dropped(scores, self.walk.first_column(block))
        weights, rounded = kept.rounded(dtype), d_scores.rounded(dtype)
        pipe.row_sums.put(d_scores, rest, like=scores)
        pipe.row_sums.acquire()
        tiles.d_scores_stager.write(rounded, pipe.staging[0], index * self.queries)
        return weights, rounded

    @at_caller
    def add_to(
        self, gradient: Fragment, factors: Operand | cute.Tensor, by_query: Operand, index: int
    ) -> None:
        mma.multiply(gradient, factors, by_query.along_k(self.depth, index), accumulate=True)

    def softmax_grad(
        self,
        chain: HeadChain,
        block: Int32,
        masked: bool,
        scores: Fragment,
        d_scores: Fragment,
        statistics: Statistics,
    ) -> Fragment | None:
        """From S and dP, which are still in flight, to P and dS. Returns what `RowSums.put` needs besides."""
        mma.wait(scores, pending=1)
        first_query = self.walk.first_column(block)
        derivative, rest = chain.apply(scores, first_query, masked), None
        if self.chain.has_derivative:  # while what it needs is at hand
            self.wait_for_dp(chain, first_query, d_scores, statistics)
            rest = rest_of(self.chain, derivative, d_scores, statistics)
            derivative.multiply(d_scores)
            if masked:  # ends a basic block, or ptxas would hold the scores both with and without the mask
                pin(d_scores.values)
                self.pipe.dq.acquire()
        if masked:
            self.walk.mask(scores, block, chain.head)
        recompute_weights(self.chain, scores, statistics, masked)
        # This wait ends a basic block. Without one, ptxas waits for dP before most of the exponentials.
        pin(scores.values)
        self.pipe.dq.acquire()
        if not self.chain.has_derivative:
            self.wait_for_dp(chain, first_query, d_scores, statistics)
        if self.pipe.shapes.sums_by_mma:  # and this one keeps it from rounding P while it holds all deltas
            pin(d_scores.values)
            pin(scores.values)
            self.pipe.dq.acquire()
        multiply_by_weights(self.chain, d_scores, scores)
        multiply_by_weights(self.chain, rest, scores)
        return rest

    def wait_for_dp(
        self, chain: HeadChain, first_query: Int32, d_scores: Fragment, statistics: Statistics
    ) -> None:
        """It leaves dP - delta."""
        mma.wait(d_scores)
        chain.drop(d_scores, first_query)
        subtract_delta(self.chain, d_scores, statistics)

    def read_statistic(self, chain: HeadChain, block: Int32, index: int, which: int) -> cute.Tensor:
        """One statistic of each of the thread's columns of a slice."""
        pipe, staged = self.pipe, self.operands.statistics
        source = staged[None, index, which, pipe.q.stage]
        if which >= pipe.spec.staged_statistics:
            first = pipe.blocks.scratch.statistics[chain.head, self.first_block + block, None].iterator
            own = quotient(Int32(staged.iterator.toint()) - Int32(pipe.statistics.iterator.toint()), 4)
            first += own + staged.layout((0, index, which, 0))
            source = cute.make_tensor(first.align(16), source.layout)
        values = cute.make_rmem_tensor(source.shape, Float32)
        cute.autovec_copy(source, values)
        return values

    def meet(self) -> None:
        """After this, an MMA may read what both warpgroups have staged."""
        cute.arch.fence_view_async_shared()
        self.both_groups.wait()

    def start_dq(self, piece: int) -> Fragment:
        tiles, shapes = self.operands, self.pipe.shapes
        width = shapes.dq_widths[piece]
        dq, keys = mma.accumulator(width), tiles.k_t[width].part(shapes.dq_piece, piece)._replace(rows=width)
        mma.multiply(dq, tiles.d_scores_t.stage(self.pipe.staging[0]), keys, accumulate=False)
        return dq

    def hand_over(self, dq: Fragment) -> None:
        first, ring = self.operands.dq[cute.size(dq.values) * 2], self.pipe.dq
        target = cute.make_tensor(first.iterator + cute.assume(ring.stage * ring.size, divby=4), first.layout)
        cute.autovec_copy(cute.make_tensor(dq.values.iterator, cute.make_layout(target.shape)), target)
        cute.arch.fence_view_async_shared()
        ring.publish()

    @cute.jit
    def epilogue(self) -> None:
        options = self.pipe.options
        self.dk.values.store(self.dk.values.load() * rescaled(options, options.scale))
        self.dv.values.store(self.dv.values.load() * rescaled(options, Float32(1)))
        if cutlass.const_expr(self.pipe.spec.ragged):
            self.clear_unused_keys()
        if self.tile.splits > 1:
            self.store_partial()
        else:
            self.store_whole()

    def clear_unused_keys(self) -> None:
        for gradient in self.dv, self.dk:
            for index, offset in enumerate(gradient.row_offsets):
                key = self.tile.first_row + gradient.first_row + offset
                clear_if(key >= self.tile.length, gradient.row(index))

    def store_partial(self) -> None:
        """In fp32, straight from the registers."""
        pipe = self.pipe
        pipe.k.release(after_loads=pipe.shapes.held_columns > 0)
        pipe.v.release()
        for gradient, target in (self.dv, pipe.tensors.partial_dv), (self.dk, pipe.tensors.partial_dk):
            first_column = self.column_part * gradient.width * gradient.lanes + gradient.first_column
            for index, offset in enumerate(gradient.row_offsets):
                place = self.tile.result_place(gradient.first_row + offset)
                row = target.row(self.tile.split, place)
                store_row_if(
                    place.rows > 0, gradient.row(index), row, first_column, gradient.run, gradient.lanes
                )

    def store_whole(self) -> None:
        """dK and dV leave through the buffers of K and V."""
        pipe = self.pipe
        self.both_groups.wait()  # every MMA has read K and V
        slab = (warp_index() & mma.WARPS - 1) + self.key_part * mma.WARPS
        place = self.tile.result_place(slab * mma.WARP_ROWS)
        for gradient, stream, target in (
            (self.dv, pipe.v, pipe.tensors.dv),
            (self.dk, pipe.k, pipe.tensors.dk),
        ):
            columns = stream.shape.columns // pipe.shapes.parts
            stager = mma.Stager(
                stream.buffer, stream.shape, self.key_part * mma.ROWS, self.column_part * columns
            )
            stager.write(gradient.rounded(element_type(pipe.spec)))
            rows = tma.part(stream.tile, mma.WARP_ROWS, slab, columns, self.column_part)
            tma.store_slab(
                target,
                rows,
                stream.shape,
                place._replace(column=self.column_part * columns),
                pipe.spec.ragged,
            )
        tma.wait_for_slabs()
        pipe.k.release()
        pipe.v.release()


@cute.jit
def consume(pipe: Pipeline, group: Int32) -> None:
    operands, tile = Operands(pipe, group), pipe.tiles.next()
    while tile.exists:
        KeyGradients(pipe, operands, tile).run()
        tile = pipe.tiles.next()


@cute.kernel
def backward(shapes: Constexpr, tensors: Tensors, blocks: QueryBlocks, work: Work) -> None:
    pipe = Pipeline(shapes, tensors, work)
    channels = pipe.k, pipe.v, pipe.q, pipe.d_out, pipe.dq, pipe.row_sums, pipe.tiles
    initialise_together(*channels, tensors.dk, tensors.dv)
    warp = warp_index()
    if warp < mma.WARPS:
        cute.arch.setmaxregister_decrease(shapes.registers[1])
        if warp == _LOAD_WARP:
            riders = StatisticsRiders(blocks, pipe.statistics)
            load_backward(pipe.tiles, (pipe.k, pipe.v), [(pipe.q, pipe.d_out)], riders)
        if warp == _SCHEDULE_WARP:
            pipe.tiles.run()
        if warp == _REDUCE_WARP:
            dq_reduce(pipe.dq, pipe.row_sums, pipe.tiles, blocks)
    else:
        cute.arch.setmaxregister_increase(shapes.registers[0])
        consume(pipe, quotient(warp, mma.WARPS) - 1)


def launch(spec: KernelSpec, call: Call, stream: CUstream) -> None:
    shapes = Shapes(spec)
    work, threads = Work.of(shapes.tiling, call, call.key_plan), (_WARPGROUPS + 1) * mma.THREADS
    loads = map_operands(spec, call, {"q": shapes.q, "k": shapes.k, "v": shapes.v, "d_out": shapes.d_out})
    stores = (
        Mapped.of(gradient, shape._replace(rows=mma.WARP_ROWS), store=True)
        for gradient, shape in ((call.gradients.dk, shapes.k), (call.gradients.dv, shapes.v))
    )
    tensors = Tensors._make((*loads, *stores, *Partial.of(call.gradients)))
    with surround(shapes, call, stream) as blocks:
        backward(shapes, tensors, blocks, work).launch(
            **work.launch_options(shapes.tiling, call.sm_count, threads), stream=stream
        )
