"""Reads a CSV file of attention times that were measured on GPUs."""

import argparse
import codecs
import csv
import io
import math
import re
from pathlib import Path
from typing import NamedTuple

import torch
from modelled_calls import EARLY_PEER, OURS, PEER

from warploom.harness.workload import Workload
from warploom.kernels.spec import Pass
from warploom.store.files import read_limited
from warploom.timing.chips import GPUS, Chip

SIZES = "batch", "q_heads", "kv_heads", "len_q", "len_k", "dim", "dim_v"
COLUMNS = "gpu", "library", "pass", *SIZES, "mask", "dtype", "milliseconds"

_MOST_BYTES = 2**26
_MOST_BATCH, _MOST_ROWS, _MOST_LENGTH = 2**16, 2**28, 2**22  # beyond these the list of tiles is too long
_DTYPES = {
    "bf16": torch.bfloat16,
    "bfloat16": torch.bfloat16,
    "fp16": torch.float16,
    "float16": torch.float16,
}
_PASSES = "forward", "backward", "backward_deterministic"
_LAST_EARLY_RELEASE = 35
# Some reports name no part, but give a peak of 2.5 PFLOP/s, which is the GB200's.
_OTHER_NAMES = {"BLACKWELL-UNLABELLED": "GB200"}


class Measured(NamedTuple):
    library: str
    call: Workload
    kind: Pass
    chip: Chip
    hertz: float | None  # if the source says what the clock was


def read(path: Path) -> list[dict[str, str]]:
    """Its rows, without the blank ones. Raises OSError or ValueError if it is no such file."""
    data = read_limited(path, _MOST_BYTES)
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    text = data.decode(encoding, errors="replace").lstrip()
    delimiter = max(",;\t", key=text.partition("\n")[0].count)
    try:
        lines = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
        rows = [cells for line in lines if any(cells := [cell.strip() for cell in line])]
    except csv.Error as error:
        raise ValueError(f"it is no CSV file: {error}") from None
    header = [name.lower() for name in rows[0]] if rows else []
    if missing := [name for name in COLUMNS if name not in header]:
        raise ValueError(f"its first line lacks the columns {', '.join(missing)}")
    if twice := [name for name in COLUMNS if header.count(name) > 1]:
        raise ValueError(f"its first line has the column {twice[0]} twice")
    for number, cells in enumerate(rows[1:], 1):
        if any(cells[len(header) :]):
            raise ValueError(f"its row {number} has too many cells: quote any that holds a {delimiter!r}")
    padded = (cells + [""] * len(header) for cells in rows[1:])
    return [{name: cell for name, cell in zip(header, cells, strict=False) if name} for cells in padded]


def read_or_exit(parser: argparse.ArgumentParser, path: Path) -> list[dict[str, str]]:
    try:
        return read(path)
    except (OSError, ValueError) as error:
        parser.error(f"cannot read times from {path}: {getattr(error, 'strerror', error)}")


def milliseconds(row: dict[str, str]) -> float | None:
    try:
        time = float(row["milliseconds"].replace(",", "."))  # a decimal comma comes with semicolons
    except ValueError:
        return None
    return time if math.isfinite(time) and time > 0 else None


def parse(row: dict[str, str]) -> Measured:
    """Raises ValueError, with the reason, if the model has no such call."""
    library, chip = _library(row["library"]), _chip(row["gpu"])
    batch, heads, key_heads, len_q, len_k, *dims = (_size(row, name) for name in SIZES)
    if heads % key_heads:
        raise ValueError(f"q_heads is {heads}, which is no multiple of kv_heads, {key_heads}")
    length = max(len_q, len_k)
    if batch > _MOST_BATCH or length > _MOST_LENGTH or batch * heads * length > _MOST_ROWS:
        raise ValueError("the call is too large to model")
    kind, dtype = _one_of(row, "pass", _PASSES), _DTYPES[_one_of(row, "dtype", tuple(_DTYPES))]
    notes = row.get("source", "").partition("(")[2]
    call = Workload(
        ((len_q, len_k),) * batch,
        (heads, key_heads),
        tuple(dims),
        _options(row["mask"]),
        dtype,
        packed=bool(re.search(r"\bpacked\b", notes)),
        deterministic=kind.endswith("deterministic"),
    )
    clock = re.search(r"\b([1-9]\d{2,3}) ?MHz", notes)
    hertz = int(clock[1]) * 1e6 if clock else None
    return Measured(library, call, kind.partition("_")[0], chip, hertz)


def _size(row: dict[str, str], name: str) -> int:
    if not (number := re.fullmatch(r"0*([1-9][0-9]{0,11})(\.0*)?", row[name])):
        raise ValueError(f"{name} is {row[name]!r}, and must be a positive whole number")
    return int(number[1])


def _one_of(row: dict[str, str], name: str, choices: tuple[str, ...]) -> str:
    if (word := row[name].lower()) not in choices:
        raise ValueError(f"{name} is {row[name]!r}, and must be one of {', '.join(choices)}")
    return word


def _options(mask: str) -> dict[str, object]:
    if window := re.fullmatch(r"window ?([0-9]{1,9})", mask.lower()):
        return {"causal": True, "window_size": (int(window[1]), 0)}
    if mask.lower() not in ("full", "causal"):
        raise ValueError(f"mask is {mask!r}, and must be full, causal, or a window such as window127")
    return {"causal": mask.lower() == "causal"}


def _library(name: str) -> str:
    """The published times that name no release are from October 2026 or before, so of the early ones."""
    if name.lower() == OURS:
        return OURS
    if not (peer := re.fullmatch(r"(?:fa4|flashattention-4)(?:-b([0-9]{1,4}))?", name.lower())):
        raise ValueError(f"library is {name!r}, and the model has FA4, a release such as FA4-b35, and {OURS}")
    return PEER if peer[1] and int(peer[1]) > _LAST_EARLY_RELEASE else EARLY_PEER


def _chip(name: str) -> Chip:
    """Also as the driver names it. The PCIe and NVL cards have other limits."""
    word = re.sub(r"^NVIDIA |[ -](SXM5?|80GB|HBM3E?)\b", "", name.upper())
    if (chip := GPUS.get(_OTHER_NAMES.get(word, word))) is None:
        raise ValueError(f"gpu is {name!r}, and the model has {', '.join(GPUS)}")
    return chip
