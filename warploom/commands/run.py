"""Run a Python program in which FlashAttention's modules are warploom's."""

import argparse
import importlib.util
import pkgutil
import runpy
import sys
from collections.abc import Sequence
from multiprocessing import spawn
from pathlib import Path
from typing import Any

from warploom import compat
from warploom.usage.program import PEERS


def run(arguments: argparse.Namespace) -> int:
    """The program's exit status and its exceptions pass through."""
    _install(arguments.peers or PEERS)
    name, sys.argv = arguments.program[0], list(arguments.program)
    # Python has put this command's own folder first, where it would have put the program's.
    first = slice(0 if sys.flags.safe_path else 1)
    if arguments.is_module:
        sys.path[first] = [] if sys.flags.safe_path else [str(Path.cwd())]
        try:
            if importlib.util.find_spec(name) is None:
                raise ModuleNotFoundError(name=name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):  # one of its packages lacks something else
                raise
            raise SystemExit(f"warploom run: -m: there is no module {name!r}") from None
        runpy.run_module(name, run_name="__main__", alter_sys=True)
    elif not Path(name).exists():
        raise SystemExit(f"warploom run: there is no file {name!r}")
    else:
        is_file = pkgutil.get_importer(name) is None  # `run_path` adds a folder or a zip file itself
        sys.path[first] = [str(Path(name).resolve().parent)] * (is_file and not sys.flags.safe_path)
        runpy.run_path(str(Path(name).absolute()), run_name="__main__")
    return 0


def _install(peers: Sequence[str]) -> None:
    """Also in the workers that multiprocessing spawns, each of which imports the program again."""
    compat.install(*peers)
    prepare = spawn.get_preparation_data
    spawn.get_preparation_data = lambda name: prepare(name) | {"warploom": _Installation(peers)}


class _Installation:
    """A worker unpickles this before it imports anything of the program's."""

    def __init__(self, peers: Sequence[str]) -> None:
        self.peers = peers

    def __reduce__(self) -> tuple[Any, ...]:
        return _install, (self.peers,)
