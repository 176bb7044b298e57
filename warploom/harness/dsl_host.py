"""Lets another library that is written in the DSL, such as FlashAttention-4, be called with no GPU.

It patches torch and the DSL for good, so it needs a process of its own.
"""

import importlib
import os
import time
import types
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from warploom.emulator.runtime import as_device_tensor
from warploom.native.binary import Binary

_GPU_ALIGNMENT = 512


def aligned(tensor: Tensor) -> Tensor:
    """A copy that is aligned like a GPU's allocation. The CPU's allocator gives 64 bytes."""
    if tensor.is_meta:
        return tensor
    size = tensor.untyped_storage().nbytes() // tensor.itemsize
    buffer = tensor.new_empty(size + _GPU_ALIGNMENT)
    skip = -buffer.data_ptr() % _GPU_ALIGNMENT // tensor.itemsize
    return buffer.as_strided(tensor.shape, tensor.stride(), skip).detach().copy_(tensor)


def align_allocations() -> None:
    """For a library whose kernels will really run."""

    def allocate(factory: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        return aligned(factory(*args, **kwargs))

    for name in ("empty", "empty_like", "zeros", "zeros_like"):
        setattr(torch, name, partial(allocate, getattr(torch, name)))


class Host:
    """Makes the library believe in a GPU. Each call of a compiled function goes to `call` instead."""

    def __init__(self, arch: str, folder: Path, sm_count: int, call: Callable[..., None]) -> None:
        os.environ["FLASH_ATTENTION_ARCH"] = arch.replace("sm", "sm_")
        os.environ["CUTE_DSL_ARCH"] = arch.replace("sm", "sm_") + "a"
        os.environ["FLASH_ATTENTION_NUM_SMS"] = str(sm_count)
        import cutlass  # only now, since it reads the environment
        from cutlass import cute

        self.sm_count, self.compile_seconds = sm_count, 0.0
        self._folder, self._call = folder, call
        self._compile, from_dlpack = cute.compile, cute.runtime.from_dlpack
        cute.compile = self._compiled
        cute.runtime.from_dlpack = lambda x, *args, **kwargs: from_dlpack(
            as_device_tensor(x)[0], *args, **kwargs
        )
        hardware = importlib.import_module("cutlass.utils.hardware_info")
        cutlass.utils.HardwareInfo = vars(hardware)["HardwareInfo"] = lambda *_, **__: types.SimpleNamespace(
            get_max_active_clusters=lambda cluster_size, **_: self.sm_count // cluster_size,
            get_device_multiprocessor_count=lambda: self.sm_count,
        )
        torch.Tensor.is_cuda = property(lambda _: True)  # type: ignore[assignment]

    def _compiled(self, *args: Any, options: str = "", **kwargs: Any) -> Callable[..., None]:
        from warploom.kernels.compiler import export

        keep = f"--keep-ptx --keep-cubin --generate-line-info --dump-dir {self._folder}"
        start = time.process_time()
        binary: Binary = export(self._compile(*args, options=f"{options} {keep}", **kwargs), self._folder)
        self.compile_seconds += time.process_time() - start
        return partial(self._call, binary)
