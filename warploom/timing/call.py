"""The time of a whole call: each of its launches, on all SMs, with the memory that they share."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from warploom.timing import dealing, l2
from warploom.timing.chips import Assumed, Chip
from warploom.timing.tiles import Costs, Floats, Ints, Tiles

_KNEE = 4  # the norm that joins the SMs' time and the memory's: where the two are alike, queues form


class Transfer(NamedTuple):
    """A launch that only moves memory."""

    name: str
    size: float  # read and written
    reused: float = 0  # of that, what the launch before it has touched
    overlaps: bool = False  # a programmatic dependent launch


class Traffic(NamedTuple):
    """In bytes."""

    block: float  # that a step reads
    sums: float  # that a step adds to
    once: float  # all that the launch reads or writes for the tiles' own side
    # That a step also reads: its block again, or a bias, which counts in `once` for memory.
    from_l2: float = 0


class Compute(NamedTuple):
    """A launch with MMAs."""

    name: str
    tiles: Tiles
    costs: Mapping[Assumed, tuple[Costs, Costs]]  # if all loads hit L2, and if all miss
    ctas: int  # in a cluster
    traffic: Traffic
    downwards: bool  # a tile starts at its last block
    static: bool = False  # tiles go round robin
    ordered: bool = False  # see `dealing.Turns`
    overlaps: bool = False
    own_sums: tuple[Ints, float] | None = None  # that are added to in order: each tile's, and their bytes


class StreamingCosts(NamedTuple):
    """In cycles of an SM, if all loads miss L2."""

    start: float  # and the end, while no memory moves
    step: float
    piece: float


class Streaming(NamedTuple):
    """A launch that reads each block once and writes little, in shares that are fixed at its start."""

    name: str
    blocks: Ints  # of each SM
    pieces: Ints
    costs: Mapping[Assumed, StreamingCosts]
    size: float


Stage = Transfer | Compute | Streaming


class Load(NamedTuple):
    """What a launch asks of the chip, whatever the clock."""

    name: str
    cycles: float
    fixed_seconds: float
    memory_bytes: float
    l2_bytes: float
    mma_cycles: float = 0  # of an average SM
    busy: float = 1  # the share of the launch for which an average SM has a tile and waits for no turn
    misses: float = 0  # the share of steps whose block is not in L2
    idle_cycles: float = 0  # more, during which no memory moves
    only_reads: bool = False

    def seconds(self, chip: Chip, hertz: float) -> float:
        share = 1 if self.only_reads else chip.assumed.memory_share
        memory = self.memory_bytes / (chip.memory_bytes_per_second * share)
        through_l2 = self.l2_bytes / (chip.assumed.l2_shared_bytes * chip.sm_count * hertz)
        joined: float = ((self.cycles / hertz) ** _KNEE + memory**_KNEE) ** (1 / _KNEE)
        return self.fixed_seconds + self.idle_cycles / hertz + max(joined, through_l2)

    def hertz(self, chip: Chip, call_seconds: float) -> float:
        """Busy tensor cores lower the clock, so a kernel gains less time than it saves cycles."""
        top, idle_gain, burst_gain, burst_seconds = chip.power
        idle, burst = 1 - self.mma_cycles / self.cycles, math.exp(-call_seconds / burst_seconds)
        return min(chip.hertz * (1 + idle_gain * idle) * (1 + burst_gain * burst), top)


def seconds(stages: Sequence[Stage], chip: Chip, hertz: float | None = None) -> float:
    """Of one call that is timed by itself, with a cold L2. Without `hertz`, power decides the clock."""
    return sum(times_of(loads_of(stages, chip), chip, hertz))


def times_of(loads: Sequence[Load], chip: Chip, hertz: float | None = None) -> list[float]:
    times = [0.0]
    for _ in range(3):  # the clock depends a little on the call's own time
        total = sum(times)
        times = [each.seconds(chip, hertz or each.hertz(chip, total)) for each in loads]
    return times


def loads_of(stages: Sequence[Stage], chip: Chip) -> list[Load]:
    return [_load(each, chip) for each in stages]


def _load(stage: Stage, chip: Chip) -> Load:
    if isinstance(stage, Streaming):
        return _streaming(stage, chip)
    return _transfer(stage, chip) if isinstance(stage, Transfer) else _compute(stage, chip)


def _launch_seconds(stage: Transfer | Compute, assumed: Assumed) -> float:
    return assumed.dependent_launch_seconds if stage.overlaps else assumed.launch_seconds


def _transfer(stage: Transfer, chip: Chip) -> Load:
    assumed = chip.assumed
    in_l2 = min(stage.reused, assumed.l2_share * chip.l2_bytes)
    round_trips = 2 * (assumed.l2_latency + assumed.miss_latency)  # a load, and then a store
    return Load(stage.name, round_trips, _launch_seconds(stage, assumed), stage.size - in_l2, 0)


def _streaming(stage: Streaming, chip: Chip) -> Load:
    (start, step, piece), assumed = stage.costs[chip.assumed], chip.assumed
    cycles = stage.blocks * step + stage.pieces * (piece + assumed.tile_start)
    load = Load(stage.name, max(float(cycles.max()), 1), assumed.launch_seconds, stage.size, stage.size)
    busy, idle = float(cycles.mean()) / load.cycles, start + assumed.cta_launch
    return load._replace(busy=busy, misses=1, idle_cycles=idle, only_reads=True)


def _compute(stage: Compute, chip: Chip) -> Load:
    block, sums, once, from_l2 = stage.traffic
    tiles, (hits, misses) = stage.tiles, stage.costs[chip.assumed]
    steps, clusters = max(int(tiles.steps.sum()), 1), chip.sm_count // stage.ctas
    quick = hits.of(tiles) + chip.assumed.tile_start
    room = chip.assumed.l2_share * chip.l2_bytes / (block + sums)
    times = (dealing.round_robin if stage.static else dealing.to_first_free)(quick, clusters)
    if stage.ordered:
        times = _deal(stage, quick, hits.step, chip)
    missed = sum(l2.missed_blocks(tiles, *times, stage.downwards, room, once / (block + sums)))
    share = min(missed / steps, 1)
    # A tile's own rows are read once, so they always miss.
    step = hits.step + share * (misses.step - hits.step)
    cycles = misses.of(tiles) + chip.assumed.tile_start + tiles.steps * (step - misses.step)
    span = float(_deal(stage, cycles, step, chip)[1].max())
    return Load(
        stage.name,
        misses.start + span,
        _launch_seconds(stage, chip.assumed),
        memory_bytes=once + missed * (block + 2 * sums),
        l2_bytes=once + steps * (block + sums + from_l2),
        mma_cycles=steps * hits.mma / clusters,
        busy=float(cycles.sum()) / clusters / span,
        misses=share,
    )


def _deal(stage: Compute, cycles: Floats, step: float, chip: Chip) -> tuple[Floats, Floats]:
    clusters, assumed = chip.sm_count // stage.ctas, chip.assumed
    if not stage.ordered:
        return (dealing.round_robin if stage.static else dealing.to_first_free)(cycles, clusters)

    def hand_over(size: float) -> float:
        """The sums go out and are waited for, the counter is released, and the next tile reads it."""
        return size / stage.ctas / assumed.l2_write_bytes + 3 * assumed.l2_latency

    owners, size = stage.own_sums or (None, 0)
    turns = dealing.Turns(stage.downwards, step, hand_over(stage.traffic.sums), owners, hand_over(size))
    return dealing.in_turns(cycles, clusters, stage.tiles, turns)
