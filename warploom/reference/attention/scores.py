"""What happens to a product of q and k before the mask, and its derivative."""

import torch
from torch import Tensor

from warploom.core.problem import Problem

_SMALLEST_FACTOR, _LARGEST_FACTOR = 1e-20, 1e20  # beyond these, a factor can take a logit out of fp32


def working_dtype(problem: Problem) -> torch.dtype:
    """float32, unless the inputs are wider or a factor is extreme."""
    cap = problem.softcap
    extreme = max(abs(problem.scale), cap) > _LARGEST_FACTOR or 0 < cap < _SMALLEST_FACTOR
    return torch.float64 if extreme or problem.q.dtype == torch.float64 else torch.float32


def are_plain(problem: Problem) -> bool:
    """Whether they are only scaled, and as torch's kernels can.

    Those mask before they scale, which gives NaN if the scale is negative or rounds to 0.
    """
    is_only_scaled = not problem.softcap and problem.alibi_slopes is None
    return is_only_scaled and _SMALLEST_FACTOR < problem.scale < _LARGEST_FACTOR


def from_products_(products: Tensor, problem: Problem) -> Tensor:
    """Scale and cap them, in place."""
    scores, cap = products.mul_(problem.scale), problem.softcap
    return scores.div_(cap).tanh_().mul_(cap) if cap else scores


def to_products_(d_scores: Tensor, scores: Tensor, problem: Problem) -> Tensor:
    """Take a gradient back through the cap, in place. The scale is left to the end of the backward."""
    cap = problem.softcap
    return d_scores.mul_(1 - (scores / cap).square_()) if cap else d_scores
