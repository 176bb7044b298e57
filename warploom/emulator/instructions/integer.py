"""Integer arithmetic, logic, shifts and bit fields."""

from collections.abc import Callable

import numpy as np

from warploom.emulator.decode import Instruction, decodes, lanewise
from warploom.emulator.ptx import Immediate
from warploom.emulator.values import BITS, INTEGERS, PRED, S32, U32, U64, Array, DType
from warploom.emulator.warp import Operation

_LOGIC = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


def _quotient(a: Array, b: Array) -> Array:
    """Rounds towards zero. The ISA leaves division by zero unspecified; it does not trap."""
    quotient: Array = (a - np.fmod(a, b)) // b
    return np.where(b == 0, ~np.zeros_like(a), quotient)


_BINARY: dict[str, Callable[[Array, Array], Array]] = {
    "add": np.add, "sub": np.subtract, "min": np.minimum, "max": np.maximum, "div": _quotient, "rem": np.fmod,
}  # fmt: skip
_UNARY = {"neg": np.negative, "abs": np.abs}


def arithmetic(instruction: Instruction) -> Operation:
    """The integer forms of the opcodes that floats share."""
    dtype, opcode = instruction.choose(INTEGERS), instruction.opcode
    if opcode in _UNARY:
        return lanewise(instruction, _UNARY[opcode], [dtype])
    if opcode in ("min", "max") and dtype is S32 and instruction.take("relu"):
        return lanewise(instruction, lambda a, b: np.maximum(_BINARY[opcode](a, b), 0), [dtype, dtype])
    if opcode in _BINARY:
        return lanewise(instruction, _BINARY[opcode], [dtype, dtype])
    half = instruction.need("lo", "hi", "wide")
    multiply = _multiplier(half, dtype)
    if opcode == "mul":
        return lanewise(instruction, multiply, [dtype, dtype])
    addend = _twice_as_wide(dtype) if half == "wide" else dtype
    return lanewise(instruction, lambda a, b, c: multiply(a, b) + c, [dtype, dtype, addend])


def _twice_as_wide(dtype: DType) -> DType:
    return np.dtype(f"{dtype.kind}{2 * dtype.itemsize}")


def _multiplier(half: str, dtype: DType) -> Callable[[Array, Array], Array]:
    if half == "lo":
        return np.multiply
    wide = np.dtype(object) if dtype.itemsize == 8 else _twice_as_wide(dtype)
    if half == "wide":
        return lambda a, b: a.astype(wide) * b
    return lambda a, b: (a.astype(wide) * b.astype(wide) >> 8 * dtype.itemsize).astype(dtype)


@decodes(*_LOGIC)
def logic(instruction: Instruction) -> Operation:
    dtype = instruction.choose({"pred": PRED, **BITS})
    return lanewise(instruction, _LOGIC[instruction.opcode], [dtype, dtype])


@decodes("not")
def invert(instruction: Instruction) -> Operation:
    return lanewise(instruction, np.invert, [instruction.choose({"pred": PRED, **BITS})])


@decodes("shl", "shr")
def shift(instruction: Instruction) -> Operation:
    dtype = instruction.choose(BITS | INTEGERS)
    move = np.left_shift if instruction.opcode == "shl" else np.right_shift
    if isinstance(instruction.operands[2], Immediate) and 0 <= instruction.constant(2) < 8 * dtype.itemsize:
        return lanewise(instruction, move, [dtype, dtype])
    if dtype is U32:  # numpy, like PTX, shifts everything out past the width
        return lanewise(instruction, move, [U32, U32])
    return lanewise(instruction, lambda a, n: move(a, np.minimum(n, 64).astype(dtype)), [dtype, U32])


@decodes("shf")
def funnel_shift(instruction: Instruction) -> Operation:
    left, clamp = instruction.need("l", "r") == "l", instruction.need("clamp", "wrap") == "clamp"
    instruction.need("b32")

    def shifted(low: Array, high: Array, amount: Array) -> Array:
        pair, n = high.astype(U64) << 32 | low, np.minimum(amount, 32) if clamp else amount & 31
        result: Array = (pair << n >> 32 if left else pair >> n).astype(U32)
        return result

    return lanewise(instruction, shifted, [U32] * 3)


@decodes("popc")
def count_ones(instruction: Instruction) -> Operation:
    return lanewise(instruction, lambda a: np.bitwise_count(a).astype(U32), [instruction.choose(BITS)])


@decodes("clz")
def count_leading_zeros(instruction: Instruction) -> Operation:
    dtype = instruction.choose(BITS)
    width = 8 * dtype.itemsize
    return lanewise(
        instruction, lambda a: np.array([width - n.bit_length() for n in a.tolist()], U32), [dtype]
    )


@decodes("bfe")
def extract_field(instruction: Instruction) -> Operation:
    dtype = instruction.choose({"u32": U32, "s32": S32, "u64": U64})
    width = 8 * dtype.itemsize

    def field(a: Array, start: Array, length: Array) -> Array:
        start, length = np.minimum(start & 255, width).astype(dtype), (length & 255).astype(dtype)
        spare = width - np.minimum(length, width)
        return np.where(length == 0, 0, a >> start << spare >> spare).astype(dtype)

    return lanewise(instruction, field, [dtype, U32, U32])


@decodes("dp2a")
def dot_product_of_two(instruction: Instruction) -> Operation:
    """The halves of `a` times two bytes of `b`, plus `c`. The compiler makes it of some 16-bit products."""
    instruction.need("lo")
    a_type, b_type = (instruction.choose({"u32": U32, "s32": S32}) for _ in range(2))

    def part(x: Array, index: int, bits: int) -> Array:
        return (x << 32 - bits * (index + 1) >> 32 - bits).view(U32)  # a signed type extends its sign

    def dot(a: Array, b: Array, c: Array) -> Array:
        total: Array = c + part(a, 0, 16) * part(b, 0, 8) + part(a, 1, 16) * part(b, 1, 8)
        return total

    return lanewise(instruction, dot, [a_type, b_type, U32])


@decodes("prmt")
def permute_bytes(instruction: Instruction) -> Operation:
    instruction.need("b32")

    def permuted(a: Array, b: Array, selectors: Array) -> Array:
        pair, result = b.astype(U64) << 32 | a, np.zeros_like(a)
        for position in range(4):
            selector = selectors >> 4 * position
            byte = (pair >> 8 * (selector & 7) & 255).astype(U32)
            result |= np.where(selector & 8, (byte >> 7) * 255, byte) << 8 * position
        return result

    return lanewise(instruction, permuted, [U32] * 3)
