"""What the kernels need to know of each chip."""

from typing import NamedTuple

_BOOKKEEPING_BYTES = 3072  # barriers, the tile slot, row statistics


class Chip(NamedTuple):
    capability: tuple[int, int]
    family: str  # the package that holds its kernels and their budget
    shared_bytes: int  # for one CTA
    exponentials: int  # that an SM's special-function units finish in a cycle
    f32x2: bool  # one instruction can work on two fp32 values
    full_fp8: bool  # an FP8 MMA can transpose its operands, and adds in fp32

    @property
    def tile_bytes(self) -> int:
        """The shared memory that is left for tiles."""
        return self.shared_bytes - _BOOKKEEPING_BYTES

    def fits(self, elements: int) -> bool:
        """Whether tiles of this many 16-bit elements fit in shared memory."""
        return 2 * elements <= self.tile_bytes


CHIPS = {
    "sm90": Chip((9, 0), "hopper", 227 * 1024, exponentials=16, f32x2=False, full_fp8=False),
    "sm100": Chip((10, 0), "blackwell", 227 * 1024, exponentials=16, f32x2=True, full_fp8=True),
    "sm103": Chip((10, 3), "blackwell", 227 * 1024, exponentials=32, f32x2=True, full_fp8=True),
}
