"""The cycle model: on traces whose time is known, and on our kernels."""

import json

import numpy as np
import pytest

import warploom
from tests.kernels.cases import FULL
from warploom.emulator import ptx, trace
from warploom.emulator.launch import Launch
from warploom.timing import chips, costs
from warploom.timing.chips import CHIPS
from warploom.timing.simulation import simulate

HOPPER = CHIPS["sm90"]
EX2, FMA = range(2)
STATEMENTS = ptx.parse(
    """.version 8.0 .target sm_90a .address_size 64
    .visible .entry kernel() { .reg .f32 %f<2>;
    ex2.approx.ftz.f32 %f0, %f1; fma.rn.f32 %f0, %f1, %f1, %f1; ret; }"""
)["kernel"].statements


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


def test_a_bulk_store_frees_its_source_only_when_it_has_landed():
    store = trace.Copy(0x60 * 32, ("read", "written"), 0, None)
    sending = 0x60 * 32 / HOPPER.assumed.l2_write_bytes
    for signal in store.signals:
        assert (
            cycles({0: [store, trace.Await(signal)]}) == chips.TMA_ISSUE + sending + HOPPER.assumed.l2_latency
        )


@pytest.mark.parametrize(
    ("statement", "paid"),
    [
        ("fence.acq_rel.gpu", ["l2_latency", "l1_flush"]),
        ("fence.proxy.async.shared::cta", ["cta_fence"]),
        ("fence.release.sync_restrict::shared::cta.cluster", ["cta_fence"]),
        ("barrier.cluster.arrive", ["l2_latency"]),
        ("barrier.cluster.arrive.relaxed", []),
        ("barrier.cluster.wait", ["l1_flush"]),
    ],
)
def test_a_fence_costs_what_ptxas_makes_of_it(statement, paid):
    text = f".version 8.0 .target sm_90a .address_size 64 .visible .entry kernel() {{ {statement}; }}"
    (cost,) = costs.costs_of(ptx.parse(text)["kernel"].statements, HOPPER)
    assert cost.latency == sum(getattr(HOPPER.assumed, name) for name in paid)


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
