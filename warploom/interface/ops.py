"""The two passes as torch operators, for graphs, transforms and tensors that are not plain.

An operator chooses between the kernels and the reference path when it runs, so one graph serves every length.
Saved programs hold these schemas: add an argument only at the end, and with a default.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from warploom.core import flops
from warploom.core.arguments import check_upstream
from warploom.core.checks import check_like
from warploom.core.conditions import is_subclass
from warploom.core.flat import Arguments, Upstream, flatten
from warploom.core.problem import UNSPLIT, Problem
from warploom.core.transforms import FirstOrder, Results, map_by_heads, map_in_turn, record
from warploom.interface import dispatch, execute
from warploom.kernels.spec import ROW_STATE


def forward(problem: Problem, deterministic: bool = False) -> tuple[Problem, tuple[Tensor, ...]]:
    """Return the problem with any largest logits in it, and the results. The first two are differentiable."""
    extras, ops, arguments = problem.extras, torch.ops.warploom, flatten(problem, deterministic)
    if extras is None or extras.max_logit is None:
        return problem, _call(ops.attention, Arguments._fields, arguments)
    *results, top = _call(ops.attention_with_max_logit, Arguments._fields, arguments)
    return problem._replace(extras=extras._replace(max_logit=top)), tuple(results)


def backward(
    problem: Problem,
    results: Sequence[Tensor],
    d_out: Tensor,
    d_lse: Tensor | None,
    deterministic: bool,
    wants_d_bias: bool,
) -> tuple[Any, ...]:
    """Return the gradients of q, k, v, the sinks and the bias. `results` are the forward's."""
    return _gradients(Upstream(d_out, d_lse, *results), flatten(problem, deterministic), wants_d_bias)


def _gradients(upstream: Upstream, arguments: Arguments, wants_d_bias: bool) -> tuple[Any, ...]:
    ops, has_d_bias = torch.ops.warploom, wants_d_bias and arguments.bias is not None
    op = ops.attention_backward_with_bias if has_d_bias else ops.attention_backward
    dq, dk, dv, d_sink, *more = _call(op, _BACKWARD_NAMES, (*upstream, *arguments))
    return dq, dk, dv, None if arguments.learnable_sink is None else d_sink, more[0] if more else None


def _call(op: Any, names: Sequence[str], arguments: Sequence[Any]) -> Any:
    """The dispatcher makes each tensor plain. A subclass that does not know how is named."""
    if torch.compiler.is_compiling():
        return op(*arguments)
    flops.teach_counters(_FLOPS)
    try:
        return op(*arguments)
    except (RuntimeError, TypeError) as error:
        odd = [
            f"{name} is a {type(x).__name__}"
            for name, x in zip(names, arguments, strict=True)
            if is_subclass(x)
        ]
        if odd and str(op) in str(error):
            raise TypeError(
                f"{', '.join(odd)}, which has no rule for {op}: "
                "pass plain tensors, such as a DTensor's to_local()"
            ) from error
        raise


_BACKWARD_NAMES = Upstream._fields + Arguments._fields
_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    float: "float",
    int: "SymInt",
    int | None: "SymInt?",
    bool: "bool",
    list[int] | None: "int[]?",
}
_DEFAULTS = {name: f"={value}" for name, value in Arguments._field_defaults.items()}
_ARGUMENTS = ", ".join(
    f"{_TYPES[kind]} {name}{_DEFAULTS.get(name, '')}" for name, kind in Arguments.__annotations__.items()
)
_UPSTREAM = ", ".join(f"{_TYPES[kind]} {name}" for name, kind in Upstream.__annotations__.items())


def _parted(flat: Sequence[Any]) -> tuple[Upstream, Arguments]:
    count = len(Upstream._fields)
    return Upstream(*flat[:count]), Arguments(*flat[count:])


def _run_forward(*flat: Any, more: bool) -> tuple[Tensor, ...]:
    """Return out, the LSE, and what a precise backward needs: out's residual, and the state of each row."""
    problem = Arguments(*flat).with_scale_read().problem(more)
    out, lse, *precision = execute.forward(problem, dispatch.route(problem))
    if not precision:  # the reference path has no use for them. NaN shows if a kernel is ever given these.
        precision = [problem.q.new_empty(shape, dtype=dtype) for shape, dtype in _precision(problem)]
        precision = [x.fill_(torch.nan) for x in precision] if problem.precise else precision
    top = problem.extras and problem.extras.max_logit
    return out, lse.to(problem.lse_dtype), *precision, *([] if top is None else [top])


def _fake_forward(*flat: Any, more: bool) -> tuple[Tensor, ...]:
    problem = Arguments(*flat).problem()
    results = (problem.out_shape, problem.out_dtype), (problem.lse_shape, problem.lse_dtype)
    every = *results, *_precision(problem), *[(problem.q.shape[-2:-1], torch.float32)] * more
    return tuple(problem.q.new_empty(shape, dtype=dtype) for shape, dtype in every)


def _precision(problem: Problem) -> Sequence[tuple[tuple[int, ...], torch.dtype]]:
    """The shapes and dtypes of the residual and the row state. They are empty unless the call is precise."""
    if not problem.precise:
        return ((0,), problem.out_dtype), ((0,), torch.float32)
    by_head = (1, *problem.lse_shape)[-3:]
    return (problem.out_shape, problem.out_dtype), ((len(ROW_STATE), *by_head), torch.float32)


def _run_backward(*flat: Any, more: bool) -> tuple[Tensor, ...]:
    """Return dq, dk, dv and the sinks' gradient, which is empty if there are none."""
    (d_out, d_lse, out, lse, *precision), arguments = _parted(flat)
    problem, d_bias = arguments.with_scale_read().problem().with_d_bias(more)
    if more and d_bias is None:
        raise ValueError("this operator makes the gradient of bias, which is not given")
    check_upstream(problem, out, lse, d_out, d_lse)
    route = dispatch.route(problem, "backward", arguments.deterministic)
    results = out, lse, *(_checked_precision(problem, *precision) if route and problem.precise else ())
    dq, dk, dv, d_sink = execute.backward(problem, route, results, d_out, d_lse, arguments.deterministic)
    return (
        dq,
        dk,
        dv,
        problem.q.new_empty(0) if d_sink is None else d_sink,
        *([] if d_bias is None else [d_bias]),
    )


def _checked_precision(problem: Problem, residual: Any, row_state: Any) -> tuple[Tensor, Tensor]:
    of_residual, of_row_state = _precision(problem)
    check_like("residual", residual, *of_residual, problem.q)
    check_like("row_state", row_state, *of_row_state, problem.q)
    return residual.contiguous(), row_state.contiguous()


def _fake_backward(*flat: Any, more: bool) -> tuple[Tensor, ...]:
    arguments = _parted(flat)[1]
    (q, k, v, sink), bias = arguments[:4], arguments.bias if more else None
    d_sink = q.new_empty(0) if sink is None else sink.new_empty(sink.shape)
    return (
        *(x.new_empty(x.shape) for x in (q, k, v)),
        d_sink,
        *([] if bias is None else [bias.new_empty(bias.shape)]),
    )


class _Forward(FirstOrder):
    @staticmethod
    def forward(ctx: Any, redispatch: Callable[[], Any], *flat: Any) -> Any:
        results = redispatch()
        ctx.save_for_backward(*results[:4], *(x if isinstance(x, Tensor) else None for x in flat))
        ctx.scalars = [None if isinstance(x, Tensor) else x for x in flat]
        ctx.mark_non_differentiable(*results[2:])
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        (d_out, d_lse, *_), needs = upstream, ctx.needs_input_grad[1:]
        out, lse, residual, row_state, *tensors = ctx.saved_tensors
        arguments = Arguments(*(y if x is None else x for x, y in zip(tensors, ctx.scalars, strict=True)))
        wanted = set(itertools.compress(Arguments._fields[4:], needs[4:]))
        for name in sorted(wanted - {"bias"}):  # `vmap` hides this from the checks
            raise ValueError(f"{name} requires a gradient, but gets none: detach it")
        given = Upstream(
            torch.zeros_like(out) if d_out is None else d_out, d_lse, out, lse, residual, row_state
        )
        found = dict(
            zip((*Arguments._fields[:4], "bias"), _gradients(given, arguments, bool(wanted)), strict=True)
        )
        return None, *map(found.get, Arguments._fields[: len(needs)])


class _Backward(FirstOrder):
    @staticmethod
    def forward(ctx: Any, redispatch: Callable[[], Any], *flat: Any) -> Any:
        return redispatch()


def _record(op: Any, function: type[FirstOrder], *flat: Any) -> Any:
    flops.teach_counters(_FLOPS)  # a graph calls the operator without `_call`
    return record(op, function, flat)


def _map(op: Any, names: Sequence[str], info: Any, dims: Sequence[Any], *flat: Any) -> Results:
    """The rule for `vmap`. Heads share their lengths and scale, dropout tells them apart, and a cache is
    too large to repeat."""
    given, mapped = dict(zip(names, flat, strict=False)), dict(zip(names, dims, strict=False))
    is_shared = all(mapped.get(name) is None for name in _SHARED_BY_HEADS)
    is_cache = given["page_table"] is not None or given["num_splits"] not in (None, UNSPLIT)
    has_more = len(op._schema.returns) > 4 or any(given.get(name) is not None for name in _BY_PLACE)
    if not is_shared or is_cache or has_more:
        return map_in_turn(op, info.batch_size, dims, flat)
    return map_by_heads(op, info.batch_size, dims, flat, [names.index(name) for name in _HEADS_LAST])


_SHARED_BY_HEADS = "cu_seqlens_q", "seqused_q", "cu_seqlens_k", "seqused_k", "traced_scale"
_BY_PLACE = "dropout_seed", "key_ranges", "mask", "mask_cells", "bias", "qv", "key_indices"
_HEADS_LAST = "alibi_slopes", "q_descale", "k_descale", "v_descale"


def _define(name: str, is_forward: bool, more: bool) -> dict[Any, Callable[..., int]]:
    """With `more` it has a fifth result. Returns its entry for `_FLOPS`."""
    run, fake, function = (
        (_run_forward, _fake_forward, _Forward) if is_forward else (_run_backward, _fake_backward, _Backward)
    )
    parameters, names = (
        (_ARGUMENTS, Arguments._fields) if is_forward else (f"{_UPSTREAM}, {_ARGUMENTS}", _BACKWARD_NAMES)
    )
    qualified, results = f"warploom::{name}", ", ".join(["Tensor"] * (4 + more))
    torch.library.define(qualified, f"({parameters}) -> ({results})", tags=[torch.Tag.pt2_compliant_tag])
    op, kind, first = (
        getattr(torch.ops.warploom, name),
        "forward" if is_forward else "backward",
        names.index("q"),
    )
    torch.library.register_kernel(qualified, None, torch.no_grad()(lambda *flat: run(*flat, more=more)))
    torch.library.register_fake(qualified, lambda *flat: fake(*flat, more=more))
    torch.library.impl(qualified, "Autograd", partial(_record, op.default, function))
    torch.library.register_vmap(qualified, partial(_map, op.default, names))
    return {op: lambda *flat, **_: flops.count(Arguments(*flat[first:]).problem(), kind)}


_FLOPS = {
    **_define("attention", is_forward=True, more=False),
    **_define("attention_with_max_logit", is_forward=True, more=True),
    **_define("attention_backward", is_forward=False, more=False),
    **_define("attention_backward_with_bias", is_forward=False, more=True),
}
