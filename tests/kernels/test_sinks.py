"""Sinks of any finite size. In base 2 the largest overflow, and large ones are rounded by more than 1."""

import pytest
import torch

from tests import oracle
from tests.kernels.cases import GRADIENT_BUDGET, SHIFTED
from tests.kernels.test_precise import PACKED as PRECISE
from tests.serving.caches import Step

LARGEST = torch.finfo(torch.float32).max
SINKS = [0.5, 1e4 + 0.3, 1.2345e10, 2.4e38, LARGEST, -1e38, -LARGEST, -torch.inf]


@pytest.mark.parametrize("variant", [SHIFTED, PRECISE], ids=str)
def test_both_passes(machine, variant):
    """The first rows see no key, so that their sink has all the weight, however low it is."""
    lengths = ([12], [9]) if variant.ragged else (12, 9)
    case = variant.case(*lengths, heads=len(SINKS), learnable_sink=torch.tensor(SINKS))
    results, expected = case.check(machine), case.expected()
    # A sink with all the weight takes the LSE's whole gradient, which no rounding touches.
    torch.testing.assert_close(results.d_sink[1:5].double(), expected.d_sink[1:5], rtol=1e-5, atol=1e-5)
    assert not results.dq[..., 1:5, :].any()


@pytest.mark.parametrize("splits", [1, 3])
def test_decoding(machine, splits):
    step = Step.normal(1, [300, 0], heads=len(SINKS), key_heads=2, learnable_sink=torch.tensor(SINKS))
    step.check(machine, step.paged(16), num_splits=splits)


@pytest.mark.parametrize("sink", [-20.0, 4.0, 16.0, 24.0, 60.0])
def test_precise_with_a_strong_sink_and_a_gradient_for_the_lse(machine, sink):
    """The keys' weight is then far below the last bit of the sink's."""
    case = PRECISE.case([24], [64], heads=1, learnable_sink=torch.tensor([sink]))
    assert oracle.relative_error(case.run(machine).dq, case.expected().dq) < GRADIENT_BUDGET[PRECISE.dtype]
