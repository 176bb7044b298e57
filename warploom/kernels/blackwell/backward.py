"""Attention's backward on Blackwell. The order of the MMAs is FlashAttention-4's (Zadouri et al., 2026).

    role            warps   takes                       gives
    schedule        1       the plan                    tiles
    load            1       tiles                       k, v; then q, its statistics and dO for each block
    multiply        1       k, v, q, dO, P, dS          S = KQ', dP = V dO', dV += P dO, dK += dS Q, dQ = dS'K
    differentiate   8       S, dP, statistics; dK, dV   P = exp(S - LSE), dS = P (dP - delta); dk, dv
    collect         4       dQ                          shares of dQ
    add_to_sums     1       shares of dQ                the sums of dQ (bulk reduction)

A tile is 128 keys of one key head, and a thread has one of them. It visits the query blocks that see it, for
each query head of its group. Each of the two warpgroups that differentiate takes half of a block's queries.

P is computed under the dK, dQ and dP of the block before; dS under dV and the next S. Tensor memory:

    dim 64     | S, P (128)   | dP, dS (128)     | dQ (64) | dK (64) | dV (64) |
    dim 128    | S, P (128)   | dP, dS, dQ (128) | dK (128)          | dV (128)          |
    192/128    | S, P (64) | dP, dS (64) | dQ (64) | dK (192)                  | dV (128) |
    wider      | S, P (64) | dP, dS (64) | dQ (128)      | dK, and then dV (256)          |

The widest heads take two *sweeps* over the blocks, one for dK and dQ and one for dV. A dQ that is wider than
its columns goes in pieces.
"""

from functools import partial
from typing import Any, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, cute
from cutlass.memory.smem import SmemAllocator

from warploom.kernels import tuning
from warploom.kernels.blackwell import mma, tmem
from warploom.kernels.blackwell.tmem import CHUNK, LANES
from warploom.kernels.common import tma
from warploom.kernels.common.call import VECTOR, Call, Options, batch_entry, element_type
from warploom.kernels.common.channel import Channel, initialise_together
from warploom.kernels.common.fragment import Fragment
from warploom.kernels.common.gradients import Gradients, Scratch, surround
from warploom.kernels.common.loads import load_backward
from warploom.kernels.common.mask import apply_mask
from warploom.kernels.common.operand import Operand
from warploom.kernels.common.precise import make_row_sums
from warploom.kernels.common.results import clear_if
from warploom.kernels.common.schedule import Scheduler, Tile, Work, query_blocks, visit_query_blocks
from warploom.kernels.common.softmax import DELTA, Logits
from warploom.kernels.common.sums import Shares, add_to_sums
from warploom.kernels.common.tma import Mapped, Stream, TileShape
from warploom.kernels.common.tracing import WARP_SIZE, Record, quotient, warp_index
from warploom.kernels.spec import KernelSpec

# The first warpgroup has a role for each warp, the second collects, and the last two differentiate.
_MULTIPLY_WARP, _LOAD_WARP, _SCHEDULE_WARP, _SUM_WARP = range(4)
_SERVE_REGISTERS, _COLLECT_REGISTERS, _DIFFERENTIATE_REGISTERS = 56, 152, 152
_GROUPS, _WARPS = 2, 16


class Sweep(NamedTuple):
    """Which gradients a pass over the query blocks makes. dQ comes with dK."""

    dk: bool
    dv: bool


class Shapes(Record):
    def __init__(self, spec: KernelSpec) -> None:
        self.spec, tile_q, stages = spec, spec.config.tile_q, spec.config.stages
        self.q, self.k = (TileShape(rows, spec.qk_dim, 64) for rows in (tile_q, LANES))
        self.d_out, self.v = (TileShape(rows, spec.v_dim, 64) for rows in (tile_q, LANES))
        self.d_scores, self.queries = TileShape(LANES, tile_q, 64), tile_q // _GROUPS
        self.share_stages = 1 if spec.precise and spec.qk_dim + spec.v_dim >= 256 else 2  # for its statistics
        rest = self.k.size + self.v.size + self.d_scores.size + 2 * self.share_stages * tile_q * CHUNK
        self.d_out_stages = stages if tuning.fits(rest + stages * (self.q.size + self.d_out.size)) else 1

        room = tuning.TENSOR_COLUMNS - 2 * tile_q
        together = spec.qk_dim + spec.v_dim + (64 if tile_q < LANES else 0) <= room
        self.sweeps = [Sweep(True, True)] if together else [Sweep(True, False), Sweep(False, True)]
        room -= spec.qk_dim + spec.v_dim if together else max(spec.qk_dim, spec.v_dim)
        self.dq_over_dp = tile_q == LANES and room < spec.qk_dim
        self.dq_width = 128 if spec.qk_dim % 128 == 0 and (self.dq_over_dp or room >= 128) else 64
        self.dp_column, self.dq_column = tile_q, tile_q if self.dq_over_dp else 2 * tile_q
        self.dk_column = 2 * tile_q + (0 if self.dq_over_dp else self.dq_width)
        self.dv_column = self.dk_column + spec.qk_dim * together

    def statistics_layout(self) -> cute.Layout:
        """(row, statistic)."""
        return cute.make_layout((self.q.rows, self.spec.statistics))

    def sums_layout(self) -> cute.Layout:
        """(row, column). A thread has a row, so with this order a warp stores 512 adjacent bytes at once."""
        return cute.make_layout((self.q.rows, (4, self.q.columns // 4)), stride=(4, (1, 4 * self.q.rows)))


class Tensors(NamedTuple):
    k: Mapped
    v: Mapped
    q: Mapped
    d_out: Mapped
    dk: cute.Tensor
    dv: cute.Tensor


class Pipeline(Record):
    """What the roles share."""

    def __init__(self, shapes: Shapes, tensors: Tensors, options: Options, work: Work) -> None:
        self.spec, self.shapes, self.tensors, self.options = shapes.spec, shapes, tensors, options
        smem, spec, dtype = SmemAllocator(), shapes.spec, element_type(shapes.spec)
        tiles = (
            (shapes.k, 1),
            (shapes.v, 1),
            (shapes.q, spec.config.stages),
            (shapes.d_out, shapes.d_out_stages),
        )
        buffers = [tma.allocate(smem, dtype, stages * shape.size) for shape, stages in tiles]
        self.staged_d_scores = tma.allocate(smem, dtype, shapes.d_scores.size)
        statistics = cute.make_layout((spec.statistics * shapes.q.rows, spec.config.stages))
        self.statistics = smem.allocate_tensor(Float32, statistics, byte_alignment=16)
        self.shares = Shares(smem, spec, spec.qk_dim // CHUNK, shapes.share_stages, producer_warps=tmem.WARPS)
        self.k, self.v, self.q, self.d_out = self.streams = tuple(
            Stream(smem, source, shape, buffer, stages, consumer_warps=1, scrub=spec.ragged)
            for source, (shape, stages), buffer in zip(tensors, tiles, buffers, strict=False)
        )
        # S is released once P is in its place, and dP once dS is.
        self.scores, self.d_scores, self.results = (Channel(smem, 1, _GROUPS * tmem.WARPS) for _ in range(3))
        self.dq, self.drained = Channel(smem, 1, tmem.WARPS), Channel(smem, 1, consumer_warps=0)
        self.row_sums = make_row_sums(
            spec, smem, self.staged_d_scores, shapes.d_scores, 1, _GROUPS * tmem.WARPS
        )
        self.tiles = Scheduler(smem, spec, work, _WARPS - 1)
        self.memory = tmem.Allocation(smem, users=_WARPS - tmem.WARPS)
        self.channels = (
            *self.streams,
            self.shares,
            self.scores,
            self.d_scores,
            self.results,
            self.dq,
            self.drained,
        )

    def steps(self, tile: Tile) -> Int32:
        return query_blocks(self.spec, self.options, tile).count * self.tiles.work.group


class Multiplier(Record):
    """A name with `_t` is a transpose."""

    def __init__(self, pipe: Pipeline) -> None:
        self.pipe, self.shapes, self.issuer = pipe, pipe.shapes, mma.Issuer(pipe.memory.base())
        self.k, self.v, self.q, self.d_out = (Operand.of(x.buffer, x.shape) for x in pipe.streams)
        self.k_t, _, self.q_t, self.d_out_t = (Operand.of(x.buffer, x.shape, True) for x in pipe.streams)
        self.d_scores_t = Operand.of(pipe.staged_d_scores, pipe.shapes.d_scores, is_transposed=True)
        self.next_q = pipe.q.fork()

    @cute.jit
    def run(self) -> None:
        pipe = self.pipe
        tile = pipe.tiles.next()
        while tile.exists:
            pipe.k.wait()
            pipe.v.wait()
            for index in cutlass.range_constexpr(len(self.shapes.sweeps)):
                self.sweep(self.shapes.sweeps[index], pipe.steps(tile))
            mma.release(pipe.k)
            mma.release(pipe.v)
            tile = pipe.tiles.next()
        mma.drain(pipe.drained)
        pipe.memory.free()

    @cute.jit
    def sweep(self, makes: Constexpr, steps: Int32) -> None:
        """Turn n finishes block n, and starts block n + 1."""
        looks_ahead = self.pipe.q.stages > 1
        for step in cutlass.range(-1, steps, unroll=1):
            more = step + 1 < steps
            self.issuer.begin_turn(step + 1)
            if cutlass.const_expr(looks_ahead):
                if more:
                    self.score()
            if cutlass.const_expr(makes.dk):
                if step >= 0:
                    self.use_d_scores(first=step == 0)
            if more:
                if cutlass.const_expr(not looks_ahead):
                    self.score()
                self.use_d_out(makes, first=step < 0)
        if steps == 0:
            mma.acquire(self.pipe.results)
        mma.publish(self.pipe.results)

    def score(self) -> None:
        self.next_q.wait()
        self.issuer.multiply(0, self.k, self.q.stage(self.next_q.stage), accumulate=False)
        mma.commit(self.pipe.scores.full)
        self.next_q.advance()

    def use_d_out(self, makes: Sweep, first: Any) -> None:
        pipe, shapes = self.pipe, self.shapes
        pipe.d_out.wait()
        if makes.dk:
            if shapes.dq_over_dp:
                mma.acquire(pipe.dq)
            self.issuer.multiply(
                shapes.dp_column, self.v, self.d_out.stage(pipe.d_out.stage), accumulate=False
            )
            mma.commit(pipe.d_scores.full)
        if not makes.dv:
            mma.release(pipe.d_out)
        self.acquire_results(first)
        mma.reclaim(pipe.scores)
        pipe.scores.advance()
        if not makes.dk:
            mma.release(pipe.q)
        if makes.dv:
            weights, d_out = (
                mma.InTensorMemory(0, shapes.queries),
                self.d_out_t.stage(pipe.d_out.stage),
            )
            self.issuer.multiply(shapes.dv_column, weights, d_out, accumulate=~first)
            mma.release(pipe.d_out)

    @cute.jit
    def acquire_results(self, first: Any) -> None:
        if first:
            self.pipe.results.acquire()  # the fence of the wait that follows covers this one

    def use_d_scores(self, first: Any) -> None:
        pipe, shapes = self.pipe, self.shapes
        mma.reclaim(pipe.d_scores)
        pipe.d_scores.advance()
        d_scores = mma.InTensorMemory(shapes.dp_column, shapes.queries)
        self.issuer.multiply(shapes.dk_column, d_scores, self.q_t.stage(pipe.q.stage), accumulate=~first)
        mma.release(pipe.q)
        for piece in range(pipe.spec.qk_dim // shapes.dq_width):
            if not shapes.dq_over_dp:
                mma.acquire(pipe.dq)
            keys = self.k_t.part(shapes.dq_width, piece)
            self.issuer.multiply(shapes.dq_column, self.d_scores_t, keys, accumulate=False)
            mma.publish(pipe.dq)


class Differentiator(Record):
    """One warpgroup's half of each block's queries, and of the columns of dK and dV."""

    def __init__(self, pipe: Pipeline, group: Int32) -> None:
        self.pipe, self.group, self.lanes = pipe, group, pipe.memory.own_lanes()
        self.first_query, self.logits = group * pipe.shapes.queries, Logits(pipe.spec, pipe.options)
        self.stager = mma.Stager(pipe.staged_d_scores, pipe.shapes.d_scores, self.first_query)

    @cute.jit
    def run(self) -> None:
        pipe = self.pipe
        tile = pipe.tiles.next()
        while tile.exists:
            self.differentiate_tile(tile)
            tile = pipe.tiles.next()
        pipe.memory.leave()

    def differentiate_tile(self, tile: Tile) -> None:
        pipe, shapes, blocks = (
            self.pipe,
            self.pipe.shapes,
            query_blocks(self.pipe.spec, self.pipe.options, tile),
        )
        for makes in shapes.sweeps:
            visit_query_blocks(
                blocks, tile, pipe.tiles.work.group, self.logits, partial(self.step, tile, makes)
            )
            unused = (blocks.count == 0) | (tile.first_row + tmem.own_lane() >= tile.length)
            tmem.wait(pipe.results)
            if makes.dv:
                self.store(tile, pipe.tensors.dv, shapes.dv_column, pipe.spec.v_dim, Float32(1), unused)
            if makes.dk:
                self.store(
                    tile, pipe.tensors.dk, shapes.dk_column, pipe.spec.qk_dim, pipe.options.scale, unused
                )
            tmem.finish_loads()
            tmem.release(pipe.results)

    def step(self, tile: Tile, makes: Sweep, block: Int32, slope: Float32 | None, masked: bool) -> None:
        pipe, dtype, address = self.pipe, element_type(self.pipe.spec), self.lanes + self.first_query
        chunks = [
            tmem.row(CHUNK, 0, self.first_query + first) for first in range(0, pipe.shapes.queries, CHUNK)
        ]
        pipe.q.wait()  # for its statistics. The MMA warp releases it.
        tmem.wait(pipe.scores)
        tmem.load(address, *chunks)
        for index, weights in enumerate(chunks):
            capped = self.weigh(tile, weights, index, block * pipe.shapes.q.rows, slope, masked)
            if makes.dv:
                tmem.store(address + index * CHUNK // 2, weights.rounded(dtype))
            if pipe.spec.softcap:
                self.logits.differentiate_cap(weights, capped)
        if makes.dv:
            tmem.finish_stores()
        tmem.release(pipe.scores)
        if makes.dk:
            self.differentiate_weights(chunks)
        pipe.q.advance()

    def weigh(
        self,
        tile: Tile,
        scores: Fragment,
        index: int,
        first_query: Int32,
        slope: Float32 | None,
        masked: bool,
    ) -> Fragment:
        """From S to P. Returns the scores as the softcap left them."""
        spec, capped = self.pipe.spec, tmem.row(CHUNK)
        self.logits.cap(scores)
        capped.values.store(scores.values.load())
        self.logits.bias(scores, slope, tile.corner_distance(spec, first_query))
        if masked:
            apply_mask(
                scores, tile.band(spec, self.pipe.options), tile.first_row, first_query, hide_spare_rows=True
            )
        self.logits.recompute_weights(scores, partial(self.read_statistic, index=index))
        return capped

    def differentiate_weights(self, chunks: list[Fragment]) -> None:
        """From dP to dS, which dK takes from tensor memory and dQ from shared memory."""
        pipe, address = self.pipe, self.lanes + self.pipe.shapes.dp_column + self.first_query
        pipe.row_sums.acquire()
        tmem.wait(pipe.d_scores)
        for index, weights in enumerate(chunks):
            d_scores = tmem.row(CHUNK)
            tmem.load(address + index * CHUNK, d_scores)
            self.logits.subtract_columns(d_scores, self.read_statistic(DELTA, index))
            self.logits.multiply(d_scores, weights)
            rounded = d_scores.rounded(element_type(pipe.spec))
            tmem.store(address + index * CHUNK // 2, rounded)
            self.stager.write(rounded, index * CHUNK)
        tmem.finish_stores()
        cute.arch.fence_view_async_shared()
        tmem.release(pipe.d_scores)
        pipe.row_sums.publish()

    def read_statistic(self, which: int, index: int) -> cute.Tensor:
        """One statistic of each query of a chunk."""
        pipe, values = self.pipe, cute.make_rmem_tensor(CHUNK, Float32)
        layout = cute.make_layout(
            (CHUNK, pipe.shapes.queries // CHUNK, _GROUPS, pipe.spec.statistics, pipe.q.stages)
        )
        source = cute.make_tensor(pipe.statistics.iterator, layout)
        cute.autovec_copy(source[None, index, self.group, which, pipe.q.stage], values)
        return values

    @cute.jit
    def store(
        self, tile: Tile, target: cute.Tensor, column: Constexpr, dim: Constexpr, scale: Float32, unused: Any
    ) -> None:
        """Straight from the registers, so that the buffers of K and V are free for the next tile."""
        place = tile.result_place(tmem.own_lane())
        row = target[place.row, None, place.head, batch_entry(target.shape[3], place.sequence)]
        for first in cutlass.range(self.group * CHUNK, dim, _GROUPS * CHUNK, unroll=1):
            gradient = tmem.row(CHUNK)
            tmem.start_load(self.lanes + column + first, gradient)
            gradient.values.store(gradient.values.load() * scale)
            clear_if(unused, gradient.values)
            vectors = cute.zipped_divide(gradient.rounded(target.element_type), cute.make_layout(VECTOR))
            for vector in cutlass.range_constexpr(CHUNK // VECTOR):
                if (place.rows > 0) & (first + vector * VECTOR < target.shape[1]):
                    far = cute.local_tile(row, (VECTOR,), (quotient(first, VECTOR) + vector,))
                    cute.autovec_copy(vectors[None, vector], far)


class Collector(Record):
    """Takes dQ out of tensor memory at once, since an MMA waits for those columns."""

    def __init__(self, pipe: Pipeline) -> None:
        self.pipe, self.address = pipe, pipe.memory.own_lanes() + pipe.shapes.dq_column
        # An MMA of 64 rows uses the first 16 lanes of each warp.
        self.warp_rows, lane = pipe.shapes.q.rows // tmem.WARPS, cute.arch.lane_idx()
        self.row, self.has_row = (
            (warp_index() & tmem.WARPS - 1) * self.warp_rows + lane,
            lane < self.warp_rows,
        )

    @cute.jit
    def run(self) -> None:
        pipe = self.pipe
        tile = pipe.tiles.next()
        while tile.exists:
            for _ in cutlass.range(pipe.steps(tile) * (pipe.spec.qk_dim // pipe.shapes.dq_width), unroll=1):
                self.collect()
            tile = pipe.tiles.next()
        pipe.memory.leave()

    def collect(self) -> None:
        pipe, chunks = self.pipe, [tmem.row(CHUNK) for _ in range(self.pipe.shapes.dq_width // CHUNK)]
        tmem.wait(pipe.dq)
        tmem.load(self.address, *chunks)
        tmem.release(pipe.dq)
        for chunk in chunks:
            pipe.shares.acquire()
            self.write(chunk.values)
            cute.arch.fence_view_async_shared()
            pipe.shares.publish()

    @cute.jit
    def write(self, values: cute.Tensor) -> None:
        piece = cute.make_tensor(
            self.pipe.shares.piece, cute.make_layout((4, self.pipe.shapes.q.rows, CHUNK // 4))
        )
        if self.warp_rows == WARP_SIZE or self.has_row:
            mine = piece[None, self.row, None]
            cute.autovec_copy(cute.make_tensor(values.iterator, cute.make_layout(mine.shape)), mine)


@cute.kernel
def backward(shapes: Constexpr, tensors: Tensors, scratch: Scratch, options: Options, work: Work) -> None:
    pipe, warp = Pipeline(shapes, tensors, options, work), warp_index()
    if warp == _MULTIPLY_WARP:
        pipe.memory.allocate()
    initialise_together(*pipe.channels, pipe.row_sums, pipe.tiles)
    if warp < tmem.WARPS:
        cute.arch.setmaxregister_decrease(_SERVE_REGISTERS)
        if warp == _MULTIPLY_WARP:
            Multiplier(pipe).run()
        elif warp == _LOAD_WARP:
            load_backward(pipe.tiles, options, scratch, pipe.streams, pipe.statistics, len(shapes.sweeps))
        elif warp == _SCHEDULE_WARP:
            pipe.tiles.run()
        else:
            add_to_sums(pipe.shares, pipe.row_sums, pipe.tiles, scratch, options)
    elif warp < 2 * tmem.WARPS:
        cute.arch.setmaxregister_increase(_COLLECT_REGISTERS)
        Collector(pipe).run()
    else:
        cute.arch.setmaxregister_increase(_DIFFERENTIATE_REGISTERS)
        Differentiator(pipe, quotient(warp, tmem.WARPS) - 2).run()


def launch(
    spec: KernelSpec, call: Call, gradients: Gradients, scratch: Scratch, plans: Any, stream: CUstream
) -> None:
    shapes, work = Shapes(spec), Work.of(spec, call, plans[1])
    sources = map(
        Mapped.of, (call.k, call.v, call.q, gradients.d_out), (shapes.k, shapes.v, shapes.q, shapes.d_out)
    )
    with surround(shapes, call, gradients, scratch, plans, stream):
        backward(
            shapes, Tensors._make([*sources, gradients.dk, gradients.dv]), scratch, call.options, work
        ).launch(
            grid=work.grid(spec, call.sm_count),
            block=[_WARPS * WARP_SIZE, 1, 1],
            min_blocks_per_mp=1,
            stream=stream,
            use_pdl=True,
        )
