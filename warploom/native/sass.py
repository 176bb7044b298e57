"""Counts instructions in a cubin's loops, with nvdisasm."""

import importlib.util
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

_LINE = re.compile(r"^(\.L_x_\d+):|^\s+/\*[0-9a-f]+\*/\s+(@\S+\s+)?([\w.]+)([^;]*);", re.MULTILINE)
_TARGET = re.compile(r"\.L_x_\d+")


class Instruction(NamedTuple):
    opcode: str  # with its modifiers
    operands: str
    guarded: bool


class Loop(NamedTuple):
    instructions: list[Instruction]

    @property
    def size(self) -> int:
        return len(self.instructions)

    @property
    def scores(self) -> int:
        """For each thread and turn. A score takes an exponential, and so does each of a few rows' decays."""
        return self.count_of("MUFU.EX2") // 8 * 8 + self.polynomials

    @property
    def polynomials(self) -> int:
        """The exponentials on the FMA units, each of which first clamps its argument."""
        return sum(each.opcode == "FMNMX" and "-127" in each.operands for each in self.instructions)

    def count_of(self, prefix: str) -> int:
        return sum(instruction.opcode.startswith(prefix) for instruction in self.instructions)


def disassemble(cubin: bytes) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.run(
            [_nvdisasm(), "-c", file.name], capture_output=True, text=True, check=True
        ).stdout


def softmax_loops(cubin: bytes) -> list[Loop]:
    """The innermost loops that hold exponentials, shortest first.

    ptxas moves the retries of a wait out of line, from where they jump back. Those jumps close no loop.
    """
    instructions: list[Instruction] = []
    labels: dict[str, int] = {}
    spans = []
    for label, guard, opcode, operands in _LINE.findall(disassemble(cubin)):
        if label:
            labels[label] = len(instructions)
            continue
        instructions.append(Instruction(opcode, operands.strip(), bool(guard)))
        target = _TARGET.search(operands)
        if opcode.startswith("BRA") and target and target[0] in labels:
            spans.append((labels[target[0]], len(instructions)))
    loops = {span: Loop(instructions[slice(*span)]) for span in spans}
    loops = {span: loop for span, loop in loops.items() if loop.count_of("MUFU.EX2") > 8 and not _exits(loop)}
    inner = [
        loop
        for (start, end), loop in loops.items()
        if not any(start <= first and last <= end and (first, last) != (start, end) for first, last in loops)
    ]
    return sorted(inner, key=lambda loop: loop.size)


def _exits(loop: Loop) -> bool:
    return any(each.opcode == "EXIT" and not each.guarded for each in loop.instructions)


def _nvdisasm() -> str:
    package = importlib.util.find_spec("nvidia")
    folders = package.submodule_search_locations or [] if package else []
    found = [str(path) for folder in folders for path in Path(folder).glob("cu*/bin/nvdisasm")]
    path = max(found) if found else shutil.which("nvdisasm")
    if path is None:
        raise RuntimeError("reading SASS needs nvdisasm: pip install nvidia-cuda-nvdisasm")
    return path
