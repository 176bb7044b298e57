"""Order in global memory: between CTAs, between proxies, and between grids."""

import numpy as np
import pytest

from tests.emulator.handwritten import (
    assert_reported,
    devices,
    edit,
    expect,
    init,
    load,
    run,
    source_of,
    wait,
    zeros,
)
from warploom.emulator import Deadlock, Device, Hazard


def tensors():
    return zeros(64), zeros(32), zeros(1)


def test_ctas_that_write_the_same_words():
    body = """
        mad.wide.u32 t0, cta, 128, t0; add.u32 %r0, cta, 1;
        st.global.b32 [t0], %r0;
    """
    for device in devices():
        out = zeros(64)
        launch = run(body, out, device=device, ctas=2)
        assert out.tolist() == [1] * 32 + [2] * 32
        assert (launch.global_bytes_read, launch.global_bytes_written) == (0, 256)
    overlapping = edit(body, "128", "124")
    assert_reported(overlapping, "race", "st.global", tensors, ctas=2)
    assert_reported(edit(overlapping, "cta, 1;", "0, 1;"), "race", "st.global", tensors, warning=True, ctas=2)


# The first CTA waits for the second, so they must be resident together.
HANDOVER = """
    @cta0 bra SPIN;
    st.global.b32 [t0], tid;
    bar.sync 0; @first red.release.gpu.global.add.u32 [g2], 1; ret;
    SPIN: @!first bra READY;
    POLL: ld.acquire.gpu.global.b32 %r0, [g2]; setp.eq.u32 %p0, %r0, 0; @%p0 bra POLL;
    READY: bar.sync 1;
    ld.global.b32 %r0, [t0]; st.global.b32 [t1], %r0;
"""


@pytest.mark.parametrize(
    "body",
    [HANDOVER, edit(HANDOVER, "@first red.release", "fence.acq_rel.gpu; @first red.relaxed")],
    ids=["release", "fence"],
)
def test_a_cta_waits_for_another(body):
    for device in devices():
        _, out, _ = arrays = tensors()
        run(body, *arrays, device=device, ctas=2)
        assert out.tolist() == list(range(32))


@pytest.mark.parametrize(
    ("old", "new"), [("red.release", "red.relaxed"), ("ld.acquire", "ld.relaxed"), ("bar.sync 0;", "")]
)
def test_a_flag_that_publishes_nothing(old, new):
    assert_reported(edit(HANDOVER, old, new), "unpublished", "[t0], tid", tensors, warning=True, ctas=2)


def test_waiting_for_a_cta_that_has_no_room_is_a_deadlock():
    whole_sm = {"dynamic_shared_bytes": 200_000, "shared_opt_in": 200_000}
    with pytest.raises(Deadlock, match="a change of the value 0 at global memory") as caught:
        run(HANDOVER, *tensors(), device=Device("sm90", sm_count=1), ctas=2, **whole_sm)
    assert source_of(HANDOVER, "POLL:") in str(caught.value)


def test_a_global_store_needs_a_proxy_fence_before_a_bulk_load():
    body = f"""
        {init(1)} st.global.b32 [t0], tid;
        fence.proxy.async.global; bar.sync 0;
        @first {expect(128)} @first {load("smem+128", "g0", 128)} {wait("smem", 0)}
        ld.shared.b32 %r0, [mine+128]; st.global.b32 [t1], %r0;
    """
    for device in devices():
        _, out, _ = arrays = tensors()
        run(body, *arrays, device=device)
        assert out.tolist() == list(range(32))
    assert_reported(edit(body, "async.global", "async.shared::cta"), "proxy-fence", "[t0], tid", tensors)


def test_waiting_for_a_bulk_store_s_read_does_not_cover_its_write():
    body = """
        st.shared.b32 [mine], tid; fence.proxy.async; bar.sync 0;
        @first cp.async.bulk.global.shared::cta.bulk_group [g0], [smem], 128;
        cp.async.bulk.commit_group; cp.async.bulk.wait_group 0; bar.sync 0;
        ld.global.b32 %r0, [t0]; st.global.b32 [t1], %r0;
    """
    for device in devices():
        _, out, _ = arrays = tensors()
        run(body, *arrays, device=device)
        assert out.tolist() == list(range(32))
    assert_reported(edit(body, "wait_group", "wait_group.read"), "race", "ld.global", tensors)


ADDS = {
    "red": "red.global.add.f32 [t0], 0f3F800000;",
    "bulk": """
        st.shared.f32 [mine], 0f3F800000; fence.proxy.async; bar.sync 0;
        @first cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [g0], [smem], 128;
        cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;
    """,
}


@pytest.mark.parametrize("add", ADDS.values(), ids=ADDS)
def test_float_sums_in_no_fixed_order_are_counted(add):
    in_turn = f"""
        POLL: ld.acquire.gpu.global.b32 %r0, [g1]; setp.ne.u32 %p0, %r0, cta; @%p0 bra POLL;
        {add}
        bar.sync 0; @first red.release.gpu.global.add.u32 [g1], 1;
    """
    for device in devices():
        for body, unordered in (add, 2), (in_turn, 0):
            total = zeros(32, np.float32)
            assert run(body, total, zeros(1), device=device, ctas=3).unordered_reductions == unordered
            assert total.tolist() == [3] * 32


def test_integer_sums_have_no_order_to_count():
    total = zeros(1)
    assert run("red.global.add.u32 [g0], 1;", total, ctas=3).unordered_reductions == 0
    assert total.tolist() == [96]


def test_a_dependent_launch_must_wait_for_the_previous_grid():
    producer = "griddepcontrol.launch_dependents; st.global.b32 [t0], tid;"
    consumer = """
        ld.global.b32 %r1, [g2];
        griddepcontrol.wait;
        ld.global.b32 %r0, [t0]; st.global.b32 [t1], %r0;
    """
    hasty = edit(consumer, "griddepcontrol.wait;")

    def run_both(second, device, overlaps):
        _, out, _ = arrays = tensors()
        run(producer, *arrays, device=device)
        run(second, *arrays, device=device, overlaps_previous=overlaps)
        return out.tolist()

    for device in devices():
        assert run_both(consumer, device, True) == run_both(hasty, device, False) == list(range(32))
        with pytest.raises(Hazard, match=r"\[race\].*griddepcontrol.wait") as caught:
            run_both(hasty, device, True)
        assert source_of(hasty, "[t0]") in str(caught.value)


def test_a_seed_fixes_the_interleaving():
    def tickets(seed):
        out = zeros(256)
        body = "atom.global.add.u32 %r0, [g1], 1; st.global.b32 [t0], %r0;"
        run(body, out, zeros(1), device=Device("sm90", seed=seed), warps=8)
        return out.tolist()

    assert tickets(0) == tickets(0) != tickets(1)
