"""Counts, windows and scales in the forms that callers hold them, and extreme or unseen values."""

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import warploom
from tests import oracle
from tests.dropin.inputs import assert_within, leaves, normal
from tests.tracing import EXPORTS, Trace, assert_identical, capture, ints

(X,) = normal((1, 10, 2, 8))
BACKENDS = ["aot_eager", pytest.param("inductor", marks=pytest.mark.wide)]


@pytest.mark.parametrize("kind", [np.int64, np.uint8, np.int32])
def test_numpy_integers_are_counts(kind):
    def results(n):
        caches = X.clone(), X.clone()
        return (
            warploom.flash_attn_with_kvcache(
                X, *caches, X[:, :2], X[:, :2], cache_seqlens=n(3), num_splits=n(2)
            ),
            warploom.offset_per_key(ints(1, 2, 3, 4), n(2)),
            warploom.quantize_fp8(X.float(), per="head", key_heads=n(1))[1],
            warploom.pad_input(X[0, 0], torch.tensor([0, 399]), n(20), n(20)),
        )

    assert_identical(results(kind), results(int))


def test_pad_input_takes_the_length_that_unpad_input_returns():
    mask = torch.tensor([[True] * 5, [True, True, False, False, False]])
    x = X.view(2, 5, 16) * mask[..., None]
    rows, indices, _, longest = warploom.unpad_input(x, mask)
    assert_identical(warploom.pad_input(rows, indices, 2, longest), x)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"out": X[:, :2]}, "out must have shape"),
        ({"return_lse": "no"}, "return_lse must"),
        ({"is_cache": 1}, "is_c"),
    ],
)
def test_explain_checks_what_the_call_would(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        warploom.explain(X, X, X, **options)


def with_options(x, left=None, scale=None):
    return warploom.flash_attn_func(x, x, x, window_size=(left, 0), softmax_scale=scale)


@pytest.mark.parametrize("scale", [torch.tensor(0.25), torch.tensor([[0.25]]).half(), torch.tensor(2)])
def test_a_scalar_tensor_is_a_scale(scale):
    assert_identical(with_options(X, scale=scale), with_options(X, scale=scale.item()))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "arguments",
    [
        lambda n: (X, n),
        lambda n: (X, 2 ** (67 + n)),
        lambda n: (X, None, 1 / n),
        lambda n: (X, None, torch.tensor(1 / n)),
    ],
    ids=["window", "huge window", "scale", "tensor scale"],
)
def test_one_graph_serves_every_window_and_scale(arguments, backend):
    compiled = capture(with_options, None, backend, free_dims=[])
    for n in 3, 5, 7:
        x, *options = arguments(n)
        (x,), results = leaves(x), []
        with torch.compiler.set_stance("default" if n == 3 else "fail_on_recompile"):
            for function in compiled, with_options:
                out = function(x, *options)
                results.append((out, *torch.autograd.grad(out, x, X)))
        torch.testing.assert_close(*results, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("how", ["aot_eager", *EXPORTS])
def test_a_window_and_a_scale_may_follow_the_length(how):
    def function(x):
        return with_options(x[None], x.shape[0] // 2, 1 / (x.shape[0] + 1))

    graph = capture(function, (X[0],), how, free_dims=[["length"]])
    graph(X[0].clone())
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_identical(graph(X[0, :6].clone()), function(X[0, :6]))


def test_a_constant_window_may_be_huge_in_a_graph():
    assert_identical(capture(lambda x: with_options(x, 2**70), None, "aot_eager")(X), with_options(X))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("length", [5, 20_000])
@pytest.mark.parametrize("name", ["inclusive_cumsum", "exclusive_cumsum", "complete_cumsum"])
def test_a_cumulative_sum_of_any_length_traces_and_maps(name, length, dtype):
    function, x = getattr(warploom, name), torch.ones(length, dtype=dtype)
    assert_identical(make_fx(function)(x)(2 * x), 2 * function(x))
    assert_identical(torch.vmap(function)(torch.stack([x, 2 * x]))[1], 2 * function(x))


def test_an_overflow_shows_under_vmap():
    with pytest.raises(RuntimeError, match="overflows int32"):
        torch.vmap(warploom.complete_cumsum)(ints(1, 1, 2**30, 2**30).view(2, 2))


def test_the_backward_of_a_merge_is_linear_in_the_parts():
    def elements_written(parts):
        out, _ = warploom.merge_attention(*leaves(*normal((parts, 1, 4, 2, 8), (parts, 1, 2, 4))))
        with Trace(keep_calls=True) as trace:
            out.sum().backward()
        return sum(call.result.numel() for call in trace.calls if torch.is_tensor(call.result))

    assert elements_written(160) < 11 * elements_written(16)


@pytest.mark.parametrize("huge", [3e38, 1e300, torch.inf])
def test_a_huge_sink_takes_all_the_weight(huge):
    x, sink = leaves(X.float(), torch.tensor([huge, 0.0], dtype=torch.float64))
    out, lse = warploom.flash_attn_func(x, x, x, learnable_sink=sink, return_lse=True)
    dx, d_sink = torch.autograd.grad(out.sum() + lse[0, 0, 0], (x, sink))
    assert not out[:, :, 0].any()
    assert not dx[:, :, 0].any()
    assert (lse[:, 0] > 2.9e38).all()
    assert d_sink[0] == 1


@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
@pytest.mark.parametrize("capped", [False, True], ids=["plain", "capped"])
@pytest.mark.parametrize(
    ("len_q", "len_k", "mask"),
    [
        (70, 200, {"causal": True, "bottom_right": False}),
        (5, 9, {"causal": True, "bottom_right": False}),
        (70, 200, {"window_size": (9, 0)}),
        (200, 70, {"causal": True}),
        (200, 70, {"window_size": (3, 3), "bottom_right": False}),
    ],
)
def test_nan_in_keys_that_no_row_sees_and_in_rows_that_see_no_key(len_q, len_k, mask, capped, packed):
    q, d_out, k, v = normal(*[(1, len_q, 2, 8)] * 2, *[(1, len_k, 2, 8)] * 2)
    options = mask | {"softcap": 3.0} if capped else mask
    expected = oracle.attention(q, k, v, **options)[0], *oracle.gradients(q, k, v, d_out, **options)
    seen = oracle.visible(len_q, len_k, **mask)
    q[:, ~seen.any(1)] = d_out[:, ~seen.any(1)] = k[:, ~seen.any(0)] = v[:, ~seen.any(0)] = torch.nan
    q, k, v = leaves(q, k, v)
    keys = (k[0], v[0], None, ints(0, len_k)) if packed else (k, v, None, None)
    out = warploom.flash_attn_varlen_func(q, *keys, **options)
    assert_within(1e-12, [out, *torch.autograd.grad(out, (q, k, v), d_out)], expected)
