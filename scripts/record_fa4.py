"""Record FlashAttention-4's calls for the shapes that `warploom verify` times. It needs no GPU.

warploom/harness/replay.py replays them. scripts/pack.py runs this in a process of its own.
"""

import argparse
import hashlib
import json
import tempfile
import warnings
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from warploom.harness import replay
from warploom.harness.dsl_host import Host
from warploom.harness.peers import flash_options
from warploom.harness.workload import GRADIENTS, Workload
from warploom.interface.targets import ARCHITECTURES
from warploom.kernels.spec import Pass
from warploom.native.binary import Binary
from warploom.store import archive
from warploom.timing.chips import CHIPS
from warploom.verify import shapes
from warploom.verify.step import chosen

_ALLOCATORS = {"empty": False, "empty_like": False, "zeros": True, "zeros_like": True}  # whether it clears


class Recording(TorchDispatchMode):
    """Follows the allocations of one pass. Any other work of torch's would be missing from a replay."""

    def __init__(self, inputs: dict[str, Tensor]) -> None:
        super().__init__()
        self.memory, self.allocations, self.calls = dict(inputs), {}, []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if (cleared := _ALLOCATORS.get(op.overloadpacket.__name__)) is not None:
            name = f"allocation {len(self.allocations)}"
            self.memory[name], self.allocations[name] = result, (result.untyped_storage().nbytes(), cleared)
        elif not op.is_view:
            raise NotImplementedError(f"a replay would miss {op}")
        return result

    def described(self, value: Any) -> Any:
        if isinstance(value, tuple | list):
            return list(map(self.described, value))
        if not isinstance(value, Tensor):
            return getattr(value, "value", value)  # one of the DSL's numbers, or a plain one
        start = value.untyped_storage().data_ptr()
        owners = [name for name, x in self.memory.items() if x.untyped_storage().data_ptr() == start]
        if not owners:
            raise NotImplementedError("a kernel takes a tensor that the library keeps between calls")
        view = {"shape": value.shape, "strides": value.stride(), "offset": value.storage_offset()}
        return {"of": owners[0], "dtype": str(value.dtype).removeprefix("torch."), **view}


class Recorder:
    def __init__(self, arch: str, folder: Path, scratch: Path) -> None:
        self._folder, self._recording = folder, Recording({})
        Host(arch, scratch, CHIPS[arch].sm_count, self._note_call)
        from flash_attn.cute import interface

        self._interface = interface

    def record(self, workload: Workload, kind: Pass) -> dict[str, Any]:
        operands = workload.operands("cpu")
        problem = operands.problem()
        exact = {"out": torch.empty(problem.out_shape), "lse": torch.empty(problem.lse_shape)}
        given, options = replay.inputs_of(operands, kind, exact), flash_options(operands, None)
        options["window_size_left"], options["window_size_right"] = options.pop("window_size")
        with Recording(given) as self._recording:
            if kind == "forward":
                results = {"out": self._interface._flash_attn_fwd(*map(given.get, "qkv"), **options)[0]}
            else:
                tensors = map(given.get, ("q", "k", "v", "out", "d_out", "lse"))
                gradients = self._interface._flash_attn_bwd(*tensors, **options)
                results = dict(zip(GRADIENTS[:3], gradients, strict=False))
        done = self._recording
        views = {name: done.described(x) for name, x in results.items()}
        return {"allocations": done.allocations, "calls": done.calls, "results": views}

    def _note_call(self, binary: Binary, *arguments: Any) -> None:
        file = f"{hashlib.sha256(binary.host_code).hexdigest()[:12]}.zip"
        if not (self._folder / file).exists():
            (self._folder / file).write_bytes(archive.pack(binary))
        self._recording.calls.append([file, self._recording.described(arguments)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--arch", choices=ARCHITECTURES, required=True)
    parser.add_argument("--only", nargs="+", default=[], metavar="NAME", help="as for `warploom verify`")
    arguments = parser.parse_args()
    folder, index = arguments.bundle / replay.FOLDER, {}
    folder.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")  # the library's own
    with tempfile.TemporaryDirectory() as scratch:
        recorder = Recorder(arguments.arch, folder, Path(scratch))
        for toy in False, True:
            passes = shapes.passes(toy)
            for name in chosen([f"{each}/FA4" for each in passes], arguments.only, strict=False):
                workload, kind = passes[name.removesuffix("/FA4")]
                try:
                    index[replay.key_of(workload, kind)] = recorder.record(workload, kind)
                except NotImplementedError as error:
                    print(f"{name} is left out: {error}")
    (folder / replay.INDEX).write_text(json.dumps(index))
    for file in metadata.files("flash-attn-4") or ():
        if file.name in ("LICENSE", "AUTHORS"):
            (folder / file.name).write_bytes(file.read_binary())
    print(f"{len(index)} calls of FlashAttention-4 {metadata.version('flash-attn-4')} are recorded")


if __name__ == "__main__":
    main()
