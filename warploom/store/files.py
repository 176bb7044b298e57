"""Reads and writes whole files."""

import errno
import os
import shutil
from pathlib import Path


def write_atomically(path: Path, content: bytes, partial: Path | None = None) -> None:
    """A reader sees the file as it was before or after, even if the writer is killed or the disk is full.

    A link is written through. Writers that hold a lock may share the name of a `partial` file, so that what
    a killed one leaves behind is cleared away by the next.
    """
    if path.exists() and not path.is_file():  # such as /dev/stdout, which must not be replaced
        path.write_bytes(content)
        return
    path = path.resolve()
    partial = partial or path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        partial.write_bytes(content)
        if path.exists():
            shutil.copymode(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read_limited(path: Path, limit: int) -> bytes:
    """A file of more than `limit` bytes is an OSError, and is not read to its end."""
    with path.open("rb") as file:
        content = file.read(limit + 1)
    if len(content) > limit:
        raise OSError(errno.EFBIG, f"it is larger than the limit of {limit / 2**20:g} MiB", str(path))
    return content
