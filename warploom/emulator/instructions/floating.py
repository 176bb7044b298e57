"""Floating-point arithmetic and comparisons. An approximate instruction gives the rounded exact result."""

from collections.abc import Callable
from functools import reduce

import numpy as np

from warploom.emulator.decode import Instruction, decodes, lanewise
from warploom.emulator.errors import Unsupported
from warploom.emulator.instructions import integer
from warploom.emulator.ptx import Register
from warploom.emulator.values import (
    BF16,
    BITS,
    F16,
    F32,
    F64,
    FLOATS,
    INTEGERS,
    U32,
    U64,
    Array,
    DType,
    splat,
)
from warploom.emulator.warp import Operation

Function = Callable[..., Array]

_PAIRS = {"f32x2": (F32, U64), "f16x2": (F16, U32), "bf16x2": (BF16, U32)}  # element, register
_SMALLEST_NORMAL = np.finfo(F32).smallest_normal
_SMALLEST_EXPONENT = splat(-126, F32)
_NATIVE: dict[str, Function] = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}
_KEPT_BITS, _HALFWAY = np.array(35, U64), np.uint64(1 << 63).tobytes()  # of a float64 that becomes a float32
_SPECIAL: dict[str, Function] = {
    "ex2": np.exp2, "lg2": np.log2, "tanh": np.tanh, "sqrt": np.sqrt, "rcp": np.reciprocal,
    "rsqrt": lambda a: 1 / np.sqrt(a),
}  # fmt: skip
_ORDERED: dict[str, Function] = {
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater,
    "ge": np.greater_equal,
}  # fmt: skip
_FLOAT_TESTS: dict[str, Function] = {
    **_ORDERED,
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}


def flush(x: Array) -> Array:
    """Subnormals become zeros of the same sign."""
    flushed: Array = x * ~(np.abs(x) < _SMALLEST_NORMAL)
    return flushed


def round_to(exact: Array, dtype: DType, mode: str) -> Array:
    nearest = exact.astype(dtype)
    if mode == "rn":
        return nearest
    towards = {"rz": 0.0, "rm": -np.inf, "rp": np.inf}[mode]
    error = nearest.astype(F64) - exact
    overshot = error * np.sign(exact) > 0 if mode == "rz" else error * towards < 0
    return np.where(overshot, np.nextafter(nearest, dtype.type(towards)), nearest)


def _sticky_sum(a: Array, b: Array) -> Array:
    """A float64 sum that is odd whenever it is inexact, so that narrowing it rounds as if only once."""
    total = a + b
    from_b = total - a
    lost = (a - (total - from_b)) + (b - from_b)
    nudge = (np.abs(lost) > 0) & (total.view(U64) & 1 == 0)
    return np.where(nudge, np.nextafter(total, np.copysign(np.inf, lost)), total)


def _fused_to_nearest(a: Array, b: Array, c: Array) -> Array:
    product, addend = a.astype(F64) * b.astype(F64), c.astype(F64)
    total: Array = product + addend
    if _HALFWAY in (total.view(U64) << _KEPT_BITS).tobytes():  # only then can two roundings differ from one
        total = _sticky_sum(product, addend)
    return total.astype(F32)


# For float64 copies of narrower operands.
_ROUNDED: dict[str, Function] = {
    **_NATIVE,
    "add": _sticky_sum,
    "sub": lambda a, b: _sticky_sum(a, -b),
    "fma": lambda a, b, c: _sticky_sum(a * b, c),
}


def _operation(instruction: Instruction, make: Callable[[DType], Function], arity: int) -> Operation:
    """Apply `make(element type)` to scalars or to packed pairs."""
    flushes = instruction.take("ftz")
    name = instruction.need(*FLOATS, *_PAIRS)
    element, register = _PAIRS.get(name) or (FLOATS[name], FLOATS[name])
    if flushes and element is not F32:
        raise Unsupported(".ftz is modelled only for f32")
    plain = make(element)
    function: Function = (lambda *xs: flush(plain(*map(flush, xs)))) if flushes else plain

    if name == "f32x2":
        if not all(isinstance(operand, Register) for operand in instruction.operands):
            raise Unsupported("f32x2 is modelled only on registers")
        return lanewise(instruction, function, [F32] * arity)  # on all 64 halves at once

    def on_pairs(*xs: Array) -> Array:
        return function(*[x.ravel().view(element) for x in xs]).view(register)

    return lanewise(instruction, function if element is register else on_pairs, [register] * arity)


@decodes("add", "sub", "mul", "div", "rem", "mad", "min", "max", "neg", "abs")
def arithmetic(instruction: Instruction) -> Operation:
    if instruction.modifiers and instruction.modifiers[-1] in INTEGERS:
        return integer.arithmetic(instruction)
    opcode = instruction.opcode
    if opcode in ("neg", "abs"):
        return _operation(instruction, lambda _: np.negative if opcode == "neg" else np.abs, 1)
    if opcode in ("min", "max"):
        return _extremum(instruction)
    if opcode not in _ROUNDED:
        raise Unsupported(f"{opcode} is modelled only for integers")
    if opcode == "div":
        instruction.take("approx", "full")
    return _rounded(instruction)


@decodes("fma")
def _rounded(instruction: Instruction) -> Operation:
    exact, mode = _ROUNDED[instruction.opcode], instruction.take("rn", "rz", "rm", "rp") or "rn"
    fused = instruction.opcode == "fma"
    if instruction.modifiers in (["f32", "bf16"], ["f32", "f16"]):  # narrow factors, and an f32 addend
        instruction.need("f32")
        types = [instruction.choose(FLOATS)] * (1 + fused) + [F32]
        return lanewise(
            instruction, lambda *xs: round_to(exact(*(x.astype(F64) for x in xs)), F32, mode), types
        )

    def make(dtype: DType) -> Function:
        if dtype is F64 and (fused or mode != "rn"):
            raise Unsupported("f64 is modelled only unfused and rounded to nearest")
        if mode == "rn" and not fused and dtype.itemsize >= 4:
            return _NATIVE[instruction.opcode]
        if mode == "rn" and dtype is F32:
            return _fused_to_nearest
        return lambda *xs: round_to(exact(*(x.astype(F64) for x in xs)), dtype, mode)

    return _operation(instruction, make, 2 + fused)


def _extremum(instruction: Instruction) -> Operation:
    ignoring, propagating = (np.fmax, np.maximum) if instruction.opcode == "max" else (np.fmin, np.minimum)
    pick = propagating if instruction.take("NaN") else ignoring
    arity = len(instruction.operands) - 1
    return _operation(instruction, lambda _: pick if arity == 2 else lambda *xs: reduce(pick, xs), arity)


def _flushed_exp2(a: Array) -> Array:
    power: Array = np.exp2(a)
    power[a < _SMALLEST_EXPONENT] = 0
    return power


@decodes(*_SPECIAL)
def special_function(instruction: Instruction) -> Operation:
    instruction.need("approx", "rn")
    function = _SPECIAL[instruction.opcode]
    if instruction.opcode == "ex2" and instruction.modifiers == ["ftz", "f32"]:
        # The hottest of them. A subnormal input gives 1 whether or not it is flushed.
        instruction.modifiers.clear()
        return lanewise(instruction, _flushed_exp2, [F32])
    return _operation(instruction, lambda _: function, 1)


@decodes("copysign")
def copy_sign(instruction: Instruction) -> Operation:
    return _operation(instruction, lambda _: lambda sign, magnitude: np.copysign(magnitude, sign), 2)


@decodes("setp")
def compare(instruction: Instruction) -> Operation:
    name = instruction.need(*BITS, *INTEGERS, *FLOATS)
    dtype = (BITS | INTEGERS | FLOATS)[name]
    test = instruction.choose(_FLOAT_TESTS if name in FLOATS else _ORDERED)
    return lanewise(instruction, test, [dtype, dtype])
