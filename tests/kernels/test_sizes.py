"""Empty, rare, wrong and very large sizes."""

import pytest
import torch

import warploom
from tests.kernels.cases import (
    BIASED,
    NARROW,
    ODD_SCALE,
    PACKED,
    PACKED_WINDOW,
    SHIFTED,
    WINDOW,
    Results,
    assert_same_bits,
    replacing_scratch,
)
from tests.tracing import assert_identical, ints
from warploom.emulator import Device
from warploom.emulator.launch import check_limits

MANY = 70_000  # more than a grid's second and third axes can count


@pytest.mark.parametrize(
    ("len_q", "len_k", "batch"), [(4, 5, 0), (0, 5, 2), (4, 0, 2), ([], [], 0), ([0, 0], [3, 2], 2)], ids=str
)
def test_empty_tensors_need_no_kernel(machine, len_q, len_k, batch):
    case = PACKED.case(len_q, len_k, batch=batch)
    with machine.running(launches=False):
        results = case.to(machine).attend()
    case.judge(results, case.expected())


@pytest.mark.parametrize("variant", [PACKED, NARROW], ids=str)
def test_empty_sequences(machine, variant):
    results = variant.case([0, 4, 3], [5, 0, 4]).check(machine)
    assert results.lse[:, :4].isneginf().all()
    assert not results.dk[:5].any()


def test_a_batch_in_which_no_row_is_used(machine):
    results = NARROW.case(4, 5, batch=2, heads=1, seqused_q=ints(0, 0), seqused_k=ints(0, 0)).check(machine)
    assert not any(x.any() for x in (results.out, results.dq, results.dk, results.dv))


def test_one_query_among_empty_sequences(machine):
    case = PACKED.case([0, 0, 1], [0, 0, 1], heads=6, key_heads=2)
    results = case.with_options(max_seqlen_q=1, max_seqlen_k=1).run(machine)
    assert_identical(results.out, case.v.repeat_interleave(3, dim=1))


def test_a_maximum_length_that_is_too_small_changes_nothing(machine):
    length = max(PACKED.tiles(machine.arch)) + 9
    case = PACKED.case([length], [length], heads=1)
    hinted = case.with_options(max_seqlen_q=16, max_seqlen_k=torch.tensor(16)).run(machine)
    case.judge(hinted, case.expected())


@pytest.mark.parametrize(
    ("offsets", "used"),
    [
        ((0, 32, 64, 96), None),
        ((0, 25, 12, 32), None),
        ((-1, 32), None),
        ((2**31 - 1, -(2**31), 5), None),
        ((0, 10, 32), (11, -3)),
        (None, (33,)),
    ],
    ids=str,
)
def test_bad_lengths_are_clamped_as_on_the_reference_path(machine, offsets, used):
    lengths = {
        f"{name}_{side}": ints(*values)
        for name, values in (("cu_seqlens", offsets), ("seqused", used))
        for side in "qk"
        if values
    }
    case = PACKED_WINDOW.case(*[[32] if offsets else 32] * 2, heads=1, **lengths)
    reference = case._make([*(x.double() for x in case[:5]), *case[5:]]).attend()
    case.judge(case.run(machine), reference)


@pytest.mark.parametrize(
    "variant", [NARROW.with_dim(8), NARROW.with_dim(16), BIASED.with_dim(72), ODD_SCALE], ids=str
)
def test_rare_head_dims(machine, variant):
    variant.case(*(([70], [90]) if variant.ragged else (70, 90)), heads=1).check(machine)


def test_short_queries_on_ragged_keys(machine):
    """The lengths with which FBGEMM chased an illegal access in its backward."""
    PACKED.case([10, 34, 1, 1, 1], [259, 121, 14, 52, 25], heads=4, key_heads=1).check(machine)


@pytest.mark.parametrize("schedule", ["late", "early"])
def test_roles_agree_on_tiles_without_work(machine, schedule):
    """One CTA takes tiles with and without work in turn. A role that skipped a barrier would hang it."""
    tile_q, tile_k = WINDOW.tiles(machine.arch)
    settings = {"schedule": schedule, "sm_count": 1}
    WINDOW.case(2 * tile_q + 1, 20, window_size=(64, 0)).check(machine, **settings)
    WINDOW.case(20, 2 * tile_k + 1, key_heads=2, window_size=(64, 0)).check(machine, **settings)
    PACKED.case([9, 0, 9, 9, 0, 9], [0, 9, 9, 0, 9, 9], heads=1).check(machine, **settings)


def test_more_ctas_than_tiles(machine):
    PACKED.case([5], [9], heads=1).check(machine, sm_count=7)


def spread(x, axis, stride):
    """A copy with a huge stride. The pages in between are never touched, so on a CPU they cost nothing."""
    strides = list(x.contiguous().stride())
    strides[axis] = stride
    return torch.empty_strided(x.shape, strides, dtype=x.dtype, device=x.device).copy_(x)


def both_passes(case, far=None, axis=None, stride=None):
    """The tensor named `far` is spread."""
    tensors = {name: getattr(case, name) for name in ("q", "k", "v", "d_out", "d_lse")}
    likes = {"out": case.d_out, "lse": case.d_lse, "dq": case.q, "dk": case.k, "dv": case.v}
    tensors |= {name: torch.full_like(like.contiguous(), torch.nan) for name, like in likes.items()}
    for name in far or ():
        tensors[name] = spread(tensors[name], axis, stride)
    q, k, v, d_out, d_lse, out, lse, dq, dk, dv = tensors.values()
    warploom.flash_attn_forward(q, k, v, out=out, lse=lse, **case.options)
    warploom.flash_attn_backward(d_out, q, k, v, out, lse, d_lse=d_lse, dq=dq, dk=dk, dv=dv, **case.options)
    return Results(*(x.cpu().contiguous() for x in (out, lse, dq, dk, dv)))


@pytest.mark.parametrize(
    "far", [("q", "k", "v", "d_out"), ("out", "dq", "dk", "dv"), ("lse", "d_lse")], ids=str
)
@pytest.mark.parametrize("layout", ["batch", "rows"])
def test_offsets_past_32_bits(machine, layout, far):
    if layout == "batch":
        case, axis, stride = SHIFTED.case(5, 9, batch=2, heads=1), 0, 2**31
    else:  # each stride fits in 32 bits, and only its product with a row does not
        case, stride = PACKED_WINDOW.case([4, 5], [4, 5], heads=1), 2**28
        axis = -1 if "lse" in far else 0
    case = case.to(machine)
    with machine.running():
        assert_same_bits(both_passes(case, far, axis, stride), both_passes(case))


def test_scratch_offsets_past_32_bits(machine):
    case = WINDOW.case(5, 9, heads=3)
    compact = case.run(machine)
    with replacing_scratch(lambda name, x: x if name.endswith("plan") else spread(x, 0, 2**30)):
        assert_same_bits(case.run(machine), compact)


def test_the_last_of_four_million_keys(machine):
    case, len_k = PACKED_WINDOW.case([20], [100], heads=8, key_heads=8), 2**22 + 100
    q, k, v, *_, options, _ = case.to(machine)
    long_k, long_v = (x.new_empty(len_k, *x.shape[1:]) for x in (k, v))
    long_k[-1024:] = long_v[-1024:] = torch.nan
    long_k[-100:], long_v[-100:] = k, v
    with machine.running():
        results = warploom.flash_attn_forward(
            q, long_k, long_v, **{**options, "cu_seqlens_k": machine.put(ints(0, len_k))}
        )
    case.judge_forward(*results, case.expected())


@pytest.mark.parametrize(
    ("lengths", "sizes"),
    [(([1] * MANY,) * 2, {"heads": 1}), ((1, 1), {"heads": MANY}), ((1, 1), {"batch": MANY, "heads": 1})],
    ids=["sequences", "heads", "batch"],
)
def test_grids_stay_within_the_hardware_limits(emulator, monkeypatch, lengths, sizes):
    """Only the host code runs. test_scheduler.py follows the tiles of such launches."""
    grids = []

    def check_only(device, launch, code, *_):
        check_limits(launch, code.kernel)
        device.launches.append(launch)
        grids.append(launch.grid)

    monkeypatch.setattr(Device, "run", check_only)
    # The scratch is hundreds of times the inputs' size, and no kernel will touch it.
    monkeypatch.setattr(torch.UntypedStorage, "fill_", lambda *_: None)
    case = NARROW.with_dim(8).case(*lengths, **sizes)
    if "cu_seqlens_q" not in case.options:
        case = case.with_options(seqused_k=torch.ones(len(case.k), dtype=torch.int32))
    case.run(emulator, sm_count=132)
    assert max(grid[0] for grid in grids) >= MANY
    assert {grid[1:] for grid in grids} == {(1, 1)}


@pytest.mark.wide
def test_sequences_numbered_past_65535(machine):
    lengths = [int(index % 9999 == 0) for index in range(MANY)]
    q, k, v, *_, options, _ = PACKED.case(lengths, lengths, heads=1).to(machine)
    with machine.running():
        assert_identical(warploom.flash_attn_forward(q, k, v, **options)[0], v)
