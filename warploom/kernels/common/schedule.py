"""The persistent scheduler: one warp claims tiles, and hands each to the CTA's other roles.

Tiles go out longest first, within sections of heads whose streamed tensors fit in L2 together. Both ideas
are FlashAttention-3's.
"""

from typing import Any, NamedTuple

import cutlass
from cutlass import Constexpr, Int32, cute

from warploom.kernels.common.call import Call, Options
from warploom.kernels.common.channel import Channel
from warploom.kernels.common.mask import Band, Blocks, Integer, diagonal_offset, seen_columns
from warploom.kernels.common.plan import Entry, Plan, load_ints, store_ints
from warploom.kernels.common.softmax import Logits
from warploom.kernels.common.tma import Place
from warploom.kernels.common.tracing import at_caller, ceil_quotient, greatest, least, quotient, select
from warploom.kernels.spec import KernelSpec

_L2_BYTES = 32 * 2**20  # of an H100's 50 MB: the rest is for the tensors that pass through once
_SLOT_INTS = 12


class Work(NamedTuple):
    """The sizes of a launch. The *own* side is the one that is cut into tiles."""

    batch: Int32
    heads: Int32  # of the own side. When serving, each split of each pack counts as a head.
    group: Int32  # query heads for each key head
    rows: Int32
    other_rows: Int32
    plan: cute.Tensor | None
    splits: Int32 | None

    @staticmethod
    def of(spec: KernelSpec, call: Call, plan: cute.Tensor | None) -> "Work":
        own, other = (call.q, call.k) if spec.kind == "forward" else (call.k, call.q)
        heads, group = own.shape[2], quotient(call.q.shape[2], call.k.shape[2])
        splits = call.serving.splits if spec.serving else None
        if spec.serving:
            heads, group = (quotient(count, spec.pack) * splits for count in (heads, group))
        return Work(call.batch, heads, group, own.shape[0], other.shape[0], plan, splits)

    def other_heads(self, spec: KernelSpec) -> Int32:
        """How many of the other side's heads a tile meets."""
        return 1 if spec.kind == "forward" else self.group

    def grid(self, spec: KernelSpec, sm_count: Int32) -> list[Any]:
        blocks = (
            cute.size(self.plan) if spec.ragged else self.batch * ceil_quotient(self.rows, own_tile(spec))
        )
        clusters = greatest(quotient(sm_count, spec.config.ctas), 1)
        return [
            least(least(blocks, clusters) * least(self.heads, clusters), clusters) * spec.config.ctas,
            1,
            1,
        ]


class Tile(NamedTuple):
    """A block of the own side's rows, for one head. The other fields are those of its sequence's `Entry`."""

    first_row: Int32  # negative when no tile is left
    head: Int32  # the first, if heads are packed
    other_head: Int32  # the key head, or the first of the query heads
    sequence: Int32
    start: Int32
    length: Int32
    span: Int32
    other_start: Int32
    other_length: Int32
    split: Int32 = 0  # which share of the keys it takes
    splits: Int32 = 1

    @property
    def exists(self) -> Any:
        return self.first_row >= 0

    def own_place(self, spec: KernelSpec, options: Options) -> Place:
        first, end = seen_columns(spec, self.band(spec, options).transposed())
        return Place(self.start, self.head, self.sequence, end, first).below(self.first_row)

    def result_place(self, row: Int32) -> Place:
        """Results also cover the unused rows after the sequence."""
        row = self.first_row + row
        return Place(self.start + row, self.head, self.sequence, self.span - row)

    def other_place(self, spec: KernelSpec, options: Options, row: Int32, head: Int32) -> Place:
        first, end = seen_columns(spec, self.band(spec, options))
        return Place(self.other_start, head, self.sequence, end, first).below(row)

    def band(self, spec: KernelSpec, options: Any) -> Band:
        """With the own side as rows."""
        if spec.kind == "forward":
            return Band.of(spec, self.length, self.other_length, options.left, options.right)
        return Band.of(spec, self.other_length, self.length, options.left, options.right).transposed()

    def corner_distance(self, spec: KernelSpec, first_column: Int32) -> Int32:
        """How far this column lies past the diagonal, in the tile's first row."""
        return first_column - self.first_row - diagonal_offset(spec, self.length, self.other_length)


def key_blocks(spec: KernelSpec, options: Options, tile: Tile) -> Blocks:
    blocks = tile.band(spec, options).blocks(tile.first_row, spec.positions, spec.config.tile_k)
    return blocks.share(tile.split, tile.splits) if spec.serving else blocks


def own_tile(spec: KernelSpec) -> int:
    return spec.positions if spec.kind == "forward" else spec.config.tile_k


def other_tile(spec: KernelSpec) -> int:
    return spec.config.tile_k if spec.kind == "forward" else spec.config.tile_q


def section_heads(spec: KernelSpec, other_length: Integer, group: Integer) -> Integer:
    """How many of the own side's heads share L2."""
    if spec.kind == "forward":
        key_heads = quotient(_L2_BYTES // (2 * (spec.qk_dim + spec.v_dim)), greatest(other_length, 1))
        # Short keys and a large group would take the product past 32 bits.
        return greatest(least(key_heads, quotient(2**30, group)), 1) * group
    # The backward streams Q, dO and the fp32 sums of dQ, for each query head.
    rows = quotient(_L2_BYTES // (6 * spec.qk_dim + 2 * spec.v_dim), group)
    return greatest(quotient(rows, greatest(other_length, 1)), 1)


def order(
    spec: KernelSpec, index: Integer, blocks: Integer, heads: Integer, section: Integer
) -> tuple[Any, Any]:
    """The block and head of the `index`th tile. If causal, late queries and early keys cost most."""
    section = least(section, heads)
    first_head = quotient(index, section * blocks) * section
    index, width = index - first_head * blocks, least(section, heads - first_head)
    rank = quotient(index, width)
    return blocks - 1 - rank if spec.kind == "forward" else rank, first_head + index - rank * width


class Scheduler(Channel):
    def __init__(self, smem: Any, spec: KernelSpec, work: Work, consumer_warps: int) -> None:
        super().__init__(smem, stages=1, consumer_warps=consumer_warps)
        self.spec, self.work = spec, work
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

    @cute.jit
    def run(self) -> None:
        """The scheduler's role, for one warp."""
        spec, work = self.spec, self.work
        # A deterministic backward waits for earlier tiles, so only a CTA that is running may own one.
        starts_with_own = spec.kind == "forward"
        if cutlass.const_expr(spec.ragged or not starts_with_own):
            cute.arch.griddepcontrol_wait()
        blocks = (
            Plan(work.plan).entries if spec.ragged else work.batch * ceil_quotient(work.rows, own_tile(spec))
        )
        own, stride = self.place_in_grid()
        index = own if starts_with_own else self.claim()
        while index < blocks * work.heads:
            self._post(self._locate(index))  # the slot is free at the start
            self.acquire()
            if cutlass.const_expr(spec.static_schedule):
                index += stride
            else:
                index = self.claim() + stride * int(starts_with_own)
        self._post((-1,))

    def place_in_grid(self) -> tuple[Int32, Int32]:
        return cute.arch.block_idx()[0], cute.arch.grid_dim()[0]

    @cute.jit
    def claim(self) -> Int32:
        if cutlass.const_expr(self.spec.kind == "forward" and not self.spec.ragged):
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
        spec, work = self.spec, self.work
        if spec.ragged:
            entry, heads = Plan(work.plan).read(quotient(index, work.heads)), work.heads
        else:  # one long sequence of heads
            entry, heads = (
                Entry(0, 0, 0, work.rows, work.rows, 0, work.other_rows, 0),
                work.batch * work.heads,
            )
        blocks, section = (
            ceil_quotient(entry.span, own_tile(spec)),
            section_heads(spec, entry.other_length, work.group),
        )
        block, head = order(spec, index - entry.first_entry * heads, blocks, heads, section)
        sequence = entry.sequence if spec.ragged else quotient(head, work.heads)
        head = head if spec.ragged else head - sequence * work.heads
        other_head = quotient(head, work.group) if spec.kind == "forward" else head * work.group
        rows = entry.start, entry.length, entry.span, entry.other_start, entry.other_length
        tile = Tile(block * own_tile(spec), head, other_head, sequence, *rows)
        if not spec.serving:
            return tile
        pack = quotient(head, work.splits)
        return tile._replace(head=pack * spec.pack, split=head - pack * work.splits, splits=work.splits)


def query_blocks(spec: KernelSpec, options: Options, tile: Tile) -> Blocks:
    """Every role walks these downwards. Then a key tile runs just behind the one whose turn comes before."""
    tile_q, tile_k = spec.config.tile_q, spec.config.tile_k
    return tile.band(spec, options).blocks(tile.first_row, tile_k, tile_q, hide_spare_rows=True)


def other_blocks(spec: KernelSpec, options: Options, tile: Tile) -> Blocks:
    return (key_blocks if spec.kind == "forward" else query_blocks)(spec, options, tile)


@cute.jit
def visit_query_blocks(blocks: Blocks, tile: Tile, group: Int32, logits: Logits, step: Constexpr) -> None:
    """Call `step(block, slope, masked)` for each head and block. The interior loop has no mask code."""
    # For each head: the upper edge and the interior, then the lower edge. So the masked loop exists once.
    for half in cutlass.range(2 * group, unroll=1):
        slope, upper = logits.slope(tile.sequence, tile.other_head + quotient(half, 2)), half & 1 == 0
        top = select(upper, blocks.end, blocks.interior_first)
        bottom = select(upper, blocks.interior_end, blocks.first)
        for index in cutlass.range(top - bottom, unroll=1):
            step(top - 1 - index, slope, True)
        for index in cutlass.range(select(upper, bottom - blocks.interior_first, 0), unroll=1):
            step(bottom - 1 - index, slope, False)
