"""From a warp's trace to the steps that the simulator times.

ptxas reorders instructions, so those between two synchronisations count as one even mixture.
"""

import math
from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from warploom.emulator import trace
from warploom.emulator.trace import WarpTrace
from warploom.timing import chips
from warploom.timing.chips import Chip
from warploom.timing.costs import ISSUE, Cost

TENSOR_CORE, SHARED, L2_READ, L2_WRITE, PEER = "tensor core", "shared memory", "L2 read", "L2 write", "peer"
_SLICE = 32  # cycles: warps that compete for a unit take turns of this length

Resource = tuple[str, int, int | None]  # its kind, the SM, and the quarter if it has one


class Step(NamedTuple):
    """Wait for a signal, use some resources side by side, rest, and then set things off."""

    name: str = ""
    awaits: Hashable = None
    demands: tuple[tuple[Resource, float], ...] = ()
    rest: float = 0
    signals: tuple[tuple[Hashable, float], ...] = ()  # each with its delay
    work: tuple[tuple[Resource, "Step"], ...] = ()  # for engines, which each do theirs in order


class Translator:
    def __init__(self, warp: WarpTrace, costs: list[Cost], chip: Chip, misses: bool = False) -> None:
        self._warp, self._costs, self._chip, self._assumed = warp, costs, chip, chip.assumed
        self._load_latency = chip.assumed.l2_latency + chip.assumed.miss_latency * misses
        self._sm, self._quarter = warp.rank, warp.warp % 4
        self._demands: dict[Resource, float] = defaultdict(float)
        self._least = 0.0  # of the open stretch: a load's result takes this long to come
        self._where = ""
        self._steps: list[Step] = []

    def steps(self) -> list[Step]:
        for event in self._warp.events:
            if isinstance(event, int):
                self._run(event)
            elif isinstance(event, trace.SharedAccess | trace.GlobalAccess):
                self._access(event)
            else:
                self._close()
                self._steps.append(self._synchronise(event))
        self._close()
        return self._steps

    def _run(self, index: int) -> None:
        cost = self._costs[index]
        self._where = self._warp.statements[index].source or self._where
        self._demands[ISSUE, self._sm, self._quarter] += cost.issue
        if cost.unit:
            self._demands[cost.unit, self._sm, self._quarter] += cost.cycles
        if cost.latency:
            self._close(cost.latency)

    def _access(self, event: trace.SharedAccess | trace.GlobalAccess) -> None:
        if isinstance(event, trace.SharedAccess):
            self._demands[SHARED, self._sm ^ event.remote, None] += event.wavefronts
            if event.remote:
                self._demands[PEER, self._sm, None] += (
                    event.wavefronts * chips.SHARED_BYTES / self._assumed.peer_bytes
                )
            latency: float = self._chip.shared_latency
        else:
            kind, rate = self._path_to_l2(event.is_load)
            self._demands[kind, self._sm, None] += event.sectors * trace.SECTOR_BYTES / rate
            latency = self._assumed.l2_latency
        self._least = max(self._least, latency * event.is_load)

    def _path_to_l2(self, is_load: bool) -> tuple[str, float]:
        return (L2_READ, self._assumed.l2_read_bytes) if is_load else (L2_WRITE, self._assumed.l2_write_bytes)

    def _close(self, rest: float = 0) -> None:
        longest = max(self._demands.values(), default=0)
        if longest:
            self._steps += _slices(f"run to {self._where}", self._demands)
        if rest := rest + max(self._least - longest, 0):
            self._steps.append(Step(f"run to {self._where}", rest=rest))
        self._demands, self._least = defaultdict(float), 0

    def _synchronise(self, event: trace.Event) -> Step:
        if isinstance(event, trace.Await):
            return Step(f"wait at {self._where}", awaits=event.signal)
        if isinstance(event, trace.Arrive):
            return Step(
                signals=((event.signal, self._assumed.peer_latency if event.remote else chips.ARRIVAL),)
            )
        if isinstance(event, trace.Commit):
            return Step(
                work=(
                    ((TENSOR_CORE, self._sm, None), Step(signals=((event.signal, self._chip.mma_latency),))),
                )
            )
        if isinstance(event, trace.Multiply):
            return self._multiply(event)
        assert isinstance(event, trace.Copy)
        return self._copy(event)

    def _multiply(self, event: trace.Multiply) -> Step:
        """A wgmma has a signal, and the tensor core of its quarter. Either takes a cycle for two columns."""
        quarter = None if event.signal is None else self._quarter
        cycles = event.columns / (4 if event.folded else 2)
        demands = [((TENSOR_CORE, rank, quarter), cycles) for rank in event.ranks]
        demands += [((SHARED, rank, None), event.shared_bytes / chips.SHARED_BYTES) for rank in event.ranks]
        signals = () if event.signal is None else ((event.signal, self._chip.mma_latency),)
        step = Step(f"MMA of {self._where}", demands=tuple(demands), signals=signals)
        return Step(work=(((TENSOR_CORE, self._sm, quarter), step),))

    def _copy(self, event: trace.Copy) -> Step:
        kind, rate, latency = PEER, self._assumed.peer_bytes, self._assumed.peer_latency
        if event.source is None or event.target is None:
            kind, rate = self._path_to_l2(event.source is None)
            latency = self._load_latency if event.source is None else self._assumed.l2_latency
        engine: Resource = kind, self._sm, None
        demands = {engine: event.size / rate}
        for rank in event.source, event.target:
            if rank is not None:
                demands[SHARED, rank, None] = event.size / chips.SHARED_BYTES
        # ptxas encodes the wait for a store's read and the wait for its write alike, so both take the longer.
        done = Step(signals=tuple((signal, latency) for signal in event.signals))
        steps = [*_slices(f"TMA of {self._where}", demands), done]
        return Step(
            f"run to {self._where}", rest=chips.TMA_ISSUE, work=tuple((engine, step) for step in steps)
        )


def _slices(name: str, demands: dict[Resource, float]) -> list[Step]:
    count = math.ceil(max(demands.values()) / _SLICE)
    return [Step(name, demands=tuple((each, cycles / count) for each, cycles in demands.items()))] * count
