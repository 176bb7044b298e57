"""Tuning tables: the user's, and the one that ships. docs/performance.md gives the format."""

import json
import os
import warnings
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from warploom.kernels import tuning
from warploom.kernels.spec import Config, KernelSpec

FORMAT = 1  # a release must still read every earlier one
SHIPPED = Path(__file__).with_name("tuning.json")
# What an entry says of its kernel. Flags are written only if they are set. One entry serves both dtypes.
_FIELDS = "kind", "arch", "qk_dim", "v_dim", "mask"
_FLAGS = "short", "ragged", "softcap", "alibi", "prescale", "deterministic", "precise"


class Entry(NamedTuple):
    kernel: dict[str, Any]
    config: Config
    how: str  # measured or modelled
    device: str
    length: int
    tflops: float


def describe(spec: KernelSpec) -> dict[str, Any]:
    return {name: getattr(spec, name) for name in (*_FIELDS, *_FLAGS) if getattr(spec, name)}


def user_path() -> Path:
    if chosen := os.environ.get("WARPLOOM_TUNING"):
        return Path(chosen).expanduser()
    import platformdirs  # the reference path does without it

    return platformdirs.user_config_path("warploom") / "tuning.json"


def read(path: Path) -> list[Entry]:
    """A table that does not exist is empty."""
    try:
        table = json.loads(path.read_bytes())
        if table["format"] > FORMAT:
            raise RuntimeError(
                f"the tuning table {path} has format {table['format']}; this release reads {FORMAT}"
            )
        return list(map(_entry, table["entries"]))
    except FileNotFoundError:
        return []
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise RuntimeError(
            f"the tuning table {path} is damaged ({error!r}): repair it or move it away"
        ) from None


def _entry(fields: dict[str, Any]) -> Entry:
    entry = Entry(**{**fields, "config": Config(**fields["config"])})
    if not (isinstance(entry.kernel, dict) and all(type(each) is int for each in entry.config)):
        raise TypeError(f"the entry {fields} has a value of the wrong type")
    return entry


def find(entries: list[Entry], spec: KernelSpec) -> Entry | None:
    return next((each for each in entries if each.kernel == describe(spec)), None)


def add(path: Path, entry: Entry) -> None:
    """It replaces the entry for the same kernel. A reader sees the table as it was before or after."""
    import filelock  # only a writer needs it

    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{path}.lock"):
        entries = [*(each for each in read(path) if each.kernel != entry.kernel), entry]
        lines = sorted(json.dumps({**each._asdict(), "config": each.config._asdict()}) for each in entries)
        partial = Path(f"{path}.partial")
        partial.write_text(f'{{"format": {FORMAT}, "entries": [\n' + ",\n".join(lines) + "\n]}\n")
        partial.replace(path)


@cache
def _tables() -> list[tuple[Path, list[Entry]]]:
    found = []
    for path in user_path(), SHIPPED:
        try:
            found.append((path, read(path)))
        except RuntimeError as error:
            warnings.warn(f"warploom goes on without it: {error}", RuntimeWarning, stacklevel=2)
    return found


def config_for(spec: KernelSpec) -> Config:
    for path, entries in _tables():
        if entry := find(entries, spec):
            if entry.config in tuning.legal_configs(spec):
                return entry.config
            message = f"the tuning table {path} has an illegal {entry.config} for {entry.kernel}: tune again"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
    return tuning.rule(spec)
