"""Deals a launch's tiles to the clusters of SMs, and says when each starts and ends."""

import heapq
from typing import NamedTuple

import numpy as np

from warploom.timing.tiles import Floats, Ints, Tiles


class Turns(NamedTuple):
    """Tiles add to a block's sum in the order in which they were dealt, as in a deterministic backward."""

    downwards: bool
    step: float  # cycles
    hand_over: float  # from one tile's turn at a block to the next tile's
    # If the tiles of several streams also take turns at their own side's sums: which those are for each tile,
    # and the cycles of a turn.
    own_sums: Ints | None = None
    own_hand_over: float = 0


def round_robin(cycles: Floats, clusters: int) -> tuple[Floats, Floats]:
    waves = np.pad(cycles, (0, -len(cycles) % clusters)).reshape(-1, clusters)
    ends = waves.cumsum(0).ravel()[: len(cycles)]
    return ends - cycles, ends


def to_first_free(cycles: Floats, clusters: int) -> tuple[Floats, Floats]:
    """What the hardware does with CTAs, and a persistent kernel that claims a tile as it ends the last."""
    free = [0.0] * clusters
    starts = np.array([heapq.heapreplace(free, free[0] + each) for each in cycles.tolist()])
    return starts, starts + cycles


def in_turns(cycles: Floats, clusters: int, tiles: Tiles, turns: Turns) -> tuple[Floats, Floats]:
    free, starts, ends = [0.0] * clusters, [], []
    opens = np.zeros((tiles.stream.max() + 1, tiles.end.max()))  # when each block can next be added to
    ramp = np.arange(-tiles.steps.max(), 0) * turns.step
    owners = np.arange(len(cycles)) if turns.own_sums is None else turns.own_sums
    own_opens: dict[int, float] = {}
    for cost, first, end, _, stream, own in zip(
        *map(np.ndarray.tolist, (cycles, *tiles, owners)), strict=True
    ):
        starts.append(free[0])
        finish = free[0] + cost
        if end > first:
            visited = opens[stream, first:end][:: -1 if turns.downwards else 1]
            unhindered = finish + ramp[-visited.size :]
            delays = np.maximum.accumulate(np.maximum(visited - unhindered, 0))
            visited[:] = unhindered + delays + turns.hand_over
            finish += float(delays[-1])
        finish = max(finish, own_opens.get(own, 0))
        own_opens[own] = finish + turns.own_hand_over
        ends.append(finish)
        heapq.heapreplace(free, finish)
    return np.array(starts), np.array(ends)
