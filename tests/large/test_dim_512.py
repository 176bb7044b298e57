"""Head dims above 256 on the kernels, against float64."""

import pytest
import torch

import warploom
from tests.calls.draws import with_nan_where_unused
from tests.kernels.cases import Variant, assert_same_bits
from tests.large.cases import LARGE, PACKED, lists_for, wide
from tests.masks.cases import check, matrix_for, ranges_for
from tests.serving.caches import FP8, Step
from warploom.emulator.queues import SCHEDULES


def packed_case():
    return PACKED.case([150, 0, 5, 70], [200, 9, 0, 70], heads=4, sinks=True)


def test_the_forward_of_a_packed_batch(machine):
    case = packed_case()
    q, k, v, *_, options, _ = with_nan_where_unused(case).to(machine)
    with machine.running():
        case.judge_forward(
            *(x.cpu() for x in warploom.flash_attn_forward(q, k, v, **options)), case.expected()
        )


@pytest.mark.wide
def test_a_packed_batch_with_a_window_and_sinks(machine):
    case = packed_case()
    case.judge(with_nan_where_unused(case).run(machine), case.expected())


@pytest.mark.wide
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_gradients_repeat_bit_for_bit(emulator, schedule):
    case = LARGE.case(200, 200, heads=4)
    assert_same_bits(*(case.check(emulator, schedule=each, sm_count=6)[:5] for each in (schedule, "random")))


@pytest.mark.wide
@pytest.mark.parametrize(
    "variant",
    [
        Variant(torch.float16, 320, 264, "full"),
        Variant(torch.bfloat16, 64, 512, "causal", bottom_right=True, negative_scale=True),
        Variant(torch.float16, 512, 72, "window", softcap=True, alibi=True),
    ],
    ids=str,
)
def test_other_dims_and_scores(machine, variant):
    case = variant.case(131, 197, batch=2, heads=2, key_heads=2)
    case.judge(with_nan_where_unused(case).run(machine), case.expected())


@pytest.mark.wide
def test_a_maximum_that_jumps_rescales_the_sum(machine):
    """Blocks are taken downwards, so the later ones have the larger logits."""
    case = PACKED.case([70], [400], heads=4, window_size=(600, 0))
    k = case.k * torch.linspace(8, 0.1, 400)[:, None, None].to(case.k.dtype)
    case = case._replace(k=k)
    with machine.running():
        results = warploom.flash_attn_forward(*case.to(machine)[:3], **case.to(machine).options)
    case.judge_forward(*(x.cpu() for x in results), case.expected())


@pytest.mark.wide
def test_ranges_in_a_packed_batch(machine):
    case = packed_case().with_options(window_size=(-1, -1), return_max_logit=True)
    check(case.with_options(key_ranges=ranges_for(case)), machine)


@pytest.mark.wide
def test_a_mask_with_lists_and_dropout(machine):
    case = LARGE.case(140, 140, dropout_p=0.2)
    check(case.with_options(mask=matrix_for(case), key_indices=lists_for(case.q, 140, 90)), machine)


@pytest.mark.wide
def test_k_and_v_as_one_tensor(machine):
    case = LARGE.case(130, 130, heads=4, sinks=True)
    case = case._replace(v=case.k)
    with machine.running():
        q, k, _, d_out, d_lse, options, _ = case.to(machine)
        out, lse = warploom.flash_attn_func(q, k.requires_grad_(), k, return_lse=True, **options)
        (gradient,) = torch.autograd.grad([out, lse], k, [d_out, d_lse])
    expected = case.expected()
    case.judge_forward(out.detach(), lse.detach(), expected)
    assert (gradient.cpu() - expected.dk - expected.dv).norm() < 0.006 * (expected.dk + expected.dv).norm()
    assert machine.specs[0].tied == (machine.arch == "sm90")  # a pair cuts K and V in two ways


@pytest.mark.parametrize(("len_q", "cache"), [wide(2, None), wide(70, None), wide(1, FP8)])
def test_pages(machine, len_q, cache):
    step = Step.normal(len_q, [700, 0, 75], heads=8, key_heads=2, dim=512, cache=cache, window_size=(600, 0))
    step.check(machine, step.paged(16), sm_count=8)


@pytest.mark.wide
def test_time_and_memory_under_a_window_are_linear(emulator):
    def cost(length):
        PACKED.case([length], [length], heads=4).run(emulator, sm_count=1)
        return sum(launch.mma_flops for launch in emulator.launches)

    assert cost(512) - cost(384) == cost(384) - cost(256)


def test_a_bias_has_no_kernel_and_says_why():
    with warploom.emulate("sm90"):
        found = warploom.explain(*LARGE.case(4, 4)[:3], bias=torch.zeros(1, 1, 4, 4))
    assert found.reason == "bias is given at head dim 512, and the kernels take it up to 256"
