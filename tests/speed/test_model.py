"""The cycle model: on traces whose time is known, on FlashAttention-4, and on our kernels."""

import json

import numpy as np
import pytest

import warploom
from tests.dropin.inputs import run_python
from tests.kernels.cases import FULL
from warploom.emulator import ptx, trace
from warploom.emulator.launch import Launch
from warploom.timing import attention, chips
from warploom.timing.chips import CHIPS
from warploom.timing.simulation import simulate

HOPPER = CHIPS["sm90"]
EX2, FMA = range(2)
STATEMENTS = ptx.parse(
    """.version 8.0 .target sm_90a .address_size 64
    .visible .entry kernel() { .reg .f32 %f<2>;
    ex2.approx.ftz.f32 %f0, %f1; fma.rn.f32 %f0, %f1, %f1, %f1; ret; }"""
)["kernel"].statements
# TFLOP/s at dim 128 with no mask: cudnn-frontend's benchmarks on H200, and flash-attention's own on B200.
PUBLISHED = {"sm90": {"forward": 750, "backward": 641}, "sm100": {"forward": 1535, "backward": 1360}}


def cycles(events_by_warp):
    warps = [trace.WarpTrace(0, 0, warp, STATEMENTS, events) for warp, events in events_by_warp.items()]
    return simulate(Launch("test", "", b"", (1, 1, 1), (256, 1, 1), trace=warps), HOPPER).cycles


def test_warps_of_one_quarter_share_its_units():
    assert cycles({0: [EX2] * 64}) == cycles({0: [EX2] * 64, 1: [EX2] * 64}) == 512
    assert cycles({0: [EX2] * 64, 4: [EX2] * 64}) == 1024
    assert cycles({0: [EX2] * 64 + [FMA] * 256}) == 512
    assert cycles({0: [EX2] * 64 + [FMA] * 960}) == 1024


def test_a_wait_follows_the_last_arrival():
    arrivals = {0: [EX2] * 64 + [trace.Arrive("x")], 1: [trace.Arrive("x")]}
    assert cycles({**arrivals, 2: [trace.Await("x"), *[FMA] * 32]}) == 512 + chips.ARRIVAL + 32


def test_an_mma_runs_under_what_comes_before_its_wait():
    mmas = [trace.Multiply(128, 0, (0,), number) for number in range(8)]
    assert cycles({0: [*mmas, *[EX2] * 64, trace.Await(7)]}) == 512 + HOPPER.mma_latency
    assert cycles({0: [*mmas, trace.Await(7), *[EX2] * 64]}) == 1024 + HOPPER.mma_latency


def test_shared_memory_can_bound_an_mma():
    assert cycles({0: [trace.Multiply(16, 128 * 100, (0,), 0)]}) == 100


@pytest.mark.parametrize(
    ("stride", "size", "wavefronts", "conflicts"),
    [(4, 4, 1, 0), (0, 16, 1, 0), (16, 16, 4, 0), (8, 4, 2, 1), (128, 16, 32, 28)],
)
def test_bank_conflicts(stride, size, wavefronts, conflicts):
    assert trace.shared_access(np.arange(32) * stride, size, True)[:2] == (wavefronts, conflicts)


def traced_forward(arch, batch, len_q, len_k):
    with warploom.emulate(arch, sm_count=1, trace=True) as device:
        warploom.flash_attn_func(*FULL.case(len_q, len_k, batch=batch, heads=1)[:3])
    return device.launches


def test_a_timeline_has_a_track_for_each_warp_and_engine(arch, tmp_path):
    (launch,) = traced_forward(arch, 1, 128, 512)
    timeline = simulate(launch, CHIPS[arch])
    flops_each_cycle = 4096 if arch == "sm90" else 8192
    assert timeline.share() * timeline.cycles * flops_each_cycle * np.prod(launch.cluster) == pytest.approx(
        launch.mma_flops
    )
    timeline.write(tmp_path / "timeline.json")
    events = json.loads((tmp_path / "timeline.json").read_text())["traceEvents"]
    names = {each["args"]["name"] for each in events if each["ph"] == "M"}
    assert {"SM 0, modelled", "L2 read", *(f"warp {number:2}" for number in range(launch.warps))} <= names
    assert any(each["name"].startswith("wait at forward.py:") and each["dur"] > 0 for each in events)


def test_a_launch_without_a_trace_is_refused():
    with pytest.raises(ValueError, match="trace=True"):
        simulate(Launch("test", "", b"", (1, 1, 1), (32, 1, 1)), HOPPER)


@pytest.mark.wide
def test_three_small_runs_predict_a_larger_one(arch):
    chip, tiles = CHIPS[arch], FULL.configs(arch)[0][:2]
    predicted = attention.seconds(
        lambda *sizes: traced_forward(arch, *sizes), attention.Shape("forward", 2048), *tiles, chip
    )
    (launch,) = traced_forward(arch, 1, 2048, 2048)
    whole = simulate(launch, chip).cycles * np.prod(launch.cluster) / (chip.hertz * chip.sm_count)
    assert predicted == pytest.approx(whole, rel=0.03)


def peer_rate(arch, kind, **changes):
    program = f"""
import sys; sys.path.insert(0, "benchmarks")
from functools import partial
from libraries import CHIPS, Call, FlashAttention4
from warploom.timing import attention
peer, call, shape = FlashAttention4({arch!r}), Call({kind!r}, 128), attention.Shape({kind!r}, 8192)
seconds = attention.seconds(partial(peer.run, call), shape, *peer.prepare(call, **{changes}), CHIPS[{arch!r}])
print(shape.useful_flops(128, 128) / seconds / 1e12)
"""
    return float(run_python("-c", program).split()[-1])


@pytest.mark.wide
@pytest.mark.parametrize("kind", ["forward", "backward"])
def test_flash_attention_4_is_modelled_near_its_published_rate(arch, kind):
    assert peer_rate(arch, kind) == pytest.approx(PUBLISHED[arch][kind], rel=0.15)


@pytest.mark.wide
def test_the_model_sees_the_loss_of_its_overlap():
    """FlashAttention-3's paper measures 0.88."""
    assert 0.8 < peer_rate("sm90", "forward", intra_wg_overlap=False) / peer_rate("sm90", "forward") < 0.95
