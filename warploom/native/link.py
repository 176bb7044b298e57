"""Links generated host code, and loads it into this process."""

import ctypes
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import tvm_ffi
from tvm_ffi.libinfo import find_libtvm_ffi

from warploom.native.binary import ENTRY

_CLOSE_ON_EXEC = 1


class Loaded(NamedTuple):
    entry: Callable[..., None]
    symbols: ctypes.CDLL


def load(host_code: bytes, runtime: Path) -> Loaded:
    """`runtime` is the library, or the C source, that answers the host code's calls to CUDA."""
    with tempfile.TemporaryDirectory(prefix="warploom-") as name:
        folder, inputs = Path(name), [runtime, Path(find_libtvm_ffi())]
        (folder / "host.o").write_bytes(host_code)
        flags = [f"-Wl,-rpath,{path.parent}" for path in inputs if path.suffix == ".so"]
        flags += "-shared", "-fPIC", "-fvisibility=hidden"
        _cc("-o", folder / "linked.so", folder / "host.o", *inputs, *flags)
        # The library is mapped from memory, since clusters often mount the temporary folder noexec.
        with os.fdopen(ctypes.CDLL(None).memfd_create(b"warploom", _CLOSE_ON_EXEC), "wb") as memory:
            memory.write((folder / "linked.so").read_bytes())
            memory.flush()
            library = folder / "kernel.so"  # tvm-ffi goes by the suffix
            library.symlink_to(f"/proc/self/fd/{memory.fileno()}")
            return Loaded(tvm_ffi.load_module(str(library))[ENTRY], ctypes.CDLL(str(library)))


def c_compiler() -> list[str]:
    """The command, with any flags that CC holds."""
    try:
        name, *flags = shlex.split(os.environ.get("CC", "")) or ["cc"]
    except ValueError as error:
        raise RuntimeError(f"CC is {os.environ['CC']!r}, which is no command: {error}") from None
    if (path := shutil.which(name)) is None:
        raise RuntimeError(
            f"warploom links its kernels with a C compiler, and found no `{name}`: install gcc or clang "
            "(on Debian and Ubuntu, `apt-get install gcc libc6-dev`), or set CC"
        )
    return [path, *flags]


def working_compiler() -> list[str]:
    """The command, once it has linked an empty library. Slim images often have gcc without the C library."""
    compiler = c_compiler()
    with tempfile.TemporaryDirectory(prefix="warploom-") as folder:
        try:
            _cc("-shared", "-o", Path(folder, "empty.so"), "-x", "c", os.devnull)
        except RuntimeError as error:
            cause = " ".join(str(error).splitlines()[1:2])
            remedy = "install the C library's development files, such as libc6-dev, or set CC"
            raise RuntimeError(f"`{compiler[0]}` cannot link a library ({cause}): {remedy}") from None
    return compiler


def _cc(*arguments: str | Path) -> None:
    compiler = c_compiler()
    result = subprocess.run([*compiler, *map(str, arguments)], capture_output=True, text=True, check=False)
    if result.returncode:
        raise RuntimeError(f"`{compiler[0]}` failed to link a kernel:\n{result.stderr}")
