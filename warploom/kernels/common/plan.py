"""The planner: a one-CTA kernel that turns a ragged batch's lengths into a list of tiles.

The plan has an entry for each tile of a kernel's own side, so that finding one takes one load and no search.
Sequences whose other side is longest come first. Every row is in some tile: rows that no sequence uses must
be written too.

A plan is rows of 8 ints. Row 0 holds the count of claimed tiles (`counter.py`) and the number of entries.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Int32, cute
from cutlass.memory.smem import SmemAllocator

from warploom.kernels.common.call import Call
from warploom.kernels.common.tile import Tiling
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
    warp_index,
)
from warploom.kernels.spec import PLAN_ENTRY_INTS

_WARPS = 16
_CLASSES = WARP_SIZE  # of cost, one for each power of two


class Side(NamedTuple):
    """The tensors are None in a dense kernel. In a ragged one, an empty tensor stands for an absent one."""

    offsets: cute.Tensor | None
    used: cute.Tensor | None
    rows: Int32  # of the tensor, in each entry of its batch axis


class Entry(NamedTuple):
    """A sequence. All its tiles have the same entry."""

    sequence: Int32
    first_entry: Int32
    start: Int32
    length: Int32
    span: Int32  # rows up to the next sequence, used or not
    other_start: Int32
    other_length: Int32
    ordinal: Int32  # its place in memory: 0 is the gap before the first sequence


class Plan(Record):
    def __init__(self, ints: cute.Tensor) -> None:
        rows = quotient(cute.size(ints), PLAN_ENTRY_INTS)
        self._rows = cute.make_tensor(ints.iterator, cute.make_layout((PLAN_ENTRY_INTS, rows)))

    @property
    def entries(self) -> Int32:
        return self._rows[1, 0]

    def reset(self, entries: Int32) -> None:
        self._rows[0, 0], self._rows[1, 0] = Int32(0), Int32(entries)

    def read(self, index: Int32) -> Entry:
        return Entry(*load_ints(self._rows[None, index + 1]))

    def write(self, index: Int32, entry: Entry) -> None:
        store_ints(entry, self._rows[None, index + 1])


def load_ints(source: cute.Tensor) -> list[Int32]:
    values = cute.make_rmem_tensor(cute.size(source), Int32)
    cute.autovec_copy(source, values)
    return elements(values)


def store_ints(ints: tuple[Any, ...], target: cute.Tensor) -> None:
    values = variables(Int32, cute.size(target), 0)
    for index, value in enumerate(ints):
        values[index] = Int32(value)
    cute.autovec_copy(values, target)


def _scan(value: Int32, combine: Any) -> Int32:
    """Inclusive, over the lanes. 0 must change nothing."""
    for step in range(WARP_SIZE.bit_length() - 1):
        below = cute.arch.shuffle_sync_up(value, 1 << step, mask_and_clamp=0)
        value = combine(value, select(cute.arch.lane_idx() >= 1 << step, below, 0))
    return value


class _Sequences(Record):
    """Reads one side's sequences, 32 at a time, and clamps bad lengths as the reference path does.

    Ordinal 0 and ordinal `batch + 1` are the gaps before and after the sequences.
    """

    def __init__(self, side: Side, batch: Int32) -> None:
        self.side, self.batch = side, batch
        self.varlen = cute.size(side.offsets) > 0
        self.reached = variables(Int32, 1, 0)  # the largest offset so far

    @cute.jit
    def raw_end(self, ordinal: Int32) -> Int32:
        end = self.side.rows
        if self.varlen & (ordinal <= self.batch):
            end = greatest(least(self.side.offsets[ordinal], end), 0)
        return end

    @cute.jit
    def step(self, ordinal: Int32) -> tuple[Int32, Int32, Int32]:
        """The start, the used length and the span."""
        end = greatest(_scan(self.raw_end(ordinal), greatest), self.reached[0])
        before = cute.arch.shuffle_sync_up(end, 1, mask_and_clamp=0)
        start = select(self.varlen, select(cute.arch.lane_idx() == 0, self.reached[0], before), 0)
        self.reached[0] = cute.arch.shuffle_sync(end, WARP_SIZE - 1)
        real = (ordinal >= 1) & (ordinal <= self.batch)
        span = select(self.varlen | real, end - start, 0)
        length = select(real, span, 0)
        if real & (cute.size(self.side.used) > 0):
            length = greatest(least(self.side.used[ordinal - 1], span), 0)
        return start, length, span


class _Planner(Record):
    """A counting sort. Each warp takes a run of sequences, and reads it once to count and once to place."""

    def __init__(self, own: Side, other: Side, batch: Int32, plan: Plan, tile: int) -> None:
        smem = SmemAllocator()
        self.sides, self.batch, self.plan, self.tile = (
            (_Sequences(own, batch), _Sequences(other, batch)),
            batch,
            plan,
            tile,
        )
        self.highest = smem.allocate_tensor(Int32, cute.make_layout((_WARPS, 2)))
        self.counts = smem.allocate_tensor(Int32, cute.make_layout(_CLASSES))
        self.warp, self.lane = warp_index(), cute.arch.lane_idx()
        run = ceil_quotient(batch + 2, _WARPS * WARP_SIZE) * WARP_SIZE
        self.first, self.end = self.warp * run, least((self.warp + 1) * run, batch + 2)

    @cute.jit
    def find_highest_offsets(self) -> None:
        for side in cutlass.range_constexpr(2):
            highest = Int32(0)
            for first in cutlass.range(self.first, self.end, WARP_SIZE, unroll=1):
                highest = greatest(highest, self.sides[side].raw_end(first + self.lane))
            highest = cute.arch.warp_redux_sync(highest, "max")
            if self.lane == 0:
                self.highest[self.warp, side] = highest

    @cute.jit
    def read(self, place: Constexpr) -> None:
        for side in cutlass.range_constexpr(2):
            earlier = select(self.lane < self.warp, self.highest[self.lane & _WARPS - 1, side], 0)
            self.sides[side].reached[0] = cute.arch.warp_redux_sync(earlier, "max")
        for first in cutlass.range(self.first, self.end, WARP_SIZE, unroll=1):
            ordinal = first + self.lane
            start, length, span = self.sides[0].step(ordinal)
            other_start, other_length, _ = self.sides[1].step(ordinal)
            blocks = ceil_quotient(span, self.tile)
            if blocks > 0:
                cost_class = least(cute.arch.clz(select(length > 0, other_length, 0)), _CLASSES - 1)
                first_entry = cute.arch.atomic_add(self.counts.iterator + cost_class, blocks, scope="cta")
                if cutlass.const_expr(place):
                    sequence = greatest(least(ordinal, self.batch) - 1, 0)
                    entry = Entry(
                        sequence, first_entry, start, length, span, other_start, other_length, ordinal
                    )
                    for block in cutlass.range(blocks, unroll=1):
                        self.plan.write(first_entry + block, entry)

    @cute.jit
    def run(self) -> None:
        if self.warp == 0:
            self.counts[self.lane] = Int32(0)
        self.find_highest_offsets()
        cute.arch.sync_threads()
        self.read(place=False)
        cute.arch.sync_threads()
        if self.warp == 0:
            count = self.counts[self.lane]
            end = _scan(count, lambda a, b: a + b)
            self.counts[self.lane] = end - count
            if self.lane == _CLASSES - 1:
                self.plan.reset(end)
        cute.arch.sync_threads()
        self.read(place=True)


@cute.kernel
def plan_blocks(queries: Side, keys: Side, batch: Int32, plans: Any, tilings: Constexpr) -> None:
    """A CTA for each plan."""
    cute.arch.griddepcontrol_launch_dependents()
    for index in cutlass.range_constexpr(len(tilings)):
        own, other = tilings[index].own_first(queries, keys)
        planner = _Planner(own, other, batch, Plan(plans[index]), tilings[index].tile_rows)
        if cute.arch.block_idx()[0] == index:
            planner.run()


def launch_planner(call: Call, plans: Mapping[Tiling, cute.Tensor], stream: CUstream) -> None:
    """A dense batch needs none."""
    if call.q_offsets is not None:
        plan_blocks(*_sides(call), call.batch, tuple(plans.values()), tuple(plans)).launch(
            grid=[len(plans), 1, 1], block=[_WARPS * WARP_SIZE, 1, 1], stream=stream
        )


def _sides(call: Call) -> tuple[Side, Side]:
    table = call.serving and call.serving.page_table
    keys = call.k.shape[0] if table is None else call.k.shape[0] * table.shape[1]
    return Side(call.q_offsets, call.q_used, call.q.shape[0]), Side(call.k_offsets, call.k_used, keys)
