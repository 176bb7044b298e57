"""How a CTA's 64 rows lie on tensor memory's 128 lanes: two threads share a row, and each has half of it.

Lanes 64 to 127 have the second half of an MMA's columns. A pair's MMA lays them out so, and so does one CTA's
if it is weight-stationary. A row's two threads are in two warps, which meet in shared memory.
"""

from collections.abc import Callable
from typing import Any

from cutlass import Float32, Int32, cute

from warploom.kernels.blackwell import tmem
from warploom.kernels.common.channel import NamedBarrier
from warploom.kernels.common.fragment import Fragment
from warploom.kernels.common.tracing import Record, at_caller, variables, warp_index
from warploom.kernels.large.budget import ROWS
from warploom.kernels.spec import PIECE_COLUMNS

_FIRST_BARRIER = 1


def score_columns(ctas: int) -> int:
    """Of tensor memory, for a block's product."""
    return ctas * ROWS // 2


def sum_columns(ctas: int) -> int:
    """Of tensor memory, for the sum of one piece from each CTA."""
    return ctas * PIECE_COLUMNS // 2


class HalfRow(Fragment):
    def __init__(self, fold: "Fold", columns: int, first_column: Int32) -> None:
        values = cute.make_rmem_tensor(columns, Float32)
        super().__init__(values, cute.make_layout((1, columns)), fold.first_row + fold.row, first_column)
        self._fold = fold

    def across_lanes(self, value: Any, combine: Callable[[Any, Any], Any]) -> Any:
        return combine(value, self._fold.swap(value.bitcast(Float32)).bitcast(type(value)))


class Fold(Record):
    def __init__(self, first_row: Int32, ctas: int, mail: cute.Tensor) -> None:
        self.first_row, self.row, self.half = first_row, tmem.own_lane() & ROWS - 1, tmem.own_lane() >> 6
        self.width, self._run = score_columns(ctas), sum_columns(ctas)
        self._mail, self._turn = mail, variables(Int32, 1, 0)  # two boxes, so that one barrier is enough
        self._both = NamedBarrier(_FIRST_BARRIER + (warp_index() & 1), warps=2)

    @at_caller
    def swap(self, value: Float32) -> Float32:
        """For that of the row's other thread."""
        self._turn[0] ^= 1
        self._mail[tmem.own_lane(), self._turn[0]] = value
        self._both.wait()
        return self._mail[tmem.own_lane() ^ ROWS, self._turn[0]]

    def scores(self, first: int = 0, width: int = 0) -> HalfRow:
        return HalfRow(self, width or self.width, self.half * self.width + first)

    def column_of_sum(self, column: Int32) -> Int32:
        """Which of the sum's the thread has in this column of tensor memory."""
        return column + (column & -self._run) + self.half * self._run
