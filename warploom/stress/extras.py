"""Imports what only the `stress` extra installs."""

import importlib
from types import ModuleType


def require(module: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        advice = f'run `pip install {package}`, or `pip install ".[stress]"` in a clone of warploom'
        raise ImportError(f"{purpose} needs {package}: {advice}") from error
