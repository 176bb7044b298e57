"""FP8 attention on the PyTorch path, against the float64 oracle."""

import math

import pytest
import torch

import warploom
from tests import oracle
from tests.test_reference import attend, hide_lengths, operands
from tests.tracing import assert_identical, ints
from warploom.core.arguments import make_problem
from warploom.reference import attention as reference

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
PACKED = {"cu_seqlens_q": ints(1, 140, 140, 150), "cu_seqlens_k": ints(0, 90, 95, 170)}
LAYOUTS = {
    "dense": ((3, 130), (3, 130), {}),
    "packed": ((152,), (171,), PACKED),
    "cache": ((3, 1), (3, 600), {"seqused_k": ints(600, 0, 77)}),
}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def descales(names, batch=3):
    return {f"{name}_descale": 0.25 + 2 * torch.rand(batch, 2) for name in names}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("extras", [False, True])
@pytest.mark.parametrize(
    ("q_dtype", "kv_dtype", "scaled", "out_dtype"),
    [
        (E4M3, E4M3, "qkv", torch.bfloat16),
        (E5M2, E5M2, "qkv", torch.bfloat16),
        (E4M3, E4M3, "", torch.bfloat16),
        (E4M3, E4M3, "q", torch.bfloat16),
        (torch.bfloat16, E5M2, "v", torch.bfloat16),
        (torch.float16, E4M3, "kv", torch.float16),
    ],
)
def test_only_the_output_is_rounded(q_dtype, kv_dtype, scaled, out_dtype, extras, layout):
    q_rows, k_rows, lengths = LAYOUTS[layout]
    q, k, v = operands(q_rows, k_rows, v_dim=8 if extras else None)
    q, k, v = q.to(q_dtype), k.to(kv_dtype), v.to(kv_dtype)
    options = {"causal": True, **lengths, **descales(scaled)}
    if extras:
        options |= {"window_size": (40, 0), "softcap": 3.0, "softmax_scale": -0.3}
        options |= {"alibi_slopes": torch.rand(4), "learnable_sink": torch.randn(4)}
    out, lse = attend(q, k, v, **options)
    expected_out, expected_lse = oracle.attention(q, k, v, **options)
    assert out.dtype == out_dtype
    torch.testing.assert_close(out.double(), expected_out, rtol=torch.finfo(out_dtype).eps / 2, atol=1e-5)
    torch.testing.assert_close(lse, expected_lse.float())


@pytest.mark.parametrize(("dtype", "budget"), [(E4M3, 0.06), (E5M2, 0.12)])
@pytest.mark.parametrize("layout", ["dense", "packed"])
def test_scales_per_head_are_the_descales(layout, dtype, budget):
    q_rows, k_rows, lengths = LAYOUTS[layout]
    q, k, v = operands(q_rows, k_rows, dim=64, dtype=torch.float32)
    sizes = torch.tensor([[1e-5], [1e5]])  # no single scale could serve both key heads
    q, k = q * sizes.repeat_interleave(2, 0), k / sizes
    codes, scales = [], {}
    for name, x, side in (("q", q, "q"), ("k", k, "k"), ("v", v, "k")):
        cu_seqlens = lengths.get(f"cu_seqlens_{side}")
        x, scales[f"{name}_descale"] = warploom.quantize_fp8(
            x, dtype, per="head", key_heads=2, cu_seqlens=cu_seqlens
        )
        codes.append(x)
    out = attend(*codes, **lengths, **scales)[0]
    assert oracle.relative_error(out, oracle.attention(q, k, v, **lengths)[0]) < budget


def test_an_expanded_descale():
    inputs, scale = operands((2, 9), (2, 9), dtype=E4M3), torch.tensor(0.5).expand(2, 2)
    assert_identical(attend(*inputs, k_descale=scale), attend(*inputs, softmax_scale=0.5 / 4))


@pytest.mark.parametrize("unread", [False, True])
def test_nan_in_another_sequence_or_its_descales_changes_nothing(unread, monkeypatch):
    if unread:
        hide_lengths(monkeypatch)
    q, k, v = operands((152,), (171,), dtype=E4M3)
    scales = descales("qkv")
    expected = attend(q, k, v, **PACKED, **scales)[0]
    q[140:], k[90:], v[90:] = math.nan, math.nan, math.nan
    for scale in scales.values():
        scale[1:] = math.nan
    out = attend(q, k, v, **PACKED, **scales)[0]
    assert_identical((out[:140], out[150:]), (expected[:140], expected[150:]))
    assert out[140:150].isnan().all()


@pytest.mark.parametrize(("q_rows", "k_rows"), [((0, 4), (0, 4)), ((2, 0), (2, 4)), ((2, 4), (2, 0))])
def test_empty(q_rows, k_rows):
    out, lse = attend(*operands(q_rows, k_rows, dtype=E4M3), **descales("qkv", q_rows[0]))
    assert_identical(out, torch.zeros(*q_rows, 4, 16, dtype=torch.bfloat16))
    assert lse.isneginf().all()


@pytest.mark.parametrize("name", ["q", "k", "v", "k_descale", "v_descale", "learnable_sink"])
def test_a_gradient_is_refused_unless_it_is_off(name):
    q, k, v = operands((3, 4), (3, 4), dtype=E4M3)
    arguments = {"q": q.bfloat16(), "k": k, "v": v, "learnable_sink": torch.zeros(4), **descales("kv")}
    expected = attend(**arguments)
    arguments[name].requires_grad_()
    with pytest.raises(ValueError, match=f"^{name} requires a gradient, but FP8 attention has none"):
        attend(**arguments)
    with torch.no_grad():
        assert_identical(attend(**arguments), expected)


def test_the_explicit_backward_is_refused():
    problem = make_problem(*operands((1, 4), (1, 4), dtype=E4M3))
    out, lse = reference.forward(problem)
    with pytest.raises(TypeError, match="FP8 attention has no backward"):
        reference.backward(problem, out, lse, out, None)


@pytest.mark.parametrize(
    ("dtypes", "options", "error", "message"),
    [
        (
            [torch.half] * 3,
            {"v_descale": torch.ones(3, 2)},
            TypeError,
            "v_descale is given, but v is torch.float16",
        ),
        (
            [torch.half, E4M3, E4M3],
            {"q_descale": torch.ones(3, 2)},
            TypeError,
            "q_descale is given, but q is",
        ),
        ([E4M3] * 3, {"q_descale": torch.ones(3, 4)}, ValueError, r"q_descale must have shape \(3, 2\)"),
        ([E4M3] * 3, {"k_descale": torch.ones(3, 2).half()}, TypeError, "k_descale must be torch.float32"),
        ([E4M3] * 3, {"k_descale": 1.0}, TypeError, "k_descale must be a torch.Tensor"),
        ([E4M3] * 3, {"v_descale": torch.ones(3, 2, device="meta")}, ValueError, "v_descale is on meta"),
        ([E4M3, E5M2, E5M2], {}, TypeError, "k is torch.float8_e5m2, but q is torch.float8_e4m3fn"),
        ([E4M3, torch.half, torch.half], {}, TypeError, "k is torch.float16, but q is"),
        ([torch.float, E4M3, E4M3], {}, TypeError, "FP8 k beside a 16-bit q"),
        ([torch.half, E4M3, torch.half], {}, TypeError, "v is torch.float16, but k is"),
        ([torch.float8_e4m3fnuz] * 3, {}, TypeError, "q must be .* not torch.float8_e4m3fnuz"),
    ],
)
def test_bad_arguments(dtypes, options, error, message):
    inputs = (x.to(dtype) for x, dtype in zip(operands((3, 4), (3, 4)), dtypes, strict=True))
    with pytest.raises(error, match=message):
        attend(*inputs, **options)
