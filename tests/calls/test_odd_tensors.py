"""Any tensor may be one whose values are not simply those in its memory. DTensors are in ring_rank.py."""

import pytest
import torch

import warploom
from tests.calls.ways import DISGUISES, plain
from tests.dropin.inputs import leaves, normal
from tests.tracing import assert_identical, ints

WRITTEN = {"k_cache", "v_cache", "dq", "lse", "out", "accumulator"}


def halves(*shapes):
    return normal(*shapes, dtype=torch.bfloat16)


def packed():
    q, k, v = halves(*[(9, 2, 64)] * 3)
    lengths = {"cu_seqlens_q": ints(0, 4, 9), "cu_seqlens_k": ints(0, 6, 9), "seqused_k": ints(5, 3)}
    return {"q": q, "k": k, "v": v, **lengths, "learnable_sink": torch.ones(2), "causal": True}


def varlen():
    options = {"softmax_scale": torch.tensor(0.25), "out": torch.ones(9, 2, 64).bfloat16()}
    return warploom.flash_attn_varlen_func, packed() | options


def forward():
    return warploom.flash_attn_forward, packed() | {"lse": torch.ones(2, 9)}


def backward():
    out, lse = warploom.flash_attn_forward(**packed())
    upstream = {"d_out": out.flip(0), "out": out, "lse": lse, "d_lse": lse.flip(1), "dq": out.clone()}
    return warploom.flash_attn_backward, packed() | upstream


def cache():
    names, shapes = ["q", "k", "v", "k_cache", "v_cache"], [(2, 1, 4, 128), *[(2, 1, 1, 128)] * 2]
    operands = dict(zip(names, halves(*shapes, *[(4, 16, 1, 128)] * 2), strict=True))
    places = {"page_table": ints(3, 1, 0, 2).view(2, 2), "cache_batch_idx": ints(1, 0)}
    rotary = dict(zip(["rotary_cos", "rotary_sin"], halves((32, 4), (32, 4)), strict=True))
    options = {"cache_seqlens": ints(20, 3), "causal": True}
    return warploom.flash_attn_with_kvcache, operands | places | rotary | options


def merge():
    outs, lses = normal((2, 1, 3, 2, 8), (2, 1, 2, 3))
    return warploom.merge_attention, {"outs": outs, "lses": lses}


def unpad():
    return warploom.unpad_input, {"x": normal((2, 2, 3))[0], "mask": ints(1, 0, 1, 1).view(2, 2)}


def pad():
    return warploom.pad_input, {
        "x": torch.ones(3),
        "indices": torch.tensor([1, 2, 5]),
        "batch": 2,
        "length": 3,
    }


def cumsum():
    return warploom.complete_cumsum, {"x": torch.ones(20_000).int()}


def quantize():
    return warploom.quantize_fp8, {"x": halves((2, 3, 2, 8))[0]}


def dequantize():
    x, scale = warploom.quantize_fp8(halves((2, 3, 2, 8))[0], per="head")
    return warploom.dequantize_fp8, {"x": x, "scale": scale, "seqused": ints(1, 3)}


def linear():
    x, weight, scale, bias, out = normal((3, 8), (8, 8), (8,), (8,), (3, 8), dtype=torch.float32)
    operands = {"x": x, "weight": (weight * 20).char(), "weight_scale": scale, "bias": bias}
    return warploom.quantized_linear, operands | {"accumulator": out.int(), "out": out}


ATTENTION, HELPERS = (
    [varlen, forward, backward, cache],
    [merge, unpad, pad, cumsum, quantize, dequantize, linear],
)


def check_each_argument(make, disguise):
    for name, x in make()[1].items():
        if not torch.is_tensor(x) or (disguise == "negated" and x.dtype == torch.float8_e4m3fn):
            continue
        (function, ordinary), (_, odd) = make(), make()
        odd[name] = DISGUISES[disguise](odd[name])
        if disguise == "zero":
            ordinary[name] = torch.zeros_like(x)
            if name in WRITTEN and not (make is backward and name != "dq"):
                with pytest.raises(ValueError, match=f"{name} is a ZeroTensor"):
                    function(**odd)
                continue
        assert_identical(plain(function(**odd)), function(**ordinary), equal_nan=True)
        for written in WRITTEN & odd.keys():
            assert_identical(plain(odd[written]), ordinary[written], equal_nan=True)


@pytest.mark.parametrize("disguise", DISGUISES)
@pytest.mark.parametrize("make", ATTENTION + HELPERS)
def test_each_argument_on_the_reference_path(make, disguise):
    check_each_argument(make, disguise)


@pytest.mark.wide  # test_combinations.py draws some of these
@pytest.mark.parametrize("disguise", DISGUISES)
@pytest.mark.parametrize("make", ATTENTION)
def test_each_argument_on_the_kernels(make, disguise):
    with warploom.emulate("sm90") as device:
        check_each_argument(make, disguise)
    assert device.launches


@pytest.mark.parametrize("disguise", DISGUISES)
def test_an_incoming_gradient(place, disguise):
    operands = leaves(*halves(*[(1, 6, 2, 64)] * 3))
    results = warploom.flash_attn_func(*operands, causal=True, return_lse=True)
    upstream = [x.detach() for x in results]
    for index, x in enumerate(upstream):
        odd, ordinary = upstream.copy(), upstream.copy()
        odd[index], ordinary[index] = DISGUISES[disguise](x), x * (disguise != "zero")
        assert_identical(
            *(torch.autograd.grad(results, operands, d, retain_graph=True) for d in (odd, ordinary))
        )


class Stranger(torch.Tensor):
    """A wrapper that knows no operator."""

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return NotImplemented


def test_a_subclass_without_a_rule_is_named():
    (x,) = halves((1, 4, 1, 8))
    with pytest.raises(TypeError, match="v is a Stranger"):
        warploom.flash_attn_func(x, x, torch.Tensor._make_wrapper_subclass(Stranger, x.shape, dtype=x.dtype))
