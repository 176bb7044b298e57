"""Memory that should not matter, layouts, and the caller's buffers."""

import pytest
import torch

import warploom
from tests.kernels.cases import (
    BIASED,
    NARROW,
    PACKED,
    PACKED_WINDOW,
    SHIFTED,
    WIDEST,
    Results,
    assert_same_bits,
    replacing_scratch,
)
from tests.tracing import Trace, assert_identical, ints

OPERANDS = ("q", "k", "v", "d_out")
SENTINEL = 7.0


@pytest.mark.parametrize("variant", [PACKED, NARROW, WIDEST, BIASED], ids=str)
def test_nan_in_unused_rows_changes_no_bit(machine, variant):
    used_q, used_k = (3, 20), (1, 48)
    case = variant.case(24, 64, batch=2, heads=1, seqused_q=ints(*used_q), seqused_k=ints(*used_k))
    clean = case.check(machine)
    for entry, (len_q, len_k) in enumerate(zip(used_q, used_k, strict=True)):
        case.q[entry, len_q:] = case.d_out[entry, len_q:] = case.d_lse[entry, :, len_q:] = torch.nan
        case.k[entry, len_k:], case.v[entry, len_k:] = torch.nan, torch.inf
    assert_same_bits(case.run(machine), clean)


@pytest.mark.parametrize(("poisoned", "kept"), [(slice(5), slice(5, 70)), (slice(5, 70), slice(5))])
def test_nan_in_a_neighbouring_sequence_changes_no_bit(machine, poisoned, kept):
    case = PACKED.case([5, 65], [5, 65], heads=1)
    clean = case.check(machine)
    for name in OPERANDS:
        tensor = getattr(case, name).clone()
        tensor[poisoned] = torch.nan
        results = case._replace(**{name: tensor}).run(machine)
        assert results.dk[poisoned].isnan().all()
        assert_identical(results.lse[:, kept], clean.lse[:, kept])
        for field in ("out", "dq", "dk", "dv"):
            assert_identical(getattr(results, field)[kept], getattr(clean, field)[kept])


@pytest.mark.parametrize("starts", [(0, 4, 12), (2, 6, 14)])
def test_rows_outside_every_sequence_are_written_as_zeros(machine, starts):
    lengths = {"cu_seqlens_q": ints(*starts), "cu_seqlens_k": ints(*starts)}
    case = PACKED_WINDOW.case([16], [16], seqused_q=ints(3, 5), seqused_k=ints(3, 5), **lengths)
    results, unused = case.check(machine), torch.ones(16, dtype=torch.bool)
    unused[starts[0] : starts[0] + 3] = unused[starts[1] : starts[1] + 5] = False
    assert not any(x[unused].any() for x in (results.out, results.dq, results.dk, results.dv))
    assert results.lse[:, unused].isneginf().all()


def test_dirty_scratch_gives_the_same_bits_as_clean_scratch(machine):
    case = PACKED.case([128, 65, 7], [128, 65, 7], heads=1)
    dirty = case.check(machine)
    with replacing_scratch(lambda name, x: x.zero_()):
        assert_same_bits(case.run(machine), dirty)


def transposed(x):
    return x.transpose(1, 2).contiguous().transpose(1, 2)


def packed_qkv(x):
    return torch.stack([x * torch.nan, x, x * torch.nan], dim=2)[:, :, 1]


def padded(width):
    return lambda x: torch.nn.functional.pad(x, (0, width), value=torch.nan)[..., :-width]


def shifted_by_one(x):
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)


def every_other_column(x):
    return x.repeat_interleave(2, dim=-1)[..., ::2]


def expanded_over_heads(x):
    return x[:, :, :1].expand(x.shape)


def expanded_over_the_batch(x):
    return x[:1].expand(x.shape)


def one_value(x):
    """What `out.sum().backward()` sends."""
    return x.new_ones(()).expand(x.shape)


MAPPABLE = {
    "transposed": transposed,
    "packed-qkv": packed_qkv,
    "padded-by-8": padded(8),
    "expanded-over-heads": expanded_over_heads,
    "expanded-over-the-batch": expanded_over_the_batch,
}


def small_case():
    return SHIFTED.case(9, 17, batch=2, heads=2, key_heads=2)


def run_views(machine, views):
    """Return how many tensors the calls copied. The results must be those of fresh, contiguous operands."""
    case = small_case().to(machine)
    case = case._replace(**{name: view(getattr(case, name)) for name, view in views.items()})
    fresh = case._replace(**{x: getattr(case, x).clone(memory_format=torch.contiguous_format) for x in views})
    with machine.running(), Trace() as trace:
        results = case.attend()
    assert_same_bits(results, fresh.run(machine))
    return sum(op in ("clone", "copy_") for op in trace.ops)


@pytest.mark.parametrize("layout", MAPPABLE)
def test_views_that_tma_can_read_are_not_copied(machine, layout):
    assert run_views(machine, dict.fromkeys(OPERANDS, MAPPABLE[layout])) == 0


def test_each_operand_has_strides_of_its_own(machine):
    assert run_views(machine, dict(zip(OPERANDS, MAPPABLE.values(), strict=False))) == 0


def test_other_views_are_copied(machine):
    views = dict(zip(OPERANDS, [padded(1), shifted_by_one, every_other_column, one_value], strict=True))
    assert run_views(machine, views) == 3 + 4  # q, k and v in each pass, and dO


def inside_guards(like):
    """A buffer with other data on every side of it, and the whole that it is a part of."""
    whole = like.new_full([side + 16 for side in like.shape], SENTINEL)
    return whole[tuple(slice(8, -8) for _ in like.shape)].fill_(torch.nan), whole


@pytest.mark.parametrize("variant", [SHIFTED.with_dim(40), NARROW.with_dim(24)], ids=str)
def test_the_passes_write_the_callers_buffers_and_nothing_around_them(machine, variant):
    lengths = ([9, 18], [21, 3]) if variant.ragged else (19, 21)
    case = variant.case(*lengths, heads=4, sinks=True)
    expected, (q, k, v, d_out, d_lse, options, _) = case.expected(), case.to(machine)
    buffers, wholes = zip(*map(inside_guards, (d_out, d_lse, q, k, v)), strict=True)
    out, lse, dq, dk, dv = buffers
    with machine.running(), Trace(keep_calls=True) as trace:
        forward = warploom.flash_attn_forward(q, k, v, out=out, lse=lse, **options)
        backward = warploom.flash_attn_backward(
            d_out, q, k, v, out, lse, d_lse=d_lse, dq=dq, dk=dk, dv=dv, **options
        )
    assert all(result is buffer for result, buffer in zip((*forward, *backward[:3]), buffers, strict=True))
    assert "copy_" not in trace.ops
    case.judge(Results(*(x.cpu() for x in (*forward, *backward))), expected)
    for buffer, whole in zip(buffers, wholes, strict=True):
        buffer.fill_(SENTINEL)
        assert (whole == SENTINEL).all()


def test_ring_attention_from_a_merged_output_and_lse(machine):
    whole = NARROW.case([40], [100])
    expected, (q, k, v, d_out, d_lse, options, _) = whole.expected(), whole.to(machine)
    shards = [
        (k[rows], v[rows], {**options, "cu_seqlens_k": machine.put(ints(0, rows.stop - rows.start))})
        for rows in (slice(0, 37), slice(37, 100))
    ]
    with machine.running():
        parts = [warploom.flash_attn_forward(q, k, v, **options) for k, v, options in shards]
        lse = torch.logaddexp(*(part_lse for _, part_lse in parts))
        out = sum(part * (part_lse - lse).exp().T[..., None] for part, part_lse in parts)  # in fp32
        dqs, dks, dvs = zip(
            *(warploom.flash_attn_backward(d_out, q, k, v, out, lse, d_lse=d_lse, **o) for k, v, o in shards),
            strict=True,
        )
    merged = out.half(), lse, sum(dqs), torch.cat(dks), torch.cat(dvs)
    whole.judge(Results(*(x.cpu() for x in merged)), expected)


@pytest.mark.parametrize("view", [transposed, shifted_by_one, None], ids=["mappable", "misaligned", "q"])
def test_out_takes_the_result(machine, view):
    case = small_case()
    expected, (q, k, v, *_) = case.expected(), case.to(machine)
    buffer = q if view is None else view(torch.full_like(q, torch.nan))
    version = buffer._version
    with machine.running():
        out, lse = warploom.flash_attn_func(q, k, v, out=buffer, return_lse=True, **case.options)
    assert out is buffer
    assert buffer._version > version
    case.judge_forward(out, lse, expected)
