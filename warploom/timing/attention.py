"""The modelled time of an attention pass that is too large to emulate, from three small ones."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from warploom.emulator.launch import Launch
from warploom.timing import work
from warploom.timing.chips import Chip
from warploom.timing.simulation import simulate

# Runs one pass of one head, traced on one SM, for a batch size and two lengths.
Probe = Callable[[int, int, int], Sequence[Launch]]

_LONGEST_WHOLE = 768


class Shape(NamedTuple):
    kind: str  # forward or backward
    length: int  # of queries and of keys
    causal: bool = False
    left: int | None = None  # of a causal window

    def useful_flops(self, qk_dim: int, v_dim: int) -> float:
        """Of one head."""
        scores = work.visible_scores(self.length, self.length, self.left, 0 if self.causal else None)
        return work.useful_flops(self.kind, scores, qk_dim, v_dim)


def seconds(probe: Probe, shape: Shape, tile_q: int, tile_k: int, chip: Chip) -> float:
    """For one head, on a chip that has many more to do. The tiles are those of a whole cluster."""
    if min(shape.length, 1.5 * (shape.left or shape.length)) <= _LONGEST_WHOLE:
        length = min(shape.length, _LONGEST_WHOLE)
        one, three = (_cost(probe(batch, length, length), chip) for batch in (1, 3))
        return float(sum(three) - sum(one)) / 2 * shape.length / length
    if shape.kind == "forward":
        probes = [
            (tiles * tile_q, (-(-2 * tile_q // tile_k) + more) * tile_k)
            for tiles, more in ((1, 2), (2, 2), (2, 8))
        ]
    else:
        probes = [(length, length) for length in ((512, 768, 1024) if tile_k > 128 else (256, 512, 768))]
    costs = [_cost(probe(1, *lengths), chip) for lengths in probes]
    # A launch, each tile and each block of a tile have a cost of their own.
    counts = [(1, *_tiles_and_blocks(shape, *lengths, tile_q, tile_k)) for lengths in probes]
    _, *each = np.linalg.solve(np.array(counts, float), [main for main, _ in costs])
    around = costs[-1][1] * shape.length / probes[-1][0]
    return float(np.dot(each, _tiles_and_blocks(shape, shape.length, shape.length, tile_q, tile_k))) + around


def _cost(launches: Sequence[Launch], chip: Chip) -> tuple[float, float]:
    """The chip's seconds in the kernels with MMAs, and in the others, which only move memory."""
    cycles = sum(simulate(each, chip).cycles * np.prod(each.cluster) for each in launches if each.mma_flops)
    moved = sum(each.global_bytes_read + each.global_bytes_written for each in launches if not each.mma_flops)
    return float(cycles) / (chip.hertz * chip.sm_count), moved / chip.memory_bytes_per_second


def _tiles_and_blocks(shape: Shape, len_q: int, len_k: int, tile_q: int, tile_k: int) -> tuple[int, int]:
    rows, keys = np.arange(0, len_q, tile_q)[:, None], np.arange(0, len_k, tile_k)
    last_key = np.minimum(rows + tile_q, len_q) - 1 + len_k - len_q
    visited = keys <= (last_key if shape.causal else last_key + len_q)
    if shape.left is not None:
        visited &= keys + tile_k > rows + len_k - len_q - shape.left
    return visited.shape[shape.kind == "backward"], int(visited.sum())
