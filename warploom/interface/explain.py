"""Says which kernel a call would get, without running it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from warploom.core import kvcache
from warploom.core.arguments import problem_for
from warploom.core.checks import check_flag, check_hint
from warploom.core.dropout import check_dropout
from warploom.core.problem import Dropout
from warploom.core.signature import signature_of
from warploom.interface import dispatch
from warploom.interface.attention import check_out
from warploom.interface.kvcache import for_kernels
from warploom.interface.notices import no_kernels
from warploom.interface.targets import target_of


class Explanation(NamedTuple):
    """Either the kernels' names, or the reason for the reference path."""

    kernel: str | None = None
    backward_kernel: str | None = None
    reason: str | None = None

    def __str__(self) -> str:
        return f"the kernel {self.kernel}" if self.kernel else f"the reference path: {self.reason}"


def explain(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    max_seqlen_q: int | Tensor | None = None,
    max_seqlen_k: int | Tensor | None = None,
    dropout_p: float = 0.0,
    deterministic: bool = False,
    return_lse: bool = False,
    out: Tensor | None = None,
    **options: Any,
) -> Explanation:
    """Which kernel a call would use, or why none. It takes any call's options, and compiles nothing."""
    check_hint("max_seqlen_q", max_seqlen_q)
    check_hint("max_seqlen_k", max_seqlen_k)
    is_cache = not options.keys().isdisjoint(kvcache.OPTIONS)
    if is_cache:
        problem = for_kernels(*kvcache.problem_of_step("explain", q, k, v, options))
    else:
        problem = problem_for("explain", q, k, v, options)
    deterministic = check_flag("deterministic", deterministic)
    check_flag("return_lse", return_lse)
    if out is not None:
        check_out(problem, out)
    if p := check_dropout(dropout_p):
        problem = problem._replace(dropout=Dropout(p, q.new_empty(2, dtype=torch.int64)))
    target = target_of(q)
    if target is None:
        return Explanation(reason=no_kernels(q))
    if dispatch.is_empty(problem):
        return Explanation(reason="there are no queries or no keys")
    if isinstance(forward := dispatch.choose(problem, "forward", target.arch), str):
        return Explanation(reason=forward)
    beside = dispatch.beside(signature_of(problem), forward)
    name = f"{forward.name} and {beside.name}" if beside else forward.name
    if is_cache or problem.fp8 or problem.page_table is not None or forward.draft or forward.qv:
        return Explanation(name)
    return Explanation(name, dispatch.spec_for("backward", problem, target.arch, deterministic).name)
