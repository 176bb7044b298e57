"""Shadow memory: who last wrote and read each cell, checked against each new access."""

import math
import mmap
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from warploom.emulator.errors import Hazard
from warploom.emulator.order import CAUSAL, FORMAL, UNRESTRICTED, Access, Agent, Agents
from warploom.emulator.values import Array, is_uniform

SHARED_MEMORY, GLOBAL_MEMORY, TENSOR_MEMORY = "shared memory", "global memory", "tensor memory"

_AGENT_BITS = 16
_AGENT_MASK = (1 << _AGENT_BITS) - 1
_ATOMIC = 128  # added to a writer's lane
_SPARSE_FROM_BYTES = 2**26
_MAP_NORESERVE = 0x4000  # Linux's; Python names it only from 3.13


# An index into a shadow. That of an ordinary access has one row for each lane.
Cells = Any


def _distinct(stamps: Array) -> list[int]:
    return list((stamps[:1] if is_uniform(stamps) else np.unique(stamps)).tolist())


def _zeros(shape: int | tuple[int, int], dtype: Any) -> Array:
    """A view with large strides spans far more than it uses, so a large shadow reserves no memory."""
    size = (shape if isinstance(shape, int) else math.prod(shape)) * np.dtype(dtype).itemsize
    if size < _SPARSE_FROM_BYTES:
        return np.zeros(shape, dtype)
    return np.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE), dtype).reshape(shape)


class Shadow:
    """Keeps the last write of each cell and, if `track_reads`, each agent's last read of it."""

    def __init__(
        self,
        space: str,
        shape: int | tuple[int, int],
        agents: Agents,
        report: Callable[[Hazard], None],
        track_reads: bool = True,
    ) -> None:
        self._space, self._agents, self._report = space, agents, report
        self._track_reads, self._order = track_reads, UNRESTRICTED if space == GLOBAL_MEMORY else FORMAL
        self._writes = _zeros(shape, np.int64)  # time, then agent
        self._writer_lanes = _zeros(shape, np.uint8)
        self._reads: dict[Agent, Array] = defaultdict(lambda: np.zeros(shape, np.int32))
        self._last_reads: dict[Agent, int] = {}

    def note(self, cells: Cells, access: Access, write: bool) -> bool:
        if write:
            return self.write(cells, access)
        self.read(cells, access)
        return False

    def read(self, cells: Cells, access: Access) -> None:
        self._check_writes(cells, access, "read")
        if self._track_reads:
            self._reads[access.agent][cells] = self._last_reads[access.agent] = access.time

    def write(self, cells: Cells, access: Access) -> bool:
        """True if this is an atomic that is not ordered after another. That is no race."""
        unordered = self._check_writes(cells, access, "write")
        self._check_reads(cells, access)
        self.stamp(cells, access.agent, access.time)
        lanes = 0 if access.lanes is None else access.lanes[:, None]
        self._writer_lanes[cells] = lanes + _ATOMIC if access.atomic else lanes
        return unordered

    def refine(self, coarse: "Shadow", cells: slice) -> None:
        """Take over what a shadow of larger cells knows of these."""
        ratio = len(self._writes) // len(coarse._writes)
        own = slice(cells.start * ratio, cells.stop * ratio)
        self._writes[own] = coarse._writes[cells].repeat(ratio)
        self._writer_lanes[own] = coarse._writer_lanes[cells].repeat(ratio)
        for reader, times in coarse._reads.items():
            if time := int(times[cells].max()):
                self._reads[reader][own] = times[cells].repeat(ratio)
                self._last_reads[reader] = max(time, self._last_reads.get(reader, 0))

    def stamp(self, cells: Cells, agent: Agent, time: int) -> None:
        self._writes[cells] = time << _AGENT_BITS | agent.index

    def _check_writes(self, cells: Cells, access: Access, verb: str) -> bool:
        stamps = self._writes[cells]
        known, fenced = access.clock[self._order], access.fenced
        if is_uniform(stamps):
            time, writer = divmod(stamps.item(0), 1 << _AGENT_BITS)
            if time <= known.item(writer) and (fenced is None or time <= fenced.item(writer)):
                return False
        writers, times = stamps & _AGENT_MASK, stamps >> _AGENT_BITS
        late = times > (known if fenced is None else np.minimum(known, fenced))[writers]
        if not np.count_nonzero(late):
            return False
        writer_lanes = self._writer_lanes[cells]
        if access.lanes is not None:
            own = (writers == access.own[0]) | (writers == access.own[1])
            late &= ~(own & (writer_lanes % _ATOMIC == access.lanes[:, None]))
        commuting = late & (writer_lanes >= _ATOMIC) & access.atomic
        late &= ~commuting
        if access.unchanged is not None and (late & access.unchanged[:, None]).any():
            message = f"this write of {self._space} races with another, which stored the same value"
            self._report(Hazard("race", message, warning=True))
            late &= ~access.unchanged[:, None]
        for stamp in _distinct(stamps[late]):
            time, writer = divmod(stamp, 1 << _AGENT_BITS)
            self._conflict(access, verb, self._agents.by_index[writer], time, "write")
        return bool(commuting.any())

    def _check_reads(self, cells: Cells, access: Access) -> None:
        known = access.clock[self._order]
        if self._space == TENSOR_MEMORY and access.fenced is not None:
            known = np.minimum(known, access.fenced)
        for reader, last in self._last_reads.items():
            if last > (covered := known.item(reader.index)) and reader.index not in access.own:
                times = self._reads[reader][cells]
                time = times.item(times.argmax())  # quicker than max() on so few
                if time > covered:
                    self._conflict(access, "write", reader, time, "read")

    def _conflict(self, access: Access, verb: str, other: Agent, time: int, other_verb: str) -> None:
        this, that = f"this {verb} of {self._space}", f"the {other_verb} by {other.describe(time)}"
        if other is self._agents.live_barrier:
            hazard = Hazard("mbarrier", f"{this} touches a live mbarrier, made by {other.describe(time)}")
        elif time > access.clock[CAUSAL, other.index]:
            hazard = Hazard("race", f"{this} is not ordered after {that}")
        elif time > access.clock[self._order, other.index]:
            message = f"{this} follows {that}, but no release, wait or bar.warp.sync orders them"
            hazard = Hazard("unpublished", message, warning=True)
        elif self._space == TENSOR_MEMORY:
            hazard = Hazard("tcgen05-fence", f"no pair of tcgen05.fence lies between {that} and {this}", True)
        else:
            hazard = Hazard("proxy-fence", f"no fence.proxy.async lies between {that} and {this}")
        self._report(hazard)
