"""The flags of `warploom run`. As with Python's own, all that follows the program is the program's."""

import argparse
import itertools
from pathlib import Path
from typing import Any

from warploom.usage.values import Command

PEERS = "fa2", "fa3", "fa4"
_LAUNCHERS = "torchrun", "torch.distributed.run", "torch.distributed.launch"


class _Peers(argparse.Action):
    """It is given the rest of the line, since nargs="+" would take the script for a peer."""

    def __call__(self, parser: Any, namespace: Any, words: Any, option_string: Any = None) -> None:
        peers = list(itertools.takewhile(PEERS.__contains__, words))
        if not peers:
            given = f"invalid choice: {words[0]!r}" if words else "expected a peer"
            raise argparse.ArgumentError(self, f"{given} (choose from {', '.join(PEERS)})")
        namespace.peers = [*namespace.peers, *peers]
        fault, parser.fault = parser.fault, None  # the program may still follow a --
        parser.parse_args(words[len(peers) :], namespace)
        parser.fault = fault


class _Module(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, words: Any, option_string: Any = None) -> None:
        namespace.is_module, namespace.program = True, words


def run(parser: Command) -> None:
    """Run a Python program in which FlashAttention's modules are warploom's."""
    parser.usage = "warploom run [--as PEER ...] (SCRIPT | -m MODULE) [ARGUMENT ...]"
    parser.epilog = "On several GPUs: torchrun --nproc-per-node 8 -m warploom run train.py"
    parser.allow_abbrev, parser.fault = False, _fault
    add, rest = parser.add_argument, argparse.REMAINDER
    meaning = f"the releases of FlashAttention to stand in for (default: {' '.join(PEERS)})"
    add("--as", dest="peers", action=_Peers, nargs=rest, default=[], help=meaning)
    add(
        "-m",
        dest="is_module",
        action=_Module,
        nargs=rest,
        default=False,
        help="run a module, as python -m does",
    )
    add(
        "program", action="extend", nargs=rest, default=[], metavar="SCRIPT", help="a file, and its arguments"
    )


def _fault(arguments: argparse.Namespace) -> str | None:
    if arguments.program[:1] == ["--"]:
        del arguments.program[0]
    if not arguments.program:
        return "give a script, or -m and a module"
    name = arguments.program[0]
    if Path(name).name in _LAUNCHERS:
        return f"{name}'s workers would run without warploom: use `torchrun ... -m warploom run SCRIPT`"
    if arguments.is_module and not all(name.split(".")):
        return f"argument -m: {name!r} is not a module's full name"
    return None
