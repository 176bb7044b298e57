"""The serving kernels in 16 bits: packed heads, pages and splits."""

import itertools
import random
from unittest import mock

import pytest
import torch

import warploom
from tests import oracle
from tests.kernels.cases import OUT_BUDGET, assert_same_bits
from tests.serving.caches import Paged, Step, scatter
from tests.tracing import assert_identical, ints
from warploom.compat import fa3
from warploom.emulator.queues import SCHEDULES
from warploom.harness.modelled_decode import shares_of
from warploom.harness.workload import Workload
from warploom.interface import launch
from warploom.kernels import abi

H100_SMS = 132
# Prefill and decode in one batch, on a group of three heads, which does not divide a tile.
MIXED = {"len_q": [150, 1, 0, 1, 43], "lengths": [170, 300, 9, 0, 20], "heads": 6, "key_heads": 2, "dim": 64}


@pytest.mark.parametrize("splits", [1, 3, 7])
@pytest.mark.parametrize("page_size", [1, 48])
def test_a_decode_step(machine, page_size, splits):
    step = Step.normal(1, [641, 0, 128, 1], learnable_sink=torch.tensor([0.0, 1.0, 5.0, -9.0]))
    step.check(machine, step.paged(page_size), num_splits=splits, sm_count=7)
    assert [spec.decode for spec in machine.specs] == [True]


@pytest.mark.parametrize(("len_q", "heads"), [(3, 3), (5, 7), (1, 71), (1, 136), (64, 1)])
def test_any_group_shares_its_keys(emulator, len_q, heads):
    """The rows make teams of every size, and the last case but one needs two tiles."""
    step = Step.normal(len_q, [330, 70], heads=heads)
    step.check(emulator, step.paged(16), num_splits=1)
    once = (400 * 2 * -(-len_q * heads // 128) + 2 * len_q * heads) * 128 * 2
    assert once <= emulator.launches[0].global_bytes_read <= 1.1 * once


@pytest.mark.parametrize("splits", [0, 2])
@pytest.mark.wide
def test_a_long_prefill_chunk_is_split_and_a_short_one_is_not(emulator, splits):
    step = Step.normal([30, 30], [2100, 200], heads=3, dim=64, learnable_sink=torch.ones(3))
    step.check(emulator, step.paged(16), num_splits=splits, sm_count=4)
    tiled = emulator.launches[-2]
    assert sum(flops > 0 for flops in tiled.mma_flops_by_cta) == (3 if splits else 4)


def test_several_prefill_chunks_are_split(emulator):
    step = Step.normal([30, 30, 30], [1100, 1030, 1200], heads=3, dim=64)
    step.check(emulator, step.paged(16), sm_count=8)
    assert sum(flops > 0 for flops in emulator.launches[-2].mma_flops_by_cta) == 6


@pytest.mark.parametrize("page_size", [1, pytest.param(7, marks=pytest.mark.wide)])
def test_a_prefill_from_pages_of_any_size(machine, page_size):
    step = Step.normal(**MIXED)
    step.check(machine, step.paged(page_size))
    assert [spec.page_rows for spec in machine.specs] == [0, 1]


@pytest.mark.parametrize("page_size", [pytest.param(None, marks=pytest.mark.wide), 16])
def test_left_pads(machine, page_size):
    """The pads hold NaN. A bad one is clamped."""
    step, pads = Step.normal(**MIXED), [5, 131, 0, 40, 0]
    rows = [x.new_full((5, 450, *x.shape[2:]), torch.nan) for x in (step.k, step.v)]
    for padded, x in zip(rows, (step.k, step.v), strict=True):
        for sequence, (pad, length) in enumerate(zip(pads, step.lengths, strict=True)):
            padded[sequence, pad : pad + length] = x[sequence, :length]
    ends = [pad + length for pad, length in zip(pads, step.lengths, strict=True)]
    cache = rows if page_size is None else scatter(*rows, ends, page_size)
    options = {"cache_seqlens": ints(*ends), "cache_leftpad": ints(5, 131, -3, 2**31 - 1, 0)}
    step.judge(step.attend(*cache, **options))
    step.check(machine, cache, **(options if page_size else options | {"cache_batch_idx": ints(*range(5))}))


def test_unused_rows_give_zeros(machine):
    step = Step.normal([2, 1, 4], [70, 9, 200])
    step.options["cu_seqlens_q"] = ints(1, 2, 2, 5)
    out, lse = step.check(machine, step.paged(16), sm_count=3)
    assert not out[[0, 5, 6]].any()
    assert lse[:, [0, 5, 6]].isneginf().all()


@pytest.mark.parametrize("splits", [1, 2])
def test_prefill_and_decode_in_one_batch(machine, splits):
    step = Step.normal(**MIXED)
    step.check(machine, step.paged(16), num_splits=splits)


def test_the_varlen_call_takes_a_page_table(machine):
    step = Step.normal(**MIXED)
    k, v, table = map(machine.put, step.paged(16))
    cu_q, used = machine.put(step.options["cu_seqlens_q"]), machine.put(ints(*step.lengths))
    options = {"page_table": table, "causal": True, "return_lse": True}
    for cu_k, seqused_k in (None, used), (warploom.complete_cumsum(used), None):
        with machine.running():
            results = warploom.flash_attn_varlen_func(
                machine.put(step.q), k, v, cu_q, cu_k, seqused_k=seqused_k, **options
            )
        step.judge([x.cpu() for x in results])


def test_a_cache_without_pages(machine):
    step = Step.normal(2, [300, 0, 77])
    for sequence, length in enumerate(step.lengths):
        step.k[sequence, length:] = step.v[sequence, length:] = torch.nan
    step.check(machine, num_splits=2)


def test_nan_in_unused_slots_and_pages_changes_no_bit(machine):
    step = Step.normal(3, [1, 48, 130])
    assert_same_bits(
        *(step.check(machine, step.paged(16, filler), num_splits=2) for filler in (torch.nan, 7.0))
    )


def test_sequences_share_pages(machine):
    step = Step.normal(1, [100, 70])
    step.k[1, :64], step.v[1, :64] = step.k[0, :64], step.v[0, :64]
    k, v, table = step.paged(16)
    k[table[1, :4]] = v[table[1, :4]] = torch.nan
    table[1, :4] = table[0, :4]
    step.check(machine, Paged(k, v, table))


def test_bad_lengths_and_page_ids_are_clamped_as_on_the_reference_path(machine):
    step = Step.normal(1, [40, 40, 40, 40])
    k, v, table = step.paged(16, filler=1.0)
    table[0, 1], table[1, 0] = -5, 2**31 - 1
    lengths = ints(40, 40, 2**31 - 1, -3)
    out, lse = step.run(machine, Paged(k, v, table), cache_seqlens=lengths, num_splits=2)
    wanted, wanted_lse = step.attend(k, v, table, cache_seqlens=lengths)
    torch.testing.assert_close(out, wanted, rtol=0.02, atol=0.01)
    torch.testing.assert_close(lse, wanted_lse, rtol=0, atol=1e-4)


def test_one_query_does_not_mean_one_for_each_sequence(machine):
    step = Step.normal([0, 0, 1], [0, 0, 1], heads=8, key_heads=2)
    out, _ = step.check(machine, step.paged(16))
    assert_identical(out[0], step.v[2, 0].repeat_interleave(4, dim=0))


def test_one_split_gives_the_same_bits_whatever_the_batch_mates(machine):
    """A decoding sequence gets the decode kernel, alone or beside a prefill."""
    step = Step.normal(**MIXED)
    k, v, table = step.paged(16)
    out, lse = step.run(machine, Paged(k, v, table), num_splits=1)
    assert [spec.decode for spec in machine.specs] == [True, False]
    alone = Step(step.q[None, 150:151], step.k[1:2], step.v[1:2], step.lengths[1:2], {"causal": True})
    results = alone.run(machine, Paged(k, v, table[1:2]), num_splits=1)
    assert_same_bits([x[0] for x in results], (out[150:151], lse[:, 150:151]))


def test_a_decode_step_reads_its_keys_and_values_once(emulator):
    step = Step.normal(1, [1000, 333], heads=32, key_heads=8)
    step.check(emulator, step.paged(16))
    live = sum(step.lengths) * 8 * 2 * 128 * 2
    assert live < sum(launch.global_bytes_read for launch in emulator.launches) <= 1.1 * live


@pytest.mark.parametrize(
    ("lengths", "heads", "sm_count"),
    [
        ([256] * 7 + [8192], 2, 12),
        pytest.param([2048] * 31 + [2**17], 1, H100_SMS, marks=pytest.mark.wide),
    ],
)
def test_one_long_sequence_among_short_ones_keeps_every_sm_busy(emulator, lengths, heads, sm_count):
    step = Step.normal(1, lengths, heads=4 * heads, key_heads=heads)
    step.check(emulator, step.paged(16), sm_count=sm_count)
    read = emulator.launches[0].bytes_read_by_cta
    assert max(read) <= 1.3 * sum(read) / sm_count
    assert sum(read) <= 1.1 * sum(lengths) * heads * 2 * 128 * 2


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.wide) for n in range(1, 9))])
def test_the_model_deals_blocks_as_the_kernel_does(emulator, seed):
    """More sequences than a warp reads at once, and bounds that make chunks of several blocks."""
    rng = random.Random(seed)
    lengths = [rng.choice([0, 0, 1, 70, rng.randrange(900)]) for _ in range(rng.choice([36, 5]))]
    splits, sm_count = rng.choice([0, 1, 2, 5]), rng.choice([3, 17])
    step = Step.normal(1, lengths)
    step.check(emulator, step.paged(16), num_splits=splits, sm_count=sm_count)
    call = Workload(tuple((1, n) for n in lengths), (4, 1), options={"causal": True, "num_splits": splits})
    spec = emulator.specs[0]
    flops = shares_of(spec, call, sm_count).blocks * spec.config.tile_k * 8 * 4 * 128
    assert list(emulator.launches[0].mma_flops_by_cta) == flops.tolist()


def test_scratch_follows_the_sms_and_not_the_capacity():
    spec = Workload(((1, 256),), (32, 8), page_size=16).spec("forward", "sm90")
    shape = next(each.scratch for each in abi.arguments(spec) if each.name == "partials")
    for batch, pages in (1, 16), (256, 2**20):
        sizes = abi.Sizes(batch, (batch, 1, 32, 128), (pages, 16, 8, 128), 128, 256, H100_SMS)
        assert shape(spec, sizes) == (2 * H100_SMS, 1 + 4, 128 + 4)


def test_a_server_needs_two_kernels_whatever_its_batch():
    names = set()
    with warploom.emulate("sm90"):
        for batch, tokens, columns in itertools.product((1, 3, 200), (1, 4, 90), (2, 4000)):
            k = torch.empty(50, 16, 8, 128, dtype=torch.bfloat16)
            q, table = k.new_empty(batch * tokens, 32, 128), ints(0).expand(batch, columns)
            options = {"cu_seqlens_q": ints(0).expand(batch + 1), "page_table": table, "causal": True}
            names |= set(warploom.explain(q, k, k, **options).kernel.split(" and "))
    assert len(names) == 2


@pytest.mark.parametrize("len_q", [1, 70])
@pytest.mark.parametrize(
    "options",
    [
        {"cache_seqlens": None},
        {"cache_seqlens": 90, "cache_leftpad": ints(3, 0)},
        {"cache_seqlens": ints(90, 7), "cache_batch_idx": ints(2, 0)},
        {"cache_seqlens": ints(90, 7), "page_table": ints(0, 1, 2, 0).view(2, 2), "num_splits": 1},
    ],
)
def test_explain_names_the_kernel_that_a_cache_call_takes(len_q, options):
    q, k = (torch.zeros(*shape, 128, dtype=torch.bfloat16) for shape in ((2, len_q, 4), (3, 128, 1)))
    asked = []
    with (
        warploom.emulate("sm90"),
        mock.patch.object(launch, "_serve", lambda _, route, __: asked.append(route)),
    ):
        found = warploom.explain(q, k, k, **options)
        warploom.flash_attn_with_kvcache(q, k, k, **options)
        with pytest.raises(TypeError, match="seqused_k with a cache's arguments"):
            warploom.explain(q, k, k, seqused_k=ints(1, 1), **options)
    assert found == (asked[0].spec.name, None, None)


@pytest.mark.parametrize("packed", [False, True])
def test_few_queries_take_the_decode_kernel_from_any_call_in_any_grad_mode(machine, packed):
    step = Step.normal(2, [500, 500], heads=7)
    operands = [machine.put(x.flatten(0, 1) if packed else x).detach().requires_grad_() for x in step[:3]]
    offsets = [machine.put(ints(0, n, 2 * n)) for n in (2, 500)] if packed else []
    attend, found = warploom.flash_attn_varlen_func if packed else warploom.flash_attn_func, []
    for has_grad in True, False:
        with machine.running(sm_count=3), torch.set_grad_enabled(has_grad):
            found.append(attend(*operands, *offsets, causal=True).detach().cpu())
        assert [spec.decode for spec in machine.specs] == [True]
    assert_identical(*found)
    assert oracle.relative_error(found[0].view_as(step.q), step.expected()[0]) < OUT_BUDGET[step.q.dtype]


def test_num_splits_of_1_is_kept_by_the_plain_call_and_by_the_peers(emulator):
    q, k, v = Step.normal(1, [900])[:3]
    for attend, options, launches in [
        (warploom.flash_attn_func, {}, 2),
        (warploom.flash_attn_func, {"num_splits": 1}, 1),
        (fa3.flash_attn_func, {}, 1),
        (fa3.flash_attn_func, {"num_splits": 0}, 2),
    ]:
        with emulator.running():
            attend(q, k, v, causal=True, **options)
        assert emulator.specs[0].decode
        assert len(emulator.launches) == launches


@pytest.mark.wide
def test_splits_under_autograd(machine):
    step = Step.normal(20, [1100])
    leaves = [machine.put(x).requires_grad_() for x in step[:3]]
    options = {"causal": True, "seqused_k": machine.put(ints(1100)), "deterministic": True}
    gradients = []
    for splits in None, 2:
        with machine.running():
            out = warploom.flash_attn_varlen_func(*leaves, None, None, num_splits=splits, **options)
            gradients.append(torch.autograd.grad(out.sum(), leaves))
    assert [spec.serving for spec in machine.specs] == [True, False]
    torch.testing.assert_close(*gradients, rtol=0.02, atol=0.01)


@pytest.mark.wide
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize(
    ("page_size", "options"),
    [
        (256, {"dim": 256, "heads": 8}),
        (16, {"dim": 256, "heads": 3}),
        (5, {"dim": 96, "heads": 2, "window_size": (150, 0)}),
        (32, {"dim": 192, "v_dim": 128, "heads": 1, "causal": False}),
        (64, {"dim": 72, "heads": 71, "dtype": torch.float16, "softmax_scale": -0.1}),
        (80, {"dim": 64, "heads": 128, "window_size": (70, 3), "causal": False, "bottom_right": False}),
        (
            128,
            {"dim": 32, "heads": 10, "key_heads": 2, "softcap": 4.0, "alibi_slopes": torch.arange(10) / 40},
        ),
    ],
    ids=["256", "256 unpaired", "gathered", "latent", "odd", "window", "biased"],
)
@pytest.mark.parametrize("len_q", [1, 70])
def test_every_option(machine, len_q, page_size, options, schedule):
    len_q = len_q if options["heads"] < 20 else min(len_q, 3)
    step = Step.normal(len_q, [290 if options["heads"] > 20 else 1100, 0, 33], **options)
    for splits in 1, 3:
        step.check(machine, step.paged(page_size), schedule=schedule, num_splits=splits, sm_count=12)


@pytest.mark.wide
def test_a_cache_batch_index(machine):
    step = Step.normal(1, [200, 5, 131])
    order = torch.tensor([2, 0, 1])
    step.check(machine, (step.k[order], step.v[order]), cache_batch_idx=order.argsort().int())


@pytest.mark.wide
def test_alternating_empty_and_full_sequences_with_splits(machine):
    step = Step.normal([1, 0, 1, 1] * 4, [300, 300, 0, 129] * 4)
    for schedule in SCHEDULES:
        step.check(machine, step.paged(16), schedule=schedule, sm_count=1, num_splits=4)


@pytest.mark.wide
@pytest.mark.parametrize("len_q", [1, 40])
def test_more_sequences_than_the_warps_read_at_once(machine, len_q):
    lengths = [0] * 800
    lengths[0], lengths[383], lengths[384], lengths[799] = 100, 700, 5, 1200
    step = Step.normal([len_q * (n > 0) for n in lengths], lengths, dim=64)
    step.check(machine, step.paged(16), sm_count=5)
