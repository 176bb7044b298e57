"""`precise=True` with the options that change what a row of dS sums to, and with huge logits."""

import pytest
import torch
from torch import bfloat16, float16

import warploom
from tests import oracle
from tests.kernels.cases import SHIFTED, Variant, assert_same_bits
from tests.tracing import ints

wide = pytest.mark.wide
BUDGET = 0.01
PACKED = Variant(bfloat16, 64, 64, "causal", bottom_right=True, ragged=True, deterministic=True, precise=True)


def with_offsets(case, size=16):
    """Every key, and every value, shares a large part."""
    signs = torch.randn(2, 256, generator=torch.Generator().manual_seed(1)).sign() * size
    k, v = ((x + sign[: x.shape[-1]]).to(x.dtype) for x, sign in zip((case.k, case.v), signs, strict=True))
    return case._replace(k=k, v=v)


def errors(actual, expected, names=("out", "dq", "dk", "dv", "d_sink")):
    pairs = ((getattr(actual, name), getattr(expected, name)) for name in names)
    return [oracle.relative_error(mine, wanted) for mine, wanted in pairs if wanted is not None]


@pytest.mark.parametrize(("sinks", "d_lse"), [(False, False), (False, True), (True, False), (True, True)])
def test_offsets_with_sinks_and_a_gradient_for_the_lse(machine, sinks, d_lse):
    """The first sequence starts with rows that see no key, and the second ends in unused rows."""
    case = with_offsets(PACKED.case([50, 40], [30, 150], sinks=sinks, d_lse=d_lse, seqused_q=ints(50, 33)))
    assert max(errors(case.run(machine), case.expected())) < BUDGET


def test_the_default_fails_on_the_same_input(machine):
    case = with_offsets(SHIFTED.case(40, 150, d_lse=False))
    assert errors(case.run(machine), case.expected(), ["dq"])[0] > 10 * BUDGET


def test_normal_inputs_keep_the_usual_budgets_and_repeat_exactly(machine):
    tile_q, tile_k = PACKED.tiles(machine.arch)
    case = PACKED.case([tile_q + 1], [2 * tile_k + 3], heads=1)
    assert_same_bits(case.check(machine, schedule="late"), case.run(machine, schedule="early", seed=1))
    assert not any(launch.unordered_reductions for launch in machine.launches)


def test_nan_in_another_sequence_or_in_unused_rows_changes_nothing(machine):
    case = PACKED.case([20, 30], [40, 25], seqused_q=ints(15, 30), seqused_k=ints(35, 25))
    clean = case.run(machine)
    for x, used in zip((case.q, case.k, case.v, case.d_out), (15, 35, 35, 15), strict=True):
        x[used:] = torch.nan
    dirty = case.run(machine)
    for name, span in ("out", 20), ("dq", 20), ("dk", 40), ("dv", 40):
        assert torch.equal(getattr(dirty, name)[:span], getattr(clean, name)[:span]), name


def test_a_huge_logit(machine):
    """With a fused multiply-add, the one score would differ from its own maximum by more than 128."""
    case = PACKED.case([1], [1], heads=1, d_lse=False)
    for x in case[:3]:
        x.fill_(133120)
    results = case.run(machine)
    assert torch.equal(results.out, case.v)
    assert torch.equal(results.dv, case.d_out)
    assert not results.dq.any()
    assert results.dk.isfinite().all()


@pytest.mark.parametrize("spread", [1e4, 1e7, 1e10])
def test_huge_logits_that_differ(machine, spread):
    """Small integers times a power of two, so that the scores are exact in any order of summation."""
    case = PACKED.case([40], [150], heads=1, d_lse=False)
    power = 2.0 ** round(torch.tensor(spread).log2().item())
    case = case._replace(q=case.q.mul(4).round() * power, k=case.k.mul(4).round())
    results = case.run(machine)
    assert all(x.isfinite().all() for x in results[:5])
    assert max(errors(results, case.expected(), ["out", "dv"])) < BUDGET


@wide
@pytest.mark.parametrize(
    "variant",
    [
        Variant(bfloat16, 128, 128, "full"),
        Variant(float16, 40, 40, "window", alibi=True),
        Variant(bfloat16, 192, 128, "causal", negative_scale=True),
        Variant(bfloat16, 256, 256, "causal", ragged=True),
    ],
    ids=str,
)
def test_offsets_in_other_kernels(machine, variant):
    tile_q, tile_k = variant.tiles(machine.arch)
    lengths = ([tile_q + 9], [tile_k + 70]) if variant.ragged else (tile_q + 9, tile_k + 70)
    case = with_offsets(variant._replace(precise=True).case(*lengths, d_lse=False))
    assert max(errors(case.run(machine), case.expected())) < BUDGET


@wide
def test_a_softcap_keeps_all_but_the_correction_of_dq(machine):
    case = Variant(bfloat16, 64, 64, "causal", softcap=True, precise=True).case(150, 150, d_lse=False)
    case = case._replace(v=with_offsets(case).v)
    assert max(errors(case.run(machine), case.expected())) < BUDGET


def test_the_reference_path_is_precise_too():
    case = with_offsets(PACKED.case([50, 40], [30, 150], sinks=True))
    results = case.attend()
    assert (results.out.dtype, results.lse.dtype, results.dq.dtype) == (bfloat16, torch.float32, bfloat16)
    assert max(errors(results, case.expected())) < BUDGET


def test_it_is_refused_where_it_cannot_work():
    q = torch.zeros(1, 2, 1, 64, dtype=bfloat16)
    with pytest.raises(ValueError, match="precise=True needs more of the forward"):
        warploom.flash_attn_backward(q, q, q, q, q, torch.zeros(1, 1, 2), precise=True)
    with pytest.raises(ValueError, match="precise=True is for the backward"):
        warploom.flash_attn_func(*[q.to(torch.float8_e4m3fn)] * 3, precise=True)
    with pytest.raises(TypeError, match="precise must be True or False"):
        warploom.flash_attn_func(q, q, q, precise="yes")
