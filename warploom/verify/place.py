"""Where the kernels are verified: on a GPU, or under the emulator."""

import os
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch

import warploom
from warploom.harness import machine
from warploom.harness.machine import Fact
from warploom.interface import targets

_EMULATED_SMS = 2
_FEWEST_REAL_SMS = 8  # even the smallest slice of a GPU has more


class Place(NamedTuple):
    arch: str
    device: str  # as torch names it
    name: str
    sm_count: int

    @property
    def emulated(self) -> bool:
        return self.device == "cpu"

    @property
    def toy(self) -> bool:
        """Whether it only stands in for a GPU. Then it gets small shapes, and its times mean nothing."""
        return self.sm_count < _FEWEST_REAL_SMS

    def running(self) -> AbstractContextManager[Any]:
        """In this block, a call reaches a kernel or raises."""
        if self.emulated:
            return warploom.emulate(self.arch, sm_count=self.sm_count)
        os.environ["WARPLOOM_STRICT"] = "1"
        torch.set_float32_matmul_precision("highest")  # NVIDIA's containers turn TF32 on
        return torch.cuda.device(self.device)

    def wait(self) -> None:
        if not self.emulated:
            torch.cuda.synchronize(self.device)


def find(emulate: str | None) -> tuple[Place | None, list[Fact]]:
    """The first GPU that has kernels, or the emulated one; and what is known of the machine."""
    facts = list(machine.facts())
    if emulate:
        return Place(emulate, "cpu", f"emulated {emulate}", _EMULATED_SMS), facts
    for index, target in targets.gpus().items():
        return Place(target.arch, f"cuda:{index}", torch.cuda.get_device_name(index), target.sm_count), facts
    return None, facts
