"""The settings of a run, checked once."""

import math
import os
from dataclasses import dataclass, fields
from typing import Any

import torch

from warploom.interface.targets import ARCHITECTURES
from warploom.stress.families import MIN_DIM
from warploom.usage.checks import EDGE_LENGTHS

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}
LAYOUTS = ("blhd", "bhld")


@dataclass(frozen=True)
class Settings:
    """Each field is an argument of `run` and an option of the command."""

    device: str | None = None  # a GPU if there is one, unless emulating
    emulate: str | None = None
    dtype: str = "bfloat16"
    dim: int = 64
    heads: int = 2
    kv_heads: int | None = None
    lengths: tuple[int, ...] = EDGE_LENGTHS
    seed: int = 0
    budget: float = 0.01
    timeout: float = 120.0
    inputs: str | None = None
    layout: str = "blhd"
    causal: bool = False
    softmax_scale: float | None = None

    @classmethod
    def of(cls, given: dict[str, Any]) -> "Settings":
        """Take the forms that are natural in Python, such as a Path or a torch.dtype."""
        known = [each.name for each in fields(cls)]
        if unknown := [name for name in given if name not in known]:
            raise TypeError(f"run() has no setting {unknown[0]!r}: it has {', '.join(known)}")
        plain = dict(given)
        for name, value in given.items():
            if isinstance(value, torch.dtype | torch.device):
                plain[name] = str(value).removeprefix("torch.")
            elif isinstance(value, os.PathLike):
                plain[name] = os.fspath(value)
            elif isinstance(value, list | range):
                plain[name] = tuple(value)
        return cls(**plain)

    def __post_init__(self) -> None:
        self._require("emulate", self.emulate in (None, *ARCHITECTURES), f"one of {ARCHITECTURES}")
        self._require("dtype", self.dtype in DTYPES, f"one of {tuple(DTYPES)}")
        self._require("layout", self.layout in LAYOUTS, f"one of {LAYOUTS}")
        self._require("dim", _is_count(self.dim, MIN_DIM), f"an int of at least {MIN_DIM}")
        self._require("heads", _is_count(self.heads, 1), "a positive int")
        shared = self.kv_heads is None or (_is_count(self.kv_heads, 1) and self.heads % self.kv_heads == 0)
        self._require("kv_heads", shared, f"a divisor of heads ({self.heads})")
        counts = isinstance(self.lengths, tuple) and all(_is_count(each, 0) for each in self.lengths)
        self._require("lengths", counts and bool(self.lengths), "one or more ints that are not negative")
        self._require("seed", _is_count(self.seed, 0) and self.seed < 2**63, "an int from 0 to 2^63 - 1")
        self._require("budget", _is_between(self.budget, 0, 1), "a fraction between 0 and 1, such as 0.01")
        self._require("timeout", _is_between(self.timeout, 0, 1e6), "between 0 and a million seconds")
        scale = self.softmax_scale
        self._require("softmax_scale", scale is None or _is_between(scale, -math.inf, math.inf), "finite")
        self._require("inputs", isinstance(self.inputs, str | None), "the path of a file")
        self._check_relevance()
        self._check_device()

    @property
    def torch_device(self) -> torch.device:
        return torch.device(
            self.device or ("cuda" if torch.cuda.is_available() and not self.emulate else "cpu")
        )

    @property
    def place(self) -> str:
        if self.torch_device.type == "cuda":
            return torch.cuda.get_device_name(self.torch_device)
        path = f"emulates {self.emulate}" if self.emulate else "takes its reference path"
        return f"the CPU, where warploom {path}"

    def changed(self) -> dict[str, Any]:
        """The settings that differ from their defaults."""
        return {
            each.name: getattr(self, each.name)
            for each in fields(self)
            if getattr(self, each.name) != each.default
        }

    def _require(self, name: str, holds: bool, what: str) -> None:
        if not holds:
            raise ValueError(f"{name} must be {what}, not {getattr(self, name)!r}")

    def _check_relevance(self) -> None:
        for name in self.changed():
            if self.inputs is None and name in ("layout", "causal", "softmax_scale"):
                raise ValueError(f"{name} describes the tensors of an inputs file, and none is given")
            if self.inputs is not None and name in ("dim", "heads", "kv_heads", "lengths"):
                raise ValueError(f"{name} has no effect with inputs, whose tensors give the shapes")

    def _check_device(self) -> None:
        try:
            device = self.torch_device
        except (RuntimeError, TypeError):
            device = torch.device("meta")
        self._require("device", device.type in ("cpu", "cuda"), "cpu, cuda or cuda:N")
        if device.type == "cuda":
            self._require("device", not self.emulate, "cpu when emulating")
            gpus = torch.cuda.device_count()
            self._require("device", (device.index or 0) < gpus, f"one that torch sees (it sees {gpus} GPUs)")


def _is_count(value: object, least: int) -> bool:
    return isinstance(value, int) and value >= least


def _is_between(value: object, low: float, high: float) -> bool:
    return isinstance(value, int | float) and low < value < high
