"""A folder of compiled kernels that takes the compiler's place. docs/deployment.md gives its format.

The cache is keyed on the kernels' source, so it goes stale at every release. A bundle does not: it serves
any release that calls kernels in the way that it recorded.
"""

import hashlib
import itertools
import json
import os
import platform
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from warploom.kernels import tuning
from warploom.kernels.spec import NO_CONFIG, REVISION, Config, KernelSpec
from warploom.native.binary import Binary
from warploom.store import archive
from warploom.store.files import read_limited, write_atomically

FORMAT = 1  # of the files. A release must still read every earlier one.
# Of the calls. It stays as long as each kernel is called as its spec's revision expects.
CONVENTION = 1
MANIFEST = "bundle.json"
MOST_MANIFEST_BYTES = 32 * 2**20  # about 40,000 kernels


class Entry(NamedTuple):
    spec: KernelSpec
    file: str
    sha256: str


class Bundle:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            self.manifest: dict[str, Any] = json.loads(read_limited(folder / MANIFEST, MOST_MANIFEST_BYTES))
            self._check_versions()
            known = ((_read_spec(each["spec"]), each) for each in self.manifest["kernels"])
            entries = [Entry(spec, str(each["file"]), each["sha256"]) for spec, each in known if spec]
            self.entries = {entry.spec: entry for entry in entries}
            self.built_with = sorted(
                {
                    f"{a} {b}"
                    for each in self.manifest["kernels"]
                    for a, b in each.get("built_with", {}).items()
                }
            )
        except OSError as error:
            raise RuntimeError(f"{folder} is no bundle: cannot read {MANIFEST} ({error.strerror})") from None
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise self._unusable(f"has a damaged {MANIFEST} ({error!r})") from None
        self._by_task: dict[KernelSpec, list[KernelSpec]] = {}
        for spec in reversed(self.entries):  # the last one listed is the one that calls get
            self._by_task.setdefault(_task(spec), []).append(spec)
        self._binaries: dict[KernelSpec, Binary] = {}

    def alternatives(self, spec: KernelSpec) -> list[KernelSpec]:
        """The bundle's kernels for the same job, best first. They may suit other lengths, dims or groups."""
        return next(self._groups(spec), [])

    def find(self, spec: KernelSpec, config: Config | None = None) -> KernelSpec | None:
        """The kernel that a call gets, if it asks for a config or not."""
        kernels = itertools.chain.from_iterable(self._groups(spec))
        return next((each for each in kernels if config in (None, each.config)), None)

    def _groups(self, spec: KernelSpec) -> Iterator[list[KernelSpec]]:
        packs = (spec.pack,) if spec.serving else dict.fromkeys((spec.pack, 1))
        paddings = spec, tuning.widened(spec)
        for short, padded, pack in itertools.product((spec.short, not spec.short), paddings, packs):
            if group := self._by_task.get(_task(padded._replace(short=short, pack=pack))):
                yield group

    def read(self, spec: KernelSpec) -> Binary:
        if spec not in self.entries:
            raise RuntimeError(
                f"the bundle {self.folder} has no kernel {spec.name}: add it with `warploom precompile`, "
                "or unset WARPLOOM_BUNDLE to compile on demand"
            )
        if spec not in self._binaries:
            self._binaries[spec] = self._load(self.entries[spec])
        return self._binaries[spec]

    @property
    def passed_over(self) -> int:
        """How many kernels are from a later release."""
        return sum(_read_spec(each["spec"]) is None for each in self.manifest["kernels"])

    def faults(self) -> list[str]:
        """A message for each kernel whose file is lost or damaged."""
        found = []
        for entry in self.entries.values():
            try:
                self._load(entry)
            except RuntimeError as error:
                found.append(str(error))
        return found

    def _load(self, entry: Entry) -> Binary:
        try:
            content = read_limited(self.folder / entry.file, archive.MOST_BYTES)
            if hashlib.sha256(content).hexdigest() != entry.sha256:
                raise ValueError("its checksum differs")
            return archive.unpack(content)
        except FileNotFoundError:
            raise self._unusable(f"has lost {entry.file}") from None
        except OSError as error:
            raise self._unusable(f"has an unreadable {entry.file} ({error.strerror})") from None
        except ValueError as error:
            raise self._unusable(f"has a damaged {entry.file} ({error})") from None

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
    """Make or extend a bundle. A reader sees it as it was before or after, even if the writer is killed.

    The kernels replace those that it had for the same jobs. Of several for one job, calls get the first.
    """
    import filelock  # only a writer needs it

    folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder / "bundle.lock"):
        earlier = Bundle(folder).manifest["kernels"] if (folder / MANIFEST).exists() else []
        replaced = set(map(_task, binaries))
        kernels = [
            each for each in earlier if not (spec := _read_spec(each["spec"])) or _task(spec) not in replaced
        ]
        for spec, binary in reversed(list(binaries.items())):
            content = archive.pack(binary)
            digest = hashlib.sha256(content).hexdigest()
            file = f"{spec.name}-{digest[:12]}.zip"
            write_atomically(folder / file, content)
            fields = {**spec._asdict(), "config": spec.config._asdict()}
            kernels.append({"spec": fields, "file": file, "sha256": digest, "built_with": dict(built_with)})
        manifest = {"format": FORMAT, "convention": CONVENTION, "machine": platform.machine()}
        write_atomically(folder / MANIFEST, json.dumps({**manifest, "kernels": kernels}, indent=1).encode())


def _task(spec: KernelSpec) -> KernelSpec:
    return spec._replace(config=NO_CONFIG, revision=REVISION)


def _read_spec(fields: dict[str, Any]) -> KernelSpec | None:
    """Fields that an earlier release lacked take their defaults. None if it is a later release's kernel."""
    spec = _known({"revision": 0, **fields}, KernelSpec._fields)
    config = _known(fields["config"], Config._fields)
    if spec is None or config is None or spec["revision"] > REVISION:
        return None
    return KernelSpec(**{**spec, "config": Config(**config)})


def _known(fields: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any] | None:
    if any(value for name, value in fields.items() if name not in names):
        return None
    return {name: value for name, value in fields.items() if name in names}
