"""What an instruction's decoder works with: its modifiers, its operands as slots, and the registry.

A decoder runs once for each statement and returns a closure, which runs each time a warp gets there.
It must take every modifier that it is given: one left over is an error, never a no-op.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, TypeVar

from warploom.emulator.errors import IllegalInstruction, Unsupported
from warploom.emulator.ptx import Address, Immediate, Operand, Register, Statement, Symbol, Vector
from warploom.emulator.values import LANES, U32, Array, DType
from warploom.emulator.warp import REJOIN, Operation, Signal, Warp

if TYPE_CHECKING:
    from warploom.emulator.program import Program

T = TypeVar("T")
SINK = Symbol("_")


class Instruction:
    def __init__(self, statement: Statement, program: "Program", prefix_modifiers: int) -> None:
        self.statement, self.program = statement, program
        self.opcode, self.operands = statement.opcode, statement.operands
        self.modifiers = list(statement.modifiers[prefix_modifiers:])

    def take(self, *names: str) -> str | None:
        """Remove the first modifier that is one of `names`."""
        for modifier in self.modifiers:
            if modifier in names:
                self.modifiers.remove(modifier)
                return modifier
        return None

    def need(self, *names: str) -> str:
        modifier = self.take(*names)
        if modifier is None:
            raise Unsupported(f"{self.opcode} is modelled only with one of .{', .'.join(names)}")
        return modifier

    def choose(self, options: Mapping[str, T]) -> T:
        return options[self.need(*options)]

    def slot(self, operand: Operand | int, dtype: DType) -> int:
        """Where a warp keeps this operand, or the operand at this position."""
        return self.program.slot(self.operands[operand] if isinstance(operand, int) else operand, dtype)

    def slots(self, position: int, dtype: DType) -> list[int]:
        return [self.slot(item, dtype) for item in self.items(position)]

    def items(self, position: int) -> tuple[Operand, ...]:
        operand = self.operands[position]
        return operand.items if isinstance(operand, Vector) else (operand,)

    def address(self, position: int) -> Address:
        operand = self.operands[position]
        if not isinstance(operand, Address):
            raise Unsupported(f"operand {position} must be an address")
        return operand

    def constant(self, position: int) -> int:
        operand = self.operands[position]
        if not isinstance(operand, Immediate):
            raise Unsupported(f"operand {position} must be a constant")
        return int(operand.value)

    def bits(self, operand: Operand, default: int) -> int:
        return operand.bits if isinstance(operand, Register) else default


Decoder = Callable[[Instruction], Operation]
DECODERS: dict[tuple[str, ...], Decoder] = {}


def decodes(*prefixes: str) -> Callable[[Decoder], Decoder]:
    """Register a decoder for the spellings that start with one of these. The longest prefix wins."""

    def register(decoder: Decoder) -> Decoder:
        DECODERS.update({tuple(prefix.split(".")): decoder for prefix in prefixes})
        return decoder

    return register


def lanewise(instruction: Instruction, function: Callable[..., Array], types: Sequence[DType]) -> Operation:
    """`d = function(a, ...)`. Most instructions are of this kind, so the common arities are unrolled."""
    if len(instruction.operands) != len(types) + 1:
        raise Unsupported(f"{instruction.opcode} is modelled with {len(types) + 1} operands")
    d = instruction.slot(0, U32)
    sources = [(instruction.slot(n + 1, dtype), dtype) for n, dtype in enumerate(types)]
    (a, a_type), (b, b_type), (c, c_type) = (sources * 3)[:3]

    def unary(warp: Warp) -> None:
        x = warp.registers[a]
        result = function(x if x.dtype is a_type else x.view(a_type))
        if warp.mask is None:
            warp.registers[d] = result
        else:
            warp.write(d, result)

    def binary(warp: Warp) -> None:
        registers = warp.registers
        x, y = registers[a], registers[b]
        result = function(
            x if x.dtype is a_type else x.view(a_type), y if y.dtype is b_type else y.view(b_type)
        )
        if warp.mask is None:
            registers[d] = result
        else:
            warp.write(d, result)

    def ternary(warp: Warp) -> None:
        registers = warp.registers
        x, y, z = registers[a], registers[b], registers[c]
        result = function(
            x if x.dtype is a_type else x.view(a_type),
            y if y.dtype is b_type else y.view(b_type),
            z if z.dtype is c_type else z.view(c_type),
        )
        if warp.mask is None:
            registers[d] = result
        else:
            warp.write(d, result)

    def general(warp: Warp) -> None:
        warp.write(d, function(*(warp.read(slot, dtype) for slot, dtype in sources)))

    return (unary, binary, ternary, general)[min(len(types), 4) - 1]


def convergent(operation: Operation, members: int | None = None) -> Operation:
    """Hold an instruction until the warp's lanes have rejoined, or those in the mask in slot `members`."""

    def run(warp: Warp) -> Signal:
        if warp.mask is not None:
            missing = warp.lanes_elsewhere()
            if members is not None:
                named = (warp.uniform(members, U32) >> LANES & 1).astype(bool)
                if (warp.mask & ~named).any():
                    raise IllegalInstruction("a lane that runs this instruction is not in its member mask")
                missing = missing & named
            if missing.any():
                return REJOIN
        return operation(warp)

    return run


def aligned(instruction: Instruction, operation: Operation) -> Operation:
    """A `.sync.aligned` instruction that needs all 32 lanes."""
    instruction.need("sync")
    instruction.need("aligned")

    def run(warp: Warp) -> Signal:
        if warp.mask is None:
            return operation(warp)
        if warp.lanes_elsewhere().any():
            return REJOIN
        raise IllegalInstruction("all 32 lanes of a warp must run this instruction together")

    return run
