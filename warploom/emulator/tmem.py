"""Blackwell's tensor memory: 128 lanes of 512 columns, and the rules for allocating it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from warploom.emulator.errors import Hazard, IllegalInstruction, MemoryFault
from warploom.emulator.order import Agents
from warploom.emulator.shadow import TENSOR_MEMORY, Cells, Shadow
from warploom.emulator.values import POISON, U8, U32, Array

ROWS, COLUMNS = 128, 512  # the ISA calls a row a lane
_BAND = 16  # every access takes whole bands of this many rows, so the shadow has one row for each
_SIZES = (32, 64, 128, 256, 512)


def split_address(address: int) -> tuple[int, int]:
    return address >> 16, address & 0xFFFF


class Region(NamedTuple):
    elements: tuple[slice | Array, slice]  # an index into the data
    cells: Cells


class TensorMemory:
    def __init__(self, taken_on_sm: Array, agents: Agents, report: Callable[[Hazard], None]) -> None:
        self.data = np.full((ROWS, COLUMNS * U32.itemsize), POISON, U8).view(U32)
        self.shadow = Shadow(TENSOR_MEMORY, (ROWS // _BAND, COLUMNS), agents, report)
        self.may_allocate = True
        self._taken_on_sm = taken_on_sm
        self._owned = np.zeros(COLUMNS, bool)
        self._largest_allowed = COLUMNS

    def find_room(self, columns: int) -> int | None:
        if columns not in _SIZES:
            raise IllegalInstruction(f"tensor memory comes in {_SIZES} columns, not {columns}")
        if not self.may_allocate:
            raise IllegalInstruction("the CTA has given up its permit to allocate tensor memory")
        if columns > self._largest_allowed:
            raise IllegalInstruction("an allocation of tensor memory is larger than the one before it")
        starts = range(0, COLUMNS, columns)
        return next((start for start in starts if not self._taken_on_sm[start : start + columns].any()), None)

    def allocate(self, start: int, columns: int) -> None:
        self._taken_on_sm[start : start + columns] = self._owned[start : start + columns] = True
        self._largest_allowed = columns

    def free(self, start: int, columns: int) -> None:
        if columns not in _SIZES:
            raise IllegalInstruction(f"tensor memory comes in {_SIZES} columns, not {columns}")
        self._taken_on_sm[start : start + columns] = self._owned[start : start + columns] = False

    def region(self, rows: slice | Array, column: int, columns: int) -> Region:
        if np.count_nonzero(self._owned[column : column + columns]) < columns:
            raise MemoryFault(f"columns [{column}, {column + columns}) of tensor memory are not allocated")
        span = slice(column, column + columns)
        if isinstance(rows, slice):
            return Region((rows, span), (slice(rows.start // _BAND, rows.stop // _BAND), span))
        return Region((rows, span), (rows[::_BAND] // _BAND, span))

    def check_freed(self) -> None:
        if self._owned.any():
            raise IllegalInstruction("the CTA exits without freeing its tensor memory")
