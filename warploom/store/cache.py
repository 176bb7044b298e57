"""From a spec to its compiled code: kept in memory and on disk, and compiled only if it is in neither."""

import hashlib
import os
import platform
import threading
import warnings
from functools import cache
from importlib import metadata
from pathlib import Path

import filelock
import platformdirs

from warploom import kernels
from warploom.kernels.spec import KernelSpec
from warploom.native import driver
from warploom.native.binary import Binary
from warploom.store import archive
from warploom.store.files import read_limited, write_atomically

OPTIONS = ("--enable-tvm-ffi", "--generate-line-info")

_FAMILIES = {"hopper", "blackwell"}  # which never import each other
_in_memory: dict[KernelSpec, Binary] = {}
_compiling = threading.Lock()  # the DSL keeps global state


def get(spec: KernelSpec) -> Binary:
    if spec not in _in_memory:
        with _compiling:
            if spec not in _in_memory:
                _in_memory[spec] = _from_disk(spec)
    return _in_memory[spec]


def folder() -> Path:
    chosen = os.environ.get("WARPLOOM_CACHE_DIR")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("warploom")


def entry_path(spec: KernelSpec) -> Path:
    key = hashlib.sha256(repr((spec, OPTIONS, _toolchain(spec.family))).encode()).hexdigest()
    return folder() / f"{spec.name}-{key[:24]}.zip"


def is_stored(spec: KernelSpec) -> bool:
    """Whether the disk has the kernel, and whole."""
    return _read(entry_path(spec)) is not None


def tools() -> dict[str, str]:
    """The versions of what compiles the kernels."""
    versions = {name: metadata.version(name) for name in ("nvidia-cutlass-dsl", "apache-tvm-ffi")}
    return {**versions, "CUDA": str(driver.flavour())}


@cache
def _toolchain(family: str) -> tuple[str, ...]:
    """All that decides the compiled code, apart from the spec and the options."""
    root, source = Path(kernels.__file__).parent, hashlib.sha256()
    for path in sorted(each.relative_to(root) for each in root.rglob("*.py")):
        if path.parts[0] not in _FAMILIES - {family}:
            source.update(str(path).encode() + b"\0" + (root / path).read_bytes())
    settings = sorted(f"{name}={value}" for name, value in os.environ.items() if name.startswith("CUTE_DSL_"))
    return (source.hexdigest(), platform.machine(), *tools().values(), *settings)


def _from_disk(spec: KernelSpec) -> Binary:
    path = entry_path(spec)
    if binary := _read(path):
        return binary
    lock = filelock.FileLock(path.with_suffix(".lock"))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except OSError as error:
        _warn_unwritable(error)
        return _compile(spec)
    try:
        # Another process may have built it while this one waited.
        if (binary := _read(path)) is None:
            binary = _compile(spec)
            _write(path, binary)
        return binary
    finally:
        lock.release()


def _compile(spec: KernelSpec) -> Binary:
    from warploom.kernels import compiler  # loads the DSL, which a warm cache does without

    return compiler.compile_spec(spec, OPTIONS)


def _read(path: Path) -> Binary | None:
    """None if the entry is missing or damaged."""
    try:
        return archive.unpack(read_limited(path, archive.MOST_BYTES))
    except (OSError, ValueError):
        return None


def _write(path: Path, binary: Binary) -> None:
    try:
        write_atomically(path, archive.pack(binary), path.with_suffix(".partial"))
    except OSError as error:
        _warn_unwritable(error)


def _warn_unwritable(error: OSError) -> None:
    message = (
        f"warploom cannot write its kernel cache in {folder()} ({error.strerror}): set WARPLOOM_CACHE_DIR"
    )
    warnings.warn(message, RuntimeWarning, stacklevel=2)
