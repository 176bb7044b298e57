"""The checks of a call's `Extras`: masks that are data, a bias, the largest logit, and MLA's `qv`."""

import math
from typing import Any

import torch
from torch import Tensor

from warploom.core.checks import (
    check_dtype,
    check_flag,
    check_like,
    check_no_gradient,
    check_tensor,
    checks_values,
)
from warploom.core.mask_plan import MaskPlan, is_block_mask, plan_block_mask
from warploom.core.problem import FP8_DTYPES, Extras, Problem
from warploom.core.sequences import locate
from warploom.kernels.spec import CELL

_ANY_BATCH = "(batch or 1, heads or 1, len_q or 1, len_k)"


def with_extras(
    problem: Problem,
    key_ranges: Any,
    mask: Any,
    draft_mask: Any,
    bias: Any,
    return_max_logit: Any,
    qv: Any,
    key_indices: Any,
) -> Problem:
    q, plan, top = problem.q, None, None
    if key_ranges is not None:
        _check_ranges(problem, key_ranges)
    if is_block_mask(mask):
        mask = plan_block_mask(mask, problem.batch, q.shape[-2])
    if isinstance(mask, MaskPlan):
        mask, plan = None, _checked_plan(problem, mask)
    elif mask is not None:
        _check_matrix(problem, "mask", mask, (torch.bool,))
    if draft_mask is not None:
        draft_mask = _checked_draft(problem, draft_mask)
        check_no_gradient("a call with draft_mask", q=q, k=problem.k, v=problem.v)
    if bias is not None:
        _check_matrix(problem, "bias", bias, (problem.out_dtype, torch.float32))
        if problem.k.dtype in FP8_DTYPES:
            check_no_gradient("FP8 attention", bias=bias)
    if check_flag("return_max_logit", return_max_logit):
        top = q.new_full((q.shape[-2],), -math.inf, dtype=torch.float32)
    if qv is not None:
        _check_qv(problem, qv, bias)
    if key_indices is not None:
        _check_indices(problem, key_indices)
    return problem._replace(
        extras=Extras(key_ranges, mask, plan, draft_mask, bias, top, None, qv, key_indices)
    )


def _check_operand(name: str, tensor: Tensor, q: Tensor, dtypes: tuple[torch.dtype, ...]) -> None:
    check_tensor(name, tensor, q)
    check_dtype(name, tensor.dtype, dtypes)


def _broadcasts(shape: Any, wanted: Any) -> bool:
    return all(side == 1 or side == whole for side, whole in zip(shape, wanted, strict=True))


def _check_ranges(problem: Problem, ranges: Tensor) -> None:
    q, shape = problem.q, ranges.shape if isinstance(ranges, Tensor) else ()
    _check_operand("key_ranges", ranges, q, (torch.int32,))
    fits = len(shape) == q.ndim and shape[-3] == q.shape[-3] and _broadcasts(shape[:-3], q.shape[:-3])
    if not (fits and 1 <= shape[-2] <= 2 and shape[-1] == 2):
        rows = f"{q.shape[0]} or 1, {q.shape[1]}" if q.ndim == 4 else q.shape[0]
        raise ValueError(f"key_ranges must have shape ({rows}, 1 or 2, 2), not {tuple(shape)}")


def _check_qv(problem: Problem, qv: Tensor, bias: Tensor | None) -> None:
    q = problem.q
    check_like("qv", qv, problem.out_shape, q.dtype, q)
    if problem.precise:
        raise ValueError("precise=True is for the backward, and a call with qv has none")
    operands = {"q": q, "qv": qv, "k": problem.k, "v": problem.v}
    check_no_gradient("a call with qv", **operands, learnable_sink=problem.sink, bias=bias)


def _check_indices(problem: Problem, indices: Tensor) -> None:
    q = problem.q
    _check_operand("key_indices", indices, q, (torch.int32,))
    if indices.ndim != q.ndim - 1 or indices.shape[:-1] != q.shape[:-2]:
        rows = ", ".join(map(str, q.shape[:-2]))
        raise ValueError(f"key_indices must have shape ({rows}, keys), not {tuple(indices.shape)}")


def check_listed_keys(problem: Problem) -> None:
    """Opt-in, once the lengths are final: each index must be -1, or a key that its list has only once."""
    if (indices := problem.key_indices) is None or not checks_values(indices):
        return
    queries, keys = locate(problem)
    lists = indices if indices.ndim == 3 else indices[None]
    for entry, start, rows, len_k in zip(*(x.tolist() for x in (*queries, keys.length)), strict=True):
        own, where = lists[entry, start : start + rows], f"{entry}, " * (indices.ndim == 3)
        for row, column in ((own < -1) | (own >= len_k)).nonzero()[:1].tolist():
            raise ValueError(
                f"key_indices[{where}{start + row}, {column}] is {own[row, column]}, but that sequence has "
                f"{len_k} keys: use -1 for none"
            )
        ordered = own.sort().values
        for row, column in ((ordered.diff() == 0) & (ordered[:, 1:] >= 0)).nonzero()[:1].tolist():
            raise ValueError(f"key_indices[{where}{start + row}] lists key {ordered[row, column]} twice")


def _whole(problem: Problem, name: str) -> tuple[int, ...]:
    if problem.ragged:
        advice = "use key_ranges" if name == "mask" else "pad the batch, and hide the padding by mask"
        raise ValueError(f"{name} is for dense calls, and this one has lengths or pages: {advice}")
    return (*problem.lse_shape, problem.key_rows)


def _check_matrix(problem: Problem, name: str, matrix: Tensor, dtypes: tuple[torch.dtype, ...]) -> None:
    _check_operand(name, matrix, problem.q, dtypes)
    whole, shape = _whole(problem, name), matrix.shape
    if len(shape) != 4 or shape[3] != whole[3] or not _broadcasts(shape, whole):
        raise ValueError(f"{name} must be {_ANY_BATCH}, which here is {whole}; it has shape {tuple(shape)}")


def _checked_plan(problem: Problem, plan: MaskPlan) -> MaskPlan:
    whole, (cells, bits, len_q, len_k, _) = _whole(problem, "mask"), plan
    for tensor in cells, bits:
        _check_operand("mask", tensor, problem.q, (torch.int32,))
    if len_k != whole[3] or not (len_q == 1 or len_q == whole[2]):
        raise ValueError(
            f"mask was made for {len_q} queries and {len_k} keys, not for {whole[2]} and {whole[3]}"
        )
    across, down = (len_k + CELL - 1) // CELL, (len_q + CELL - 1) // CELL
    if cells.ndim != 4 or cells.shape[3] != across or not _broadcasts(cells.shape[:3], (*whole[:2], down)):
        raise ValueError(
            f"mask was made for a batch and heads of {tuple(cells.shape[:2])}, not for {whole[:2]}"
        )
    if bits.shape[1:] != (2, CELL, CELL // 32):
        raise ValueError(f"mask has bits of shape {tuple(bits.shape)}, which plan_mask never makes")
    return plan


def _checked_draft(problem: Problem, draft: Tensor) -> Tensor:
    q, batch = problem.q, problem.batch
    _check_operand("draft_mask", draft, q, (torch.bool,))
    if not problem.serving:
        raise ValueError("draft_mask is given, but only a call on a cache takes it")
    side = q.shape[1] if q.ndim == 4 else draft.shape[-1] if draft.ndim else 1
    if not (draft.shape[1:] == (side, side) and _broadcasts(draft.shape[:1], [batch])) or (
        q.ndim == 3 and side == 0
    ):
        raise ValueError(
            f"draft_mask must have shape ({batch} or 1, {side}, {side}), not {tuple(draft.shape)}"
        )
    return draft.expand(batch, side, side)
