"""The CUDA driver, and the flavour of the DSL that goes with it.

The DSL is built once for CUDA 12 and once for CUDA 13. Each flavour makes its own cubins and has its own
runtime library. A driver runs those of its own major version, and of earlier ones.
"""

import ctypes
import importlib.util
from functools import cache
from pathlib import Path

_FIRST_DRIVERS = {12: 525, 13: 580}  # the release that brought each major version of CUDA


@cache
def version() -> tuple[int, int] | None:
    """The newest CUDA that the driver supports, or None if there is no driver. It makes no context."""
    number = ctypes.c_int()
    try:
        failed = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(number))
    except (OSError, AttributeError):
        return None
    return None if failed else (number.value // 1000, number.value % 1000 // 10)


def runs(major: int) -> bool:
    """Whether the driver runs code made for this major version of CUDA. Without one, nothing is ruled out."""
    found = version()
    return found is None or found[0] >= major


def too_old(major: int, what: str) -> str:
    release = f"release {_FIRST_DRIVERS[major]} or later" if major in _FIRST_DRIVERS else "its newest release"
    return (
        f"the NVIDIA driver supports CUDA {'.'.join(map(str, version() or ()))}, and {what} needs CUDA "
        f"{major}: update the driver to {release}"
    )


def flavour() -> int:
    """The newest installed one that the driver runs, which is how the DSL chooses too."""
    installed = _runtime_libraries()
    if not installed:
        raise RuntimeError("the DSL's runtime library is missing: pip install 'nvidia-cutlass-dsl[cu13]'")
    if not runs(min(installed)):
        raise RuntimeError(too_old(min(installed), "the DSL's runtime"))
    return max(filter(runs, installed))


def runtime_library() -> Path:
    return _runtime_libraries()[flavour()]


@cache
def _runtime_libraries() -> dict[int, Path]:
    package = importlib.util.find_spec("nvidia_cutlass_dsl")
    folders = package.submodule_search_locations or [] if package else []
    paths = (path for folder in folders for path in Path(folder).glob("cu[0-9]*/lib/libcute_dsl_runtime.so"))
    return {int(path.parts[-3].removeprefix("cu")): path for path in paths}
