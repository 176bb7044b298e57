"""A folder of compiled kernels that takes the compiler's place. docs/deployment.md gives its format.

The cache is keyed on the kernels' source, so it goes stale at every release. A bundle does not: it serves
any release that calls kernels in the way that it recorded.
"""

import hashlib
import io
import json
import os
import platform
import zipfile
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from warploom.kernels.spec import Config, KernelSpec
from warploom.native.binary import Binary

FORMAT = 1  # of the files. A release must still read every earlier one.
# Raise this whenever launch.py would hand an existing spec's kernel other arguments, or buffers of other
# sizes. A spec field that is new, and off by default, needs no change.
CONVENTION = 1
MANIFEST = "bundle.json"
_ANY_CONFIG = Config(0, 0, 0)


class Entry(NamedTuple):
    spec: KernelSpec
    file: str
    sha256: str


class Bundle:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            self.manifest: dict[str, Any] = json.loads((folder / MANIFEST).read_bytes())
            self._check_versions()
            known = ((_read_spec(each["spec"]), each) for each in self.manifest["kernels"])
            entries = [Entry(spec, each["file"], each["sha256"]) for spec, each in known if spec]
        except OSError as error:
            raise RuntimeError(f"{folder} is no bundle: cannot read {MANIFEST} ({error.strerror})") from None
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise self._unusable(f"has a damaged {MANIFEST} ({error!r})") from None
        self.entries = {_task(entry.spec): entry for entry in entries}
        self._binaries: dict[KernelSpec, Binary] = {}

    def find(self, spec: KernelSpec) -> KernelSpec | None:
        """The bundle's kernel for the same job. Its tiles may be another release's, or suit other lengths."""
        entry = self.entries.get(_task(spec)) or self.entries.get(_task(spec._replace(short=not spec.short)))
        return entry.spec if entry else None

    def read(self, spec: KernelSpec) -> Binary:
        if self.find(spec) != spec:
            raise RuntimeError(
                f"the bundle {self.folder} has no kernel {spec.name}: add it with `warploom precompile`, "
                "or unset WARPLOOM_BUNDLE to compile on demand"
            )
        if spec not in self._binaries:
            self._binaries[spec] = self._load(self.entries[_task(spec)])
        return self._binaries[spec]

    def _load(self, entry: Entry) -> Binary:
        try:
            content = (self.folder / entry.file).read_bytes()
        except OSError as error:
            raise self._unusable(f"has lost {entry.file} ({error.strerror})") from None
        if hashlib.sha256(content).hexdigest() != entry.sha256:
            raise self._unusable(f"has a damaged {entry.file}")
        with zipfile.ZipFile(io.BytesIO(content)) as parts:
            return Binary(parts.read("host.o"), parts.read("device.ptx").decode(), parts.read("device.cubin"))

    def _check_versions(self) -> None:
        manifest = self.manifest
        if manifest["format"] > FORMAT:
            raise self._unusable(f"has format {manifest['format']}, and this release reads up to {FORMAT}")
        if manifest["convention"] != CONVENTION:
            raise self._unusable(
                f"has kernels that take their arguments by convention {manifest['convention']}, "
                f"and this release passes them by convention {CONVENTION}"
            )
        if manifest["machine"] != platform.machine():
            raise self._unusable(f"has host code for {manifest['machine']}, not for {platform.machine()}")

    def _unusable(self, why: str) -> RuntimeError:
        return RuntimeError(f"the bundle {self.folder} {why}: build a new one with `warploom precompile`")


@cache
def active() -> Bundle | None:
    """The bundle that WARPLOOM_BUNDLE names, opened once for the process."""
    chosen = os.environ.get("WARPLOOM_BUNDLE")
    return Bundle(Path(chosen).expanduser().absolute()) if chosen else None


def add(folder: Path, binaries: Mapping[KernelSpec, Binary], built_with: Mapping[str, str]) -> None:
    """Make or extend a bundle. A reader sees it as it was before or after, even if the writer is killed."""
    import filelock  # only a writer needs it

    folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder / "bundle.lock"):
        earlier = Bundle(folder).manifest["kernels"] if (folder / MANIFEST).exists() else []
        replaced = set(map(_task, binaries))
        kernels = [
            each for each in earlier if not (spec := _read_spec(each["spec"])) or _task(spec) not in replaced
        ]
        for spec, binary in binaries.items():
            content = _zipped(binary)
            digest = hashlib.sha256(content).hexdigest()
            file = f"{spec.name}-{digest[:12]}.zip"
            _replace(folder / file, content)
            fields = {**spec._asdict(), "config": spec.config._asdict()}
            kernels.append({"spec": fields, "file": file, "sha256": digest, "built_with": dict(built_with)})
        manifest = {"format": FORMAT, "convention": CONVENTION, "machine": platform.machine()}
        _replace(folder / MANIFEST, json.dumps({**manifest, "kernels": kernels}, indent=1).encode())


def _task(spec: KernelSpec) -> KernelSpec:
    return spec._replace(config=_ANY_CONFIG)


def _read_spec(fields: dict[str, Any]) -> KernelSpec | None:
    """Fields that an earlier release lacked take their defaults. None if it uses a later release's."""
    spec, config = _known(fields, KernelSpec._fields), _known(fields["config"], Config._fields)
    return None if spec is None or config is None else KernelSpec(**{**spec, "config": Config(**config)})


def _known(fields: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any] | None:
    if any(value for name, value in fields.items() if name not in names):
        return None
    return {name: value for name, value in fields.items() if name in names}


def _zipped(binary: Binary) -> bytes:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as parts:
        for name, part in (
            ("host.o", binary.host_code),
            ("device.ptx", binary.ptx),
            ("device.cubin", binary.cubin),
        ):
            parts.writestr(zipfile.ZipInfo(name), part, zipfile.ZIP_DEFLATED)  # undated, so that it repeats
    return content.getvalue()


def _replace(path: Path, content: bytes) -> None:
    partial = path.with_suffix(".partial")  # the lock is held, so one name is enough
    partial.write_bytes(content)
    partial.replace(path)
