"""Tensor maps: the 128 bytes that the DSL's host code builds, their rules, and the boxes that they name.

NVIDIA does not document the encoding. It was read off compiled code, so unknown bits are refused.
"""

import math
import struct
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from warploom.emulator.errors import LaunchError, MemoryFault, Unsupported
from warploom.emulator.matrix import swizzle
from warploom.emulator.memory import CHUNK, SHADOW_CELL, Allocation, GlobalMemory
from warploom.emulator.order import Access
from warploom.emulator.values import BF16, F16, F32, S32, S64, U8, U16, U32, U64, Array, DType

SIZE = 128
FILLED_BYTES = 64  # the host code leaves the rest uninitialised
_MAX_RANK = 5
_ELEMENTS = {0: U8, 1: U16, 2: U32, 3: S32, 4: U64, 5: S64, 6: F16, 7: F32, 10: BF16}
_SWIZZLE_BYTES = (0, 32, 64, 128)
_FORMAT_WORD, _STRIDE_WORD, _STRIDE_HIGH_WORD, _EXTENT_WORD, _BOX_BYTE = 2, 3, 7, 8, 55
_L2_PROMOTION, _ALWAYS_SET = 3 << 17, 1 << 1 | 1 << 21
_KNOWN_BITS = (
    *(~0, ~0, 7 << 4 | 15 << 7 | 3 << 13 | _L2_PROMOTION | _ALWAYS_SET),
    *(~0,) * 4,
    0xFFFF,
    *(~0,) * 5,
    *(0xFF << 24, ~0),
    *(0,),
)


class TensorMap(NamedTuple):
    """Dimension 0 is innermost."""

    address: int
    dtype: DType
    extents: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    box: tuple[int, ...]
    swizzle_bytes: int

    @property
    def box_bytes(self) -> int:
        return math.prod(self.box) * self.dtype.itemsize


@lru_cache(maxsize=256)
def decode(raw: bytes) -> TensorMap:
    words = struct.unpack("<16I", raw)
    for index, (word, known) in enumerate(zip(words, _KNOWN_BITS, strict=True)):
        if word & ~known:
            raise Unsupported(
                f"word {index} of a tensor map has bits that are not modelled: {word & ~known:#x}"
            )
    form = words[_FORMAT_WORD]
    rank, element = (form >> 4 & 7) + 1, form >> 7 & 15
    if rank > _MAX_RANK or element not in _ELEMENTS:
        raise Unsupported(f"a tensor map of rank {rank} and element type {element} is not modelled")
    dtype = _ELEMENTS[element]
    strides = [
        (words[_STRIDE_WORD + n] | (words[_STRIDE_HIGH_WORD] >> 4 * n & 15) << 32) * CHUNK
        for n in range(rank - 1)
    ]
    tensor_map = TensorMap(
        address=words[0] | words[1] << 32,
        dtype=dtype,
        extents=tuple(word + 1 for word in words[_EXTENT_WORD : _EXTENT_WORD + rank]),
        strides=(dtype.itemsize, *strides),
        box=tuple(side + 1 for side in raw[_BOX_BYTE : _BOX_BYTE + rank]),
        swizzle_bytes=_SWIZZLE_BYTES[form >> 13 & 3],
    )
    _check_rules(tensor_map)
    return tensor_map


def _check_rules(tensor_map: TensorMap) -> None:
    """The rules of cuTensorMapEncodeTiled that the encoding itself does not enforce."""
    inner = tensor_map.box[0] * tensor_map.dtype.itemsize
    if tensor_map.address % CHUNK:
        raise LaunchError(f"a tensor map's address {tensor_map.address:#x} is not 16-byte aligned")
    if inner % CHUNK:
        raise LaunchError(f"a tensor map's box has rows of {inner} bytes, which is not a multiple of 16")
    if inner > tensor_map.swizzle_bytes > 0:
        raise LaunchError(f"a tensor map's box has rows of {inner} bytes, which is wider than its swizzle")
    if inner < tensor_map.swizzle_bytes:
        raise Unsupported("a box that is narrower than its swizzle is not modelled")
    if 2**32 in tensor_map.extents:  # what an extent of 0 wraps to
        raise LaunchError("a tensor map has an extent of 0")


def replace(raw: Array, field: str, dimension: int, value: int) -> None:
    words = raw.view(U32)
    if field == "global_address":
        raw.view(U64)[0] = value
    elif field == "global_dim":
        words[_EXTENT_WORD + dimension] = (value - 1) % 2**32
    else:
        words[_STRIDE_WORD + dimension] = value // CHUNK % 2**32
        high = int(words[_STRIDE_HIGH_WORD]) & ~(15 << 4 * dimension)
        words[_STRIDE_HIGH_WORD] = high | (value // CHUNK >> 32 & 15) << 4 * dimension


@lru_cache(maxsize=1024)
def shared_chunks(offset: int, size: int, swizzle_bytes: int) -> Array:
    """Where each 16 bytes of a dense box go in shared memory."""
    if offset % 128:
        raise MemoryFault(f"a tensor copy's shared address {offset:#x} is misaligned: it needs 128 bytes")
    return swizzle(np.arange(offset, offset + size, CHUNK), swizzle_bytes) // CHUNK


class Box:
    """A box of a tensor, and the part of it that lies inside the tensor's extents."""

    def __init__(self, tensor_map: TensorMap, corner: list[int], memory: GlobalMemory) -> None:
        if len(corner) != len(tensor_map.box):
            raise MemoryFault(f"{len(corner)} coordinates address a tensor map of rank {len(tensor_map.box)}")
        if corner[0] * tensor_map.dtype.itemsize % CHUNK:
            raise MemoryFault(f"the box's innermost coordinate {corner[0]} is misaligned: it needs 16 bytes")
        self._map = tensor_map
        first = [max(start, 0) for start in corner]
        sides = zip(corner, tensor_map.box, tensor_map.extents, first, strict=True)
        self._shape = [max(min(start + side, extent) - low, 0) for start, side, extent, low in sides]
        skipped = [low - start for low, start in zip(first, corner, strict=True)]
        self._inside = tuple(slice(n, n + side) for n, side in zip(skipped, self._shape, strict=True))[::-1]
        self.bytes_inside = math.prod(self._shape) * tensor_map.dtype.itemsize
        self._allocation: Allocation | None = None
        if self.bytes_inside:
            start = tensor_map.address + int(np.dot(first, tensor_map.strides))
            span = int(np.dot(np.subtract(self._shape, 1), tensor_map.strides)) + tensor_map.dtype.itemsize
            self._allocation = memory.find(start)
            self._allocation.check(start, start + span)
            self._offset = start - self._allocation.origin

    def note(self, access: Access, write: bool) -> bool:
        if self._allocation is None or not self._allocation.watches(write):
            return False
        row_bytes = self._shape[0] * self._map.dtype.itemsize
        size = CHUNK if row_bytes % CHUNK == 0 else SHADOW_CELL
        offsets = self._offset + np.arange(0, row_bytes, size)
        for side, stride in zip(self._shape[1:], self._map.strides[1:], strict=True):
            offsets = np.add.outer(np.arange(side) * stride, offsets)
        return self._allocation.note(offsets.ravel() // size, size, access, write)

    def read(self) -> Array:
        """The whole box as chunks, with zeros outside the tensor."""
        dense = np.zeros(self._map.box[::-1], self._map.dtype)
        if self._allocation is not None:
            dense[self._inside] = self._view(self._allocation)
        return dense.reshape(-1).view(U8).reshape(-1, CHUNK)

    def write(self, chunks: Array, add: bool) -> None:
        if self._allocation is not None:
            values = chunks.reshape(-1).view(self._map.dtype).reshape(self._map.box[::-1])[self._inside]
            target = self._view(self._allocation)
            target[...] = target + values if add else values

    def _view(self, allocation: Allocation) -> Array:
        shape, strides = self._shape[::-1], self._map.strides[::-1]
        return np.ndarray(shape, self._map.dtype, allocation.data, self._offset, strides)
