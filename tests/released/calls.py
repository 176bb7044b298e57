"""Calls that worked under the released bundle. Each checks its results against float64.

`python -m tests.released.calls ARCH` runs them with no compiler, and prints each one's route as JSON.
"""

import contextvars
import hashlib
import json
import sys
import traceback
import warnings
from contextlib import contextmanager

import torch

import warploom
from tests import oracle
from tests.released import PROGRAM
from warploom.compat import fa2

FP8 = torch.float8_e4m3fn
# The documented relative errors, of the output and of the gradients.
BUDGETS = {torch.bfloat16: (0.005, 0.006), torch.float16: (0.001, 0.001), torch.float32: (1e-5, 1e-5)}
FP8_BUDGET = 0.04
# The tiles of the dense kernels. The forward's are not the defaults: they came from a tuning table.
DENSE_CONFIGS = {
    "sm90": (warploom.Config(64, 64, 3), warploom.Config(64, 128, 2)),
    "sm100": (warploom.Config(128, 64, 3, 2), warploom.Config(128, 256, 1, 0, 2)),
}
CALLS = {}


def call(function):
    CALLS[function.__name__] = function
    return function


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def operands(rows_q, rows_k, dim, dtype=torch.bfloat16):
    """Two query heads on one key head."""
    return [
        torch.randn(*rows, heads, dim).to(dtype) for rows, heads in ((rows_q, 2), (rows_k, 1), (rows_k, 1))
    ]


def assert_near(actual, expected, budget):
    assert actual.shape == expected.shape
    error = oracle.relative_error(actual, expected)
    assert error < budget, f"the relative error is {error}, over {budget}"


def check_both_passes(attend, q, k, v, **meaning):
    """`attend` returns the output and the LSE, and `meaning` holds the oracle's options."""
    out_budget, gradient_budget = BUDGETS[q.dtype]
    leaves = [x.requires_grad_() for x in (q, k, v, meaning.get("learnable_sink")) if x is not None]
    results = attend(q, k, v)
    upstream = [torch.randn_like(x) for x in results]
    gradients = torch.autograd.grad(results, leaves, upstream)
    with torch.no_grad():
        for actual, expected in zip(results, oracle.attention(q, k, v, **meaning), strict=True):
            assert_near(actual, expected, out_budget)
    for actual, expected in zip(gradients, oracle.gradients(q, k, v, *upstream, **meaning), strict=True):
        assert_near(actual, expected, gradient_budget)


def check_dense(q, k, v, settings=None, **meaning):
    def attend(*tensors):
        return warploom.flash_attn_func(*tensors, return_lse=True, **meaning, **settings or {})

    check_both_passes(attend, q, k, v, **meaning)


@call
def dense(arch):
    check_dense(*operands((1, 150), (1, 150), 128), causal=True)


@call
def dense_with_the_bundles_config_and_sinks(arch):
    settings, sinks = {"config": DENSE_CONFIGS[arch]}, torch.tensor([1.0, 2.5])
    check_dense(*operands((1, 40), (1, 40), 128), settings, causal=True, learnable_sink=sinks)


@call
def separate_passes_at_a_padded_head_dim(arch):
    q, k, v = operands((1, 40), (1, 40), 104)
    out, lse = warploom.flash_attn_forward(q, k, v, causal=True)
    d_out = torch.randn_like(out)
    gradients = warploom.flash_attn_backward(d_out, q, k, v, out, lse, causal=True)
    for actual, expected in zip(gradients, oracle.gradients(q, k, v, d_out, causal=True), strict=True):
        assert_near(actual, expected, BUDGETS[q.dtype][1])


@call
def saved_program(arch):
    check_both_passes(torch.export.load(PROGRAM).module(), *operands((1, 33), (1, 33), 128), causal=True)


@call
def packed_window_softcap_alibi_deterministic(arch):
    meaning = {
        "cu_seqlens_q": ints(0, 70, 70, 90),
        "cu_seqlens_k": ints(0, 150, 155, 185),
        "window_size": (40, 3),
        "softcap": 4.0,
        "alibi_slopes": torch.tensor([0.02, 0.1]),
    }

    def attend(*tensors):
        return warploom.flash_attn_varlen_func(*tensors, return_lse=True, deterministic=True, **meaning)

    check_both_passes(attend, *operands((90,), (185,), 64, torch.float16), **meaning)


@call
def precise(arch):
    """Keys with a large shared offset, where a backward that is not precise misses the budget."""
    q, k, v = operands((1, 50), (1, 140), 64)
    check_dense(q, k + 32, v, {"precise": True})


@call
def precise_with_sinks(arch):
    check_dense(*operands((1, 20), (1, 30), 64), {"precise": True}, learnable_sink=torch.tensor([1.0, 2.5]))


def paged(k, v, page_size):
    """Shuffled pages of k and v, and their table."""
    order = torch.randperm(k.shape[0] * k.shape[1] // page_size)
    pools = [x.reshape(-1, page_size, *x.shape[2:])[order.argsort()] for x in (k, v)]
    return *pools, order.view(len(k), -1).int()


def check_decoding(rows, lengths, page_size, **settings):
    q, k, v = operands((len(lengths), rows), (len(lengths), 320), 64)
    *pools, table = paged(k, v, page_size)
    results = warploom.flash_attn_with_kvcache(
        q, *pools, cache_seqlens=lengths, page_table=table, causal=True, return_lse=True, **settings
    )
    for actual, expected in zip(
        results, oracle.attention(q, k, v, seqused_k=lengths, causal=True), strict=True
    ):
        assert_near(actual, expected, BUDGETS[q.dtype][0])


@call
def paged_decoding(arch):
    check_decoding(1, ints(140, 7), 16, num_splits=1)


@call
def split_decoding(arch):
    check_decoding(2, ints(300), 16, num_splits=3)


@call
def paged_prefill_on_the_decoding_kernel(arch):
    check_decoding(70, ints(90), 16)


def rotated(x, angles):
    """Adjacent dims as complex numbers. `angles` is (batch, rows, pairs)."""
    pairs = torch.view_as_complex(x.double().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * torch.exp(1j * angles.double())[:, :, None]).flatten(-2).to(x.dtype)


def check_append_with_rotary(attend, page_size):
    before, (q, new_k, new_v), (_, k, v) = ints(30, 7), *(operands((2, 3), (2, n), 64) for n in (3, 48))
    *pools, table = paged(k, v, page_size)
    angles = torch.arange(48)[:, None] * 0.9 ** torch.arange(32)
    out = attend(q, *pools, new_k, new_v, before, table, angles.cos(), angles.sin())

    places = torch.arange(2)[:, None], before[:, None] + torch.arange(3)
    k[places], v[places] = rotated(new_k, angles[places[1]]), new_v
    assert_near(pools[0][table].view(k.shape)[places], k[places].double(), 2**-8)
    assert torch.equal(pools[1][table].view(v.shape), v)
    expected, _ = oracle.attention(rotated(q, angles[places[1]]), k, v, seqused_k=before + 3, causal=True)
    assert_near(out, expected, BUDGETS[q.dtype][0])


def append_by_warploom(q, k_cache, v_cache, k, v, lengths, table, cos, sin):
    options = {"cache_seqlens": lengths, "page_table": table, "rotary_cos": cos, "rotary_sin": sin}
    return warploom.flash_attn_with_kvcache(q, k_cache, v_cache, k, v, causal=True, **options)


@call
def append_with_rotary(arch):
    check_append_with_rotary(append_by_warploom, 16)


@call
def append_through_fa2(arch):
    def attend(q, k_cache, v_cache, k, v, lengths, table, cos, sin):
        return fa2.flash_attn_with_kvcache(
            q, k_cache, v_cache, k, v, cos, sin, lengths, block_table=table, causal=True
        )

    check_append_with_rotary(attend, 16)


@call
def fp8_with_a_quantizing_append(arch):
    q, k, v = ((8 * x).to(FP8) for x in operands((2, 1), (2, 150), 64))
    descales = {f"{name}_descale": torch.tensor([[1 / 8], [1 / 16]]) for name in "qkv"}
    before, places = ints(149, 20), (torch.arange(2), torch.tensor([149, 20]))
    new = [(x.float()[places] * descales["k_descale"][..., None])[:, None].bfloat16() for x in (k, v)]
    caches = k.clone(), v.clone()
    for cache in caches:
        cache.view(torch.uint8)[places] = 0
    out = warploom.flash_attn_with_kvcache(q, *caches, *new, cache_seqlens=before, causal=True, **descales)
    assert all(torch.equal(cache.float(), x.float()) for cache, x in zip(caches, (k, v), strict=True))
    assert_near(out, oracle.attention(q, k, v, seqused_k=before + 1, causal=True, **descales)[0], FP8_BUDGET)


@contextmanager
def as_on_a_gpu():
    """Inside `emulate`, let a call fall to the reference path. No public name can: hence `strict`."""
    ((variable, target),) = (
        each for each in contextvars.copy_context().items() if hasattr(each[1], "strict")
    )
    token = variable.set(target._replace(strict=False))
    try:
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            yield
    finally:
        variable.reset(token)


@call
def dropout(arch):
    """With the identity for v, the output is the weights themselves."""
    (q, k, _), v = operands((1, 128), (1, 128), 128), torch.eye(128).bfloat16()[None, :, None]
    with as_on_a_gpu():
        out = warploom.flash_attn_func(q, k, v.requires_grad_(), causal=True, dropout_p=0.25)
        out.sum().backward()
    weights, _ = oracle.attention(q, k, v.detach(), causal=True)
    assert 0.72 < out.count_nonzero() / weights.count_nonzero() < 0.78
    kept = weights * (out != 0) / 0.75
    assert_near(out, kept, BUDGETS[q.dtype][0])
    assert_near(v.grad[0, :, 0, 0], kept.sum((0, 1, 2)), BUDGETS[q.dtype][1])


@call
def pages_of_1(arch):
    with as_on_a_gpu():
        check_decoding(1, ints(140, 7), 1)
        check_append_with_rotary(append_by_warploom, 1)


@call
def pages_of_8(arch):
    with as_on_a_gpu():
        check_decoding(1, ints(140, 7), 8)


@call
def odd_and_wide_head_dims(arch):
    with as_on_a_gpu():
        for dim in 36, 59, 125, 264, 512:
            check_dense(*operands((1, 40), (1, 40), dim), causal=True)


@call
def float32(arch):
    with as_on_a_gpu():
        check_dense(*operands((1, 40), (1, 40), 128, torch.float32), causal=True)


def route(name, arch):
    """The digests of the compiled kernels that a call runs, in order. The reference path has none."""
    torch.manual_seed(0)
    with warploom.emulate(arch) as device:
        CALLS[name](arch)
    return list(dict.fromkeys(hashlib.sha256(each.cubin).hexdigest()[:12] for each in device.launches))


def routes_or_errors(arch, names):
    found = {}
    for name in names:
        try:
            found[name] = route(name, arch)
        except Exception:
            found[name] = traceback.format_exc()
    return found


if __name__ == "__main__":
    assert not sys.modules.get("cutlass"), "importing warploom has loaded the compiler"
    sys.modules["cutlass"] = None
    print(json.dumps(routes_or_errors(sys.argv[1], sys.argv[2:] or CALLS)))
