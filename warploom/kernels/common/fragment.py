"""One thread's part of a tile of fp32 values, by rows and columns, whatever MMA made it."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

from cutlass import Float32, Int32, cute

from warploom.kernels.common.tracing import Divisor, Record, greatest, least, quotient


class Fragment(Record):
    """A thread holds runs of `run` adjacent columns. The `lanes` lanes that share its rows alternate runs."""

    def __init__(
        self,
        values: cute.Tensor,
        layout: cute.Layout,
        first_row: Int32,
        first_column: Int32,
        row_offsets: Sequence[int] = (0,),
        run: int = 1,
        lanes: int = 1,
        lane_stride: int = 1,
    ) -> None:
        self.values = values  # in the order that the MMA wants
        self._grid = cute.make_tensor(values.iterator, layout)
        self.first_row, self.first_column = first_row, first_column  # of this thread, in the tile
        self.row_offsets, self.height, self.width = row_offsets, len(row_offsets), cute.size(layout, mode=[1])
        self.run, self.lanes, self._lane_stride = run, lanes, lane_stride
        self.head_offsets: Sequence[Int32] = (0,) * self.height

    def pack_gqa(self, pack: int | Divisor) -> Self:
        """The same values where the rows cycle through `pack` heads. Its rows count positions."""
        if isinstance(pack, int) and pack == 1:
            return self
        twin, rows = copy.copy(self), [self.first_row + offset for offset in self.row_offsets]
        if isinstance(pack, Divisor):
            twin.first_row = 0
            twin.row_offsets, twin.head_offsets = zip(*map(pack.divide, rows), strict=True)
        elif any(offset % pack for offset in self.row_offsets):
            twin.first_row, twin.row_offsets = 0, [quotient(row, pack) for row in rows]
            twin.head_offsets = [row - quotient(row, pack) * pack for row in rows]
        else:  # a thread has one head, which saves it registers
            twin.first_row = quotient(self.first_row, pack)
            twin.row_offsets = [offset // pack for offset in self.row_offsets]
            twin.head_offsets = (self.first_row - twin.first_row * pack,) * self.height
        return twin

    def clone(self) -> Self:
        """The same values in registers of their own."""
        twin = copy.copy(self)
        twin.values = cute.make_rmem_tensor_like(self.values, Float32)
        twin.values.store(self.values.load())
        twin._grid = cute.make_tensor(twin.values.iterator, self._grid.layout)
        return twin

    def each_row(self) -> Iterator[Self]:
        """Views that are one row high."""
        for index in range(self.height):
            twin, row = copy.copy(self), self.row(index)
            twin._grid, twin.height = (
                cute.make_tensor(
                    row.iterator,
                    cute.prepend(cute.group_modes(row.layout, 0, cute.rank(row)), cute.make_layout(1)),
                ),
                1,
            )
            yield twin

    def __getitem__(self, position: tuple[int, int]) -> Float32:
        return self._grid[position]

    def __setitem__(self, position: tuple[int, int], value: Float32) -> None:
        self._grid[position] = value

    def row(self, index: int) -> cute.Tensor:
        return self._grid[index, None]

    def positions(self) -> Iterator[tuple[int, int]]:
        return ((row, column) for row in range(self.height) for column in range(self.width))

    def pair_positions(self) -> Iterator[tuple[int, int]]:
        return ((row, column) for row in range(self.height) for column in range(0, self.width, 2))

    def pair(self, row: int, column: int) -> tuple[Float32, Float32]:
        return self[row, column], self[row, column + 1]

    def set_pair(self, row: int, column: int, pair: tuple[Float32, Float32]) -> None:
        self[row, column], self[row, column + 1] = pair

    def column_offset(self, column: int) -> int:
        return column // self.run * self.run * self.lanes + column % self.run

    def columns_before(self, offset: Int32) -> Int32:
        """How many of the thread's columns lie less than `offset` past its first."""
        if self.lanes == 1:
            return offset
        offset, period = greatest(offset, 0), self.run * self.lanes
        return quotient(offset, period) * self.run + least(offset & period - 1, self.run)

    def across_lanes(self, value: Float32, combine: Callable[[Any, Any], Any]) -> Float32:
        """Combine one value from each lane that shares a row."""
        for step in range(self.lanes.bit_length() - 1):
            value = combine(value, cute.arch.shuffle_sync_bfly(value, offset=self._lane_stride << step))
        return value

    def rounded(self, dtype: Any) -> cute.Tensor:
        narrow = cute.make_rmem_tensor_like(self.values, dtype)
        narrow.store(self.values.load().to(dtype))
        return narrow
