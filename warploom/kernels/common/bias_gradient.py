"""The gradient of a bias, which is dS summed over whatever shares the bias.

It has a kernel of its own, after the backward's main one. A CTA owns a piece of the gradient, and computes
its dS again for each sequence and head in turn. So the sum is in a fixed order, and needs no scratch.
Scores are transposed as in the main kernels: a warp has 16 keys, by the warp's own MMA.
"""

import math
from functools import partial
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, cute
from cutlass.memory.smem import SmemAllocator

from warploom.kernels.common import tma, warp_mma
from warploom.kernels.common.call import Call
from warploom.kernels.common.dropout import rescaled
from warploom.kernels.common.fragment import Fragment
from warploom.kernels.common.gather import Location, finish_gathers, gather_rows
from warploom.kernels.common.mask import Band, seen_columns
from warploom.kernels.common.scores import ScoreChain
from warploom.kernels.common.softmax_grad import multiply_by_weights, recompute_weights, subtract_delta
from warploom.kernels.common.tile import Tile, Tiling
from warploom.kernels.common.tma import TileShape
from warploom.kernels.common.tracing import (
    WARP_SIZE,
    Record,
    ceil_quotient,
    least,
    quotient,
    select,
    variables,
    warp_index,
)
from warploom.kernels.common.walk import Sight

_WARPS, _ROWS, _QUERIES = 8, 16, 64  # a warp has so many keys, and a CTA so many queries
_KEYS = _WARPS * _ROWS


def _accumulator() -> Fragment:
    lane, layout = cute.arch.lane_idx(), cute.make_layout((2, (2, _QUERIES // 8)), stride=(2, (1, 4)))
    first = warp_index() * _ROWS + (lane >> 2), 2 * (lane & 3)
    return Fragment(variables(Float32, _QUERIES // 2, 0.0), layout, *first, (0, 8), run=2, lanes=4)


class _Operand(Record):
    def __init__(self, smem: Any, tensor: cute.Tensor, rows: int, dim: int) -> None:
        self.tensor, self.shape = tensor, TileShape.widest(rows, dim, 2)
        self.buffer = tma.allocate(smem, tensor.element_type, self.shape.size)

    def load(self, sequence: Int32, head: Int32, first: Int32, seen: tuple[Int32, Int32]) -> None:
        """Rows outside those that are `seen` arrive as zeros."""
        rows = self.shape.rows // _WARPS
        own = first + warp_index() * rows + cute.arch.lane_idx()
        address = Location(least(own, self.tensor.shape[0] - 1), sequence).address(self.tensor, head)
        counts = cute.arch.vote_ballot_sync((own >= seen[0]) & (own < seen[1]))
        gather_rows(self.shape, self.buffer, warp_index() * rows, rows, address, counts, self.tensor.shape[1])


def _product(keys: _Operand, queries: _Operand) -> Fragment:
    result, lane = _accumulator(), cute.arch.lane_idx()
    a = keys.shape.address(keys.buffer, warp_index() * _ROWS + (lane & 15), (lane >> 4) * 8)
    b = queries.shape.address(queries.buffer, (lane & 7) + (lane >> 4) * 8, lane & 8)
    for step in range(0, keys.shape.columns, warp_mma.DEPTH):
        own = warp_mma.load_matrices(keys.shape.step_along_row(a, step, 0))
        for first in range(0, _QUERIES, 16):
            other = warp_mma.load_matrices(
                queries.shape.step_along_row(b, step, 0) + 2 * queries.shape.offset(first, 0)
            )
            for half in range(2):
                warp_mma.multiply(
                    result, first // 8 + half, own, other[2 * half : 2 * half + 2], keys.buffer.dtype
                )
    return result


class _Piece(Record):
    """Of the gradient. Along an axis that the bias shares, it has the whole of the call."""

    def __init__(self, shapes: Any, call: Call, per_entry: Int32) -> None:
        self.shapes, self.spec, self.call, self.per_entry = shapes, shapes.spec, call, per_entry
        smem, dims = SmemAllocator(), (self.spec.qk_dim, self.spec.v_dim)
        self.k, self.v = (
            _Operand(smem, x, _KEYS, dim) for x, dim in zip((call.k, call.v), dims, strict=True)
        )
        sides = zip((call.q, call.gradients.d_out), dims, strict=True)
        self.q, self.d_out = (_Operand(smem, x, _QUERIES, dim) for x, dim in sides)
        self.target, self.sum = call.gradients.d_bias, _accumulator()
        self.place = cute.idx2crd(cute.arch.block_idx()[0], _grid(self.target))
        self.first_key = self.place[0] * _KEYS
        self.band = Band.of_lengths(self.spec, call.q.shape[0], call.k.shape[0], call.options)

    def _range(self, axis: int, count: Int32) -> tuple[Int32, Int32]:
        own, is_shared = self.place[3 - axis], self.target.shape[axis] == 1
        return own, select(is_shared, count, own + 1)

    @cute.jit
    def run(self) -> None:
        call, blocks = self.call, self.band.transposed().blocks(self.first_key, _KEYS, _QUERIES)
        first, end = self._range(2, blocks.end)
        for sequence in cutlass.range(*self._range(0, call.batch), unroll=1):
            for head in cutlass.range(*self._range(1, call.q.shape[2]), unroll=1):
                for block in cutlass.range(
                    cutlass.max(first, blocks.first), least(end, blocks.end), unroll=1
                ):
                    self.add(sequence, head, block)
        self.store()

    def add(self, sequence: Int32, head: Int32, block: Int32) -> None:
        spec, call, first = self.spec, self.call, block * _QUERIES
        key_head = quotient(head, quotient(call.q.shape[2], call.k.shape[2]))
        cute.arch.sync_threads()
        for operand in self.k, self.v:
            operand.load(sequence, key_head, self.first_key, seen_columns(spec, self.band))
        for operand in self.q, self.d_out:
            operand.load(sequence, head, first, seen_columns(spec, self.band.transposed()))
        finish_gathers()
        cute.arch.sync_threads()
        len_q, len_k = self.band.rows, self.band.columns
        tile = Tile(self.first_key, key_head, head, sequence, Int32(0), len_k, len_k, Int32(0), len_q)
        chain, statistics = ScoreChain(spec, call.options), partial(self._statistic, sequence, head, first)
        scores, own = _product(self.k, self.q), chain.at(tile, head)
        own.apply(scores, first)
        Sight(Tiling(spec, False, _KEYS, _QUERIES), call.options, tile).mask(scores, block, head)
        recompute_weights(chain, scores, statistics, masked=True)
        d_scores = own.dropped(_product(self.v, self.d_out), first)
        subtract_delta(chain, d_scores, statistics)
        multiply_by_weights(chain, d_scores, scores)
        self.sum.values.store(self.sum.values.load() + d_scores.values.load())

    def _statistic(self, sequence: Int32, head: Int32, first: Int32, which: int) -> list[Float32]:
        rows, like = self.spec.config.tile_q, self.sum
        block = self.call.scratch.statistics[head, sequence * self.per_entry + quotient(first, rows), None]
        values = cute.make_tensor(block.iterator, self.shapes.statistics_layout())
        own = (first & rows - 1) + like.first_column
        return [values[own + like.column_offset(column), which] for column in range(like.width)]

    @cute.jit
    def store(self) -> None:
        like, (_, block, head, entry) = self.sum, self.place
        like.values.store(like.values.load() * rescaled(self.call.options, Float32(1)))
        for row in cutlass.range_constexpr(like.height):
            key = self.first_key + like.first_row + like.row_offsets[row]
            line, dtype = self.target[entry, head, None, key], self.target.element_type
            total = like.across_lanes(
                sum(like[row, column] for column in range(like.width)), lambda a, b: a + b
            )
            if key < self.target.shape[3]:
                if self.target.shape[2] == 1:
                    if like.first_column == 0:
                        line[0] = dtype(total)
                else:
                    for column in cutlass.range_constexpr(like.width):
                        query = block * _QUERIES + like.first_column + like.column_offset(column)
                        if query < self.target.shape[2]:
                            line[query] = dtype(like[row, column])
            cute.arch.sync_warp()


def _grid(target: cute.Tensor) -> tuple[Int32, ...]:
    batch, heads, len_q, len_k = target.shape
    return ceil_quotient(len_k, _KEYS), ceil_quotient(len_q, _QUERIES), heads, batch


@cute.kernel
def bias_gradient(shapes: Constexpr, call: Call, per_entry: Int32) -> None:
    _Piece(shapes, call, per_entry).run()


@cute.jit
def launch_bias_gradient(shapes: Constexpr, call: Call, per_entry: Int32, stream: CUstream) -> None:
    """Unless the call wants none."""
    if cutlass.const_expr(shapes.spec.bias):
        if call.gradients.d_bias.shape[3] > 0:
            bias_gradient(shapes, call, per_entry).launch(
                grid=[math.prod(_grid(call.gradients.d_bias)), 1, 1],
                block=[_WARPS * WARP_SIZE, 1, 1],
                stream=stream,
            )
