"""The two passes on their own, outside autograd, for callers that split one attention into parts."""

from typing import Any

from torch import Tensor

from warploom.core.arguments import check_upstream, problem_for
from warploom.core.buffers import check_apart, check_buffer
from warploom.core.checks import check_flag, check_tensor
from warploom.core.conditions import is_traced
from warploom.core.layouts import deliver
from warploom.core.no_gradient import outside_autograd
from warploom.core.problem import Problem
from warploom.core.state import state_of, with_state
from warploom.interface import dispatch, execute, launch, ops


@outside_autograd("out", "lse")
def flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    return_state: bool = False,
    **options: Any,
) -> tuple[Tensor, ...]:
    """Return (out, lse), in the given buffers, and then the largest logits and the state if asked for.

    It takes the varlen call's arguments as keywords, except `dropout_p`, `deterministic`, `return_lse` and
    the maximum lengths. The state is a tensor for a precise backward, and is empty without `precise`.
    """
    return_state = return_state is not False and check_flag("return_state", return_state)
    problem = problem_for("flash_attn_forward", q, k, v, options)
    if out is not None:
        check_buffer("out", out, problem.out_shape, problem.cast_to or problem.out_dtype, q)
    if lse is not None:
        check_buffer("lse", lse, problem.lse_shape, problem.lse_dtype, q)
        check_apart(out=out, lse=lse)
    problem, results = run_forward(problem, out, lse)
    dtype = problem.cast_to or problem.out_dtype
    found = [deliver(results[0].to(dtype), out), deliver(results[1].to(problem.lse_dtype), lse)]
    if problem.extras is not None and problem.extras.max_logit is not None:
        found.append(problem.extras.max_logit)
    if return_state:
        found.append(state_of(problem, results))
    return tuple(found)


def run_forward(
    problem: Problem, out: Tensor | None = None, lse: Tensor | None = None
) -> tuple[Problem, tuple[Tensor, ...]]:
    if is_traced(out, lse, *problem.tensors):
        return ops.forward(problem)
    return problem, execute.forward(problem, dispatch.route(problem), None if problem.cast_to else out, lse)


@outside_autograd("dq", "dk", "dv")
def flash_attn_backward(
    d_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    *,
    d_lse: Tensor | None = None,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    deterministic: bool = False,
    state: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, ...]:
    """Return (dq, dk, dv), in the given buffers, and then the gradients of any sinks and of any bias.

    `out` and `lse` may be merged over more keys than k holds. Then dk and dv are the gradients of these
    keys, and dq is their share. Buffers are overwritten, not added to.
    It takes the options of `flash_attn_forward`, but refuses FP8 and pages. `precise` needs its `state`.
    """
    if state is not None:
        check_tensor("state", state)
        options.setdefault("precise", state.ndim > 1)
    problem, buffers = problem_for("flash_attn_backward", q, k, v, options), launch.Buffers(dq, dk, dv)
    return run_backward(problem, out, lse, d_out, d_lse, buffers, deterministic, state)


def run_backward(
    problem: Problem,
    out: Tensor,
    lse: Tensor,
    d_out: Tensor,
    d_lse: Tensor | None,
    buffers: launch.Buffers,
    deterministic: bool,
    state: Tensor | None,
) -> tuple[Tensor, ...]:
    _check_backward(problem, out, lse, d_out, d_lse, buffers)
    deterministic, results = check_flag("deterministic", deterministic), with_state(problem, out, lse, state)
    if is_traced(*results, d_out, d_lse, *buffers, *problem.tensors):
        *gradients, d_sink, d_bias = ops.backward(problem, results, d_out, d_lse, deterministic, True)
    else:
        route = dispatch.route(problem, "backward", deterministic)
        problem, d_bias = problem.with_d_bias(True)
        *gradients, d_sink = execute.backward(problem, route, results, d_out, d_lse, deterministic, buffers)
    return (*map(deliver, gradients, buffers), *(x for x in (d_sink, d_bias) if x is not None))


def _check_backward(
    problem: Problem, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None, buffers: launch.Buffers
) -> None:
    q = problem.q
    if problem.extras is not None and problem.extras.max_logit is not None:
        raise ValueError("return_max_logit is for the forward, and has no gradient")
    check_upstream(problem, out, lse, d_out, d_lse)
    for name, buffer, x in zip(buffers._fields, buffers, (q, problem.k, problem.v), strict=True):
        if buffer is not None:
            check_buffer(name, buffer, x.shape, x.dtype, q)
    check_apart(**buffers._asdict())
