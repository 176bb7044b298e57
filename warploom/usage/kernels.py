"""The flags of the commands that choose kernels: `info`, `precompile` and `tune`."""

import argparse
from pathlib import Path
from typing import Any

from warploom.kernels.chips import CHIPS
from warploom.usage import values
from warploom.usage.values import Command

MOST_JOBS = 16  # by default: each holds torch and the compiler in memory
# What a call has, if it needs that kernel. `commands/selection.py` makes such a call.
FEATURES = {
    "softcap": "a softcap",
    "alibi": "ALiBi slopes",
    "top-left": "bottom_right=False",
    "unusual-scale": "a softmax scale above 16, or not above 1e-20",
    "precise": "precise=True",
    "deterministic": "a deterministic backward",
    "short": "16 or more sequences of up to 64 rows, or a window of up to 512 keys",
    "leftpad": "cache_leftpad with pages",
    "ranges": "key_ranges",
    "max-logit": "return_max_logit=True",
    "mask": "a mask tensor",
    "sparse-mask": "a planned mask that is sparse",
    "bias": "a bias in q's dtype",
    "fp32-bias": "a bias in fp32",
    "dropout": "dropout",
    "draft": "a draft_mask",
    "key-indices": "key_indices",
    "qv": "qv, as with --dims 64/512",
}
_LAYOUTS = ["dense", "unequal", "packed"]
_FROM_THE_MODEL = "dims", "masks", "layouts", "groups"
_BESIDE_A_MODEL = "deterministic", "leftpad", "draft"  # features that are its caller's choice


def info(parser: Command) -> None:
    """Print the versions, driver, devices, cache and bundle, and the kernels of a call or a model."""
    add_selection(parser)
    parser.fault = _conflict


def precompile(parser: Command) -> None:
    """Compile kernels ahead of time, into the cache or a bundle. It needs no GPU."""
    add_selection(parser)
    parser.add_argument("--bundle", type=Path, metavar="FOLDER", help="also make or extend this bundle")
    parser.add_argument(
        "--jobs", type=values.positive, help=f"processes (default: one a core, up to {MOST_JOBS})"
    )
    parser.fault = _conflict


def tune(parser: Command) -> None:
    """Find the best tiles for some kernels: by timing on a GPU, or by the cycle model without one."""
    add_selection(parser, layouts=["dense"], serving=False)
    add = parser.add_argument
    add(
        "--length",
        type=values.positive,
        default=8192,
        help="to tune for (default: 8192, or a model's longest if that is less)",
    )
    add(
        "--heads",
        type=values.heads,
        metavar="Q/KV",
        help="query and key heads on one GPU, such as 32/8 "
        "(default: the model's, or else equal, with 2048 columns in all)",
    )
    add("--batch", type=values.positive, help="sequences (default: 32768 tokens in all)")
    add("--most", type=values.positive, default=12, help="candidates for each kernel (default: 12)")
    add("--table", type=Path, help="default: the one that calls read")
    add("--timeout", type=values.positive, default=300, help="seconds for a candidate (default: 300)")
    add("--list", action="store_true", help="only list the legal configurations")
    parser.get_default("defaults")["length"] = parser.get_default("length")
    parser.fault = _conflict


def add_selection(
    parser: argparse.ArgumentParser, layouts: list[str] = _LAYOUTS, serving: bool = True
) -> None:
    def several(flag: str, choices: Any, default: list[str], meaning: str, **more: Any) -> None:
        shown = f" (default: {' '.join(default)})" if default else ""
        add(flag, nargs="+", choices=list(choices), default=default, help=meaning + shown, **more)

    add = parser.add_argument
    parser.set_defaults(page_sizes=[], serving=serving)
    chips = [*CHIPS, *values.GPUS]
    meaning = f"architectures or GPUs: {', '.join(chips)} (default: this machine's)"
    several("--arch", chips, [], meaning, type=values.chip, metavar="ARCH")
    add(
        "--model",
        type=values.model,
        metavar="PATH_OR_NAME",
        help="take the kernels that this transformers model uses: "
        "a folder, a config.json or a name on the Hub. No weights are read.",
    )
    add(
        "--dims",
        nargs="+",
        type=values.head_dims,
        default=[(128, 128)],
        metavar="DIM",
        help="head dims, or 192/128 where v's differs (default: 128)",
    )
    several("--dtypes", ["bfloat16", "float16"], ["bfloat16"], "dtypes")
    several("--masks", ["full", "causal", "window"], ["causal"], "masks")
    meaning = "dense has as many queries as keys, unequal has not, and packed has its lengths on the device"
    several("--layouts", _LAYOUTS, layouts, meaning)
    several("--passes", ["forward", "backward"], ["forward", "backward"], "passes")
    meaning = "each kernel is taken with and without each of these: "
    meaning += ", ".join(f"{name} ({what})" for name, what in FEATURES.items())
    several("--features", FEATURES, [], meaning, metavar="FEATURE")
    if serving:
        meaning = "also take the serving kernels for these: 0 is a cache without pages"
        add("--page-sizes", nargs="+", type=values.page_size, default=[], metavar="ROWS", help=meaning)
        meaning = "the serving kernels' query heads for each key head (default: 1, which no GQA model has)"
        add("--groups", nargs="+", type=values.positive, default=[1], metavar="N", help=meaning)
        meaning = "the serving kernels' cache: in q's dtype, in FP8, or in FP8 with q"
        several("--caches", ["same", "fp8", "all-fp8"], ["same"], meaning)
    parser.set_defaults(defaults={name: parser.get_default(name) for name in _FROM_THE_MODEL})


def is_given(arguments: argparse.Namespace, name: str) -> bool:
    """Even if it was given its default value: argparse keeps the default itself only for a flag left out."""
    return getattr(arguments, name, None) is not arguments.defaults[name]


def _conflict(arguments: argparse.Namespace) -> str | None:
    if arguments.model is None:
        return None
    for name in _FROM_THE_MODEL:
        if is_given(arguments, name):
            return f"argument --{name}: not allowed with --model, which decides that"
    if others := [each for each in arguments.features if each not in _BESIDE_A_MODEL]:
        return f"argument --features: {others[0]} is not allowed with --model, which decides that"
    return None
