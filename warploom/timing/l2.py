"""How many of a launch's streamed blocks miss L2, by Che's approximation of a least-recently-used cache.

A line stays for as long as it takes to touch a cache's worth of others.
"""

import numpy as np

from warploom.timing.tiles import Floats, Tiles

_MOST_SAMPLES = 100_000
_SHARPNESS = 4  # a set-associative cache loses some lines before it is full, and keeps some after


def missed_blocks(
    tiles: Tiles, starts: Floats, ends: Floats, downwards: bool, room: float, others: float
) -> tuple[float, float]:
    """Returns the first visits to a block, and the later ones that find it gone.

    The cache has `room` for so many blocks, and the size of `others` more passes through it once.
    """
    stride = int(tiles.steps.sum()) // _MOST_SAMPLES + 1  # every visit to one block in so many is followed
    first = tiles.first + -(tiles.first + tiles.stream) % stride
    counts = np.maximum(-((first - tiles.end) // stride), 0)
    tile = np.repeat(np.arange(len(counts)), counts)
    block = first[tile] + (np.arange(len(tile)) - (counts.cumsum() - counts)[tile]) * stride
    along = (block - tiles.first[tile] + 0.5) / tiles.steps[tile]
    times = starts[tile] + (1 - along if downwards else along) * (ends - starts)[tile]

    lines = tiles.stream[tile] * tiles.end.max() + block
    order = np.lexsort((times, lines))
    gaps = np.sort(np.diff(times[order])[np.diff(lines[order]) == 0])
    firsts = len(lines) - len(gaps)
    # The distinct blocks in a window as long as each gap, on average.
    longer = np.arange(len(gaps))[::-1] + firsts + others / stride
    touched = (gaps.cumsum() + gaps * longer) * stride / ends.max()
    return firsts * stride, float((1 - 1 / (1 + (touched / room) ** _SHARPNESS)).sum()) * stride
