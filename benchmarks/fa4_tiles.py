"""The tiles of FlashAttention-4 4.0.0b43, in the order in which its schedulers hand them out."""

import itertools
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from warploom.harness.workload import Workload
from warploom.timing.tiles import Tiles

_SECTION_BYTES = 50 * 2**20
_MOST_VARLEN_SECTION = 16


class Layout(NamedTuple):
    """How a configuration cuts up a call. Queries are counted in rows: `pack` of them for each position."""

    kind: str
    tile: int  # rows, or keys, of a cluster
    block: int
    ctas: int
    pack: int
    loop: int  # packs that a tile takes one after another
    reversed: bool  # a head's last tile goes first
    sections: bool  # heads that fit in L2 together go side by side
    one_section: bool

    @classmethod
    def of(cls, kind: str, config: Any, call: Workload) -> "Layout":
        ctas, group = 1 + config.use_2cta_instrs, call.heads[0] // call.heads[1]
        if kind == "backward":
            loop = group // config.pack_factor if config.head_loop else 1
            sizes = config.tile_n * ctas, config.tile_m, ctas, config.pack_factor, loop
            return cls(kind, *sizes, config.spt, call.deterministic, False)
        left, right = call.band
        # Hopper's dense forward keeps the grid's own order under a window.
        longest_first = right is not None and (left is None or call.packed or config.device_capacity > 9)
        sections = longest_first or (config.use_clc_scheduler and not call.packed)
        if config.use_clc_scheduler and ctas > 1:
            sections = False
        sizes = config.tile_m * config.q_stage * ctas, config.tile_n, ctas, group if config.pack_gqa else 1, 1
        return cls(kind, *sizes, longest_first, sections, config.lpt_global)


def tiles_of(layout: Layout, call: Workload) -> Tiles:
    return Tiles(*_in_order(layout, call)[:-1])


def positions_of(layout: Layout, call: Workload) -> np.ndarray:
    """Which of its head's tiles each one is."""
    return _in_order(layout, call)[-1]


def _in_order(layout: Layout, call: Workload) -> list[np.ndarray]:
    heads = call.heads[0] // (layout.pack * layout.loop)  # that have tiles of their own
    runs = [(each, 1) for each in call.lengths] if call.packed else Counter(call.lengths).items()
    blocks = {lengths: _blocks(layout, call, *lengths) for lengths in set(call.lengths)}
    parts, first_head = [], 0
    for lengths, batch in runs:
        first, end, edges = blocks[lengths]
        width = _section(layout, call, *lengths) if layout.sections else 1
        tile, head = np.indices((len(first), batch * heads)).reshape(2, -1)
        order = np.lexsort((head, -tile if layout.reversed else tile, head // width))
        tile, head = tile[order], first_head + head[order]
        stream = head * call.heads[1] // heads if layout.kind == "forward" else head
        parts.append((*(each[tile] * layout.loop for each in (first, end, edges)), stream, tile))
        first_head += batch * heads
    return list(map(np.concatenate, zip(*parts, strict=True)))


def _section(layout: Layout, call: Workload, len_q: int, len_k: int) -> int:
    if layout.one_section:
        return call.heads[0] * len(call.lengths)
    size = 2 * sum(call.dims) * len_k
    if layout.kind == "backward":
        size = (2 * sum(call.dims) + 4 * call.dims[0]) * len_q * layout.pack * layout.loop
    width = 1 << max(_SECTION_BYTES // size, 1).bit_length() - 1
    return min(width, _MOST_VARLEN_SECTION) if call.packed else width


def _blocks(layout: Layout, call: Workload, len_q: int, len_k: int) -> tuple[np.ndarray, ...]:
    """For each tile of one head: its first block, the end of its blocks, and how many are edges."""
    (left, right), pack, offset = call.band, layout.pack, len_k - len_q
    left, right = (len_q + len_k if side is None else side for side in (left, right))
    if layout.kind == "forward":
        rows = np.arange(0, len_q * pack, layout.tile)
        top, bottom = rows // pack, (np.minimum(rows + layout.tile, len_q * pack) - 1) // pack
        lower, upper, columns, unit = offset - left, offset + right + 1, len_k, 1
    else:
        top = np.arange(0, len_k, layout.tile)
        bottom = np.minimum(top + layout.tile, len_k) - 1
        lower, upper, columns, unit = -offset - right, left - offset + 1, len_q, pack
    low, high_top, inner_low, high = (
        np.clip(row + side, 0, columns) * unit
        for row, side in itertools.product((top, bottom), (lower, upper))
    )
    first = low // layout.block
    end = np.maximum(-(-high // layout.block), first)
    interior = np.maximum(high_top // layout.block + -inner_low // layout.block, 0)
    return first, end, end - first - interior
