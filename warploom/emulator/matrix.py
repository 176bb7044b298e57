"""Matrices in shared memory, as the descriptors of wgmma and tcgen05.mma name them."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from warploom.emulator.errors import IllegalInstruction, Unsupported
from warploom.emulator.memory import CHUNK, Footprint, SharedMemory, footprint
from warploom.emulator.order import Access
from warploom.emulator.values import U8, Array, DType, widen

K_BYTES = 32  # every dense MMA takes this much of K
_SWIZZLE_BYTES = {0: 0, 1: 128, 2: 64, 3: 32}
_FIELDS = 0x3FFF | 0x3FFF << 16 | 0x3FFF << 32 | 3 << 62
_TCGEN05_VERSION = 1 << 46


def swizzle(addresses: Array, width: int) -> Array:
    """Permute the 16-byte chunks of each row by the row's absolute address, as TMA and the MMAs do."""
    return addresses ^ ((addresses >> 7) & (width // CHUNK - 1)) << 4 if width else addresses


class Layout(NamedTuple):
    """Where a (rows, K) operand lies."""

    chunks: Array  # (rows, 2) indices of 16-byte chunks; or (K, chunks across the rows) if MN-major
    mn_major: bool
    dtype: DType
    span: tuple[int, int]
    covered: Footprint

    def note_read(self, shared: SharedMemory, access: Access) -> None:
        shared.check(*self.span)
        shadow, cells = shared.shadow_of(self.covered)
        shadow.read(cells, access)

    def values(self, shared: SharedMemory) -> Array:
        raw = shared.table(U8, CHUNK).take(self.chunks, axis=0)
        values = widen(raw.reshape(len(raw), -1), self.dtype)
        return values.T if self.mn_major else values


@lru_cache(maxsize=2048)
def layout(
    descriptor: int, rows: int, dtype: DType, mn_major: bool, tcgen05: bool, k_bytes: int = K_BYTES
) -> Layout:
    if tcgen05 and descriptor >> 46 & 7 != 1:
        raise IllegalInstruction(f"the matrix descriptor {descriptor:#018x} lacks tcgen05's version bits")
    if descriptor & ~(_FIELDS | _TCGEN05_VERSION * tcgen05):
        raise Unsupported(f"the matrix descriptor {descriptor:#018x} sets bits that are not modelled")
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    width, size = _SWIZZLE_BYTES[descriptor >> 62], dtype.itemsize
    if mn_major:
        if rows * size % CHUNK:
            raise IllegalInstruction(f"an MN-major operand of {rows} 8-bit rows does not fill 16-byte chunks")
        k, byte = np.ogrid[: k_bytes // size, : rows * size : CHUNK]
        if width:
            offsets = byte // width * leading + byte % width + k % 8 * width + k // 8 * stride
        else:
            offsets = byte // CHUNK * stride + k % 8 * CHUNK + k // 8 * leading
    else:
        row, byte = np.ogrid[:rows, :k_bytes:CHUNK]
        within_group = row % 8 * width + byte if width else row % 8 * CHUNK + byte // CHUNK * leading
        offsets = row // 8 * stride + within_group
    chunks = swizzle(start + offsets, width) // CHUNK
    span = int(chunks.min()) * CHUNK, int(chunks.max() + 1) * CHUNK
    return Layout(chunks, mn_major, dtype, span, footprint(np.unique(chunks), CHUNK))
