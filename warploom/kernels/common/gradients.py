"""What surrounds the backward's main loop: its scratch, and the kernels before and after it.

    prepare    for each query row, the LSE in base 2 and delta = dO . O - dLSE; clears the sums of dQ
    (main)     each key tile adds its share of dQ to the sums, through `sums.add_to_sums`
    finish     scales and rounds the sums

Scratch comes in blocks of `tile_q` rows, and `Scratch.first_block` alone says where a sequence's lie.
"""

import math
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, cute

from warploom.kernels.common.call import VECTOR, Call, batch_entry
from warploom.kernels.common.mask import Band
from warploom.kernels.common.pairs import exp2
from warploom.kernels.common.plan import Entry, Plan, launch_planner, sides
from warploom.kernels.common.precise import split_with_sink
from warploom.kernels.common.schedule import Tile
from warploom.kernels.common.softmax import DELTA, LOG2_E, MAXIMUM, SHIFT, Logits, sink_of
from warploom.kernels.common.tracing import (
    WARP_SIZE,
    Record,
    ceil_quotient,
    greatest,
    least,
    quotient,
    select,
    thread_index,
    variables,
)
from warploom.kernels.spec import PLAN_ENTRY_INTS, ROW_LOG_TOTAL, ROW_MAXIMUM, ROW_TOP_KEY, KernelSpec

_THREADS = 256
_ROW_LANES = 8  # that share a row in `prepare`
FLOATS = 4  # in 16 bytes


class Gradients(NamedTuple):
    """The first four are viewed `by_rows`. The last two are shaped like the LSE, or empty."""

    d_out: cute.Tensor
    dq: cute.Tensor
    dk: cute.Tensor
    dv: cute.Tensor
    d_lse: cute.Tensor
    sink_terms: cute.Tensor  # each row's share of its head's sink's gradient


class Scratch(NamedTuple):
    """Each tensor is (query heads, blocks, ...)."""

    statistics: cute.Tensor  # a block's shifts, then its deltas, and if precise its maxima
    sums: cute.Tensor  # of dQ, in an order that the architecture chooses
    turns: cute.Tensor | None  # how many key tiles have added to a block, if their order is fixed
    row_sums: cute.Tensor | None  # how far each row of the rounded dS is from the sum that it should have
    blocks_per_entry: Int32  # of q's batch axis; 0 if q is packed

    def first_block(self, ragged: bool, rows: int, sequence: Int32, start: Int32, ordinal: Int32) -> Int32:
        dense = sequence * self.blocks_per_entry
        if not ragged:
            return dense
        # One block more for each sequence leaves room for its partial block.
        return select(self.blocks_per_entry == 0, quotient(start, rows) + ordinal, dense)

    def first_block_of(self, spec: KernelSpec, tile: Tile) -> Int32:
        return self.first_block(
            spec.ragged, spec.config.tile_q, tile.sequence, tile.other_start, tile.sequence + 1
        )


def block_of(tensor: cute.Tensor, head: Int32, block: Int32, layout: Any) -> cute.Tensor:
    return cute.make_tensor(tensor[head, block, None].iterator.align(16), layout)


class _QueryBlock(Record):
    """The rows of one CTA of `prepare` or `finish`."""

    def __init__(self, spec: KernelSpec, q: cute.Tensor, scratch: Scratch, plan: cute.Tensor | None) -> None:
        rows, heads = q.shape[0], q.shape[2]
        index = quotient(cute.arch.block_idx()[0], heads)
        self.head = cute.arch.block_idx()[0] - index * heads
        if spec.ragged:
            self.exists = index < Plan(plan).entries
            entry = Plan(plan).read(index)
        else:
            self.exists, sequence = True, quotient(index, scratch.blocks_per_entry)
            entry = Entry(sequence, sequence * scratch.blocks_per_entry, 0, rows, rows, 0, 0, 0)
        block = index - entry.first_entry
        first_row = block * spec.config.tile_q
        self.entry, self.start = batch_entry(q.shape[3], entry.sequence), entry.start + first_row
        self.length, self.span = entry.length - first_row, entry.span - first_row
        self._first_row, self._lengths = first_row, (entry.length, entry.other_length)
        self.sequence, self.first_key = entry.sequence, entry.other_start
        self.scratch_block = block + scratch.first_block(
            spec.ragged, spec.config.tile_q, entry.sequence, entry.start, entry.ordinal
        )

    def sees_a_key(self, spec: KernelSpec, call: Call, row: Int32) -> Any:
        len_q, len_k = self._lengths if spec.ragged else (call.q.shape[0], call.k.shape[0])
        band, row = Band.of(spec, len_q, len_k, call.options.left, call.options.right), self._first_row + row
        return band.first_column(row) < band.end_column(row)

    def vectors(self, tensor: cute.Tensor, row: Int32) -> cute.Tensor:
        """A row as (8, dim / 8)."""
        return cute.zipped_divide(
            tensor[self.start + row, None, self.head, self.entry], cute.make_layout(VECTOR)
        )

    def at(self, row: Int32) -> tuple[Int32, Int32, Int32]:
        return self.entry, self.head, self.start + row


def _load_floats(source: cute.Tensor) -> list[Float32]:
    values = cute.make_rmem_tensor(source.shape, source.element_type)
    cute.autovec_copy(source, values)
    return [Float32(values[index]) for index in range(cute.size(values))]


def _row_product(spec: KernelSpec, block: _QueryBlock, a: cute.Tensor, b: cute.Tensor, row: Int32) -> Float32:
    """Past the end, the last row and columns are read again and dropped: no load waits for a branch."""
    lane, pieces, total = thread_index() & _ROW_LANES - 1, quotient(a.shape[1], VECTOR), Float32(0)
    for first in range(0, spec.v_dim // VECTOR, _ROW_LANES):
        piece = least(first + lane, pieces - 1)
        xs, ys = (_load_floats(block.vectors(x, least(row, block.span - 1))[None, piece]) for x in (a, b))
        total += select(first + lane < pieces, sum(map(operator.mul, xs[1:], ys[1:]), xs[0] * ys[0]), 0.0)
    for step in range(_ROW_LANES.bit_length() - 1):
        total += cute.arch.shuffle_sync_bfly(total, offset=1 << step)
    return total


def _delta(spec: KernelSpec, block: _QueryBlock, call: Call, d_out: cute.Tensor, row: Int32) -> Float32:
    product = _row_product(spec, block, call.out, d_out, row)
    return product + _row_product(spec, block, call.residual, d_out, row) if spec.precise else product


@cute.jit
def _write_statistics(
    shapes: Constexpr,
    block: _QueryBlock,
    call: Call,
    gradients: Gradients,
    scratch: Scratch,
    row: Int32,
    product: Float32,
) -> None:
    statistics = block_of(scratch.statistics, block.head, block.scratch_block, shapes.statistics_layout())
    spec, lse, d_lse = shapes.spec, Float32(-math.inf), Float32(0)
    if row < block.length:
        lse = call.lse[block.at(row)]
    # A loss on an LSE of -inf may have sent back NaN.
    empty = lse == -math.inf
    if ~empty & (cute.size(gradients.d_lse) > 0):
        d_lse = gradients.d_lse[block.at(row)]
    shift, delta, sink = lse * LOG2_E, product - d_lse, sink_of(call.options, block.head)
    if (row < block.span) & (cute.size(gradients.sink_terms) > 0):
        gradients.sink_terms[block.at(row)] = select(empty, 0.0, -exp2((sink - lse) * LOG2_E) * delta)
    # A row with no key gets weights of 0, whatever its sink and its dO.
    keyless = empty | ~block.sees_a_key(spec, call, row)
    if cutlass.const_expr(spec.precise):
        at = block.at(least(row, block.span - 1))
        maximum, log_total = call.row_state[ROW_MAXIMUM, *at], call.row_state[ROW_LOG_TOTAL, *at]
        shift, of_sink, of_keys = split_with_sink(Logits(spec, call.options), maximum, log_total, sink)
        statistics[row, MAXIMUM] = select(keyless, 0.0, maximum)
        if cutlass.const_expr(spec.corrects_dq):
            wanted = of_sink * product + of_keys * d_lse  # the sum of the row's dS: see docs/precise.md
            scratch.row_sums[block.head, block.scratch_block, row] = select(keyless, 0.0, -wanted)
    statistics[row, SHIFT], statistics[row, DELTA] = (
        select(keyless, math.inf, shift),
        select(keyless, 0.0, delta),
    )


@cute.kernel
def prepare(
    shapes: Constexpr, call: Call, gradients: Gradients, scratch: Scratch, plan: cute.Tensor | None
) -> None:
    cute.arch.griddepcontrol_launch_dependents()
    spec, thread = shapes.spec, thread_index()
    block, tile_q = _QueryBlock(spec, call.q, scratch, plan), spec.config.tile_q
    if block.exists:
        rows = [first + quotient(thread, _ROW_LANES) for first in range(0, tile_q, _THREADS // _ROW_LANES)]
        products = [_delta(spec, block, call, gradients.d_out, row) for row in rows]
        # Each of a row's lanes has its product, so each can take one of the rows.
        lane, row, product = thread & _ROW_LANES - 1, rows[0], products[0]
        for index in cutlass.range_constexpr(1, len(rows)):
            row, product = (
                select(lane == index, rows[index], row),
                select(lane == index, products[index], product),
            )
        if lane < len(rows):
            _write_statistics(shapes, block, call, gradients, scratch, row, product)
        sums = block_of(scratch.sums, block.head, block.scratch_block, cute.make_layout(tile_q * spec.qk_dim))
        zeros, vectors = variables(Float32, FLOATS, 0.0), cute.zipped_divide(sums, cute.make_layout(FLOATS))
        for first in cutlass.range_constexpr(
            0, 0 if spec.dq_apart else cute.size(vectors, mode=[1]), _THREADS
        ):
            cute.autovec_copy(zeros, vectors[None, first + thread])
        if cutlass.const_expr(spec.deterministic):
            if thread == 0:
                scratch.turns[block.head, block.scratch_block] = Int32(0)


def _excess(block: _QueryBlock, call: Call, scratch: Scratch, row: Int32, piece: Int32) -> list[Float32]:
    """What a row of dS that misses its sum adds to dQ: the miss, times the key that the row is near."""
    k, heads = call.k, call.q.shape[2]
    top_key = call.row_state[ROW_TOP_KEY, *block.at(least(row, block.span - 1))].bitcast(Int32)
    at = least(block.first_key + greatest(top_key, 0), k.shape[0] - 1)
    key = k[
        at, None, quotient(block.head, quotient(heads, k.shape[2])), batch_entry(k.shape[3], block.sequence)
    ]
    values = _load_floats(cute.local_tile(key, (VECTOR,), (least(piece, quotient(k.shape[1], VECTOR) - 1),)))
    miss = scratch.row_sums[block.head, block.scratch_block, row]
    return [select(top_key < 0, 0.0, miss * value) for value in values]


@cute.jit
def _write_dq(block: _QueryBlock, dq: cute.Tensor, row: Int32, piece: Int32, values: cute.Tensor) -> None:
    if (row < block.span) & (piece * VECTOR < dq.shape[1]):
        rounded = cute.make_rmem_tensor(VECTOR, dq.element_type)
        rounded.store(values.load().to(dq.element_type))
        cute.autovec_copy(rounded, block.vectors(dq, row)[None, piece])


def _finish_block(shapes: Any, block: _QueryBlock, call: Call, dq: cute.Tensor, scratch: Scratch) -> None:
    """A thread takes 8 columns of two rows that lie 8 apart, which the sums keep close together."""
    spec, thread, slabs = shapes.spec, thread_index(), shapes.spec.config.tile_q // 16
    sums = block_of(scratch.sums, block.head, block.scratch_block, shapes.sums_layout())
    units = cute.zipped_divide(sums, (cute.make_layout(2, stride=8), cute.make_layout(VECTOR)))
    for first in range(0, slabs * spec.qk_dim, _THREADS):
        warp = quotient(first + thread, WARP_SIZE)
        slab, piece = warp & slabs - 1, quotient(warp, slabs) * 4 + (quotient(thread, 8) & 3)
        unit = units[None, (slab * 8 + (thread & 7), piece)]
        loaded = cute.make_rmem_tensor_like(unit)
        cute.autovec_copy(unit, loaded)
        for half in range(2):
            row, scaled = slab * 16 + half * 8 + (thread & 7), cute.make_rmem_tensor(VECTOR, Float32)
            values = [loaded[((half, column),)] for column in range(VECTOR)]
            if spec.corrects_dq:
                values = list(map(operator.sub, values, _excess(block, call, scratch, row, piece)))
            for column, value in enumerate(values):
                scaled[column] = select(row < block.length, value * call.options.scale, 0.0)
            _write_dq(block, dq, row, piece, scaled)


@cute.kernel
def finish(
    shapes: Constexpr, call: Call, dq: cute.Tensor, scratch: Scratch, plan: cute.Tensor | None
) -> None:
    block = _QueryBlock(shapes.spec, dq, scratch, plan)
    if block.exists:
        _finish_block(shapes, block, call, dq, scratch)


@contextmanager
def surround(
    shapes: Any,
    call: Call,
    gradients: Gradients,
    scratch: Scratch,
    plans: tuple[cute.Tensor | None, cute.Tensor],
    stream: CUstream,
) -> Iterator[None]:
    """Launch all but the main kernel, which may overlap `prepare`, and must wait for it."""
    spec, (query_plan, key_plan) = shapes.spec, plans
    queries, keys = sides(call)
    launch_planner(keys, queries, call.batch, key_plan, spec.config.tile_k, stream)
    if spec.ragged:
        launch_planner(queries, keys, call.batch, query_plan, spec.config.tile_q, stream)
        blocks = quotient(cute.size(query_plan), PLAN_ENTRY_INTS) - 1
    else:
        blocks = call.batch * scratch.blocks_per_entry
    shape = {"grid": [blocks * call.q.shape[2], 1, 1], "block": [_THREADS, 1, 1], "stream": stream}
    prepare(shapes, call, gradients, scratch, query_plan).launch(**shape)
    yield
    if not spec.dq_apart:
        finish(shapes, call, gradients.dq, scratch, query_plan).launch(**shape)


def blocks_per_entry(spec: KernelSpec, call: Call) -> Int32:
    blocks = ceil_quotient(call.q.shape[0], spec.config.tile_q)
    return select(cute.size(call.q_lengths.offsets) > 0, 0, blocks) if spec.ragged else blocks
