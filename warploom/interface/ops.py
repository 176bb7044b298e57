"""The two passes as torch operators, for graphs. Eager calls go round them.

An operator chooses between the kernels and the reference path when it runs, so one graph serves every length.
Saved programs hold these schemas: add an argument only at the end, and with a default.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warploom.interface import dispatch, launch, reference
from warploom.interface.arguments import check_upstream, make_problem
from warploom.interface.autograd import wants_determinism
from warploom.interface.checks import check_like
from warploom.interface.dropout import check_dropout
from warploom.interface.problem import Dropout, Problem
from warploom.interface.reference.passes import without_autocast
from warploom.kernels.spec import ROW_STATE, Config


class Arguments(NamedTuple):
    """A call as the flat list that an operator takes. The names are the public calls'."""

    q: Tensor
    k: Tensor
    v: Tensor
    learnable_sink: Tensor | None
    cu_seqlens_q: Tensor | None
    seqused_q: Tensor | None
    cu_seqlens_k: Tensor | None
    seqused_k: Tensor | None
    alibi_slopes: Tensor | None
    q_descale: Tensor | None
    k_descale: Tensor | None
    v_descale: Tensor | None
    page_table: Tensor | None
    dropout_seed: Tensor | None
    dropout_p: float
    softmax_scale: float
    softcap: float
    window_left: int | None
    window_right: int | None
    bottom_right: bool
    precise: bool
    deterministic: bool
    num_splits: int | None
    forward_config: list[int] | None
    backward_config: list[int] | None
    dropped: Tensor | None = None

    def problem(self) -> Problem:
        """Checks all again: a saved graph can be given any tensors, and only now do lengths have values."""
        options = self._asdict()
        window = options.pop("window_left"), options.pop("window_right")
        chosen = options.pop("forward_config"), options.pop("backward_config")
        options["config"] = tuple(fields and Config(*fields) for fields in chosen)
        del options["dropout_seed"], options["dropout_p"], options["deterministic"], options["dropped"]
        with without_autocast(self.q):  # the graph holds its own casts
            problem = make_problem(**options, window_size=window)
        if self.dropped is not None:
            check_like("dropped", self.dropped, (problem.batch,), torch.int32, self.q)
            if self.num_splits is None:
                raise ValueError("dropped is given without num_splits, but only a call on a cache drops keys")
            problem = problem._replace(dropped=self.dropped.contiguous())
        if not check_dropout(self.dropout_p):
            return problem
        if self.dropout_seed is None:
            raise ValueError(f"dropout_p is {self.dropout_p}, but there is no dropout_seed")
        check_like("dropout_seed", self.dropout_seed, (2,), torch.int64, self.q)
        return problem._replace(dropout=Dropout(self.dropout_p, self.dropout_seed))


def flatten(problem: Problem, deterministic: bool) -> Arguments:
    dropout_p, seed = problem.dropout or (0.0, None)
    operands = problem.q, problem.k, problem.v, problem.sink, *problem.q_lengths, *problem.k_lengths
    tensors = problem.alibi_slopes, *problem.descales, problem.page_table, seed
    scores = dropout_p, problem.scale, problem.softcap, problem.left, problem.right, problem.bottom_right
    configs = [None if config is None else list(config) for config in problem.configs]
    fields: list[Any] = [
        *operands,
        *tensors,
        *scores,
        problem.precise,
        deterministic,
        problem.splits,
        *configs,
        problem.dropped,
    ]
    return Arguments(*fields)


def forward(problem: Problem, deterministic: bool = False) -> tuple[Tensor, Tensor]:
    """Return out and the LSE, both differentiable."""
    out, lse, _, _ = torch.ops.warploom.attention(*flatten(problem, deterministic))
    return out, lse


def backward(
    problem: Problem, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None, deterministic: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    arguments = flatten(problem, deterministic)
    dq, dk, dv, d_sink = torch.ops.warploom.attention_backward(d_out, d_lse, out, lse, None, None, *arguments)
    return dq, dk, dv, None if problem.sink is None else d_sink


_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    float: "float",
    int | None: "SymInt?",
    bool: "bool",
    list[int] | None: "int[]?",
}
_ARGUMENTS = ", ".join(
    f"{_TYPES[kind]} {name}{'=None' if name in Arguments._field_defaults else ''}"
    for name, kind in Arguments.__annotations__.items()
)
_UPSTREAM = "Tensor d_out, Tensor? d_lse, Tensor out, Tensor lse, Tensor? residual, Tensor? row_state"
_RESULTS = "(Tensor, Tensor, Tensor, Tensor)"


@torch.library.custom_op("warploom::attention", mutates_args=(), schema=f"({_ARGUMENTS}) -> {_RESULTS}")
def _attention(*arguments: Any) -> tuple[Any, ...]:
    """Return out, the LSE, and what a precise backward needs: out's residual, and the state of each row."""
    problem = Arguments(*arguments).problem()
    target = dispatch.route(problem)
    results = reference.attention(problem, True) if target is None else launch.forward(problem, target)
    if target and problem.precise:
        return results
    precision = [problem.q.new_empty(shape, dtype=dtype) for shape, dtype in _precision(problem)]
    # The reference path has no use for them. NaN shows if a kernel is ever given these.
    return *results, *([x.fill_(torch.nan) for x in precision] if problem.precise else precision)


@_attention.register_fake
def _(*arguments: Any) -> tuple[Tensor, ...]:
    problem = Arguments(*arguments).problem()
    results = (problem.out_shape, problem.out_dtype), (problem.lse_shape, problem.lse_dtype)
    return tuple(problem.q.new_empty(shape, dtype=dtype) for shape, dtype in (*results, *_precision(problem)))


def _precision(problem: Problem) -> Sequence[tuple[tuple[int, ...], torch.dtype]]:
    """The shapes and dtypes of the residual and the row state. They are empty unless the call is precise."""
    if not problem.precise:
        return ((0,), problem.out_dtype), ((0,), torch.float32)
    by_head = (1, *problem.lse_shape)[-3:]
    return (problem.out_shape, problem.out_dtype), ((len(ROW_STATE), *by_head), torch.float32)


@torch.library.custom_op(
    "warploom::attention_backward", mutates_args=(), schema=f"({_UPSTREAM}, {_ARGUMENTS}) -> {_RESULTS}"
)
def _attention_backward(
    d_out: Tensor, d_lse: Tensor | None, out: Tensor, lse: Tensor, residual: Any, row_state: Any, *rest: Any
) -> tuple[Tensor, ...]:
    """Return dq, dk, dv and the sinks' gradient, which is empty if there are none."""
    arguments = Arguments(*rest)
    problem = arguments.problem()
    check_upstream(problem, out, lse, d_out, d_lse)
    if (target := dispatch.route(problem)) is None:
        dq, dk, dv, d_sink = reference.backward(problem, out, lse, d_out, d_lse)
    else:
        precision = _checked_precision(problem, residual, row_state) if problem.precise else ()
        ordered = wants_determinism(arguments.deterministic)
        dq, dk, dv, d_sink = launch.backward(
            problem, target, out, lse, d_out, d_lse, ordered, launch.Buffers(), precision
        )
    return dq, dk, dv, problem.q.new_empty(0) if d_sink is None else d_sink


def _checked_precision(problem: Problem, residual: Tensor, row_state: Tensor) -> tuple[Tensor, Tensor]:
    of_residual, of_row_state = _precision(problem)
    check_like("residual", residual, *of_residual, problem.q)
    check_like("row_state", row_state, *of_row_state, problem.q)
    return residual.contiguous(), row_state.contiguous()


@_attention_backward.register_fake
def _(*arguments: Any) -> tuple[Tensor, ...]:
    q, k, v, sink = Arguments(*arguments[_UPSTREAM.count(",") + 1 :])[:4]
    d_sink = q.new_empty(0) if sink is None else sink.new_empty(sink.shape)
    return *(x.new_empty(x.shape) for x in (q, k, v)), d_sink


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*output, *(x if isinstance(x, Tensor) else None for x in inputs))
    ctx.scalars = [None if isinstance(x, Tensor) else x for x in inputs]
    ctx.mark_non_differentiable(*output[2:])
    ctx.set_materialize_grads(False)


def _differentiate(
    ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, *_: None
) -> tuple[Tensor | None, ...]:
    out, lse, residual, row_state, *tensors = ctx.saved_tensors
    arguments = Arguments._make(y if x is None else x for x, y in zip(tensors, ctx.scalars, strict=True))
    d_out = torch.zeros_like(out) if d_out is None else d_out
    *gradients, d_sink = _attention_backward(d_out, d_lse, out, lse, residual, row_state, *arguments)
    gradients.append(None if arguments.learnable_sink is None else d_sink)
    return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))


_attention.register_autograd(_differentiate, setup_context=_save)
