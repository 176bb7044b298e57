"""dK and dV where several SMs share a tile's walk: each leaves its sums in fp32, and `finish` adds those up.

They are added in the order of the splits, so the result repeats bit for bit.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import cutlass
from cutlass import Float32, Int32, cute

from warploom.kernels.common.call import VECTOR, Gradients, batch_entry
from warploom.kernels.common.epilogue import run_of, store_run
from warploom.kernels.common.tile import Tile
from warploom.kernels.common.tma import Place
from warploom.kernels.common.tracing import ceil_quotient, quotient, variables


class Partial(NamedTuple):
    """The columns of `partial_dkv` that belong to dK, or to dV."""

    tensor: cute.Tensor  # (splits, batch, length, heads, dim)

    @staticmethod
    def of(gradients: Gradients) -> tuple["Partial", "Partial"]:
        whole, dims = gradients.partial_dkv, (gradients.dk.shape[1], gradients.dv.shape[1])
        dk, dv = (
            cute.make_tensor(
                whole.iterator + first, cute.make_layout((*whole.shape[:4], dim), stride=whole.stride)
            )
            for first, dim in zip((0, dims[0]), dims, strict=True)
        )
        return Partial(dk), Partial(dv)

    def row(self, split: Int32, place: Place) -> cute.Tensor:
        return self.tensor[
            split, batch_entry(self.tensor.shape[1], place.sequence), place.row, place.head, None
        ]


class Target(NamedTuple):
    """Where a gradient goes."""

    whole: cute.Tensor
    partial: Partial | None = None  # if its tiles can be split

    def row(self, place: Place) -> cute.Tensor:
        return self.whole[place.row, None, place.head, batch_entry(self.whole.shape[3], place.sequence)]

    def write(self, tile: Tile, store: Callable[[Callable[[Place], cute.Tensor]], None]) -> None:
        """`store` is given the function that finds this tile's rows."""
        _write(self, tile, store)


@cute.jit
def _write(target: Target, tile: Tile, store: cutlass.Constexpr) -> None:
    if cutlass.const_expr(target.partial is not None):
        if tile.splits > 1:
            store(partial(target.partial.row, tile.split))
    if tile.splits == 1:
        store(target.row)


def _runs(gradients: Gradients) -> Int32:
    """Of 8 columns. The host splits only small grids, so the count fits."""
    _, batch, rows, heads, columns = gradients.partial_dkv.shape
    return batch * rows * heads * quotient(columns, VECTOR)


def split_sum_ctas(gradients: Gradients, threads: int) -> Int32:
    """0 if nothing was split, since there is then no partial result."""
    return ceil_quotient(_runs(gradients), threads)


@cute.jit
def sum_splits(gradients: Gradients, index: Int32) -> None:
    """The thread with this index takes one run of one key."""
    # The host divides by these extents for `idx2crd`, so they cannot be those of an empty tensor.
    partials, (rows, dim, heads, batch) = gradients.partial_dkv, gradients.dk.shape
    splits, columns = partials.shape[0], dim + gradients.dv.shape[1]
    if index < _runs(gradients):
        run, head, row, entry = cute.idx2crd(index, (quotient(columns, VECTOR), heads, rows, batch))
        total, column = variables(Float32, VECTOR, 0.0), run * VECTOR
        for split in cutlass.range(splits, unroll=4):
            total.store(total.load() + run_of(partials[split, entry, row, head, None], column, VECTOR).load())
        if column < dim:
            store_run(total, gradients.dk[row, None, head, entry], column)
        else:
            store_run(total, gradients.dv[row, None, head, entry], column - dim)
