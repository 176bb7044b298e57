"""What the user is told, once, when a call does not get the kernel that they would expect."""

import itertools
import os
import sys
import traceback
import warnings

from torch import Tensor

from warploom.interface.targets import Target

_warned: set[str] = set()


def fall_back(reason: str, target: Target | None, path: str = "its slow reference path") -> None:
    """Warn, once for each reason, that a call takes another path. Raise if that is forbidden."""
    if target and (target.strict or os.environ.get("WARPLOOM_STRICT") == "1"):
        raise NotImplementedError(f"no {target.arch} kernel takes this call: {reason}")
    warn_once(f"warploom takes {path}: {reason}", reason)


def warn_once(message: str, key: str) -> None:
    """The warning names the first line outside warploom and torch."""
    if key not in _warned:
        _warned.add(key)
        frames = traceback.walk_stack(sys._getframe())
        stack = (frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames)
        inside = sum(1 for _ in itertools.takewhile(("warploom", "torch").__contains__, stack))
        warnings.warn(message, RuntimeWarning, stacklevel=inside + 1)


def no_kernels(q: Tensor) -> str:
    return f"q is on {q.device}, which is not a GPU that warploom has kernels for"
