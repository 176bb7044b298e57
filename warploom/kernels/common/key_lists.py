"""Turns each query's list of keys into bits, for the kernels that visit whole blocks."""

import cutlass
from cutlass import Int32, cute

from warploom.kernels.common.tracing import (
    WARP_SIZE,
    least,
    quotient,
    store_ints,
    thread_index,
    warp_index,
)
from warploom.kernels.spec import CELL

THREADS = 512
_WORDS = CELL // WARP_SIZE


@cute.kernel
def pack_lists(indices: cute.Tensor, bits: cute.Tensor, cells: cute.Tensor) -> None:
    """A CTA takes one row of cells. It clears its bits, and then sets the listed ones."""
    down, entry = cute.idx2crd(cute.arch.block_idx()[0], (cells.shape[1], cells.shape[0]))
    lane, across = cute.arch.lane_idx(), cells.shape[2]
    rows = down * CELL + warp_index(), least((down + 1) * CELL, bits.shape[1]), THREADS // WARP_SIZE
    for cell in cutlass.range(thread_index(), across, THREADS, unroll=1):
        cells[entry, down, cell] = Int32(0)
    for row in cutlass.range(*rows, unroll=1):
        for cell in cutlass.range(lane, across, WARP_SIZE, unroll=1):
            words = (bits[entry, row, None].iterator + cell * _WORDS).align(16)
            store_ints((), cute.make_tensor(words, cute.make_layout(_WORDS)))
    cute.arch.sync_threads()
    for row in cutlass.range(*rows, unroll=1):
        for column in cutlass.range(lane, indices.shape[2], WARP_SIZE, unroll=4):
            key = indices[entry, row, column]
            if (key >= 0) & (quotient(key, CELL) < across):
                word = bits[entry, row, None].iterator + quotient(key, WARP_SIZE)
                cute.arch.inline_ptx(
                    "red.relaxed.gpu.global.or.b32 [{$r0}], {$r1};",
                    read_only_args=[word.toint(), Int32(1) << (key & WARP_SIZE - 1)],
                )
                seen = cells[entry, down, None].iterator + quotient(key, CELL)
                cute.arch.store(seen, Int32(1), sem="relaxed", scope="gpu")
