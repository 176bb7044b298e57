"""Test attention functions on hard values, edge lengths and poisoned memory, or on your own tensors."""

import argparse
import os
import sys
from dataclasses import fields
from pathlib import Path

from rich.console import Console

from warploom import stress
from warploom.stress import heatmap
from warploom.stress.case import is_out_of_memory
from warploom.stress.runner import plan
from warploom.stress.settings import Settings
from warploom.stress.text import printable


def run(arguments: argparse.Namespace) -> int:
    """Status 1 is kept for a failed test. Whatever else goes wrong is a message, and status 2."""
    try:
        return _run(arguments)
    except (ValueError, ImportError) as error:
        return _complain(str(error))
    except Exception as error:
        cause = "out of memory" if is_out_of_memory(error) else type(error).__name__
        return _complain(f"{cause}: {error}")


def _run(arguments: argparse.Namespace) -> int:
    given = {each.name: getattr(arguments, each.name) for each in fields(Settings)}
    settings = {name: value for name, value in given.items() if value is not None}
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # for --impl with a module beside the user
    if arguments.list:
        print(*(case.name for case in plan(settings, arguments.only)[1]), sep="\n")
        return 0
    _check_outputs(arguments)
    report = stress.run(*arguments.impl, only=arguments.only, progress=True, **settings)
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 200  # a log has no width to fit
    console.print(report, crop=False)
    status = int(not report.passed)
    for name, write in ("json", report.write_json), ("heatmap", report.write_heatmap):
        if path := getattr(arguments, name):
            try:
                write(path)
            except OSError as error:
                status = _complain(f"{name}: {path} cannot be written: {error.strerror or error}")
    return _complain(report.unanswered) if report.unanswered and not report.failures else status


def _complain(message: str) -> int:
    print(f"warploom stress: {printable(message)}", file=sys.stderr)
    return 2


def _check_outputs(arguments: argparse.Namespace) -> None:
    """Before the run, which may be long."""
    taken = {Path(arguments.inputs).resolve(): "inputs"} if arguments.inputs else {}
    for name in "json", "heatmap":
        if path := getattr(arguments, name):
            if path.is_dir() or not path.parent.is_dir():
                raise ValueError(f"{name}: {path} must name a file in a folder that exists")
            if not os.access(path if path.exists() else path.parent, os.W_OK):
                raise ValueError(f"{name}: {path} cannot be written")
            if (other := taken.setdefault(path.resolve(), name)) != name:
                raise ValueError(f"{name}: {path} would overwrite the {other} file")
    if arguments.heatmap:
        heatmap.rehearse(arguments.heatmap)
