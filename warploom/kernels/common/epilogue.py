"""The forward's epilogue: from the softmax's sums to the rows of the output and the LSE."""

import math
from functools import partial
from typing import Any, NamedTuple

import cutlass
from cutlass import Constexpr, Float32, Int32, cute

from warploom.kernels.common.call import Call, Options, batch_entry, run_of
from warploom.kernels.common.dropout import rescaled
from warploom.kernels.common.fp8 import Descales
from warploom.kernels.common.fragment import Fragment
from warploom.kernels.common.partials import Partials
from warploom.kernels.common.precise import output_part
from warploom.kernels.common.softmax import OnlineSoftmax, sink_of
from warploom.kernels.common.tile import Tile
from warploom.kernels.common.tma import Mapped, TileShape
from warploom.kernels.common.tracing import Record, select
from warploom.kernels.spec import KernelSpec


class Outputs(NamedTuple):
    """The threads write their own rows for serving and for large heads. The others go by TMA."""

    lse: cute.Tensor
    row_state: cute.Tensor | None = None
    maps: tuple[Mapped, ...] = ()  # of the output, and if precise its residual
    out: cute.Tensor | None = None
    partials: cute.Tensor | None = None
    residual: cute.Tensor | None = None

    @staticmethod
    def of(call: Call, box: TileShape) -> "Outputs":
        if (serving := call.serving) is not None:
            return Outputs(call.lse, None, (), call.out, serving.partials)
        maps = tuple(Mapped.of(x, box, store=True) for x in (call.out, call.residual) if x is not None)
        return Outputs(call.lse, call.row_state, maps)


class ResultRow(Record):
    """Where one of a thread's rows goes."""

    def __init__(self, spec: KernelSpec, outputs: Outputs, tile: Tile, like: Fragment, index: int) -> None:
        self._spec, self._outputs, self._tile, self._like, self._index = spec, outputs, tile, like, index
        position = like.first_row + like.row_offsets[index]
        row = tile.first_row + position
        self.used, self._exists = row < tile.length, row < tile.span
        if spec.positions * spec.pack < spec.config.tile_q:
            self._exists &= position < spec.positions
        self._entry = batch_entry(outputs.lse.shape[0], tile.sequence)
        self._head, self._row = tile.head + like.head_offsets[index], tile.start + row
        self._in_slot = tile.slot, position * spec.pack + like.head_offsets[index]

    def finish(self, softmax: OnlineSoftmax, options: Options, descales: Descales | None) -> Float32:
        """Write the LSE. Returns what to multiply the output by."""
        outputs, tile, sink = self._outputs, self._tile, sink_of(options, self._head)
        if self._spec.serving:
            sink = select(tile.split == 0, sink, -math.inf)
        factor, lse, state = softmax.finish(self._like, self._index, sink)
        at, lse = (self._entry, self._head, self._row), select(self.used, lse, -math.inf)
        writes = self._exists & (self._like.first_column == 0)
        if self._spec.serving:
            _store_if(writes & (tile.splits > 1), Partials(outputs.partials).lse(*self._in_slot), 0, lse)
            writes &= tile.splits == 1
        _store_if(writes, outputs.lse, at, lse)
        for field, value in enumerate(state):
            _store_if(writes, outputs.row_state, (field, *at), value)
        if self._spec.max_logit:
            softmax.report(self._index, lse, options.max_logit, self._head, self.used & self._exists)
        factor = rescaled(options, factor)
        if descales is not None:
            return select(factor == 0.0, 0.0, factor * descales.of_values(tile))
        return factor

    @cute.jit
    def store(self, values: cute.Tensor, first_column: Int32, run: cutlass.Constexpr) -> None:
        """Straight from the registers."""
        store = partial(
            store_row_if, self._exists, first_column=first_column, run=run, lanes=self._like.lanes
        )
        outputs, at = self._outputs, (self._row, None, self._head, self._entry)
        if self._tile.splits == 1:
            store(values, outputs.out[at])
            if cutlass.const_expr(self._spec.precise):
                store(output_part(values, outputs.out.element_type, 1), outputs.residual[at])
        elif cutlass.const_expr(self._spec.serving):
            store(values, Partials(outputs.partials).out(*self._in_slot))


@cute.jit
def store_row_if(
    exists: cutlass.Boolean,
    values: cute.Tensor,
    row: cute.Tensor,
    first_column: Int32,
    run: Constexpr,
    lanes: Constexpr,
) -> None:
    """The values are runs of adjacent columns, which alternate with those of the row's other `lanes`."""
    if exists:
        for first in cutlass.range_constexpr(0, cute.size(values), run):
            piece = cute.make_rmem_tensor(run, Float32)
            for index in cutlass.range_constexpr(run):
                piece[index] = Float32(values[first + index])
            store_run(piece, row, first_column + first * lanes)


@cute.jit
def store_run(values: cute.Tensor, row: cute.Tensor, column: Int32) -> None:
    """Round and write, unless the columns are padding."""
    rounded = cute.make_rmem_tensor(values.shape, row.element_type)
    rounded.store(values.load().to(row.element_type))
    if column < cute.size(row):
        cute.autovec_copy(rounded, run_of(row, column, cute.size(values)))


@cute.jit
def _store_if(condition: cutlass.Boolean, tensor: cute.Tensor, at: Any, value: Float32) -> None:
    if condition:
        tensor[at] = value


@cute.jit
def clear_if(unused: cutlass.Boolean, values: cute.Tensor) -> None:
    """An unused row may have been computed from anything, NaN included."""
    if unused:
        values.fill(0.0)
