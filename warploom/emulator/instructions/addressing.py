"""From an address operand to the memory that it names."""

from warploom.emulator.decode import Instruction
from warploom.emulator.errors import MemoryFault, Unsupported
from warploom.emulator.memory import OFFSET_MASK, RANK_SHIFT, SHARED_WINDOW, Block
from warploom.emulator.values import S64, U32, U64, Array, splat
from warploom.emulator.warp import Warp

SHARED_SPACES = ("shared", "shared::cta", "shared::cluster")
_SHARED_SIZE = 2**32


class Pointer:
    """An address operand in a state space. A space of None is generic."""

    def __init__(self, instruction: Instruction, position: int, space: str | None) -> None:
        address = instruction.address(position)
        self.space = space
        self._shared = space in SHARED_SPACES
        self._dtype = U32 if instruction.bits(address.base, 64) == 32 else U64
        self._slot, self._offset = instruction.slot(address.base, self._dtype), address.offset
        self._offsets = splat(self._offset, U32 if self._shared and self._dtype is U32 else S64)

    def addresses(self, warp: Warp) -> Array:
        """One for each active lane."""
        if self._offsets.dtype is U32:  # the sum wraps by itself
            addresses: Array = (warp.read(self._slot, U32) + self._offsets).astype(S64)
        else:
            addresses = warp.read(self._slot, self._dtype).astype(S64) + self._offsets
            if self._shared:
                addresses &= _SHARED_SIZE - 1
        return addresses if warp.mask is None else addresses[warp.mask]

    def of_lane(self, warp: Warp, lane: int) -> int:
        address = int(warp.read(self._slot, self._dtype).item(lane)) + self._offset
        return address % _SHARED_SIZE if self._shared else address

    def resolve(self, warp: Warp) -> tuple[Block, Array]:
        """The block that the active lanes reach, and their addresses in it."""
        addresses = self.addresses(warp)
        first = addresses.item(0)
        if self.space == "param":
            base = warp.grid.parameters.ctypes.data
            return warp.grid.memory.find(base + first), addresses + base
        if self.space is None and 0 <= first - SHARED_WINDOW < _SHARED_SIZE:
            addresses, first = addresses - SHARED_WINDOW, first - SHARED_WINDOW
        elif not self._shared:
            return warp.grid.memory.find(first), addresses
        owner, offset = warp.cta.locate(first)
        self.check_owner(warp, owner.rank)
        if self.space == "shared::cluster" and ((addresses ^ first) >> RANK_SHIFT).any():
            raise Unsupported("lanes that reach the shared memory of different CTAs at once are not modelled")
        return owner.shared, addresses if first == offset else addresses - (first - offset)

    def check_owner(self, warp: Warp, rank: int) -> None:
        if rank != warp.cta.rank and self.space in ("shared", "shared::cta"):
            raise MemoryFault("a .shared::cta address is out of bounds: it lies in another CTA")

    def local_offset(self, warp: Warp, lane: int) -> int:
        """For an operand that must be in the warp's own shared memory."""
        address = self.of_lane(warp, lane)
        self.check_owner(warp, address >> RANK_SHIFT)
        return address & OFFSET_MASK
