"""`precise=True` with the options that change what a row of dS sums to, and with huge logits."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import bfloat16, float16

import warploom
from benchmarks.roundings import RoundedAttention
from tests import oracle
from tests.kernels.cases import SHIFTED, Results, Variant, assert_same_bits
from tests.tracing import ints
from warploom.stress.families import generate

wide = pytest.mark.wide
BUDGET = 0.01
PACKED = Variant(bfloat16, 64, 64, "causal", bottom_right=True, ragged=True, deterministic=True, precise=True)


def with_offsets(case, size=16):
    """Every key, and every value, shares a large part."""
    signs = torch.randn(2, 512, generator=torch.Generator().manual_seed(1)).sign() * size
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
        Variant(bfloat16, 128, 128, "causal", ragged=True, deterministic=True),
        Variant(bfloat16, 512, 512, "causal", ragged=True),
    ],
    ids=str,
)
def test_offsets_in_other_kernels(machine, variant):
    tile_q, tile_k = variant.tiles(machine.arch)
    lengths = ([tile_q + 9], [tile_k + 70]) if variant.ragged else (tile_q + 9, tile_k + 70)
    case = with_offsets(variant._replace(precise=True).case(*lengths, d_lse=False))
    assert max(errors(case.run(machine), case.expected())) < BUDGET


@wide
@pytest.mark.parametrize(("dim", "cap"), [(64, 50.0), (128, 300.0), (256, 50.0), (512, 300.0)])
def test_a_softcap_is_corrected_too(machine, dim, cap):
    """The queries ignore what the keys share, so the cap bends no logit much, and dS nearly sums to 0."""
    case = Variant(bfloat16, dim, dim, "causal", softcap=True, precise=True).case(150, 150, d_lse=False)
    case.options["softcap"], case.q[..., :8] = cap, 0
    case.k[..., :8] += 64
    case = case._replace(v=with_offsets(case).v)
    assert max(errors(case.run(machine), case.expected())) < BUDGET


@pytest.mark.parametrize("top", ["own", "any"])
def test_the_anchor_follows_a_key_that_takes_nearly_all_weight(machine, top):
    """Any other anchor leaves dQ off by several percent. The keys come in more than one block."""
    x = generate("one-hot-24", 40, 300, heads=1)
    q = x.q if top == "own" else x.k[:, torch.arange(40) * 7] * 3
    case = PACKED.case([40], [300], heads=1, d_lse=False)._replace(q=q[0], k=x.k[0], v=x.v[0])
    assert errors(case.run(machine), case.expected(), ["dq"])[0] < BUDGET


def test_huge_logits_in_a_few_rows_leave_the_others_as_they_were(machine):
    """Their block of queries needs no mask, but must take the steps that subtract a base."""
    case = PACKED.case([2 * 128], [3 * 128], heads=1, d_lse=False)
    case = case._replace(q=case.q.mul(4).round(), k=case.k.mul(4).round() / 16)
    case.q[200:203] *= 2.0**26
    results, expected = case.run(machine), case.expected()
    assert max(errors(results, expected, ["out", "dv"])) < BUDGET
    assert oracle.relative_error(results.dq[:200], expected.dq[:200]) < BUDGET


def test_the_reference_path_is_precise_too():
    case = with_offsets(PACKED.case([50, 40], [30, 150], sinks=True))
    results = case.attend()
    assert (results.out.dtype, results.lse.dtype, results.dq.dtype) == (bfloat16, torch.float32, bfloat16)
    assert max(errors(results, case.expected())) < BUDGET


def test_the_separate_passes_give_the_bits_of_autograd(machine):
    case = with_offsets(PACKED.case([50, 40], [30, 150], sinks=True))
    expected, (q, k, v, d_out, d_lse, options, _) = case.run(machine), case.to(machine)
    with machine.running():
        results = warploom.flash_attn_forward(q, k, v, return_state=True, **options)
        out, lse, state = (x.clone() for x in results)
        given = {"d_lse": d_lse, "state": state.mT.contiguous().mT, "deterministic": True, **options}
        gradients = warploom.flash_attn_backward(d_out, q, k, v, out, lse, **given)
    assert_same_bits([x.cpu() for x in (out, lse, *gradients)], expected)


@pytest.mark.parametrize("on_kernels", [False, True])
def test_a_state_serves_results_that_were_merged_since(machine, on_kernels):
    """Each part has half of the keys. The first also has the sinks."""
    q, k, v, d_out = (machine.put(x[0]) if on_kernels else x[0] for x in generate("normal", 1, 80).operands)
    sink, cu = torch.tensor([2.0, 9.0]), {"cu_seqlens_q": ints(0, 1), "cu_seqlens_k": ints(0, 40)}
    sink, cu = sink.to(q.device), {name: x.to(q.device) for name, x in cu.items()}
    options = {"causal": True, "precise": True, **cu}
    parts = [(k[:40], v[:40], {"learnable_sink": sink}), (k[40:], v[40:], {})]
    with machine.running() if on_kernels else nullcontext():
        forward = partial(warploom.flash_attn_forward, q, return_state=True, **options)
        outs, lses, states = zip(*(forward(*x, **more) for *x, more in parts), strict=True)
        out, lse = warploom.merge_attention([each.float() for each in outs], lses)
        backward = partial(warploom.flash_attn_backward, d_out, q, deterministic=True, **options)
        a, b = (
            backward(*x, out, lse, state=own, **more) for (*x, more), own in zip(parts, states, strict=True)
        )
    found = a[0].float() + b[0], torch.cat([a[1], b[1]]), torch.cat([a[2], b[2]]), a[3]
    expected = oracle.gradients(q[None], k[None], v[None], d_out[None], learnable_sink=sink)
    assert (
        max(oracle.relative_error(x, y.reshape(x.shape)) for x, y in zip(found, expected, strict=True))
        < BUDGET
    )


def test_a_state_must_suit_its_backward():
    q = torch.zeros(1, 2, 1, 64, dtype=bfloat16)
    *given, empty = warploom.flash_attn_forward(q, q, q, return_state=True)
    state = warploom.flash_attn_forward(q, q, q, precise=True, return_state=True)[2]
    backward = partial(warploom.flash_attn_backward, q, q, q, q, *given)
    assert not empty.numel()
    assert len(backward(state=empty)) == len(backward(state=state)) == 3
    for error, message, options in [
        (ValueError, "state is from a forward without precise", {"state": empty, "precise": True}),
        (ValueError, "state is from a forward with precise", {"state": state, "precise": False}),
        (ValueError, "state must have shape", {"state": state[:, :1]}),
        (TypeError, "state must be", {"state": (state,)}),
    ]:
        with pytest.raises(error, match=message):
            backward(**options)


def test_it_is_refused_where_it_cannot_work():
    q = torch.zeros(1, 2, 1, 64, dtype=bfloat16)
    with pytest.raises(ValueError, match="precise=True needs more of the forward"):
        warploom.flash_attn_backward(q, q, q, q, q, torch.zeros(1, 1, 2), precise=True)
    with pytest.raises(ValueError, match="precise=True is for the backward"):
        warploom.flash_attn_func(*[q.to(torch.float8_e4m3fn)] * 3, precise=True)
    with pytest.raises(TypeError, match="precise must be True or False"):
        warploom.flash_attn_func(q, q, q, precise="yes")


@pytest.mark.parametrize("precise", [False, True])
@pytest.mark.parametrize("family", ["normal", "kv-offset-16", "sink-12"])
def test_the_model_of_the_roundings_has_the_errors_of_the_kernels(machine, family, precise):
    """The training run of docs/numerics.md uses it."""
    q, k, v, d_out = generate(family, 100, 200, heads=1).operands
    if precise:
        case = PACKED.case([100], [200], heads=1, d_lse=False)._replace(
            q=q[0], k=k[0], v=v[0], d_out=d_out[0]
        )
    else:
        case = SHIFTED.case(100, 200, heads=1, d_lse=False)._replace(q=q, k=k, v=v, d_out=d_out)
    leaves = [x[0, :, 0].float().requires_grad_() for x in (q, k, v)]
    out = RoundedAttention.apply(*leaves, precise)
    modelled = out.detach(), None, *torch.autograd.grad(out, leaves, d_out[0, :, 0].float())
    expected = case.expected()
    modelled = Results(
        *(x if x is None else x.reshape(y.shape) for x, y in zip(modelled, expected, strict=False))
    )
    assert errors(modelled, expected) == pytest.approx(errors(case.run(machine), expected), rel=0.2)


@wide
@pytest.mark.parametrize("dim", [64, 128])
def test_it_runs_few_more_instructions_than_the_default(emulator, dim):
    counts = []
    for precise in False, True:
        case = Variant(bfloat16, dim, dim, "full", precise=precise).case(1024, 1024, heads=1, d_lse=False)
        with warploom.emulate(emulator.arch) as device:
            case.attend()
        counts.append(sum(launch.instructions for launch in device.launches))
    assert counts[1] <= 1.15 * counts[0]
