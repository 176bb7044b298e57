"""Both passes against float64, for every feature."""

import itertools

import pytest
import torch
from torch import bfloat16, float16

from tests.kernels.cases import (
    CAUSAL,
    FULL,
    NARROW,
    PACKED,
    PACKED_WINDOW,
    SHARED,
    SHIFTED,
    WINDOW,
    Variant,
    assert_same_bits,
)
from tests.tracing import ints
from warploom.emulator.queues import SCHEDULES

wide = pytest.mark.wide


def across_tiles(variant, arch, **options):
    """More than one tile each way, with partial tiles at the ends. A ragged batch has short sequences too."""
    tile_q, tile_k = variant.tiles(arch)
    if variant.ragged:
        return variant.case([tile_q + 1, 19], [2 * tile_k + 3, 7], **options)
    return variant.case(tile_q + 17, 2 * tile_k + 3, **options)


@pytest.mark.parametrize("variant", SHARED, ids=str)
def test_every_shared_variant(machine, variant):
    schedule = SCHEDULES[SHARED.index(variant) % len(SCHEDULES)]
    across_tiles(variant, machine.arch).check(machine, schedule=schedule, sm_count=1)
    assert machine.specs == [variant.spec(kind, machine.arch) for kind in ("forward", "backward")]


@wide
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("variant", SHARED, ids=str)
def test_every_shared_variant_under_every_schedule(machine, variant, schedule):
    across_tiles(variant, machine.arch, d_lse=False, seed=1).check(machine, schedule=schedule, seed=1)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_rings_of_buffers_wrap_around(machine, schedule):
    """A tile of either pass takes more blocks than there are stages, most of them interior."""
    forward, backward = CAUSAL.configs(machine.arch)
    length = max((forward.stages + 1) * forward.tile_k, (backward.stages + 1) * backward.tile_q) + 1
    CAUSAL.case(length, length, heads=1, d_lse=False).check(machine, schedule=schedule, sm_count=1)


@pytest.mark.parametrize(("extra_q", "extra_k"), [(-1, 1), (0, 0), (1, -1)])
@pytest.mark.parametrize(
    "variant", [FULL, WINDOW, *(pytest.param(x, marks=wide) for x in (CAUSAL, SHIFTED))], ids=str
)
def test_dense_lengths_around_tile_edges(machine, variant, extra_q, extra_k):
    tile_q, tile_k = variant.tiles(machine.arch)
    variant.case(tile_q + extra_q, tile_k + extra_k, heads=1).check(machine)


@pytest.mark.parametrize(
    "variant",
    [x if x is PACKED else pytest.param(x, marks=wide) for x in SHARED if x.ragged],
    ids=str,
)
def test_packed_lengths_around_tile_edges(machine, variant):
    pairs = {
        (config.tile_q + extra_q, config.tile_k + extra_k)
        for config in variant.configs(machine.arch)
        for extra_q, extra_k in ((-1, 1), (0, 0), (1, -1))
    }
    len_q, len_k = map(list, zip(*sorted(pairs), strict=True))
    variant.case(len_q, len_k, heads=1).check(machine)


@pytest.mark.parametrize("variant", [CAUSAL, SHIFTED, WINDOW], ids=str)
def test_more_queries_than_keys(machine, variant):
    tile_q, tile_k = variant.tiles(machine.arch)
    variant.case(tile_q + tile_k + 9, tile_k + 5, heads=1).check(machine)


@pytest.mark.parametrize(("heads", "key_heads"), [(2, 2), (6, 2), (5, 1)], ids=["MHA", "GQA", "MQA"])
def test_grouped_heads_in_a_batch(machine, heads, key_heads):
    SHIFTED.case(9, 21, batch=2, heads=heads, key_heads=key_heads).check(machine)


@pytest.mark.parametrize(("packed_q", "packed_k"), list(itertools.product([False, True], repeat=2)))
def test_used_lengths_on_dense_and_packed_sides(machine, packed_q, packed_k):
    len_q, len_k = [40, 33, 20] if packed_q else 40, [50, 70, 9] if packed_k else 70
    used = {"seqused_q": ints(40, 17, 0), "seqused_k": ints(31, 70, 9)}
    PACKED_WINDOW.case(len_q, len_k, batch=3, heads=1, window_size=(20, 3), **used).check(machine)


@pytest.mark.parametrize("side", ["seqused_q", "seqused_k"])
@pytest.mark.parametrize("variant", [NARROW, PACKED, PACKED_WINDOW], ids=str)
def test_a_used_length_that_leaves_whole_tiles_idle(machine, variant, side):
    length = 2 * max(variant.tiles(machine.arch)) + 2
    variant.case(length, length, heads=1, **{side: ints(5)}).check(machine)


@pytest.mark.parametrize("variant", [SHIFTED, PACKED], ids=str)
def test_sinks_and_their_gradient(machine, variant):
    """The first rows see no key, so that their sink is all they have."""
    lengths = ([40, 9], [30, 20]) if variant.ragged else (60, 50)
    variant.case(*lengths, heads=4, key_heads=2, sinks=True).check(machine)


def test_sinks_of_minus_infinity_are_no_sinks(machine):
    case = SHIFTED.case(20, 9)
    with_sinks = case.with_options(learnable_sink=torch.full((2,), -torch.inf)).run(machine)
    assert_same_bits(with_sinks[:5], case.run(machine)[:5])
    assert not with_sinks.d_sink.any()


@pytest.mark.parametrize(
    "window",
    [(-1, 3), (1, -1), *(pytest.param(x, marks=wide) for x in [(0, 1), (1, 0), "tile-1", "tile", "tile+1"])],
    ids=str,
)
def test_windows(machine, window):
    tile_q, tile_k = WINDOW.tiles(machine.arch)
    if isinstance(window, str):
        window = (tile_k + int(window.removeprefix("tile") or 0),) * 2
    WINDOW.case(tile_q + 40, 2 * tile_k + 9, heads=1, window_size=window).check(machine)


def test_a_window_with_both_edges_and_an_interior(machine):
    tile = max(WINDOW.tiles(machine.arch))
    WINDOW.case(3 * tile, 3 * tile, heads=1, window_size=(tile + 70, tile)).check(machine)


@wide
@pytest.mark.parametrize("dim", range(8, 257, 8))
def test_every_head_dim(machine, dim):
    dtype = bfloat16 if (dim - 1) // 32 % 2 else float16  # each kernel is compiled once
    variant = Variant(dtype, dim, dim, "causal", bottom_right=True, ragged=True)
    tile_q, tile_k = variant.tiles(machine.arch)
    variant.case([tile_q + 3], [tile_k + 21], heads=1).check(machine)


@wide
@pytest.mark.parametrize(
    "variant",
    [
        Variant(float16, 128, 128, "window", ragged=True),
        Variant(float16, 256, 256, "full", deterministic=True),
        Variant(bfloat16, 192, 128, "causal", bottom_right=True, ragged=True, deterministic=True),
        Variant(bfloat16, 128, 64, "full", bottom_right=True, alibi=True),
        Variant(bfloat16, 64, 256, "causal", alibi=True),
        Variant(bfloat16, 256, 64, "window", softcap=True, negative_scale=True),
    ],
    ids=str,
)
def test_other_variants(machine, variant):
    across_tiles(variant, machine.arch, heads=4, key_heads=2, sinks=True).check(machine)
