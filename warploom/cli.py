"""The `warploom` command."""

import argparse
from collections.abc import Sequence

import warploom
from warploom.commands import demo, info, precompile, stress, tune, verify

_COMMANDS = {
    "demo": demo,
    "info": info,
    "precompile": precompile,
    "stress": stress,
    "tune": tune,
    "verify": verify,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="warploom", description=warploom.__doc__)
    parser.add_argument("--version", action="version", version=f"warploom {warploom.__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        command.add_arguments(subparsers.add_parser(name, help=command.__doc__, description=command.__doc__))
    arguments = parser.parse_args(argv)
    status: int = _COMMANDS[arguments.command].run(arguments)
    return status
