"""How many SMs share the keys of one tile of queries. The rule reads shapes, and never a length."""

import math
from functools import lru_cache

from warploom.core.problem import Problem
from warploom.kernels.spec import KernelSpec

_LEAST_BLOCKS = 4  # of keys in a split, so that its start and its partial result stay a small cost
_GOOD_ENOUGH = 0.85  # of the best share of busy SMs. Preferring few splits is FlashAttention-2's idea.
_MOST_TILES = 2**30


def split_count(spec: KernelSpec, problem: Problem, sm_count: int) -> int:
    *_, rows, heads, _ = problem.q.shape
    blocks = -(-rows // spec.positions)
    blocks = blocks * problem.batch if problem.q.ndim == 4 else max(blocks, problem.batch)
    tiles = blocks * heads // spec.pack
    if problem.splits:
        return max(min(problem.splits, _MOST_TILES // (2 * tiles)), 1)
    keys = problem.key_rows if problem.left is None else min(problem.key_rows, problem.left + rows)
    return best_splits(tiles, -(-keys // spec.config.tile_k), sm_count)


@lru_cache(maxsize=1024)
def best_splits(tiles: int, key_blocks: int, sm_count: int) -> int:
    """The fewest that keep the SMs nearly as busy as any count would."""
    if tiles >= _GOOD_ENOUGH * sm_count:
        return 1
    counts = range(1, max(min(key_blocks // _LEAST_BLOCKS, sm_count), 1) + 1)
    waves = [tiles * count / sm_count for count in counts]
    busy = [each / math.ceil(each) for each in waves]
    enough = _GOOD_ENOUGH * max(busy)
    return next(count for count, share in zip(counts, busy, strict=True) if share >= enough)
