"""The counter from which a launch's CTAs claim their tiles. It lies in the header of a plan.

A ragged batch's planner clears it. A dense batch has no planner, and a launch that only cleared the counter
would cost as much as a short attention. So there the CTAs *open* it themselves, in memory that may hold
anything. A 64-bit word beside it says how far they are:

    any other value    the first CTA to swap in OPENING clears the count
    OPENING            the others wait for that CTA, which is running
    OPEN               the count is good. The launch's last claim puts back 0, for whoever gets this memory.

The two marks are mixed with the word's address, so that neither old data nor a copy of them can pass for one.
"""

from cutlass import Int32, Int64, cute

from warploom.kernels.common.tracing import Record

_MARK = 0x7FA5_C3D1_7F9E_6B40  # as fp32, two signalling NaNs, which no arithmetic gives
_STATE_AT = 2  # in ints


class Counter(Record):
    """Its methods are for one thread of each cluster."""

    def __init__(self, plan: cute.Tensor) -> None:
        self._count = plan.iterator
        self._state = cute.recast_ptr((plan.iterator + _STATE_AT).align(8), dtype=Int64)

    def _load_state(self) -> Int64:
        return cute.arch.load(self._state, Int64, sem="acquire", scope="gpu")

    @cute.jit
    def open(self) -> None:
        opening = Int64(self._state.toint()) ^ _MARK
        is_open, seen = opening ^ 1, self._load_state()
        if (seen != is_open) & (seen != opening):
            old = cute.arch.atomic_cas(self._state, cmp=seen, val=opening, sem="relaxed", scope="gpu")
            if old == seen:
                cute.arch.store(self._count, Int32(0), sem="relaxed", scope="gpu")
                cute.arch.store(self._state, is_open, sem="release", scope="gpu")
        while self._load_state() != is_open:
            pass

    def claim(self) -> Int32:
        return cute.arch.atomic_add(self._count, Int32(1), sem="relaxed", scope="gpu")

    @cute.jit
    def claim_and_close(self, claims: Int32) -> Int32:
        """`claims` is how many the launch makes. Each cluster has read the state before its first."""
        number = self.claim()
        if number == claims - 1:
            cute.arch.store(self._state, Int64(0), sem="relaxed", scope="gpu")
        return number
