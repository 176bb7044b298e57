"""Links generated host code into a library that this process can load."""

import atexit
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from tvm_ffi.libinfo import find_libtvm_ffi


def link(host_code: bytes, runtime: Sequence[Path]) -> Path:
    """`runtime` holds the objects or libraries that answer the host code's calls to CUDA."""
    folder = Path(tempfile.mkdtemp(dir=_workspace()))
    (folder / "host.o").write_bytes(host_code)
    inputs = [*runtime, Path(find_libtvm_ffi())]
    search_paths = [f"-Wl,-rpath,{path.parent}" for path in inputs if path.suffix == ".so"]
    _cc("-shared", "-o", folder / "kernel.so", folder / "host.o", *inputs, *search_paths)
    return folder / "kernel.so"


def compile_c(source: Path) -> Path:
    target = Path(tempfile.mkdtemp(dir=_workspace())) / f"{source.stem}.o"
    _cc("-c", "-fPIC", "-fvisibility=hidden", "-o", target, source)
    return target


@cache
def _workspace() -> Path:
    folder, owner = Path(tempfile.mkdtemp(prefix="warploom-")), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # a forked child that exits must leave its parent's files alone
            shutil.rmtree(folder, ignore_errors=True)

    return folder


def _cc(*arguments: str | Path) -> None:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    if shutil.which(compiler[0]) is None:
        raise RuntimeError(
            f"warploom links its kernels with a C compiler, and found no `{compiler[0]}`: "
            "install gcc or clang, or set CC"
        )
    result = subprocess.run([*compiler, *map(str, arguments)], capture_output=True, text=True, check=False)
    if result.returncode:
        raise RuntimeError(f"`{compiler[0]}` failed to link a kernel:\n{result.stderr}")
