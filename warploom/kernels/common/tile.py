"""A kernel's unit of work.

A kernel cuts one side of the attention matrix, its *own*, into *tiles*: queries in the forward, and keys in
most backwards. A tile stays on one SM while *blocks* of the other side stream past it.
"""

from typing import Any, NamedTuple

from cutlass import Int32

from warploom.kernels.common.tma import Place
from warploom.kernels.common.tracing import Record
from warploom.kernels.spec import KernelSpec


class Tiling(Record):
    def __init__(self, spec: KernelSpec, by_queries: bool, tile_rows: int, block_rows: int) -> None:
        self.spec, self.by_queries, self.tile_rows, self.block_rows = spec, by_queries, tile_rows, block_rows
        self.is_dependent = spec.ragged or not by_queries  # on a planner, or on `prepare`
        self.waits_for_others = spec.deterministic and not by_queries and not spec.dq_apart  # at dQ

    @staticmethod
    def of(spec: KernelSpec) -> "Tiling":
        if spec.kind == "forward":
            return Tiling(spec, True, spec.positions, spec.config.tile_k)
        return Tiling(spec, False, spec.config.tile_k, spec.config.tile_q)

    def own_first(self, of_queries: Any, of_keys: Any) -> tuple[Any, Any]:
        """The own side's, then the other's. It also turns such a pair back."""
        return (of_queries, of_keys) if self.by_queries else (of_keys, of_queries)


class Tile(NamedTuple):
    """Some of the own side's rows, for one head. `start` to `other_length` are its sequence's `Entry`."""

    first_row: Int32  # negative when no tile is left
    head: Int32  # with `pack_gqa`, the first of them
    other_head: Int32  # the key head, or the first of the query heads
    sequence: Int32
    start: Int32
    length: Int32
    span: Int32
    other_start: Int32
    other_length: Int32
    split: Int32 = 0  # which part of the walk it takes
    splits: Int32 = 1
    dropped: Int32 = 0  # for serving: keys past the end of the cache
    slot: Int32 = 0  # for serving: where a split leaves its result
    steps: Int32 = 0  # for a listed walk
    list: Int32 = 0  # which one holds them
    has_bases: Int32 = 0  # in a precise backward: some query has a huge logit, so all steps count as masked

    @property
    def exists(self) -> Any:
        return self.first_row >= 0

    def diagonal(self, spec: KernelSpec) -> Int32:
        """The column of the other side at which row 0 stands."""
        if not spec.bottom_right:
            return 0
        return self.other_length - self.length + (self.dropped if spec.serving else 0)

    def result_place(self, row: Int32) -> Place:
        """Results also cover the unused rows after the sequence."""
        return Place(self.start, self.head, self.sequence, self.span).below(self.first_row + row)
