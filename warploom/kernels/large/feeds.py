"""A *feed* puts 64 rows of one operand into a ring, piece by piece."""

from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, cute

from warploom.kernels.common.tma import Stream
from warploom.kernels.common.tracing import Record, quotient


class Cut(NamedTuple):
    """Which pieces of a tile or a block a feed takes."""

    row: Int32
    column: Int32
    width: int
    pieces: int
    stride: int = 1  # in pieces

    def column_of(self, index: Int32) -> Int32:
        return self.column + index * (self.stride * self.width)


class Feed(Record):
    def begin(self, walk: Any) -> None:
        """Before a tile's first step."""

    def load(self, walk: Any, step: Int32) -> None:
        """For a whole warp, with each step in turn."""
        raise NotImplementedError


class TmaFeed(Feed):
    def __init__(self, stream: Stream, cut: Cut, is_own: bool) -> None:
        self._stream, self._cut, self._is_own = stream, cut, is_own

    def _place(self, walk: Any, step: Int32) -> tuple[Int32, ...]:
        whole = walk.tile_place() if self._is_own else walk.place(*reversed(walk.at(step)))
        return whole.below(quotient(self._cut.row, self._stream.shape.pack))

    @cute.jit
    def load(self, walk: Any, step: Int32) -> None:
        place = self._place(walk, step)
        for index in cutlass.range(self._cut.pieces, unroll=1):
            self._stream.load(place._replace(column=self._cut.column_of(index)))
