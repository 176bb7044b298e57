"""How the planner cuts a sequence into tiles. For serving it also splits their keys, by the real lengths.

A tile is split if it would last longer than an SM's fair part of the whole call, as in FlashAttention-3. With
large heads a split costs more, so there the count is the one whose waves of splits would end soonest.
"""

import operator
from typing import Any, NamedTuple

import cutlass
from cutlass import Float32, Int32, cute

from warploom.kernels.common.call import Call
from warploom.kernels.common.partials import Partials
from warploom.kernels.common.sequences import Entry, Sequences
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
    thread_index,
    variables,
)
from warploom.kernels.spec import (
    FAIR_ENOUGH,
    LEAST_SPLIT_BLOCKS,
    MAX_SPLITS,
    SLOTS_FOR_EACH_SM,
    KernelSpec,
)

_SPLIT_BITS = MAX_SPLITS.bit_length()
_LARGE_SPLIT_COST = 4  # in blocks: its start, and the writing and merging of its result


class SplitRule(NamedTuple):
    most_splits: Int32
    most_queries: Int32  # a sequence with no more than these is left to the decode kernel
    heads: Int32
    left: Int32
    partials: cute.Tensor
    listed: Int32 | None  # keys in each query's list, if the kernel gathers those

    @staticmethod
    def of(call: Call) -> "SplitRule":
        serving, options = call.serving, call.options
        gathers = options.key_indices is not None and options.listed_bits is None
        return SplitRule(
            serving.splits,
            serving.most_queries,
            call.q.shape[2],
            options.left,
            serving.partials,
            options.key_indices.shape[2] if gathers else None,
        )


def splits_of(entry: Entry) -> tuple[Int32, Int32]:
    """Their count, and the sequence's first slot. A serving plan keeps both in the ordinal's place."""
    return entry.ordinal & (1 << _SPLIT_BITS) - 1, entry.ordinal >> _SPLIT_BITS


def count_splits(spec: KernelSpec, blocks: Any, total: Any, clusters: Any, most: Any) -> Any:
    """For a tile that visits so many of the call's `total` blocks. The values may be traced or plain."""

    def share(waves: int) -> Any:
        """The half keeps an even share from rounding down, and is too little to overdraw the slots."""
        return blocks * (waves * clusters + 0.5) / total

    def bounded(wanted: Any) -> Any:
        return greatest(least(least(wanted, quotient(blocks, LEAST_SPLIT_BLOCKS)), most), 1)

    def time(splits: Any) -> Any:
        """In blocks, if all of the call's tiles were like this one."""
        waves = ceil_quotient(_truncate(splits * tiles + 0.5), greatest(clusters, 1))
        return waves * (ceil_quotient(blocks, splits) + _LARGE_SPLIT_COST)

    if not spec.is_large:
        whole = share(SLOTS_FOR_EACH_SM)
        return bounded(select(whole > FAIR_ENOUGH * SLOTS_FOR_EACH_SM, _truncate(whole), 1))
    best, tiles = 1, total / greatest(blocks, 1)
    for waves in range(1, spec.slots_for_each_sm + 1):
        splits = bounded(_truncate(share(waves)))
        best = select(time(splits) < time(best), splits, best)
    return best


def _truncate(value: Any) -> Any:
    return int(value) if isinstance(value, float) else Int32(value)


class Unsplit(Record):
    def __init__(self, tiling: Tiling) -> None:
        self._tiling = tiling

    def weigh(self, sequences: Sequences) -> None:
        """For all warps, before any `cut`."""

    def cut(self, entry: Entry) -> tuple[Int32, Int32]:
        """How many entries of the plan the sequence gets, and the other side's rows for each."""
        return ceil_quotient(entry.span, self._tiling.tile_rows), entry.other_length

    def with_slots(self, entry: Entry) -> Entry:
        return entry


class Splitter(Record):
    """Each sequence gets its share of the slots, rounded down, so they never run out."""

    def __init__(self, smem: Any, tiling: Tiling, rule: SplitRule, warps: int) -> None:
        self._tiling, self._rule, self._warps = tiling, rule, warps
        self._heads, self._partials = quotient(rule.heads, tiling.spec.pack), Partials(rule.partials)
        self._sums = smem.allocate_tensor(Float32, cute.make_layout(warps))
        self._slots_taken = smem.allocate_tensor(Int32, cute.make_layout(1))
        self._total = variables(Float32, 1, 0.0)  # blocks of keys that all tiles visit

    def _size(self, entry: Entry) -> tuple[Int32, Int32]:
        """A head's tiles, and the blocks that one visits at most."""
        tiling, keys = self._tiling, select(entry.length > 0, entry.other_length, 0)
        if tiling.spec.gathers:
            keys = select(entry.length > 0, self._rule.listed, 0)
        elif tiling.spec.mask == "window":
            keys = least(keys, self._rule.left + tiling.tile_rows)
        tiles = select(entry.length > self._rule.most_queries, ceil_quotient(entry.span, tiling.tile_rows), 0)
        return tiles, ceil_quotient(keys, tiling.block_rows)

    def _add(self, entry: Entry) -> None:
        tiles, blocks = self._size(entry)
        self._total[0] += Float32(tiles) * Float32(blocks) * Float32(self._heads)

    @cute.jit
    def weigh(self, sequences: Sequences) -> None:
        if thread_index() == 0:
            self._slots_taken[0] = Int32(0)
        for slot in cutlass.range(thread_index(), self._partials.slots, self._warps * WARP_SIZE, unroll=1):
            self._partials.ask_for(slot, ())
        if self._rule.most_splits > 1:
            sequences.visit_own_run(self._add)
            total = cute.arch.warp_reduction(self._total[0], operator.add)
            if cute.arch.lane_idx() == 0:
                self._sums[sequences.warp] = total
            cute.arch.sync_threads()
            self._total[0] = sum(elements(self._sums))  # in a fixed order, so that the splits repeat

    def _splits(self, blocks: Int32) -> Int32:
        spec, total = self._tiling.spec, cute.arch.fmax(self._total[0], 1.0)
        clusters = quotient(self._partials.slots, spec.slots_for_each_sm)
        return count_splits(spec, blocks, total, clusters, self._rule.most_splits)

    def cut(self, entry: Entry) -> tuple[Int32, Int32]:
        tiles, blocks = self._size(entry)
        return tiles * self._splits(blocks), quotient(entry.other_length, self._splits(blocks))

    def with_slots(self, entry: Entry) -> Entry:
        tiles, blocks = self._size(entry)
        splits = self._splits(blocks)
        slots = select(splits > 1, tiles * splits * self._heads, 0)
        first = cute.arch.atomic_add(self._slots_taken.iterator, slots, scope="cta")
        return entry._replace(ordinal=first << _SPLIT_BITS | splits)
