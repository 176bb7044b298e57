"""Bounds, alignment, deadlock, and the hardware's limits on a launch."""

import pytest

from tests.emulator.handwritten import devices, edit, expect, init, load, run, source_of, wait, zeros
from warploom.emulator import Deadlock, Device, Hazard, IllegalInstruction, LaunchError, MemoryFault


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        ("ld.global.b32 %r0, [t0+4];", "out of bounds"),
        ("st.global.b32 [t0+-4], 0;", "out of bounds"),
        ("red.global.add.u32 [g0+128], 1;", "out of bounds"),
        ("ld.global.b32 %r0, [%rd0];", "out of bounds"),
        ("ld.global.b32 %r0, [g0+2];", "misaligned"),
        ("st.global.v4.b32 [g0+8], {0, 0, 0, 0};", "misaligned"),
        ("ld.shared.b32 %r0, [mine+8068];", "out of bounds"),
        ("st.shared.b32 [mine+-4], 0;", "out of bounds"),
        ("ld.shared.b32 %r0, [mine+0x1000000];", "out of bounds"),
        ("ld.shared.v2.b32 {%r0, %r1}, [mine];", "misaligned"),
        ("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [mine];", "misaligned"),
        ("@first mbarrier.init.shared.b64 [smem+20], 1;", "misaligned"),
        ("@first " + load("smem+128", "g0+16", 128), "out of bounds"),
        ("@first " + load("smem+8128", "g0", 128), "out of bounds"),
        ("@first " + load("smem+136", "g0", 16), "misaligned"),
        ("@first " + load("smem+128", "g0", 24), "misaligned"),
    ],
)
def test_bad_addresses(line, fault):
    with pytest.raises(MemoryFault, match=fault) as caught:
        run(f"{init(1)}\n{line}", zeros(32))
    assert "body.py:2" in str(caught.value)


def test_the_last_bytes_are_in_bounds():
    out = zeros(32)
    run("st.shared.b32 [mine+8064], tid; ld.shared.b32 %r0, [mine+8064]; st.global.b32 [t0], %r0;", out)
    assert out.tolist() == list(range(32))


def test_deadlock_names_each_warp_and_its_barrier():
    body = f"""
        {init(2)}
        @warp0 bra OTHER;
        bar.sync 3, 96; ret;
        OTHER: @first {expect(0)}
        {wait("smem", 0)}
    """
    for device in devices():
        with pytest.raises(Deadlock) as caught:
            run(body, device=device, warps=3)
        first, second = str(caught.value).split("warps 1, 2 of CTA (0, 0, 0)")
        assert "warp 0 of CTA (0, 0, 0) wait for the mbarrier at 0x400" in first
        assert "1 of 2 arrivals" in first
        assert source_of(body, "try_wait") in first
        assert "barrier 3 (64 of 96 threads)" in second
        assert source_of(body, "bar.sync 3") in second


def test_a_wait_that_gives_up_is_no_deadlock():
    out = zeros(32)
    body = f"""
        {init(1)} mov.u32 %r0, 0;
        AGAIN: mbarrier.test_wait.parity.shared.b64 %p0, [smem], 0;
        add.u32 %r0, %r0, 1; setp.lt.u32 %p0, %r0, 5; @%p0 bra AGAIN; st.global.b32 [t0], %r0;
    """
    run(body, out)
    assert out.tolist() == [5] * 32


@pytest.mark.parametrize(
    ("at_limit", "past_it", "message"),
    [
        ({"dynamic_shared_bytes": 49152}, {"dynamic_shared_bytes": 49153}, "host allows only"),
        (
            {"dynamic_shared_bytes": 232448, "shared_opt_in": 2**18},
            {"dynamic_shared_bytes": 232449},
            "232448",
        ),
        ({"warps": 12, "registers": 168}, {"registers": 169}, "registers"),
        ({"warps": 16, "registers": 128}, {"warps": 13, "registers": 136}, "registers"),
        ({"block": (32, 32, 1)}, {"block": (32, 33, 1)}, "more than 1024"),
        ({"block": (1, 1, 64)}, {"block": (1, 1, 65)}, "the block"),
        ({"grid": (1, 2, 1)}, {"grid": (1, 65536, 1)}, "the grid"),
        ({"grid": (1, 1, 2)}, {"grid": (1, 1, 65536)}, "the grid"),
        ({"ctas": 1}, {"ctas": 2**31}, "the grid"),
        ({"ctas": 1}, {"ctas": 0}, "the grid"),
        ({"ctas": 8, "cluster": 8}, {"ctas": 9, "cluster": 9}, "too large"),
        ({"ctas": 4, "cluster": 2}, {"ctas": 3}, "whole clusters"),
        ({"warps": 2, "directives": ".reqntid 64"}, {"warps": 1}, "reqntid"),
        ({"warps": 2, "directives": ".maxntid 64"}, {"warps": 3}, "more than 64"),
        ({"target": "sm_90a"}, {"target": "sm_100a"}, "cannot run on sm90"),
    ],
)
def test_launch_limits(at_limit, past_it, message):
    assert run("", **at_limit).instructions > 0
    with pytest.raises(LaunchError, match=message):
        run("", **at_limit | past_it)


def reallocate(producer, consumer, device):
    body = f"""
        setp.lt.u32 %p0, warp, 4;
        @%p0 setmaxnreg.dec.sync.aligned.u32 {producer};
        @!%p0 setmaxnreg.inc.sync.aligned.u32 {consumer};
        bar.sync 0;
    """
    return run(body, device=device, warps=12, registers=168)


def test_setmaxnreg_totals():
    for device in devices():
        assert not reallocate(24, 240, device).warnings
        with pytest.raises(Deadlock, match="setmaxnreg totals"):
            reallocate(32, 240, device)


def test_setmaxnreg_must_agree_across_a_warpgroup():
    body = """
        @warp0 setmaxnreg.dec.sync.aligned.u32 24;
        @!warp0 setmaxnreg.dec.sync.aligned.u32 32;
    """
    for device in devices():
        assert not run(edit(body, "24", "32"), device=device, warps=4).warnings
        with pytest.raises(Hazard, match=r"warning \[setmaxnreg\]"):
            run(body, device=device, warps=4)


def test_setmaxnreg_beyond_what_could_ever_be_freed():
    with pytest.raises(LaunchError, match="never free"):
        run("setmaxnreg.inc.sync.aligned.u32 136;", warps=4, registers=128)


@pytest.mark.parametrize(("producer", "consumer"), [(16, 168), (28, 168), (176, 168), (24, 160), (24, 264)])
def test_setmaxnreg_counts_that_do_not_exist(producer, consumer):
    with pytest.raises(IllegalInstruction, match="cannot go this way"):
        reallocate(producer, consumer, Device("sm90"))


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"arch": "sm80"}, ValueError),
        ({"schedule": "soon"}, ValueError),
        ({"sm_count": 0}, ValueError),
        ({"seed": 0.5}, TypeError),
    ],
)
def test_bad_device_options_are_named(options, error):
    with pytest.raises(error, match=next(iter(options))):
        Device(**{"arch": "sm90"} | options)
