"""Remembers plain eager calls. A model makes the same few again and again, and checks cost host time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from warploom.core.arguments import make_problem
from warploom.core.conditions import is_traced
from warploom.core.problem import Problem
from warploom.core.signature import Signature, signature_of

_MOST = 1024
_seen: dict[tuple[Any, ...], tuple[tuple[Any, ...], Signature]] = {}


def recall(
    q: Tensor, k: Tensor, v: Tensor, scale: Any, causal: Any, window: Any, bucketing: Callable[[], Any]
) -> tuple[Problem, Signature] | None:
    """For a call with no other option. None if its results might depend on more than the key holds."""
    if (
        not (type(q) is type(k) is type(v) is Tensor)
        or is_traced(q, k, v)
        or torch._C._is_any_autocast_enabled()
    ):
        return None
    # A value that only equals a valid one, as 1.0 does 1, must still meet the checks.
    is_exact = type(window) is tuple and len(window) == 2 and type(window[0]) is type(window[1]) is int
    if not (is_exact and type(causal) is bool and (scale is None or type(scale) is float)):
        return None
    if q.is_nested or k.is_nested or v.is_nested or not q.device == k.device == v.device:
        return None
    key = q.shape, k.shape, v.shape, q.dtype, k.dtype, v.dtype, scale, causal, window, k is v, bucketing()
    if found := _seen.get(key):
        return tuple.__new__(Problem, (q, k, v, *found[0])), found[1]
    problem = make_problem(q, k, v, softmax_scale=scale, causal=causal, window_size=window)
    signature = signature_of(problem, key[-1])
    if not problem.fp8:  # whose checks also look at gradients
        if len(_seen) >= _MOST:
            _seen.clear()
        _seen[key] = problem[3:], signature
    return problem, signature
