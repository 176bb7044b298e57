"""Lists of keys, gathered and as a mask, against float64."""

import pytest
import torch

import warploom
from tests.kernels.cases import PACKED_WINDOW, Variant
from tests.large.cases import in_one_buffer, latent_step, lists_for, wide
from tests.masks.cases import check
from tests.serving.caches import FP8, Step
from tests.tracing import ints
from warploom.harness.workload import Workload


def with_nan_where_unlisted(step):
    k, v = step.k.float(), step.v.float()
    for sequence, lists in enumerate(step.options["key_indices"]):
        unlisted = ~torch.isin(torch.arange(k.shape[1]), lists)
        k[sequence, unlisted] = v[sequence, unlisted] = torch.nan
    return step._replace(k=k.to(step.k.dtype), v=v.to(step.v.dtype))


@pytest.mark.parametrize(("heads", "cache"), [(64, None), wide(128, None), wide(24, FP8)])
def test_only_listed_rows_are_read_from_pages(machine, heads, cache):
    step = latent_step(2, [1500, 0, 90], heads, listed=550, cache=cache)
    pages = in_one_buffer(with_nan_where_unlisted(step).paged(16))
    step.check(machine, pages, sm_count=16)
    assert [spec.gathers for spec in machine.specs] == [True]


def test_the_bytes_are_those_of_the_listed_rows(emulator):
    step = latent_step(1, [4096], 64)
    step.options["key_indices"] = torch.randperm(4096)[None, None, :256].int()
    step.check(emulator, step.paged(64), num_splits=1)
    needed = 256 * 576 * 2 + step.q.nbytes + step.options["qv"].nbytes
    assert sum(sum(launch.bytes_read_by_cta) for launch in emulator.launches) < 1.05 * needed


@pytest.mark.wide
@pytest.mark.parametrize(("heads", "loads"), [(64, 1), (128, 2)])
def test_the_bytes_of_the_top_2048_of_128k_keys(emulator, heads, loads):
    """Two SMs share 128 heads."""
    call = Workload(((1, 2**17),), (heads, 1), (64, 512), page_size=64, latent=True, listed=2048)
    run = call._replace(options={"num_splits": 1}).operands("cpu").ours("forward")
    with emulator.running():
        run()
    needed = (loads * 2048 + heads) * 576 * 2
    assert 0.9 * needed < sum(sum(launch.bytes_read_by_cta) for launch in emulator.launches) < 1.05 * needed


@pytest.mark.parametrize(("dim", "heads"), [wide(64, 2), wide(128, 8), wide(192, 3), wide(512, 16)])
def test_a_sparse_layer_trains(machine, dim, heads):
    lengths = ([140, 0, 5, 30], [270, 9, 0, 30]) if heads < 8 else ([20, 0, 5], [270, 9, 0])
    case = PACKED_WINDOW.with_dim(dim).case(*lengths, heads=heads, sinks=True, window_size=(200, 0))
    check(case.with_options(key_indices=lists_for(case.q, 270, 70)), machine)
    assert [(spec.gathers, spec.indices) for spec in machine.specs] == [
        (heads >= 8, heads < 8),
        (False, True),
    ]


@pytest.mark.wide
def test_blocks_that_no_query_lists_are_skipped(emulator):
    case = Variant(torch.bfloat16, 128, 128, "full", deterministic=True).case(256, 1024)
    flops = []
    for keys in 256, 1024:
        check(case.with_options(key_indices=lists_for(case.q, keys, 60)), emulator, sm_count=4)
        flops.append(sum(launch.mma_flops for launch in emulator.launches))
    assert 4 * flops[0] == flops[1]


@pytest.mark.wide
def test_a_cache_with_alibi_takes_them_as_a_mask(machine):
    step = Step.normal(3, [300, 40], alibi_slopes=torch.linspace(0, 0.1, 4))
    step.options["key_indices"] = lists_for(step.q, 300, 50)
    step.check(machine, step.paged(16))


def test_the_reference_path():
    case = PACKED_WINDOW.with_dim(8).case([140, 0, 5], [600, 9, 0], window_size=(-1, 0))
    check(case.with_options(key_indices=lists_for(case.q, 600, 70)))


@pytest.mark.parametrize(
    ("lists", "message"),
    [
        ([[0, 1], [4, 2]], r"key_indices\[0, 1, 0\] is 4, but that sequence has 4 keys"),
        ([[0, -2], [3, 2]], r"key_indices\[0, 0, 1\] is -2"),
        ([[-1, -1], [2, 2]], r"key_indices\[0, 1\] lists key 2 twice"),
    ],
)
def test_the_opt_in_check_names_a_bad_index(monkeypatch, lists, message):
    monkeypatch.setenv("WARPLOOM_CHECK_LENGTHS", "1")
    step, lists = Step.normal(2, [6], dim=8), torch.tensor([lists], dtype=torch.int32)
    with pytest.raises(ValueError, match=message):
        warploom.flash_attn_func(step.q, step.k[:, :4], step.v[:, :4], key_indices=lists)
    new = step.k[:, :2].clone(), step.v[:, :2].clone()
    with pytest.raises(ValueError, match=message):
        warploom.flash_attn_with_kvcache(
            *step[:3], *new, cache_seqlens=ints(3), cache_leftpad=ints(1), key_indices=lists
        )


def test_a_wrong_shape_or_dtype_is_named():
    step = Step.normal(2, [6], dim=8)
    with pytest.raises(ValueError, match=r"key_indices must have shape \(1, 2, keys\), not \(1, 4, 2, 3\)"):
        warploom.flash_attn_func(*step[:3], key_indices=torch.zeros(1, 4, 2, 3, dtype=torch.int32))
    with pytest.raises(TypeError, match=r"key_indices must be.*int32"):
        warploom.flash_attn_func(*step[:3], key_indices=torch.zeros(1, 2, 3, dtype=torch.int64))
