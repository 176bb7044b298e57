"""Attention's backward on Hopper. The pipeline is FlashAttention-3's (Shah et al., 2024).

    role            warps   takes                   gives
    schedule        1       the plan                tiles
    load            1       tiles                   k, v; then q, its statistics and dO for each block (TMA)
    differentiate   8       tiles, k, v, q, dO      shares of dQ; dK and dV (TMA)
    add_to_sums     1       tiles, shares of dQ     the sums of dQ (bulk reduction)

A tile is a block of keys of one key head. It visits the query blocks that see it, for each query head of
its group, so dK and dV are summed in registers. Scores are transposed, with keys as rows:

    S = K Q'      P = exp(S - LSE)       dV += P dO
    dP = V dO'    dS = P (dP - delta)    dK += dS Q    dQ = dS' K

Each of the two warpgroups owns 64 keys, and multiplies by P and dS from its registers. Wide heads leave
no room for that. Then the two *share* 64 keys: each scores half of the queries, and sums half of the columns.
"""

from typing import Any, NamedTuple

from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, cute
from cutlass.memory.smem import SmemAllocator

from warploom.kernels import tuning
from warploom.kernels.common import tma
from warploom.kernels.common.call import Call, Options, element_type
from warploom.kernels.common.channel import NamedBarrier, initialise_together
from warploom.kernels.common.fragment import Fragment
from warploom.kernels.common.gradients import Gradients, Scratch, surround
from warploom.kernels.common.loads import load_backward
from warploom.kernels.common.mask import apply_mask, seen_rows
from warploom.kernels.common.operand import Operand
from warploom.kernels.common.precise import make_row_sums
from warploom.kernels.common.results import clear_if
from warploom.kernels.common.schedule import Scheduler, Tile, Work, query_blocks, visit_query_blocks
from warploom.kernels.common.softmax import DELTA, Logits
from warploom.kernels.common.sums import Shares, add_to_sums
from warploom.kernels.common.tma import Mapped, Stream, TileShape
from warploom.kernels.common.tracing import (
    Record,
    hoist_shared,
    pin,
    quotient,
    thread_index,
    variables,
    warp_index,
)
from warploom.kernels.hopper import mma
from warploom.kernels.spec import KernelSpec

_WARPGROUPS = 2
_COMPUTE_REGISTERS, _SERVE_REGISTERS = 240, 24
_LOAD_WARP, _SCHEDULE_WARP, _SUM_WARP = 0, 1, 2
_BOTH_GROUPS_BARRIER = 1


class Shapes(Record):
    def __init__(self, spec: KernelSpec) -> None:
        self.spec = spec
        tile_q, tile_k, stages = spec.config.tile_q, spec.config.tile_k, spec.config.stages
        self.shared_keys = tile_k == mma.ROWS
        self.split = split = _WARPGROUPS if self.shared_keys else 1
        # The warpgroups split a share of dQ by rows if it has enough, or else by columns.
        self.dq_by_rows, self.dq_pieces = tile_q > mma.ROWS, 2 if spec.qk_dim > 192 else 1
        self.dq_columns = spec.qk_dim // self.dq_pieces // (1 if self.dq_by_rows else _WARPGROUPS)
        qk_panel, v_panel = (
            tma.panel_width(spec.qk_dim // split, self.dq_columns),
            tma.panel_width(spec.v_dim // split),
        )
        self.q, self.k = TileShape(tile_q, spec.qk_dim, qk_panel), TileShape(tile_k, spec.qk_dim, qk_panel)
        self.d_out, self.v = TileShape(tile_q, spec.v_dim, v_panel), TileShape(tile_k, spec.v_dim, v_panel)
        self.scores = TileShape(tile_k, tile_q, 64)
        # Shared memory's bandwidth bounds the loop, so spare registers keep some columns of K.
        crowded = spec.softcap or spec.alibi or spec.precise or spec.ragged or spec.mask == "window"
        self.held_columns = 0 if crowded or self.dq_by_rows else 32
        rest = self.k.size + self.v.size + 2 * split * self.scores.size + 2 * self.q.size // self.dq_pieces
        self.d_out_stages = stages if tuning.fits(rest + stages * (self.q.size + self.d_out.size)) else 1

    def statistics_layout(self) -> cute.Layout:
        """(row, statistic). The four rows that a thread needs of each 16 lie together."""
        rows = self.spec.config.tile_q
        return cute.make_layout(((2, 4, 2, rows // 16), self.spec.statistics), stride=((1, 4, 2, 16), rows))

    def sums_layout(self) -> cute.Layout:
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


class Pipeline(Record):
    """What the roles share."""

    def __init__(
        self, shapes: Shapes, tensors: Tensors, scratch: Scratch, options: Options, work: Work
    ) -> None:
        self.spec, self.shapes, self.tensors, self.scratch, self.options = (
            shapes.spec,
            shapes,
            tensors,
            scratch,
            options,
        )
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
        statistics = cute.make_layout((spec.statistics * spec.config.tile_q, spec.config.stages))
        self.statistics = smem.allocate_tensor(Float32, statistics, byte_alignment=16)
        self.shares = Shares(smem, spec, shapes.dq_pieces, stages=1, producer_warps=warps)
        self.k, self.v, self.q, self.d_out = (
            Stream(
                smem,
                getattr(tensors, name),
                getattr(shapes, name),
                buffers[name],
                n,
                warps,
                zero_tail=spec.ragged,
            )
            for name, n in depths.items()
        )
        self.row_sums = make_row_sums(spec, smem, self.d_scores, shapes.scores, 2, warps)
        self.tiles = Scheduler(smem, spec, work, warps + 2)


class Operands(Record):
    """One warpgroup's parts of the tiles in shared memory. A name with `_t` is a transpose."""

    def __init__(self, pipe: Pipeline, group: Int32) -> None:
        shapes, self.group = pipe.shapes, group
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
        self.k_t = Operand.of(pipe.k.buffer, shapes.k, True).part(shapes.dq_columns, columns).hoisted()
        self.queries = pipe.spec.config.tile_q // shapes.split
        corner = self.key_part * mma.ROWS, self.column_part * self.queries
        self.d_scores_stager = mma.Stager(pipe.d_scores, shapes.scores, *corner)
        if shapes.shared_keys:
            self.weights, self.d_scores = (
                Operand.of(x, shapes.scores) for x in (pipe.weights, pipe.d_scores)
            )
            self.weights_stager = mma.Stager(pipe.weights, shapes.scores, *corner)

        # Where this thread finds its columns' statistics, and leaves its part of a share of dQ.
        thread = thread_index() - mma.THREADS
        first_statistic = corner[1] + 4 * (thread & 3)
        layout = cute.make_layout(
            ((4, self.queries // 16), pipe.spec.statistics, pipe.spec.config.stages),
            stride=((1, 16), pipe.spec.config.tile_q, pipe.spec.statistics * pipe.spec.config.tile_q),
        )
        self.statistics = cute.make_tensor(
            hoist_shared(pipe.statistics.iterator + first_statistic, 16), layout
        )
        threads, steps = mma.THREADS * (_WARPGROUPS if shapes.dq_by_rows else 1), shapes.dq_columns // 8
        first_sum = 4 * ((thread & threads - 1) + columns * steps * threads)
        layout = cute.make_layout((4, steps), stride=(1, 4 * threads))
        self.share = cute.make_tensor(hoist_shared(pipe.shares.piece + first_sum, 16), layout)

    def _half(self, operand: Operand, shapes: Shapes) -> Operand:
        return operand.part(operand.rows // shapes.split, self.column_part).hoisted()


class KeyGradients(Record):
    """One warpgroup's part of a tile."""

    def __init__(self, pipe: Pipeline, operands: Operands, tile: Tile) -> None:
        self.pipe, self.operands, self.tile = pipe, operands, tile
        spec, shapes = pipe.spec, pipe.shapes
        self.group, self.key_part, self.column_part = operands.group, operands.key_part, operands.column_part
        self.queries, first_key = operands.queries, self.key_part * mma.ROWS
        self.scores, self.d_scores = (
            mma.accumulator(self.queries, first_key, self.column_part * self.queries) for _ in range(2)
        )
        self.dk, self.dv = (
            mma.accumulator(dim // shapes.split, first_key) for dim in (spec.qk_dim, spec.v_dim)
        )
        self.logits = Logits(spec, pipe.options)
        self.both_groups = NamedBarrier(_BOTH_GROUPS_BARRIER, _WARPGROUPS * mma.WARPS)

    def run(self) -> None:
        pipe, blocks = self.pipe, query_blocks(self.pipe.spec, self.pipe.options, self.tile)
        self.dk.values.fill(0.0)
        self.dv.values.fill(0.0)
        pipe.k.wait()
        pipe.v.wait()
        keys = mma.Stager(pipe.k.buffer, pipe.k.shape, self.key_part * mma.ROWS)
        self.held_keys = keys.read(pipe.shapes.held_columns)
        visit_query_blocks(blocks, self.tile, pipe.tiles.work.group, self.logits, self.step)
        self.store()

    def step(self, block: Int32, slope: Float32 | None, masked: bool) -> None:
        pipe, tiles, dtype = self.pipe, self.operands, element_type(self.pipe.spec)
        pipe.q.wait()
        mma.multiply(self.scores, tiles.k, tiles.q.stage(pipe.q.stage), accumulate=False, held=self.held_keys)
        pipe.d_out.wait()
        mma.multiply(self.d_scores, tiles.v, tiles.d_out.stage(pipe.d_out.stage), accumulate=False)
        self.differentiate_softmax(block * pipe.spec.config.tile_q, slope, masked)

        weights, d_scores, buffer = self.scores.rounded(dtype), self.d_scores.rounded(dtype), pipe.staging[0]
        pipe.row_sums.acquire()
        tiles.d_scores_stager.write(d_scores, buffer)
        pipe.row_sums.publish()
        if pipe.shapes.shared_keys:
            tiles.weights_stager.write(weights, buffer)
            self.meet()
            weights, d_scores = tiles.weights.stage(buffer), tiles.d_scores.stage(buffer)
        mma.multiply(self.dv, weights, tiles.d_out_t.stage(pipe.d_out.stage), accumulate=True)
        if not pipe.shapes.shared_keys:
            self.meet()
        share = self.start_share(piece=0)
        # The loader takes Q before dO, so to free dO sooner helps only if it has fewer stages.
        frees_d_out_early = pipe.d_out.stages < pipe.q.stages
        if frees_d_out_early:
            mma.wait(self.dv, pending=1)
            pipe.d_out.release()
        mma.multiply(self.dk, d_scores, tiles.q_t.stage(pipe.q.stage), accumulate=True)
        mma.wait(self.dv, share, pending=1)
        if not frees_d_out_early:
            pipe.d_out.release()
        self.hand_over(share)
        shares = [self.start_share(piece) for piece in range(1, pipe.shapes.dq_pieces)]
        mma.wait(self.dk, *shares)
        pipe.q.release()  # the lanes have met, in `hand_over`, since they read the statistics
        for share in shares:
            pipe.shares.acquire()
            self.hand_over(share)
        pipe.staging[0] ^= 1

    def differentiate_softmax(self, first_query: Int32, slope: Float32 | None, masked: bool) -> None:
        """From S and dP, which are still in flight, to P and dS."""
        spec, tile, scores, d_scores = self.pipe.spec, self.tile, self.scores, self.d_scores
        mma.wait(scores, pending=1)
        self.logits.cap(scores)
        if spec.softcap:  # while the tanh is at hand
            self.subtract_delta()
            self.logits.differentiate_cap(d_scores, scores)
        self.logits.bias(scores, slope, tile.corner_distance(spec, first_query))
        if masked:
            apply_mask(
                scores, tile.band(spec, self.pipe.options), tile.first_row, first_query, hide_spare_rows=True
            )
        self.logits.recompute_weights(scores, self.read_statistic)
        # This wait ends a basic block. Without one, ptxas waits for dP before most of the exponentials.
        pin(scores.values)
        self.pipe.shares.acquire()
        if not spec.softcap:
            self.subtract_delta()
        self.logits.multiply(d_scores, scores)

    def subtract_delta(self) -> None:
        mma.wait(self.d_scores)
        self.logits.subtract_columns(self.d_scores, self.read_statistic(DELTA))

    def read_statistic(self, which: int) -> cute.Tensor:
        """One statistic of each of the thread's columns."""
        source = self.operands.statistics[None, which, self.pipe.q.stage]
        values = cute.make_rmem_tensor(source.shape, Float32)
        cute.autovec_copy(source, values)
        return values

    def meet(self) -> None:
        """After this, an MMA may read what both warpgroups have staged."""
        cute.arch.fence_view_async_shared()
        self.both_groups.wait()

    def start_share(self, piece: int) -> Fragment:
        tiles, columns = self.operands, self.pipe.shapes.dq_columns
        share, keys = mma.accumulator(columns), tiles.k_t.part(columns, piece * _WARPGROUPS)
        mma.multiply(share, tiles.d_scores_t.stage(self.pipe.staging[0]), keys, accumulate=False)
        return share

    def hand_over(self, share: Fragment) -> None:
        target = self.operands.share
        cute.autovec_copy(cute.make_tensor(share.values.iterator, cute.make_layout(target.shape)), target)
        cute.arch.fence_view_async_shared()
        self.pipe.shares.publish()

    def store(self) -> None:
        """dK and dV leave through the buffers of K and V."""
        pipe = self.pipe
        self.dk.values.store(self.dk.values.load() * pipe.options.scale)
        self.both_groups.wait()  # every MMA has read K and V
        slab = (warp_index() & mma.WARPS - 1) + self.key_part * mma.WARPS
        place = self.tile.result_place(slab * mma.WARP_ROWS)
        for gradient, stream, target in (
            (self.dv, pipe.v, pipe.tensors.dv),
            (self.dk, pipe.k, pipe.tensors.dk),
        ):
            for index, offset in enumerate(gradient.row_offsets if pipe.spec.ragged else ()):
                clear_if(
                    self.tile.first_row + gradient.first_row + offset >= self.tile.length, gradient.row(index)
                )
            columns = stream.shape.columns // pipe.shapes.split
            stager = mma.Stager(
                stream.buffer, stream.shape, self.key_part * mma.ROWS, self.column_part * columns
            )
            stager.write(gradient.rounded(element_type(pipe.spec)))
            rows = tma.part(stream.tile, mma.WARP_ROWS, slab, columns, self.column_part)
            tma.store_slab(
                target,
                rows,
                stream.shape.panel,
                place._replace(column=self.column_part * columns),
                pipe.spec.ragged,
            )
        tma.wait_for_slabs()
        pipe.k.release()
        pipe.v.release()


@cute.jit
def differentiate(pipe: Pipeline, group: Int32) -> None:
    operands, tile = Operands(pipe, group), pipe.tiles.next()
    while tile.exists:
        KeyGradients(pipe, operands, tile).run()
        tile = pipe.tiles.next()


@cute.kernel
def backward(shapes: Constexpr, tensors: Tensors, scratch: Scratch, options: Options, work: Work) -> None:
    pipe = Pipeline(shapes, tensors, scratch, options, work)
    initialise_together(pipe.k, pipe.v, pipe.q, pipe.d_out, pipe.shares, pipe.row_sums, pipe.tiles)
    warp = warp_index()
    if warp < mma.WARPS:
        cute.arch.setmaxregister_decrease(_SERVE_REGISTERS)
        if warp == _LOAD_WARP:
            load_backward(
                pipe.tiles, options, scratch, (pipe.k, pipe.v), ((pipe.q, pipe.d_out),), pipe.statistics
            )
        if warp == _SCHEDULE_WARP:
            pipe.tiles.run()
        if warp == _SUM_WARP:
            add_to_sums(pipe.shares, pipe.row_sums, pipe.tiles, scratch, options)
    else:
        cute.arch.setmaxregister_increase(_COMPUTE_REGISTERS)
        differentiate(pipe, quotient(warp, mma.WARPS) - 1)


def launch(
    spec: KernelSpec, call: Call, gradients: Gradients, scratch: Scratch, plans: Any, stream: CUstream
) -> None:
    shapes, work = Shapes(spec), Work.of(spec, call, plans[1])
    queries, keys = seen_rows(spec, call)
    tensors = Tensors(
        Mapped.of_rows(call.q, shapes.q, queries),
        Mapped.of_rows(call.k, shapes.k, keys),
        Mapped.of_rows(call.v, shapes.v, keys),
        Mapped.of_rows(gradients.d_out, shapes.d_out, queries),
        Mapped.of(gradients.dk, shapes.k._replace(rows=mma.WARP_ROWS), store=True),
        Mapped.of(gradients.dv, shapes.v._replace(rows=mma.WARP_ROWS), store=True),
    )
    with surround(shapes, call, gradients, scratch, plans, stream):
        backward(shapes, tensors, scratch, call.options, work).launch(
            grid=work.grid(spec, call.sm_count),
            block=[(_WARPGROUPS + 1) * mma.THREADS, 1, 1],
            min_blocks_per_mp=1,
            stream=stream,
            use_pdl=True,
        )
