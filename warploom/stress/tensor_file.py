"""Finds the sets of q, k, v and d_out in a user's file. Names may have a prefix, such as `layer3.q`."""

import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from warploom.stress.extras import require
from warploom.stress.inputs import OPERANDS

MOST_BYTES = 16 * 2**30
MOST_ENTRIES, _MOST_LEVELS = 100_000, 32
_OPERAND = "(q|k|v|d_out|dout|do)"
_CERTAIN = re.compile(rf"(?:(.*)[./])?{_OPERAND}", re.IGNORECASE | re.DOTALL)
# `layer1_q` is an operand, and `cu_seqlens_q` is not. Only the rest of its set tells them apart.
_POSSIBLE = re.compile(rf"(?:(.*?)[-_./: ]+)?{_OPERAND}\s*", re.IGNORECASE | re.DOTALL)


class Named(NamedTuple):
    name: str
    value: object
    listed: bool = False  # it lies in a list, at some level


class Contents(NamedTuple):
    sets: dict[str, dict[str, Named]]  # by prefix, and then by operand
    unread: list[str]  # the names of all else


def read(path: Path) -> Contents:
    entries = list(islice(_flatten(path, _load(path), (), False), MOST_ENTRIES + 1))
    if len(entries) > MOST_ENTRIES:
        raise ValueError(f"inputs: {path} has over {MOST_ENTRIES} entries, which is the limit")
    groups: dict[str, dict[str, Named]] = {}
    certain, unread = set(), []
    for entry in entries:
        sure = _CERTAIN.fullmatch(entry.name)
        match = sure or (_POSSIBLE.fullmatch(entry.name) if _is_operand(entry.value) else None)
        if match is None:
            unread.append(entry.name)
            continue
        prefix, operand = match[1] or "", match[2].lower() if len(match[2]) == 1 else "d_out"
        if operand in groups.setdefault(prefix, {}):
            raise ValueError(f"inputs: {path} has two tensors for {operand}; the second is {entry.name}")
        groups[prefix][operand] = entry
        certain |= {prefix} if sure and not entry.listed else set()
    sets = {prefix: group for prefix, group in groups.items() if len(group) == len(OPERANDS)}
    for prefix in sorted(groups.keys() - sets.keys(), key=_natural_order) or ([] if sets else [""]):
        group = groups.get(prefix, {})
        if prefix in certain or not sets:
            missing = ", ".join(f"{prefix}.{name}".lstrip(".") for name in OPERANDS if name not in group)
            held = ", ".join(each.name for each in entries[:12]) + ", ..." * (len(entries) > 12)
            raise ValueError(f"inputs: {path} lacks {missing}; it holds {held or 'nothing'}")
        unread += [each.name for each in group.values()]
    return Contents({prefix: sets[prefix] for prefix in sorted(sets, key=_natural_order)}, unread)


def check_size(path: Path, size: int) -> None:
    if size > MOST_BYTES:
        raise ValueError(
            f"inputs: {path} holds {size / 2**30:.1f} GiB, and the limit is {MOST_BYTES / 2**30:g} GiB: "
            "save fewer layers or a smaller batch"
        )


def _is_operand(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim == 4


def _natural_order(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), name)


def _load(path: Path) -> object:
    if not path.is_file():
        raise ValueError(f"inputs: there is no file {path}")
    check_size(path, path.stat().st_size)
    if path.suffix.lower() == ".safetensors":
        load = require("safetensors.torch", "reading a safetensors file").load_file
    else:
        check_size(path, _unpacked_size(path))
        load = partial(torch.load, map_location="cpu", weights_only=True)
    try:
        content = load(path)
    except pickle.UnpicklingError as error:
        raise ValueError(
            f"inputs: {path} is not a torch file of plain tensors, and nothing else is loaded "
            "(a safetensors file must be named .safetensors)"
        ) from error
    except Exception as error:
        raise ValueError(f"inputs: {path} cannot be read: {type(error).__name__}: {error}") from error
    listed_sets = isinstance(content, list | tuple) and any(map(_is_nest, content))
    if not (isinstance(content, Mapping) or listed_sets):
        raise ValueError(f"inputs: {path} holds a {type(content).__name__}, not a dict of q, k, v and d_out")
    return content


def _unpacked_size(path: Path) -> int:
    """A torch file is a zip, which may have been compressed."""
    try:
        with zipfile.ZipFile(path) as archive:
            return sum(each.file_size for each in archive.infolist())
    except zipfile.BadZipFile:  # torch's older format, or damage that torch will name
        return 0


def _is_nest(value: object) -> bool:
    if isinstance(value, list | tuple):  # a list of numbers is one entry
        return any(isinstance(each, Tensor | Mapping | list | tuple) for each in value)
    return isinstance(value, Mapping) and bool(value)


def _flatten(path: Path, value: object, keys: tuple[str, ...], listed: bool) -> Iterator[Named]:
    if len(keys) > _MOST_LEVELS:
        raise ValueError(f"inputs: {path} is nested over {_MOST_LEVELS} levels deep, or holds itself")
    if keys and not _is_nest(value):
        yield Named(".".join(keys), value, listed)
    elif isinstance(value, Mapping):
        for key, each in value.items():
            yield from _flatten(path, each, (*keys, str(key)), listed)
    elif isinstance(value, list | tuple):
        for index, each in enumerate(value):
            yield from _flatten(path, each, (*keys, str(index)), True)
