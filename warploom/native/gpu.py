"""Loads a compiled function for a real GPU, without the DSL's compiler."""

import importlib.util
from collections.abc import Callable
from functools import cache
from pathlib import Path

import tvm_ffi

from warploom.native import link
from warploom.native.binary import ENTRY, Binary


def load(binary: Binary) -> Callable[..., None]:
    """The function takes torch tensors, and launches on their device and its current stream."""
    library = link.link(binary.host_code, [runtime_library()])
    function: Callable[..., None] = tvm_ffi.load_module(str(library))[ENTRY]
    return function


@cache
def runtime_library() -> Path:
    package = importlib.util.find_spec("nvidia_cutlass_dsl")
    for folder in package.submodule_search_locations or [] if package else []:
        if (path := Path(folder, "cu13", "lib", "libcute_dsl_runtime.so")).exists():
            return path
    raise RuntimeError("the DSL's CUDA 13 runtime library is missing: pip install 'nvidia-cutlass-dsl[cu13]'")
