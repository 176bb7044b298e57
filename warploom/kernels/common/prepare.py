"""The backward's first kernel. It writes each query's statistics, and clears the accumulator of dQ."""

import math
from typing import Any

import cutlass
from cutlass import Constexpr, Float32, Int32, cute
from cutlass.memory.smem import SmemAllocator

from warploom.kernels.common.call import VECTOR, Call, Options, Scratch
from warploom.kernels.common.f32x2 import exp2
from warploom.kernels.common.patterns import summarise, summary, summary_index
from warploom.kernels.common.precise import is_huge, split_with_sink
from warploom.kernels.common.query_blocks import (
    FLOATS,
    THREADS,
    QueryBlock,
    block_of,
    load_floats,
)
from warploom.kernels.common.scores import LOG2_E, ScoreChain
from warploom.kernels.common.softmax import combine_all, sink_of
from warploom.kernels.common.softmax_grad import BASE, DELTA, SHIFT, marked
from warploom.kernels.common.tracing import (
    WARP_SIZE,
    greatest,
    least,
    quotient,
    select,
    store_ints,
    thread_index,
    variables,
    warp_index,
)
from warploom.kernels.spec import ROW_SCORE, KernelSpec

_ROW_LANES = 8  # that share a row


def _delta(spec: KernelSpec, block: QueryBlock, call: Call, row: Int32) -> Float32:
    """Past the end, the last row and columns are read again and dropped: no load waits for a branch."""
    lane, pieces, total = thread_index() & _ROW_LANES - 1, quotient(call.out.shape[1], VECTOR), Float32(0)
    tensors = call.gradients.d_out, *[call.residual] * spec.precise, call.out
    for first in range(0, spec.v_dim // VECTOR, _ROW_LANES):
        piece = least(first + lane, pieces - 1)
        ys, *parts = (load_floats(block.vectors(x, least(row, block.span - 1))[None, piece]) for x in tensors)
        products = [x * y for xs in parts for x, y in zip(xs, ys, strict=True)]
        total += select(first + lane < pieces, sum(products[1:], products[0]), 0.0)
    for step in range(_ROW_LANES.bit_length() - 1):
        total += cute.arch.shuffle_sync_bfly(total, offset=1 << step)
    return total


def _thinned(call: Call, value: Float32) -> Float32:
    """Under dropout, the main kernels' dS is too small by this factor, until its sums are `rescaled`."""
    return value if call.options.keep_rate is None else value * call.options.keep_rate


@cute.jit
def _write_summary(spec: Constexpr[KernelSpec], block: QueryBlock, options: Options) -> None:
    if (block.head == 0) & (warp_index() == 0) & (block.length > 0):
        rows = spec.config.tile_q
        found = summarise(
            options.key_ranges, block.sequence, block.start, block.start + least(block.length, rows) - 1, rows
        )
        if cute.arch.lane_idx() == 0:
            index = summary_index(options.summaries, block.sequence, block.start, rows)
            store_ints(found, summary(options.summaries, block.sequence, index))


@cute.jit
def _write_statistics(
    shapes: Constexpr, block: QueryBlock, call: Call, row: Int32, product: Float32, any_base: Any
) -> None:
    gradients, scratch = call.gradients, call.scratch
    statistics = block_of(scratch.statistics, block.head, block.scratch_block, shapes.statistics_layout())
    spec, lse, d_lse = shapes.spec, Float32(-math.inf), Float32(0)
    if row < block.length:
        lse = call.lse[block.at(row)]
    # A loss on an LSE of -inf may have sent back NaN.
    empty = lse == -math.inf
    if ~empty & (cute.size(gradients.d_lse) > 0):
        d_lse = gradients.d_lse[block.at(row)]
    # A row with no key gets weights of 0, whatever its sink and its dO.
    sink, keyless = sink_of(call.options, block.head), empty | ~block.sees_a_key(spec, call, row)
    product = select(keyless & (lse == sink), 0.0, product)  # or else its LSE counts other calls' keys
    shift, delta = lse * LOG2_E, product - d_lse
    if (row < block.span) & (cute.size(gradients.sink_terms) > 0):
        gradients.sink_terms[block.at(row)] = select(empty, 0.0, -exp2((sink - lse) * LOG2_E) * delta)
    if cutlass.const_expr(spec.precise):
        chain, (score, log_total, anchor) = ScoreChain(spec, call.options), block.state(call, row)
        keyless |= log_total == math.inf
        shift, of_sink, of_keys = split_with_sink(chain, score, log_total, sink)
        has_base = ~keyless & (is_huge(chain.logit(score)) | chain.has_derivative)
        statistics[row, BASE] = select(has_base, score, 0.0)
        shift = select(has_base, shift, shift + chain.logit(score))
        # The sum that the row's dS should have: see docs/precise.md. Among shares, the anchor's counts it.
        wanted = (of_sink * product + of_keys * d_lse) * chain.slope(score)
        for plane in cutlass.range_constexpr(spec.row_sum_planes):
            first = select(keyless | (anchor < 0) | (plane > 0), 0.0, -_thinned(call, wanted))
            scratch.row_sums[block.head, block.scratch_block, plane * spec.config.tile_q + row] = first
    shift = select(keyless, math.inf, shift)
    statistics[row, SHIFT] = marked(shift, any_base) if spec.precise else shift
    statistics[row, DELTA] = select(keyless, 0.0, _thinned(call, delta))


def _any_base(spec: KernelSpec, block: QueryBlock, call: Call) -> Any:
    """For a whole warp: whether a row of the block has a huge logit."""
    if not spec.precise:
        return False
    scores = call.row_state[ROW_SCORE, block.entry, block.head, None]
    rows = (
        least(first + cute.arch.lane_idx(), block.length - 1)
        for first in range(0, spec.config.tile_q, WARP_SIZE)
    )
    sizes = [cute.math.abs(scores[block.start + greatest(row, 0)]) for row in rows]
    return cute.arch.vote_any_sync(
        is_huge(ScoreChain(spec, call.options).logit(combine_all(sizes, cute.arch.fmax)))
    )


def _clear_accumulator(spec: KernelSpec, block: QueryBlock, scratch: Scratch) -> None:
    layout = cute.make_layout((FLOATS, spec.config.tile_q * spec.qk_dim // FLOATS))
    vectors, zeros = (
        block_of(scratch.dq_accum, block.head, block.scratch_block, layout),
        variables(Float32, FLOATS, 0.0),
    )
    for first in range(0, cute.size(vectors, mode=[1]), THREADS):
        cute.autovec_copy(zeros, vectors[None, first + thread_index()])


@cute.kernel
def prepare(shapes: Constexpr, call: Call, per_entry: Int32) -> None:
    spec, scratch, thread = shapes.spec, call.scratch, thread_index()
    if cutlass.const_expr(spec.ragged):
        cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()
    block, tile_q = QueryBlock(spec, call, per_entry), spec.config.tile_q
    products = SmemAllocator().allocate_tensor(Float32, cute.make_layout(tile_q))
    if block.exists:
        if cutlass.const_expr(spec.ranges):
            _write_summary(spec, block, call.options)
        rows = [first + quotient(thread, _ROW_LANES) for first in range(0, tile_q, THREADS // _ROW_LANES)]
        found = [_delta(spec, block, call, row) for row in rows]
        if thread & _ROW_LANES - 1 == 0:
            for index in cutlass.range_constexpr(len(rows)):
                products[rows[index]] = found[index]
        if cutlass.const_expr(not spec.dq_apart):
            _clear_accumulator(spec, block, scratch)
        if cutlass.const_expr(spec.deterministic):
            if thread == 0:
                scratch.dq_order[block.head, block.scratch_block] = Int32(0)
        cute.arch.sync_threads()
        if thread < tile_q:
            _write_statistics(shapes, block, call, thread, products[thread], _any_base(spec, block, call))
