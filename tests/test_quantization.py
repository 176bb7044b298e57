"""The FP8 quantizers against a float64 definition, with ml_dtypes as the oracle for the codes."""

import math
from functools import partial

import ml_dtypes
import pytest
import torch

from tests.tracing import CAPTURES, CAPTURES_OF_ANY_SIZE, assert_identical, capture, ints
from warploom import dequantize_fp8, quantize_fp8

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
NUMPY = {E4M3: ml_dtypes.float8_e4m3fn, E5M2: ml_dtypes.float8_e5m2}
FLOOR = 2.0**-126

each_format = pytest.mark.parametrize("dtype", [E4M3, E5M2])
each_granularity = pytest.mark.parametrize("per", ["tensor", "head", "row"])


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def varied(*shape):
    """Rows whose sizes differ widely, so that a wrong scale shows."""
    return torch.randn(shape) * 10 ** torch.empty(*shape[:-1], 1).uniform_(-2, 2)


def round_trip(x, dtype=E4M3, per="tensor", key_heads=None, **lengths):
    codes, scale = quantize_fp8(x, dtype, per=per, key_heads=key_heads, **lengths)
    return codes.float(), scale, dequantize_fp8(codes, scale, **lengths)


def assert_nearest(restored, x, scale, dtype):
    """Within half a step of the format, subnormals included, and fp32's rounding."""
    limits = torch.finfo(dtype)
    step = limits.eps * x.double().abs().maximum(scale.double() * limits.smallest_normal)
    assert ((restored.double() - x.double()).abs() <= step / 2 * (1 + 1e-5)).all()


@each_format
@pytest.mark.parametrize("source", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("per", "key_heads", "shape", "owner"),
    [
        ("tensor", None, (), lambda b, s, h: ()),
        ("head", None, (2, 4), lambda b, s, h: (b, h)),
        ("head", 2, (2, 2), lambda b, s, h: (b, h // 2)),
        ("row", None, (2, 5, 4, 1), lambda b, s, h: (b, s, h, 0)),
    ],
)
def test_scales_and_codes(per, key_heads, shape, owner, source, dtype):
    x = varied(2, 5, 4, 16).to(source)
    before, largest = x.clone(), torch.zeros(shape).double()
    for index in torch.cartesian_prod(*map(torch.arange, x.shape[:3])).tolist():
        largest[owner(*index)] = max(largest[owner(*index)], x[tuple(index)].abs().max())
    codes, scale = quantize_fp8(x, dtype, per=per, key_heads=key_heads)
    assert_identical(scale, (largest / torch.finfo(dtype).max).float())

    spread = scale[owner(*torch.meshgrid(*map(torch.arange, x.shape[:3]), indexing="ij"))][..., None]
    expected = (x.float() / spread).numpy().astype(NUMPY[dtype])
    assert codes.dtype == dtype
    assert_identical(codes.view(torch.uint8), torch.from_numpy(expected.view("uint8")))
    assert_nearest(dequantize_fp8(codes, scale), x, spread, dtype)
    assert_identical(dequantize_fp8(codes, scale, source), (codes.float() * spread).to(source))
    assert_identical(x, before)


@each_format
@pytest.mark.parametrize("per", ["tensor", "row"])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_zero_row_a_tiny_row_an_inf_and_a_nan(transposed, per, dtype):
    x = torch.randn(4, 64)
    x[0], x[1], x[2, 5], x[2, 6], x[3, 7] = 0, 1e-38, math.inf, -math.inf, math.nan
    x = x.T if transposed else x
    codes, scale = quantize_fp8(x, dtype, per=per)
    restored, finite = dequantize_fp8(codes, scale), x.isfinite()
    assert scale.dtype == torch.float32
    assert ((scale > 0) & scale.isfinite() & scale.reciprocal().isfinite()).all()
    assert codes.is_contiguous()
    assert restored.is_contiguous()
    assert (restored[x == 0] == 0).all()
    visible = x[~finite] if dtype == E5M2 else torch.full((3,), math.nan)
    assert_identical((codes.float()[~finite], restored[~finite]), (visible, visible), equal_nan=True)
    assert_nearest(restored[finite], x[finite], scale.expand_as(x)[finite], dtype)
    assert_identical(scale, quantize_fp8(x.nan_to_num(0, 0, 0).contiguous(), dtype, per=per)[1])


@each_format
@each_granularity
def test_zeros_come_back_as_zeros(per, dtype):
    x = torch.zeros(2, 3, 2, 8, dtype=torch.float16)
    codes, scale, restored = round_trip(x, dtype, per)
    assert_identical((codes, restored), (x.float(), x.float()))
    assert (scale == FLOOR).all()


@each_format
@pytest.mark.parametrize("source", [torch.float16, torch.bfloat16])
def test_every_finite_16_bit_value_as_a_row(source, dtype):
    x = torch.arange(-(2**15), 2**15).short().view(source)
    x = x[x.isfinite()][:, None]
    codes, scale = quantize_fp8(x, dtype, per="row")
    assert ((scale >= FLOOR) & scale.isfinite()).all()
    assert_nearest(dequantize_fp8(codes, scale), x, scale, dtype)
    above_floor = scale > FLOOR
    assert_identical(dequantize_fp8(codes, scale, source)[above_floor], x[above_floor])


@each_format
def test_the_ends_of_float32(dtype):
    top = torch.tensor(torch.finfo(torch.float32).max).view(torch.int32)
    x = torch.cat([top - torch.arange(64).int(), torch.arange(64).int()]).view(torch.float32)[:, None]
    _, scale, restored = round_trip(x, dtype, "row")
    assert_nearest(restored, x, scale, dtype)


@pytest.mark.parametrize(
    ("shape", "per", "lengths", "scale_shape"),
    [
        ((0, 64), "tensor", {}, ()),
        ((0, 64), "row", {}, (0, 1)),
        ((4, 0), "row", {}, (4, 1)),
        ((0,), "tensor", {}, ()),
        ((0, 3, 2, 8), "head", {}, (0, 2)),
        ((3, 0, 2, 8), "head", {}, (3, 2)),
        ((0, 2, 8), "head", {"cu_seqlens": ints(0, 0, 0)}, (2, 2)),
        ((5, 2, 8), "head", {"cu_seqlens": ints(0)}, (0, 2)),
    ],
)
def test_empty(shape, per, lengths, scale_shape):
    actual = round_trip(torch.ones(shape), per=per, **lengths)
    assert_identical(actual, (torch.zeros(shape), torch.full(scale_shape, FLOOR), torch.zeros(shape)))


@each_granularity
@pytest.mark.parametrize("poison", [math.nan, 1e30])
@pytest.mark.parametrize(
    ("rows", "lengths", "sequences"),
    [
        ((12,), {"cu_seqlens": ints(1, 4, 4, 10)}, [slice(1, 4), slice(0), slice(4, 10)]),
        (
            (12,),
            {"cu_seqlens": ints(0, 4, 6, 12), "seqused": ints(2, 0, 5)},
            [slice(2), slice(0), slice(6, 11)],
        ),
        (
            (12,),
            {"cu_seqlens": ints(-3, 5, 2, 99), "seqused": ints(9, 1, 4)},
            [slice(5), slice(0), slice(5, 9)],
        ),
        ((3, 4), {"seqused": ints(4, 0, 1)}, [slice(4), slice(0), slice(8, 9)]),
    ],
)
def test_sequences_are_quantized_as_a_zero_padded_batch(rows, lengths, sequences, poison, per):
    x, dense = torch.full((12, 4, 8), poison), torch.zeros(3, 6, 4, 8)
    for entry, span in zip(dense, sequences, strict=True):
        x[span] = entry[: len(x[span])] = varied(*x[span].shape)
    options = {"per": per, "key_heads": 2 if per == "head" else None}
    codes, scale, restored = round_trip(x.view(*rows, 4, 8), **options, **lengths)
    _, dense_scale, dense_restored = round_trip(dense, **options)

    expected = torch.zeros_like(x)
    for entry, span in zip(dense_restored, sequences, strict=True):
        expected[span] = entry[: len(x[span])]
    assert_identical(restored.view_as(x), expected)
    assert (codes.view_as(x)[expected == 0] == 0).all()
    if per != "row":
        assert_identical(scale, dense_scale)


def test_dequantizing_ignores_unused_codes():
    codes = torch.tensor([1.0, math.nan]).view(1, 2, 1, 1).to(E4M3)
    assert dequantize_fp8(codes, torch.tensor([[3.0]]), seqused=ints(1)).flatten().tolist() == [3, 0]


def every_layout(dense, packed, ends):
    cu_seqlens = torch.nn.functional.pad(ends, (1, 0))
    return (
        round_trip(dense),
        round_trip(dense, E5M2, "row"),
        round_trip(dense, per="head", key_heads=2, seqused=ends),
        round_trip(packed, per="head", cu_seqlens=cu_seqlens),
    )


def batch_of(batch, length):
    dense = varied(batch, length, 4, 8)
    dense[:, :1, 0, :2], dense[:, :, 1] = torch.tensor([math.inf, math.nan]), 0
    return dense, dense.flatten(0, 1).bfloat16(), torch.arange(1, batch + 1, dtype=torch.int32) * 2


@pytest.mark.parametrize("how", CAPTURES_OF_ANY_SIZE)
def test_one_capture_serves_other_sizes(how):
    free_dims = [("batch", "length"), ("tokens",), ("batch",)]
    captured = capture(every_layout, batch_of(3, 5), how, free_dims)
    for args in (batch_of(3, 5), batch_of(6, 2), batch_of(0, 3), batch_of(2, 0)):
        assert_identical(captured(*args), every_layout(*args), equal_nan=True)


@pytest.mark.parametrize("how", CAPTURES)
def test_a_capture_of_empty_input(how):
    args = batch_of(2, 0)
    assert_identical(capture(every_layout, args, how)(*args), every_layout(*args))


def test_inductor_gives_the_same_bits():
    function, x = partial(round_trip, per="head", key_heads=2), batch_of(3, 50)[0]
    assert_identical(capture(function, (x,), "inductor")(x), function(x), equal_nan=True)


def test_values_on_a_device_are_never_read():
    args = batch_of(3, 5)
    for actual, expected in zip(
        every_layout(*(x.to("meta") for x in args)), every_layout(*args), strict=True
    ):
        assert [x.shape for x in actual] == [x.shape for x in expected]


def test_a_gradient_is_refused_unless_it_is_off():
    x = torch.nn.Parameter(torch.ones(3))
    with pytest.raises(ValueError, match="x requires a gradient, but quantize_fp8 has none"):
        quantize_fp8(x)
    with torch.no_grad():
        codes, scale = quantize_fp8(x)
    with pytest.raises(ValueError, match="scale requires a gradient"):
        dequantize_fp8(codes, scale.requires_grad_())


DENSE = torch.ones(2, 3, 4, 8)


@pytest.mark.parametrize(
    ("x", "options", "error", "message"),
    [
        (DENSE.double(), {}, TypeError, "x must be .* not torch.float64"),
        (torch.ones(()), {}, ValueError, "x must have at least one dimension"),
        (DENSE, {"dtype": torch.int8}, TypeError, "dtype must be torch.float8_e4m3fn or torch.float8_e5m2"),
        (DENSE, {"per": "token"}, ValueError, "per must be 'tensor', 'head' or 'row'"),
        (DENSE, {"key_heads": 2}, ValueError, "key_heads is given, but per is 'tensor'"),
        (DENSE, {"per": "head", "key_heads": 3}, ValueError, "x has 4 heads, .* key_heads, 3"),
        (DENSE, {"per": "head", "key_heads": 2.0}, TypeError, "key_heads must be an int"),
        (DENSE[0], {"per": "head"}, ValueError, r"\(tokens, heads, dim\) with cu_seqlens"),
        (DENSE, {"cu_seqlens": ints(0, 2)}, ValueError, r"x has shape \(2, 3, 4, 8\)"),
        (DENSE[0], {"cu_seqlens": torch.arange(2)}, TypeError, "cu_seqlens must be torch.int32"),
        (DENSE, {"seqused": ints(1)}, ValueError, "seqused has 1 entries for a batch of 2"),
    ],
)
def test_bad_arguments_to_quantize(x, options, error, message):
    with pytest.raises(error, match=message):
        quantize_fp8(x, **options)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": DENSE}, TypeError, "x must be torch.float8_e4m3fn"),
        ({"scale": 1.0}, TypeError, "scale must be a torch.Tensor"),
        ({"scale": torch.ones(()).half()}, TypeError, "scale must be torch.float32"),
        ({"scale": torch.ones((), device="meta")}, ValueError, "scale is on meta, but x is on cpu"),
        ({"dtype": torch.int32}, TypeError, "dtype must be torch.bfloat16"),
        *(
            ({"scale": torch.ones(shape)}, ValueError, "scale has shape .* per row")
            for shape in [(8,), (1, 4), (2, 3), (2, 0), (2, 3, 4), (2, 3, 4, 8)]
        ),
    ],
)
def test_bad_arguments_to_dequantize(change, error, message):
    with pytest.raises(error, match=message):
        dequantize_fp8(**{"x": DENSE.to(E4M3), "scale": torch.ones(())} | change)


def test_the_opt_in_check_names_a_bad_length(monkeypatch):
    monkeypatch.setenv("WARPLOOM_CHECK_LENGTHS", "1")
    with pytest.raises(ValueError, match=r"cu_seqlens\[1\] is 9, outside the 3 tokens of x"):
        quantize_fp8(DENSE[0], cu_seqlens=ints(0, 9))
