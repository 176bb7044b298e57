"""The stress tests' own float64 attention, families and floor."""

import pytest
import torch

from tests import oracle
from warploom.stress import baselines
from warploom.stress.families import FAMILIES, generate
from warploom.stress.inputs import RESULTS, pack
from warploom.stress.scoring import judge


def from_oracle(inputs):
    options = {"causal": inputs.causal, "softmax_scale": inputs.softmax_scale}
    if inputs.packing:
        options |= {"cu_seqlens_q": inputs.packing.cu_seqlens_q, "cu_seqlens_k": inputs.packing.cu_seqlens_k}
    out, _ = oracle.attention(*inputs.operands[:3], **options)
    return dict(zip(RESULTS, (out, *oracle.gradients(*inputs.operands, **options)), strict=True))


def logits(inputs):
    return torch.einsum("bihd,bjhd->bhij", inputs.q.double(), inputs.k.double()) * inputs.scale


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("packed", [False, True])
def test_float64_agrees_with_the_oracle_in_blocks_of_rows(packed, causal, monkeypatch):
    monkeypatch.setattr(baselines, "_BLOCK_SCORES", 100)
    shape = {"heads": 4, "kv_heads": 2, "dim": 16, "causal": causal}
    if packed:
        inputs = pack([generate("normal", *each, **shape) for each in [(9, 30), (0, 3), (4, 0), (40, 11)]])
    else:
        inputs = generate("normal", 33, 20, batch=2, **shape)._replace(softmax_scale=-0.3)
    exact, naive, _ = baselines.baselines(inputs)
    for name, expected in from_oracle(inputs).items():
        assert oracle.relative_error(exact[name], expected) < 1e-12
        assert 0.001 < oracle.relative_error(naive[name], expected) < 0.01


@pytest.mark.parametrize("dim", [64, 128])
def test_families_have_the_logits_that_they_name(dim):
    def of(family):
        return logits(generate(family, 128, dim=dim))

    assert of("logit-std-64").std() == pytest.approx(64, rel=0.05)
    assert of("logits-minus-120").mean() == pytest.approx(-120, rel=0.02)
    assert torch.allclose(of("sink-12")[..., 0], torch.tensor(12.0).double(), rtol=0.01)
    assert torch.allclose(of("one-hot-16").diagonal(0, -2, -1), torch.tensor(16.0).double(), rtol=0.01)
    ties = of("ties")
    assert torch.equal(ties[..., 0], ties[..., 1])
    assert torch.equal(ties[..., 0], ties.amax(-1))


@pytest.mark.parametrize("family", ["logit-std-64", "kv-offset-16", "sink-12", "one-hot-16", "ties"])
def test_the_floor_does_not_hide_an_error_of_three_percent(family):
    inputs = generate(family, 192)
    for name in RESULTS:
        results = from_oracle(inputs)
        results[name] *= 1.03
        assert {each.message.split()[0] for each in judge(inputs, results, 0.01).findings} == {name}


def test_a_gradient_of_zero_may_hold_noise_but_no_more():
    inputs = generate("normal", 1)
    results = from_oracle(inputs)
    assert not results["dq"].any()
    assert not judge(inputs, results | {"dq": results["dq"] + 1e-7}, 0.01).findings
    assert judge(inputs, results | {"dq": results["dq"] + 1e-5}, 0.01).findings


@pytest.mark.parametrize("family", FAMILIES)
def test_rightly_rounded_results_pass_with_no_bias(family):
    inputs = generate(family, 65, 130, heads=4, kv_heads=2, causal=True)
    verdict = judge(inputs, {name: x.bfloat16().double() for name, x in from_oracle(inputs).items()}, 0.01)
    assert not verdict.findings
    assert max(score.bias for score in verdict.scores.values()) < 1e-4
