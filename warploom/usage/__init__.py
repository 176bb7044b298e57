"""The grammar of the `warploom` command. It imports nothing slow, so help and usage errors come at once."""

import argparse
import sys
from pathlib import Path

from warploom.usage import checks, kernels, program
from warploom.usage.values import Command

_DESCRIPTION = "Attention kernels for NVIDIA GPUs in CuTe DSL, with a CPU emulator that runs them."
# Each has a module of its name in `warploom.commands`.
_COMMANDS = {
    "demo": checks.demo,
    "info": kernels.info,
    "precompile": kernels.precompile,
    "run": program.run,
    "stress": checks.stress,
    "tune": kernels.tune,
    "verify": checks.verify,
}


def parser(version: str) -> argparse.ArgumentParser:
    whole = argparse.ArgumentParser(prog="warploom", description=_DESCRIPTION)
    whole.add_argument("--version", action="version", version=f"warploom {version}")
    subparsers = whole.add_subparsers(dest="command", required=True, parser_class=Command)
    for name, add_arguments in _COMMANDS.items():
        add_arguments(
            subparsers.add_parser(name, help=add_arguments.__doc__, description=add_arguments.__doc__)
        )
    return whole


def answer_early(version: str) -> None:
    """If this process is the command, exit now for its help or a usage error. In any other, do nothing.

    Python imports the package, and with it torch, before it calls the command.
    """
    # The interpreter's own arguments hold the script's path, or the name after -m, in the place of argv[0].
    started_as = sys.orig_argv[-len(sys.argv) :][:1]
    if [Path(each).name for each in started_as] == ["warploom"]:
        parser(version).parse_args()
