"""Chooses the kernel for a problem, or says why it takes the reference path."""

import itertools
import math
import os
import sys
import traceback
import warnings
from functools import cache

import torch

from warploom.core.problem import Problem
from warploom.interface.targets import Target, target_of
from warploom.kernels import tuning
from warploom.kernels.spec import FP8, REVISION, Config, KernelSpec, Mask, Pass
from warploom.store import bundle, errata, tables

_DTYPES = {torch.bfloat16: "bfloat16", torch.float16: "float16", torch.float8_e4m3fn: FP8}
PAGE_STEP = 16
_DIM_STEPS = {dtype: 16 // dtype.itemsize for dtype in _DTYPES}  # TMA moves 16 bytes at a time
_FP8_PADDING = 64
_MOST_PACKED = 64
# Small tiles suit a narrow window, and short sequences if there are enough of them for their time to matter.
NARROW_WINDOW, SHORT_ROWS, SHORT_BATCH = 512, 64, 16
_UNCHOSEN = Config(0, 0, 0)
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
    if (target is None and not problem.q.is_cuda) or is_empty(problem):
        return None
    if target is None:
        fall_back(
            no_kernels(problem.q), None, "torch's fused kernels where it can, and else its reference path"
        )
    elif reason := obstacle(problem):
        fall_back(reason, target)
    else:
        return target
    return None


def fall_back(reason: str, target: Target | None, path: str = "its slow reference path") -> None:
    """Warn, once for each reason, that a call takes another path. Raise if that is forbidden."""
    if target and (target.strict or os.environ.get("WARPLOOM_STRICT") == "1"):
        raise NotImplementedError(f"no {target.arch} kernel takes this call: {reason}")
    warn_once(f"warploom takes {path}: {reason}", reason)


def warn_once(message: str, key: str) -> None:
    """The warning names the first line outside warploom and torch."""
    if key not in _warned:
        _warned.add(key)
        frames = traceback.walk_stack(sys._getframe())
        stack = (frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames)
        inside = sum(1 for _ in itertools.takewhile(("warploom", "torch").__contains__, stack))
        warnings.warn(message, RuntimeWarning, stacklevel=inside + 1)


def no_kernels(q: torch.Tensor) -> str:
    return f"q is on {q.device}, which is not a GPU that warploom has kernels for"


def is_empty(problem: Problem) -> bool:
    """There is no score to compute, and a tensor map cannot describe an empty tensor."""
    table = problem.page_table
    return not (
        problem.batch and problem.q.numel() and problem.k.numel() and (table is None or table.numel())
    )


def obstacle(problem: Problem) -> str | None:
    """Why no kernel takes the problem."""
    if problem.dropout:
        return NO_DROPOUT
    if (step := _DIM_STEPS.get(problem.k.dtype)) is None:
        return f"k is {problem.k.dtype}, and the kernels take bfloat16, float16 and float8_e4m3fn"
    (*_, rows, heads, qk_dim), (*_, key_rows, _, v_dim) = problem.q.shape, problem.v.shape
    most = tuning.MAX_HEAD_DIM
    if qk_dim % step or v_dim % step or qk_dim > most or v_dim > most:
        name, dim = ("q", qk_dim) if qk_dim % step or qk_dim > most else ("v", v_dim)
        return f"{name} has head dim {dim}, and the kernels take multiples of {step} up to {most}"
    if problem.page_table is not None:
        if problem.page_table.shape[1] > 1 and key_rows % PAGE_STEP:
            return f"k has pages of {key_rows} rows, and the kernels take multiples of {PAGE_STEP}"
        key_rows = problem.key_rows
    if rows > MAX_ROWS or key_rows > MAX_ROWS or problem.batch * heads > _MAX_TILES:
        return "q or k has more than 2^29 rows, or the batch has more than 2^30 heads in all"
    if abs(problem.scale) > _LARGEST_FACTOR:
        return "softmax_scale is so large that the logits could overflow fp32"
    if problem.softcap and not _SMALLEST_FACTOR < problem.softcap < _LARGEST_FACTOR:
        return "softcap is so extreme that the logits could leave the range of fp32"
    return None


def spec_for(kind: Pass, problem: Problem, arch: str, deterministic: bool = False) -> KernelSpec:
    """The kernel to call. A bundle's keeps the tiles that it was built with."""
    spec, active = default_spec(kind, problem, arch, deterministic), bundle.active()
    if config := problem.configs[kind == "backward"]:
        if config not in tuning.legal_configs(spec):
            raise ValueError(f"config is {config}, which {spec.name} cannot have: see `warploom tune --list`")
        spec = spec._replace(config=config)
    if active is None or (found := active.find(spec, config)) is None:
        return spec
    if found.revision < REVISION or found.precise:
        _check_age(active, found, problem)
    return found


def _check_age(active: bundle.Bundle, spec: KernelSpec, problem: Problem) -> None:
    remedy = "build it again with `warploom precompile --bundle`, in a new folder"
    for fault in errata.faults(spec, problem):
        warn_once(
            f"the bundle {active.folder} is from an earlier release. Its {spec.name} {fault}: {remedy}", fault
        )
    # From revision 1 on, what a precise forward keeps for its backward leaves the sink out.
    needs_state = spec.kind == "backward" and spec.precise and problem.sink is not None
    if needs_state and (spec_for("forward", problem, spec.arch).revision > 0) != (spec.revision > 0):
        raise RuntimeError(
            f"the bundle {active.folder} has {spec.name} and its forward from two releases: {remedy}"
        )


def default_spec(kind: Pass, problem: Problem, arch: str, deterministic: bool = False) -> KernelSpec:
    serving = kind == "forward" and problem.serving
    q_shape, v_shape, ragged = problem.q.shape, problem.v.shape, serving or problem.ragged
    mask: Mask = "window"
    if problem.left is None and problem.right in (None, 0):
        mask = "full" if problem.right is None else "causal"
    alibi, softcap = problem.alibi_slopes is not None, problem.softcap > 0
    has_offset = problem.bottom_right and (mask != "full" or alibi) and (ragged or q_shape[1] != v_shape[1])
    prescale = not (softcap or alibi or _SMALLEST_FACTOR < problem.scale <= _LARGEST_FUSED_SCALE)
    may_be_short = not serving and (mask == "window" or problem.batch >= SHORT_BATCH)
    short = may_be_short and _is_short(problem, mask, q_shape, v_shape)
    flags = has_offset, ragged, softcap, alibi, prescale, deterministic, problem.precise, short
    spec = _spec(kind, arch, problem.q.dtype, q_shape[-1], v_shape[-1], mask, flags)
    return _for_serving(spec, problem) if serving else spec


def _is_short(problem: Problem, mask: Mask, q_shape: torch.Size, v_shape: torch.Size) -> bool:
    if mask == "window":
        return (
            problem.left is not None
            and problem.right is not None
            and problem.left + problem.right < NARROW_WINDOW
        )
    rows = SHORT_ROWS * problem.batch
    return q_shape[:-2].numel() <= rows and v_shape[:-2].numel() <= rows


def _for_serving(spec: KernelSpec, problem: Problem) -> KernelSpec:
    *_, rows, heads, _ = problem.q.shape
    pack, table = _pack(heads // problem.k.shape[-2]), problem.page_table
    mean_rows = rows if problem.q.ndim == 4 else rows / problem.batch
    # Under a window, a tile's height decides the order of its keys, and one split promises the same bits.
    short = mean_rows * pack <= SHORT_ROWS and not (problem.splits == 1 and spec.mask == "window")
    page_size = None if table is None else problem.k.shape[1] if table.shape[1] > 1 else 0
    return _serving_spec(spec, pack, short, problem.fp8, page_size)


@cache
def _pack(group: int) -> int:
    return max(count for count in range(1, _MOST_PACKED + 1) if group % count == 0)


@cache
def _serving_spec(spec: KernelSpec, pack: int, short: bool, fp8: bool, page_size: int | None) -> KernelSpec:
    """A page size of 0 stands for one page that holds the whole sequence."""
    spec = spec._replace(serving=True, pack=pack, short=short, fp8_cache=fp8)
    if fp8:  # such a kernel looks at the scale itself, once it has the descales
        qk_dim, v_dim = (-(-dim // _FP8_PADDING) * _FP8_PADDING for dim in (spec.qk_dim, spec.v_dim))
        spec = spec._replace(qk_dim=qk_dim, v_dim=v_dim, prescale=False)
    config = tuning.rule(spec)
    return spec._replace(
        config=config, page_rows=0 if page_size is None else math.gcd(page_size, config.tile_k)
    )


@cache
def _spec(
    kind: Pass, arch: str, dtype: torch.dtype, qk_dim: int, v_dim: int, mask: Mask, flags: tuple[bool, ...]
) -> KernelSpec:
    dims = tuning.padded_dim(kind, qk_dim), tuning.padded_dim(kind, v_dim)
    spec = KernelSpec(kind, arch, _DTYPES[dtype], *dims, _UNCHOSEN, mask, *flags)
    return spec._replace(config=tables.config_for(spec))
