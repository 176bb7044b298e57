"""The `warploom` command."""

import importlib
from collections.abc import Sequence

import warploom
from warploom import usage


def main(argv: Sequence[str] | None = None) -> int:
    arguments = usage.parser(warploom.__version__).parse_args(argv)
    status: int = importlib.import_module(f"warploom.commands.{arguments.command}").run(arguments)
    return status
