"""Chooses the kernel for a problem, or says why it takes the reference path."""

import os
import warnings
from functools import cache

import torch

from warploom.interface import bundle
from warploom.interface.problem import Problem
from warploom.interface.targets import Target, target_of
from warploom.kernels import tuning
from warploom.kernels.spec import KernelSpec, Mask, Pass

_DTYPES = {torch.bfloat16: "bfloat16", torch.float16: "float16"}
MAX_ROWS = 2**29  # so that a row, an offset and a window add up within 32 bits
_MAX_TILES = 2**30
# Outside this range a factor can take a logit out of fp32.
_SMALLEST_FACTOR, _LARGEST_FACTOR = 1e-20, 1e20
# Up to here the rounding of scale * maximum, which a fused multiply-add exposes, is harmless.
_LARGEST_FUSED_SCALE = 16.0

NO_DROPOUT = "dropout_p is not 0, and the kernels have no dropout"

_warned: set[str] = set()


def route(problem: Problem) -> Target | None:
    """The target whose kernels take the problem. None is the reference path."""
    target = target_of(problem.q)
    if target is None or is_empty(problem):
        return None
    reason = obstacle(problem)
    if reason is None:
        return target
    fall_back(reason, target)
    return None


def fall_back(reason: str, target: Target | None) -> None:
    """Warn, once for each reason, that a call takes the reference path. Raise if that is forbidden."""
    if target and (target.strict or os.environ.get("WARPLOOM_STRICT") == "1"):
        raise NotImplementedError(f"no {target.arch} kernel takes this call: {reason}")
    if reason not in _warned:
        _warned.add(reason)
        warnings.warn(f"warploom takes its slow reference path: {reason}", RuntimeWarning, stacklevel=5)


def is_empty(problem: Problem) -> bool:
    """There is no score to compute, and a tensor map cannot describe an empty tensor."""
    return not (problem.batch and problem.q.numel() and problem.k.numel())


def obstacle(problem: Problem) -> str | None:
    """Why no kernel takes the problem."""
    q, k, v = problem.q, problem.k, problem.v
    if problem.dropout:
        return NO_DROPOUT
    if k.dtype not in _DTYPES:
        return f"k is {k.dtype}, and the kernels take bfloat16 and float16"
    q_shape, v_shape = q.shape, v.shape
    for name, dim in ("q", q_shape[-1]), ("v", v_shape[-1]):
        if dim % tuning.HEAD_DIM_STEP or dim > tuning.MAX_HEAD_DIM:
            return (
                f"{name} has head dim {dim}, and the kernels take multiples of 8 up to {tuning.MAX_HEAD_DIM}"
            )
    if q_shape[-3] > MAX_ROWS or v_shape[-3] > MAX_ROWS or problem.batch * q_shape[-2] > _MAX_TILES:
        return "q or k has more than 2^29 rows, or the batch has more than 2^30 heads in all"
    if abs(problem.scale) > _LARGEST_FACTOR:
        return "softmax_scale is so large that the logits could overflow fp32"
    if problem.softcap and not _SMALLEST_FACTOR < problem.softcap < _LARGEST_FACTOR:
        return "softcap is so extreme that the logits could leave the range of fp32"
    return None


def spec_for(kind: Pass, problem: Problem, arch: str, deterministic: bool = False) -> KernelSpec:
    """The kernel to call. A bundle's keeps the tiles that it was built with."""
    spec, active = default_spec(kind, problem, arch, deterministic), bundle.active()
    return (active and active.find(spec)) or spec


def default_spec(kind: Pass, problem: Problem, arch: str, deterministic: bool = False) -> KernelSpec:
    q_shape, v_shape, ragged = problem.q.shape, problem.v.shape, problem.ragged
    mask: Mask = "window"
    if problem.left is None and problem.right in (None, 0):
        mask = "full" if problem.right is None else "causal"
    alibi, softcap = problem.alibi_slopes is not None, problem.softcap > 0
    has_offset = problem.bottom_right and (mask != "full" or alibi) and (ragged or q_shape[1] != v_shape[1])
    prescale = not (softcap or alibi or _SMALLEST_FACTOR < problem.scale <= _LARGEST_FUSED_SCALE)
    flags = has_offset, ragged, softcap, alibi, prescale, deterministic, problem.precise
    return _spec(kind, arch, problem.q.dtype, q_shape[-1], v_shape[-1], mask, flags)


@cache
def _spec(
    kind: Pass, arch: str, dtype: torch.dtype, qk_dim: int, v_dim: int, mask: Mask, flags: tuple[bool, ...]
) -> KernelSpec:
    dims = tuning.padded_dim(kind, arch, qk_dim), tuning.padded_dim(kind, arch, v_dim)
    return KernelSpec(
        kind, arch, _DTYPES[dtype], *dims, tuning.default_config(kind, arch, *dims), mask, *flags
    )
