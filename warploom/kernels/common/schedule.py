"""The persistent scheduler: one warp claims tiles, and hands each to the CTA's other roles.

It claims a tile once every role has let go of the one before. The loader does that only near its walk's end,
so that each tile goes to the CTA that will be free first.
"""

from typing import Any

import cutlass
from cutlass import Int32, cute

from warploom.kernels.common.channel import Channel
from warploom.kernels.common.counter import Counter
from warploom.kernels.common.order import Work
from warploom.kernels.common.partials import Merge, Partials
from warploom.kernels.common.plan import Plan
from warploom.kernels.common.sequences import dropped_keys
from warploom.kernels.common.tile import Tile, Tiling
from warploom.kernels.common.tracing import (
    WARP_SIZE,
    at_caller,
    greatest,
    least,
    load_ints,
    quotient,
    store_ints,
    variables,
)
from warploom.kernels.common.walk import BackwardWalk, walk_of
from warploom.kernels.spec import round_up

CLAIM_AHEAD = 2  # blocks that the loader has left, which hide a claim's two trips to L2


class Scheduler(Channel):
    def __init__(self, smem: Any, tiling: Tiling, work: Work, consumer_warps: int) -> None:
        super().__init__(smem, stages=1, consumer_warps=consumer_warps)
        self.spec, self.tiling, self.work = tiling.spec, tiling, work
        last = "list" if self.spec.listed else "slot" if self.spec.serving else "dropped"
        self._fields = Tile._fields.index(last if work.blocks is None else "has_bases") + 1
        # A list takes longer to make, and far longer with each step's turn at dQ.
        self._ahead = CLAIM_AHEAD * (1 if not self.spec.listed else 8 if tiling.waits_for_others else 2)
        self._posted = variables(Int32, 1, 0)
        self._slot = smem.allocate_tensor(
            Int32, cute.make_layout(round_up(self._fields, 4)), byte_alignment=16
        )

    @at_caller
    def next(self, keep: bool = False) -> Tile:
        """With `keep`, the next tile is not claimed until `progress` says that this one is nearly loaded."""
        self.wait()
        tile, work = Tile(*load_ints(self._slot)[: self._fields]), self.work
        cute.arch.sync_warp()  # all lanes have read the slot
        if not keep:
            self.release()
        if self.spec.serving:
            return tile
        tile = tile._replace(splits=Int32(1) if work.splits is None else work.splits)
        if self.spec.ragged:
            return tile
        return tile._replace(
            start=Int32(0),
            length=work.rows,
            span=work.rows,
            other_start=Int32(0),
            other_length=work.other_rows,
        )

    @cute.jit
    def progress(self, done: Int32, steps: Int32) -> None:
        """For the role that keeps tiles: call it once with each `done` from 0 to `steps`."""
        if greatest(steps - self._ahead, 0) == done:
            self.release()

    def walk(self, tile: Tile) -> Any:
        return walk_of(self.tiling, self.work.options, tile, self.work.group)

    @cute.jit
    def run(self) -> None:
        """The scheduler's role, for one warp."""
        spec, tiling, work = self.spec, self.tiling, self.work
        if cutlass.const_expr(tiling.is_dependent):
            cute.arch.griddepcontrol_wait()
        tiles = work.heads * (Plan(work.plan).entries if spec.ragged else work.dense_blocks(tiling))
        index, clusters = self.place_in_grid()
        # The first wave is dealt, unless a tile may wait for another: then only a running CTA may own one.
        dealt = 0 if tiling.waits_for_others else clusters
        claims = tiles - dealt + clusters  # each cluster's last one fails
        if cutlass.const_expr(tiling.waits_for_others):
            self.open_counter()
            index = self.claim(claims)
        while index < tiles:
            self._post(self._locate(index, clusters))  # the slot is free at the start
            if index < dealt:
                self.open_counter()
            self.acquire()
            index = dealt + self.claim(claims)
        self._post((-1,))
        cute.arch.griddepcontrol_launch_dependents()  # no sooner, or their CTAs would sit on spare SMs

    def place_in_grid(self) -> tuple[Int32, Int32]:
        return cute.arch.block_idx()[0], cute.arch.grid_dim()[0]

    @cute.jit
    def open_counter(self) -> None:
        if cutlass.const_expr(not self.spec.ragged):
            if cute.arch.lane_idx() == 0:
                Counter(self.work.plan).open()
            cute.arch.sync_warp()

    @cute.jit
    def claim(self, claims: Int32) -> Int32:
        counter, index = Counter(self.work.plan), Int32(0)
        if cute.arch.lane_idx() == 0:
            index = counter.claim() if self.spec.ragged else counter.claim_and_close(claims)
        return cute.arch.shuffle_sync(index, 0)

    def _post(self, ints: tuple[Any, ...]) -> None:
        with cute.arch.elect_one():
            store_ints(ints[: self._fields], self._slot)
        self.publish(after_stores=False)

    def _locate(self, index: Int32, clusters: Int32) -> Tile:
        work = self.work
        entry = Plan(work.plan).read(quotient(index, work.heads)) if self.spec.ragged else None
        tile = work.tile(self.tiling, index, clusters, entry)
        if self.spec.serving:
            self._ask_for_merge(tile)
            tile = tile._replace(dropped=dropped_keys(work.dropped, tile.sequence))
        if work.blocks is not None:
            tile = tile._replace(has_bases=self._find_bases(tile))
        if not self.spec.listed:
            return tile
        # Every role has taken the last tile, and so has done with the list of the one before that.
        self._posted[0] ^= 1
        tile = tile._replace(list=2 * cute.arch.block_idx()[0] + self._posted[0])
        return tile._replace(steps=self.walk(tile).write())

    @cute.jit
    def _find_bases(self, tile: Tile) -> Int32:
        """Whether any block of queries that the tile meets is `marked`."""
        walk, marks = BackwardWalk(self.tiling, self.work.options, tile, self.work.group), Int32(0)
        for step in cutlass.range(cute.arch.lane_idx(), walk.query_blocks, WARP_SIZE, unroll=4):
            head, start, block = walk.query_block(step)
            number = self.work.blocks.first(self.spec, tile.sequence, start) + block
            marks |= self.work.blocks.scratch.statistics[head, number, 0].bitcast(Int32)
        return Int32(cute.arch.vote_any_sync(marks & 1 != 0))

    @cute.jit
    def _ask_for_merge(self, tile: Tile) -> None:
        leads = cute.arch.block_idx()[0] & self.spec.config.ctas - 1 == 0
        if (tile.splits > 1) & leads & (cute.arch.lane_idx() == 0):
            rows = least(tile.span - tile.first_row, self.spec.positions) * self.spec.pack
            place = tile.sequence, tile.start + tile.first_row, tile.head, 0, rows
            merge = Merge(tile.splits, tile.split, tile.slot - tile.split, *place)
            Partials(self.work.partials).ask_for(tile.slot, merge)
        cute.arch.sync_warp()
