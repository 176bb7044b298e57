"""Merges the results of a forward whose keys were split, as in Flash-Decoding (Dao et al., 2023)."""

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, cute

from warploom.kernels.common.call import Call, Serving
from warploom.kernels.common.epilogue import run_of, store_run
from warploom.kernels.common.f32x2 import exp2
from warploom.kernels.common.scores import LOG2_E
from warploom.kernels.common.softmax import LN_2, LOWEST
from warploom.kernels.common.tracing import (
    WARP_SIZE,
    ceil_quotient,
    quotient,
    select,
    thread_index,
    variables,
)
from warploom.kernels.spec import KernelSpec

_RUN = 4  # columns for each thread
_THREADS = 4 * WARP_SIZE


@cute.kernel
def combine(runs: Constexpr, parts: Serving, out: cute.Tensor, lse: cute.Tensor) -> None:
    """A thread has one run of columns. `runs` threads share a row, and each finds its splits' weights."""
    cute.arch.griddepcontrol_wait()
    batch, heads, rows = lse.shape
    index = cute.arch.block_idx()[0] * (_THREADS // runs) + quotient(thread_index(), runs)
    column = (thread_index() & runs - 1) * _RUN
    if (index < batch * rows * heads) & (column < out.shape[1]):
        head, row, entry = cute.idx2crd(index, (heads, rows, batch))
        lses = parts.partial_lse[None, entry, head, row]
        top = Float32(LOWEST)
        for split in cutlass.range(parts.splits, unroll=8):
            top = cute.arch.fmax(top, lses[split])
        total, merged = Float32(0), variables(Float32, _RUN, 0.0)
        for split in cutlass.range(parts.splits, unroll=8):
            weight = exp2((lses[split] - top) * LOG2_E)
            values = run_of(parts.partial_out[split, entry, row, head, None], column, _RUN).load()
            merged.store(merged.load() + values * weight)
            total += weight
        merged.store(merged.load() * select(total == 0.0, 0.0, cute.arch.rcp_approx(total)))
        store_run(merged, out[row, None, head, entry], column)
        if column == 0:
            lse[entry, head, row] = top + cute.math.log2(total, fastmath=True) * LN_2


@cute.jit
def combine_splits(spec: Constexpr[KernelSpec], call: Call, stream: CUstream) -> None:
    if cutlass.const_expr(spec.serving):
        runs = 1 << (spec.v_dim // _RUN - 1).bit_length()
        if call.serving.splits > 1:
            blocks = ceil_quotient(Int32(cute.size(call.lse)), _THREADS // runs)
            combine(runs, call.serving, call.out, call.lse).launch(
                grid=[blocks, 1, 1], block=[_THREADS, 1, 1], stream=stream, use_pdl=True
            )
