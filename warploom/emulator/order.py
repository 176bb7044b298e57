"""Happens-before, as vector clocks over everything that can touch memory.

A clock has one row for each kind of order, and says in each how much of every agent's work is known.
"""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from warploom.emulator.errors import Unsupported
from warploom.emulator.ptx import Statement
from warploom.emulator.values import Array

CAUSAL = 0  # came first under every schedule, if a warp's lanes stay together
FORMAL = 1  # ordered by the memory model: release and acquire, lane by lane
SHARED_PROXY = 2  # has passed a fence.proxy.async that covers shared memory
GLOBAL_PROXY = 3  # the same for global memory
UNRESTRICTED = 4  # as FORMAL, but not by way of a .sync_restrict fence. Global memory needs this.
TENSOR = 5  # has passed a tcgen05.fence::before_thread_sync
_ROWS = 6
_FORMAL_ROWS = slice(FORMAL, UNRESTRICTED + 1, UNRESTRICTED - FORMAL)

_EVERY_LANE, _LEADER = 0, 1


class Agent:
    """A warp, an asynchronous queue or a barrier. Its time counts its events."""

    def __init__(self, index: int, name: str) -> None:
        self.index, self.name = index, name
        self.time = 0
        self.sites: list[Statement | None] = [None]

    def tick(self, site: Statement | None) -> int:
        self.sites.append(site)
        self.time += 1
        return self.time

    def describe(self, time: int) -> str:
        return f"{self.name} at {self.sites[time]}"


class Agents:
    """The agents of one launch. A CTA inherits those of the CTA whose place it takes."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.by_index: list[Agent] = []
        self._by_key: dict[Hashable, Agent] = {}
        self.nobody = self.get("nobody", "nobody")
        self.previous_grid = self.get("previous grid", "the previous grid")
        self.live_barrier = self.get("live barrier", "mbarrier.init")

    def get(self, key: Hashable, name: str) -> Agent:
        if key not in self._by_key:
            if len(self.by_index) == self.capacity:
                raise Unsupported("the kernel has more barriers and queues than the sanitizer tracks")
            self._by_key[key] = Agent(len(self.by_index), name)
            self.by_index.append(self._by_key[key])
        agent = self._by_key[key]
        agent.name = name
        return agent

    def new_clock(self) -> Array:
        return np.zeros((_ROWS, self.capacity), np.int32)


class Access(NamedTuple):
    """One read or write, and what was known when it was issued."""

    agent: Agent
    time: int
    clock: Array
    fenced: Array | None = None  # what has passed the fence that this access needs, if it needs one
    lanes: Array | None = None  # for an ordinary access, the lane behind each address
    own: tuple[int, ...] = ()  # the agents of that warp
    atomic: bool = False
    unchanged: Array | None = None  # for a store, the addresses that already hold its value


def join(clock: Array, other: Array | int) -> None:
    np.maximum(clock, other, out=clock)


def causal_part(clock: Array) -> Array:
    """What a relaxed signal carries: it comes after, and publishes only what a tcgen05.fence has ordered."""
    part = np.zeros_like(clock)
    part[CAUSAL], part[TENSOR] = clock[CAUSAL], clock[TENSOR]
    return part


def _shared_part(clock: Array) -> Array:
    """What a fence with .sync_restrict passes on."""
    part = clock.copy()
    part[GLOBAL_PROXY] = part[UNRESTRICTED] = 0
    return part


class WarpOrder:
    """What a warp knows. A lane that acts alone, the leader, can know more than the others.

    Its accesses are kept apart from those of the whole warp, so that an arrival by one lane publishes
    the other lanes' accesses only after a `bar.warp.sync`.
    """

    def __init__(self, agents: Agents, key: Hashable, name: str) -> None:
        self._agents = agents
        self.lanes = agents.get((key, "lanes"), name)
        self.leader = agents.get((key, "leader"), name)
        self._own = (self.lanes.index, self.leader.index)
        self._clocks = np.stack([agents.new_clock()] * 2)
        self._by_role: list[Array] = list(self._clocks)  # views
        self._fenced_release: Array | None = None
        self._relaxed_reads: Array | None = None
        self.tensor_visible, self._fenced_by_lanes = agents.new_clock()[:2]

    def clock(self, alone: bool) -> Array:
        return self._by_role[alone]

    def tick(self, site: Statement, alone: bool = False) -> tuple[Agent, int]:
        agent = self.leader if alone else self.lanes
        time = agent.tick(site)
        clocks, index = self._clocks, agent.index
        clocks[_EVERY_LANE, CAUSAL, index] = clocks[_LEADER, CAUSAL, index] = time
        if alone:
            clocks[_LEADER, _FORMAL_ROWS, index] = time
        return agent, time

    def access(self, site: Statement, lanes: Array, atomic: bool = False) -> Access:
        alone = len(lanes) == 1
        agent, time = self.tick(site, alone)
        return Access(agent, time, self._by_role[alone], None, lanes, self._own, atomic)

    def release(self, alone: bool) -> Array:
        clock = self._by_role[_LEADER].copy()
        if not alone:
            clock[_FORMAL_ROWS, self.lanes.index] = self.lanes.time
            join(clock[TENSOR], self._fenced_by_lanes)
        return clock

    def acquire(self, clock: Array, alone: bool) -> None:
        if alone:
            join(self._clocks[_LEADER], clock)
            join(self._clocks[_EVERY_LANE, CAUSAL], clock[CAUSAL])
        else:
            join(self._clocks, clock)

    def observe(self, agent: Agent, time: int, alone: bool, rows: int = TENSOR) -> None:
        """Learn that an asynchronous agent has got as far as `time`, in the first `rows` kinds of order."""
        known = self._clocks[:, :, agent.index]
        join(known[int(alone) :, :rows], time)
        if alone:
            known[_EVERY_LANE, CAUSAL] = max(known[_EVERY_LANE, CAUSAL], time)

    def synchronize_lanes(self) -> None:
        self._clocks[:] = self.release(alone=False)

    def release_relaxed(self, alone: bool) -> Array:
        clock = causal_part(self.release(alone))
        if self._fenced_release is not None:
            join(clock, self._fenced_release)
        return clock

    def acquire_relaxed(self, clock: Array) -> None:
        join(self._clocks, causal_part(clock))
        if self._relaxed_reads is None:
            self._relaxed_reads = self._agents.new_clock()
        join(self._relaxed_reads, clock)

    def fence(self, alone: bool) -> None:
        """Make earlier relaxed reads acquire, and later relaxed writes release."""
        if self._relaxed_reads is not None:
            self.acquire(self._relaxed_reads, alone)
        self._fenced_release = self.release(alone)

    def acquire_shared(self, alone: bool) -> None:
        if self._relaxed_reads is not None:
            self.acquire(_shared_part(self._relaxed_reads), alone)

    def release_shared(self, alone: bool) -> None:
        earlier, self._fenced_release = self._fenced_release, _shared_part(self.release(alone))
        if earlier is not None:
            join(self._fenced_release, earlier)

    def fence_proxy(self, row: int, alone: bool) -> None:
        clocks = self._clocks[int(alone) :]
        join(clocks[:, row], clocks[:, CAUSAL])

    def fence_tensor_before(self, alone: bool) -> None:
        """Each lane fences its own share of an access. So one lane's arrival covers all only if they meet."""
        join(self._by_role[_LEADER][TENSOR] if alone else self._fenced_by_lanes, self.clock(alone)[FORMAL])

    def fence_tensor_after(self, alone: bool) -> None:
        join(self.tensor_visible, self.clock(alone)[TENSOR])
