"""The persistent scheduler: one warp claims tiles, and hands each to the CTA's other roles.

Tiles go out longest first, within sections of heads whose streamed tensors fit in L2 together. Both ideas
are FlashAttention-3's.
"""

from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, cute

from warploom.kernels.abi import MOST_DROPPED
from warploom.kernels.common.call import Call, Options, optional
from warploom.kernels.common.channel import Channel
from warploom.kernels.common.mask import Integer
from warploom.kernels.common.plan import Entry, Plan, load_ints, store_ints
from warploom.kernels.common.tile import Tile, Tiling
from warploom.kernels.common.tracing import at_caller, ceil_quotient, greatest, least, quotient
from warploom.kernels.common.walk import walk_of

_L2_BYTES = 32 * 2**20  # of an H100's 50 MB: the rest is for the tensors that pass through once
_SLOT_INTS = 4 * -(-len(Tile._fields) // 4)  # whole vectors


class Work(NamedTuple):
    """What a launch's tiles and their walks follow from."""

    options: Options
    batch: Int32
    heads: Int32  # of the own side. When serving, each split of each pack of heads counts as one.
    group: Int32  # query heads for each key head
    rows: Int32
    other_rows: Int32
    plan: cute.Tensor | None
    splits: Int32 | None = None
    dropped: cute.Tensor | None = None

    @staticmethod
    def of(tiling: Tiling, call: Call, plan: cute.Tensor | None) -> "Work":
        (own, other), serving = tiling.own_first(call.q, call.k), call.serving
        heads, group = own.shape[2], quotient(call.q.shape[2], call.k.shape[2])
        work = Work(call.options, call.batch, heads, group, own.shape[0], other.shape[0], plan)
        if serving is None:
            return work
        heads, group = (quotient(count, tiling.spec.pack) * serving.splits for count in (heads, group))
        return work._replace(heads=heads, group=group, splits=serving.splits, dropped=serving.dropped)

    def launch_options(self, tiling: Tiling, sm_count: Int32, threads: int) -> dict[str, Any]:
        """For a persistent kernel, whose start may overlap the planner."""
        spec, ctas = tiling.spec, tiling.spec.config.ctas
        tiles = (
            cute.size(self.plan) if spec.ragged else self.batch * ceil_quotient(self.rows, tiling.tile_rows)
        )
        clusters = greatest(quotient(sm_count, ctas), 1)
        clusters = least(least(tiles, clusters) * least(self.heads, clusters), clusters)
        return {
            "grid": [clusters * ctas, 1, 1],
            "block": [threads, 1, 1],
            "cluster": [ctas, 1, 1] if ctas > 1 else None,
            "min_blocks_per_mp": 1,
            "use_pdl": not tiling.is_static,
        }


def section_heads(tiling: Tiling, other_length: Integer, group: Integer) -> Integer:
    """How many of the own side's heads share L2."""
    spec = tiling.spec
    if tiling.by_queries:
        key_heads = quotient(_L2_BYTES // (2 * (spec.qk_dim + spec.v_dim)), greatest(other_length, 1))
        # Short keys and a large group would take the product past 32 bits.
        return greatest(least(key_heads, quotient(2**30, group)), 1) * group
    # A key tile streams Q, dO and the fp32 sums of dQ, for each query head.
    rows = quotient(_L2_BYTES // (6 * spec.qk_dim + 2 * spec.v_dim), group)
    return greatest(quotient(rows, greatest(other_length, 1)), 1)


def order(
    tiling: Tiling, index: Integer, blocks: Integer, heads: Integer, section: Integer
) -> tuple[Any, Any]:
    """The block and head of the `index`th tile. If causal, late queries and early keys cost most."""
    section = least(section, heads)
    first_head = quotient(index, section * blocks) * section
    index, width = index - first_head * blocks, least(section, heads - first_head)
    rank = quotient(index, width)
    return blocks - 1 - rank if tiling.by_queries else rank, first_head + index - rank * width


class Scheduler(Channel):
    def __init__(self, smem: Any, tiling: Tiling, work: Work, consumer_warps: int) -> None:
        super().__init__(smem, stages=1, consumer_warps=consumer_warps)
        self.spec, self.tiling, self.work = tiling.spec, tiling, work
        self._slot = smem.allocate_tensor(Int32, cute.make_layout(_SLOT_INTS), byte_alignment=16)

    @at_caller
    def next(self) -> Tile:
        self.wait()
        tile = Tile(*load_ints(self._slot)[: len(Tile._fields)])
        self.release(after_loads=True)
        if self.spec.ragged:
            return tile
        rows, other_rows = self.work.rows, self.work.other_rows
        return tile._replace(
            start=Int32(0), length=rows, span=rows, other_start=Int32(0), other_length=other_rows
        )

    def walk(self, tile: Tile) -> Any:
        return walk_of(self.tiling, self.work.options, tile, self.work.group)

    @cute.jit
    def run(self) -> None:
        """The scheduler's role, for one warp."""
        spec, tiling, work = self.spec, self.tiling, self.work
        # A deterministic backward waits for earlier tiles, so only a CTA that is running may own one.
        starts_with_own = tiling.by_queries
        if cutlass.const_expr(spec.ragged or not starts_with_own):
            cute.arch.griddepcontrol_wait()
        blocks = (
            Plan(work.plan).entries
            if spec.ragged
            else work.batch * ceil_quotient(work.rows, tiling.tile_rows)
        )
        own, stride = self.place_in_grid()
        index = own if starts_with_own else self.claim()
        while index < blocks * work.heads:
            self._post(self._locate(index))  # the slot is free at the start
            self.acquire()
            if cutlass.const_expr(tiling.is_static):
                index += stride
            else:
                index = self.claim() + stride * int(starts_with_own)
        self._post((-1,))

    def place_in_grid(self) -> tuple[Int32, Int32]:
        return cute.arch.block_idx()[0], cute.arch.grid_dim()[0]

    @cute.jit
    def claim(self) -> Int32:
        if cutlass.const_expr(self.tiling.by_queries and not self.spec.ragged):
            cute.arch.griddepcontrol_wait()  # only now: the first tile needs nothing from the planner
        index = Int32(0)
        if cute.arch.lane_idx() == 0:
            index = cute.arch.atomic_add(Plan(self.work.plan).counter, Int32(1), sem="relaxed", scope="gpu")
        return cute.arch.shuffle_sync(index, 0)

    def _post(self, ints: tuple[Any, ...]) -> None:
        with cute.arch.elect_one():
            store_ints(ints, self._slot)
        self.publish(after_stores=False)

    def _locate(self, index: Int32) -> Tile:
        spec, tiling, work = self.spec, self.tiling, self.work
        if spec.ragged:
            entry, heads = Plan(work.plan).read(quotient(index, work.heads)), work.heads
        else:  # one long sequence of heads
            entry, heads = (
                Entry(0, 0, 0, work.rows, work.rows, 0, work.other_rows, 0),
                work.batch * work.heads,
            )
        blocks, section = (
            ceil_quotient(entry.span, tiling.tile_rows),
            section_heads(tiling, entry.other_length, work.group),
        )
        block, head = order(tiling, index - entry.first_entry * heads, blocks, heads, section)
        sequence = entry.sequence if spec.ragged else quotient(head, work.heads)
        head = head if spec.ragged else head - sequence * work.heads
        other_head = quotient(head, work.group) if tiling.by_queries else head * work.group
        rows = entry.start, entry.length, entry.span, entry.other_start, entry.other_length
        tile = Tile(block * tiling.tile_rows, head, other_head, sequence, *rows)
        if not spec.serving:
            return tile
        pack = quotient(head, work.splits)
        dropped = greatest(least(optional(work.dropped, sequence, 0), MOST_DROPPED), 0)
        split = head - pack * work.splits
        return tile._replace(head=pack * spec.pack, split=split, splits=work.splits, dropped=dropped)
