"""The end of the forward: from the softmax's sums to the rows of the output and the LSE."""

import math
from typing import NamedTuple

import cutlass
from cutlass import Float32, Int32, cute

from warploom.kernels.common.call import Call, Options, batch_entry
from warploom.kernels.common.fragment import Fragment
from warploom.kernels.common.schedule import Tile
from warploom.kernels.common.softmax import OnlineSoftmax, sink_of
from warploom.kernels.common.tma import Mapped, TileShape
from warploom.kernels.common.tracing import select


class Tensors(NamedTuple):
    q: Mapped
    k: Mapped
    v: Mapped
    out: Mapped
    lse: cute.Tensor

    @staticmethod
    def of(call: Call, q: TileShape, k: TileShape, v: TileShape, out: TileShape) -> "Tensors":
        sources = map(Mapped.of, (call.q, call.k, call.v), (q, k, v))
        return Tensors(*sources, Mapped.of(call.out, out, store=True), call.lse)


def normalise(
    out: Fragment, softmax: OnlineSoftmax, tile: Tile, options: Options, lse: cute.Tensor, ragged: bool
) -> None:
    """Divide the output by the rows' sums, and write the LSE."""
    sink = sink_of(options, tile.head)
    for index, offset in enumerate(out.row_offsets):
        factor, row_lse = softmax.finish(out, index, sink)
        row = tile.first_row + out.first_row + offset
        store_lse(lse, tile, row, row_lse, out.first_column == 0)
        values = out.row(index)
        values.store(values.load() * factor)
        if ragged:
            clear_if(row >= tile.length, values)


@cute.jit
def store_lse(lse: cute.Tensor, tile: Tile, row: Int32, value: Float32, owns_row: cutlass.Boolean) -> None:
    if owns_row & (row < tile.span):
        entry = batch_entry(lse.shape[0], tile.sequence)
        lse[entry, tile.head, tile.start + row] = select(row < tile.length, value, -math.inf)


@cute.jit
def clear_if(unused: cutlass.Boolean, values: cute.Tensor) -> None:
    """An unused row may have been computed from anything, NaN included."""
    if unused:
        values.fill(0.0)
