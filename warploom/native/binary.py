"""One compiled function."""

from typing import NamedTuple

ENTRY = "entry"


class Binary(NamedTuple):
    host_code: bytes  # an object file that exports ENTRY through TVM FFI, with the device code inside
    ptx: str
    cubin: bytes
