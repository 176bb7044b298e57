"""Which blocks a tile visits, in what order, and which of them need a mask.

Every role of a kernel follows the same walk, so none works out a block for itself. A role that only moves
data needs `count`, `block` or `at`, and `place`. The softmax needs `visit` and `mask`.
A band's walk is worked out from its edges. Under a mask that is data, the scheduler lists the steps.
"""

import operator
from functools import partial, reduce
from typing import Any

import cutlass
from cutlass import Constexpr, Int32, Uint32, cute

from warploom.kernels.common.call import Options, batch_entry
from warploom.kernels.common.fragment import Fragment
from warploom.kernels.common.mask import Band, Blocks, apply_mask, apply_words, bits_between, seen_columns
from warploom.kernels.common.patterns import Area, Line, patterns_of
from warploom.kernels.common.tile import Tile, Tiling
from warploom.kernels.common.tma import Place
from warploom.kernels.common.tracing import (
    WARP_SIZE,
    Record,
    ceil_quotient,
    elements,
    greatest,
    least,
    quotient,
    select,
    variables,
)


class Sight(Record):
    """Which of a tile's scores count."""

    def __init__(self, tiling: Tiling, options: Options, tile: Tile) -> None:
        spec, self.tiling, self.tile = tiling.spec, tiling, tile
        len_q, len_k = tiling.own_first(tile.length, tile.other_length)
        offset = tile.diagonal(spec) if tiling.by_queries else -tile.diagonal(spec)
        band = Band.of(spec, len_q, len_k, offset, options.left, options.right)
        self.band = band if tiling.by_queries else band.transposed()  # the own side is its rows
        self.patterns = patterns_of(tiling, options, tile)

    def first_column(self, block: Int32) -> Int32:
        return block * self.tiling.block_rows

    def mask(self, scores: Fragment, block: Int32, head: Int32, within: Int32 = 0) -> None:
        """`head` is the query head. The scores start `within` the block."""
        hide_spare_rows, first = self.tiling.spec.kind == "backward", self.first_column(block) + within
        if not self.patterns:
            apply_mask(scores, self.band, self.tile.first_row, first, hide_spare_rows)
            return
        rows = [self.tile.first_row + scores.first_row + offset for offset in scores.row_offsets]
        lines = [Line(head + offset, row) for offset, row in zip(scores.head_offsets, rows, strict=True)]
        origin, offsets = first + scores.first_column, list(map(scores.column_offset, range(scores.width)))
        found = [pattern.words(lines, origin, offsets) for pattern in self.patterns]
        for index, row in enumerate(rows):
            end = select(row < self.band.rows, self.band.end_column(row), 0) - origin
            for word in range(len(found[0][index])):
                own = bits_between(self.band.first_column(row) - origin - 32 * word, end - 32 * word)
                found[0][index][word] = reduce(operator.and_, (each[index][word] for each in found), own)
        apply_words(scores, found[0])


class _BandWalk(Sight):
    def __init__(self, tiling: Tiling, options: Options, tile: Tile) -> None:
        super().__init__(tiling, options, tile)
        # A spare key scores 0, and its weight would reach dQ. A spare query's results are only dropped.
        blocks = self.band.blocks(tile.first_row, tiling.tile_rows, tiling.block_rows, not tiling.by_queries)
        self.blocks = self._share(blocks)
        self.count = self.blocks.count

    def _share(self, blocks: Blocks) -> Blocks:
        """This split's."""
        return blocks.split(self.tile.split, self.tile.splits) if self.tiling.spec.serving else blocks

    def tile_place(self) -> Place:
        tile, (first, end) = self.tile, seen_columns(self.tiling.spec, self.band.transposed())
        return Place(tile.start, tile.head, tile.sequence, end, first).below(tile.first_row)

    def place(self, block: Int32, head: Int32) -> Place:
        tile, (first, end) = self.tile, seen_columns(self.tiling.spec, self.band)
        return Place(tile.other_start, head, tile.sequence, end, first).below(self.first_column(block))

    def key_at(self, step: Int32, row: Int32) -> Int32:
        """The key that is gathered into this row of a step's block. It counts if among `seen_keys`."""
        return self.first_column(self.block(step)) + row

    def seen_keys(self) -> tuple[Int32, Int32]:
        return seen_columns(self.tiling.spec, self.band)


class ForwardWalk(_BandWalk):
    """Every block that needs a mask comes first, so that the rest run in a loop with no mask code."""

    def block(self, step: Int32) -> Int32:
        """Downwards, from the band's lower edge round to its top."""
        block = self.blocks.interior_first - 1 - step
        return select(block < self.blocks.first, block + self.count, block)

    def at(self, step: Int32) -> tuple[Int32, Int32]:
        return self.tile.other_head, self.block(step)

    def needs_mask(self, step: Int32) -> Any:
        return self.blocks.edges > step

    @cute.jit
    def visit(self, step: Constexpr, skip: Constexpr = 0) -> None:
        """Call `step(block, masked)` for each block but the first `skip`. `masked` is a constant."""
        edges = self.blocks.edges
        for index in cutlass.range(skip, edges, unroll=1):
            step(self.block(index), True)
        for index in cutlass.range(_at_least(edges, skip), self.count, unroll=1):
            step(self.block(index), False)


class BackwardWalk(_BandWalk):
    """Downwards, with a step for each of `heads` at each block. So a key tile runs just behind the one before
    it at dQ, however much longer that one is.

    The steps are dealt round the splits, so all key tiles give a block's head to the same split.
    """

    def __init__(self, tiling: Tiling, options: Options, tile: Tile, heads: Int32) -> None:
        self._heads, self._first_head = heads, tile.other_head
        is_whole = tiling.by_queries and not tiling.spec.serving
        self._split: Int32 = 0 if is_whole else tile.split
        self._splits: Int32 = 1 if is_whole else tile.splits
        super().__init__(tiling, options, tile)

    def _share(self, blocks: Blocks) -> Blocks:
        own, is_usual = blocks.deal(self._heads, self._split, self._splits), self.tile.has_bases == 0
        return own._replace(interior_end=select(is_usual, own.interior_end, own.interior_first))

    def at(self, step: Int32) -> tuple[Int32, Int32]:
        """The other side's head and block."""
        return self._dealt_in(self.blocks.end - 1 - step)

    def _dealt_in(self, round_: Int32) -> tuple[Int32, Int32]:
        number = round_ * self._splits + self._split
        block = quotient(number, self._heads)
        return self._first_head + number - block * self._heads, block

    @property
    def query_blocks(self) -> Int32:
        """How many blocks of queries, of any head, it meets."""
        tile, rows = self.tile, self.tiling.spec.config.tile_q
        own = ceil_quotient(least(greatest(tile.length - tile.first_row, 0), self.tiling.tile_rows), rows)
        return own if self.tiling.by_queries else self.count

    def query_block(self, index: Int32) -> tuple[Int32, Int32, Int32]:
        """Its head, its sequence's first query, and its number within the sequence."""
        tile = self.tile
        if self.tiling.by_queries:
            return tile.head, tile.start, quotient(tile.first_row, self.tiling.spec.config.tile_q) + index
        head, block = self.at(index)
        return head, tile.other_start, block

    def dq_order(self, step: Int32) -> Int32:
        """How many of the key tiles that see this step's query block add to its dQ before this one."""
        block = self.at(step)[1]
        first_key, rows = self.band.transposed().first_column(self.first_column(block)), self.tiling.tile_rows
        return quotient(self.tile.first_row, rows) - quotient(first_key, rows)

    @cute.jit
    def visit(self, begin_head: Constexpr, step: Constexpr) -> None:
        """Call `step(begin_head(query head), block, masked)` for each block. `masked` is a constant."""
        blocks = Blocks._make(cute.arch.make_warp_uniform(Int32(x)) for x in self.blocks)  # saves registers
        round_ = blocks.end
        # The upper edge and the interior, then the lower edge. So the masked loop exists once.
        for half in cutlass.range(2, unroll=1):
            while round_ > select(half == 0, blocks.interior_end, blocks.first):
                round_ -= 1
                self._take(begin_head, step, round_, True)
            while round_ > blocks.interior_first:
                round_ -= 1
                self._take(begin_head, step, round_, False)

    def _take(self, begin_head: Any, step: Any, round_: Int32, masked: bool) -> None:
        head, block = self._dealt_in(round_)
        step(begin_head(self.tile.head if self.tiling.by_queries else head), block, masked)


class ListedWalk(BackwardWalk):
    """For either pass. It takes those of the band's steps that the patterns let it see, in the same order.

    An entry of the list is a step's round, and in its lowest bit whether it needs a mask.
    """

    def __init__(self, tiling: Tiling, options: Options, tile: Tile, heads: Int32) -> None:
        super().__init__(tiling, options, tile, heads)
        self._list, self.count = options.lists[tile.list, None, None], tile.steps

    def _entry(self, step: Int32) -> Int32:
        return self._list[step, 0]

    def at(self, step: Int32) -> tuple[Int32, Int32]:
        return self._dealt_in(cute.arch.make_warp_uniform(self._entry(step)) >> 1)

    def block(self, step: Int32) -> Int32:
        return self.at(step)[1]

    def needs_mask(self, step: Int32) -> Any:
        return self._entry(step) & 1 != 0

    def dq_order(self, step: Int32) -> Int32:
        return self._list[step, int(self.tiling.waits_for_others)]

    def visit(self, *calls: Any, skip: int = 0) -> None:
        """As the band's walk of the same pass."""
        is_forward = self.tiling.spec.kind == "forward"
        self._visit(partial(self._take_block, *calls) if is_forward else partial(self._take, *calls), skip)

    def _take_block(self, step: Any, round_: Int32, masked: bool) -> None:
        step(self._dealt_in(round_)[1], masked)

    @cute.jit
    def _visit(self, take: Constexpr, skip: Constexpr) -> None:
        """Runs of steps with a mask alternate with runs without. An entry is read a step early."""
        step, entry = Int32(skip), self._entry(skip)
        while step < self.count:
            for masked in cutlass.range_constexpr(1, -1, -1):
                while (step < self.count) & (entry & 1 == masked):
                    round_, step = cute.arch.make_warp_uniform(entry) >> 1, step + 1
                    entry = self._entry(step)
                    take(round_, bool(masked))

    @cute.jit
    def write(self) -> Int32:
        """For the scheduler's warp, where a lane sorts one step at a time. Returns how many there are."""
        rounds, lane, count = self.blocks, cute.arch.lane_idx(), Int32(0)
        surveys = [pattern.survey() for pattern in self.patterns]
        for done in cutlass.range(0, rounds.count, WARP_SIZE, unroll=1):
            round_ = greatest(rounds.end - 1 - done - lane, rounds.first)
            seen, whole = self._sort(self.tile.first_row, round_, surveys)
            seen &= done + lane < rounds.count
            whole &= (round_ >= rounds.interior_first) & (round_ < rounds.interior_end)
            lanes = cute.arch.vote_ballot_sync(seen)
            if seen:
                step = count + Int32(cute.arch.popc(lanes & (1 << lane) - 1))
                self._list[step, 0] = round_ << 1 | select(whole, 0, 1)
                if cutlass.const_expr(self.tiling.waits_for_others):
                    self._list[step, 1] = self._earlier_tiles(round_, surveys)
            count += Int32(cute.arch.popc(lanes))
        cute.arch.sync_warp()
        return count

    def _sort(self, first_row: Int32, round_: Int32, surveys: list[Any]) -> tuple[Any, Any]:
        tiling, (head, block) = self.tiling, self._dealt_in(round_)
        own = first_row, least(first_row + tiling.tile_rows, self.band.rows) - 1
        other = self.first_column(block), least(self.first_column(block + 1), self.band.columns) - 1
        queries, keys = tiling.own_first(own, other)
        area = Area(self.tile.head if tiling.by_queries else head, *queries, *keys)
        seen, whole = zip(
            *(each.sort(area, x) for each, x in zip(self.patterns, surveys, strict=True)), strict=True
        )
        return reduce(operator.and_, seen), reduce(operator.and_, whole)

    @cute.jit
    def _earlier_tiles(self, round_: Int32, surveys: Constexpr) -> Int32:
        """That take the same step."""
        rows, count, block = self.tiling.tile_rows, Int32(0), self._dealt_in(round_)[1]
        first = quotient(self.band.transposed().first_column(self.first_column(block)), rows) * rows
        for first_row in cutlass.range(first, self.tile.first_row, rows, unroll=4):
            count += select(self._sort(first_row, round_, surveys)[0], 1, 0)
        return count


class GatheredWalk(Sight):
    """For a tile that is one query with many heads. Its blocks are runs of that query's list of keys."""

    def __init__(self, tiling: Tiling, options: Options, tile: Tile) -> None:
        super().__init__(tiling, options, tile)
        lists = options.key_indices
        self._list = lists[batch_entry(lists.shape[0], tile.sequence), tile.start + tile.first_row, None]
        count = select(tile.first_row < tile.length, ceil_quotient(lists.shape[2], tiling.block_rows), 0)
        self.blocks = Blocks(0, 0, 0, count).split(tile.split, tile.splits)
        self.count, self._ahead = self.blocks.count, variables(Int32, tiling.block_rows // WARP_SIZE, 0)

    @cute.jit
    def key_at(self, step: Int32, row: Int32) -> Int32:
        key, column = Int32(-1), self.first_column(self.blocks.first + step) + row
        if (step < self.count) & (column < cute.size(self._list)):
            key = self._list[column]
        return key

    def seen_keys(self) -> tuple[Int32, Int32]:
        return self.band.first_column(self.tile.first_row), self.band.end_column(self.tile.first_row)

    def _read_ahead(self, step: Int32) -> None:
        for index in range(cute.size(self._ahead)):
            self._ahead[index] = self.key_at(step, index * WARP_SIZE + cute.arch.lane_idx())

    @cute.jit
    def visit(self, step: Constexpr) -> None:
        """As the band's walk. Each step must call `mask`, and its block is its number."""
        self._read_ahead(0)
        for index in cutlass.range(self.count, unroll=1):
            step(index, True)

    def mask(self, scores: Fragment, block: Int32, head: Int32, within: Int32 = 0) -> None:
        (first, end), origin = self.seen_keys(), scores.first_column
        ballots = [cute.arch.vote_ballot_sync((key >= first) & (key < end)) for key in elements(self._ahead)]
        self._read_ahead(block + 1)
        words = []
        for start in range(0, scores.column_offset(scores.width - 1) + 1, WARP_SIZE):
            word = ballots[0]
            for index, other in enumerate(ballots[1:], 1):
                word = select(origin + start >= index * WARP_SIZE, other, word)
            words.append(Uint32(word) >> Uint32(origin & WARP_SIZE - 1))
        apply_words(scores, [words] * scores.height)


def _at_least(count: Int32, skip: int) -> Int32:
    return greatest(count, skip) if skip else count


def walk_of(tiling: Tiling, options: Options, tile: Tile, group: Int32) -> Any:
    """`group` is how many query heads share a key head."""
    if tiling.spec.gathers:
        return GatheredWalk(tiling, options, tile)
    if tiling.spec.listed:
        return ListedWalk(tiling, options, tile, heads=1 if tiling.by_queries else group)
    if tiling.spec.kind == "forward":
        return ForwardWalk(tiling, options, tile)
    return BackwardWalk(tiling, options, tile, heads=1 if tiling.by_queries else group)
