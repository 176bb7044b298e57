"""Inputs on which attention kernels are known to give NaN or wrong numbers."""

import pytest
import torch

from tests import oracle
from tests.kernels.cases import (
    CAPPED,
    CAUSAL,
    FULL,
    GRADIENT_BUDGET,
    NARROW,
    ODD_SCALE,
    OUT_BUDGET,
    SHIFTED,
    WINDOW,
    assert_same_bits,
)
from tests.tracing import assert_identical


def running_mean(v):
    return v.double().cumsum(1) / torch.arange(1, v.shape[1] + 1)[:, None, None]


@pytest.mark.parametrize("variant", [FULL, NARROW], ids=str)
@pytest.mark.parametrize(("len_q", "len_k"), [(1, 1), (64, 64), (65, 65), (1, 128), (192, 192)])
def test_very_negative_logits_beside_the_zeros_that_pad_a_tile(machine, variant, len_q, len_k):
    """A padding key scores 0. Unless it is masked, its weight of exp(120) overflows."""
    lengths = ([len_q], [len_k]) if variant.ragged else (len_q, len_k)
    case = variant.case(*lengths, heads=1, softmax_scale=0.125)
    case.q[..., 0], case.k[..., 0] = 31, -31
    actual, expected = case.run(machine), case.expected()
    # All keys share channel 0, so its dQ is -31 times a sum of dS that nearly cancels. It is held to the
    # scale of its terms: the rounding of dS is 31 times as large there as in any other channel.
    residue = (actual.dq - expected.dq)[..., 0].norm() / 31
    assert residue < GRADIENT_BUDGET[variant.dtype] * expected.dq[..., 1:].norm() * variant.dim**-0.5 * 2
    case.judge(actual._replace(dq=actual.dq[..., 1:]), expected._replace(dq=expected.dq[..., 1:]))


def test_scores_below_any_finite_stand_in_for_minus_infinity(machine):
    case = CAUSAL.case(8, 8, heads=1)
    case.q.fill_(32), case.k.fill_(-32)
    assert oracle.relative_error(case.run(machine).out, running_mean(case.v)) < OUT_BUDGET[CAUSAL.dtype]


def test_rows_with_no_visible_key(machine):
    case = SHIFTED.case(130, 3, key_heads=2)
    results = case.check(machine)
    assert results.lse[..., :127].isneginf().all()
    assert not results.out[:, :127].any()
    assert not results.dq[:, :127].any()
    # They add nothing to dK and dV, even if a loss on their LSE of -inf sends back NaN.
    case.d_out[:, :127], case.d_lse[..., :127] = 1000, torch.nan
    assert_same_bits(case.run(machine), results)


def test_a_tile_with_no_visible_key_at_all(machine):
    tile_q, _ = SHIFTED.tiles(machine.arch)
    SHIFTED.case(tile_q + 30, 24, heads=1).check(machine)


def test_keys_that_nobody_sees_get_exact_zeros(machine):
    _, tile_k = CAUSAL.tiles(machine.arch)
    results = CAUSAL.case(5, 2 * tile_k + 1, heads=1).check(machine)
    assert results.dv[:, :5].all()
    assert not results.dk[:, 5:].any()
    assert not results.dv[:, 5:].any()


@pytest.mark.parametrize("scale", [0.0, -0.0, -0.125, 1e-30])
def test_a_zero_or_negative_scale(machine, scale):
    case = ODD_SCALE.case(8, 8, heads=1, softmax_scale=scale)
    results = case.check(machine)
    if scale == 0:
        assert oracle.relative_error(results.out, running_mean(case.v)) < OUT_BUDGET[ODD_SCALE.dtype]


def test_a_large_scale(machine):
    case = ODD_SCALE.case(40, 40, heads=1, softmax_scale=128.0)
    case._replace(q=case.q / 1024).check(machine)


@pytest.mark.parametrize(
    ("window", "causal"),
    [((-1, -1), False), ((None, None), False), (None, False), ((-1, 0), True), ((None, 0), True)],
    ids=str,
)
def test_an_unbounded_side_is_minus_one_or_none(machine, window, causal):
    results = FULL.case(40, 40, heads=1, window_size=window).run(machine)
    assert {spec.mask for spec in machine.specs} == {"causal" if causal else "full"}
    plain = FULL.case(40, 40, heads=1, causal=causal)
    plain.judge(results, plain.expected())


@pytest.mark.parametrize("window", [(2**31 - 1, 0), (2**70, 0), (2**31 - 1, 2**31 - 1)], ids=str)
def test_a_huge_window_does_not_wrap(machine, window):
    results = WINDOW.case(40, 50, heads=1, window_size=window).run(machine)
    plain = WINDOW.case(40, 50, heads=1, window_size=(-1, -1), causal=window[1] == 0)
    plain.judge(results, plain.expected())


def test_a_window_of_one_key_returns_its_value(machine):
    case = WINDOW.case(70, 70, heads=1, window_size=(0, 0))
    assert_identical(case.check(machine).out, case.v)


def test_a_loss_on_the_lse_alone(machine):
    case = CAUSAL.case(64, 64)
    results = case._replace(d_out=None, d_lse=torch.ones(()).expand(1, 2, 64)).check(machine)
    assert results.dq.any()
    assert not results.dv.any()


def test_the_backward_applies_a_softcap_that_saturates(machine):
    case = CAPPED.case(64, 64, softcap=5.0)
    case._replace(q=case.q * 8).check(machine)


@pytest.mark.parametrize("operand", ["q", "k", "v"])
def test_nan_in_a_visible_row_stays_visible(machine, operand):
    case = SHIFTED.case(5, 9, heads=1)
    getattr(case, operand)[0, 4] = torch.nan
    assert case.run(machine).out[0, 4].isnan().all()
