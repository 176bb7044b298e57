"""The flags of the commands that check kernels: `demo`, `stress` and `verify`."""

import argparse
from pathlib import Path

from warploom.kernels.chips import CHIPS
from warploom.usage import values

GPU_TIMEOUT, TOY_TIMEOUT = 20, 120  # of `verify`
EDGE_LENGTHS = (0, 1, 63, 64, 65, 127, 128, 129, 192)  # of `stress`


def _add_emulate(parser: argparse.ArgumentParser, meaning: str) -> None:
    meaning += ". A GPU's name, such as h100, stands for its architecture."
    parser.add_argument("--emulate", type=values.architecture, choices=tuple(CHIPS), help=meaning)


def demo(parser: argparse.ArgumentParser) -> None:
    """Run two attention calls through the kernels, on a GPU or emulated, and compare them with float64."""
    _add_emulate(parser, "emulate this architecture alone (default: use the GPU, or else emulate each one)")


def stress(parser: argparse.ArgumentParser) -> None:
    """Test attention functions on hard values, edge lengths and poisoned memory, or on your own tensors."""
    add = parser.add_argument
    add(
        "--impl",
        action="append",
        default=[],
        help="precise (warploom with precise=True), default (warploom without), sdpa or module:function, "
        "then any ,option=value; repeat it to compare (if left out: precise, and with --inputs default too)",
    )
    add("--only", action="extend", nargs="+", default=[], metavar="CASE", help="starts of names, or patterns")
    add("--list", action="store_true", help="print the cases' names and stop")
    add("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    _add_emulate(parser, "run warploom's kernels on the CPU, not its reference path")
    add(
        "--dtype",
        choices=("bfloat16", "float16"),
        help="(default: float16 if --inputs has it, or else bfloat16)",
    )
    add("--budget", type=float, default=0.01, help="the relative L2 error allowed (default: %(default)s)")
    add(
        "--timeout",
        type=float,
        default=120.0,
        help="seconds for a case in a child process (default: %(default)s)",
    )
    add("--json", type=Path, metavar="FILE", help="write every result")
    add("--heatmap", type=Path, metavar="FILE", help="draw the errors as .png, .svg or .pdf")

    add = parser.add_argument_group("generated tensors").add_argument
    add(
        "--lengths",
        type=int,
        nargs="+",
        default=EDGE_LENGTHS,
        metavar="N",
        help="for the value families (default: %(default)s)",
    )
    add("--dim", type=int, default=64, help="(default: %(default)s)")
    add("--heads", type=int, default=2, help="(default: %(default)s)")
    add("--kv-heads", type=int, help="(default: as many as --heads)")
    add("--seed", type=int, default=0, help="(default: %(default)s)")

    add = parser.add_argument_group("your own tensors").add_argument
    add("--inputs", metavar="FILE", help="a .safetensors or .pt file with q, k, v and d_out, up to 16 GiB")
    add(
        "--layout",
        choices=("blhd", "bhld"),
        help="the order of batch, length, heads and dim (default: blhd, if plain)",
    )
    add("--causal", action="store_true", help="apply a causal mask")
    add("--softmax-scale", type=float, help="(default: 1 / sqrt(dim))")


def verify(parser: argparse.ArgumentParser) -> None:
    """Check every kind of kernel on the GPU, and time real shapes beside cuDNN and FlashAttention-4."""
    _add_emulate(parser, "run this architecture's kernels on the CPU, at small sizes")
    add = parser.add_argument
    add(
        "--only",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME",
        help="run these steps alone: a whole name or a part of one, such as causal-128, backward or time",
    )
    add("--json", type=Path, metavar="FILE", help="write every result here, as it comes")
    add(
        "--seconds",
        type=values.seconds,
        metavar="N",
        help="stop after this long, and list the rungs that are left",
    )
    add(
        "--timeout",
        type=values.positive,
        metavar="N",
        help=f"seconds after which a kernel has hung (default: {GPU_TIMEOUT}; emulated, {TOY_TIMEOUT})",
    )
    parser.epilog = (
        "The status is 0 if every check that ran passed, 1 if a check failed, and 2 if the run did."
    )
