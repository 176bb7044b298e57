"""Where a precise dQ goes from a kernel whose tiles are queries."""

from collections.abc import Callable
from functools import partial

from cutlass import Float32, Int32, cute

from warploom.kernels.common.query_blocks import QueryBlocks
from warploom.kernels.common.row_sums import add_atomically
from warploom.kernels.common.tile import Tile
from warploom.kernels.common.tma import Place
from warploom.kernels.common.tracing import Record, quotient, select
from warploom.kernels.spec import KernelSpec


class Accumulator(Record):
    """It stands for dQ's `Target`. `finish` then corrects dQ, and scales it."""

    def __init__(self, spec: KernelSpec, blocks: QueryBlocks) -> None:
        self._spec, self._blocks = spec, blocks

    def _locate(self, tile: Tile, row: Int32) -> tuple[Int32, Int32]:
        """The block of a sequence's row, and the row within that."""
        rows = self._spec.config.tile_q
        return self._blocks.first(self._spec, tile.sequence, tile.start) + quotient(row, rows), row & rows - 1

    def _row(self, tile: Tile, place: Place) -> cute.Tensor:
        """An unused row is empty."""
        row, dim = place.row - tile.start, self._spec.qk_dim
        block, within = self._locate(tile, row)
        first = self._blocks.scratch.dq_accum[tile.head, block, None].iterator + within * dim
        return cute.make_tensor(first, cute.make_layout(select(row < tile.length, dim, 0)))

    def write(self, tile: Tile, store: Callable[[Callable[[Place], cute.Tensor]], None]) -> None:
        store(partial(self._row, tile))

    def add_row_sum(self, tile: Tile, row: Int32, plane: Int32, total: Float32, counts: bool = True) -> None:
        block, within = self._locate(tile, tile.first_row + row)
        sums = self._blocks.scratch.row_sums[tile.head, block, None].iterator
        is_used = (tile.first_row + row < tile.length) & counts
        add_atomically(sums + (plane * self._spec.config.tile_q + within), total, is_used)
