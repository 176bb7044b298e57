"""The ways of calling attention, for test_combinations.py.

A driver takes a case to its results. It makes its calls through `wrap`, which is any mix of its wrappers.
A new way joins with one entry in `DRIVERS` or `WRAPPERS`.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple
from unittest import mock

import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import warploom
from tests.calls.draws import sequences
from tests.kernels.cases import Results, offsets
from tests.serving.caches import scatter
from tests.tracing import assert_identical, capture, ints

DISGUISES = {
    "async": AsyncCollectiveTensor,
    "negated": lambda x: torch._neg_view(-x),
    "zero": lambda x: torch._efficientzerotensor(x.shape, dtype=x.dtype),
}
_EMPTY = torch.empty
_WRITTEN = ("k_cache", "v_cache", "dq", "dk", "dv")


def plain(tree):
    return tree_map_only(AsyncCollectiveTensor, AsyncCollectiveTensor.wait, tree)


class _Pending(torch.autograd.Function):
    """As the result of a collective."""

    forward = staticmethod(lambda _, x: AsyncCollectiveTensor(x.detach()))
    backward = staticmethod(lambda _, gradient: gradient)


def _compiled(rng, call):
    def arrived(x):  # torch.compile loses the gradient of a pending input, whatever the function
        return x * 1 if x.requires_grad else x

    compiled = capture(call, None, "aot_eager", free_dims=rng.choice([None, []]))

    def wrapped(**arguments):
        with mock.patch.object(torch, "empty", _EMPTY):  # a machine's poison cannot fill a fake tensor
            return compiled(**tree_map_only(AsyncCollectiveTensor, arrived, arguments))

    return wrapped


def _checkpointed(rng, call):
    return partial(checkpoint, call, use_reentrant=False)


def _under_autocast(rng, call):
    def wrapped(**arguments):
        q = arguments["q"]
        if q.dtype.itemsize != 2:
            return call(**arguments)
        widened = {
            name: arguments[name].float() for name in "qkv" if name in arguments and rng.random() < 0.7
        }
        with torch.autocast(q.device.type, q.dtype):
            return call(**arguments | widened)

    return wrapped


def _disguised(rng, call):
    def disguise(name, x):
        if not torch.is_tensor(x) or rng.random() < 0.6:
            return x
        return rng.choice([_Pending.apply] + [DISGUISES["negated"]] * (name not in (*_WRITTEN, "mask")))(x)

    return lambda **arguments: plain(call(**{name: disguise(name, x) for name, x in arguments.items()}))


# From the innermost.
WRAPPERS = {
    "compile": _compiled,
    "checkpoint": _checkpointed,
    "subclasses": _disguised,
    "autocast": _under_autocast,
}


def _attend(q, k, v, cu_seqlens_q=None, cu_seqlens_k=None, **options):
    if cu_seqlens_q is None and cu_seqlens_k is None and not {"seqused_q", "seqused_k"} & options.keys():
        return warploom.flash_attn_func(q, k, v, **options, return_lse=True)
    return warploom.flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, **options, return_lse=True)


def _as_function(case, wrap):
    """A function of the differentiable inputs, those inputs, and the gradients of its results."""
    arguments = dict(zip("qkv", case, strict=False)) | case.options | {"deterministic": case.deterministic}
    names, call = [name for name in ("q", "k", "v", "learnable_sink") if name in arguments], wrap(_attend)
    upstream = (case.d_out,) if case.d_lse is None else (case.d_out, case.d_lse)

    def function(*inputs):
        out, lse = call(**arguments | dict(zip(names, inputs, strict=True)))
        return (out, lse)[: len(upstream)], lse

    return function, [arguments[name] for name in names], upstream


def _by_autograd(rng, case, wrap, create_graph=False, batched=False):
    function, inputs, upstream = _as_function(case, wrap)
    inputs = [x.detach().requires_grad_() for x in inputs]
    results, lse = function(*inputs)
    upstream = [torch.stack([-x, x]) for x in upstream] if batched else upstream
    gradients = torch.autograd.grad(
        results, inputs, upstream, create_graph=create_graph, is_grads_batched=batched
    )
    return Results(results[0], lse, *(x[1] if batched else x for x in gradients))


def _by_func(rng, case, wrap, mapped=False):
    function, inputs, upstream = _as_function(case, wrap)

    def both_passes(*inputs):
        results, pull_back, lse = torch.func.vjp(function, *inputs, has_aux=True)
        return results[0], lse, *pull_back(upstream)

    if not mapped:
        return Results(*both_passes(*inputs))
    dims = [rng.choice([None, 0, x.ndim]) for x in inputs]
    dims[rng.randrange(len(dims))] = 0
    stacks = [x if dim is None else torch.stack([-x, x], dim) for x, dim in zip(inputs, dims, strict=True)]
    return Results(*(x[1] for x in torch.vmap(both_passes, tuple(dims))(*stacks)))


def _by_passes(rng, case, wrap):
    operands = dict(zip("qkv", case, strict=False))
    out, lse, state = wrap(warploom.flash_attn_forward)(**operands, **case.options, return_state=True)
    buffers = {
        f"d{name}": torch.full_like(x, torch.nan) for name, x in operands.items() if rng.random() < 0.5
    }
    upstream = {"out": out, "lse": lse, "d_out": case.d_out, "d_lse": case.d_lse, "state": state}
    gradients = wrap(warploom.flash_attn_backward)(
        **upstream, **operands, **buffers, **case.options, deterministic=case.deterministic
    )
    return Results(out, lse, *gradients[: 3 + ("learnable_sink" in case.options)])._replace(**buffers)


def _by_cache(rng, case, wrap):
    """Each sequence's last keys are new, and the others are in a cache that holds NaN elsewhere."""
    keys = [[x[rows].cpu() for _, rows in sequences(case)] for x in (case.k, case.v)]
    lengths = [len(x) for x in keys[0]]
    before = [rng.randint(max(length - 20, 0), length) for length in lengths]
    capacity, page_size = max(*lengths, 1), rng.choice([None, 16])

    def caches(counts):
        dense = [x[0].new_full((len(x), capacity, *x[0].shape[1:]), torch.nan) for x in keys]
        for cache, x in zip(dense, keys, strict=True):
            for index, count in enumerate(counts):
                cache[index, :count] = x[index][:count]
        return scatter(*dense, counts, page_size) if page_size else (*dense, None)

    arguments = dict(zip(["k_cache", "v_cache", "page_table"], caches(before), strict=True))
    for name, x in zip("kv", keys, strict=True):
        arguments[name] = torch.cat([rows[start:] for rows, start in zip(x, before, strict=True)])
    arguments["cache_seqlens"] = ints(*before)
    arguments["cu_seqlens_k_new"] = offsets(
        length - start for length, start in zip(lengths, before, strict=True)
    )
    arguments = tree_map_only(torch.Tensor, lambda x: x.to(case.q.device), arguments)
    options = {name: x for name, x in case.options.items() if name not in ("cu_seqlens_k", "seqused_k")}
    out, lse = wrap(warploom.flash_attn_with_kvcache)(
        q=case.q, **arguments, **options, num_splits=rng.choice([None, 1, 3]), return_lse=True
    )
    assert_identical([arguments[name].cpu() for name in _WRITTEN[:2]], caches(lengths)[:2], equal_nan=True)
    return Results(out, lse, None, None, None)


class Driver(NamedTuple):
    run: Callable
    wrappers: tuple = tuple(WRAPPERS)
    lacks: tuple = ()  # options that its calls do not take


DRIVERS = {
    "autograd": Driver(_by_autograd),
    "create_graph": Driver(
        partial(_by_autograd, create_graph=True), ("checkpoint", "subclasses", "autocast")
    ),
    "is_grads_batched": Driver(partial(_by_autograd, batched=True), ("autocast",)),
    "func.vjp": Driver(_by_func, ("autocast",)),
    "func.vmap": Driver(partial(_by_func, mapped=True), ("autocast",)),
    "passes": Driver(_by_passes, ("compile", "subclasses", "autocast")),
    "cache": Driver(
        _by_cache, ("compile", "subclasses", "autocast"), ("precise", "seqused_q", "mask", "bias")
    ),
}


def _by_forward(rng, case, wrap):
    results = wrap(warploom.flash_attn_forward)(**dict(zip("qkv", case, strict=False)), **case.options)
    return Results(*results, None, None, None)


FORWARD = Driver(_by_forward, ("compile", "subclasses", "autocast"))  # for calls that have no backward
