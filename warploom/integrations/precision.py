"""`WARPLOOM_PRECISE=1`, for callers whose interface has no `precise` argument."""

import os
from typing import Any

import torch
from torch import Tensor

from warploom.core.conditions import in_transform
from warploom.core.problem import FP8_DTYPES
from warploom.interface.notices import warn_once

PRIVATE_PASSES = "a peer's private forward and backward calls, which hand on only out and the LSE"


def is_wanted() -> bool:
    return os.environ.get("WARPLOOM_PRECISE") == "1"


def cannot_apply(what: str) -> None:
    if is_wanted() and not torch.compiler.is_compiling():
        warn_once(f"WARPLOOM_PRECISE=1 has no effect on {what}", f"precise, {what}")


def can_apply(k: Any, options: dict[str, Any]) -> bool:
    if not is_wanted():
        return False
    if isinstance(k, Tensor) and k.dtype in FP8_DTYPES:
        cannot_apply("FP8 attention, which has no backward")
        return False
    return options.get("page_table") is None and options.get("qv") is None


def switched(q: Any, k: Any, v: Any, **options: Any) -> dict[str, Any]:
    """A call's options, with `precise` if that is wanted and a backward can follow."""
    if not (can_apply(k, options) and torch.is_grad_enabled()):
        return options
    inputs = q, k, v, options.get("learnable_sink"), options.get("bias")
    is_tracked = any(isinstance(x, Tensor) and x.requires_grad for x in inputs)
    if not (is_tracked or in_transform()):  # `vmap` hides whether a tensor requires a gradient
        return options
    return options | {"precise": True, "num_splits": None}  # splits only tune a call
