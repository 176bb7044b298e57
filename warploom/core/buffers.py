"""Checks of the tensors that a call writes."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import combinations
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from warploom.core.checks import check_like
from warploom.core.conditions import has_memory
from warploom.core.layouts import overlap

_MOST_WORK = 10**6  # steps of numpy's search for a shared byte. Views of one tensor take a few.


def check_buffer(
    name: str, tensor: Tensor, shape: Sequence[int], dtype: torch.dtype, like: Tensor, like_name: str = "q"
) -> None:
    check_like(name, tensor, shape, dtype, like, like_name)
    check_writable(name, tensor)


def check_writable(name: str, tensor: Tensor) -> None:
    if not torch.compiler.is_compiling() and tensor._is_zerotensor():
        raise ValueError(f"{name} is a ZeroTensor, which has no memory to write")
    if tensor.is_contiguous() or not tensor.numel():
        return
    if any(side > 1 and step == 0 for side, step in zip(tensor.shape, tensor.stride(), strict=True)):
        raise ValueError(f"{name} is an expanded view: its elements share memory and cannot be written")
    if has_memory(tensor) and _overlaps_itself(_Layout.of(tensor)):
        raise ValueError(
            f"{name} has strides {tensor.stride()}: its elements share memory and cannot be written"
        )


def check_editable(name: str, tensor: Tensor) -> None:
    """For a tensor that torch ops edit. They refuse an inference tensor only after they have written it."""
    if not torch.compiler.is_compiling() and tensor.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError(f"{name} is an inference tensor, which only torch.inference_mode() may write")


def check_apart(**tensors: Tensor | None) -> None:
    """Refuse tensors that share an element. Interleaved views of one packed buffer share none."""
    given = [(name, x) for name, x in tensors.items() if x is not None]
    for (name, a), (other, b) in combinations(given, 2):
        if share_memory(a, b):
            raise ValueError(f"{name} and {other} share memory, and one would overwrite the other")


def share_memory(a: Tensor, b: Tensor) -> bool:
    """A traced tensor has no address, so it is known to meet only itself."""
    if not (has_memory(a) and has_memory(b)):
        return a is b and a.numel() > 0
    return overlap(a, b) and _meet(_Layout.of(a), _Layout.of(b), b.data_ptr() - a.data_ptr())


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    itemsize: int

    @classmethod
    def of(cls, x: Tensor) -> "_Layout":
        return cls(tuple(x.shape), tuple(step * x.itemsize for step in x.stride()), x.itemsize)

    def at(self, offset: int) -> np.ndarray:
        """An array at a made-up address, for numpy to reason about. It must never be read."""
        fields = {"shape": self.shape, "strides": self.strides, "typestr": f"|V{self.itemsize}"}
        return np.asarray(SimpleNamespace(__array_interface__={"data": (2**60 + offset, True), **fields}))


@lru_cache(maxsize=256)
def _meet(a: _Layout, b: _Layout, distance: int) -> bool:
    try:
        return bool(np.shares_memory(a.at(0), b.at(distance), _MOST_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


@lru_cache(maxsize=256)
def _overlaps_itself(x: _Layout) -> bool:
    """If two elements meet, so do the first slice and the others, on the first axis where they differ."""
    for axis, side in enumerate(x.shape):
        first, rest = (
            _Layout((n, *x.shape[axis + 1 :]), x.strides[axis:], x.itemsize) for n in (1, side - 1)
        )
        if _meet(first, rest, x.strides[axis]):
            return True
    return False
