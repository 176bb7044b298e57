"""Shared and global memory: bounds, alignment, and the shadow of each."""

import ctypes
import math
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterable
from functools import lru_cache

import numpy as np

from warploom.emulator.errors import Hazard, MemoryFault
from warploom.emulator.order import FORMAL, Access, Agents
from warploom.emulator.shadow import GLOBAL_MEMORY, SHARED_MEMORY, Cells, Shadow
from warploom.emulator.values import POISON, S64, U8, Array

CHUNK = 16  # bytes: the widest ordinary access, and the unit of every bulk copy
SHADOW_CELL = 2  # bytes

SHARED_START = 1024  # the system keeps the first kilobyte of a CTA's shared memory
RANK_SHIFT = 24  # a shared address carries its CTA's rank in the cluster
OFFSET_MASK = (1 << RANK_SHIFT) - 1
SHARED_WINDOW = 0x7E00 << 48  # where shared memory lies among generic addresses


class Block(ABC):
    """A range of addresses with bytes behind it. `data[0]` is at `origin`, which is chunk-aligned."""

    space: str
    data: Array
    origin: int
    start: int
    end: int

    def __init__(self) -> None:
        self.signals: dict[int, Array] = {}  # the clock that atomics have left at an address

    def check(self, first: int, end: int) -> None:
        if first < self.start or end > self.end:
            raise MemoryFault(
                f"bytes [{first:#x}, {end:#x}) are out of bounds: "
                f"{self.space} there is [{self.start:#x}, {self.end:#x})"
            )

    def rows(self, addresses: Array, size: int) -> Array:
        """Where accesses of `size` bytes lie in `data.reshape(-1, size)`."""
        listed = sorted(addresses.tolist())  # for 32 numbers, Python is quicker than numpy
        self.check(listed[0], listed[-1] + size)
        if math.gcd(size, *listed) != size:
            address = int(addresses[addresses % size != 0][0])
            raise MemoryFault(f"the {size}-byte access of {self.space} at {address:#x} is misaligned")
        return (addresses - self.origin if self.origin else addresses) // size

    def chunks(self, address: int, size: int) -> slice:
        """Where a bulk copy lies in `data.reshape(-1, CHUNK)`."""
        self.check(address, address + size)
        if address % CHUNK or size % CHUNK:
            raise MemoryFault(f"the bulk copy of {size} bytes of {self.space} at {address:#x} is misaligned")
        return slice((address - self.origin) // CHUNK, (address - self.origin + size) // CHUNK)

    @abstractmethod
    def note(self, rows: Array | slice, size: int, access: Access, write: bool) -> bool:
        """Show an access to the sanitizer. True if it is an atomic that races with another."""


def cells_of(rows: Array | slice, size: int) -> Cells:
    """The shadow's cells under accesses of `size` bytes."""
    width = size // SHADOW_CELL
    if isinstance(rows, slice):
        return slice(rows.start * width, rows.stop * width)
    return (rows * size // SHADOW_CELL)[:, None] + np.arange(max(width, 1))


@lru_cache(maxsize=4096)
def _repeated_cells(rows: bytes, size: int) -> Cells:
    """Kernels go over the same shared addresses again and again."""
    return cells_of(np.frombuffer(rows, S64), size)


class SharedMemory(Block):
    space = SHARED_MEMORY

    def __init__(self, size: int, agents: Agents, report: Callable[[Hazard], None]) -> None:
        super().__init__()
        self.origin, self.start, self.end = 0, SHARED_START, SHARED_START + size
        self.data = np.full(self.end + -self.end % CHUNK, POISON, U8)
        self.shadow = Shadow(self.space, len(self.data) // SHADOW_CELL, agents, report)

    def note(self, rows: Array | slice, size: int, access: Access, write: bool) -> bool:
        cells = cells_of(rows, size) if isinstance(rows, slice) else _repeated_cells(rows.tobytes(), size)
        return self.shadow.note(cells, access, write)


class Allocation(Block):
    """The host memory that one tensor spans, or several that overlap."""

    space = GLOBAL_MEMORY

    def __init__(self, start: int, end: int, agents: Agents, report: Callable[[Hazard], None]) -> None:
        super().__init__()
        self._agents, self._report = agents, report
        self.origin, self.start, self.end = start - start % CHUNK, start, end
        size = end + -end % CHUNK - self.origin
        self.data = np.frombuffer((ctypes.c_char * size).from_address(self.origin), U8)
        self.shadow: Shadow | None = None  # made at the first write: most tensors are only read
        self.written_by_previous_grid = False

    def watches(self, write: bool) -> bool:
        return write or self.shadow is not None or self.written_by_previous_grid

    def note(self, rows: Array | slice, size: int, access: Access, write: bool) -> bool:
        if self.written_by_previous_grid and not access.clock[FORMAL, self._agents.previous_grid.index]:
            message = "the previous grid writes this tensor, and no griddepcontrol.wait comes first"
            self._report(Hazard("race", message))
        if write and self.shadow is None:
            cells = len(self.data) // SHADOW_CELL
            self.shadow = Shadow(self.space, cells, self._agents, self._report, track_reads=False)
        return self.shadow is not None and self.shadow.note(cells_of(rows, size), access, write)


class GlobalMemory:
    """The tensors that a launch was given. Every other address is out of bounds."""

    def __init__(self, extents: Iterable[tuple[int, int]], agents: Agents, report: Callable[[Hazard], None]):
        merged: list[list[int]] = []
        for start, end in sorted(extents):
            if merged and start < merged[-1][1]:
                merged[-1][1] = max(merged[-1][1], end)
            elif end > start:
                merged.append([start, end])
        self.allocations = [Allocation(start, end, agents, report) for start, end in merged]
        self._starts = [start for start, _ in merged]

    def find(self, address: int) -> Allocation:
        index = bisect_right(self._starts, address) - 1
        if index >= 0 and address < self.allocations[index].end:
            return self.allocations[index]
        nearest = f", {address - self.allocations[index].end} bytes past the end of one" if index >= 0 else ""
        raise MemoryFault(f"global address {address:#x} is out of bounds: it lies in no tensor{nearest}")
