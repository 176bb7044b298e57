"""Where kernels run: the tensors' own GPU, or the emulated one of an `emulate` block."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from warploom.kernels.chips import CHIPS
from warploom.kernels.spec import KernelSpec
from warploom.store import bundle

if TYPE_CHECKING:
    from warploom.emulator import Device
    from warploom.native.binary import Binary

_ARCHITECTURES = {chip.capability: arch for arch, chip in CHIPS.items()}
ARCHITECTURES = tuple(_ARCHITECTURES.values())


class Target(NamedTuple):
    arch: str
    sm_count: int
    function: Callable[[KernelSpec], Callable[..., None]]
    strict: bool = False  # a fall to the reference path is an error


_emulated: ContextVar[Target | None] = ContextVar("warploom emulated target", default=None)


def target_of(tensor: Tensor) -> Target | None:
    """None if the tensor's device has no kernels."""
    if tensor.is_cuda:
        return target_of_gpu(tensor.get_device())
    return _emulated.get() if tensor.is_cpu else None


def compiled(spec: KernelSpec) -> "Binary":
    if active := bundle.active():
        return active.read(spec)
    from warploom.store import cache as kernel_cache  # the reference path does without it

    return kernel_cache.get(spec)


def gpus() -> dict[int, Target]:
    """Those of this machine that have kernels, by index."""
    # A driver that is too old for torch still lets it count the GPUs.
    indices = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    return {index: target for index in indices if (target := target_of_gpu(index))}


@cache
def target_of_gpu(index: int) -> Target | None:
    properties = torch.cuda.get_device_properties(index)
    arch = None if torch.version.hip else _ARCHITECTURES.get((properties.major, properties.minor))
    return None if arch is None else Target(arch, properties.multi_processor_count, _gpu_function)


@cache
def _gpu_function(spec: KernelSpec) -> Callable[..., None]:
    from warploom.native import gpu

    return gpu.load(compiled(spec), spec.name)


@contextmanager
def emulate(
    arch: str,
    *,
    seed: int = 0,
    schedule: str = "random",
    sm_count: int = 2,
    deterministic: bool = False,
    trace: bool = False,
) -> Iterator["Device"]:
    """Run the kernels for `arch` on CPU tensors, under a sanitizer. `device.launches` records what ran.

    `seed` picks the order of the warps. Copies and MMAs finish by `schedule`: at "random" times, "early"
    (at once) or "late" (when nothing else can go on). A call that no kernel takes is an error.
    With `deterministic`, so is a floating-point sum whose order the schedule decides.
    With `trace`, one cluster runs at a time, and each launch keeps what the cycle model needs.
    """
    from warploom.emulator import Device

    if arch not in ARCHITECTURES:
        raise ValueError(f"arch must be one of {ARCHITECTURES}, not {arch!r}")
    device = Device(
        arch, seed=seed, schedule=schedule, sm_count=sm_count, deterministic=deterministic, trace=trace
    )
    token = _emulated.set(
        Target(arch, device.sm_count, lambda spec: partial(device.call, compiled(spec)), True)
    )
    try:
        yield device
    finally:
        _emulated.reset(token)
