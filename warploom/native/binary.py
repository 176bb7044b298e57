"""One compiled function."""

import re
from typing import NamedTuple

ENTRY = "entry"


class Binary(NamedTuple):
    host_code: bytes  # an object file that exports ENTRY through TVM FFI, with the device code inside
    ptx: str
    cubin: bytes

    @property
    def cuda(self) -> int:
        """The major version of the CUDA that compiled it, or 0 if its PTX does not say."""
        found = re.search(r"Cuda compilation tools, release (\d+)", self.ptx)
        return int(found[1]) if found else 0
