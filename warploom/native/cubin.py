"""What a cubin says of its kernels' resources."""

import io
import struct
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from elftools.elf.elffile import ELFFile

_SIZED_VALUE = 4  # the format of a .nv.info record that carries a payload
_FRAME_SIZE, _REGISTER_COUNT = 0x11, 0x2F


class Resources(NamedTuple):
    registers: int  # for each thread, at launch
    stack_bytes: int  # spills and arrays in local memory


@lru_cache(maxsize=64)
def resources(cubin: bytes) -> dict[str, Resources]:
    elf = ELFFile(io.BytesIO(cubin))
    symbols = elf.get_section_by_name(".symtab")
    found: dict[str, dict[int, int]] = defaultdict(dict)
    for attribute, payload in _records(elf.get_section_by_name(".nv.info").data()):
        if attribute in (_FRAME_SIZE, _REGISTER_COUNT):
            symbol, value = struct.unpack("<II", payload)
            found[symbols.get_symbol(symbol).name][attribute] = value
    return {
        name: Resources(values[_REGISTER_COUNT], values.get(_FRAME_SIZE, 0))
        for name, values in found.items()
        if _REGISTER_COUNT in values
    }


def _records(section: bytes) -> Iterator[tuple[int, bytes]]:
    position = 0
    while position < len(section):
        form, attribute, size = struct.unpack_from("<BBH", section, position)
        size = size if form == _SIZED_VALUE else 0
        yield attribute, section[position + 4 : position + 4 + size]
        position += 4 + size
