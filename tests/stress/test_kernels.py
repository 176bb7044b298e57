"""The kernels with `precise=True` on the inputs where a standard backward fails, judged by the oracle."""

import pytest
import torch

import warploom
from tests import oracle
from warploom import cli, stress
from warploom.stress.families import generate
from warploom.stress.inputs import OPERANDS, RESULTS, Inputs, pack

wide = pytest.mark.wide
BUDGET = 0.01  # plain relative L2 error, with no floor
hard_families = pytest.mark.parametrize(
    "family", ["kv-offset-16", "sink-12", "ties", "one-hot-16", "logit-std-64"]
)


def errors(machine, inputs, precise=True):
    placed = inputs.to(machine.device)
    leaves = [x.detach().requires_grad_() for x in placed.operands[:3]]
    options = {"causal": inputs.causal}
    with machine.running():
        if inputs.packing is None:
            out = warploom.flash_attn_func(*leaves, precise=precise, **options)
        else:
            out = warploom.flash_attn_varlen_func(*leaves, *placed.packing, precise=precise, **options)
            options |= {name: getattr(inputs.packing, name) for name in ("cu_seqlens_q", "cu_seqlens_k")}
        actual = out, *torch.autograd.grad(out, leaves, placed.d_out)
    expected = (
        oracle.attention(*inputs.operands[:3], **options)[0],
        *oracle.gradients(*inputs.operands, **options),
    )
    found = dict(zip(RESULTS, map(oracle.relative_error, actual, expected), strict=True))
    print(machine.arch, {name: f"{error:.2%}" for name, error in found.items()})
    return found


def over_budget(found):
    return {name: error for name, error in found.items() if not error < BUDGET}


@hard_families
def test_causal_with_grouped_heads(machine, family):
    assert not over_budget(errors(machine, generate(family, 150, heads=2, kv_heads=1, causal=True, seed=1)))


@wide
@hard_families
@pytest.mark.parametrize(
    ("length", "causal", "kv_heads", "seed"), [(65, False, 1, 2), (257, False, 2, 3), (384, True, 2, 4)]
)
def test_other_seeds_lengths_and_masks(machine, family, length, causal, kv_heads, seed):
    inputs = generate(family, length, heads=2, kv_heads=kv_heads, causal=causal, seed=seed)
    assert not over_budget(errors(machine, inputs))


@wide
@hard_families
@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
def test_packed(machine, family, causal):
    lengths = [(129, 129), (0, 0), (40, 140)]
    shape = {"heads": 2, "kv_heads": 1, "causal": causal}
    inputs = pack([generate(family, *each, seed=seed, **shape) for seed, each in enumerate(lengths, 5)])
    assert not over_budget(errors(machine, inputs))


@pytest.fixture(scope="module")
def pythia():
    """Downloads EleutherAI/pythia-14m."""
    from benchmarks.capture_attention import capture

    tensors = capture("EleutherAI/pythia-14m")
    return [
        Inputs(*(tensors[f"layer{layer}.{name}"] for name in OPERANDS), causal=True) for layer in range(6)
    ]


@wide
@pytest.mark.parametrize("layer", range(6))
def test_activations_of_a_real_model(machine, pythia, layer):
    assert not over_budget(errors(machine, pythia[layer]))


@wide
def test_the_default_misses_the_budget_on_that_model(machine, pythia):
    assert errors(machine, pythia[-1], precise=False)["dq"] > 3 * BUDGET


def test_the_command_runs_the_emulated_kernels(arch, capsys):
    cases = ["values/ties/causal/65", "values/huge-logits/causal/65", "invariants/layout/shifted"]
    assert cli.main(["stress", "--emulate", arch, "--only", *cases]) == 0
    printed = capsys.readouterr().out
    assert f"emulates {arch}" in printed
    assert "precise: 3 passed" in printed


@wide
def test_the_kernels_pass_the_memory_and_metadata_cases(arch):
    only = ["memory/*/packed", "memory/unused-rows", "metadata/offsets/past-the-end", "hangs/empty-sequences"]
    report = stress.run("precise", emulate=arch, only=only)
    assert [each.verdict.status for each in report.results] == ["passed"] * 5


@pytest.mark.parametrize(
    ("family", "status", "advice"),
    [("normal", 0, "do not need precise"), ("ties", 1, "tensors need precise")],
)
def test_a_file_gets_an_answer_on_whether_it_needs_precise(family, status, advice, tmp_path, capsys):
    torch.save(dict(zip(OPERANDS, generate(family, 64).operands, strict=True)), tmp_path / "step.pt")
    assert cli.main(["stress", "--device", "cpu", "--inputs", str(tmp_path / "step.pt")]) == status
    assert advice in capsys.readouterr().out
