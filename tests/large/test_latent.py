"""Absorbed MLA on the kernels, against float64."""

import math
import random

import pytest
import torch

import warploom
from tests import oracle
from tests.kernels.cases import assert_same_bits
from tests.large.cases import in_one_buffer, latent_step, wide
from tests.serving.caches import FP8
from tests.tracing import ints
from warploom.emulator.trace import SECTOR_BYTES, GlobalAccess
from warploom.harness.workload import Workload
from warploom.kernels.common.splits import count_splits
from warploom.kernels.spec import MAX_SPLITS


def bytes_read(emulator):
    return sum(sum(launch.bytes_read_by_cta) for launch in emulator.launches)


@pytest.mark.parametrize(("heads", "len_q"), [(16, 2), wide(128, 1), wide(128, 3), wide(20, [1, 40, 0, 2])])
def test_a_paged_step_is_split_by_its_lengths(machine, heads, len_q):
    step = latent_step(len_q, [1100, 3, 0, 1030], heads)
    step.check(machine, in_one_buffer(step.paged(16)), sm_count=16)
    assert [spec.qv for spec in machine.specs] == [True]


def test_three_sequences_on_two_sms_are_each_split_in_two(emulator):
    """That takes six slots, which are more than the merge has CTAs."""
    step = latent_step(1, [1024] * 3, 16)
    step.check(emulator, in_one_buffer(step.paged(16)), sm_count=2)
    _, main, _ = emulator.launches
    assert main.global_bytes_written // (16 * 512 * 4) == 6


@pytest.mark.parametrize("clusters", [1, 74, 132, 148])
def test_splits_fill_their_waves_and_fit_their_slots(clusters):
    spec = Workload(((1, 64),), (16, 1), (64, 512), page_size=64, latent=True).spec("forward", "sm90")
    for tiles in range(1, 2 * clusters):
        splits = count_splits(spec, 2048, 2048.0 * tiles, clusters, MAX_SPLITS)
        assert tiles * splits / clusters > 0.8 * math.ceil(tiles * splits / clusters)
    rng = random.Random(0)
    for _ in range(100):
        batch = [int(2 ** rng.uniform(0, 12)) for _ in range(rng.randint(1, 80))]
        counts = [count_splits(spec, each, float(sum(batch)), clusters, MAX_SPLITS) for each in batch]
        assert sum(each for each in counts if each > 1) <= spec.slots_for_each_sm * clusters


def test_the_output_is_written_in_whole_sectors(arch):
    step = latent_step(2, [512], 16)
    with warploom.emulate(arch, trace=True) as device:
        step.attend(*in_one_buffer(step.paged(16)), num_splits=1)
    events = (event for warp in device.launches[1].trace for event in warp.events)
    sectors = sum(each.sectors for each in events if isinstance(each, GlobalAccess) and not each.is_load)
    assert SECTOR_BYTES * sectors < 1.1 * device.launches[1].global_bytes_written


def test_the_latent_is_read_once(emulator):
    step = latent_step(2, [512], 16)
    step.check(emulator, num_splits=1)
    assert bytes_read(emulator) < 1.01 * sum(x.nbytes for x in (*step[:3], step.options["qv"]))


@pytest.mark.wide
@pytest.mark.parametrize(("dtype", "heads"), [(torch.bfloat16, 16), (torch.float16, 128), (FP8, 16)])
def test_an_fp8_cache(machine, dtype, heads):
    step = latent_step(1, [600, 65], heads, dtype=dtype, cache=FP8)
    step.options["k_descale"][0] *= -1
    step.check(machine, in_one_buffer(step.paged(1)), sm_count=4)


@pytest.mark.wide
def test_a_tree_of_speculative_tokens(machine):
    step = latent_step(4, [300, 67], 16, causal=False, learnable_sink=torch.linspace(-1, 6, 16))
    step.options["draft_mask"] = torch.rand(2, 4, 4, generator=torch.Generator().manual_seed(0)) < 0.6
    step.check(machine, step.paged(64))


@pytest.mark.wide
@pytest.mark.parametrize("dims", [(32, 64), (320, 256), (56, 264)])
def test_the_plain_call_at_other_dims(machine, dims):
    step = latent_step(90, [130, 130], 6, dims, key_heads=2, dtype=torch.float16, window_size=(70, 0))
    with machine.running():
        options = {name: machine.put(x) for name, x in step.options.items()}
        results = warploom.flash_attn_func(*map(machine.put, step[:3]), return_lse=True, **options)
    step.judge([x.cpu() for x in results])


@pytest.mark.wide
def test_one_split_gives_a_sequence_the_same_bits_in_any_batch(machine):
    step = latent_step(2, [300, 70, 900], 16)
    alone = step._replace(q=step.q[:1], k=step.k[:1], v=step.v[:1], lengths=[300])
    together = step.run(machine, num_splits=1)
    assert_same_bits(alone.run(machine, qv=step.options["qv"][:1], num_splits=1), [x[:1] for x in together])


@pytest.mark.wide
def test_a_step_appends_to_one_buffer(machine):
    step = latent_step(2, [70, 131], 16)
    new = [torch.stack([x[n, end - 2 : end] for n, end in enumerate(step.lengths)]) for x in (step.k, step.v)]
    cache = in_one_buffer([machine.put(x) for x in (step.k, step.v)])
    for x in cache:
        x[0, 68:], x[1, 129:] = torch.nan, torch.nan
    with machine.running():
        results = warploom.flash_attn_with_kvcache(
            machine.put(step.q),
            *cache,
            *map(machine.put, new),
            cache_seqlens=machine.put(ints(68, 129)),
            qv=machine.put(step.options["qv"]),
            causal=True,
            return_lse=True,
        )
    step.judge([x.cpu() for x in results])
    assert [spec.kind for spec in machine.specs] == ["append", "forward"]


def test_a_joined_latent_has_no_kernel_and_is_sent_to_qv():
    q, cache = (torch.zeros(1, rows, 1, 576, dtype=torch.bfloat16) for rows in (1, 64))
    with warploom.emulate("sm100"):
        assert warploom.explain(q, cache, cache[..., :512], cache_seqlens=9).reason.endswith(
            "part of q as qv)"
        )


def test_the_reference_path():
    step = latent_step([3, 0, 5], [9, 4, 20], 4, (8, 24), cache=FP8)
    step.judge(step.attend(*step.paged(4)))


def test_it_compiles_and_follows_autocast():
    step = latent_step(3, [9, 9], 4, (8, 24), dtype=torch.float32)
    attend = torch.compile(warploom.flash_attn_func, fullgraph=True, backend="aot_eager")
    with torch.autocast("cpu", torch.bfloat16):
        out = attend(*step[:3], **step.options)
    assert out.dtype == torch.bfloat16
    assert oracle.relative_error(out, step.expected()[0]) < 0.01


def test_it_has_no_backward_and_says_so():
    step = latent_step(3, [9], 4, (8, 24))
    qv = step.options["qv"]
    out, lse = warploom.flash_attn_forward(*step[:3], qv=qv)
    with pytest.raises(ValueError, match="a call with qv has no backward"):
        warploom.flash_attn_backward(out, *step[:3], out, lse, qv=qv)
    with pytest.raises(ValueError, match="qv requires a gradient, but a call with qv has none"):
        warploom.flash_attn_func(*step[:3], qv=qv.clone().requires_grad_())
    with pytest.raises(ValueError, match=r"qv must have shape \(1, 3, 4, 24\), not \(1, 3, 4, 8\)"):
        warploom.flash_attn_func(*step[:3], qv=step.q)


@pytest.mark.parametrize(("heads", "tile"), [(64, "64x64"), (128, "128x128_paired")])
def test_a_step_takes_a_pair_on_blackwell_once_its_heads_fill_one(heads, tile):
    step = latent_step(1, [600], heads)
    with warploom.emulate("sm100"):
        assert f"_{tile}_" in warploom.explain(*step[:3], **step.options).kernel
