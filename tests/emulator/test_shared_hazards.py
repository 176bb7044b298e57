"""Order in shared memory. Each kernel is right under every schedule, and each broken twin is reported."""

import numpy as np
import pytest

from tests.emulator.handwritten import (
    CLUSTER_SYNC,
    array,
    assert_reported,
    devices,
    edit,
    expect,
    init,
    load,
    run,
    wait,
    zeros,
)
from warploom.emulator import Device, Hazard

WORDS = 96


def tensors():
    return array(np.arange(WORDS) + 100), zeros(WORDS)


def assert_gives(body, expected, **options):
    for device in devices():
        source, out = tensors()
        run(body, source, out, device=device, **options)
        assert out[: len(expected)].tolist() == list(expected)


def exchange(distance, store="st.shared.b32 [%r1], tid;"):
    """Each thread reads the chunk of thread `tid ^ distance`, then overwrites its own."""
    return f"""
        mad.lo.u32 %r1, tid, 16, base; xor.b32 %r2, %r1, {16 * distance};
        st.shared.v4.b32 [%r1], {{tid, 0, 0, 0}};
        bar.sync 1;
        ld.shared.v4.b32 {{%r0, %r3, %r4, %r5}}, [%r2];
        bar.sync 2;
        {store}
        st.global.b32 [t1], %r0;
    """


# A narrow store moves its page to a finer shadow, which must inherit the wide accesses.
@pytest.mark.parametrize("store", ["st.shared.v4.b32 [%r1], {0, 0, 0, 0};", "st.shared.b16 [%r1+14], 0;"])
def test_exchange_between_warps(store):
    body = exchange(32, store)
    assert_gives(body, [n ^ 32 for n in range(64)], warps=2)
    assert_reported(edit(body, "bar.sync 1;"), "race", "{tid, 0", tensors, warps=2)
    assert_reported(edit(body, "bar.sync 2;"), "race", store, tensors, warps=2)


def test_exchange_between_lanes_needs_a_warp_sync():
    body = edit(exchange(1), "bar.sync 1;", "bar.warp.sync -1;")
    assert_gives(body, [n ^ 1 for n in range(32)])
    assert_reported(edit(body, "bar.warp.sync -1;"), "unpublished", "ld.shared", tensors, warning=True)


def test_two_writers():
    body = """
        @warp0 st.shared.v4.b32 [smem], {1, 1, 1, 1};
        bar.sync 0;
        @!warp0 st.shared.b16 [smem+14], 2;
        bar.sync 1; ld.shared.b32 %r0, [smem+12]; st.global.b32 [t1], %r0;
    """
    assert_gives(body, [0x20001], warps=2)
    assert_reported(edit(body, "bar.sync 0;"), "race", "st.shared.v4", tensors, warps=2)


def test_warps_can_share_a_word_by_halves():
    body = """
        mad.lo.u32 %r1, warp, 2, base; @leader st.shared.b16 [%r1], 7;
        bar.sync 0; ld.shared.b32 %r0, [smem]; st.global.b32 [t1], %r0;
    """
    assert_gives(body, [0x70007], warps=2)


def test_one_lane_publishes_its_warp_only_after_a_warp_sync():
    body = f"""
        {init(1)} @warp0 bra PRODUCER;
        {wait("smem", 0)}
        ld.shared.b32 %r0, [mine]; st.global.b32 [t1+-128], %r0; ret;
        PRODUCER: st.shared.b32 [mine+128], tid;
        bar.warp.sync -1;
        @leader mbarrier.arrive.shared.b64 _, [smem];
    """
    assert_gives(body, range(32), warps=2)
    for twin in edit(body, "bar.warp.sync -1;"), edit(body, "mbarrier.arrive", "mbarrier.arrive.relaxed.cta"):
        assert_reported(twin, "unpublished", "st.shared", tensors, warning=True, warps=2)


STORE = """
    st.shared.b32 [mine], tid;
    fence.proxy.async; bar.sync 0;
    @first cp.async.bulk.global.shared::cta.bulk_group [g1], [smem], 256;
    cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;
    bar.sync 1; st.shared.b32 [mine], 0;
"""


def test_bulk_store():
    assert_gives(STORE, range(64), warps=2)


@pytest.mark.parametrize(
    ("old", "new", "kind", "warning"),
    [
        ("fence.proxy.async;", "", "proxy-fence", False),
        ("fence.proxy.async;", "fence.proxy.async.global;", "proxy-fence", False),
        ("fence.proxy.async;", "@warp0 fence.proxy.async;", "proxy-fence", False),
        ("cp.async.bulk.commit_group;", "", "race", False),
        ("wait_group.read 0", "wait_group.read 1", "race", False),
        ("bar.sync 1;", "bar.warp.sync -1;", "race", False),
        ("bar.sync 1;", "@!warp0 ret;", "unpublished", True),
        ("cp.async.bulk.wait_group.read 0;", "ret;", "early-exit", True),
        ("@first", "@warp0", "repeated-store", True),
    ],
)
def test_broken_bulk_store(old, new, kind, warning):
    assert_reported(edit(STORE, old, new), kind, "bulk_group", tensors, warning=warning, warps=2)


def test_a_warning_can_be_recorded_and_an_error_cannot():
    device = Device("sm90", allow_warnings=True)
    launch = run(edit(STORE, "@first", "@warp0"), *tensors(), device=device, warps=2)
    assert [each.kind for each in launch.warnings] == ["repeated-store"]
    with pytest.raises(Hazard, match="proxy-fence"):
        run(edit(STORE, "fence.proxy.async;"), *tensors(), device=device, warps=2)


READ, RELEASE = "ld.shared.b32 %r0, [mine];", "mbarrier.arrive.shared.b64 _, [smem+8];"
NEXT = "add.u32 %r9, %r9, 1; and.b32 %r8, %r9, 1; setp.lt.u32 %p1, %r9, 3;"
PIPELINE = f"""
    {init(1, 32)} mov.u32 %r9, 0; mov.u32 %r8, 0;
    @!warp0 bra CONSUME; @!first ret;
    PRODUCE: xor.b32 %r7, %r8, 1; {wait("smem+8", "%r7")}
    {expect(128)}
    {load("smem+128", "g0", 128)}
    add.u64 g0, g0, 128; {NEXT} @%p1 bra PRODUCE; ret;
    CONSUME: {wait("smem", "%r8")}
    {READ} {RELEASE}
    st.global.b32 [t1+-128], %r0; add.u64 t1, t1, 128; {NEXT} @%p1 bra CONSUME;
"""


def test_pipeline():
    assert_gives(PIPELINE, range(100, 100 + WORDS), warps=2)


@pytest.mark.parametrize(
    ("old", "new", "kind", "blamed"),
    [
        pytest.param(f"{READ} {RELEASE}", f"{RELEASE} {READ}", "race", READ, id="refilled while read"),
        pytest.param(expect(128), expect(64), "byte-count", "cp.async.bulk", id="too few bytes"),
        pytest.param(expect(128), expect(256), "byte-count", "cp.async.bulk", id="too many bytes"),
        pytest.param("[smem+8], 32", "[smem+8], 16", "arrival-count", RELEASE, id="too many arrivals"),
        pytest.param(READ, "ld.shared.b32 %r0, [smem+8];", "mbarrier", RELEASE, id="reads a live barrier"),
        pytest.param("128, [smem]", "128, [smem+16]", "mbarrier", "cp.async.bulk", id="no barrier there"),
    ],
)
def test_broken_pipeline(old, new, kind, blamed):
    assert_reported(edit(PIPELINE, old, new), kind, blamed, tensors, warps=2)


LOADS = f"""
    {init(1)} @first {expect(256)}
    @first {load("smem+128", "g0", 128)} @first {load("smem+256", "g0+128", 128)}
    {wait("smem", 0)}
    ld.shared.b32 %r0, [mine+256]; st.global.b32 [t1], %r0;
"""


def test_loads_must_be_waited_for():
    assert_gives(LOADS, range(132, 164))
    assert_reported(edit(LOADS, wait("smem", 0)), "race", "ld.shared", tensors)
    assert_reported(edit(LOADS, wait("smem", 0), "ret;"), "early-exit", "cp.async.bulk", tensors)
    unfenced = edit(LOADS, "fence.mbarrier_init.release.cluster;")
    assert_reported(unfenced, "init-fence", "mbarrier.init", tensors, warning=True)


def test_a_copy_left_out_of_the_byte_count():
    # If the first copy lands at once, the second falls into the next phase, which nobody waits for.
    for schedule, kind in ("late", "byte-count"), ("early", "race"):
        with pytest.raises(Hazard, match=kind):
            run(edit(LOADS, expect(256), expect(128)), *tensors(), device=Device("sm90", schedule=schedule))


def test_phases_cannot_be_overrun():
    arrive = "@leader mbarrier.arrive.shared.b64 _, [smem];"
    body = f"""
        {init(1, 1)} @warp0 bra PRODUCER;
        {wait("smem", 0)}
        @leader mbarrier.arrive.shared.b64 _, [smem+8];
        {wait("smem", 1)} st.global.b32 [g1], 1; ret;
        PRODUCER: {arrive}
        {wait("smem+8", 0)}
        SECOND: {arrive}
    """
    assert_gives(body, [1], warps=2)
    hasty = edit(body, wait("smem+8", 0))
    assert_reported(hasty, "phase-overrun", "SECOND", tensors, warning=True, warps=2)
    # The producer knows that phase 0 is over, but the consumer could still take it for phase 1.
    skipping = edit(
        edit(body, wait("smem", 0)), "PRODUCER: " + arrive, f"PRODUCER: {arrive} {wait('smem', 0)}"
    )
    assert_reported(skipping, "phase-overrun", wait("smem", 1), tensors, warps=2)


def test_cp_async_must_be_waited_for():
    body = """
        cp.async.ca.shared.global [mine], [t0], 4, 4; cp.async.commit_group;
        cp.async.wait_group 0;
        ld.shared.b32 %r0, [mine]; st.global.b32 [t1], %r0;
    """
    assert_gives(body, range(100, 132))
    assert_reported(edit(body, "wait_group 0", "wait_group 1"), "race", "cp.async.ca", tensors)


def test_multicast_reaches_both_ctas_and_both_must_wait():
    body = f"""
        {init(1)} @first {expect(128)} {CLUSTER_SYNC} and.pred %p1, first, cta0;
        @%p1 cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster \
            [smem+128], [g0], 128, [smem], 3;
        WAIT: {wait("smem", 0)}
        ld.shared.b32 %r0, [mine+128]; mad.wide.u32 t1, cta, 128, t1; st.global.b32 [t1], %r0;
    """
    assert_gives(body, [*range(100, 132)] * 2, ctas=2, cluster=2)
    assert_reported(edit(body, "WAIT:", "@!cta0 ret;"), "early-exit", "multicast", tensors, ctas=2, cluster=2)


def test_a_peer_s_shared_memory():
    body = f"""
        mad.lo.u32 %r0, cta, 32, tid; st.shared.b32 [mine], %r0; xor.b32 %r1, cta, 1;
        barrier.cluster.arrive.release; barrier.cluster.wait;
        mapa.shared::cluster.u32 %r1, mine, %r1; ld.shared::cluster.b32 %r0, [%r1];
        mad.wide.u32 t1, cta, 128, t1; st.global.b32 [t1], %r0; {CLUSTER_SYNC}
    """
    assert_gives(body, [n ^ 32 for n in range(64)], ctas=2, cluster=2)
    relaxed = edit(body, "arrive.release", "arrive.relaxed")
    assert_reported(relaxed, "unpublished", "mapa", tensors, warning=True, ctas=2, cluster=2)


RELEASE = "fence.release.sync_restrict::shared::cta.cluster;"
ACQUIRE = "fence.acquire.sync_restrict::shared::cluster.cluster;"
RELAXED_HANDOVER = f"""
    {init(32)} {CLUSTER_SYNC} @cta0 bra READER;
    ld.global.b32 %r0, [t0]; st.shared.b32 [mine+128], %r0;
    st.global.b32 [t0], lane;
    mapa.shared::cluster.u32 %r1, base, 0; {RELEASE}
    mbarrier.arrive.relaxed.cluster.shared::cluster.b64 _, [%r1]; bra END;
    READER: mbarrier.try_wait.parity.relaxed.cluster.shared.b64 %p0, [smem], 0; @!%p0 bra READER; {ACQUIRE}
    mapa.shared::cluster.u32 %r1, mine, 1; ld.shared::cluster.b32 %r0, [%r1+128]; st.global.b32 [t1], %r0;
    END: {CLUSTER_SYNC}
"""


def test_a_relaxed_handover_needs_both_fences_and_they_cover_only_shared_memory():
    pair = {"ctas": 2, "cluster": 2}
    assert_gives(RELAXED_HANDOVER, range(100, 132), **pair)
    for fence in RELEASE, ACQUIRE:
        assert_reported(
            edit(RELAXED_HANDOVER, fence), "unpublished", "st.shared", tensors, warning=True, **pair
        )
    from_global = edit(RELAXED_HANDOVER, "ld.shared::cluster.b32 %r0, [%r1+128];", "ld.global.b32 %r0, [t0];")
    for fence in RELEASE, ACQUIRE:
        half = edit(from_global, fence, "fence.acq_rel.cluster;")
        assert_reported(half, "unpublished", "[t0], lane", tensors, warning=True, **pair)
    whole = edit(edit(from_global, RELEASE, "fence.acq_rel.cluster;"), ACQUIRE, "fence.acq_rel.cluster;")
    assert_gives(whole, range(32), **pair)
