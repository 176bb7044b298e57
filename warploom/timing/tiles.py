"""A launch's tiles, and what each costs. The costs are read off the timelines of a few small runs."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from warploom.emulator.launch import Launch
from warploom.timing.chips import Chip
from warploom.timing.simulation import Timeline, simulate

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]


class Tiles(NamedTuple):
    """In the order in which SMs get them. A tile takes a *step* for each block of a run of its stream."""

    first: Ints
    end: Ints
    edges: Ints  # how many of the blocks need a mask
    stream: Ints  # the same for tiles that read the same blocks, such as those of one key head

    @classmethod
    def of(cls, rows: Iterable[Sequence[int]]) -> Self:
        return cls(*np.array(list(rows), np.int64).reshape(-1, len(cls._fields)).T)

    @property
    def steps(self) -> Ints:
        return self.end - self.first


class Probe(NamedTuple):
    """A traced run on one cluster of SMs."""

    launch: Launch
    tiles: Tiles
    sweeps: Sequence[int] = (1,)  # the shares of MMA work, if a tile passes over its blocks more than once


class Costs(NamedTuple):
    """In cycles of a cluster."""

    start: float  # of the launch, beyond its tiles
    step: float
    edge_step: float
    # What a tile takes beyond its steps, for tiles of several lengths: a short one hides less of it.
    lengths: Sequence[float]
    overheads: Sequence[float]
    mma: float  # of a step, on the tensor cores

    def of(self, tiles: Tiles) -> Floats:
        steps = tiles.steps
        masking = tiles.edges * (self.edge_step - self.step)
        return steps * self.step + masking + np.interp(steps, self.lengths, self.overheads)

    def scaled(self, share: float) -> "Costs":
        """Of a kernel that does this share of the work."""
        step, edge_step, mma, *overheads = (
            share * x for x in (self.step, self.edge_step, self.mma, *self.overheads)
        )
        return Costs(self.start, step, edge_step, self.lengths, overheads, mma)


def costs_of(probes: Sequence[Probe], masked: Probe | None, chip: Chip, misses: bool) -> Costs:
    """The first probe has long tiles. `masked` has only edges. Without it, masks count as overhead."""
    timelines = [simulate(each.launch, chip, misses=misses) for each in probes]
    step = edge_step = _steady_step(timelines[0], probes[0])
    if masked:
        edge_step = max(_steady_step(simulate(masked.launch, chip, misses=misses), masked), step)

    overheads = defaultdict(list)
    for (_, tiles, _), timeline in zip(probes, timelines, strict=True):
        # From the last MMA of one tile to the last of the next. A lone tile has its CTA to itself.
        ends = _when_done(timeline, tiles.steps.cumsum() / tiles.steps.sum())
        periods = np.diff(ends).tolist() or [timeline.cycles + chip.assumed.cta_launch]
        inside = tiles.steps * step + tiles.edges * (edge_step - step)
        for length, period, spent in zip(tiles.steps[::-1], periods[::-1], inside[::-1], strict=False):
            overheads[int(length)].append(float(period - spent))
    lengths = sorted(overheads)
    long, steps = timelines[0], int(probes[0].tiles.steps.sum())
    costs = Costs(
        0,
        step,
        edge_step,
        lengths,
        [float(np.mean(overheads[each])) for each in lengths],
        mma=sum(cycles for _, cycles in long.mmas) / steps,
    )
    return costs._replace(
        start=long.cycles + chip.assumed.cta_launch - float(costs.of(probes[0].tiles).sum())
    )


def _when_done(timeline: Timeline, shares: Floats) -> Floats:
    """When the tensor cores have done each share of their work."""
    times, cycles = np.array([(0, 0), *timeline.mmas]).T
    done = cycles.cumsum()
    return np.asarray(np.interp(shares * done[-1], done, times))


def _steady_step(timeline: Timeline, probe: Probe) -> float:
    """Steps are taken in twos, since buffers alternate. The median leaves out a tile's ramps and edges."""
    steps, bounds = probe.tiles.steps, np.cumsum([0, *probe.sweeps]) / sum(probe.sweeps)
    total = 0.0
    for low, high in itertools.pairwise(bounds):
        twos: list[float] = []
        for before, count in zip(steps.cumsum() - steps, steps, strict=True):
            marks = before + np.linspace(low, high, count + 1)[1:-1] * count
            inside = _when_done(timeline, marks / steps.sum())
            twos.extend(inside[2:] - inside[:-2])
        total += float(np.median(twos)) / 2
    return total
