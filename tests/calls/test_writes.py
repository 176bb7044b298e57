"""What a call writes: no cast or copy hides it, nothing overlaps, and an error undoes it."""

import itertools
import random
from unittest import mock

import pytest
import torch

import warploom
from tests import oracle
from tests.dropin.inputs import OUT_BUDGET, assert_within, normal
from tests.kernels.machine import Machine
from tests.serving.caches import FP8
from tests.tracing import Trace, assert_identical, capture, ints
from warploom.core import buffers
from warploom.interface import targets

attend = warploom.flash_attn_with_kvcache
HALVES_AND_FLOAT = [torch.bfloat16, torch.float16, torch.float32]


def step(dtype=torch.bfloat16, capacity=16):
    """q, the caches, and two new rows."""
    return normal((1, 2, 4, 128), *[(1, capacity, 1, 128)] * 2, *[(1, 2, 1, 128)] * 2, dtype=dtype)


def most_allocated(trace, *inputs):
    storages = [call.result.untyped_storage() for call in trace.calls if torch.is_tensor(call.result)]
    given = {x.untyped_storage().data_ptr() for x in inputs}
    return max(each.nbytes() for each in storages if each.data_ptr() not in given)


@pytest.mark.parametrize("new_dtype", HALVES_AND_FLOAT, ids=str)
@pytest.mark.parametrize("dtype", [*HALVES_AND_FLOAT, FP8], ids=str)
@pytest.mark.parametrize("lengths", [3, ints(3)], ids=["int", "tensor"])
def test_under_autocast_a_cache_is_written_and_never_copied(dtype, new_dtype, lengths):
    (q, _, _, k, v), caches = step(new_dtype), step(dtype, capacity=4096)[1:3]
    with torch.autocast("cpu", torch.bfloat16), Trace(keep_calls=True) as trace:
        out = attend(q, *caches, k, v, cache_seqlens=lengths, causal=True)
    assert most_allocated(trace, *caches) < caches[0].nbytes / 10
    assert out.dtype == torch.bfloat16
    assert_identical([x[:, 3:5].float() for x in caches], [x.to(dtype).float() for x in (k, v)])
    assert_within(OUT_BUDGET, [out], oracle.attention(q, *caches, seqused_k=ints(5), causal=True)[:1])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_under_autocast_the_kernels_see_the_new_rows(dtype):
    (q, _, _, k, v), caches = step(torch.float32), step(dtype, capacity=4096)[1:3]
    buffer = torch.empty(q.shape, dtype=torch.bfloat16)
    with Machine("sm90").running(), torch.autocast("cpu", torch.bfloat16), Trace(keep_calls=True) as trace:
        attend(q, *caches, k, v, cache_seqlens=3, causal=True, num_splits=1, out=buffer)
    assert most_allocated(trace, *caches) < caches[0].nbytes / 10
    rounded = [x.bfloat16() for x in (q, *caches)]
    assert_within(OUT_BUDGET, [buffer], oracle.attention(*rounded, seqused_k=ints(5), causal=True)[:1])


def test_under_autocast_no_call_casts_pages():
    q, k, v = normal((1, 1, 1, 8), *[(4096, 4, 1, 8)] * 2, dtype=torch.float32)
    options = {"cu_seqlens_q": None, "cu_seqlens_k": None, "page_table": ints(7)[None]}
    with torch.autocast("cpu", torch.bfloat16), Trace() as trace:
        outs = (
            warploom.flash_attn_varlen_func(q, k, v, **options),
            warploom.flash_attn_forward(q, k, v, **options)[0],
        )
    assert trace.largest < 100
    assert_identical(outs, [warploom.flash_attn_func(q, k[7:8], v[7:8]).bfloat16()] * 2)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.wide)])
@pytest.mark.parametrize("dtype", [FP8, torch.float8_e5m2], ids=str)
def test_an_append_to_an_fp8_cache_compiles(dtype, backend):
    q, _, _, k, v = step()
    eager, compiled = (step(dtype)[1:3] for _ in range(2))
    out = capture(attend, None, backend)(q, *compiled, k, v, cache_seqlens=ints(3))
    assert_identical(out, attend(q, *eager, k, v, cache_seqlens=ints(3)))
    assert_identical(*([x.view(torch.uint8) for x in caches] for caches in (compiled, eager)))


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_a_kernel_that_cannot_be_loaded_leaves_the_cache(error):
    q, *caches, k, v = step()
    with (
        warploom.emulate("sm90"),
        mock.patch.object(targets, "compiled", side_effect=error),
        pytest.raises(error),
    ):
        attend(q, *caches, k, v, cache_seqlens=ints(15))
    assert_identical(caches, step()[1:3])


def made_for_inference(x):
    with torch.inference_mode():
        return x.clone()


TABLE = torch.ones(16, 4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a: {"v_cache": made_for_inference(a["v_cache"])}, "v_cache is an inference tensor"),
        (lambda a: {"v_cache": a["k_cache"]}, "k_cache and v_cache share memory"),
        (lambda a: {"v_cache": a["v_cache"][:, :1].expand(1, 16, 1, 128)}, "v_cache is an expanded view"),
        (lambda a: {"out": a["v_cache"][:, 8:].view(1, 2, 4, 128)}, "v_cache and out share memory"),
        (lambda a: {"rotary_cos": TABLE, "rotary_sin": torch.nn.Parameter(TABLE)}, "rotary_sin requires a"),
        (lambda a: {"v_cache": a["k_cache"], "v": a["k"], "rotary_cos": TABLE, "rotary_sin": TABLE}, "share"),
        (lambda a: {"page_table": ints().view(0, 2), "cache_batch_idx": ints(0)}, "page_table has no rows"),
    ],
)
def test_a_refused_call_leaves_the_cache(change, message):
    arguments = dict(zip(["q", "k_cache", "v_cache", "k", "v"], step(), strict=True))
    arguments |= change(arguments)
    before = {name: x.clone() for name, x in arguments.items()}
    with pytest.raises(ValueError, match=message):
        attend(**arguments, cache_seqlens=3)
    assert_identical(arguments, before)


def test_caches_may_interleave_or_be_one_latent():
    q, k_cache, v_cache, k, v = step()
    both = torch.stack([k_cache, v_cache], 2)
    assert_identical(attend(q, *both.unbind(2), k, v, cache_seqlens=3), attend(*step(), cache_seqlens=3))
    expected = attend(q, k_cache.clone(), k_cache[..., :64].clone(), k, k[..., :64], cache_seqlens=3)
    assert_identical(attend(q, k_cache, k_cache[..., :64], k, k[..., :64], cache_seqlens=3), expected)


def test_new_rows_may_be_views_of_the_caches():
    q, k_cache, v_cache, _, _ = step()
    expected = v_cache[:, 3:5].clone(), k_cache[:, 3:5].clone()
    attend(q, k_cache, v_cache, v_cache[:, 3:5], k_cache[:, 3:5], cache_seqlens=3)
    assert_identical((k_cache[:, 3:5], v_cache[:, 3:5]), expected)


Q, K, V, D_OUT = normal(*[(1, 6, 2, 64)] * 4, dtype=torch.bfloat16)


def backward(**buffers):
    return warploom.flash_attn_backward(D_OUT, Q, K, V, *forward(), causal=True, **buffers)


def forward(**buffers):
    return warploom.flash_attn_forward(Q, K, V, causal=True, **buffers)


def linear(x=None, **others):
    operands = {"weight": torch.ones(4, 4).char(), "weight_scale": torch.ones(4), "input_scale": 1.0}
    return warploom.quantized_linear(torch.ones(4, 4) if x is None else x, **operands | others)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: backward(dk=x[:, :6], dv=x[:, :6]), "dk and dv share memory"),
        (lambda x: backward(dq=x[:, :6], dv=x[:, 5:11]), "dq and dv share memory"),
        (
            lambda x: forward(out=x[:, :6], lse=x.view(torch.float32)[:, 4:6, 0, :6]),
            "out and lse share memory",
        ),
        (lambda x: forward(out=x.as_strided(Q.shape, (0, 64, 64, 1))), "out has strides"),
        (
            lambda x: warploom.flash_attn_func(Q, K, V, out=x.as_strided(Q.shape, (0, 120, 64, 1))),
            "out has st",
        ),
        (
            lambda x: capture(lambda x: backward(dk=x, dv=x), None, "eager")(x[:, :6]),
            "dk and dv share memory",
        ),
    ],
)
def test_buffers_that_overlap_are_refused(call, message):
    memory = torch.zeros(1, 12, 2, 64, dtype=torch.bfloat16)
    with pytest.raises((ValueError, torch._dynamo.exc.TorchDynamoException), match=message):
        call(memory)
    assert not memory.any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda x: {"out": x, "accumulator": x.view(torch.int32)}, "accumulator and out share memory"),
        (lambda x: {"out": x, "bias": x[1]}, "bias and out share memory"),
        (
            lambda x: {"accumulator": x.view(torch.int32), "weight_scale": x[2]},
            "weight_scale and accumulator",
        ),
        (lambda x: {"accumulator": x.view(torch.int32), "x": x.view(torch.int8)[:, :4]}, "x and accumulator"),
        (lambda x: {"out": made_for_inference(x)}, "out is an inference tensor"),
    ],
)
def test_a_linear_layers_buffers(arguments, message):
    with pytest.raises(ValueError, match=message):
        linear(**arguments(torch.ones(4, 4)))


def test_interleaved_views_of_one_buffer_are_written(place):
    dqkv = torch.zeros(1, 6, 3, 2, 64, dtype=torch.bfloat16)
    backward(**dict(zip(["dq", "dk", "dv"], dqkv.unbind(2), strict=True)))
    assert_identical(dqkv.unbind(2), backward())


def test_a_buffer_may_hold_an_input(place):
    out = torch.zeros_like(Q)
    sink = out.view(torch.float32)[0, 0, 0, :2].fill_(3)
    expected = forward(learnable_sink=sink.clone())
    assert_identical(forward(learnable_sink=sink, out=out), expected)


def test_a_buffer_may_be_an_inference_tensor(place):
    assert_identical(forward(out=made_for_inference(Q)), forward())


def test_overlap_is_exact():
    rng, memory = random.Random(0), torch.zeros(200, dtype=torch.int16)

    def view():
        shape, strides = ([rng.randint(1, most) for _ in range(3)] for most in (3, 12))
        x = memory.view(rng.choice([torch.int16, torch.int32])).as_strided(shape, strides, rng.randint(0, 9))
        places = itertools.product(
            *(range(0, n * step, step) for n, step in zip(shape, strides, strict=True))
        )
        starts = [x.data_ptr() + sum(place) * x.itemsize for place in places]
        return x, {start + byte for start in starts for byte in range(x.itemsize)}

    for _ in range(300):
        (a, a_bytes), (b, b_bytes) = view(), view()
        assert buffers.share_memory(a, b) == bool(a_bytes & b_bytes)
        if len(a_bytes) == a.nbytes:
            buffers.check_writable("a", a)
        else:
            with pytest.raises(ValueError, match="share memory"):
                buffers.check_writable("a", a)
