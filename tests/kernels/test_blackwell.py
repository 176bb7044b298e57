"""What only Blackwell's kernels do. The tests that take `arch` cover the rest."""

import re

import pytest
import torch

from tests.kernels.cases import CAUSAL, FULL, NARROW, SHARED, SHIFTED, WIDEST
from tests.kernels.machine import Machine
from warploom.kernels import tuning
from warploom.kernels.blackwell.budget import TENSOR_COLUMNS
from warploom.native import sass
from warploom.store import cache


@pytest.fixture
def blackwell():
    return Machine.best("sm100")


@pytest.mark.parametrize("growth", [5.0, 7.9, 8.1, 30.0])
@pytest.mark.parametrize(
    "variant", [NARROW, pytest.param(WIDEST._replace(mask="full"), marks=pytest.mark.wide)], ids=str
)
def test_a_maximum_that_grows_with_each_block(blackwell, variant, growth):
    """The output is rescaled only once the maximum has grown by 8 in base 2. Keys are visited last first."""
    tile_k = variant.configs("sm100")[0].tile_k
    case = variant.case([24], [4 * tile_k], heads=1)
    visit = torch.tensor([3, 2, 1, 0])
    case.q[..., 0] = 0
    case.q[::2, :, 0] = variant.dim**0.5  # every other row, so that a warp holds both kinds
    case.k[..., 0] = (visit * growth * torch.log(torch.tensor(2.0))).repeat_interleave(tile_k)[:, None]
    results = case.run(blackwell)
    case.judge_forward(results.out, results.lse, case.expected())


def test_the_polynomial_is_as_accurate_as_it_claims(blackwell):
    """The LSE is not rounded to 16 bits, so it shows the error of the weights."""
    tile_k = NARROW.configs("sm100")[0].tile_k
    case = NARROW.case([256], [tile_k], heads=1, softmax_scale=1.0)
    case.q.zero_()[:, 0, 0] = torch.linspace(0, 1, 256)
    case.k.zero_()[:, 0, 0] = torch.linspace(-3, 0, tile_k)
    lse = case.run(blackwell).lse
    assert (lse.double() - case.expected().lse).abs().max() < 1.1e-4


@pytest.mark.parametrize("column", range(0, 16, 2))
def test_a_nan_score_shows_in_any_column(blackwell, column):
    case = NARROW.case([3], [16], heads=1)
    case.k[column] = torch.nan
    results = case.run(blackwell)
    assert results.out.isnan().all()
    assert results.lse.isnan().all()


@pytest.mark.parametrize("kind", ["forward", "backward"])
def test_the_mmas_are_tcgen05(kind):
    opcodes = set(re.findall(r"\b\w*MMA\b", sass.disassemble(cache.get(CAUSAL.spec(kind, "sm100")).cubin)))
    assert opcodes == {"UTCHMMA"}


@pytest.mark.parametrize(
    "variant", [x if x is SHIFTED else pytest.param(x, marks=pytest.mark.wide) for x in SHARED], ids=str
)
def test_sm103(variant):
    machine = Machine.best("sm103")
    lengths = ([40], [150]) if variant.ragged else (40, 150)
    variant.case(*lengths, heads=1).check(machine)
    forward, backward = map(cache.get, machine.specs)
    assert ".target sm_103a" in forward.ptx
    assert ".target sm_103a" in backward.ptx
    assert sass.softmax_loops(forward.cubin)[0].polynomials == 0


def test_every_pair_of_dims_fits_in_tensor_and_shared_memory():
    """The backward's pairs have one shape each, which other tests run."""
    from warploom.kernels.blackwell import forward
    from warploom.kernels.blackwell.backward import dq, single

    for kind in "forward", "backward":
        dims = {tuning.padded_dim(kind, dim) for dim in range(8, 257, 8)}
        for qk_dim, v_dim in ((a, b) for a in dims for b in dims):
            spec = FULL._replace(dim=qk_dim, v_dim=v_dim).spec(kind, "sm100")
            if kind == "forward":
                shapes = forward.Shapes(spec)
                assert shapes.out_column(shapes.halves) <= TENSOR_COLUMNS
                continue
            for config in (each for each in tuning.legal_configs(spec) if each.ctas == 1):
                shapes = single.Shapes(spec._replace(config=config))
                assert max(shapes.dk_column + qk_dim, shapes.dv_column + v_dim) <= TENSOR_COLUMNS
                streams = sum(each.size for each in shapes.buffers.values())
                staged_dq = 2 * shapes.dq_stages * config.tile_q * dq.DQ_PIECE
                assert spec.chip.fits(streams + shapes.d_scores.size + staged_dq)
