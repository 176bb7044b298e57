"""Bundles and tuning tables are opened once in a process, so their tests start new ones."""

import os
import subprocess
import sys

from tests.released import ROOT


def python(*arguments, **variables):
    """Returns what it printed."""
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | {name: str(value) for name, value in variables.items()},
        capture_output=True,
        text=True,
        timeout=900,
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
