"""All that decides a call's kernel, as a hashable value with no tensor and no length in it."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch

from warploom.core.decoding import Decodes, decodes_of, has_few_queries, pack_of
from warploom.core.head_dims import TMA_BYTES
from warploom.core.problem import Configs, Extras, Problem
from warploom.kernels.spec import MOST_USUAL_DIM, Mask

# Small tiles suit a narrow window, and short sequences if there are enough of them for their time to matter.
NARROW_WINDOW, SHORT_ROWS, SHORT_BATCH = 512, 64, 16
# Heads in a tile of the training forward, where the group allows. A tile then spans a quarter of the
# positions, and so wastes less at a mask's edge and a sequence's end. More would gain little.
TRAINING_PACK = 4
LARGE_PACK = 128  # at most, in the kernels for large heads
GATHERED_GROUP = 8  # from so many heads on, they read a query's listed keys alone
MAX_ROWS = 2**29  # so that a row, an offset and a window add up within 32 bits

_MAX_TILES = 2**30
# Outside this range a factor can take a logit out of fp32.
_SMALLEST_FACTOR, _LARGEST_FACTOR = 1e-20, 1e20
# Up to here the rounding of scale * maximum, which a fused multiply-add exposes, is harmless.
_LARGEST_FUSED_SCALE = 16.0


class Serving(NamedTuple):
    """For a forward with pages, splits, FP8 or few queries. Its kernels read all lengths on the device."""

    pack: int
    short: bool
    bottom_right: bool
    page_size: int | None  # 0 stands for one page that holds the whole sequence
    has_leftpad: bool
    decodes: Decodes
    is_asked_for: bool  # or else the call only has few queries


class Signature(NamedTuple):
    q_dtype: torch.dtype
    k_dtype: torch.dtype
    dims: tuple[int, int]  # of q and of v
    configs: Configs
    for_serving: Serving | None
    excess: str | None  # why a size or a value is beyond the kernels
    pads: bool  # the host must pad a head dim
    can_pack: bool
    bucket: Any  # of the lengths and the group, if a tuning table tells those apart
    extras: tuple[str, ...]  # more flags of the spec
    # The rest go into the kernel's spec as they are.
    mask: Mask
    bottom_right: bool
    ragged: bool
    softcap: bool
    alibi: bool
    prescale: bool
    precise: bool
    short: bool

    @property
    def decodes(self) -> Decodes:
        return self.for_serving.decodes if self.for_serving else "none"

    def decoding(self, decodes: Decodes) -> Self:
        return self._replace(for_serving=self.for_serving and self.for_serving._replace(decodes=decodes))

    def older(self) -> Self:
        """What such a forward took before there was a decode kernel."""
        is_asked_for = self.for_serving and self.for_serving.is_asked_for
        return self.decoding("none") if is_asked_for else self._replace(for_serving=None)


def signature_of(problem: Problem, bucket_of: Callable[[int, int, int], Any] | None = None) -> Signature:
    """Every eager call makes one, so it spares what it can. `bucket_of` is the tuning tables'."""
    q, left, right, ragged = problem.q, problem.left, problem.right, problem.ragged
    q_shape, v_shape, k_dtype = q.shape, problem.v.shape, problem.k.dtype
    dims, group = (q_shape[-1], v_shape[-1]), q_shape[-2] // v_shape[-2]
    mask: Mask = "window" if left is not None or right else "full" if right is None else "causal"
    alibi, softcap = problem.alibi_slopes is not None, problem.softcap > 0
    offset_matters = problem.bottom_right and (mask != "full" or alibi)
    bottom_right = offset_matters and (ragged or q_shape[1] != v_shape[1])
    is_usual = _SMALLEST_FACTOR < problem.scale <= _LARGEST_FUSED_SCALE
    prescale = not (softcap or alibi or is_usual)
    if mask == "window":
        short = left is not None and right is not None and left + right < NARROW_WINDOW
    else:
        short = problem.batch >= SHORT_BATCH and max(_mean_rows(problem)) <= SHORT_ROWS
    extras: tuple[str, ...] = ()
    sharers = group  # query heads that may share a tile
    if problem.extras is not None or problem.dropout is not None:
        extras, sharers = _flags(problem), 1 if _differs_by_head(problem) else group
        prescale &= "bias" not in extras
        if "cells" in extras:
            short = bool(problem.extras and problem.extras.plan and problem.extras.plan.is_sparse)
    is_served, serving = problem.serving, None
    if dims[0] > MOST_USUAL_DIM or dims[1] > MOST_USUAL_DIM or "qv" in extras or "indices" in extras:
        extras, serving = _for_large_heads(problem, extras, mask, offset_matters, sharers)
    if serving is None:
        decodes = "none" if max(dims) > MOST_USUAL_DIM else decodes_of(problem, q_shape, v_shape, is_served)
        if is_served or decodes != "none":
            serving = _serving(problem, mask, offset_matters, decodes, sharers)
    excess, pads = _excess(problem, q_shape, v_shape), (dims[0] | dims[1]) * k_dtype.itemsize % TMA_BYTES > 0
    bucket = bucket_of(*_mean_rows(problem), group) if bucket_of else None
    return tuple.__new__(Signature, (
        q.dtype, k_dtype, dims, problem.configs, serving, excess, pads, sharers % TRAINING_PACK == 0, bucket,
        extras, mask, bottom_right, ragged, softcap, alibi, prescale, problem.precise, short,
    ))  # fmt: skip


def _flags(problem: Problem) -> tuple[str, ...]:
    ranges, mask, plan, draft, bias, top, _, qv, indices = problem.extras or Extras()
    given: dict[str, object] = {"ranges": ranges, "cells": plan or mask, "draft": draft, "bias": bias}
    given |= {"max_logit": top, "dropout": problem.dropout, "qv": qv, "indices": indices}
    flags = [name for name, value in given.items() if value is not None]
    return (*flags, "fp32_bias") if bias is not None and bias.dtype == torch.float32 else tuple(flags)


def _for_large_heads(
    problem: Problem, extras: tuple[str, ...], mask: Mask, offset_matters: bool, group: int
) -> tuple[tuple[str, ...], Serving | None]:
    """The call's flags, and its `Serving` if its forward is the serving kernel for large heads."""
    q, v, is_latent = problem.q.shape, problem.v.shape, "qv" in extras
    is_served = problem.serving or (has_few_queries(problem, q, v) and not problem.precise)
    # A gathered key has lost its place, which whatever else reads a score's column would need.
    can_gather = {"indices"} <= {*extras} <= {"indices", "qv", "max_logit"} and problem.alibi_slopes is None
    if can_gather and (is_served or group >= GATHERED_GROUP) and not problem.precise:
        extras += ("gathers",)
    elif not is_latent and max(q[-1], v[-1]) <= MOST_USUAL_DIM:
        return extras, None
    extras += ("tied",) * (problem.k is problem.v and not is_latent)
    if not (is_served or is_latent or "gathers" in extras):
        return extras, None
    serving = _serving(problem, mask, offset_matters, "none", group)
    pack = pack_of(group, LARGE_PACK)  # one split promises the same bits in any batch, and so the same tiles
    is_short = pack <= SHORT_ROWS and (serving.short or problem.splits == 1)
    return extras, serving._replace(pack=pack, short=is_short)


def _differs_by_head(problem: Problem) -> bool:
    _, mask, plan, *_ = problem.extras or Extras()
    matrix = plan.cells if plan else mask
    return matrix is not None and matrix.shape[1] > 1 and matrix.stride(1) > 0


def _mean_rows(problem: Problem) -> tuple[int, int]:
    """Of q and of k, rounded up."""
    batch = problem.batch or 1
    len_q, len_k = (x.shape[1] if x.ndim == 4 else -(-x.shape[0] // batch) for x in (problem.q, problem.k))
    return len_q, len_k


def _serving(problem: Problem, mask: Mask, offset_matters: bool, decodes: Decodes, group: int) -> Serving:
    rows, pack, table = problem.q.shape[-3], pack_of(group), problem.page_table
    mean_rows = rows if problem.q.ndim == 4 else rows / max(problem.batch, 1)
    # Under a window, a tile's height decides the order of its keys, and one split promises the same bits.
    short = mean_rows * pack <= SHORT_ROWS and not (
        problem.splits == 1 and (mask == "window" or problem.extras)
    )
    page_size = None if table is None else problem.k.shape[1] if table.shape[1] > 1 else 0
    return Serving(
        pack, short, offset_matters, page_size, problem.leftpad is not None, decodes, problem.serving
    )


def _excess(problem: Problem, q_shape: tuple[int, ...], v_shape: tuple[int, ...]) -> str | None:
    key_rows = v_shape[-3] if problem.page_table is None else problem.key_rows
    if q_shape[-3] > MAX_ROWS or key_rows > MAX_ROWS or problem.batch * q_shape[-2] > _MAX_TILES:
        return "q or k has more than 2^29 rows, or the batch has more than 2^30 heads in all"
    if abs(problem.scale) > _LARGEST_FACTOR:
        return "softmax_scale is so large that the logits could overflow fp32"
    if problem.softcap and not _SMALLEST_FACTOR < problem.softcap < _LARGEST_FACTOR:
        return "softcap is so extreme that the logits could leave the range of fp32"
    return None
