"""A call as a whole: its launches, how its work is spread over the SMs, and the counter of tiles."""

import math
from unittest import mock

import pytest
import torch

import warploom
from tests.kernels.cases import (
    BIASED,
    CAUSAL,
    FULL,
    LATENT,
    PACKED,
    SHARED,
    SHIFTED,
    WIDEST,
    WINDOW,
    assert_same_bits,
    replacing_scratch,
)
from tests.released import BUNDLE
from warploom.compat import fa3
from warploom.core.splits import best_backward_splits
from warploom.interface import launch
from warploom.store import bundle


def in_splits(count):
    return mock.patch.object(launch, "backward_splits", return_value=count)


def grouped_case(variant, heads=3):
    if variant.ragged:
        return variant.case([150, 3, 0, 20], [170, 9, 4, 0], heads=heads)
    return variant.case(140, 140 + 9 * variant.bottom_right, heads=heads)


def wide_unless(chosen, variants):
    return [each if each in chosen else pytest.param(each, marks=pytest.mark.wide) for each in variants]


@pytest.mark.parametrize("variant", wide_unless([CAUSAL, BIASED, WIDEST], SHARED), ids=str)
def test_a_split_backward(machine, variant):
    """Two splits cut a group of three unevenly."""
    with in_splits(2):
        grouped_case(variant).check(machine, sm_count=4)


@pytest.mark.parametrize("variant", wide_unless([WINDOW], [WINDOW, PACKED]), ids=str)
def test_more_splits_than_heads_repeat_bit_for_bit(machine, variant):
    """Some splits have no step at all."""
    case = grouped_case(variant, heads=2)
    with in_splits(5):
        first = case.check(machine, schedule="late", sm_count=2)
        assert_same_bits(case.run(machine, seed=1, sm_count=6), first)


@pytest.mark.wide
@pytest.mark.parametrize("variant", [SHIFTED, LATENT._replace(precise=True)], ids=str)
def test_a_split_backward_with_a_batch_and_padded_dims(machine, variant):
    narrower = variant._replace(dim=variant.dim - 8, v_dim=variant.v_dim - 8)
    case = narrower.case(70, 150, batch=2, heads=4, key_heads=2, sinks=True)
    # A sink's gradient sums dO . O over the rows. With random signs that may cancel, unlike its rounding.
    case = case._replace(d_out=(case.d_out + case.expected().out).to(variant.dtype))
    with in_splits(3):
        case.check(machine, sm_count=4)


def test_one_key_tile_with_many_queries_is_spread_over_the_sms(emulator):
    FULL.case(1024, 64, heads=2).check(emulator, sm_count=4)
    assert emulator.launches[-2].grid[0] == 4


def splits_for(arch, variant, batch, len_q, len_k, heads, key_heads, window=(None, 0)):
    spec, shapes = (
        variant.spec("backward", arch),
        [(batch, len_q, heads, 128), (batch, len_k, key_heads, 128)],
    )
    return best_backward_splits(spec, batch, *shapes, *window, 132), spec


@pytest.mark.parametrize(
    ("length", "heads", "key_heads"), [(4096, 4, 1), (4096, 8, 1), (4096, 32, 8), (8192, 1, 1)]
)
def test_no_tile_is_much_longer_than_an_sm_s_share(arch, length, heads, key_heads):
    splits, spec = splits_for(arch, CAUSAL, 1, length, length, heads, key_heads)
    longest = length * heads / key_heads / splits
    share = heads * length**2 / 2 / spec.config.tile_k / (132 // spec.config.ctas)
    assert longest <= 1.25 * share  # each split adds a tile's start and end, so the best count stops short


@pytest.mark.parametrize(("batch", "length", "heads"), [(1, 32768, 16), (8, 4096, 16), (64, 512, 16)])
def test_a_large_grid_with_equal_heads_is_not_split(arch, batch, length, heads):
    assert splits_for(arch, CAUSAL, batch, length, length, heads, heads)[0] == 1


@pytest.mark.parametrize("length", [2**power for power in range(9, 21)])
@pytest.mark.parametrize(("heads", "key_heads"), [(8, 1), (64, 8), (128, 1)])
def test_partial_results_are_bounded_by_the_sms_or_by_dq(arch, length, heads, key_heads):
    splits, spec = splits_for(arch, CAUSAL, 1, length, length, heads, key_heads)
    tiles = math.ceil(length / spec.config.tile_k) * key_heads
    assert 2 * splits * key_heads <= heads or (splits - 1) * tiles * spec.config.ctas < 8 * 132


def test_a_dense_call_is_one_launch_forwards_and_three_backwards(emulator):
    CAUSAL.case(40, 40, heads=1).check(emulator)
    kinds = ["forward", "prepare", "backward", "finish"]
    assert len(emulator.launches) == len(kinds)
    assert all(f"cutlass_{kind}" in each.name for kind, each in zip(kinds, emulator.launches, strict=True))


def test_a_counter_can_be_used_again_as_a_launch_leaves_it(machine):
    """As in a replayed graph. Before that it holds zeros, which is the likeliest old data."""
    case, plan = SHIFTED.case(10, 20, heads=5).to(machine), machine.put(torch.zeros(8, dtype=torch.int32))
    for seed in range(3):
        with replacing_scratch(lambda name, scratch: plan), machine.running(seed=seed, sm_count=3):
            out, lse = warploom.flash_attn_forward(*case[:3], **case.options)
        case.judge_forward(out, lse, SHIFTED.case(10, 20, heads=5).expected())
        assert plan[:4].tolist() == [5, 0, 0, 0]


@pytest.mark.parametrize("variant", wide_unless([CAUSAL, BIASED], SHARED), ids=str)
def test_the_forward_packs_four_heads_of_a_group(machine, variant):
    """The sequences end within a warp's rows, and the second pack has other slopes and sinks."""
    lengths = ([70, 3, 0, 17], [150, 9, 4, 0]) if variant.ragged else (70, 70 + 80 * variant.bottom_right)
    case = variant.case(*lengths, heads=8, sinks=True)
    with machine.running():
        out, lse = warploom.flash_attn_forward(*case.to(machine)[:3], **case.to(machine).options)
    case.judge_forward(out, lse, case.expected())
    assert [spec.pack for spec in machine.specs] == [4]


@pytest.mark.wide
@pytest.mark.parametrize("variant", [SHIFTED._replace(precise=True), PACKED._replace(precise=True)], ids=str)
def test_a_precise_forward_packs_too(machine, variant):
    lengths = ([70, 3], [150, 9]) if variant.ragged else (70, 150)
    variant.case(*lengths, heads=8, key_heads=2, sinks=True).check(machine)


def test_packing_saves_the_work_of_a_short_sequence(emulator):
    flops = []
    for key_heads in 4, 1:
        with emulator.running():
            warploom.flash_attn_func(*CAUSAL.case(30, 30, heads=4, key_heads=key_heads)[:3], causal=True)
        flops.append(emulator.launches[-1].mma_flops)
    assert flops[0] == 4 * flops[1]


def test_a_released_bundle_serves_a_group_unpacked(arch):
    found = bundle.Bundle(BUNDLE).find(CAUSAL.spec("forward", arch)._replace(pack=4))
    assert (found.revision, found.pack) == (0, 1)


def test_sm_margin_leaves_sms_free_and_changes_no_bit(emulator):
    case, results = WINDOW.case(70, 70, heads=6, key_heads=6), []
    for margin, ctas in (0, 4), (2, 2), (9, 1):
        results.append(case.with_options(sm_margin=margin).run(emulator, sm_count=4))
        forward, _, backward, _ = emulator.launches
        assert forward.grid[0] == backward.grid[0] == ctas
        assert_same_bits(results[-1], results[0])


def test_sm_margin_reaches_the_kernel_through_the_operator_and_compat(emulator):
    q, k, v = CAUSAL.case(8, 8, heads=6, key_heads=6)[:3]
    compiled = torch.compile(warploom.flash_attn_func, backend="eager", fullgraph=True)
    for call in compiled, fa3.flash_attn_func:
        with emulator.running(sm_count=4):
            call(q, k, v, causal=True, sm_margin=2)
        assert emulator.launches[-1].grid[0] == 2


@pytest.mark.parametrize(
    ("margin", "error"), [(-1, ValueError), (0.5, TypeError), (None, TypeError), (False, TypeError)]
)
def test_a_bad_sm_margin_is_named(margin, error):
    with pytest.raises(error, match="sm_margin"):
        warploom.flash_attn_func(*CAUSAL.case(1, 1)[:3], sm_margin=margin)
