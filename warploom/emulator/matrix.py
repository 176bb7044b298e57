"""Matrices in shared memory, as the descriptors of wgmma and tcgen05.mma name them."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from warploom.emulator.errors import IllegalInstruction, Unsupported
from warploom.emulator.memory import CHUNK, SharedMemory, cells_of
from warploom.emulator.order import Access
from warploom.emulator.shadow import Cells
from warploom.emulator.values import UNSIGNED, Array, DType, value_table

K_BYTES = 32  # every dense MMA takes this much of K
_SWIZZLE_BYTES = {0: 0, 1: 128, 2: 64, 3: 32}
_FIELDS = 0x3FFF | 0x3FFF << 16 | 0x3FFF << 32 | 3 << 62
_TCGEN05_VERSION = 1 << 46


def swizzle(addresses: Array, width: int) -> Array:
    """Permute the 16-byte chunks of each row by the row's absolute address, as TMA and the MMAs do."""
    return addresses ^ ((addresses >> 7) & (width // CHUNK - 1)) << 4 if width else addresses


class Layout(NamedTuple):
    """Where a (rows, K) operand lies."""

    elements: Array  # (rows, K) indices of elements
    cells: Cells  # of the shadow
    start: int
    end: int
    dtype: DType

    def note_read(self, shared: SharedMemory, access: Access) -> None:
        shared.check(self.start, self.end)
        shared.shadow.read(self.cells, access)

    def values(self, shared: SharedMemory, rows: slice = slice(None)) -> Array:
        codes = shared.data.view(UNSIGNED[8 * self.dtype.itemsize]).take(self.elements[rows])
        return value_table(self.dtype).take(codes)


@lru_cache(maxsize=2048)
def layout(descriptor: int, rows: int, dtype: DType, mn_major: bool, tcgen05: bool) -> Layout:
    if tcgen05 and descriptor >> 46 & 7 != 1:
        raise IllegalInstruction(f"the matrix descriptor {descriptor:#018x} lacks tcgen05's version bits")
    if descriptor & ~(_FIELDS | _TCGEN05_VERSION * tcgen05):
        raise Unsupported(f"the matrix descriptor {descriptor:#018x} sets bits that are not modelled")
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    width, size = _SWIZZLE_BYTES[descriptor >> 62], dtype.itemsize
    row, k = np.ogrid[:rows, : K_BYTES // size]
    if mn_major:
        byte = row * size
        if width:
            offsets = byte // width * leading + byte % width + k % 8 * width + k // 8 * stride
        else:
            offsets = byte // CHUNK * stride + byte % CHUNK + k % 8 * CHUNK + k // 8 * leading
    elif width:
        offsets = row // 8 * stride + row % 8 * width + k * size
    else:
        offsets = row // 8 * stride + row % 8 * CHUNK + k * size // CHUNK * leading + k * size % CHUNK
    addresses = swizzle(start + offsets, width)
    chunks = np.unique(addresses // CHUNK)
    span = int(chunks[0]) * CHUNK, int(chunks[-1] + 1) * CHUNK
    return Layout(addresses // size, cells_of(chunks, CHUNK), *span, dtype)
