"""Stores from threads that each hold one row, in whole 32-byte sectors.

A thread stores 16 bytes at a time, which is half a sector. So two adjacent lanes swap half of their values,
and then write first the one's row together, and then the other's.
"""

from collections.abc import Callable, Sequence
from typing import Any

from cutlass import Int32, cute

from warploom.kernels.blackwell import tmem
from warploom.kernels.common.call import VECTOR_BYTES, itemsize
from warploom.kernels.common.tma import Place
from warploom.kernels.common.tracing import Record, elements, trade

_WORDS = VECTOR_BYTES // 4


class RowPair(Record):
    def __init__(self, places: Sequence[Place], row_at: Callable[[Place], cute.Tensor]) -> None:
        """The places are the even lane's and the odd lane's."""
        self._rows = [(place.rows > 0, row_at(place)) for place in places]
        self._dtype, self._side = self._rows[0][1].element_type, cute.arch.lane_idx() & 1

    def store(self, values: cute.Tensor, first_column: Int32) -> None:
        """For a whole warp: round and write adjacent values of each lane's own row."""
        words = elements(cute.recast_tensor(tmem.rounded(values, self._dtype), Int32))
        per_word = 4 // itemsize(self._dtype)
        for first in range(0, len(words), 2 * _WORDS):
            halves = trade(words[first : first + _WORDS], words[first + _WORDS : first + 2 * _WORDS])
            column = first_column + (first + self._side * _WORDS) * per_word
            for half, (exists, row) in zip(halves, self._rows, strict=True):
                _store_if(exists & (column < cute.size(row)), half, row.iterator + column)


def _store_if(condition: Any, words: Sequence[Int32], target: cute.Pointer) -> None:
    """Predicated and not branched, so that the warp stays together for its next load from tensor memory."""
    cute.arch.inline_ptx(
        "{ .reg .pred wanted; setp.ne.b32 wanted, {$r0}, 0;"
        " @wanted st.global.v4.b32 [{$r1}], { {$r2}, {$r3}, {$r4}, {$r5} }; }",
        read_only_args=[Int32(condition), target.toint(), *words],
    )
