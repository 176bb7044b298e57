"""A compiled function as a zip file: the form that it has in the cache and in a bundle."""

import io
import zipfile
import zlib

from warploom.native.binary import Binary

MOST_BYTES = 64 * 2**20  # of the file, and of each part. A kernel's parts have less than 2 MiB.
_PARTS = "host.o", "device.ptx", "device.cubin"


def pack(binary: Binary) -> bytes:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, part in zip(_PARTS, (binary.host_code, binary.ptx.encode(), binary.cubin), strict=True):
            archive.writestr(zipfile.ZipInfo(name), part, zipfile.ZIP_DEFLATED)  # undated, so that it repeats
    return content.getvalue()


def unpack(content: bytes) -> Binary:
    """Any damage is a ValueError, since each part has a checksum."""
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            if any(each.file_size > MOST_BYTES for each in archive.infolist()):
                raise ValueError(f"a part is larger than the limit of {MOST_BYTES // 2**20} MiB")
            host_code, ptx, cubin = map(archive.read, _PARTS)
    except (OSError, EOFError, KeyError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(str(error)) from None
    return Binary(host_code, ptx.decode(), cubin)
