"""Replays FlashAttention-4's recorded calls, on a machine that has neither that library nor the DSL.

A recording lists a pass's allocations and its calls to compiled functions, with each tensor as a view of an
input or of an allocation. It holds for one workload. scripts/record_fa4.py makes it, for a pack's bundle.
"""

import hashlib
import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from warploom.harness.workload import Operands, Results, Run, Workload
from warploom.kernels.spec import Pass
from warploom.native import gpu
from warploom.store import archive, bundle
from warploom.store.files import read_limited

FOLDER, INDEX = "fa4", "calls.json"


def key_of(workload: Workload, kind: Pass) -> str:
    return f"{kind}-{hashlib.sha256(repr(workload).encode()).hexdigest()[:16]}"


def inputs_of(operands: Operands, kind: Pass, exact: Results) -> dict[str, Tensor]:
    tensors = {"q": operands.q, "k": operands.k, "v": operands.v}
    if kind == "backward":
        tensors |= {"out": exact["out"].to(operands.q.dtype), "d_out": operands.d_out, "lse": exact["lse"]}
    return tensors | {name: x for name, x in operands.options.items() if isinstance(x, Tensor)}


class Recordings:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._index = json.loads(read_limited(folder / INDEX, bundle.MOST_MANIFEST_BYTES))

    def run(self, operands: Operands, kind: Pass, exact: Results) -> Run:
        if (recording := self._index.get(key_of(operands.workload, kind))) is None:
            raise NotImplementedError("the pack has no recording of this call")
        inputs, device = inputs_of(operands, kind, exact), operands.q.device
        functions = {file: self._load(file) for file, _ in recording["calls"]}

        def replay() -> Results:
            memory = dict(inputs)
            for name, (size, cleared) in recording["allocations"].items():
                memory[name] = (torch.zeros if cleared else torch.empty)(
                    size, dtype=torch.uint8, device=device
                )
            for file, arguments in recording["calls"]:
                functions[file](*_restored(arguments, memory))
            return {name: _restored(view, memory) for name, view in recording["results"].items()}

        return replay

    def _load(self, file: str) -> Any:
        binary = archive.unpack(read_limited(self._folder / file, archive.MOST_BYTES))
        return gpu.load(binary, f"FlashAttention-4's {file}")


def carried() -> Recordings | None:
    """Those that came with the active bundle."""
    active = bundle.active()
    return (
        Recordings(active.folder / FOLDER) if active and (active.folder / FOLDER / INDEX).exists() else None
    )


def _restored(value: Any, memory: dict[str, Tensor]) -> Any:
    if isinstance(value, list):
        return tuple(_restored(each, memory) for each in value)
    if isinstance(value, dict):
        typed = memory[value["of"]].view(getattr(torch, value["dtype"]))
        return typed.as_strided(value["shape"], value["strides"], value["offset"])
    return value
