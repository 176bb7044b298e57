"""Reads PTX text into kernels: parameters, directives, and statements whose names are resolved."""

import re
import struct
from collections import ChainMap
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import NamedTuple

from warploom.emulator.errors import Unsupported


class Register(NamedTuple):
    name: str  # unique in the kernel, although nested scopes reuse names
    bits: int  # 1 for a predicate


class Immediate(NamedTuple):
    value: int | float
    raw: bool = False  # the value is a float's bit pattern


class Symbol(NamedTuple):
    """A parameter, a shared variable, a special register, a label, or the sink `_`."""

    name: str


class Negated(NamedTuple):
    register: Register


class Vector(NamedTuple):
    items: tuple["Operand", ...]


class Address(NamedTuple):
    base: "Operand"
    offset: int
    coordinates: tuple["Operand", ...]


Operand = Register | Immediate | Symbol | Negated | Vector | Address


@dataclass(eq=False)
class Statement:
    opcode: str
    modifiers: tuple[str, ...]
    operands: tuple[Operand, ...]
    guard: Operand | None
    text: str
    source: str  # the Python file and line, if the PTX has line information
    labels: ChainMap[str, int]  # those in scope, as indices of statements

    def __str__(self) -> str:
        return f"{self.source} `{self.text}`" if self.source else f"`{self.text}`"


class Variable(NamedTuple):
    offset: int
    size: int


@dataclass
class Kernel:
    name: str
    target: str
    parameters: dict[str, Variable]
    shared: dict[str, Variable]  # dynamic ones have size 0 and follow the static ones
    directives: dict[str, tuple[int, ...]]
    statements: list[Statement] = field(default_factory=list)

    @property
    def parameter_bytes(self) -> int:
        return max((offset + size for offset, size in self.parameters.values()), default=0)

    @property
    def dynamic_shared_offset(self) -> int:
        return max((offset + size for offset, size in self.shared.values()), default=0)


_NAME = r"[%$\w][\w$]*"
_ENTRY = re.compile(rf"\.entry\s+({_NAME})\s*(?:\(([^)]*)\))?([^{{]*)\{{")
_VARIABLE = re.compile(
    rf"(?:\.align\s+(\d+)\s+)?\.[a-z]+?(\d+)\s+(?:\.ptr\s+(?:\.\w+\s+)*?(?:\.align\s+\d+\s+)?)?"
    rf"({_NAME})\s*(?:\[(\d*)\])?\s*$"
)
_ITEM = re.compile(rf"\s*(?:([{{}}])|\.loc\s+([^\n]*)|({_NAME})\s*:(?!:)|([^;]*);)")
_STATEMENT = re.compile(r"(?:@(\S+)\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|[^,\s][^,]*")
_ADDRESS = re.compile(rf"\[\s*({_NAME})\s*(?:\+\s*(-?\w+))?\s*(?:,\s*\{{([^}}]*)\}})?\s*\]")
_LONG_VECTOR = re.compile(r"\{[^}]{40,}\}")
_LOCATION = re.compile(r"(\d+)\s+(\d+)\s+\d+")
_INLINE_ASSEMBLY = re.compile(r"// begin inline asm.*?// end inline asm", re.DOTALL)
_DIRECTIVES = {
    "reqntid", "maxntid", "minnctapersm", "maxnreg", "reqnctapercluster", "explicitcluster", "maxclusterrank",
}  # fmt: skip


def without_drifting_lines(text: str) -> str:
    """Inline assembly comes from one line of Python, but LLVM numbers its lines onwards from there."""
    return _INLINE_ASSEMBLY.sub(lambda block: re.sub(r"\.loc\s[^\n]*", "", block[0]), text)


def parse(text: str) -> dict[str, Kernel]:
    files = {int(n): PurePath(path).name for n, path in re.findall(r'\.file\s+(\d+)\s+"([^"]*)"', text)}
    text = re.sub(r"//[^\n]*|/\*.*?\*/", "", without_drifting_lines(text), flags=re.DOTALL)
    target = re.search(r"\.target\s+(\w+)", text)
    if target is None:
        raise Unsupported("the PTX names no .target")
    module_shared = re.findall(r"^(?:\.extern\s+|\.visible\s+)?\.shared\s+([^;]*);", text, re.MULTILINE)
    kernels = {}
    for entry in _ENTRY.finditer(text):
        name, parameters, directives = entry.groups("")
        declarations = [item.strip().removeprefix(".param") for item in parameters.split(",") if item.strip()]
        kernel = Kernel(name, target[1], _lay_out(declarations), {}, _directives(directives))
        body = _Body(kernel, files)
        body.read(text, entry.end())
        kernel.shared = _lay_out(sorted(module_shared + body.shared, key=lambda item: item.endswith("[]")))
        kernels[name] = kernel
    return kernels


def _lay_out(declarations: list[str]) -> dict[str, Variable]:
    variables, end = {}, 0
    for declaration in declarations:
        match = _VARIABLE.match(declaration.strip())
        if match is None:
            raise Unsupported(f"cannot read the declaration `{declaration.strip()}`")
        align, bits, name, count = match.groups()
        element = int(bits) // 8
        end += -end % int(align or element)
        variables[name] = Variable(end, element * (1 if count is None else int(count or 0)))
        end += variables[name].size
    return variables


def _directives(text: str) -> dict[str, tuple[int, ...]]:
    found = {
        name: tuple(map(int, re.findall(r"\d+", values)))
        for name, values in re.findall(r"\.(\w+)([^.]*)", text)
    }
    if unknown := found.keys() - _DIRECTIVES:
        raise Unsupported(f"the directive .{min(unknown)} is not modelled")
    return found


class _Body:
    """Reads one kernel's statements, keeping track of `{ }` scopes."""

    def __init__(self, kernel: Kernel, files: dict[int, str]) -> None:
        self.statements, self.files = kernel.statements, files
        self.registers: ChainMap[str, Operand] = ChainMap()
        self.labels: ChainMap[str, int] = ChainMap()
        self.shared: list[str] = []
        self.source = ""
        self.declarations = 0

    def read(self, text: str, position: int) -> None:
        while item := _ITEM.match(text, position):
            position = item.end()
            brace, location, label, statement = item.groups()
            if brace == "{":
                self.registers, self.labels = self.registers.new_child(), self.labels.new_child()
            elif brace:
                if len(self.labels.maps) == 1:
                    return
                self.registers, self.labels = self.registers.parents, self.labels.parents
            elif location:
                places = [f"{self.files.get(int(n), '?')}:{line}" for n, line in _LOCATION.findall(location)]
                self.source = " from ".join(places)
            elif label:
                self.labels[label] = len(self.statements)
            elif statement.startswith("."):
                self._declare(statement)
            elif statement:
                self._add(" ".join(statement.split()))
        raise Unsupported("a kernel's body does not end")

    def _declare(self, text: str) -> None:
        if text.startswith(".pragma"):
            return
        if text.startswith(".shared"):
            self.shared.append(text.removeprefix(".shared"))
            return
        match = re.match(r"\.reg\s+\.(pred|[a-z]+(\d+)(x2)?)\s+(.*)", text, re.DOTALL)
        if match is None:
            raise Unsupported(f"the declaration `{text}` is not modelled")
        bits = int(match[2] or 1) * (2 if match[3] else 1)
        self.declarations += 1
        for stem, count in re.findall(rf"({_NAME})(?:<(\d+)>)?", match[4]):
            for name in [f"{stem}{n}" for n in range(int(count))] if count else [stem]:
                self.registers[name] = Register(f"{name}#{self.declarations}", bits)

    def _add(self, text: str) -> None:
        match = _STATEMENT.fullmatch(text)
        if match is None:
            raise Unsupported(f"cannot read the statement `{text}`")
        guard, spelling, operands = match.groups()
        opcode, *modifiers = spelling.split(".")
        self.statements.append(
            Statement(
                opcode,
                tuple(modifiers),
                self._operands(operands),
                self._operand(guard) if guard else None,
                _LONG_VECTOR.sub("{...}", text),
                self.source,
                self.labels,
            )
        )

    def _operands(self, text: str) -> tuple[Operand, ...]:
        return tuple(self._operand(item.strip()) for item in _OPERAND.findall(text))

    def _operand(self, text: str) -> Operand:
        for scope in self.registers.maps:
            if text in scope:
                return scope[text]
        if text[0] == "{":
            return Vector(self._operands(text[1:-1]))
        if address := _ADDRESS.fullmatch(text):
            base, offset, coordinates = address.groups("")
            return Address(self._operand(base), int(offset or "0", 0), self._operands(coordinates))
        if "|" in text:
            return Vector(self._operands(text.replace("|", ",")))
        if text[0] == "!" and isinstance(register := self._operand(text[1:]), Register):
            return Negated(register)
        return _number(text) if text[0] in "-0123456789" else Symbol(text)


def _number(text: str) -> Immediate:
    if text[:2] in ("0f", "0F"):
        return Immediate(int(text[2:], 16), raw=True)
    if text[:2] in ("0d", "0D"):
        return Immediate(struct.unpack(">d", bytes.fromhex(text[2:]))[0])
    try:
        return Immediate(float(text) if "." in text else int(text.removesuffix("U"), 0))
    except ValueError:
        raise Unsupported(f"cannot read the operand `{text}`") from None
