"""How a precise backward sums each query's rounded dS, by which `finish` corrects dQ.

A main loop calls `put` with each part of a block's dS, `acquire` before it stages that, and then `publish`.
With a derivative in the chain, what counts is the rounded dS less its `Derivative.rest`.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from cutlass import Float32, Int32, cute

from warploom.kernels.common import warp_mma
from warploom.kernels.common.call import element_type
from warploom.kernels.common.channel import Channel
from warploom.kernels.common.fragment import Fragment
from warploom.kernels.common.softmax import combine_all
from warploom.kernels.common.tma import TileShape
from warploom.kernels.common.tracing import WARP_SIZE, Record, elements, quotient, select, variables
from warploom.kernels.spec import KernelSpec

Panels = Callable[[Int32, int], cute.Pointer]  # where a buffer has a CTA's dS for the nth 64 queries

_PANEL = 64  # queries


class RowSums(Record):
    """Stands in where dQ is not corrected, and compiles to nothing."""

    def initialise(self) -> None: ...
    def acquire(self) -> None: ...
    def publish(self) -> None: ...

    def put(self, d_scores: Fragment, rest: Fragment | None, like: Fragment) -> None:
        """dS is not yet rounded, and lies where `like` does."""

    def add_to(self, sums: cute.Pointer) -> None:
        """For the warp of `dq_reduce`: take a block's, and add them to these."""


def add_atomically(target: cute.Pointer, value: Float32, wanted: Any = True) -> None:
    cute.arch.inline_ptx(
        "{ .reg .pred wanted; setp.ne.b32 wanted, {$r2}, 0;"
        " @wanted red.relaxed.gpu.global.add.f32 [{$r0}], {$r1}; }",
        read_only_args=[target.toint(), value, Int32(wanted)],
    )


def _terms(spec: KernelSpec, d_scores: Fragment, rest: Fragment | None) -> Fragment:
    terms, rounded = d_scores.clone(), d_scores.rounded(element_type(spec)).load().to(Float32)
    terms.values.store(rounded if rest is None else rounded - rest.values.load())
    return terms


class StagedSums(RowSums):
    """One warp multiplies the dS that is staged for dQ by a column of ones.

    dS alternates between two buffers. So the channel of the partial dQ, which is made from it, guards it too.
    """

    def __init__(self, spec: KernelSpec, panels: Panels, partials: Channel) -> None:
        self._spec, self._panels, self._partials, self._buffer = (
            spec,
            panels,
            partials,
            variables(Int32, 1, 0),
        )

    def add_to(self, sums: cute.Pointer) -> None:
        self._partials.wait()
        _add_panels(self._spec, partial(self._panels, self._buffer[0]), sums)
        self._buffer[0] ^= 1


class GuardedSums(Channel, RowSums):
    """The same where dS has one buffer, which then needs barriers of its own."""

    def __init__(self, smem: Any, spec: KernelSpec, panels: Panels, warps: int) -> None:
        super().__init__(smem, 1, consumer_warps=1, producer_warps=warps)
        self._spec, self._panels = spec, panels

    def add_to(self, sums: cute.Pointer) -> None:
        self.wait()
        _add_panels(self._spec, partial(self._panels, 0), sums)
        self.release()


class ReadingSums(GuardedSums):
    """The same as one more reader of dS's own channel, so that no main loop waits twice."""

    def __init__(self, smem: Any, spec: KernelSpec, panels: Panels, warps: int, staged: Channel) -> None:
        super().__init__(smem, spec, panels, warps)
        self._staged = staged
        staged.add_consumer()

    def acquire(self) -> None: ...

    def release(self, after_loads: bool = False) -> None:
        self.arrive(self._staged.empty)
        self.advance()


def _add_panels(spec: KernelSpec, panels: Callable[[int], cute.Pointer], sums: cute.Pointer) -> None:
    """Four lanes get the sums of the same two of each 16 queries, and each keeps those of one 16."""
    shape, lane = TileShape(spec.config.tile_k // spec.config.ctas, _PANEL, _PANEL), cute.arch.lane_idx()
    for panel in range(spec.config.tile_q // _PANEL):
        first, kept = shape.address(panels(panel), (lane & 7) + (lane >> 4) * 8, lane & 8), [Float32(0)] * 2
        for index, query in enumerate(range(0, _PANEL, warp_mma.DEPTH)):
            found = _sum_keys(spec, shape, shape.step_along_row(first, query, 0))
            kept = [select(lane & 3 == index, *pair) for pair in zip(found, kept, strict=True)]
        for half, total in enumerate(kept):
            add_atomically(
                sums + (panel * _PANEL + (lane & 3) * warp_mma.DEPTH + half * 8 + (lane >> 2)), total
            )
    cute.arch.sync_warp()  # before one lane frees the buffer


def _sum_keys(spec: KernelSpec, shape: TileShape, address: Int32) -> tuple[Float32, Float32]:
    offsets = (2 * shape.offset(key, 0) for key in range(0, shape.rows, warp_mma.DEPTH))
    return warp_mma.sum_rows((warp_mma.load_matrices(address, True, x) for x in offsets), element_type(spec))


class WarpSums(Channel, RowSums):
    """Each warp sums over its own keys by shuffles, and one warp then adds those sums in a fixed order."""

    def __init__(self, smem: Any, spec: KernelSpec, warps: int) -> None:
        super().__init__(smem, 1, consumer_warps=1, producer_warps=warps)
        layout = cute.make_layout((spec.config.tile_q, spec.row_sum_room // (2 * spec.config.tile_q)))
        self._spec, self._sums = spec, smem.allocate_tensor(Float32, layout)

    def put(self, d_scores: Fragment, rest: Fragment | None, like: Fragment) -> None:
        terms, lane, first = _terms(self._spec, d_scores, rest), cute.arch.lane_idx(), like.first_column
        sums = [
            combine_all([terms[row, column] for row in range(like.height)], operator.add, 1)
            for column in range(like.width)
        ]
        bit = WARP_SIZE // 2
        while bit >= like.lanes:  # each lane keeps half of its columns, and gives away the others
            half, is_upper = len(sums) // 2, lane & bit != 0
            sums = [_traded(pair, is_upper, bit) for pair in zip(sums[:half], sums[half:], strict=True)]
            first, bit = first + select(is_upper, like.column_offset(half), 0), bit // 2
        warp = quotient(like.first_row, WARP_SIZE // like.lanes * like.height) & self._sums.shape[1] - 1
        self.acquire()
        for column, total in enumerate(sums):
            self._sums[first + like.column_offset(column), warp] = total

    def add_to(self, sums: cute.Pointer) -> None:
        self.wait()
        for first in range(0, self._spec.config.tile_q, WARP_SIZE):
            query = first + cute.arch.lane_idx()
            add_atomically(sums + query, combine_all(elements(self._sums[query, None]), operator.add))
        self.release(after_loads=True)


def _traded(pair: Sequence[Float32], is_upper: Any, bit: int) -> Float32:
    kept, given = select(is_upper, pair[1], pair[0]), select(is_upper, pair[0], pair[1])
    return kept + cute.arch.shuffle_sync_bfly(given, offset=bit)


class OwnSums(RowSums):
    """Where a tile's rows are queries, each thread sums its own."""

    def __init__(self, spec: KernelSpec, rows: int) -> None:
        self._spec, self.totals = spec, variables(Float32, rows, 0.0)

    def put(self, d_scores: Fragment, rest: Fragment | None, like: Fragment) -> None:
        terms = _terms(self._spec, d_scores, rest)
        for row in range(terms.height):
            self.totals[row] += combine_all(elements(terms.row(row)), operator.add)


def sums_by_keys(spec: KernelSpec, smem: Any, warps: int, from_staged: Callable[[], RowSums]) -> RowSums:
    """`warps` make dS."""
    if not spec.corrects_dq:
        return RowSums()
    return WarpSums(smem, spec, warps) if spec.row_sum_room else from_staged()
