"""Head dims that TMA cannot move. Zero columns, added in a copy, change no score and no kept result."""

import torch
from torch import Tensor

from warploom.core.problem import Problem

TMA_BYTES = 16  # it moves this many at a time


def padded(x: Tensor, step: int) -> Tensor:
    if not (spare := -x.shape[-1] % step):
        return x
    codes = x.view(torch.uint8) if x.element_size() == 1 else x  # `pad` does not take FP8
    return torch.nn.functional.pad(codes, (0, spare)).view(x.dtype)


def with_padded_dims(problem: Problem) -> tuple[Problem, int]:
    """And the step that they are padded to. The scale stays that of the real dim."""
    step = TMA_BYTES // problem.k.element_size()
    q, k, v = (padded(x, step) for x in (problem.q, problem.k, problem.v))
    if problem.extras is not None and (qv := problem.extras.qv) is not None:
        problem = problem._replace(extras=problem.extras._replace(qv=padded(qv, step)))
    return problem._replace(q=q, k=k, v=v), step


def trimmed(x: Tensor, like: Tensor) -> Tensor:
    """Back to the head dim of `like`, in memory of its own."""
    dim = like.shape[-1]
    return x if x.shape[-1] == dim else x[..., :dim].clone(memory_format=torch.contiguous_format)
