"""Hopper's MMA: its values, and the rules for its registers and operands."""

import numpy as np
import pytest

from tests.emulator.handwritten import (
    array,
    assert_reported,
    descriptor,
    devices,
    edit,
    run,
    stage,
    tiled,
    zeros,
)

_RANDOM = np.random.default_rng(0)
A, B = _RANDOM.integers(-4, 5, (64, 16)), _RANDOM.integers(-4, 5, (8, 16))
MMA = "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%r0, %r1, %r2, %r3}"
SCALE = "add.f32 %r0, %r0, %r0; add.f32 %r1, %r1, %r1; add.f32 %r2, %r2, %r2; add.f32 %r3, %r3, %r3;"

# 2 (AB + AB) - AB: a chain with A in shared memory, then A in registers. Thread t has row t / 4 and row + 8.
KERNEL = f"""
    {stage("t0", 0, 2048)} {stage("t1", 2048, 256)}
    fence.proxy.async; bar.sync 0; {descriptor("%rd0", 0)} {descriptor("%rd1", 2048)}
    shr.u32 %r8, lane, 2; mad.lo.u32 %r8, warp, 16, %r8; and.b32 %r9, lane, 3;
    mad.lo.u32 %r10, warp, 384, mine;
    ld.shared.b32 %r4, [%r10]; ld.shared.b32 %r5, [%r10+256];
    ld.shared.b32 %r6, [%r10+128]; ld.shared.b32 %r7, [%r10+384];
    ONE: wgmma.fence.sync.aligned;
    FIRST: {MMA}, %rd0, %rd1, 0, 1, 1, 0, 0;
    SECOND: {MMA}, %rd0, %rd1, 1, 1, 1, 0, 0;
    wgmma.commit_group.sync.aligned; TWO: wgmma.wait_group.sync.aligned 0;
    {SCALE}
    THREE: wgmma.fence.sync.aligned;
    THIRD: {MMA}, {{%r4, %r5, %r6, %r7}}, %rd1, 1, -1, 1, 0;
    wgmma.commit_group.sync.aligned;
    FOUR: wgmma.wait_group.sync.aligned 0;
    bar.sync 1; st.shared.b32 [mine+2048], 0;
    mad.wide.u32 t2, %r8, 32, g2; mad.wide.u32 t2, %r9, 8, t2;
    st.global.v2.f32 [t2], {{%r0, %r1}}; st.global.v2.f32 [t2+256], {{%r2, %r3}};
"""


def tensors():
    return array(tiled(A), np.float16), array(tiled(B), np.float16), zeros((64, 8), np.float32)


def test_product():
    for device in devices():
        *_, out = arrays = tensors()
        launch = run(KERNEL, *arrays, device=device, warps=4)
        assert out.tolist() == (3 * A @ B.T).tolist()
        assert launch.mma_flops == 3 * 2 * 64 * 8 * 16


TWINS = {
    "accumulator read in flight": ("TWO: wgmma.wait_group.sync.aligned 0;", "", "wgmma-registers", SCALE),
    "wait leaves the group": (
        "TWO: wgmma.wait_group.sync.aligned 0", "wgmma.wait_group.sync.aligned 1", "wgmma-registers", SCALE,
    ),
    "no commit": ("wgmma.commit_group.sync.aligned; TWO:", "", "wgmma-registers", SCALE),
    "accumulator written in flight": ("FOUR:", "mov.b32 %r2, 0;", "wgmma-registers", "THIRD"),
    "operand written in flight": ("FOUR:", "mov.b32 %r5, 0;", "wgmma-registers", "THIRD"),
    "no first fence": ("ONE: wgmma.fence.sync.aligned;", "", "wgmma-fence", "FIRST"),
    "no fence after a write": ("THREE: wgmma.fence.sync.aligned;", "", "wgmma-fence", "THIRD"),
    "no proxy fence": ("fence.proxy.async;", "", "proxy-fence", "FIRST"),
    "operand overwritten in flight": ("FOUR:", "bar.sync 2; st.shared.b32 [mine+2048], 1;", "race", "THIRD"),
    "one warp's wait stands for all": ("bar.sync 1;", "", "race", "[mine+2048], 0"),
    "exit in flight": ("FOUR:", "ret;", "early-exit", "THIRD"),
}  # fmt: skip


@pytest.mark.parametrize(("old", "new", "kind", "blamed"), TWINS.values(), ids=TWINS)
def test_broken_twins(old, new, kind, blamed):
    assert_reported(edit(KERNEL, old, new), kind, blamed, tensors, warps=4)


@pytest.mark.parametrize(
    ("old", "new", "kind"),
    [
        ("FOUR:", "not.b32 %r11, %r5;", "wgmma-registers"),
        ("THIRD:", "THIRD: not.b32 %r5, %r5;", "wgmma-fence"),
    ],
    ids=["operand read in flight", "operand written just after the fence"],
)
def test_twins_that_break_only_the_letter(old, new, kind):
    assert_reported(edit(KERNEL, old, new), kind, "THIRD", tensors, warning=True, warps=4)
