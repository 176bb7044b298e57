"""The arguments that choose kernels, shared by `precompile` and `info`."""

import argparse
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from warploom.interface import dispatch, targets
from warploom.interface.checks import make_problem
from warploom.interface.problem import Problem
from warploom.kernels import tuning
from warploom.kernels.spec import KernelSpec

_MASKS: dict[str, dict[str, Any]] = {
    "full": {},
    "causal": {"causal": True},
    "window": {"window_size": (1, 0)},
}
# The values do not matter: each stands for all the calls that get the same kernel.
_FEATURES: dict[str, dict[str, Any]] = {
    "softcap": {"softcap": 1.0},
    "alibi": {"alibi_slopes": torch.empty(1, device="meta")},
    "top-left": {"bottom_right": False},
    "unusual-scale": {"softmax_scale": -1.0},
    "deterministic": {},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def several(flag: str, choices: Any, default: list[str], meaning: str) -> None:
        shown = f" (default: {' '.join(default)})" if default else ""
        parser.add_argument(flag, nargs="+", choices=list(choices), default=default, help=meaning + shown)

    several("--arch", targets.ARCHITECTURES, [], "architectures (default: those of this machine's GPUs)")
    parser.add_argument(
        "--dims",
        nargs="+",
        type=_head_dims,
        default=[(128, 128)],
        metavar="DIM",
        help="head dims, or 192/128 where v's differs (default: 128)",
    )
    several("--dtypes", ["bfloat16", "float16"], ["bfloat16"], "dtypes")
    several("--masks", _MASKS, ["causal"], "masks")
    layouts = ["dense", "unequal", "packed"]
    several(
        "--layouts", layouts, layouts, "dense with equal or unequal lengths, or with lengths on the device"
    )
    several("--passes", ["forward", "backward"], ["forward", "backward"], "passes")
    several("--features", _FEATURES, [], "each kernel is taken with and without each of these")


def local_architectures() -> list[str]:
    found = map(targets.target_of_gpu, range(torch.cuda.device_count()))
    return sorted({target.arch for target in found if target})


def specs(arguments: argparse.Namespace, architectures: list[str]) -> list[KernelSpec]:
    """They come from the dispatcher itself, so they are the ones that calls will ask for."""
    found = (
        dispatch.default_spec(kind, problem, arch, kind == "backward" and "deterministic" in features)
        for arch in architectures
        for problem, features in _problems(arguments)
        for kind in arguments.passes
    )
    return list(dict.fromkeys(found))


def _problems(arguments: argparse.Namespace) -> Iterator[tuple[Problem, list[str]]]:
    switches = [([], [name]) for name in dict.fromkeys(arguments.features)]
    axes = arguments.dims, arguments.dtypes, arguments.masks, arguments.layouts
    for (qk_dim, v_dim), dtype, mask, layout, *chosen in itertools.product(*axes, *switches):
        features = list(itertools.chain(*chosen))
        keys = 2 if layout == "unequal" else 1
        q, k, v = (
            torch.empty(1, rows, 1, dim, dtype=getattr(torch, dtype), device="meta")
            for rows, dim in ((1, qk_dim), (keys, qk_dim), (keys, v_dim))
        )
        options = {name: value for feature in features for name, value in _FEATURES[feature].items()}
        used = torch.empty(1, dtype=torch.int32, device="meta") if layout == "packed" else None
        yield make_problem(q, k, v, seqused_k=used, **_MASKS[mask], **options), features


def _head_dims(text: str) -> tuple[int, int]:
    parts, step, most = text.split("/"), tuning.HEAD_DIM_STEP, tuning.MAX_HEAD_DIM
    if len(parts) > 2 or not all(
        part.isdecimal() and int(part) in range(step, most + 1, step) for part in parts
    ):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a multiple of {step} up to {most}, or two like 192/128"
        )
    return int(parts[0]), int(parts[-1])
