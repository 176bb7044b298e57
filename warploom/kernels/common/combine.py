"""Merges the results of a forward whose keys were split, as in Flash-Decoding (Dao et al., 2023).

A tile has a CTA here for each of its splits, so the work of merging is spread as the work before it was.
"""

import math

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, cute

from warploom.kernels.common.call import Call, batch_entry, run_of
from warploom.kernels.common.epilogue import store_run
from warploom.kernels.common.f32x2 import exp2
from warploom.kernels.common.partials import Merge, Partials
from warploom.kernels.common.scores import LOG2_E
from warploom.kernels.common.softmax import LN_2, LOWEST, combine_all
from warploom.kernels.common.tracing import WARP_SIZE, Record, least, quotient, select, variables, warp_index
from warploom.kernels.spec import SLOTS_FOR_EACH_SM, KernelSpec

_RUN = 4  # columns for each thread
_WARPS, _ROWS = 16, 128  # a taller tile gets more CTAs
_AT_ONCE = 4  # splits that a thread loads together
_MOST_TEAM = 8  # lanes that share a run, when it has many splits


class _Mean(Record):
    """Of a run of columns, with each split weighted by the exponential of its LSE."""

    def __init__(self) -> None:
        self.top, self.total = variables(Float32, 1, LOWEST), variables(Float32, 1, 0.0)
        self.sum = variables(Float32, _RUN, 0.0)

    def raise_top(self, lse: Float32) -> None:
        top = cute.arch.fmax(self.top[0], lse)
        correction = exp2((self.top[0] - top) * LOG2_E)
        self.top[0], self.total[0] = top, self.total[0] * correction
        self.sum.store(self.sum.load() * correction)

    def add(self, partials: Partials, slots: list[Int32], end: Int32, row: Int32, column: Int32) -> None:
        """Slots from `end` on do not count."""
        inside = [least(slot, end - 1) for slot in slots]
        runs = [run_of(partials.out(slot, row), column, _RUN).load() for slot in inside]
        lses = [partials.lse(slot, row)[0] for slot in inside]
        self.raise_top(combine_all(lses, cute.arch.fmax))
        for slot, lse, values in zip(slots, lses, runs, strict=True):
            weight = exp2((select(slot < end, lse, -math.inf) - self.top[0]) * LOG2_E)
            self.sum.store(self.sum.load() + values * weight)
            self.total[0] += weight

    def add_lane(self, distance: Int32) -> None:
        self.raise_top(cute.arch.shuffle_sync_bfly(self.top[0], distance))
        for tensor, index in [(self.total, 0), *((self.sum, index) for index in range(_RUN))]:
            tensor[index] += cute.arch.shuffle_sync_bfly(tensor[index], distance)


@cute.jit
def _merge(
    runs: Constexpr, merge: Merge, partials: Partials, pack: Int32, out: cute.Tensor, lse: cute.Tensor
) -> None:
    """A row has `runs` runs, and they are dealt a warp's worth at a time."""
    team = select(merge.splits > 2 * _AT_ONCE, _MOST_TEAM, 1)
    width, lane = quotient(WARP_SIZE, team), cute.arch.lane_idx()
    member, ctas = quotient(lane, width), cute.arch.grid_dim()[1] * merge.splits
    warp = warp_index() * ctas + cute.arch.block_idx()[1] * merge.splits + merge.split
    end = merge.first_slot + merge.splits
    for first in cutlass.range(warp * width, merge.rows * runs, _WARPS * ctas * width, unroll=1):
        run, mean = first + (lane & width - 1), _Mean()
        row, column = quotient(run, runs), (run & runs - 1) * _RUN
        for slot in cutlass.range(merge.first_slot + member, end, _AT_ONCE * team, unroll=1):
            slots = [slot + index * team for index in range(_AT_ONCE)]
            mean.add(partials, slots, end, least(row, merge.rows - 1), least(column, out.shape[1] - _RUN))
        distance = width
        while distance < WARP_SIZE:
            mean.add_lane(distance)
            distance *= 2
        if (member == 0) & (row < merge.rows):
            total, position = mean.total[0], quotient(merge.first_row + row, pack)
            head = merge.head + merge.first_row + row - position * pack
            entry = batch_entry(lse.shape[0], merge.sequence)
            mean.sum.store(mean.sum.load() * select(total == 0.0, 0.0, cute.arch.rcp_approx(total)))
            store_run(mean.sum, out[merge.start + position, None, head, entry], column)
            if column == 0:
                lse[entry, head, merge.start + position] = (
                    mean.top[0] + cute.math.log2(total, fastmath=True) * LN_2
                )


@cute.kernel
def combine(
    runs: Constexpr, goes_on: Constexpr, scratch: cute.Tensor, pack: Int32, out: cute.Tensor, lse: cute.Tensor
) -> None:
    """With `goes_on` there are more slots than CTAs. They are taken in order, so an unused one is the end."""
    cute.arch.griddepcontrol_wait()
    partials = Partials(scratch)
    slot = cute.arch.block_idx()[0]
    while slot < partials.slots:
        merge = partials.merge(slot)
        if merge.splits > 0:
            _merge(runs, merge, partials, pack, out, lse)
        slot = select(goes_on & (merge.splits > 0), slot + cute.arch.grid_dim()[0], partials.slots)


@cute.jit
def launch_combine(
    spec: Constexpr[KernelSpec], call: Call, slots: Int32, pack: Int32, stream: CUstream
) -> None:
    """With a CTA for each of so many slots, unless the call may not split."""
    runs = 1 << (spec.v_dim // _RUN - 1).bit_length()
    if call.serving.splits > 1:
        combine(runs, spec.is_large, call.serving.partials, pack, call.out, call.lse).launch(
            grid=[slots, -(-spec.config.tile_q // _ROWS), 1],
            block=[_WARPS * WARP_SIZE, 1, 1],
            stream=stream,
            use_pdl=True,
        )


def combine_splits(spec: KernelSpec, call: Call, stream: CUstream) -> None:
    """After a tiled forward."""
    if spec.serving:
        slots = quotient(call.serving.partials.shape[0], spec.slots_for_each_sm // SLOTS_FOR_EACH_SM)
        launch_combine(spec, call, slots, Int32(spec.pack), stream)
