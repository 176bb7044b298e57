"""The calls that the GPU benchmark times."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from warploom.harness.workload import Operands, Workload

SUITES = "dense", "gqa", "window", "ragged", "decode", "fp8"
TOKENS, WIDTH = 32768, 2048  # in a batch, and of all heads together


class Point(NamedTuple):
    """A length on one curve of the plot."""

    suite: str
    dim: int
    length: int  # of the keys; if ragged, of the longest sequence
    causal: bool = True
    group: int = 1
    left: int | None = None
    tiny: bool = False  # to try the benchmark under the emulator

    @property
    def label(self) -> str:
        mask = "full" if not self.causal else "causal" if self.left is None else f"window {self.left}"
        return f"{self.suite}, dim {self.dim}, {mask}"

    def operands(self, device: str) -> Operands:
        heads, fp8 = self.group if self.tiny else WIDTH // self.dim, self.suite == "fp8"
        options: dict[str, Any] = {"causal": self.causal}
        if self.left is not None:
            options["window_size"] = self.left, 0
        operands = Workload(
            self._lengths(),
            (heads, heads // self.group),
            (self.dim, self.dim),
            options,
            torch.float8_e4m3fn if fp8 else torch.bfloat16,
            packed=self.suite == "ragged",
            page_size=0 if self.suite == "decode" else None,
            fp8_cache=fp8,
        ).operands(device)
        return operands._replace(options=options) if fp8 else operands  # not every peer takes descales

    def _lengths(self) -> tuple[tuple[int, int], ...]:
        batch = 1 if self.tiny else max(TOKENS // self.length, 1)
        if self.suite == "ragged":
            generator = torch.Generator().manual_seed(0)
            others = torch.randint(1, self.length, (2 * batch - 1,), generator=generator)
            return tuple((length, length) for length in (self.length, *others.tolist()))
        return ((1 if self.suite == "decode" else self.length, self.length),) * batch


def points(
    suites: list[str], dims: list[int], masks: list[str], lengths: list[int], tiny: bool
) -> Iterator[Point]:
    for suite, dim in itertools.product(suites, dims):
        make = partial(Point, suite, dim, tiny=tiny)
        if suite in ("dense", "fp8"):
            yield from (make(length, mask == "causal") for mask in masks for length in lengths)
        elif suite == "window":
            yield from (
                make(length, left=left) for left in (127, 1023) for length in lengths if tiny or left < length
            )
        elif suite == "ragged":
            yield from map(make, sorted({64, *(length for length in lengths if length <= 2048)}))
        else:
            yield from (make(length, group=4) for length in lengths)
