"""Notes the calls that a model's layers make, so that their kernels can be named without running any."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface

from warploom.core.arguments import make_problem
from warploom.core.problem import Dropout, Problem
from warploom.core.signature import signature_of
from warploom.integrations.transformers import NAME, register_with_transformers
from warploom.integrations.transformers.attention import attention
from warploom.integrations.transformers.backend import Backend, Call
from warploom.interface.specs import obstacle


class Record(NamedTuple):
    layer: torch.nn.Module
    problem: Problem | None
    reason: str | None  # why no kernel takes the call
    has_backward: bool = False
    deterministic: bool = False


class Recorder(Backend):
    """Calls are chosen as on a GPU that has every kernel."""

    def __init__(self, computes: bool) -> None:
        self.records: list[Record] = []
        self.computes = computes  # or else every result is 0
        self.as_in_a_graph = False

    def run(self, layer: torch.nn.Module, call: Call) -> Any:
        problem, deterministic = _problem(call), call.options.get("deterministic", False)
        reason = obstacle(signature_of(problem))
        kept = problem if self.computes else _without_values(problem)
        self.records.append(Record(layer, kept, reason, problem.needs_gradient, deterministic))
        if self.computes:
            return super().run(layer, call)
        out = problem.q.new_zeros(problem.out_shape, requires_grad=problem.needs_gradient).clone()
        return (out, torch.zeros(problem.lse_shape)) if call.options.get("return_lse") else out

    def fall_back(self, layer: torch.nn.Module, reason: str, q: Tensor) -> None:
        self.records.append(Record(layer, None, reason))

    def may_read(self) -> bool:
        return not self.as_in_a_graph

    def lack(self, q: Tensor, *flags: str) -> str | None:
        return None


@contextmanager
def recording(computes: bool = True, function: Callable[..., Any] = attention) -> Iterator[Recorder]:
    recorder = Recorder(computes)
    register_with_transformers()
    AttentionInterface.register(NAME, partial(function, _backend=recorder))
    try:
        yield recorder
    finally:
        AttentionInterface.register(NAME, attention)


def _problem(call: Call) -> Problem:
    q, k, v, given = call
    options = {name: x for name, x in given.items() if name not in ("deterministic", "return_lse")}
    dropout_p, leftpad = options.pop("dropout_p", 0.0), options.pop("cache_leftpad", None)
    if "cache_seqlens" in options:
        options |= {"seqused_k": options.pop("cache_seqlens"), "num_splits": 0, "is_cache": True}
    dropout = Dropout(dropout_p, q.new_empty(2, dtype=torch.int64)) if dropout_p else None
    return make_problem(q, k, v, **options)._replace(leftpad=leftpad, dropout=dropout)


def _without_values(problem: Problem) -> Problem:
    q, k, v = (torch.empty_like(x, device="meta") for x in (problem.q, problem.k, problem.v))
    return problem._replace(q=q, k=k, v=k if problem.v is problem.k else v)
