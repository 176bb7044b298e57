"""Turns a boolean matrix into cells and their bits, as `plan_mask` does, but with no wait for the host."""

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Int32, Uint32, cute
from cutlass.memory.smem import SmemAllocator

from warploom.kernels.common import key_lists
from warploom.kernels.common.call import Options
from warploom.kernels.common.tracing import WARP_SIZE, least, select, thread_index, variables, warp_index
from warploom.kernels.spec import CELL, EMPTY_CELL, FIRST_PARTIAL_CELL, FULL_CELL, KernelSpec

_WORDS = CELL // WARP_SIZE
_SOME_SEEN, _SOME_HIDDEN = 1, 2


@cute.kernel
def pack_cells(matrix: cute.Tensor, cells: cute.Tensor, bits: cute.Tensor) -> None:
    """A CTA takes a cell, and a thread one of its keys. The matrix's last row and key repeat."""
    index, lane, key = cute.arch.block_idx()[0], cute.arch.lane_idx(), thread_index()
    across, down, head, entry = cute.idx2crd(index, tuple(reversed(cells.shape)))
    column = matrix[entry, head, None, least(across * CELL + key, matrix.shape[3] - 1)]
    by_query, by_key, found = variables(Uint32, _WORDS, 0), variables(Uint32, _WORDS, 0), Int32(0)
    for word in cutlass.range_constexpr(_WORDS):
        rows = [least(down * CELL + word * WARP_SIZE + row, matrix.shape[2] - 1) for row in range(WARP_SIZE)]
        values = [column[row] for row in rows]
        for row in cutlass.range_constexpr(WARP_SIZE):
            by_key[word] |= select(values[row] != 0, Uint32(1 << row), 0)
            by_query[word] = select(
                lane == row, Uint32(cute.arch.vote_ballot_sync(values[row] != 0)), by_query[word]
            )
        found |= select(by_key[word] != 0, _SOME_SEEN, 0) | select(~by_key[word] != 0, _SOME_HIDDEN, 0)
    by_warp = SmemAllocator().allocate_tensor(Int32, cute.make_layout(_WORDS))
    found, warp = cute.arch.warp_redux_sync(found, "or"), warp_index()
    if lane == 0:
        by_warp[warp] = found
    cute.arch.sync_threads()
    found = by_warp[0] | by_warp[1] | by_warp[2] | by_warp[3]
    if found == _SOME_SEEN | _SOME_HIDDEN:
        for word in cutlass.range_constexpr(_WORDS):
            bits[index, 0, word * WARP_SIZE + lane, warp] = Int32(by_query[word])
            bits[index, 1, key, word] = Int32(by_key[word])
    if key == 0:
        plain = select(found == _SOME_SEEN, FULL_CELL, EMPTY_CELL)
        cells[entry, head, down, across] = select(
            found == _SOME_SEEN | _SOME_HIDDEN, FIRST_PARTIAL_CELL + index, plain
        )


@cute.jit
def launch_packer(spec: Constexpr[KernelSpec], options: Options, stream: CUstream) -> None:
    """A planned mask needs none."""
    if cutlass.const_expr(spec.indices):
        key_lists.pack_lists(options.key_indices, options.listed_bits, options.listed_cells).launch(
            grid=[cute.size(options.listed_cells.shape[:2]), 1, 1],
            block=[key_lists.THREADS, 1, 1],
            stream=stream,
        )
    if cutlass.const_expr(spec.cells):
        if cute.size(options.matrix) > 0:
            pack_cells(options.matrix, options.cells, options.bits).launch(
                grid=[cute.size(options.cells), 1, 1], block=[CELL, 1, 1], stream=stream
            )
