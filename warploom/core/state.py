"""What a precise forward leaves for its backward, as the one tensor that the separate passes hand on.

It is int16 in the shape of out, so that no cast touches it. Each row has out's residual and then four fp32:
the three of `spec.ROW_STATE`, and the LSE of the call that made it.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from warploom.core.checks import HALVES, check_like
from warploom.core.problem import Problem

_EXTRA = 8  # columns
LOG2_E = math.log2(math.e)


class State(NamedTuple):
    """All but the residual have the LSE's shape."""

    residual: Tensor
    score: Tensor
    log_total: Tensor
    anchor: Tensor  # int32, and -1 for none
    lse: Tensor

    @staticmethod
    def of(problem: Problem, lse: Tensor, precision: Sequence[Tensor]) -> "State":
        """From the forward's results. The reference path keeps nothing, and its LSE of NaN fits no row."""
        if precision and problem.q.dtype in HALVES:
            residual, rows = precision[0], precision[1].reshape(-1, *lse.shape)
        else:
            residual = problem.q.new_zeros(problem.out_shape, dtype=torch.int16)
            rows = lse.new_full((3, *lse.shape), math.nan, dtype=torch.float32)
        own = torch.where(rows[0].isnan(), math.nan, lse.float())
        return State(residual, rows[0], rows[1], rows[2].view(torch.int32), own)

    def packed(self) -> Tensor:
        rows = torch.stack([x.view(torch.int32).mT for x in self[1:]], -1).contiguous()
        return torch.cat([self.residual.view(torch.int16), rows.view(torch.int16)], -1)

    @staticmethod
    def unpacked(state: Tensor, dtype: torch.dtype) -> "State":
        rows = state[..., -_EXTRA:].clone(memory_format=torch.contiguous_format).view(torch.int32)
        score, log_total, anchor, lse = (x.mT for x in rows.unbind(-1))
        score, log_total, lse = (x.view(torch.float32) for x in (score, log_total, lse))
        return State(state[..., :-_EXTRA].view(dtype), score, log_total, anchor, lse)

    def precision(self) -> tuple[Tensor, Tensor]:
        """As the kernels take it."""
        rows = torch.stack([self.score, self.log_total, self.anchor.view(torch.float32)])
        return self.residual, rows.reshape(3, *(1, *self.lse.shape)[-3:]).contiguous()


def state_of(problem: Problem, results: Sequence[Tensor]) -> Tensor:
    if not problem.precise:
        return problem.q.new_empty(0, dtype=torch.int16)
    return State.of(problem, results[1], results[2:]).packed()


def _check(problem: Problem, state: Tensor | None) -> Tensor:
    if state is None:
        raise ValueError(
            "precise=True needs more of the forward than out and lse: give flash_attn_forward "
            "return_state=True, and pass its last result as state="
        )
    if state.ndim == 1:
        raise ValueError("state is from a forward without precise=True, but this backward has it")
    if not problem.precise:
        raise ValueError("state is from a forward with precise=True, but this backward has precise=False")
    *rows, dim = problem.out_shape
    check_like("state", state, (*rows, dim + _EXTRA), torch.int16, problem.q)
    return state


def with_state(problem: Problem, out: Tensor, lse: Tensor, packed: Tensor | None) -> tuple[Tensor, ...]:
    """The forward's results for a backward. Rows that have been merged since take nothing from the state."""
    if not problem.precise and (packed is None or packed.shape == (0,)):
        return out, lse
    packed = _check(problem, packed)
    if (dtype := problem.q.dtype) not in HALVES:
        return out, lse
    own, wide = State.unpacked(packed.resolve_neg().contiguous(), dtype), lse.float()
    is_own = wide == own.lse
    residual = 0 if out.dtype == dtype else (out - out.to(dtype)).to(dtype)
    log_total = wide
    if problem.sink is not None:  # the kernels add it to the keys' sum
        share = (problem.sink.float()[:, None] - wide).exp().clamp(max=1 - 2**-24)
        log_total = wide + (-share).log1p()
    state = State(
        torch.where(is_own.mT[..., None], own.residual, residual),
        torch.where(is_own, own.score, 0),
        torch.where(is_own, own.log_total, torch.where(wide == -math.inf, math.inf, log_total * LOG2_E)),
        torch.where(is_own, own.anchor, -1),
        wide,
    )
    return out, lse, *state.precision()
