"""A ring of buffers between a producer and its consumers, guarded by two mbarriers for each stage."""

import copy
from typing import Any, NamedTuple, Self

from cutlass import Int32, Int64, cute

from warploom.kernels.common.tracing import WARP_SIZE, Record, at_caller, select, variables

# It is relaxed, because to acquire from another CTA a wait would flush L1.
_CLUSTER_WAIT = """{ .reg .pred done;
WAIT: mbarrier.try_wait.parity.relaxed.cluster.shared.b64 done, [{$r0}], {$r1}, 10000000;
@!done bra.uni WAIT; }"""


def elected_arrive(barrier: cute.Pointer) -> None:
    """One arrival for the whole warp."""
    with cute.arch.elect_one():
        cute.arch.mbarrier_arrive(barrier)


class Held(NamedTuple):
    empty: cute.Pointer

    @at_caller
    def release(self) -> None:
        elected_arrive(self.empty)


class Channel(Record):
    """A producer calls `acquire`, fills the stage, and `publish`es it. A consumer calls `wait` and `release`.

    Arrivals are counted in warps. Each thread has its own cursor, so each role moves through the ring alone.
    A channel with no consumer warps only signals: something else must keep its producer from running ahead.
    """

    crosses = False  # whether arrivals come from another CTA
    in_shared_memory = True  # or else the stages lie in tensor memory, which has fences of its own

    def __init__(
        self, smem: Any, stages: int, consumer_warps: int, producer_warps: int = 1, copies: int = 1
    ) -> None:
        self.stages, self.producer_warps, self._consumers = stages, producer_warps, consumer_warps
        self._barriers, self._copies = smem.allocate_array(Int64, 2 * stages * copies), copies
        self._cursor = variables(Int32, 2, 0)  # the stage, and the parity of the lap

    def add_consumer(self) -> None:
        """Before `initialise`."""
        self._consumers += 1

    def initialise(self) -> None:
        """For one thread, before the CTA's first barrier."""
        for index in range(2 * self.stages * self._copies):
            count = self._consumers if index // self.stages % 2 else self.producer_warps
            if not isinstance(count, int) or count:
                cute.arch.mbarrier_init(self._barriers + index, count)

    @property
    def stage(self) -> Int32:
        return self._cursor[0] if self.stages > 1 else Int32(0)

    @property
    def full(self) -> cute.Pointer:
        return self._barriers + self.stage

    @property
    def empty(self) -> cute.Pointer:
        return self._barriers + self.stages + self.stage

    @property
    def _parity(self) -> Int32:
        return self._cursor[1]

    def advance(self) -> None:
        stage = self.stage
        if self.stages <= 2:  # the same with fewer instructions
            wraps, self._cursor[0] = stage if self.stages == 2 else 1, stage ^ self.stages - 1
        else:
            wraps = select(stage == self.stages - 1, 1, 0)
            self._cursor[0] = select(stage == self.stages - 1, 0, stage + 1)
        self._cursor[1] ^= wraps

    def arrive(self, barrier: cute.Pointer) -> None:
        elected_arrive(barrier)

    def _wait(self, barrier: cute.Pointer, parity: Int32) -> None:
        if self.crosses:
            cute.arch.inline_ptx(_CLUSTER_WAIT, read_only_args=[barrier.toint(), parity])
            if self.in_shared_memory:
                cute.arch.inline_ptx("fence.acquire.sync_restrict::shared::cluster.cluster;")
        else:
            cute.arch.mbarrier_wait(barrier, parity)

    @at_caller
    def acquire(self) -> None:
        self._wait(self.empty, self._parity ^ 1)

    @at_caller
    def publish(self, after_stores: bool = True) -> None:
        """`after_stores`: the warp's lanes have written the stage, so they must meet first."""
        if after_stores:
            cute.arch.sync_warp()
        self.arrive(self.full)
        self.advance()

    @at_caller
    def wait(self) -> None:
        self._wait(self.full, self._parity)

    @at_caller
    def release(self, after_loads: bool = False) -> None:
        """`after_loads`: the warp's lanes have read the stage themselves, and not only through an MMA."""
        if after_loads:
            cute.arch.sync_warp()
        self.arrive(self.empty)
        self.advance()

    @at_caller
    def reclaim(self) -> None:
        """For a producer that reads what its consumers leave in the stage: wait until they release it."""
        self._wait(self.empty, self._parity)

    def fork(self, index: Int32 = 0) -> Self:
        """One of the channel's copies, with a cursor of its own that starts at the beginning."""
        twin = copy.copy(self)
        twin._barriers, twin._cursor = self._barriers + index * 2 * self.stages, variables(Int32, 2, 0)
        return twin

    def hold(self) -> "Held":
        """Go on to the next stage, and release this one later."""
        held = Held(self.empty)
        self.advance()
        return held


class NamedBarrier(Record):
    def __init__(self, number: Int32, warps: int) -> None:
        self._arguments = {"barrier_id": number, "number_of_threads": warps * WARP_SIZE}

    @at_caller
    def wait(self) -> None:
        cute.arch.barrier(**self._arguments)

    @at_caller
    def arrive(self) -> None:
        cute.arch.barrier_arrive(**self._arguments)


@cute.jit
def initialise_barriers(parts: tuple[Any, ...]) -> None:
    if cute.arch.thread_idx()[0] == 0:
        for part in parts:
            part.initialise()
        cute.arch.mbarrier_init_fence()


def initialise_together(*parts: Any) -> None:
    """Set up the barriers of these channels, for every warp of the CTA."""
    initialise_barriers(parts)
    cute.arch.sync_threads()
