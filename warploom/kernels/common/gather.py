"""Tiles whose rows lie in the pages of a KV cache."""

from typing import Any

import cutlass
from cutlass import Int32, cute

from warploom.kernels.common import tma
from warploom.kernels.common.tma import Place, Rider, Stream
from warploom.kernels.common.tracing import at_caller, ceil_quotient, greatest, least, quotient, variables


class PagedStream(Stream):
    """A tile comes in boxes that each lie in one page. Those past the end of the sequence are not loaded."""

    def __init__(self, *arguments: Any, table: cute.Tensor, box_rows: int) -> None:
        super().__init__(*arguments)
        self._table, self._box_rows = table, box_rows
        self._own_box = variables(Int32, 2, 0)  # each lane finds one box: its page, and its row there

    @at_caller
    def load(self, place: Place, rider: Rider | None = None) -> None:
        """The table is read before the wait for a free stage, which hides its latency."""
        page_size, row = self.source.tensor.shape[0], place.row + cute.arch.lane_idx() * self._box_rows
        index = quotient(least(row, place.row + least(place.rows, self.shape.rows) - 1), page_size)
        self._own_box[0], self._own_box[1] = self._table[place.sequence, index], row - index * page_size
        super().load(place, rider)

    @cute.jit
    def copy(self, place: Place, rider: Any, barrier: cute.Pointer) -> None:
        boxes = ceil_quotient(least(place.rows, self.shape.rows), self._box_rows)
        with cute.arch.elect_one():
            box_bytes = self._box_rows * self.shape.columns * self.shape.itemsize
            cute.arch.mbarrier_arrive_and_expect_tx(barrier, boxes * box_bytes)
        for box in cutlass.range(boxes, unroll=1):
            self._copy_box(box, place.head, barrier)

    def _copy_box(self, box: Int32, head: Int32, barrier: cute.Pointer) -> None:
        page, row = (cute.arch.shuffle_sync(self._own_box[field], box) for field in range(2))
        place = Place(row, head, greatest(page, 0), self._box_rows)  # `partition` clamps it from above
        rows = tma.part(self.tile, self._box_rows, box, self.shape.columns)
        near, far = self.source.partition(rows, self.shape, place)
        self.copy_panels(far, near, barrier)
