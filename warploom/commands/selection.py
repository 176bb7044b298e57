"""The kernels that the flags of `precompile`, `info` and `tune` choose."""

import argparse
import itertools
import sys
from collections.abc import Iterator
from typing import Any

import torch

from warploom.commands import model
from warploom.commands.model import Call
from warploom.core import decoding, signature
from warploom.core.arguments import make_problem
from warploom.core.mask_plan import MaskPlan
from warploom.core.problem import Dropout, Extras, Problem
from warploom.core.signature import signature_of
from warploom.interface import targets
from warploom.interface.specs import append_kernel, default_kernel, obstacle
from warploom.kernels.spec import KernelSpec
from warploom.usage import values
from warploom.usage.kernels import add_selection, is_given

add_arguments = add_selection  # those that `specs` reads

_MASKS: dict[str, dict[str, Any]] = {
    "full": {},
    "causal": {"causal": True},
    "window": {"window_size": (signature.NARROW_WINDOW, 0)},
}
# Those that are options of make_problem. Any value stands for all the calls that get the same kernel.
_FEATURES: dict[str, dict[str, Any]] = {
    "softcap": {"softcap": 1.0},
    "alibi": {"alibi_slopes": torch.empty(1, device="meta")},
    "top-left": {"bottom_right": False},
    "unusual-scale": {"softmax_scale": -1.0},
    "precise": {"precise": True},
    "ranges": {"key_ranges": torch.empty(1, 1, 1, 2, dtype=torch.int32, device="meta")},
    "max-logit": {"return_max_logit": True},
}

_NO_GROUPS = "these serving kernels are for one query head on each key head: give --groups or --model for GQA"
_CACHES = {"same": (None, None), "fp8": (None, torch.float8_e4m3fn), "all-fp8": (torch.float8_e4m3fn,) * 2}


def local_architectures() -> list[str]:
    return sorted({target.arch for target in targets.gpus().values()})


def architectures(arguments: argparse.Namespace) -> list[str]:
    return list(dict.fromkeys(map(values.architecture, arguments.arch))) or local_architectures()


def specs(arguments: argparse.Namespace, architectures: list[str]) -> list[KernelSpec]:
    """They come from the dispatcher itself, so they are the ones that calls will ask for."""
    if arguments.page_sizes and not (arguments.model or is_given(arguments, "groups")):
        print(f"warploom: {_NO_GROUPS}", file=sys.stderr)
    calls = list(of_model(arguments) if arguments.model else _of_flags(arguments))
    wanted = [
        (signature_of(call.problem), kind, kind == "backward" and call.deterministic)
        for call in calls
        for kind in arguments.passes
        if kind == "forward" or call.has_backward
    ]
    wanted += [
        (signature_of(problem), "forward", False)
        for plain, groups, features in (_served(calls, arguments) if arguments.page_sizes else ())
        for problem in _serving_problems(plain, groups, arguments, features)
    ]
    for reason in dict.fromkeys(filter(None, (obstacle(each) for each, *_ in wanted))):
        print(f"warploom: some of these calls have no kernel, since {reason}", file=sys.stderr)
    found = (
        default_kernel(each, kind, arch, deterministic)
        for arch in architectures
        for each, kind, deterministic in wanted
        if not obstacle(each)
    )
    appends = (append_kernel(arch, *dtypes) for arch in architectures for dtypes in _append_dtypes(arguments))
    return list(dict.fromkeys([*found, *filter(None, appends)]))


def _of_flags(arguments: argparse.Namespace) -> Iterator[Call]:
    for plain, features in _problems(arguments):
        for group in [1, signature.TRAINING_PACK] if arguments.serving else [1]:
            grouped = plain._replace(q=plain.q.expand(-1, -1, group, -1))
            yield Call(grouped, "qv" not in features, "deterministic" in features)


def of_model(arguments: argparse.Namespace) -> Iterator[Call]:
    for call in model.calls(model.rehearsal_of(arguments), arguments.dtypes):
        yield call
        if "deterministic" in arguments.features:
            yield call._replace(deterministic=True)


def _served(
    calls: list[Call], arguments: argparse.Namespace
) -> Iterator[tuple[Problem, list[int], list[str]]]:
    """The plain calls that a server would make on its pages, with their groups and their features."""
    if not arguments.model:
        yield from ((plain, arguments.groups, features) for plain, features in _problems(arguments))
        return
    for call, features in itertools.product(calls, _subsets(arguments.features)):
        if (problem := call.problem).serving:
            yield problem, [problem.q.shape[-2] // problem.k.shape[-2]], features


def _subsets(features: list[str]) -> Iterator[list[str]]:
    switches: list[tuple[list[str], list[str]]] = [([], [name]) for name in dict.fromkeys(features)]
    return (list(itertools.chain(*chosen)) for chosen in itertools.product(*switches))


def _problems(arguments: argparse.Namespace) -> Iterator[tuple[Problem, list[str]]]:
    axes = arguments.dims, arguments.dtypes, arguments.masks, arguments.layouts
    for (qk_dim, v_dim), dtype, mask, layout, features in itertools.product(
        *axes, _subsets(arguments.features)
    ):
        keys, batch = 2 if layout == "unequal" else 1, signature.SHORT_BATCH if "short" in features else 1
        q, k, v = (
            torch.empty(batch, rows, 1, dim, dtype=getattr(torch, dtype), device="meta")
            for rows, dim in ((1, qk_dim), (keys, qk_dim), (keys, v_dim))
        )
        options = {name: value for feature in features for name, value in _FEATURES.get(feature, {}).items()}
        used = torch.empty(batch, dtype=torch.int32, device="meta") if layout == "packed" else None
        masking = {"window_size": (1, 0)} if mask == "window" and "short" in features else _MASKS[mask]
        plain = make_problem(q, k, v, seqused_k=used, **masking, **options)
        yield _with_data(plain, features), features


def _with_data(plain: Problem, features: list[str]) -> Problem:
    """Only the presence and the dtypes of these tensors matter."""
    some, extras = plain.q.new_empty((1, 1, 1, 1)), plain.extras or Extras()
    if not plain.ragged and {"mask", "sparse-mask"} & set(features):
        extras = extras._replace(plan=MaskPlan(some, some, 1, 1, is_sparse="sparse-mask" in features))
    if not plain.ragged and {"bias", "fp32-bias"} & set(features):
        extras = extras._replace(bias=some.float() if "fp32-bias" in features else some)
    if "key-indices" in features:
        extras = extras._replace(key_indices=some)
    if "qv" in features:
        extras = extras._replace(qv=some)
    dropout = Dropout(0.5, some) if "dropout" in features else None
    return plain._replace(
        extras=extras if any(each is not None for each in extras) else None, dropout=dropout
    )


def _serving_problems(
    plain: Problem, groups: list[int], arguments: argparse.Namespace, features: list[str]
) -> Iterator[Problem]:
    """Both the decode kernel and the tiled one."""
    if plain.precise:
        return
    if "draft" in features:
        plain = plain._replace(extras=(plain.extras or Extras())._replace(draft_mask=plain.q.new_empty(0)))
    axes = arguments.page_sizes, groups, arguments.caches, (1, decoding.MOST_ROWS + 1)
    for page_size, group, cache, rows in itertools.product(*axes):
        q_dtype, cache_dtype = _CACHES[cache]
        q = plain.q.new_empty((1, rows, group, plain.q.shape[-1]), dtype=q_dtype)
        k, v = (
            x.new_empty((1, page_size or 1, 1, x.shape[-1]), dtype=cache_dtype) for x in (plain.k, plain.v)
        )
        # A table of one column has a kernel of its own, and `cache_batch_idx` is such a table.
        wide = q.new_empty((1, 2), dtype=torch.int32) if page_size else None
        pads = q.new_empty(1, dtype=torch.int32) if "leftpad" in features else None
        for table in wide, q.new_empty((1, 1), dtype=torch.int32):
            yield plain._replace(q=q, k=k, v=v, batch=1, page_table=table, splits=0, leftpad=pads)


def _append_dtypes(arguments: argparse.Namespace) -> Iterator[tuple[torch.dtype, ...]]:
    """With no rotary tables, with those in the model's dtype, and with those in fp32."""
    for name, cache in itertools.product(arguments.dtypes, arguments.caches if arguments.page_sizes else ()):
        model = getattr(torch, name)
        q, stored = (dtype or model for dtype in _CACHES[cache])
        for new, tables in itertools.product((q, model), ((), (model,), (torch.float32,))):
            yield q, stored, new, new, *tables
