"""Loads a compiled function for a real GPU, without the DSL's compiler."""

import ctypes
import re
from collections.abc import Callable
from typing import Any

from warploom.native import driver, link
from warploom.native.binary import Binary

_CUDA_ERROR = re.compile(r"CUDA Error Code: (\d+)")
_NEEDS_A_NEWER_DRIVER = "InsufficientDriver", "RequiresNewerDriver", "InvalidKernelImage", "UnsupportedPtx"
_STICKY = "IllegalAddress", "IllegalInstruction", "MisalignedAddress", "LaunchFailure", "Assert"


def load(binary: Binary, name: str = "a kernel") -> Callable[..., None]:
    """The function takes torch tensors, and launches on their device and its current stream."""
    runtime = driver.runtime_library()
    if not driver.runs(binary.cuda):
        remedy = "or build the kernel again on this machine with `warploom precompile`"
        raise RuntimeError(f"{driver.too_old(binary.cuda, f'this build of {name}')}, {remedy}")
    entry, symbols = link.load(binary.host_code, runtime)

    def launch(*arguments: Any) -> None:
        try:
            entry(*arguments)
        except Exception as error:  # its class depends on whether the DSL has been imported
            if (found := _CUDA_ERROR.search(getattr(error, "raw_tvm_ffi_message", str(error)))) is None:
                raise
            explanation = _explained(int(found[1]), symbols)
            raise RuntimeError(f"warploom could not launch {name}: {explanation}") from error

    return launch


def _explained(code: int, symbols: ctypes.CDLL) -> str:
    symbols.cuda_dialect_get_error_name.restype = ctypes.c_char_p
    text = f"{symbols.cuda_dialect_get_error_name(code).decode()} (CUDA error {code})"
    if any(each in text for each in _NEEDS_A_NEWER_DRIVER):
        return f"{text}. Update the NVIDIA driver; `warploom info` shows its version."
    if any(each in text for each in _STICKY):
        return f"{text}. An earlier kernel may have caused it: CUDA_LAUNCH_BLOCKING=1 shows which."
    return text
