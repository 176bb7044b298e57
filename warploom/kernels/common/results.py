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
    outputs: tuple[Mapped, ...]  # the output, and if precise its residual
    lse: cute.Tensor
    row_state: cute.Tensor | None

    @staticmethod
    def of(call: Call, q: TileShape, k: TileShape, v: TileShape, out: TileShape) -> "Tensors":
        outputs = tuple(Mapped.of(x, out, store=True) for x in (call.out, call.residual) if x is not None)
        sources = Mapped.of(call.q, q), Mapped.of(call.k, k), Mapped.of(call.v, v)
        return Tensors(*sources, outputs, call.lse, call.row_state)


def finish_row(
    softmax: OnlineSoftmax, like: Fragment, index: int, tile: Tile, options: Options, tensors: Tensors
) -> Float32:
    """Write the LSE of one of the thread's rows. Returns what to multiply its output by."""
    factor, lse, state = softmax.finish(like, index, sink_of(options, tile.head))
    row = tile.first_row + like.first_row + like.row_offsets[index]
    at = batch_entry(tensors.lse.shape[0], tile.sequence), tile.head, tile.start + row
    writes = (row < tile.span) & (like.first_column == 0)
    _store_if(writes, tensors.lse, at, select(row < tile.length, lse, -math.inf))
    for field, value in enumerate(state):
        _store_if(writes, tensors.row_state, (field, *at), value)
    return factor


@cute.jit
def _store_if(condition: cutlass.Boolean, tensor: cute.Tensor, at: tuple[Int32, ...], value: Float32) -> None:
    if condition:
        tensor[at] = value


@cute.jit
def clear_if(unused: cutlass.Boolean, values: cute.Tensor) -> None:
    """An unused row may have been computed from anything, NaN included."""
    if unused:
        values.fill(0.0)
