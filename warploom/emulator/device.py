"""An emulated GPU: it takes compiled kernels and CPU tensors, and keeps a record of its launches."""

import operator
import random
from typing import Any

from warploom.emulator import program, runtime
from warploom.emulator.errors import LaunchError
from warploom.emulator.grid import Extent, Grid, Settings
from warploom.emulator.launch import Launch
from warploom.emulator.queues import SCHEDULES
from warploom.native.binary import Binary

ARCHITECTURES = ("sm90", "sm100", "sm103")


class Device:
    def __init__(
        self,
        arch: str,
        *,
        seed: int = 0,
        schedule: str = "random",
        sm_count: int = 2,
        allow_warnings: bool = False,
        deterministic: bool = False,
        trace: bool = False,
    ) -> None:
        if arch not in ARCHITECTURES:
            raise ValueError(f"arch must be one of {ARCHITECTURES}, not {arch!r}")
        if schedule not in SCHEDULES:
            raise ValueError(f"schedule must be one of {SCHEDULES}, not {schedule!r}")
        for name, value in ("seed", seed), ("sm_count", sm_count):
            if not hasattr(value, "__index__"):
                raise TypeError(f"{name} must be an int, not {value!r}")
        if sm_count < 1:
            raise ValueError(f"sm_count must be at least 1, not {sm_count}")
        self.arch, self.sm_count = arch, operator.index(sm_count)
        self.launches: list[Launch] = []
        self._settings = Settings(
            random.Random(operator.index(seed)), schedule, self.sm_count, allow_warnings, deterministic, trace
        )
        self._last_written: list[Extent] = []

    def call(self, binary: Binary, *arguments: Any) -> None:
        """Call a compiled function as on a GPU. It takes CPU tensors, and may touch nothing else."""
        extents: list[Extent] = []
        converted = [_to_device(argument, extents) for argument in arguments]
        for request in runtime.catch_launches(binary, program.load(binary.ptx), converted):
            self.run(*request, extents)

    def run(self, launch: Launch, code: program.Program, parameters: bytes, tensors: list[Extent]) -> None:
        """Run one kernel, without host code."""
        target = code.kernel.target
        if target.rstrip("a").replace("_", "") != self.arch:
            raise LaunchError(f"a kernel compiled for {target} cannot run on {self.arch}")
        self.launches.append(launch)
        self._last_written = Grid(launch, code, parameters, tensors, self._settings).run(self._last_written)


def _to_device(argument: Any, extents: list[Extent]) -> Any:
    if isinstance(argument, tuple | list):
        return tuple(_to_device(item, extents) for item in argument)
    if not hasattr(argument, "__dlpack__"):
        return argument
    tensor, extent = runtime.as_device_tensor(argument)
    extents.append(extent)
    return tensor
