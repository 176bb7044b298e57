"""The two passes on their own, outside autograd, for callers that split one attention into parts."""

from typing import Any

import torch
from torch import Tensor

from warploom.interface import dispatch, launch, reference
from warploom.interface.autograd import wants_determinism
from warploom.interface.checks import check_buffer, check_flag, check_float, problem_for
from warploom.interface.layouts import deliver
from warploom.interface.problem import Problem


@torch.no_grad()
def flash_attn_forward(
    q: Tensor, k: Tensor, v: Tensor, *, out: Tensor | None = None, lse: Tensor | None = None, **options: Any
) -> tuple[Tensor, Tensor]:
    """Return (out, lse), in the given buffers. It takes the varlen call's lengths and options."""
    problem = problem_for("flash_attn_forward", q, k, v, options)
    if out is not None:
        check_buffer("out", out, problem.out_shape, problem.out_dtype, q)
    if lse is not None:
        check_buffer("lse", lse, problem.lse_shape, torch.promote_types(problem.out_dtype, torch.float32), q)
    target = dispatch.route(problem)
    results = (
        reference.attention(problem, True) if target is None else launch.forward(problem, target, out, lse)
    )
    assert results[1] is not None
    return deliver(results[0], out), deliver(results[1], lse)


@torch.no_grad()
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
    **options: Any,
) -> tuple[Tensor, ...]:
    """Return (dq, dk, dv), in the given buffers, and then the sinks' gradient if there are sinks.

    `out` and `lse` may be merged over more keys than k holds. Then dk and dv are the gradients of these
    keys, and dq is their share. Buffers are overwritten, not added to.
    """
    problem, buffers = problem_for("flash_attn_backward", q, k, v, options), launch.Buffers(dq, dk, dv)
    _check_backward(problem, out, lse, d_out, d_lse, buffers)
    ordered = wants_determinism(check_flag("deterministic", deterministic))
    target = dispatch.route(problem)
    if target is None:
        *gradients, d_sink = reference.backward(problem, out, lse, d_out, d_lse)
    else:
        *gradients, d_sink = launch.backward(problem, target, out, lse, d_out, d_lse, ordered, buffers)
    delivered = tuple(map(deliver, gradients, buffers))
    return delivered if d_sink is None else (*delivered, d_sink)


def _check_backward(
    problem: Problem, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None, buffers: launch.Buffers
) -> None:
    q = problem.q
    if problem.precise:
        raise ValueError("precise=True needs more of the forward than out and lse: use it through autograd")
    if problem.fp8:
        raise ValueError(f"k is {problem.k.dtype}, and FP8 attention has no backward")
    check_float("out", out, problem.out_shape, q)
    check_float("d_out", d_out, problem.out_shape, q)
    check_float("lse", lse, problem.lse_shape, q)
    if d_lse is not None:
        check_float("d_lse", d_lse, problem.lse_shape, q)
    for name, buffer, x in zip(buffers._fields, buffers, (q, problem.k, problem.v), strict=True):
        if buffer is not None:
            check_buffer(name, buffer, x.shape, x.dtype, q)
