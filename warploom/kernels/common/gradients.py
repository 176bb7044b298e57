"""What surrounds the backward's main loop: its scratch, the kernels before and after, and the sums of dQ.

    prepare    for each query row, the LSE in base 2 and delta = dO . O - dLSE; clears the sums of dQ
    (main)     each key tile adds its share of dQ to the sums, through `add_to_sums`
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

from warploom.kernels.common.call import VECTOR, Call, Options, batch_entry
from warploom.kernels.common.channel import Channel
from warploom.kernels.common.pairs import exp2
from warploom.kernels.common.plan import Entry, Plan, launch_planner, sides
from warploom.kernels.common.schedule import Scheduler, Tile
from warploom.kernels.common.softmax import LOG2_E
from warploom.kernels.common.tracing import (
    WARP_SIZE,
    Record,
    ceil_quotient,
    least,
    quotient,
    select,
    thread_index,
    variables,
)
from warploom.kernels.spec import PLAN_ENTRY_INTS, KernelSpec

_THREADS = 256
_ROW_LANES = 8  # that share a row in `prepare`
_FLOATS = 4  # in 16 bytes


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

    statistics: cute.Tensor  # a block's LSEs, then its deltas
    sums: cute.Tensor  # of dQ, in an order that the architecture chooses
    turns: cute.Tensor | None  # how many key tiles have added to a block, if their order is fixed
    blocks_per_entry: Int32  # of q's batch axis; 0 if q is packed

    def first_block(self, spec: KernelSpec, sequence: Int32, start: Int32, ordinal: Int32) -> Int32:
        dense = sequence * self.blocks_per_entry
        if not spec.ragged:
            return dense
        # One block more for each sequence leaves room for its partial block.
        return select(self.blocks_per_entry == 0, quotient(start, spec.config.tile_q) + ordinal, dense)

    def first_block_of(self, spec: KernelSpec, tile: Tile) -> Int32:
        return self.first_block(spec, tile.sequence, tile.other_start, tile.sequence + 1)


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
        self.scratch_block = scratch.first_block(spec, entry.sequence, entry.start, entry.ordinal) + block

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


@cute.jit
def _write_statistics(
    block: _QueryBlock,
    call: Call,
    gradients: Gradients,
    statistics: cute.Tensor,
    row: Int32,
    product: Float32,
) -> None:
    lse, delta = Float32(-math.inf), product
    if row < block.length:
        lse = call.lse[block.at(row)]
        if cute.size(gradients.d_lse) > 0:
            delta -= gradients.d_lse[block.at(row)]
    # A row with no key gets weights of 0. A loss on its LSE of -inf may have sent back NaN.
    keyless = lse == -math.inf
    lse, delta = select(keyless, math.inf, lse * LOG2_E), select(keyless, 0.0, delta)
    statistics[row, 0], statistics[row, 1] = lse, delta
    if (row < block.span) & (cute.size(gradients.sink_terms) > 0):
        gradients.sink_terms[block.at(row)] = -exp2(call.options.sinks[block.head] * LOG2_E - lse) * delta


@cute.kernel
def prepare(
    shapes: Constexpr, call: Call, gradients: Gradients, scratch: Scratch, plan: cute.Tensor | None
) -> None:
    cute.arch.griddepcontrol_launch_dependents()
    spec, thread = shapes.spec, thread_index()
    block, tile_q = _QueryBlock(spec, call.q, scratch, plan), spec.config.tile_q
    if block.exists:
        rows = [first + quotient(thread, _ROW_LANES) for first in range(0, tile_q, _THREADS // _ROW_LANES)]
        products = [_row_product(spec, block, call.out, gradients.d_out, row) for row in rows]
        # Each of a row's lanes has its product, so each can take one of the rows.
        lane, row, product = thread & _ROW_LANES - 1, rows[0], products[0]
        for index in cutlass.range_constexpr(1, len(rows)):
            row, product = (
                select(lane == index, rows[index], row),
                select(lane == index, products[index], product),
            )
        if lane < len(rows):
            statistics = block_of(
                scratch.statistics, block.head, block.scratch_block, shapes.statistics_layout()
            )
            _write_statistics(block, call, gradients, statistics, row, product)
        sums = block_of(scratch.sums, block.head, block.scratch_block, cute.make_layout(tile_q * spec.qk_dim))
        zeros, vectors = variables(Float32, _FLOATS, 0.0), cute.zipped_divide(sums, cute.make_layout(_FLOATS))
        for first in cutlass.range_constexpr(0, cute.size(vectors, mode=[1]), _THREADS):
            cute.autovec_copy(zeros, vectors[None, first + thread])
        if cutlass.const_expr(spec.deterministic):
            if thread == 0:
                scratch.turns[block.head, block.scratch_block] = Int32(0)


@cute.kernel
def finish(
    shapes: Constexpr, dq: cute.Tensor, scale: Float32, scratch: Scratch, plan: cute.Tensor | None
) -> None:
    """A thread takes 8 columns of two rows that lie 8 apart, which the sums keep close together."""
    spec, thread = shapes.spec, thread_index()
    block, slabs = _QueryBlock(spec, dq, scratch, plan), spec.config.tile_q // 16
    if block.exists:
        sums = block_of(scratch.sums, block.head, block.scratch_block, shapes.sums_layout())
        units = cute.zipped_divide(sums, (cute.make_layout(2, stride=8), cute.make_layout(VECTOR)))
        for first in cutlass.range_constexpr(0, slabs * spec.qk_dim, _THREADS):
            warp = quotient(first + thread, WARP_SIZE)
            slab, piece = warp & slabs - 1, quotient(warp, slabs) * 4 + (quotient(thread, 8) & 3)
            unit = units[None, (slab * 8 + (thread & 7), piece)]
            values = cute.make_rmem_tensor_like(unit)
            cute.autovec_copy(unit, values)
            for half in cutlass.range_constexpr(2):
                row = slab * 16 + half * 8 + (thread & 7)
                rounded = cute.make_rmem_tensor(VECTOR, dq.element_type)
                scaled = variables(Float32, VECTOR, 0.0)
                for column in cutlass.range_constexpr(VECTOR):
                    scaled[column] = select(row < block.length, values[((half, column),)] * scale, 0.0)
                rounded.store(scaled.load().to(dq.element_type))
                if (row < block.span) & (piece * VECTOR < dq.shape[1]):
                    cute.autovec_copy(rounded, block.vectors(dq, row)[None, piece])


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
    finish(shapes, gradients.dq, call.options.scale, scratch, query_plan).launch(**shape)


def blocks_per_entry(spec: KernelSpec, call: Call) -> Int32:
    blocks = ceil_quotient(call.q.shape[0], spec.config.tile_q)
    return select(cute.size(call.q_lengths.offsets) > 0, 0, blocks) if spec.ragged else blocks


class Shares(Channel):
    """A channel for pieces of a key tile's share of dQ. A block of the sums is `pieces` of them in a row."""

    def __init__(self, smem: Any, spec: KernelSpec, pieces: int, stages: int, producer_warps: int) -> None:
        super().__init__(smem, stages, consumer_warps=1, producer_warps=producer_warps)
        self.spec, self.pieces, self.size = spec, pieces, spec.config.tile_q * spec.qk_dim // pieces
        self._buffer = smem.allocate_array(Float32, stages * self.size, byte_alignment=128)

    @property
    def piece(self) -> cute.Pointer:
        return self._buffer + cute.assume(self.stage * self.size, divby=_FLOATS)


def query_blocks(spec: KernelSpec, options: Options, tile: Tile) -> Any:
    """Every role walks these downwards. Then a key tile runs just behind the one whose turn comes before."""
    tile_q, tile_k = spec.config.tile_q, spec.config.tile_k
    return tile.band(spec, options).blocks(tile.first_row, tile_k, tile_q, hide_spare_rows=True)


@cute.jit
def visit_query_blocks(blocks: Any, tile: Tile, group: Int32, logits: Any, step: Constexpr) -> None:
    """Call `step(block, slope, masked)` for each head and block. The interior gets a loop with no mask code."""
    # For each head: the upper edge and the interior, then the lower edge. So the masked loop exists once.
    for half in cutlass.range(2 * group, unroll=1):
        slope, upper = logits.slope(tile.sequence, tile.other_head + quotient(half, 2)), half & 1 == 0
        top = select(upper, blocks.end, blocks.interior_first)
        bottom = select(upper, blocks.interior_end, blocks.first)
        for index in cutlass.range(top - bottom, unroll=1):
            step(top - 1 - index, slope, True)
        for index in cutlass.range(select(upper, bottom - blocks.interior_first, 0), unroll=1):
            step(bottom - 1 - index, slope, False)


@cute.jit
def add_to_sums(shares: Shares, tiles: Scheduler, scratch: Scratch, options: Options) -> None:
    """The role of one warp."""
    spec = shares.spec
    tile = tiles.next()
    while tile.exists:
        blocks, first_block = query_blocks(spec, options, tile), scratch.first_block_of(spec, tile)
        for head in cutlass.range(tile.other_head, tile.other_head + tiles.work.group, unroll=1):
            for step in cutlass.range(blocks.count, unroll=1):
                block = blocks.end - 1 - step
                sums = scratch.sums[head, first_block + block, None].iterator
                if cutlass.const_expr(spec.deterministic):
                    turns = scratch.turns[head, None].iterator + (first_block + block)
                    _wait_for_turn(turns, turn_of(spec, tile.band(spec, options), tile.first_row, block))
                for piece in cutlass.range_constexpr(shares.pieces):
                    _add_piece(shares, sums + piece * shares.size)
                if cutlass.const_expr(spec.deterministic):
                    _pass_turn(turns)
        tile = tiles.next()


def turn_of(spec: KernelSpec, band: Any, first_key: Any, block: Any) -> Any:
    """How many of the key tiles that see this query block add to it before the one at `first_key`."""
    tile_q, tile_k = spec.config.tile_q, spec.config.tile_k
    return quotient(first_key, tile_k) - quotient(band.transposed().first_column(block * tile_q), tile_k)


def _add_piece(shares: Shares, target: cute.Pointer) -> None:
    shares.wait()
    with cute.arch.elect_one():
        cute.arch.inline_ptx(
            "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 "
            f"[{{$r0}}], [{{$r1}}], {4 * shares.size};",
            read_only_args=[target.toint(), shares.piece.toint()],
        )
        cute.arch.cp_async_bulk_commit_group()
        cute.arch.cp_async_bulk_wait_group(0, read=True)
    shares.release()


@cute.jit
def _wait_for_turn(turns: cute.Pointer, turn: Int32) -> None:
    while cute.arch.load(turns, Int32, sem="acquire", scope="gpu") != turn:
        pass


def _pass_turn(turns: cute.Pointer) -> None:
    with cute.arch.elect_one():
        cute.arch.cp_async_bulk_wait_group(0)
        cute.arch.inline_ptx("red.release.gpu.global.add.s32 [{$r0}], 1;", read_only_args=[turns.toint()])
