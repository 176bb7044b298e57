"""The backward's last kernel. It scales and rounds dQ, and adds up dK and dV if their tiles were split."""

from collections.abc import Sequence
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, Int64, cute

from warploom.kernels.common.call import VECTOR, Call, batch_entry, run_of
from warploom.kernels.common.dropout import rescaled
from warploom.kernels.common.f32x2 import unpack
from warploom.kernels.common.query_blocks import (
    FLOATS,
    THREADS,
    QueryBlock,
    block_of,
)
from warploom.kernels.common.split_sum import split_sum_ctas, sum_splits
from warploom.kernels.common.tracing import (
    WARP_SIZE,
    Record,
    compute,
    least,
    quotient,
    select,
    thread_index,
)


class _DqRow(Record):
    """Writes one row of dQ, in pieces of 8 columns."""

    def __init__(self, block: QueryBlock, call: Call, row: Int32) -> None:
        self.block, self.call, self.row, self.counts = block, call, row, row < block.length
        self._scale = rescaled(call.options, call.options.scale)

    def scaled(self, values: Sequence[Float32]) -> cute.Tensor:
        result = cute.make_rmem_tensor(len(values), Float32)
        for column, value in enumerate(values):
            result[column] = select(self.counts, value * self._scale, 0.0)
        return result

    def write(self, piece: Int32, values: Sequence[Float32]) -> None:
        _write_dq(self.block, self.call.gradients.dq, self.row, piece, self.scaled(values))

    def notes(self) -> tuple[Float32, Int32]:
        """How far the rounded dS is from the sum that it should have, and the anchor's row in k, or -1."""
        block, call, rows = self.block, self.call, self.block.spec.config.tile_q
        sums, anchor = (
            call.scratch.row_sums[block.head, block.scratch_block, None],
            block.state(call, self.row)[2],
        )
        planes = [sums[plane * rows + self.row] for plane in range(block.spec.row_sum_planes)]
        at = least(block.first_key + anchor, call.k.shape[0] - 1)
        return sum(planes[1:], planes[0]), select(self.counts & (anchor >= 0), at, -1)


class _CorrectedRow(_DqRow):
    """A miss adds itself to dQ, times what the keys share. The row's anchor stands for that."""

    def __init__(self, block: QueryBlock, call: Call, row: Int32) -> None:
        super().__init__(block, call, row)
        k, (self._miss, at) = call.k, self.notes()
        key_head = quotient(block.head, quotient(call.q.shape[2], k.shape[2]))
        self._key = k[at, None, key_head, batch_entry(k.shape[3], block.sequence)]
        self._columns = select(at >= 0, k.shape[1], 0)

    def _read_key(self, piece: Int32) -> list[Int32]:
        """Zeros where there is none."""
        code = (
            "{ .reg .pred wanted; setp.lt.s32 wanted, $5, $6; mov.b32 $0, 0; mov.b32 $1, 0; mov.b32 $2, 0;"
            " mov.b32 $3, 0; @wanted ld.global.v4.b32 {$0, $1, $2, $3}, [$4]; }"
        )
        address = Int64((self._key.iterator + piece * VECTOR).toint())
        return compute(code, [address, piece * VECTOR, self._columns], *[Int32] * 4)

    def write(self, piece: Int32, values: Sequence[Float32]) -> None:
        key = [x for word in self._read_key(piece) for x in unpack(word, self._key.element_type)]
        super().write(piece, [cute.math.fma(x, -self._miss, y) for x, y in zip(key, values, strict=True)])


class _ShareRow(_DqRow):
    """The caller corrects it, once it has the shares of all keys."""

    def write(self, piece: Int32, values: Sequence[Float32]) -> None:
        miss, at = self.notes()
        notes = self.scaled([miss])[0], at.bitcast(Float32)
        _write_share(self.block, self.call.gradients.dq_share, self.row, piece, self.scaled(values), notes)


@cute.jit
def _write_share(
    block: QueryBlock, share: cute.Tensor, row: Int32, piece: Int32, values: cute.Tensor, notes: Any
) -> None:
    if (row < block.span) & (piece * VECTOR < share.shape[3] - FLOATS):
        target = share[block.entry, block.start + row, block.head, None]
        cute.autovec_copy(values, run_of(target, piece * VECTOR, VECTOR))
        if piece == 0:
            target[share.shape[3] - FLOATS], target[share.shape[3] - FLOATS + 1] = notes


@cute.jit
def _write_dq(block: QueryBlock, dq: cute.Tensor, row: Int32, piece: Int32, values: cute.Tensor) -> None:
    if (row < block.span) & (piece * VECTOR < dq.shape[1]):
        rounded = cute.make_rmem_tensor(VECTOR, dq.element_type)
        rounded.store(values.load().to(dq.element_type))
        cute.autovec_copy(rounded, block.vectors(dq, row)[None, piece])


def _finish_block(shapes: Any, block: QueryBlock, call: Call, kind: type[_DqRow]) -> None:
    """A thread takes 8 columns of two rows that lie 8 apart, which the accumulator keeps close together."""
    spec, thread, slabs = shapes.spec, thread_index(), shapes.spec.config.tile_q // 16
    by_rows = cute.make_layout((spec.config.tile_q, spec.qk_dim), stride=(spec.qk_dim, 1))
    layout = by_rows if spec.dq_apart else shapes.accumulator_layout()
    accum = block_of(call.scratch.dq_accum, block.head, block.scratch_block, layout)
    units = cute.zipped_divide(accum, (cute.make_layout(2, stride=8), cute.make_layout(VECTOR)))
    slab = quotient(thread, WARP_SIZE) & slabs - 1
    rows = [kind(block, call, slab * 16 + half * 8 + (thread & 7)) for half in range(2)]
    for first in range(0, slabs * spec.qk_dim, THREADS):
        piece = quotient(first + thread, WARP_SIZE * slabs) * 4 + (quotient(thread, 8) & 3)
        unit = units[None, (slab * 8 + (thread & 7), least(piece, spec.qk_dim // VECTOR - 1))]
        loaded = cute.make_rmem_tensor_like(unit)
        cute.autovec_copy(unit, loaded)
        for half, row in enumerate(rows):
            row.write(piece, [loaded[((half, column),)] for column in range(VECTOR)])


@cute.kernel
def finish(shapes: Constexpr, call: Call, per_entry: Int32, dq_ctas: Int32) -> None:
    cute.arch.griddepcontrol_wait()
    if cute.arch.block_idx()[0] >= dq_ctas:
        sum_splits(call.gradients, (cute.arch.block_idx()[0] - dq_ctas) * THREADS + thread_index())
    elif cutlass.const_expr(shapes.spec.accumulates_dq):
        block = QueryBlock(shapes.spec, call, per_entry)
        if block.exists:
            if cutlass.const_expr(not shapes.spec.corrects_dq):
                _finish_block(shapes, block, call, _DqRow)
            elif call.gradients.dq_share.shape[3] == 0:
                _finish_block(shapes, block, call, _CorrectedRow)
            else:
                _finish_block(shapes, block, call, _ShareRow)


@cute.jit
def launch_finish(shapes: Constexpr, call: Call, per_entry: Int32, dq_ctas: Int32, stream: CUstream) -> None:
    ctas = dq_ctas + split_sum_ctas(call.gradients, THREADS)
    if ctas > 0:
        finish(shapes, call, per_entry, dq_ctas).launch(
            grid=[ctas, 1, 1], block=[THREADS, 1, 1], stream=stream, use_pdl=True
        )
