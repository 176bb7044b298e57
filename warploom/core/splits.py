"""How many SMs share the walk of one tile. The rules read shapes, and never a length on the device."""

import math
from functools import lru_cache

from warploom.core.problem import UNSPLIT, Problem
from warploom.kernels.spec import (
    DECODE_REVISION,
    FAIR_ENOUGH,
    L2_BYTES,
    LEAST_SPLIT_BLOCKS,
    MAX_SPLITS,
    KernelSpec,
)

_GOOD_ENOUGH = 0.85  # of the best share of busy SMs. Preferring few splits is FlashAttention-2's idea.
_MOST_TILES = 2**30
# The backward's are those that choose best by the cycle model. As so many queries more for a tile: its start
# and end, and a partial dK and dV.
_TILE_ROWS, _PARTIAL_ROWS = 192, 192
_LEAST_STEPS = 2  # in a split
_MOST_WAVES = 8  # beyond which a grid is even enough
_TAIL = 0.06  # of the longest tile: how far apart the SMs end when tiles of all lengths go longest first
_LONGEST, _WEIGHTED = 2.5, 1.5  # of a packed batch's mean length: its longest, and that of an average token


def split_count(spec: KernelSpec, problem: Problem, sm_count: int) -> int:
    """A serving forward's bound. It is 1 wherever no length could split, which saves the merge's launch."""
    if spec.revision < DECODE_REVISION:
        return _exact_splits(spec, problem, sm_count)
    lists = problem.key_indices if spec.gathers else None
    blocks = -(-(problem.key_rows if lists is None else lists.shape[-1]) // spec.config.tile_k)
    if spec.decode:
        return 1 if blocks == 1 or problem.splits == UNSPLIT else problem.splits or _MOST_TILES
    *_, rows, heads, _ = problem.q.shape
    tiles = -(-rows // spec.positions) * heads // spec.pack  # of a sequence that is not packed
    if problem.q.ndim == 4 and tiles * spec.config.ctas * FAIR_ENOUGH > sm_count:
        return 1
    return max(min(problem.splits or MAX_SPLITS, blocks // LEAST_SPLIT_BLOCKS), 1)


def _exact_splits(spec: KernelSpec, problem: Problem, sm_count: int) -> int:
    """An older bundle's kernels split every tile alike."""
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
    counts = range(1, max(min(key_blocks // LEAST_SPLIT_BLOCKS, sm_count), 1) + 1)
    waves = [tiles * count / sm_count for count in counts]
    busy = [each / math.ceil(each) for each in waves]
    enough = _GOOD_ENOUGH * max(busy)
    return next(count for count, share in zip(counts, busy, strict=True) if share >= enough)


def backward_splits(spec: KernelSpec, problem: Problem, sm_count: int) -> int:
    shapes = problem.q.shape, problem.k.shape
    return best_backward_splits(spec, problem.batch, *shapes, problem.left, problem.right, sm_count)


@lru_cache(maxsize=1024)
def best_backward_splits(
    spec: KernelSpec,
    batch: int,
    q: tuple[int, ...],
    k: tuple[int, ...],
    left: int | None,
    right: int | None,
    sm_count: int,
) -> int:
    """The count with the least estimated time. `q` and `k` are shapes."""
    tile_q, tile_k, _, _, ctas = spec.config
    clusters, group = max(sm_count // ctas, 1), q[-2] // k[-2]
    len_q, len_k = (math.prod(shape[:-2]) / batch for shape in (q, k))
    tiles = batch * k[-2] * (len_k / tile_k + 0.5 if len(k) == 3 else math.ceil(len_k / tile_k))
    longest, mean = _queries_seen(len_q, len_k, q[-3], tile_k, left, right)
    steps = math.ceil(longest / tile_q) * group

    # The key tiles of one head all stream the same queries, which should fit in L2. For that, the partial
    # results may take as much memory as dQ's accumulator does.
    streamed = mean * (1 if right is None else 2) * group * spec.streamed_bytes
    fewest = max(min(math.ceil(streamed / L2_BYTES), int(group * len_q / (2 * len_k)), clusters), 1)

    def time(splits: int) -> float:
        extra, waves = _TILE_ROWS + _PARTIAL_ROWS * (splits > 1), tiles * splits / clusters
        part = math.ceil(steps / splits) * tile_q + extra
        if mean == longest:
            return math.ceil(waves) * part
        even = waves * (mean * group / splits + extra) + _TAIL * part
        return max(part, even, math.ceil(waves) * (tile_q + extra))  # some SM has so many tiles

    most = min(math.ceil(_MOST_WAVES * clusters / tiles), steps // _LEAST_STEPS, clusters)
    return min(range(fewest, max(most, fewest) + 1), key=time)


def _queries_seen(
    len_q: float, len_k: float, rows: int, tile_k: int, left: int | None, right: int | None
) -> tuple[float, float]:
    """By the longest key tile, and by the mean one. The lengths are means, and no sequence exceeds `rows`."""
    longest, usual = (min(len_q * factor, rows) for factor in (_LONGEST, _WEIGHTED))
    mean = usual if right is None else usual * (1 - min(len_q / len_k, 1) / 2)
    reach = math.inf if left is None or right is None else left + right + tile_k
    return min(longest, reach), min(mean, reach)
