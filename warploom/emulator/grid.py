"""Runs one launch: places clusters on SMs, and interleaves their warps with the asynchronous work."""

import math
import random
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from warploom.emulator.barriers import MBarrier
from warploom.emulator.cta import Cluster
from warploom.emulator.errors import Deadlock, Hazard
from warploom.emulator.launch import Dim3, Launch, check_limits, ctas_per_sm
from warploom.emulator.memory import GlobalMemory
from warploom.emulator.order import Agents
from warploom.emulator.program import Program
from warploom.emulator.queues import Backlog
from warploom.emulator.tmem import COLUMNS
from warploom.emulator.values import U8, Array
from warploom.emulator.warp import Warp

Extent = tuple[int, int]

# Clocks grow with the square of this. A GPU that is shared with other work may also run fewer CTAs.
_MAX_RESIDENT_CTAS = 4
_AGENTS_PER_WARP, _BARRIERS_PER_CTA = 6, 96
_MAX_TURNS = 4
_SPINS_BEFORE_DEADLOCK = 16
_PARAMETER_ALIGNMENT = 128


class Settings(NamedTuple):
    generator: random.Random
    schedule: str
    sm_count: int
    allow_warnings: bool
    deterministic: bool
    trace: bool


class Grid:
    def __init__(
        self,
        launch: Launch,
        program: Program,
        parameters: bytes,
        tensors: Iterable[Extent],
        settings: Settings,
    ) -> None:
        check_limits(launch, program.kernel)
        self.launch: Launch = launch
        launch.mma_flops_by_cta = [0] * math.prod(launch.grid)
        launch.bytes_read_by_cta = [0] * math.prod(launch.grid)
        self.program, self._settings, self.traces = program, settings, settings.trace
        self.started = 0  # clusters
        self.registers = launch.allocated_registers
        self.cluster_size: int = math.prod(launch.cluster)
        self.clusters: Dim3 = tuple(
            side // part for side, part in zip(launch.grid, launch.cluster, strict=True)
        )
        self._unstarted = iter(range(math.prod(self.clusters)))
        room = min(settings.sm_count * ctas_per_sm(launch, program.kernel), _MAX_RESIDENT_CTAS)
        self._places = (
            1 if settings.trace else max(min(room // self.cluster_size, math.prod(self.clusters)), 1)
        )
        per_cta = launch.warps * _AGENTS_PER_WARP + _BARRIERS_PER_CTA
        self.agents = Agents(self._places * self.cluster_size * per_cta)
        self.backlog = Backlog(settings.schedule, settings.generator)

        # Parameters have generic addresses too: tensor maps are reached that way.
        self.parameters = _aligned_copy(parameters)
        start = self.parameters.ctypes.data
        self.memory = GlobalMemory([*tensors, (start, start + len(parameters))], self.agents, self.report)
        self._tensor_columns: dict[int, Array] = {}
        self._resident: list[Cluster] = []
        self._running: Warp | None = None
        self._warned: set[object] = set()

    def claim_cluster(self) -> int | None:
        """Take the next cluster that has not started."""
        return next(self._unstarted, None)

    def tensor_columns(self, slot: int) -> Array:
        """Which columns of tensor memory are taken on the SM of the CTA in this slot."""
        sm = slot % max(self._settings.sm_count, self.cluster_size)
        return self._tensor_columns.setdefault(sm, np.zeros(COLUMNS, bool))

    def report(self, hazard: Hazard) -> None:
        if not (hazard.warning and self._settings.allow_warnings):
            raise hazard
        warp = self._running
        if (key := (hazard.kind, warp and (warp.site.source or warp.site))) not in self._warned:
            self._warned.add(key)
            hazard.where = warp.location() if warp else ""
            self.launch.warnings.append(hazard)

    def note_unordered_sum(self) -> None:
        self.launch.unordered_reductions += 1
        if self._settings.deterministic:
            self.report(
                Hazard("unordered-sum", "this floating-point sum is not ordered after the one before")
            )

    def run(self, written_before: Iterable[Extent]) -> list[Extent]:
        """Run to the end. Takes the memory that the previous launch wrote, and returns this one's."""
        for start, end in written_before if self.launch.overlaps_previous else ():
            for allocation in self.memory.allocations:
                allocation.written_by_previous_grid |= start < allocation.end and allocation.start < end
        for place in range(self._places):
            self._start_cluster(place)
        with np.errstate(all="ignore"):
            self._interleave()
            while self.backlog.advance():
                pass
        return [(each.start, each.end) for each in self.memory.allocations if each.shadow is not None]

    def _start_cluster(self, place: int) -> None:
        if (number := self.claim_cluster()) is not None:
            self._resident.append(Cluster(self, number, place))
            self.started += 1

    def _interleave(self) -> None:
        generator, spins = self._settings.generator, 0
        while self._resident:
            warps = [warp for cluster in self._resident for cta in cluster.ctas for warp in cta.warps]
            first = generator.randrange(len(warps))
            warp = next((warp for warp in warps[first:] + warps[:first] if warp.can_run()), None)
            if warp is None:
                if self.backlog.advance():
                    spins = 0
                elif (spins := spins + 1) > _SPINS_BEFORE_DEADLOCK or not self._spin(warps):
                    _check_byte_counts(warps)
                    raise Deadlock(_describe_deadlock(warps))
                continue
            self._running = warp
            if warp.run(generator.randint(1, _MAX_TURNS)):
                spins = 0
            self._running = None
            self.backlog.maybe_advance()
            cluster = warp.cta.cluster
            if not warp.paths and not cluster.live_warps():
                self._resident.remove(cluster)
                self._start_cluster(cluster.place)

    def _spin(self, warps: list[Warp]) -> bool:
        """Let the warps that poll go round once more: a loop that only looks like a spin ends by itself."""
        polling = [(warp, path) for warp in warps for path in warp.paths if path.wait and path.wait.polling]
        for warp, path in polling:
            warp.wake(path)
        return bool(polling)


def _aligned_copy(data: bytes) -> Array:
    buffer = np.zeros(len(data) + 2 * _PARAMETER_ALIGNMENT, U8)
    start = -buffer.ctypes.data % _PARAMETER_ALIGNMENT
    buffer[start : start + len(data)] = np.frombuffer(data, U8)
    return buffer[start : start + len(data)]


def _check_byte_counts(warps: list[Warp]) -> None:
    for warp in warps:
        for path in warp.paths:
            if path.wait and isinstance(path.wait.subject, MBarrier):
                path.wait.subject.check_stuck()


def _describe_deadlock(warps: list[Warp]) -> str:
    waiting: dict[tuple[str, str], list[int]] = {}
    for warp in warps:
        for path in warp.paths:
            what = f"{path.wait.subject if path.wait else ''}\n    at {warp.program.statements[path.pc]}"
            waiting.setdefault((warp.cta.name, what), []).append(warp.index)
    lines = [
        f"  warp{'s' * (len(indices) > 1)} {', '.join(map(str, indices))} of {cta} wait for {what}"
        for (cta, what), indices in waiting.items()
    ]
    return "\n".join(["no warp can go on:", *lines])
