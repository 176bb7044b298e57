"""The role of Blackwell's backward that turns S and dP into P and dS, and writes dK and dV."""

from functools import partial
from typing import Any

import cutlass
from cutlass import Constexpr, Float32, Int32, cute

from warploom.kernels.blackwell import mma, tmem
from warploom.kernels.blackwell.backward_pipeline import GROUPS, Pipeline, Sweep
from warploom.kernels.blackwell.tmem import CHUNK, LANES
from warploom.kernels.common.call import VECTOR, batch_entry, element_type
from warploom.kernels.common.fragment import Fragment
from warploom.kernels.common.gradients import block_of
from warploom.kernels.common.mask import Blocks, apply_mask
from warploom.kernels.common.results import clear_if
from warploom.kernels.common.schedule import Tile, other_blocks, other_tile, visit_query_blocks
from warploom.kernels.common.softmax import DELTA, SHIFT, Logits
from warploom.kernels.common.tracing import Record, pin, quotient, variables


class Differentiator(Record):
    """One warpgroup's half of each block's queries, and of the columns of dK and dV."""

    def __init__(self, pipe: Pipeline, group: Int32) -> None:
        self.pipe, self.group, self.lanes = pipe, group, pipe.memory.own_lanes()
        self.first_query, self.logits = group * pipe.shapes.queries, Logits(pipe.spec, pipe.options)
        if not pipe.shapes.one_at_a_time:
            corner = (pipe.exchange.first_row(group), 0) if pipe.shapes.paired else (0, self.first_query)
            self.stager = mma.Stager(pipe.staged_d_scores, pipe.shapes.d_scores, *corner)

    @cute.jit
    def run(self) -> None:
        pipe = self.pipe
        tile = pipe.tiles.next()
        while tile.exists:
            self.differentiate_tile(tile)
            tile = pipe.tiles.next()

    def differentiate_tile(self, tile: Tile) -> None:
        pipe, shapes = self.pipe, self.pipe.shapes
        blocks = other_blocks(pipe.spec, pipe.options, tile)
        for makes in shapes.sweeps:
            self.visit(blocks, tile, partial(self.step, tile, makes))
            unused = (blocks.count == 0) | (tile.first_row + pipe.first_key + tmem.own_lane() >= tile.length)
            tmem.wait(pipe.results)
            if makes.dv:
                self.store(tile, pipe.tensors.dv, shapes.dv_column, pipe.spec.v_dim, Float32(1), unused)
            if makes.dk:
                self.store(
                    tile, pipe.tensors.dk, shapes.dk_column, pipe.spec.qk_dim, pipe.options.scale, unused
                )
            tmem.finish_loads()
            tmem.release(pipe.results)

    def visit(self, blocks: Blocks, tile: Tile, step: Any) -> None:
        visit_query_blocks(blocks, tile, self.pipe.tiles.work.group, self.logits, step)

    def chunks(self) -> list[Fragment]:
        firsts = range(0, self.pipe.shapes.queries, CHUNK)
        return [tmem.row(CHUNK, self.pipe.first_key, self.first_query + first) for first in firsts]

    def step(self, tile: Tile, makes: Sweep, block: Int32, slope: Float32 | None, masked: bool) -> None:
        pipe, dtype, address = self.pipe, element_type(self.pipe.spec), self.lanes + self.first_query
        chunks = self.chunks()
        pipe.statistics.wait()
        tmem.wait(pipe.scores)
        tmem.load(address, *chunks)
        if pipe.shapes.paired:  # dQ may now take the columns between the runs of P
            tmem.before_signal()
            pipe.scores_read.publish()
        for index, weights in enumerate(chunks):
            capped = self.weigh(tile, weights, index, block, slope, masked)
            if pipe.spec.softcap:
                weights = self.differentiate_cap(weights, capped)
            if makes.dv:
                column = self.group * pipe.shapes.between_weights + index * CHUNK // 2
                tmem.store(self.lanes + column, weights.rounded(dtype))
        if makes.dv:
            tmem.finish_stores()
        tmem.release(pipe.scores)
        if makes.dk:
            self.differentiate_weights(chunks)
        pipe.statistics.release()  # the lanes have met since they read them

    def weigh(
        self,
        tile: Tile,
        scores: Fragment,
        index: int,
        block: Int32,
        slope: Float32 | None,
        masked: bool,
    ) -> Fragment:
        """From S to P. Returns the scores as the softcap left them."""
        spec, capped = self.pipe.spec, tmem.row(CHUNK)
        first_query = block * other_tile(spec)
        self.logits.cap(scores)
        capped.values.store(scores.values.load())
        self.logits.bias(scores, slope, tile.corner_distance(spec, first_query))
        if masked:
            apply_mask(
                scores, tile.band(spec, self.pipe.options), tile.first_row, first_query, hide_spare_rows=True
            )
        self.logits.recompute_weights(scores, partial(self.read_statistic, index=index))
        return capped

    def differentiate_cap(self, weights: Fragment, capped: Fragment) -> Fragment:
        """Multiply the weights by 1 - tanh^2, and return what they were.

        That is rebuilt from the product: if only dS used it, ptxas would hold both factors until then.
        """
        pairs, plain = self.logits.pairs, tmem.row(CHUNK)
        for at in weights.pair_positions():
            tanh = capped.pair(*at)
            once = pairs.multiply(weights.pair(*at), tanh)
            weights.set_pair(*at, pairs.multiply_add((-once[0], -once[1]), tanh, weights.pair(*at)))
            plain.set_pair(*at, pairs.multiply_add(once, tanh, weights.pair(*at)))
        return plain

    def differentiate_weights(self, chunks: list[Fragment]) -> None:
        """From dP to dS, which dK takes from tensor memory and dQ from shared memory."""
        pipe, address = self.pipe, self.lanes + self.pipe.shapes.dp_column + self.first_query
        pipe.row_sums.acquire()
        tmem.wait(pipe.d_scores)
        rounded = []
        for index, weights in enumerate(chunks):
            rounded.append(self.d_scores_of(weights, index).rounded(element_type(pipe.spec)))
            tmem.store(address + index * CHUNK // 2, rounded[-1])
        if not pipe.shapes.paired:
            self.stage(rounded)
        tmem.finish_stores()
        tmem.release(pipe.d_scores)
        if pipe.shapes.paired:
            pipe.exchange.acquire()
            self.stage(rounded)
            cute.arch.sync_warp()
            pipe.exchange.send(self.group)
        pipe.row_sums.publish()

    def d_scores_of(self, weights: Fragment, index: int) -> Fragment:
        d_scores = tmem.row(CHUNK)
        tmem.load(self.lanes + self.pipe.shapes.dp_column + self.first_query + index * CHUNK, d_scores)
        self.logits.subtract_columns(d_scores, self.read_statistic(DELTA, index))
        self.logits.multiply(d_scores, weights)
        return d_scores

    def stage(self, chunks: list[cute.Tensor]) -> None:
        for index, chunk in enumerate(chunks):
            self.stager.write(chunk, index * CHUNK)
        cute.arch.fence_view_async_shared()

    def read_statistic(self, which: int, index: int) -> cute.Tensor:
        """One statistic of each query of a chunk."""
        pipe, values = self.pipe, cute.make_rmem_tensor(CHUNK, Float32)
        layout = cute.make_layout(
            (CHUNK, pipe.shapes.queries // CHUNK, GROUPS, pipe.spec.statistics, pipe.statistics.stages)
        )
        source = cute.make_tensor(pipe.row_statistics.iterator, layout)
        cute.autovec_copy(source[None, index, self.group, which, pipe.statistics.stage], values)
        return values

    @cute.jit
    def store(
        self, tile: Tile, target: cute.Tensor, column: Constexpr, dim: Constexpr, scale: Float32, unused: Any
    ) -> None:
        """Straight from the registers, so that the buffers of K and V are free for the next tile."""
        place = tile.result_place(self.pipe.first_key + tmem.own_lane())
        row = target[place.row, None, place.head, batch_entry(target.shape[3], place.sequence)]
        for first in cutlass.range(self.group * CHUNK, dim, GROUPS * CHUNK, unroll=1):
            gradient = tmem.row(CHUNK)
            tmem.start_load(self.lanes + column + first, gradient)
            gradient.values.store(gradient.values.load() * scale)
            clear_if(unused, gradient.values)
            vectors = cute.zipped_divide(gradient.rounded(target.element_type), cute.make_layout(VECTOR))
            for vector in cutlass.range_constexpr(CHUNK // VECTOR):
                if (place.rows > 0) & (first + vector * VECTOR < target.shape[1]):
                    far = cute.local_tile(row, (VECTOR,), (quotient(first, VECTOR) + vector,))
                    cute.autovec_copy(vectors[None, vector], far)


class _OneAtATime(Differentiator):
    """S is free as soon as it is read. What the sweep's MMA needs, dS or P, goes to the columns of dP."""

    def step(self, tile: Tile, makes: Sweep, block: Int32, slope: Float32 | None, masked: bool) -> None:
        pipe, chunks, address = self.pipe, self.chunks(), self.lanes + self.first_query
        if not pipe.shapes.mirrored:
            pipe.statistics.wait()
        tmem.wait(pipe.scores)
        tmem.load(address, *chunks)
        tmem.release(pipe.scores)
        if pipe.spec.softcap:  # so that each tanh is used up at once
            tmem.wait(pipe.d_scores)
        capped = [
            self.weigh(tile, weights, index, block, slope, masked) for index, weights in enumerate(chunks)
        ]
        if not pipe.spec.softcap:
            for weights in chunks:
                pin(weights.values)
            tmem.wait(pipe.d_scores)
        for index, weights in enumerate(chunks):
            if makes.dk and pipe.spec.softcap:
                self.logits.differentiate_cap(weights, capped[index])
            factors = self.d_scores_of(weights, index) if makes.dk else weights
            tmem.store(
                address + pipe.shapes.dp_column + index * CHUNK // 2, factors.rounded(element_type(pipe.spec))
            )
        tmem.finish_stores()
        tmem.release(pipe.d_scores)
        if not pipe.shapes.mirrored:
            pipe.statistics.release()


class _Mirrored(_OneAtATime):
    """A thread has a query, and so keeps its statistics for the whole tile."""

    def __init__(self, pipe: Pipeline, group: Int32) -> None:
        super().__init__(pipe, group)
        self._statistics = variables(Float32, 2, 0.0)

    def visit(self, blocks: Blocks, tile: Tile, step: Any) -> None:
        self._fetch_statistics(tile)
        visit_query_blocks(blocks, tile._replace(other_head=tile.head), 1, self.logits, step)

    @cute.jit
    def _fetch_statistics(self, tile: Tile) -> None:
        pipe, first_row = self.pipe, tile.first_row + self.pipe.first_key
        if first_row < tile.length:
            first = pipe.scratch.first_block(
                pipe.spec.ragged, LANES, tile.sequence, tile.start, tile.sequence + 1
            )
            block = block_of(
                pipe.scratch.statistics,
                tile.head,
                first + quotient(first_row, LANES),
                pipe.shapes.statistics_layout(),
            )
            self._statistics[SHIFT], self._statistics[DELTA] = (
                block[tmem.own_lane(), SHIFT],
                block[tmem.own_lane(), DELTA],
            )

    def read_statistic(self, which: int, index: int) -> cute.Tensor:
        return variables(Float32, CHUNK, self._statistics[which])


def differentiate(pipe: Pipeline, group: Int32) -> None:
    shapes = pipe.shapes
    (_Mirrored if shapes.mirrored else _OneAtATime if shapes.one_at_a_time else Differentiator)(
        pipe, group
    ).run()
