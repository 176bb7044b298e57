"""Masks that are data. A *pattern* sorts blocks into unseen, partly seen and wholly seen ones, and gives the
bits of one that is partly seen. To add one, write a `Pattern` and list it in `patterns_of`.
"""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, Uint32, cute

from warploom.kernels.common.call import Options, batch_entry
from warploom.kernels.common.mask import bits_between
from warploom.kernels.common.tile import Tile, Tiling
from warploom.kernels.common.tracing import WARP_SIZE, Record, greatest, least, load_ints, quotient, select
from warploom.kernels.spec import CELL, EMPTY_CELL, FIRST_PARTIAL_CELL, FULL_CELL

_FAR = 2**30  # beyond any key


class Area(NamedTuple):
    """The scores of one step. Rows and keys count within their sequence."""

    head: Int32
    first_query: Int32
    last_query: Int32
    first_key: Int32
    last_key: Int32


class Line(NamedTuple):
    """One of a thread's rows of scores: a query, or in a backward a key."""

    head: Int32
    row: Int32  # it may lie past the end


class Pattern(Record):
    def __init__(self, tiling: Tiling, options: Options, tile: Tile) -> None:
        self.tiling, self.options, self.tile = tiling, options, tile
        self.len_q, self.len_k = tiling.own_first(tile.length, tile.other_length)

    def survey(self) -> Any:
        """What `sort` needs to know of the whole tile. For a whole warp."""

    def sort(self, area: Area, survey: Any) -> tuple[Any, Any]:
        """Whether some of the area may be seen, and whether all of it surely is."""
        raise NotImplementedError

    def words(self, lines: Sequence[Line], origin: Int32, offsets: Sequence[int]) -> list[list[Uint32]]:
        """For each line: bit i of word w says if column `origin + 32 w + i` is seen. For a whole warp.

        Only the bits at the thread's `offsets` need be right.
        """
        raise NotImplementedError


def _starts(offsets: Sequence[int]) -> range:
    return range(0, offsets[-1] + 1, WARP_SIZE)


def read_ranges(ranges: cute.Tensor, sequence: Int32, row: Int32) -> list[Int32]:
    """A query's two starts and ends. If it has one range, that counts twice."""
    own = ranges[batch_entry(ranges.shape[0], sequence), row, None, None]
    bounds = [own[which, side] for which in (0, ranges.shape[2] - 1) for side in range(2)]
    return [greatest(least(each, _FAR), 0) for each in bounds]


def summarise(ranges: cute.Tensor, sequence: Int32, first: Int32, last: Int32, rows: int) -> list[Int32]:
    """For each of the two ranges: the keys that some of these queries see, and those that all do.

    It takes a whole warp. There are at most `rows` queries.
    """
    found = []
    for offset in range(0, rows, WARP_SIZE):
        a, b, c, d = read_ranges(ranges, sequence, least(first + offset + cute.arch.lane_idx(), last))
        touch, row = (a < b) & (c < d) & (a <= d) & (c <= b), []
        for start, end in (a, b), (c, d):
            start, end = select(touch, least(a, c), start), select(touch, greatest(b, d), end)
            start, end = select(start < end, start, _FAR), select(start < end, end, 0)
            row += [-start, end, start, -end]  # so that each is a maximum
        found.append(row)
    tops = [cute.arch.warp_redux_sync(reduce(greatest, column), "max") for column in zip(*found, strict=True)]
    return [-top if index % 4 in (0, 3) else top for index, top in enumerate(tops)]


class Ranges(Pattern):
    """Each query sees one or two intervals of the keys. A backward's `prepare` summarises them."""

    def survey(self) -> list[Int32] | None:
        tile, rows = self.tile, self.tiling.tile_rows
        if not self.tiling.by_queries:
            return None
        last = tile.start + least(tile.first_row + rows, tile.span) - 1
        last = select(tile.first_row < tile.length, least(last, tile.start + tile.length - 1), last)
        return summarise(self.options.key_ranges, tile.sequence, tile.start + tile.first_row, last, rows)

    def sort(self, area: Area, survey: list[Int32] | None) -> tuple[Any, Any]:
        if survey is None:
            summaries, rows = self.options.summaries, self.tiling.block_rows
            first = summary_index(summaries, self.tile.sequence, self.tile.other_start, rows)
            survey = load_ints(
                summary(summaries, self.tile.sequence, first + quotient(area.first_query, rows))
            )
        both = survey[:4], survey[4:]
        seen = [(start <= area.last_key) & (area.first_key < end) for start, end, _, _ in both]
        whole = [(start <= area.first_key) & (area.last_key < end) for _, _, start, end in both]
        return seen[0] | seen[1], whole[0] | whole[1]

    def words(self, lines: Sequence[Line], origin: Int32, offsets: Sequence[int]) -> list[list[Uint32]]:
        if self.tiling.by_queries:
            bounds = [self._read(self.tile.start, line.row) for line in lines]
            return [[self._word(own, origin + start) for start in _starts(offsets)] for own in bounds]
        start = self.tile.other_start
        return _by_key(lines, origin, offsets, lambda query, key: self._word(self._read(start, query), key))

    def _read(self, start: Int32, query: Int32) -> list[Int32]:
        return read_ranges(self.options.key_ranges, self.tile.sequence, start + least(query, self.len_q - 1))

    def _word(self, bounds: list[Int32], first_key: Int32) -> Uint32:
        a, b, c, d = (each - first_key for each in bounds)
        return bits_between(a, b) | bits_between(c, d)


def summary_index(summaries: cute.Tensor, sequence: Int32, start: Int32, rows: int) -> Int32:
    """Of a sequence's first block. Packed sequences share one entry, with a block more for each."""
    return quotient(start, rows) + select(summaries.shape[0] == 1, sequence, 0)


def summary(summaries: cute.Tensor, sequence: Int32, index: Int32) -> cute.Tensor:
    pointer = summaries[batch_entry(summaries.shape[0], sequence), index, None].iterator.align(16)
    return cute.make_tensor(pointer, cute.make_layout(8))


def _by_key(
    lines: Sequence[Line], origin: Int32, offsets: Sequence[int], word_of: Callable[[Int32, Int32], Uint32]
) -> list[list[Uint32]]:
    """`Pattern.words` where the lines are keys. `word_of` gives a query's bits from a first key on.

    A lane takes one query against the 32 keys round the warp's, and then the warp transposes the bits.
    """
    queries = [(origin & -WARP_SIZE) + start + cute.arch.lane_idx() for start in _starts(offsets)]
    by_query = [word_of(query, lines[0].row & -WARP_SIZE) for query in queries]
    by_key, shift = list(map(_transposed, by_query)), Uint32(origin & WARP_SIZE - 1)
    return [[cute.arch.shuffle_sync(x, line.row & WARP_SIZE - 1) >> shift for x in by_key] for line in lines]


def _transposed(word: Uint32) -> Uint32:
    """Of the warp's 32 x 32 bits: bit i of lane j becomes bit j of lane i."""
    for step, low in (16, 0x0000FFFF), (8, 0x00FF00FF), (4, 0x0F0F0F0F), (2, 0x33333333), (1, 0x55555555):
        other, is_upper = cute.arch.shuffle_sync_bfly(word, step), cute.arch.lane_idx() & step != 0
        kept = select(is_upper, ~Uint32(low), Uint32(low))
        word = word & kept | select(is_upper, other >> Uint32(step), other << Uint32(step)) & ~kept
    return word


class Cells(Pattern):
    """Any matrix, in square *cells* that are empty, full, or have bits. A block lies within one cell."""

    def _cell(self, head: Int32, query: Int32, key: Int32) -> Int32:
        cells, at = self.options.cells, (self.tile.sequence, head, quotient(query, CELL), quotient(key, CELL))
        return cells[tuple(least(index, extent - 1) for index, extent in zip(at, cells.shape, strict=True))]

    def sort(self, area: Area, survey: None) -> tuple[Any, Any]:
        rows = self.tiling.tile_rows
        spans = self.tiling.own_first(rows if CELL % rows == 0 or rows % CELL == 0 else rows + CELL - 1, 1)
        cells = [
            self._cell(
                area.head,
                least(area.first_query + down, area.last_query),
                least(area.first_key + across, area.last_key),
            )
            for down in range(0, spans[0], CELL)
            for across in range(0, spans[1], CELL)
        ]
        seen, whole = ([cell != EMPTY_CELL for cell in cells], [cell == FULL_CELL for cell in cells])
        return reduce(operator.or_, seen), reduce(operator.and_, whole)

    def words(self, lines: Sequence[Line], origin: Int32, offsets: Sequence[int]) -> list[list[Uint32]]:
        bits, found, first = self.options.bits, [], quotient(origin & CELL - 1, WARP_SIZE)
        for head, row in lines:
            cell = self._cell(head, *self.tiling.own_first(row, origin))
            index = greatest(least(cell - FIRST_PARTIAL_CELL, bits.shape[0] - 1), 0)
            own = bits[index, int(not self.tiling.by_queries), row & CELL - 1, None]
            words = [own[first + start // WARP_SIZE] for start in _starts(offsets)]
            words = [select(cell < FIRST_PARTIAL_CELL, select(cell == FULL_CELL, -1, 0), x) for x in words]
            found.append([Uint32(word) >> Uint32(origin & WARP_SIZE - 1) for word in words])
        return found


class Listed(Pattern):
    """Each query lists its keys. `key_lists.py` has made bits of those, for each row of q as it lies."""

    def __init__(self, tiling: Tiling, options: Options, tile: Tile) -> None:
        super().__init__(tiling, options, tile)
        self._entry = batch_entry(options.listed_bits.shape[0], tile.sequence)
        self._start = tile.start if tiling.by_queries else tile.other_start

    def sort(self, area: Area, survey: None) -> tuple[Any, Any]:
        """A packed sequence's rows need not start at a cell's edge."""
        cells, tiling = self.options.listed_cells[self._entry, None, None], self.tiling
        height, width = tiling.own_first(tiling.tile_rows, tiling.block_rows)
        rows = [
            self._start + least(area.first_query + n, area.last_query)
            for n in range(0, height + CELL - 1, CELL)
        ]
        keys = [least(area.first_key + n, area.last_key) for n in range(0, width, CELL)]
        seen = [cells[quotient(row, CELL), quotient(key, CELL)] != 0 for row in rows for key in keys]
        return reduce(operator.or_, seen), cutlass.Boolean(False)

    def words(self, lines: Sequence[Line], origin: Int32, offsets: Sequence[int]) -> list[list[Uint32]]:
        if not self.tiling.by_queries:
            return _by_key(lines, origin, offsets, self._word)
        shift = Uint32(origin & WARP_SIZE - 1)
        return [
            [self._word(line.row, origin + start) >> shift for start in _starts(offsets)] for line in lines
        ]

    def _word(self, query: Int32, key: Int32) -> Uint32:
        bits, row = self.options.listed_bits, self._start + least(query, self.len_q - 1)
        return Uint32(bits[self._entry, row, least(quotient(key, WARP_SIZE), bits.shape[2] - 1)])


class Draft(Pattern):
    """Which of a sequence's last keys, one for each query, each query sees. It spares longer sequences."""

    @property
    def first_key(self) -> Int32:
        applies = self.len_q <= self.options.draft.shape[1]
        return select(applies, self.len_k + self.tile.dropped - self.len_q, _FAR)

    def sort(self, area: Area, survey: None) -> tuple[Any, Any]:
        return cutlass.Boolean(True), area.last_key < self.first_key

    def words(self, lines: Sequence[Line], origin: Int32, offsets: Sequence[int]) -> list[list[Uint32]]:
        draft, found = self.options.draft, []
        for line in lines:
            own = draft[self.tile.sequence, least(line.row, draft.shape[1] - 1), None]
            found.append([Uint32(0) for _ in _starts(offsets)])
            for offset in offsets:
                key = origin + offset - self.first_key
                is_seen = (key < 0) | (own[greatest(least(key, draft.shape[2] - 1), 0)] != 0)
                found[-1][offset // WARP_SIZE] |= select(is_seen, Uint32(1 << offset % WARP_SIZE), 0)
        return found


def patterns_of(tiling: Tiling, options: Options, tile: Tile) -> list[Pattern]:
    spec = tiling.spec
    wanted = (Ranges, spec.ranges), (Cells, spec.cells), (Listed, spec.indices), (Draft, spec.draft)
    return [kind(tiling, options, tile) for kind, is_wanted in wanted if is_wanted]
