"""What `FlopCounterMode` counts for the operators. As for torch's own attention, a mask saves nothing."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from warploom.core.conditions import dispatch_modes, has_memory
from warploom.core.problem import Problem
from warploom.core.sequences import locate
from warploom.timing.work import useful_flops


def count(problem: Problem, kind: str) -> int:
    (*_, heads, dim), v_dim = problem.q.shape, problem.v.shape[-1]
    return int(useful_flops(kind, _scores(problem) * heads, dim + v_dim * (problem.qv is not None), v_dim))


def _scores(problem: Problem) -> int:
    """For one head. Lengths are read if they have values, and else bounded by the shapes."""
    if problem.ragged and has_memory(problem.q):
        queries, keys = locate(problem)
        return int((queries.length * keys.length).sum())
    if problem.k_lengths.offsets is not None:
        return int(problem.q.shape[-3] * problem.key_rows)
    return int(problem.q.shape[:-2].numel() * problem.key_rows)


def teach_counters(formulas: Mapping[Any, Callable[..., int]]) -> None:
    """Give the formulas to any counter that is at work. To register them would load Triton on import."""
    if not torch.compiler.is_compiling():
        for mode in dispatch_modes():
            known = getattr(getattr(mode, "counter", None), "flop_registry", None)
            if known is not None:
                known |= {op: formula for op, formula in formulas.items() if op not in known}
