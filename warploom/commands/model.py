"""`--model`: the kinds of attention layer that a transformers model has, and the calls that each makes."""

import argparse
import importlib.util
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import torch

from warploom.core.decoding import FEW_QUERIES
from warploom.core.problem import Problem
from warploom.core.signature import signature_of
from warploom.stress.text import printable

if TYPE_CHECKING:
    from warploom.integrations.transformers.rehearsal.layers import Layer, Rehearsal
    from warploom.integrations.transformers.rehearsal.recorder import Record

_LONG = 4096
# A call's lengths also choose its kernel. These (queries, keys) get every one that unequal lengths can.
_UNEQUAL = (1, _LONG), (FEW_QUERIES, _LONG), (_LONG // 2, _LONG)
_EXTRAS = {"cells": "its own mask", "bias": "a bias", "dropout": "dropout", "indices": "key lists"}


class Call(NamedTuple):
    problem: Problem  # only its shapes and dtypes count
    has_backward: bool
    deterministic: bool


def rehearsal_of(arguments: argparse.Namespace) -> "Rehearsal":
    if not hasattr(arguments, "rehearsal"):
        command = f"warploom {arguments.command}: --model"
        if importlib.util.find_spec("transformers") is None:
            raise SystemExit(f"{command} needs transformers: pip install 'warploom[transformers]'")
        from warploom.integrations.transformers.rehearsal.layers import rehearse

        try:
            arguments.rehearsal = rehearse(arguments.model)
        except ValueError as error:
            raise SystemExit(f"{command}: {printable(str(error))}") from None
    return arguments.rehearsal  # type: ignore[no-any-return]


def calls(rehearsal: "Rehearsal", dtypes: list[str]) -> list[Call]:
    """One for each signature among the calls that reach a kernel, at any length."""
    found = {}
    for layer in rehearsal.layers.values():
        for record in *layer.training, *layer.generation:
            if record.problem is not None and record.reason is None:
                key = signature_of(record.problem), record.problem.q.shape, record.problem.k.shape
                found[key, record.has_backward, record.deterministic] = record.problem, record
    return [
        call
        for problem, record in found.values()
        for dtype in dtypes
        for call in _at_any_length(problem, record, getattr(torch, dtype))
    ]


def _at_any_length(problem: Problem, record: "Record", dtype: torch.dtype) -> Iterator[Call]:
    def resized(x: torch.Tensor, rows: int) -> torch.Tensor:
        sizes = (problem.batch * rows,) if x.ndim == 3 else (problem.batch, rows)
        return torch.empty(*sizes, *x.shape[-2:], dtype=dtype, device="meta")

    is_square = problem.q.shape[:-2] == problem.k.shape[:-2] and not problem.serving
    for queries, keys in [(_LONG, _LONG)] if is_square else _UNEQUAL:
        q, k = resized(problem.q, queries), resized(problem.k, keys)
        sized = problem._replace(q=q, k=k, v=k if problem.v is problem.k else resized(problem.v, keys))
        yield Call(sized, record.has_backward, record.deterministic)
        if problem.dropout is not None:  # the same batch in evaluation
            yield Call(sized._replace(dropout=None), False, False)


def report(rehearsal: "Rehearsal") -> Iterator[str]:
    """For each kind of layer, whether it reaches the kernels. Then whatever the answer leaves open."""
    kinds: dict[tuple[str, ...], int] = {}
    for layer in rehearsal.layers.values():
        lines = layer.class_name, _shape(layer), *_verdicts(layer)
        kinds[lines] = kinds.get(lines, 0) + 1
    yield f"{rehearsal.model_class}:" + ("" if kinds else " it has no attention layer")
    for (name, shape, *verdicts), count in kinds.items():
        yield f"  {count} x {name}{shape}"
        yield from (f"    {each}" for each in verdicts)
    if rehearsal.builds_matrix:
        yield "  The model reads its mask as a matrix, which takes memory quadratic in the length."
    for error, uses in rehearsal.failures.items():
        yield f"  Left out, since the model raised an error in {', '.join(uses)}: {printable(error)}"


def _shape(layer: "Layer") -> str:
    problems = (each.problem for each in (*layer.training, *layer.generation) if each.problem)
    if (problem := next(problems, None)) is None:
        return ""
    signature, heads = signature_of(problem), f"heads {problem.q.shape[-2]}/{problem.k.shape[-2]}"
    parts = [heads, "head dim " + "/".join(map(str, dict.fromkeys(signature.dims)))]
    if problem.left is not None:
        parts.append(f"window of {problem.left + 1 + (problem.right or 0)} keys")
    elif problem.right is not None:
        parts.append("causal")
    parts += ["softcap"] * signature.softcap + ["sinks"] * (problem.sink is not None)
    return ": " + ", ".join([*parts, *(_EXTRAS[name] for name in signature.extras if name in _EXTRAS)])


def _verdicts(layer: "Layer") -> Iterator[str]:
    if not layer.calls_us:
        yield "no kernel: it has attention code of its own, and never calls warploom"
    elif layer.is_guessed and not layer.training:
        yield "unknown: none of the trial inputs reaches it, and it does not state its sizes"
    for use, records in ("training", layer.training), ("generation", layer.generation):
        reasons = list(dict.fromkeys(each.reason for each in records))
        share = "some" if len(reasons) > 1 else "all"
        if reasons == [None]:
            yield f"{use}: every call goes to a kernel"
        for reason in filter(None, reasons):
            yield f"{use}: {share} calls take the reference path, since {reason}"
    if layer.is_guessed and layer.training:
        yield "That is judged by its sizes alone, since none of the trial inputs reaches it."
