"""Tuning tables: the user's, and the one that ships. docs/tuning.md gives the format."""

import json
import os
import warnings
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from warploom.kernels import tuning
from warploom.kernels.spec import NO_CONFIG, Config, KernelSpec
from warploom.store.files import read_limited, write_atomically
from warploom.store.table_entries import Bucket, Entry, Scope, describe, parse, spec_of

__all__ = [
    "Bucket", "Entry", "Scope", "add", "bucketing", "config_for", "describe", "faults", "find",
    "measured_within", "prepare", "read", "scoped_configs", "user_path",
]  # fmt: skip

FORMAT = 1  # a release must still read every earlier one
SHIPPED = Path(__file__).with_name("tuning.json")
MOST_BYTES = 16 * 2**20
_PRECISE_POLYNOMIAL = 8
_MOST_NAMED = 100  # of the entries that one table's warning is about


class _Table(NamedTuple):
    content: dict[str, Any]  # all of the JSON, with any remarks
    entries: dict[int, Entry]  # those in use, by their places in the list
    faults: list[str]  # why each of the others is not
    repeated: list[str]  # keys that an object has twice


class _InUse(NamedTuple):
    tables: list[tuple[Path, list[Entry]]]
    bucket_of: Callable[[int, int, int], Bucket] | None


def user_path() -> Path:
    if chosen := os.environ.get("WARPLOOM_TUNING"):
        return Path(chosen).expanduser()
    import platformdirs  # the reference path does without it

    return platformdirs.user_config_path("warploom") / "tuning.json"


def read(path: Path) -> list[Entry]:
    """The entries in use. A table that does not exist is empty, and a damaged one raises RuntimeError."""
    return list(_load(path).entries.values())


def faults(path: Path) -> list[str]:
    """A sentence for each thing in the table that has no effect."""
    table = _load(path)
    illegal = (each for each in table.entries.values() if not _is_legal(each))
    return [*table.faults, *(_illegal(path, each) for each in illegal)]


def find(entries: list[Entry], spec: KernelSpec, bucket: Bucket | None = None) -> Entry | None:
    """The narrowest entry for these calls. With no bucket, only an entry for all calls will do."""
    kernel = describe(spec)
    found = (each for each in entries if each.kernel == kernel and each.scope.holds(bucket))
    return min(found, key=lambda each: each.scope.breadth, default=None)


def measured_within(entries: list[Entry], spec: KernelSpec, scope: Scope) -> Entry | None:
    """A measured entry that some of these calls get."""
    kernels = describe(spec), describe(tuning.widened(spec))
    found = (each for each in entries if each.kernel in kernels and each.scope.overlaps(scope))
    return next((each for each in found if each.how == "measured"), None)


def _load(path: Path) -> _Table:
    repeated: list[str] = []

    def as_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(fields := dict(pairs)) < len(pairs):
            repeated.extend(key for key, count in Counter(key for key, _ in pairs).items() if count > 1)
        return fields

    try:
        data = read_limited(path, MOST_BYTES)
    except FileNotFoundError:
        meant = path.is_symlink() or (os.environ.get("WARPLOOM_TUNING") and path == user_path())
        absent = [f"there is no tuning table at {path}: check WARPLOOM_TUNING or the link"] if meant else []
        return _Table({"format": FORMAT, "entries": []}, {}, absent, [])
    except (OSError, ValueError) as error:
        raise RuntimeError(f"the tuning table {path} cannot be read: {error}") from None
    try:
        content = json.loads(data, object_pairs_hook=as_dict)
        if not (isinstance(content, dict) and isinstance(content.get("format"), int | float)):
            raise ValueError('it must be an object with a number as its "format"')
        if content["format"] > FORMAT:
            raise RuntimeError(
                f"the tuning table {path} has format {content['format']}; this release reads {FORMAT}"
            )
        if not isinstance(content.get("entries"), list):
            raise ValueError('it must have a list as its "entries"')
    except (ValueError, RecursionError) as error:
        raise RuntimeError(
            f"the tuning table {path} is damaged ({error}): repair it or move it away"
        ) from None
    entries, unused = _sift(content["entries"])
    notes = [f"has the key {json.dumps(key)} twice, and only the last counts" for key in set(repeated)]
    notes += [
        f"does not use its entry {index + 1}: {unused[index]}" for index in sorted(unused)[:_MOST_NAMED]
    ]
    notes += [f"does not use {len(unused) - _MOST_NAMED} more entries"] * (len(unused) > _MOST_NAMED)
    for name in Scope._fields:
        strays = [index + 1 for index in entries if name in content["entries"][index]][:_MOST_NAMED]
        notes += [f'takes "{name}" in its entry {each} as a remark: move it into "kernel"' for each in strays]
    return _Table(content, entries, [f"the tuning table {path} {each}" for each in notes], repeated)


def _sift(listed: list[Any]) -> tuple[dict[int, Entry], dict[int, str]]:
    """The entries in use, and why each of the others is not."""
    parsed, unused = {}, {}
    for index, fields in enumerate(listed):
        try:
            parsed[index] = parse(fields)
        except ValueError as error:
            unused[index] = str(error)
    # The first entry for a kernel counts, but one in the tuner's own spelling goes before any other.
    chosen: dict[str, int] = {}
    for index in sorted(parsed, key=lambda index: listed[index].get("kernel") != parsed[index].kernel):
        kernel = json.dumps(parsed[index].written()["kernel"])
        if (first := chosen.setdefault(kernel, index)) != index:
            unused[index] = f"entry {first + 1} is for the same kernel, {kernel}"
    return {index: entry for index, entry in parsed.items() if index not in unused}, unused


def prepare(path: Path) -> None:
    """Make sure that there is a table that `add` can add to, before a long search."""
    _rewrite(path, None)


def add(path: Path, entry: Entry) -> None:
    """It replaces only the entry for the same kernel and scope. No reader sees half a table."""
    _rewrite(path, entry)


def _rewrite(path: Path, entry: Entry | None) -> None:
    import filelock  # only a writer needs it

    path = path.resolve()  # so that writers through different links take one lock
    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{path}.lock"):
        content, entries, _, repeated = _load(path)
        if repeated:
            raise RuntimeError(
                f"the tuning table {path} has the key {json.dumps(repeated[0])} twice, "
                "and writing would lose one: rename it"
            )
        if entry is not None:
            fields, listed = entry.written(), content["entries"]
            same = (index for index, each in entries.items() if each.written()["kernel"] == fields["kernel"])
            place = next(same, None)
            if place is None:
                listed.append(fields)
            else:
                listed[place] |= fields
        elif path.exists():
            return
        if len(data := _encoded(content)) > MOST_BYTES:
            raise RuntimeError(f"the tuning table {path} would be over its limit of {MOST_BYTES} bytes")
        write_atomically(path, data)


def _encoded(content: dict[str, Any]) -> bytes:
    """With a line for each entry."""

    def text(value: Any) -> str:
        return json.dumps(value, ensure_ascii=False)

    lines = "[\n" + ",\n".join(map(text, content["entries"])) + "\n]"
    pairs = (f"{text(key)}: {lines if key == 'entries' else text(value)}" for key, value in content.items())
    return f"{{{', '.join(pairs)}}}\n".encode(errors="backslashreplace")


@cache
def _tables() -> _InUse:
    found = []
    for path in user_path(), SHIPPED:
        try:
            table = _load(path)
        except RuntimeError as error:
            warnings.warn(f"warploom goes on without it: {error}", RuntimeWarning, stacklevel=2)
            continue
        if table.faults:
            warnings.warn("\n".join(table.faults), RuntimeWarning, stacklevel=2)
        found.append((path, list(table.entries.values())))
    return _InUse(found, _bucket_function({each.scope for _, entries in found for each in entries}))


def _bucket_function(scopes: set[Scope]) -> Callable[[int, int, int], Bucket] | None:
    """A number stands for all those up to the next at which some scope begins or ends."""
    if scopes <= {Scope()}:
        return None
    lengths, groups = (
        sorted({0, *(edge for bounds in side if bounds for edge in (bounds[0], bounds[1] + 1))})
        for side in zip(*scopes, strict=True)
    )
    return lambda len_q, len_k, group: (
        lengths[bisect_right(lengths, len_q) - 1],
        lengths[bisect_right(lengths, len_k) - 1],
        groups[bisect_right(groups, group) - 1],
    )


def bucketing() -> Callable[[int, int, int], Bucket] | None:
    """From a call's two lengths and its group to one of a few buckets. None if no entry has a scope."""
    return _tables().bucket_of


def scoped_configs(spec: KernelSpec) -> list[Config]:
    """Those that only some calls of this kernel get."""
    kernels = () if spec.serving else (describe(spec), describe(tuning.widened(spec)))
    entries = (each for _, entries in _tables().tables for each in entries)
    scoped = (each.config for each in entries if each.kernel in kernels and each.scope != Scope())
    return [each for each in dict.fromkeys(scoped) if each in tuning.legal_configs(spec)]


def config_for(spec: KernelSpec, bucket: Bucket | None = None) -> Config:
    # An entry's `short` means short sequences, and not a sparse mask. Large heads have one config.
    if (spec.cells and spec.short) or spec.is_large:
        return tuning.rule(spec)
    for path, entries in _tables().tables:
        if entry := find(entries, spec, bucket) or find(entries, tuning.widened(spec), bucket):
            if entry.config in tuning.legal_configs(spec):
                return entry.config
            if not (spec.by_cells and _is_legal(entry)):  # a mask's cells rule out some tiles
                warnings.warn(_illegal(path, entry), RuntimeWarning, stacklevel=2)
    if spec.precise and (usual := _from_the_default(spec, bucket)) in tuning.legal_configs(spec):
        return usual
    return tuning.rule(spec)


def _from_the_default(spec: KernelSpec, bucket: Bucket | None) -> Config:
    """The shipped entry for the same kernel without `precise`, whose sums leave the FMA units less time."""
    entries, spec = dict(_tables().tables).get(SHIPPED, []), spec._replace(precise=False)
    config = (
        entry := find(entries, spec, bucket) or find(entries, tuning.widened(spec), bucket)
    ) and entry.config
    return config._replace(polynomial=min(config.polynomial, _PRECISE_POLYNOMIAL)) if config else NO_CONFIG


def _is_legal(entry: Entry) -> bool:
    return entry.config in tuning.legal_configs(spec_of(entry))


def _illegal(path: Path, entry: Entry) -> str:
    return f"the tuning table {path} has an illegal {entry.config} for {entry.kernel}: tune again"
