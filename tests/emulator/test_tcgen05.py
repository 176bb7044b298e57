"""Blackwell: tensor memory and its allocation, the order of tcgen05, CTA pairs, and launch control."""

import numpy as np
import pytest

from tests.emulator.handwritten import (
    CLUSTER_SYNC,
    array,
    assert_reported,
    descriptor,
    devices,
    edit,
    expect,
    init,
    run,
    source_of,
    stage,
    tiled,
    wait,
    zeros,
)
from warploom.emulator import Deadlock, Device, Hazard, IllegalInstruction, MemoryFault, Unsupported

_RANDOM = np.random.default_rng(0)
A, B = _RANDOM.integers(-4, 5, (256, 16)), _RANDOM.integers(-4, 5, (16, 16))
BEFORE, AFTER = "tcgen05.fence::before_thread_sync;", "tcgen05.fence::after_thread_sync;"
WAIT_LD, WAIT_ST = "tcgen05.wait::ld.sync.aligned;", "tcgen05.wait::st.sync.aligned;"
EIGHT = "{" + ", ".join(f"%r{n}" for n in range(8)) + "}"
SIXTEEN = "{" + ", ".join(f"%r{n}" for n in range(16)) + "}"


def allocate(columns, group=1):
    return f"tcgen05.alloc.cta_group::{group}.sync.aligned.shared::cta.b32 [smem+16], {columns};"


def free(columns, group=1, address="%r20"):
    return f"tcgen05.dealloc.cta_group::{group}.sync.aligned.b32 {address}, {columns};"


def mma(d, a, keeps, group=1, rows=128):
    shape = 1 << 4 | 16 // 8 << 17 | rows * group // 16 << 24
    return f"tcgen05.mma.cta_group::{group}.kind::f16 [{d}], {a}, %rd1, {shape}, {keeps};"


# %r20 is the allocation, and %r21 the warp's lanes of it.
ADDRESSES = "ld.shared.b32 %r20, [smem+16]; mad.lo.u32 %r21, warp, 0x200000, %r20;"
LOAD = f"tcgen05.ld.sync.aligned.32x32b.x16.b32 {SIXTEEN}, [%r21];"
STORE = f"tcgen05.st.sync.aligned.32x32b.x16.b32 [%r21], {SIXTEEN};"
WRITE_OUT = "mad.lo.u32 %r22, cta, 128, tid; mad.wide.u32 t2, %r22, 64, g2; " + " ".join(
    f"st.global.v4.b32 [t2+{4 * n}], {{%r{n}, %r{n + 1}, %r{n + 2}, %r{n + 3}}};" for n in range(0, 16, 4)
)
COMMIT = "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [smem];"

# AB + AB, with A first in shared memory and then in columns 16 to 23 of tensor memory.
KERNEL = f"""
    @warp0 {allocate(64)} {stage("t0", 1024, 4096)} {stage("t1", 5120, 512)}
    fence.proxy.async; {init(1)} {ADDRESSES} {descriptor("%rd0", 1024, True)} {descriptor("%rd1", 5120, True)}
    shr.u32 %r8, tid, 3; mad.lo.u32 %r8, %r8, 8, tid; mad.lo.u32 %r8, %r8, 16, base;
    ld.shared.v4.b32 {{%r0, %r1, %r2, %r3}}, [%r8+1024]; ld.shared.v4.b32 {{%r4, %r5, %r6, %r7}}, [%r8+1152];
    tcgen05.st.sync.aligned.32x32b.x8.b32 [%r21+16], {EIGHT};
    {WAIT_ST} {BEFORE} bar.sync 1; {AFTER}
    FIRST: @first {mma("%r20", "%rd0", 0)}
    SECOND: @first {mma("%r20", "[%r20+16]", 1)}
    COMMIT: @first {COMMIT}
    {wait("smem", 0)} {AFTER}
    {LOAD}
    {WAIT_LD} {BEFORE} bar.sync 2; {AFTER}
    @warp0 {free(64)}
    {WRITE_OUT}
"""


def tensors():
    return array(tiled(A), np.float16), array(tiled(B), np.float16), zeros((256, 16), np.float32)


ORDERED_BY_HARDWARE = {
    "as written": KERNEL,
    "a later MMA overwrites A": edit(KERNEL, "COMMIT:", f"@first {mma('%r20+16', '%rd0', 0)}"),
    "a warp's own loads and stores": edit(KERNEL, LOAD, f"{LOAD} {WAIT_LD} {STORE} {LOAD} {WAIT_ST}"),
}


@pytest.mark.parametrize("body", ORDERED_BY_HARDWARE.values(), ids=ORDERED_BY_HARDWARE)
def test_product(body):
    for device in devices("sm100"):
        *_, out = arrays = tensors()
        run(body, *arrays, device=device, warps=4)
        assert out[:128].tolist() == (2 * A[:128] @ B.T).tolist()


SECOND_WARP = f"bar.sync 3; setp.eq.u32 %p1, tid, 32; @%p1 {mma('%r20', '%rd0', 1)} bar.sync 3;"
ERRORS = {
    "no wait for the MMA": (wait("smem", 0), "bar.sync 3;", "race", LOAD),
    "no wait for the store": (WAIT_ST, "", "race", "tcgen05.st"),
    "no proxy fence": ("fence.proxy.async;", "", "proxy-fence", "FIRST"),
    "MMAs of two warps": ("COMMIT:", SECOND_WARP, "race", "SECOND"),
    "operand overwritten": ("COMMIT:", "bar.sync 3; st.shared.b32 [mine+5120], 0;", "race", "SECOND"),
}
WARNINGS = {
    "no fence after the store": (f"{BEFORE} bar.sync 1;", "bar.sync 1;", "tcgen05-fence", "tcgen05.st"),
    "no fence before the MMA": (f"bar.sync 1; {AFTER}", "bar.sync 1;", "tcgen05-fence", "SECOND"),
    "no fence before the load": (f"{wait('smem', 0)} {AFTER}", wait("smem", 0), "tcgen05-fence", LOAD),
    "no fence before freeing": (f"bar.sync 2; {AFTER}", "bar.sync 2;", "tcgen05-fence", "dealloc"),
    "no wait for the load": (WAIT_LD, "", "unpublished", LOAD),
    "a store over an unfinished load": (LOAD, f"{LOAD} {STORE} {WAIT_ST}", "tcgen05-wait", LOAD),
    "overlapping accumulators": ("COMMIT:", f"@first {mma('%r20+8', '%rd0', 0)}", "unpublished", "SECOND"),
    "a D is the next A": ("COMMIT:", f"@first {mma('%r20+32', '[%r20]', 0)}", "unpublished", "SECOND"),
}


@pytest.mark.parametrize("name", ERRORS | WARNINGS)
def test_broken_twins(name):
    old, new, kind, blamed = (ERRORS | WARNINGS)[name]
    assert_reported(edit(KERNEL, old, new), kind, blamed, tensors, "sm100", name in WARNINGS, warps=4)


RELAXED_SYNC = (
    "mbarrier.arrive.relaxed.cluster.shared.b64 _, [smem+8]; "
    "{ AGAIN: mbarrier.try_wait.parity.relaxed.cluster.shared.b64 %p0, [smem+8], 0; @!%p0 bra AGAIN; }"
)


def test_between_its_own_fences_tensor_memory_changes_hands_by_a_relaxed_signal():
    body = edit(edit(KERNEL, init(1), init(1, 128)), "bar.sync 1;", RELAXED_SYNC)
    test_product(body)
    for fenced in f"{BEFORE} {RELAXED_SYNC}", f"{RELAXED_SYNC} {AFTER}":
        for device in devices("sm100"):
            with pytest.raises(Hazard, match=r"(?s)write by a tcgen05\.st.*tcgen05\.mma"):
                run(edit(body, fenced, RELAXED_SYNC), *tensors(), device=device, warps=4)
    late_operand = edit(body, WAIT_ST, f"{WAIT_ST} {stage('t1', 5120, 512)} fence.proxy.async;")
    assert_reported(late_operand, "unpublished", "FIRST", tensors, "sm100", warning=True, warps=4)


def test_a_commit_covers_only_earlier_mmas():
    body = edit(edit(KERNEL, f"COMMIT: @first {COMMIT}"), "SECOND:", f"SECOND: @first {COMMIT}")
    assert_reported(body, "race", "SECOND", tensors, "sm100", warps=4)


def test_a_cta_must_outlive_its_commit():
    body = f"{init(1)}\n@first {COMMIT}\n{wait('smem', 0)}"
    device = Device("sm100", schedule="late", sm_count=1, allow_warnings=True)
    assert not run(body, device=device, ctas=9).warnings
    (warning,) = run(edit(body, wait("smem", 0)), device=device, ctas=9).warnings
    assert warning.kind == "early-exit"
    assert source_of(body, COMMIT) in str(warning)


PAIR = f"""
    mad.wide.u32 t0, cta, 4096, t0; mad.wide.u32 t1, cta, 256, t1;
    @warp0 {allocate(32, 2)} {stage("t0", 1024, 4096)} {stage("t1", 5120, 256)}
    PUBLISH: fence.proxy.async; {init(1)} {CLUSTER_SYNC}
    {ADDRESSES} {descriptor("%rd0", 1024, True)} {descriptor("%rd1", 5120, True)} and.pred %p1, first, cta0;
    @%p1 {mma("%r20", "%rd0", 0, group=2)}
    @%p1 tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64 [smem], 3;
    {wait("smem", 0)} {AFTER} {LOAD} {WAIT_LD} {BEFORE} {CLUSTER_SYNC} {AFTER}
    @warp0 {free(32, 2)} {WRITE_OUT}
"""


def test_each_cta_of_a_pair_supplies_half_of_a_and_half_of_b():
    for device in devices("sm100"):
        *_, out = arrays = tensors()
        launch = run(PAIR, *arrays, device=device, warps=4, ctas=2, cluster=2)
        assert out.tolist() == (A @ B.T).tolist()
        assert launch.mma_flops == 2 * 256 * 16 * 16
    unfenced_peer = edit(PAIR, "PUBLISH:", "@cta0")
    assert_reported(unfenced_peer, "proxy-fence", "tcgen05.mma", tensors, "sm100", warps=4, ctas=2, cluster=2)


def copy(column, source):
    return f"@%p1 tcgen05.cp.cta_group::2.64x128b.warpx2::02_13 [%r20+{column}], {source};"


# A pair's 128 rows of A go from shared memory to columns 16 to 23, 16 bytes of a row at a time.
FOLDED = f"""
    mad.wide.u32 t0, cta, 2048, t0; mad.wide.u32 t1, cta, 256, t1;
    @warp0 {allocate(32, 2)} {stage("t0", 1024, 2048)} {stage("t1", 5120, 256)}
    PUBLISH: fence.proxy.async; {init(1)} {CLUSTER_SYNC}
    {ADDRESSES} {descriptor("%rd0", 1024, True)} {descriptor("%rd1", 5120, True)} and.pred %p1, first, cta0;
    {descriptor("%rd2", 1152, True)}
    COPY: {copy(16, "%rd0")} {copy(20, "%rd2")}
    MULTIPLY: @%p1 {mma("%r20", "[%r20+16]", 0, group=2, rows=64)}
    COMMIT:
    @%p1 tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64 [smem], 3;
    {wait("smem", 0)} {AFTER} {LOAD} {WAIT_LD} {BEFORE} {CLUSTER_SYNC} {AFTER}
    @warp0 {free(32, 2)} {WRITE_OUT}
"""


@pytest.mark.parametrize(
    ("old", "new", "kind", "blamed"),
    [
        ("PUBLISH:", "@cta0", "proxy-fence", "COPY"),
        ("MULTIPLY:", "@%p1 st.shared.b32 [smem+1024], 0; MULTIPLY:", "race", "COPY"),
        ("COMMIT:", copy(0, "%rd0"), "race", "MULTIPLY"),
    ],
    ids=["no proxy fence", "its source overwritten", "over what an MMA writes"],
)
def test_a_broken_copy(old, new, kind, blamed):
    assert_reported(edit(FOLDED, old, new), kind, blamed, tensors, "sm100", warps=4, ctas=2, cluster=2)


def read_one(address):
    return f"{allocate(32)} tcgen05.ld.sync.aligned.32x32b.x2.b32 {{%r0, %r1}}, [{address}];"


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        (allocate(48), IllegalInstruction, "not 48"),
        (allocate(1024), IllegalInstruction, "not 1024"),
        (allocate(32) + allocate(64), IllegalInstruction, "larger than the one before"),
        (
            "tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;" + allocate(32),
            IllegalInstruction,
            "permit",
        ),
        ("@first " + allocate(32), IllegalInstruction, "all 32 lanes"),
        (allocate(32), IllegalInstruction, "without freeing"),
        (allocate(32, group=2), IllegalInstruction, "even number of CTAs"),
        (allocate(32) + free(32, group=2), Unsupported, "one cta_group"),
        (allocate(512) + allocate(32), Deadlock, "32 columns of tensor memory"),
        (allocate(32) + free(64, address=0), MemoryFault, "not allocated"),
        (allocate(32) + 2 * free(32, address=0), MemoryFault, "not allocated"),
        (read_one(31), MemoryFault, "not allocated"),
        (read_one(512), MemoryFault, "not allocated"),
        (read_one(32 << 16), MemoryFault, "lane 32"),
        (read_one(1 << 16), MemoryFault, "lane 1 "),
    ],
)
def test_allocation_rules_and_bounds(body, error, message):
    with pytest.raises(error, match=message):
        run(body, device=Device("sm100"))


def test_ctas_on_one_sm_take_turns_with_tensor_memory_that_starts_as_nan():
    body = f"""
        {allocate(512)} bar.sync 0; {ADDRESSES} tcgen05.ld.sync.aligned.32x32b.x1.b32 {{%r0}}, [%r21+511];
        {WAIT_LD} mad.wide.u32 t0, cta, 128, t0; st.global.b32 [t0], %r0; {free(512)}
    """
    for device in devices("sm103", sm_count=1):
        out = zeros(96, np.float32)
        run(body, out, device=device, ctas=3)
        assert np.isnan(out).all()


STEALING = f"""
    {init(1)} @!first ret; .reg .b128 response; mov.u32 %r0, cta; mov.u32 %r1, 0;
    WORK: mad.wide.u32 t0, %r0, 4, g0; red.global.add.u32 [t0], 1; {expect(16)}
    clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes.b128 [smem+16], [smem];
    {wait("smem", "%r1")} xor.b32 %r1, %r1, 1;
    ld.shared.v2.b64 {{%rd0, %rd1}}, [smem+16]; mov.b128 response, {{%rd0, %rd1}}; fence.proxy.async;
    clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 %p1, response;
    @%p1 clusterlaunchcontrol.query_cancel.get_first_ctaid::x.b32.b128 %r0, response;
    @%p1 bra WORK; red.global.add.u32 [g1], 1;
"""


def test_launch_control_hands_out_each_tile_once():
    for device in devices("sm100"):
        visits, started = zeros(11), zeros(1)
        run(STEALING, visits, started, device=device, ctas=11)
        assert visits.tolist() == [1] * 11
        assert started[0] < 11


def test_launch_control_rules():
    unwaited = edit(STEALING, wait("smem", "%r1"))
    assert_reported(unwaited, "race", "try_cancel", lambda: (zeros(1), zeros(1)), "sm100")
    with pytest.raises(IllegalInstruction, match="once a request has failed"):
        run(edit(STEALING, "@%p1 bra", "bra"), zeros(1), zeros(1), device=Device("sm100"))
