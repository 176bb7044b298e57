"""Which kernel a call gets, what happens if there is none, and that calls neither collide nor recompile."""

import warnings

import pytest
import torch

import warploom
from tests import oracle
from tests.kernels.cases import CAPPED, CAUSAL, PACKED, SHARED, SHIFTED, assert_same_bits
from tests.tracing import Trace
from warploom.interface import dispatch, notices, targets
from warploom.store import cache


def operands(dim=64, v_dim=64, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(1, 4, 2, width, generator=generator).to(dtype) for width in (dim, dim, v_dim)]


OBSTACLES = {
    "k is torch.float32": ({"dtype": torch.float32}, {}),
    "q has head dim 520": ({"dim": 520}, {}),
    "v has head dim 520": ({"v_dim": 520}, {}),
    "softmax_scale is so large": ({}, {"softmax_scale": 1e30}),
    "softcap is so extreme": ({}, {"softcap": 1e30}),
}


@pytest.fixture
def gpu_without_kernels(arch, monkeypatch):
    """A target as a real GPU has it: not strict. Calls that fall back never ask it for a function."""
    monkeypatch.setattr(dispatch, "target_of", lambda _: targets.Target(arch, 132, None))
    monkeypatch.setattr(notices, "_warned", set())
    monkeypatch.delenv("WARPLOOM_STRICT", raising=False)


@pytest.mark.usefixtures("gpu_without_kernels")
@pytest.mark.parametrize("reason", OBSTACLES)
def test_a_fall_to_the_reference_path_warns_once_with_its_reason(reason):
    sizes, options = OBSTACLES[reason]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        outs = [warploom.flash_attn_func(*operands(**sizes), **options) for _ in range(2)]
    assert [(reason in str(each.message), each.filename) for each in caught] == [(True, __file__)]
    assert oracle.relative_error(outs[1], oracle.attention(*operands(**sizes), **options)[0]) < 0.005


@pytest.mark.usefixtures("gpu_without_kernels")
def test_strict_makes_the_fall_an_error(monkeypatch):
    monkeypatch.setenv("WARPLOOM_STRICT", "1")
    with pytest.raises(NotImplementedError, match="head dim 520"):
        warploom.flash_attn_func(*operands(dim=520))


@pytest.mark.parametrize("reason", OBSTACLES)
def test_emulation_is_strict_and_explain_gives_the_same_reason(arch, reason):
    sizes, options = OBSTACLES[reason]
    with warploom.emulate(arch):
        explanation = warploom.explain(*operands(**sizes), **options)
        with pytest.raises(NotImplementedError, match=reason):
            warploom.flash_attn_func(*operands(**sizes), **options)
    assert explanation.kernel is None
    assert reason in str(explanation)


def test_a_cpu_takes_the_reference_path_in_silence(monkeypatch):
    monkeypatch.setenv("WARPLOOM_STRICT", "1")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert warploom.flash_attn_func(*operands()).isfinite().all()
    assert "q is on cpu" in warploom.explain(*operands()).reason


def test_explain_names_the_kernels_that_run(machine):
    case = PACKED.case([3], [5], heads=1).to(machine)
    with machine.running():
        explanation = warploom.explain(*case[:3], deterministic=True, **case.options)
        case.attend()
    assert [explanation.kernel, explanation.backward_kernel] == [spec.name for spec in machine.specs]


@pytest.mark.parametrize("variant", SHARED, ids=str)
def test_masks_and_options_are_specialised(arch, variant):
    spec = variant.spec("backward", arch)
    for field in "mask", "bottom_right", "ragged", "softcap", "alibi", "deterministic":
        assert getattr(spec, field) == getattr(variant, field), field
    assert spec.prescale == variant.negative_scale


def test_equal_dense_lengths_take_the_kernel_for_offset_0(arch):
    with warploom.emulate(arch):
        aligned = [warploom.explain(*operands(), causal=True, bottom_right=each) for each in (True, False)]
    assert aligned[0] == aligned[1]
    assert "bottom_right" not in aligned[0].kernel


def test_emulation_ends_with_its_block_but_its_backward_does_not(arch):
    case = SHIFTED.case(3, 5, heads=1)
    with warploom.emulate(arch) as device:
        out = warploom.flash_attn_func(case.q.requires_grad_(), case.k, case.v, **case.options)
    assert warploom.explain(*case[:3]).kernel is None
    out.backward(case.d_out)
    assert sum(launch.mma_flops > 0 for launch in device.launches) == 2


def test_calls_do_not_depend_on_those_before_them(machine, monkeypatch):
    """What a careless cache key leaves out: a softcap, a zero stride, a length that fits one tile."""
    short = CAUSAL.case(20, 20, heads=1)
    cases = [
        short,
        *(CAPPED.case(20, 20, heads=1, softcap=cap) for cap in (1.0, 30.0)),
        short._replace(d_out=short.d_out[:, :1].expand_as(short.d_out)),
        CAUSAL.case(CAUSAL.tiles(machine.arch)[0] + 1, 20, heads=1),
    ]
    first = [case.check(machine) for case in cases]
    # Again in the other order, and with what the disk holds.
    monkeypatch.setattr(cache, "_in_memory", {})
    monkeypatch.setattr(cache, "_compile", lambda spec: pytest.fail(f"{spec.name} was compiled again"))
    targets._gpu_function.cache_clear()
    for case, results in zip(cases[::-1], first[::-1], strict=True):
        assert_same_bits(case.run(machine), results)


def test_new_lengths_and_tensor_hints_neither_recompile_nor_read_the_device(machine):
    specs = set()
    for length in range(1, 21):
        case = PACKED.case([length], [2 * length], heads=1).to(machine)
        hints = {f"max_seqlen_{side}": machine.put(torch.tensor(length)) for side in "qk"}
        with machine.running(), Trace() as trace:
            case.attend(**hints)
        specs.update(machine.specs)
        assert "_local_scalar_dense" not in trace.ops
    assert len(specs) == 2
