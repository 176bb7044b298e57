"""The cumulative sums against FBGEMM and Python's integers, and the conversions of padded batches."""

import io
from itertools import accumulate

import fbgemm_gpu  # noqa: F401  (registers torch.ops.fbgemm)
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import warploom
from tests import oracle
from tests.tracing import CAPTURES, EXPORTS, Trace, assert_identical, capture, export, ints
from warploom import (
    complete_cumsum,
    exclusive_cumsum,
    inclusive_cumsum,
    offset_per_key,
    pad_input,
    unpad_input,
)
from warploom.reference.offsets import _LONG

SUMS = {"inclusive": inclusive_cumsum, "exclusive": exclusive_cumsum, "complete": complete_cumsum}
INTEGERS = [torch.int32, torch.int64]
TOP = 2**31 - 1


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def fbgemm(kind, x):
    return getattr(torch.ops.fbgemm, f"asynchronous_{kind}_cumsum")(x)


def lengths(*shape, dtype=torch.int32):
    return torch.randint(0, 100, shape, dtype=dtype)


def all_sums(x):
    return inclusive_cumsum(x), exclusive_cumsum(x), complete_cumsum(x)


def all_offsets(x):
    return *all_sums(x), *all_sums(x.flatten()), offset_per_key(x)


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize(
    ("x", "expected"),
    [
        ([3, 0, 2], ([3, 3, 5], [0, 3, 3], [0, 3, 3, 5])),
        ([], ([], [], [0])),
        ([0, 0], ([0, 0], [0, 0], [0, 0, 0])),
        ([-1, 2], ([-1, 1], [0, -1], [0, -1, 1])),
        ([[], []], ([[], []], [[], []], [[0], [0]])),
    ],
)
def test_small_cases_equal_fbgemm(x, expected, dtype):
    x = torch.tensor(x, dtype=dtype)
    assert_identical(all_sums(x), [torch.tensor(sums, dtype=dtype) for sums in expected])
    assert_identical(all_sums(x), [fbgemm(kind, x) for kind in SUMS])


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize("shape", [(0,), (0, 3), (2, 0), (0, 0)])
def test_empty_input_equals_fbgemm_and_dispatches_no_scan(shape, dtype):
    x = lengths(*shape, dtype=dtype)
    with Trace() as trace:
        actual = all_sums(x)
    assert_identical(actual, [fbgemm(kind, x) for kind in SUMS])
    assert not any("cumsum" in op for op in trace.ops)
    with Trace() as trace:
        all_sums(lengths(1, dtype=dtype))
    assert trace.ops.count("cumsum") == 3


def test_a_scalar_is_as_in_fbgemm():
    five = torch.tensor(5, dtype=torch.int32)
    for kind, expected in (("inclusive", 5), ("exclusive", 0)):
        assert_identical(SUMS[kind](five), fbgemm(kind, five))
        assert SUMS[kind](five) == expected
    with pytest.raises(ValueError, match="x is a scalar"):
        complete_cumsum(five)


@pytest.mark.parametrize("shape", [(2, 2), (5, 33), (2, 3, 4)])
@pytest.mark.parametrize("kind", SUMS)
def test_each_row_is_scanned_apart_where_fbgemm_scans_flat(kind, shape):
    x = lengths(*shape) + 1
    actual = SUMS[kind](x)
    assert_identical(actual.flatten(0, -2), torch.stack([fbgemm(kind, row) for row in x.flatten(0, -2)]))
    if kind != "complete":
        assert not torch.equal(actual, fbgemm(kind, x))
        assert_identical(SUMS[kind](x.flatten()).view(shape), fbgemm(kind, x))
    elif x.ndim == 2:
        assert_identical(actual, fbgemm(kind, x))


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize("low", [0, -1, -999])
@pytest.mark.parametrize("count", [1, 2, 1000, _LONG - 1, _LONG, _LONG + 1, 2**20])
def test_random_input_equals_fbgemm(count, low, dtype):
    storage = torch.randint(low, 1000, (2 * count + 1,), dtype=dtype)
    for x in (storage[:count], storage[1::2], storage[:1].expand(count)):
        before, actual = x.clone(), all_sums(x)
        assert_identical(actual, [fbgemm(kind, x) for kind in SUMS])
        assert_identical((actual[2].diff(), x), (before, before))
        assert all(sums.is_contiguous() for sums in actual)


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.sampled_from([0, 1, -1, 2, 2**30, -(2**30), TOP, -TOP, -TOP - 1]), max_size=6),
    st.sampled_from([0, _LONG, _LONG + 1]),
    st.sampled_from([0, 1, 2]),
)
def test_int32_is_exact_or_an_error(values, before, after):
    x = torch.nn.functional.pad(ints(*values), (before, after))
    complete = torch.tensor(list(accumulate(values + [0] * after, initial=0)))
    complete = torch.nn.functional.pad(complete, (before, 0))
    for function, expected in zip(SUMS.values(), (complete[1:], complete[:-1], complete), strict=True):
        assert_identical(function(x.long()), expected)
        if torch.equal(expected.int().long(), expected):
            assert_identical(function(x), expected.int())
        else:
            with pytest.raises(RuntimeError, match="x overflows int32"):
                function(x)


def test_overflow_is_an_error_where_fbgemm_wraps():
    for x in (ints(TOP, 1), ints(2**30, 2**30)):
        assert_identical(exclusive_cumsum(x), fbgemm("exclusive", x))
        for kind in ("inclusive", "complete"):
            assert fbgemm(kind, x)[-1] < 0
            with pytest.raises(RuntimeError, match="overflows int32: pass int64"):
                SUMS[kind](x)


def test_a_long_vector_is_scanned_in_pairs():
    x = lengths(_LONG + 1)
    with Trace(keep_calls=True) as trace:
        complete_cumsum(x)
    assert [call.args[0].shape for call in trace.calls if "cumsum" in call.op] == [(_LONG // 2 + 1,)]


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize("shape", [(3, 5), (1, 1), (0, 4), (0, 0), (3, 0)])
def test_offset_per_key(shape, dtype):
    x = lengths(*shape, dtype=dtype)
    expected = torch.tensor(list(accumulate(map(sum, x.tolist()), initial=0)), dtype=dtype)
    with Trace() as trace:
        assert_identical(offset_per_key(x), expected)
        assert_identical(offset_per_key(x.flatten(), shape[0]), expected)
    assert ("cumsum" in trace.ops) == (x.numel() > 0)


@pytest.mark.parametrize("x", [[[2**30], [2**30]], [[2**30] * 4]])
def test_offset_per_key_overflows_across_keys_and_within_one(x):
    with pytest.raises(RuntimeError, match="lengths overflows int32"):
        offset_per_key(ints(*x))


@pytest.mark.parametrize("how", ["inductor", *EXPORTS])
def test_one_capture_serves_other_sizes_and_reports_overflow(how):
    captured = capture(all_offsets, (lengths(3, 5),), how, free_dims=[("keys", "batch")])
    more = [(0, 4), (0, 0), (1, 1)] if how in EXPORTS else []  # torch.compile builds each of these anew
    for shape in [(3, 5), (7, 2), (2, _LONG), (3, 0), *more]:
        x = lengths(*shape)
        assert_identical(captured(x), all_offsets(x))
    with pytest.raises(RuntimeError, match="overflows int32"):
        captured(torch.full((3, 5), 2**30, dtype=torch.int32))


@pytest.mark.parametrize("how", CAPTURES)
@pytest.mark.parametrize(
    ("shape", "dtype"), [((0, 3), torch.int32), ((2, 0), torch.int64), ((2, 3), torch.int64)]
)
def test_a_capture_of_fixed_size(how, shape, dtype):
    def function(x):
        return *all_offsets(x), offset_per_key(x.flatten(), shape[0])

    x = lengths(*shape, dtype=dtype)
    assert_identical(capture(function, (x + 1,), how)(x), function(x))


@pytest.mark.parametrize("how", EXPORTS)
def test_a_graph_does_not_grow_with_the_batch(how):
    def targets(keys, batch):
        return [str(node.target) for node in export(all_offsets, (lengths(keys, batch),), how).graph.nodes]

    small = targets(2, 2)
    assert small == targets(256, _LONG)
    assert "aten.cumsum.default" in small
    assert "aten.cumsum.default" not in targets(2, 0)


@pytest.mark.parametrize("how", EXPORTS)
def test_flat_keyed_lengths_export_with_a_free_batch(how):
    def function(x):
        return offset_per_key(x.flatten(), 3)

    captured = capture(function, (lengths(4, 3),), how, free_dims=[("batch",)])
    for x in (lengths(9, 3), lengths(1, 3), lengths(0, 3)):
        assert_identical(captured(x), function(x))


def test_a_saved_program_holds_only_torch_ops_and_keeps_its_check():
    file = io.BytesIO()
    torch.export.save(export(complete_cumsum, (lengths(4),), "strict", [("batch",)]), file)
    program = torch.export.load(io.BytesIO(file.getvalue())).run_decompositions()
    assert {node.target.namespace for node in program.graph.nodes if node.op == "call_function"} == {"aten"}
    assert_identical(program.module()((ints(3, 0, 2),)), ints(0, 3, 3, 5))
    with pytest.raises(RuntimeError, match="overflows int32"):
        program.module()((ints(TOP, 1),))


@pytest.mark.parametrize("batch", [5, _LONG])
def test_values_on_a_device_are_never_read(batch):
    # A meta tensor has no values, so any read of one raises.
    x = lengths(3, batch)
    assert [y.shape for y in all_offsets(x.to("meta"))] == [y.shape for y in all_offsets(x)]
    assert pad_input(x.to("meta"), torch.arange(3, device="meta"), 2, 4).shape == (2, 4, batch)


@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.int64])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int64, torch.float8_e4m3fn])
def test_unpadding_and_padding(dtype, mask_dtype):
    mask = (7 * ints([0, 1, 1], [0, 0, 0], [1, 0, 1], [1, 0, 0])).to(mask_dtype)
    x = torch.arange(1, 13).view(3, 4).T[..., None].expand(4, 3, 2).to(dtype)
    packed, indices, cu_seqlens, longest = unpad_input(x, mask)
    assert packed[:, 0].tolist() == [5, 9, 3, 11, 4]
    assert (indices.tolist(), int(longest)) == ([1, 2, 6, 8, 9], 2)
    assert_identical(cu_seqlens, ints(0, 2, 2, 4, 5))
    assert_identical(pad_input(packed, indices, 4, 3), (x.float() * (mask != 0)[..., None]).to(dtype))


@pytest.mark.parametrize("shape", [(0, 3), (2, 0), (2, 3)])
def test_a_batch_with_no_token(shape):
    x = torch.full((*shape, 4), torch.nan)
    packed, indices, cu_seqlens, longest = unpad_input(x, torch.zeros(shape, dtype=torch.bool))
    assert (packed.shape, cu_seqlens.tolist(), int(longest)) == ((0, 4), [0] * (shape[0] + 1), 0)
    assert_identical(pad_input(packed, indices, *shape), torch.zeros_like(x))


def test_attention_on_an_unpadded_batch_and_its_gradient():
    used = ints(5, 0, 9)
    mask, x = torch.arange(9) < used[:, None], torch.randn(3, 9, 2, 8).double()
    poisoned = x.masked_fill(~mask[..., None, None], torch.nan).requires_grad_()
    packed, indices, cu_seqlens, longest = unpad_input(poisoned, mask)
    out = warploom.flash_attn_varlen_func(packed, packed, packed, cu_seqlens, cu_seqlens, causal=True)
    out = pad_input(out, indices, 3, 9)
    options = {"causal": True, "seqused_q": used, "seqused_k": used}
    torch.testing.assert_close(out, oracle.attention(x, x, x, **options)[0])
    torch.testing.assert_close(
        torch.autograd.grad(out, poisoned, x)[0], sum(oracle.gradients(x, x, x, x, **options))
    )
    assert longest == 9


@pytest.mark.parametrize("how", CAPTURES)
def test_padding_is_captured(how):
    def round_trip(x, mask):
        packed, indices, *rest = unpad_input(x, mask)
        return pad_input(2 * packed, indices, *mask.shape), packed, indices, *rest

    def inputs(batch, length, share=0.5):
        return torch.randn(batch, length, 4), torch.rand(batch, length) < share

    captured = capture(round_trip, inputs(3, 5), how, free_dims=[("batch", "length")] * 2)
    for args in (inputs(3, 5), inputs(6, 9), inputs(3, 5, share=0), inputs(0, 5), inputs(2, 0)):
        assert_identical(captured(*args), round_trip(*args))


@pytest.mark.parametrize(
    ("function", "args", "error", "message"),
    [
        (inclusive_cumsum, ([1, 2],), TypeError, "x must be a torch.Tensor, not list"),
        (
            exclusive_cumsum,
            (torch.ones(2),),
            TypeError,
            "x must be torch.int32 or torch.int64, not torch.float32",
        ),
        (complete_cumsum, (torch.ones(2).bool(),), TypeError, "x must be .* not torch.bool"),
        (offset_per_key, (ints(1, 2),), ValueError, "flat with num_keys"),
        (offset_per_key, (ints([1, 2]), 1), ValueError, "lengths must be flat"),
        (offset_per_key, (ints(1, 2, 3), 2), ValueError, "3 entries, which 2 keys"),
        (offset_per_key, (ints(1), 0), ValueError, "1 entries, which 0 keys"),
        (offset_per_key, (ints(), -1), ValueError, "num_keys must be at least 0"),
        (offset_per_key, (ints(1), 1.0), TypeError, "num_keys must be an int"),
        (unpad_input, (torch.ones(1, 2), torch.ones(1, 2)), TypeError, "mask must be bool or integer"),
        (unpad_input, (torch.ones(1, 3), ints([1, 1])), ValueError, r"not \(1, 2\) and \(1, 3\)"),
        (
            unpad_input,
            (torch.ones(1, 1), ints([1]).to("meta")),
            ValueError,
            "mask is on meta, but x is on cpu",
        ),
        (pad_input, (torch.ones(1), torch.arange(2), 1, 2), ValueError, r"indices must have shape \(1,\)"),
        (pad_input, (torch.ones(1), ints(0), 1, 2), TypeError, "indices must be torch.int64"),
        (pad_input, (torch.ones(()), torch.arange(1), 1, 2), ValueError, "not a scalar"),
        (
            pad_input,
            (torch.ones(1), torch.arange(1), 1, torch.tensor(2.0)),
            TypeError,
            "length must be an int",
        ),
        (pad_input, (torch.ones(1), torch.tensor([-1]), 1, 2), RuntimeError, "indices must not be negative"),
        (pad_input, (torch.ones(3), torch.arange(3), 1, 2), IndexError, "index 2 is out of bounds"),
    ],
)
def test_bad_arguments(function, args, error, message):
    with pytest.raises(error, match=message):
        function(*args)
