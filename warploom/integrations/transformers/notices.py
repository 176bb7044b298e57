"""Warnings that are also given while a graph is traced."""

import warnings

import torch
from torch import Tensor

from warploom.interface import notices
from warploom.interface.targets import target_of


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def announce(reason: str, x: Tensor) -> None:
    """The call takes memory quadratic in the length."""
    notices.fall_back(reason, target_of(x))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
