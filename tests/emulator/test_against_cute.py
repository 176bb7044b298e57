"""Forms that our kernels use and FlashAttention-4's do not, checked against CuTe's own layouts."""

import ml_dtypes
import numpy as np
import pytest
from cutlass import BFloat16, Float8E4M3FN, Float32, cute
from cutlass.cute.nvgpu import OperandMajorMode, tcgen05, warpgroup

from tests.emulator.handwritten import array, descriptor, devices, init, run, stage, tiled, wait, zeros
from tests.emulator.test_tcgen05 import (
    ADDRESSES,
    COMMIT,
    FOLDED,
    LOAD,
    WRITE_OUT,
    A,
    B,
    allocate,
    free,
    tensors,
)
from warploom.emulator import Device
from warploom.emulator.instructions import wgmma

COLUMNS = 16


def in_tensor_memory(rows, ctas=1, source=tcgen05.OperandSource.SMEM):
    """Where CuTe puts each element of a CTA's D, and the shape that it gives A."""
    addresses, shape_of_a = np.zeros((rows, COLUMNS), int), []

    def record():
        group, major = tcgen05.CtaGroup.TWO if ctas == 2 else tcgen05.CtaGroup.ONE, OperandMajorMode.K
        op = tcgen05.MmaF16BF16Op(BFloat16, Float32, (ctas * rows, COLUMNS, 16), group, source, major, major)
        mma = cute.make_tiled_mma(op)
        layout = mma.make_fragment_C(mma.partition_shape_C((ctas * rows, COLUMNS))).layout
        for at in np.ndindex(addresses.shape):
            addresses[at] = cute.crd2idx((at, 0, 0), layout)
        if source == tcgen05.OperandSource.TMEM:
            shape_of_a.extend(mma.make_fragment_A(mma.partition_shape_A((ctas * rows, 16))).shape[0])

    @cute.jit
    def trace():
        record()

    cute.compile(trace, options="--gpu-arch sm_100a")
    return addresses, shape_of_a


@pytest.mark.parametrize("rows", [64, 128])
def test_an_accumulator_lies_where_cute_says(rows):
    generator = np.random.default_rng(0)
    a, b = (generator.integers(-4, 5, (n, 16)).astype(ml_dtypes.bfloat16) for n in (rows, COLUMNS))
    shape = 1 << 4 | 1 << 7 | 1 << 10 | COLUMNS >> 3 << 17 | rows >> 4 << 24
    body = f"""
    {stage("t0", 1024, a.nbytes)} {stage("t1", 6144, b.nbytes)} fence.proxy.async;
    @warp0 {allocate(32)} {init(1)} {ADDRESSES}
    {descriptor("%rd0", 1024, tcgen05=True)} {descriptor("%rd1", 6144, tcgen05=True)}
    @first tcgen05.mma.cta_group::1.kind::f16 [%r20], %rd0, %rd1, {shape}, 0; @first {COMMIT}
    {wait("smem", 0)} tcgen05.fence::after_thread_sync; {LOAD} tcgen05.wait::ld.sync.aligned; {WRITE_OUT}
    tcgen05.fence::before_thread_sync; bar.sync 0; tcgen05.fence::after_thread_sync; @warp0 {free(32)}
    """
    memory = zeros((128, COLUMNS), np.float32)
    run(body, array(tiled(a), a.dtype), array(tiled(b), b.dtype), memory, device=Device("sm100"), warps=4)
    addresses, _ = in_tensor_memory(rows)
    assert np.array_equal(memory[addresses >> 16, addresses & 0xFFFF], a.astype(float) @ b.astype(float).T)
    assert np.isnan(memory).sum() == (128 - rows) * COLUMNS


def test_a_pair_of_64_rows_each_reads_a_from_all_lanes_as_cute_says():
    addresses, shape_of_a = in_tensor_memory(64, 2, tcgen05.OperandSource.TMEM)
    assert shape_of_a == [128, 16]
    for device in devices("sm100"):
        *_, out = arrays = tensors()
        run(FOLDED, *arrays, device=device, warps=4, ctas=2, cluster=2)
        rows = [memory[addresses >> 16, addresses & 0xFFFF] for memory in np.split(out, 2)]
        assert np.array_equal(np.concatenate(rows), A[:128] @ B.T)


def test_an_fp8_operand_lies_in_the_registers_where_cute_says():
    found = np.zeros((16, 32), int)

    def record():
        major, source = OperandMajorMode.K, warpgroup.OperandSource.RMEM
        op = warpgroup.MmaF8Op(Float8E4M3FN, Float8E4M3FN, Float32, (64, COLUMNS, 32), source, major, major)
        layout = cute.make_tiled_mma(op).tv_layout_A
        for lane, value in np.ndindex(32, 16):
            k, row = divmod(cute.crd2idx((lane, value), layout), 64)
            found[row, k] = (value // 4 * 32 + lane) * 4 + value % 4

    @cute.jit
    def trace():
        record()

    cute.compile(trace, options="--gpu-arch sm_90a")
    assert np.array_equal(found, wgmma._operand_order(4))
