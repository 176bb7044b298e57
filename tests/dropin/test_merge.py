"""Merging partial attention."""

import math

import pytest
import torch

import warploom
from tests import oracle
from tests.dropin.inputs import assert_within, leaves, normal
from tests.tracing import CAPTURES, assert_identical, capture


@pytest.mark.parametrize("stacked", [False, True])
def test_parts_merge_into_the_whole_with_its_gradients(stacked):
    q, k, v, d_out, d_lse = normal((2, 7, 4, 8), (2, 9, 2, 8), (2, 9, 2, 8), (2, 7, 4, 8), (2, 4, 7))
    q, k, v = leaves(q, k, v)
    shards = slice(0), slice(4), slice(4, 9)
    parts = [warploom.flash_attn_func(q, k[:, keys], v[:, keys], return_lse=True) for keys in shards]
    merged = warploom.merge_attention(*(torch.stack(x) if stacked else x for x in zip(*parts, strict=True)))
    assert_within(1e-12, merged, oracle.attention(q, k, v))
    gradients = torch.autograd.grad(merged, (q, k, v), (d_out, d_lse))
    assert_within(1e-12, gradients, oracle.gradients(q, k, v, d_out, d_lse))


@pytest.mark.parametrize("infinity", [-math.inf, math.inf])
def test_empty_parts_have_no_effect(infinity):
    outs, lses = normal((2, 3, 2, 8), (2, 2, 3))  # packed: 3 tokens and 2 heads
    outs[0], lses[0] = math.nan, infinity
    outs[1, 0], lses[1, :, 0] = math.nan, infinity
    outs, lses = leaves(outs, lses)
    out, lse = warploom.merge_attention(outs, lses)
    assert_identical((out, lse), (outs[1].nan_to_num(), lses[1].nan_to_num(0, -math.inf, -math.inf)))
    d_outs, d_lses = torch.autograd.grad(
        (out, lse), (outs, lses), (torch.ones_like(out), torch.ones_like(lse))
    )
    assert_identical((d_outs, d_lses), (outs.isfinite().double(), lses.isfinite().double()))


def test_nan_in_a_part_stays_visible():
    outs, lses = normal((2, 3, 2, 8), (2, 2, 3))
    lses[0, 1, 2] = math.nan
    out, lse = warploom.merge_attention(outs, lses)
    assert (lse.isnan().nonzero().tolist(), out.isnan().all(-1).nonzero().tolist()) == ([[1, 2]], [[2, 1]])


def test_many_bf16_parts_with_huge_lses_are_rounded_once():
    (outs,), lses = normal((200, 5, 2, 8), dtype=torch.bfloat16), torch.full((200, 2, 5), 1e30)
    out, lse = warploom.merge_attention(outs, lses)
    assert (out.dtype, lse.dtype) == (torch.bfloat16, torch.float32)
    assert_within(2**-8, [out], [outs.double().mean(0)])


@pytest.mark.parametrize("how", CAPTURES)
def test_it_is_one_graph(how):
    example = tuple(normal((3, 5, 2, 8), (3, 2, 5)))
    graph = capture(lambda outs, lses: warploom.merge_attention(outs, lses), example, how)
    assert_within(1e-12, graph(*example), warploom.merge_attention(*example))


OUT, LSE = torch.zeros(1, 5, 2, 8), torch.zeros(1, 2, 5)


@pytest.mark.parametrize(
    ("outs", "lses", "message"),
    [
        ([], [], "at least 1"),
        ([OUT, OUT], [LSE], "outs has 2 parts and lses has 1"),
        ([OUT], [LSE.mT], r"lses\[0\] must have shape \(1, 2, 5\)"),
        ([OUT, OUT[..., :4]], [LSE, LSE], r"outs\[1\] must have shape"),
        ([OUT], [None], r"lses\[0\] must be a torch.Tensor"),
        ([OUT.int()], [LSE], r"outs\[0\] must be a floating-point"),
        (None, [LSE], "outs must be a list"),
    ],
)
def test_bad_parts_are_named(outs, lses, message):
    with pytest.raises((TypeError, ValueError), match=message):
        warploom.merge_attention(outs, lses)
