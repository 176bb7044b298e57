"""How a CTA's 64 rows lie on tensor memory's 128 lanes: two threads share a row, and each has half of it.

In a pair's MMA, lanes 64 to 127 have the second half of the columns. One CTA's MMA fills 16 lanes of each
warp's 32, so two MMAs fill the halves of a sum. The scores take one, and shuffles then share them out.
"""

from collections.abc import Callable
from typing import Any

from cutlass import Float32, Int32, cute

from warploom.kernels.blackwell import tmem
from warploom.kernels.common.channel import NamedBarrier
from warploom.kernels.common.fragment import Fragment
from warploom.kernels.common.tracing import WARP_SIZE, Record, at_caller, select, variables, warp_index
from warploom.kernels.large.budget import ROWS
from warploom.kernels.spec import PIECE_COLUMNS

HALF_WARP = WARP_SIZE // 2
SCORE_COLUMNS = 64  # of tensor memory, for a block's product
_FIRST_BARRIER = 1


class HalfRow(Fragment):
    def __init__(self, fold: "Fold", columns: int, first_column: Int32) -> None:
        values = cute.make_rmem_tensor(columns, Float32)
        super().__init__(values, cute.make_layout((1, columns)), fold.first_row + fold.row, first_column)
        self._fold = fold

    def across_lanes(self, value: Any, combine: Callable[[Any, Any], Any]) -> Any:
        return combine(value, self._fold.swap(value.bitcast(Float32)).bitcast(type(value)))


class Fold(Record):
    row: Int32
    half: Int32
    width: int  # of a thread's part of a block's scores

    def __init__(self, first_row: Int32) -> None:
        self.first_row = first_row

    def swap(self, value: Float32) -> Float32:
        """For that of the row's other thread."""
        raise NotImplementedError

    def load_scores(self, address: Int32, scores: Fragment) -> None:
        """`address` is that of the fragment's first column."""
        tmem.load(address, scores)

    def scores(self, first: int = 0, width: int = 0) -> HalfRow:
        return HalfRow(self, width or self.width, self.half * self.width + first)

    def column_of_sum(self, column: Int32) -> Int32:
        """Which of the sum's the thread has in this column of tensor memory."""
        return column + (column & -PIECE_COLUMNS) + self.half * PIECE_COLUMNS


class PairFold(Fold):
    """A row's threads are in two warps, which meet in shared memory."""

    width = SCORE_COLUMNS

    def __init__(self, first_row: Int32, mail: cute.Tensor) -> None:
        super().__init__(first_row)
        self.row, self.half = tmem.own_lane() & ROWS - 1, tmem.own_lane() >> 6
        self._mail, self._turn = mail, variables(Int32, 1, 0)  # two boxes, so that one barrier is enough
        self._both = NamedBarrier(_FIRST_BARRIER + (warp_index() & 1), warps=2)

    @at_caller
    def swap(self, value: Float32) -> Float32:
        self._turn[0] ^= 1
        self._mail[tmem.own_lane(), self._turn[0]] = value
        self._both.wait()
        return self._mail[tmem.own_lane() ^ ROWS, self._turn[0]]


class SingleFold(Fold):
    width = SCORE_COLUMNS // 2

    def __init__(self) -> None:
        super().__init__(0)
        lane = tmem.own_lane()
        self.row, self.half = (lane >> 5) * HALF_WARP + (lane & HALF_WARP - 1), lane >> 4 & 1

    def swap(self, value: Float32) -> Float32:
        return cute.arch.shuffle_sync_bfly(value, HALF_WARP)

    def load_scores(self, address: Int32, scores: Fragment) -> None:
        second = tmem.row(self.width)
        tmem.load(address, scores, second)
        for column in range(self.width):
            scores[0, column] = select(self.half == 0, scores[0, column], self.swap(second[0, column]))
