"""From a spec to its compiled code: kept in memory and on disk, and compiled only if it is in neither."""

import hashlib
import os
import platform
import threading
import warnings
import zipfile
import zlib
from functools import cache
from importlib import metadata
from pathlib import Path

import filelock
import platformdirs

from warploom.kernels.spec import KernelSpec
from warploom.native.binary import Binary

OPTIONS = ("--enable-tvm-ffi", "--divmod-semantics=python", "--generate-line-info")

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


@cache
def _toolchain(family: str) -> tuple[str, ...]:
    """All that decides the compiled code, apart from the spec and the options."""
    root = Path(__file__).parent
    source = hashlib.sha256()
    for path in sorted(path for part in (".", "common", family) for path in (root / part).glob("*.py")):
        source.update(str(path.relative_to(root)).encode() + b"\0" + path.read_bytes())
    settings = sorted(f"{name}={value}" for name, value in os.environ.items() if name.startswith("CUTE_DSL_"))
    versions = map(metadata.version, ("nvidia-cutlass-dsl", "apache-tvm-ffi"))
    return (source.hexdigest(), platform.machine(), *versions, *settings)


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
    """None if the entry is missing or damaged: each member of a zip file has a checksum."""
    try:
        with zipfile.ZipFile(path) as entry:
            return Binary(entry.read("host.o"), entry.read("device.ptx").decode(), entry.read("device.cubin"))
    except (OSError, EOFError, KeyError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error):
        return None


def _write(path: Path, binary: Binary) -> None:
    partial = path.with_suffix(".partial")  # the lock is held, so one name is enough
    try:
        with zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED) as entry:
            entry.writestr("host.o", binary.host_code)
            entry.writestr("device.ptx", binary.ptx)
            entry.writestr("device.cubin", binary.cubin)
        partial.replace(path)
    except OSError as error:
        _warn_unwritable(error)


def _warn_unwritable(error: OSError) -> None:
    message = (
        f"warploom cannot write its kernel cache in {folder()} ({error.strerror}): set WARPLOOM_CACHE_DIR"
    )
    warnings.warn(message, RuntimeWarning, stacklevel=2)
