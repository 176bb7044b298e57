"""Where a test's kernels run: on a GPU of their architecture, or under the emulator and its sanitizer."""

import faulthandler
import os
import sys
from contextlib import contextmanager
from unittest import mock

import torch

import warploom
from warploom.interface import dispatch, targets

_HANG_SECONDS = 300
_empty = torch.empty


def _poisoned_empty(*args, **kwargs):
    """All bits are set: NaN in a float, and -1 in an int."""
    tensor = _empty(*args, **kwargs)
    tensor.untyped_storage().fill_(255)
    return tensor


class Machine:
    def __init__(self, arch, device="cpu"):
        self.arch, self.device = arch, torch.device(device)
        self.specs = []  # of the kernels that the last `running` block called
        self.launches = []  # the emulator's record of that block

    @classmethod
    def best(cls, arch):
        for index in range(torch.cuda.device_count()):
            target = targets.target_of(torch.zeros(1, device=f"cuda:{index}"))
            if target and target.arch == arch:
                return cls(arch, f"cuda:{index}")
        return cls(arch)

    def put(self, value):
        return value.to(self.device) if torch.is_tensor(value) else value

    @contextmanager
    def running(self, schedule="random", seed=0, sm_count=None, launches=True):
        """Calls in the block must reach kernels, and find NaN in all that they allocate.

        A small `sm_count` gives each CTA several tiles, on a GPU too. Only the emulator has schedules.
        """
        self.specs = []

        def target_of(tensor):
            target = targets.target_of(tensor)

            def function(spec):
                self.specs.append(spec)
                return target.function(spec)

            return target._replace(function=function, sm_count=sm_count or target.sm_count)

        with (
            self._on_gpu() if self.device.type == "cuda" else self._emulated(schedule, seed, sm_count or 2),
            mock.patch.object(dispatch, "target_of", target_of),
            mock.patch.object(torch, "empty", _poisoned_empty),
        ):
            yield
        assert bool(self.specs) == launches

    @contextmanager
    def _on_gpu(self):
        # A kernel that hangs cannot be interrupted, so the process has to end.
        faulthandler.dump_traceback_later(_HANG_SECONDS, exit=True, file=sys.__stderr__)
        try:
            with mock.patch.dict(os.environ, WARPLOOM_STRICT="1"):
                yield
            torch.cuda.synchronize(self.device)
        finally:
            faulthandler.cancel_dump_traceback_later()

    @contextmanager
    def _emulated(self, schedule, seed, sm_count):
        with warploom.emulate(self.arch, schedule=schedule, seed=seed, sm_count=sm_count) as device:
            self.launches = device.launches
            yield
        assert len(self.launches) >= len(self.specs)
        assert not any(launch.warnings for launch in self.launches)
