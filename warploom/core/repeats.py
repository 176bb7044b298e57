"""Remembers plain eager calls. A model makes the same few again and again, and checks cost host time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from warploom.core.arguments import make_problem
from warploom.core.checks import checks_values
from warploom.core.conditions import is_traced
from warploom.core.problem import DENSE, Lengths, Problem
from warploom.core.signature import Signature, signature_of

_MOST = 1024
_seen: dict[tuple[Any, ...], tuple[int, tuple[Any, ...], Signature]] = {}


def recall(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: Any,
    causal: Any,
    window: Any,
    bucketing: Callable[[], Any],
    offsets: tuple[Any, ...] = (),
) -> tuple[Problem, Signature] | None:
    """For a call with no other option. None if its results might depend on more than the key holds.

    A packed call has the `offsets` of both sides.
    """
    if (
        not (type(q) is type(k) is type(v) is Tensor)
        or is_traced(q, k, v, *offsets)
        or torch._C._is_any_autocast_enabled()
    ):
        return None
    # A value that only equals a valid one, as 1.0 does 1, must still meet the checks.
    is_exact = type(window) is tuple and len(window) == 2 and type(window[0]) is type(window[1]) is int
    if not (is_exact and type(causal) is bool and (scale is None or type(scale) is float)):
        return None
    if q.is_nested or k.is_nested or v.is_nested or not (device := q.device) == k.device == v.device:
        return None
    key: tuple[Any, ...]
    key = bucketing(), q.shape, k.shape, v.shape, q.dtype, k.dtype, v.dtype, scale, causal, window, k is v
    lengths = DENSE, DENSE
    if offsets:
        for x in offsets:
            if x is None or x.is_nested or x.device != device or not x.is_contiguous():
                return None
            key += x.shape, x.dtype
        if checks_values(q):
            return None
        lengths = Lengths(offsets[0]), Lengths(offsets[1])
    if found := _seen.get(key):
        return tuple.__new__(Problem, (q, k, v, found[0], *lengths, *found[1])), found[2]
    problem = make_problem(q, k, v, *offsets, softmax_scale=scale, causal=causal, window_size=window)
    signature = signature_of(problem, key[0])
    if not problem.fp8:  # whose checks also look at gradients
        if len(_seen) >= _MOST:
            _seen.clear()
        _seen[key] = problem.batch, problem[6:], signature
    return problem, signature
