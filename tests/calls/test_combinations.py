"""Seeded combinations of options, layouts, lengths and ways of calling, judged against float64 row by row.

A test's name is its seed, and a failure prints what was drawn. See draws.py and ways.py to add to them.
"""

import itertools
import random
from contextlib import nullcontext

import pytest
import torch

from tests.calls import draws
from tests.calls.ways import DRIVERS, FORWARD, WRAPPERS
from tests.kernels.cases import CAPPED_LSE_TOLERANCE, CAUSAL, LSE_TOLERANCE, SHARED, Results
from warploom.core.arguments import make_problem
from warploom.core.signature import signature_of

# A row may be off by this share of its norm. 16-bit results get three roundings' worth.
ROW_BUDGET = {torch.bfloat16: 3 * 2**-8, torch.float16: 3 * 2**-11, torch.float32: 2e-5, torch.float64: 1e-12}
# Terms of size 1 cancel in a gradient, and leave their rounding. So each entry counts as at least this large.
GRADIENT_FLOOR = 0.25
# What tests/serving compiles: four query heads on a key head, and few queries.
DECODING = CAUSAL._replace(bottom_right=True, ragged=True)

each_driver = pytest.mark.parametrize("driver", DRIVERS)


def seeds(quick, wide):
    marked = [pytest.param(seed, marks=[pytest.mark.wide] * (seed >= quick)) for seed in range(wide)]
    return pytest.mark.parametrize("seed", marked)


def decodes(case):
    """Few queries take the decode kernel, which the cache's driver covers."""
    return signature_of(make_problem(*case[:3], **case.options)).for_serving is not None


def judge(case, actual, expected):
    budget = ROW_BUDGET[case.q.dtype]
    assert (actual.out.dtype, actual.out.shape) == (case.q.dtype, expected.out.shape)
    tolerance = LSE_TOLERANCE + CAPPED_LSE_TOLERANCE * case.options.get("softcap", 0)
    torch.testing.assert_close(actual.lse.detach().cpu().double(), expected.lse, rtol=1e-6, atol=tolerance)
    # Delta comes from the rounded out. That error, times the row's mean key, shows where a row has few keys.
    from_delta = expected.out.square().sum(-1) * case.v.shape[-1] ** -0.5
    for name, x, wanted in zip(Results._fields, actual, expected, strict=True):
        if name == "lse" or x is None:
            continue
        assert x.shape == wanted.shape, name
        # The sinks are fp32, and their gradient sums over all rows.
        terms = case.q.shape[:-2].numel() * case.v.shape[-1] if name == "d_sink" else x.shape[-1]
        share = max(budget, ROW_BUDGET[torch.float32]) if name == "d_sink" else budget
        floor = 0 if name == "out" else GRADIENT_FLOOR * terms**0.5
        floor += {"dq": from_delta, "dk": from_delta.max()}.get(name, 0)
        error = (x.detach().cpu().double() - wanted).norm(dim=-1)
        size = wanted.norm(dim=-1)
        if name == "out" and x.shape[-1] == 4:  # so few entries may all cancel, but their rounding does not
            size = size.clamp(min=(size > 0) * max(case.k.shape[-3], 1) ** -0.5)
        wrong = ~(error <= share * (size + floor) + x.shape[-1] * 2**-24 * (x.dtype == torch.float16))
        assert not wrong.any(), f"{name} is off by {error[wrong][:4]} in rows {wrong.nonzero()[:4].tolist()}"
    if actual.dq is not None:
        assert not actual.dq.cpu()[(expected.out == 0).all(-1)].any()
        unseen = (expected.dv == 0).all(-1)
        assert not torch.cat([actual.dk, actual.dv], -1).cpu()[unseen].any()


def check(rng, driver, case, machine=None, compiles=0.3):
    """`compiles` is the chance of torch.compile, which takes seconds."""
    run, wrappers, lacks = FORWARD if driver == "forward" else DRIVERS[driver]
    case = case._replace(options={name: x for name, x in case.options.items() if name not in lacks})
    chosen = [name for name in wrappers if rng.random() < (compiles if name == "compile" else 0.4)]
    print(chosen, [x if x is None else (x.shape, x.dtype) for x in case[:5]], *case[5:])

    def wrap(call):
        for name in chosen:
            call = WRAPPERS[name](rng, call)
        return call

    given = draws.with_nan_where_unused(case)
    given = draws.in_any_layout(rng, given.to(machine) if machine else given)
    with machine.running(seed=rng.getrandbits(16)) if machine else nullcontext():
        actual = run(rng, given, wrap)
    if machine:
        assert {spec.pass_ for spec in machine.specs} == {
            "forward",
            "forward" if actual.dq is None else "backward",
        }
    judge(case, actual, case.expected())


@each_driver
@seeds(quick=20, wide=200)
def test_the_reference_path(driver, seed):
    rng = random.Random(f"{driver} {seed}")
    case = draws.draw_case(rng, draws.any_variant(rng, on_kernels=False), shared=False)
    check(rng, driver, case, compiles=1 if seed == 0 else 0.2 * (seed >= 20))


@each_driver
@seeds(quick=1, wide=12)
def test_the_shared_kernels(machine, driver, seed):
    rng = random.Random(f"{driver} {seed} {machine.arch}")
    if driver == "cache":
        check(rng, driver, draws.draw_case(rng, DECODING, shared=True, group=4, longest_q=16), machine)
        return
    variant = rng.choice(SHARED)
    cases = (draws.draw_case(rng, variant, shared=True) for _ in itertools.count())
    check(rng, driver, next(itertools.filterfalse(decodes, cases)), machine)
    assert set(machine.specs) == {variant.spec(kind, machine.arch) for kind in ("forward", "backward")}


@each_driver
@seeds(quick=0, wide=3)
def test_any_kernel(machine, driver, seed):
    rng = random.Random(f"{driver} {seed} {machine.arch} any")
    check(rng, driver, draws.draw_case(rng, draws.any_variant(rng, on_kernels=True), shared=False), machine)


def with_latent(rng, variant, group=None):
    case = draws.draw_case(rng, variant, shared=False, group=group, longest_q=33)
    qv = torch.randn(case.d_out.shape, generator=torch.Generator().manual_seed(rng.getrandbits(32)))
    options = {name: x for name, x in case.options.items() if name not in ("precise", "softmax_scale")}
    return case._replace(options={**options, "qv": qv.to(case.q.dtype)})


@pytest.mark.parametrize("driver", ["forward", "cache"])
@seeds(quick=10, wide=100)
def test_a_latent_on_the_reference_path(driver, seed):
    rng = random.Random(f"{driver} {seed} latent")
    check(rng, driver, with_latent(rng, draws.any_variant(rng, on_kernels=False)), compiles=0)


@pytest.mark.parametrize("driver", ["forward", "cache"])
@seeds(quick=0, wide=3)
def test_large_heads_with_a_latent(machine, driver, seed):
    rng = random.Random(f"{driver} {seed} {machine.arch} latent")
    variant = draws.any_variant(rng, on_kernels=True)._replace(dim=rng.choice([32, 64]), v_dim=512)
    check(rng, driver, with_latent(rng, variant, group=rng.choice([1, 5, 16])), machine)


@seeds(quick=0, wide=2)
def test_dim_512(machine, seed):
    rng = random.Random(f"{seed} {machine.arch} 512")
    variant = draws.any_variant(rng, on_kernels=True)._replace(dim=512, v_dim=512)
    check(rng, "autograd", draws.draw_case(rng, variant, shared=False), machine)
