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
        """The major version of the CUDA that it needs, or 0 if its PTX does not say.

        PTX 8 is CUDA 12's. The compiler's own banner says 13 in both flavours of the DSL.
        """
        found = re.search(r"^\.version (\d+)", self.ptx, re.MULTILINE)
        return int(found[1]) + 4 if found else 0
