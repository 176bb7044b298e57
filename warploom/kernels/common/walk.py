"""Which blocks a tile visits, in what order, and which of them need a mask.

Every role of a kernel follows the same walk, so none works out a block for itself. A role that only moves
data needs `count`, `block` or `at`, and `place`. The softmax needs `visit` and `mask`.
The walks here follow a band. Another kind of mask is another class with these methods, chosen in `walk_of`.
"""

from typing import Any

import cutlass
from cutlass import Constexpr, Int32, cute

from warploom.kernels.common.call import Options
from warploom.kernels.common.fragment import Fragment
from warploom.kernels.common.mask import Band, Blocks, apply_mask, seen_columns
from warploom.kernels.common.tile import Tile, Tiling
from warploom.kernels.common.tma import Place
from warploom.kernels.common.tracing import Record, greatest, quotient, select


class _BandWalk(Record):
    def __init__(self, tiling: Tiling, options: Options, tile: Tile) -> None:
        spec, self.tiling, self.tile = tiling.spec, tiling, tile
        len_q, len_k = tiling.own_first(tile.length, tile.other_length)
        offset = tile.diagonal(spec) if tiling.by_queries else -tile.diagonal(spec)
        band = Band.of(spec, len_q, len_k, offset, options.left, options.right)
        self.band = band if tiling.by_queries else band.transposed()  # the own side is its rows
        # A spare key scores 0, and its weight would reach dQ. A spare query's results are only dropped.
        blocks = self.band.blocks(tile.first_row, tiling.tile_rows, tiling.block_rows, not tiling.by_queries)
        self.blocks = self._share(blocks)
        self.count = self.blocks.count

    def _share(self, blocks: Blocks) -> Blocks:
        """This split's."""
        return blocks.split(self.tile.split, self.tile.splits) if self.tiling.spec.serving else blocks

    def first_column(self, block: Int32) -> Int32:
        return block * self.tiling.block_rows

    def tile_place(self) -> Place:
        tile, (first, end) = self.tile, seen_columns(self.tiling.spec, self.band.transposed())
        return Place(tile.start, tile.head, tile.sequence, end, first).below(tile.first_row)

    def place(self, block: Int32, head: Int32) -> Place:
        tile, (first, end) = self.tile, seen_columns(self.tiling.spec, self.band)
        return Place(tile.other_start, head, tile.sequence, end, first).below(self.first_column(block))

    def mask(self, scores: Fragment, block: Int32) -> None:
        hide_spare_rows = self.tiling.spec.kind == "backward"
        apply_mask(scores, self.band, self.tile.first_row, self.first_column(block), hide_spare_rows)


class ForwardWalk(_BandWalk):
    """Every block that needs a mask comes first, so that the rest run in a loop with no mask code."""

    def block(self, step: Int32) -> Int32:
        """Downwards, from the band's lower edge round to its top."""
        block = self.blocks.interior_first - 1 - step
        return select(block < self.blocks.first, block + self.count, block)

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
        self._split: Int32 = 0 if tiling.by_queries else tile.split
        self._splits: Int32 = 1 if tiling.by_queries else tile.splits
        super().__init__(tiling, options, tile)

    def _share(self, blocks: Blocks) -> Blocks:
        return blocks.deal(self._heads, self._split, self._splits)

    def at(self, step: Int32) -> tuple[Int32, Int32]:
        """The other side's head and block."""
        return self._dealt_in(self.blocks.end - 1 - step)

    def _dealt_in(self, round_: Int32) -> tuple[Int32, Int32]:
        number = round_ * self._splits + self._split
        block = quotient(number, self._heads)
        return self._first_head + number - block * self._heads, block

    def dq_order(self, block: Int32) -> Int32:
        """How many of the key tiles that see this query block add to its dQ before this one."""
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


def _at_least(count: Int32, skip: int) -> Int32:
    return greatest(count, skip) if skip else count


def walk_of(tiling: Tiling, options: Options, tile: Tile, group: Int32) -> Any:
    """`group` is how many query heads share a key head."""
    if tiling.spec.kind == "forward":
        return ForwardWalk(tiling, options, tile)
    return BackwardWalk(tiling, options, tile, heads=1 if tiling.by_queries else group)
