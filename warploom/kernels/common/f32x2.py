"""Arithmetic on two fp32 values at a time: one instruction on Blackwell, and two on Hopper."""

from typing import Any

from cutlass import BFloat16, Float32, Int32, cute

from warploom.kernels.common.tracing import Record, compute

Pair = tuple[Float32, Float32]

# 2^x = 1 + x (a + x (b + x c)) on [-1/2, 1/2], fitted for the least relative error, which is 1.0e-4.
_EXP2_COEFFICIENTS = (0.05500893294811249, 0.2422109693288803, 0.6932829022407532, 1.0)
_EXPONENT_BIAS, _MANTISSA_BITS = 127, 23
# Adding this rounds to an integer, which it leaves in the lowest bits.
_ROUNDER = float(3 * 2 ** (_MANTISSA_BITS - 1))
_HALVES = ".reg .b16 low, high; mov.b32 {low, high}, $2;"


def both(value: Any) -> Pair:
    return Float32(value), Float32(value)


def negated(pair: Pair) -> Pair:
    return -pair[0], -pair[1]


def exp2(x: Any) -> Any:
    return cute.math.exp2(x, fastmath=True)


def unpack(word: Int32, dtype: Any) -> Pair:
    """The two 16-bit values of a register."""
    if dtype is BFloat16:
        return (word << 16).bitcast(Float32), (word & -(2**16)).bitcast(Float32)
    return compute(f"{{ {_HALVES} cvt.f32.f16 $0, low; cvt.f32.f16 $1, high; }}", [word], Float32, Float32)


class F32x2(Record):
    def __init__(self, native: bool) -> None:
        self._native = native

    def add(self, a: Pair, b: Pair) -> Pair:
        return cute.arch.add_packed_f32x2(a, b) if self._native else (a[0] + b[0], a[1] + b[1])

    def subtract(self, a: Pair, b: Pair) -> Pair:
        return cute.arch.sub_packed_f32x2(a, b) if self._native else (a[0] - b[0], a[1] - b[1])

    def multiply(self, a: Pair, b: Pair) -> Pair:
        return cute.arch.mul_packed_f32x2(a, b) if self._native else (a[0] * b[0], a[1] * b[1])

    def multiply_add(self, a: Pair, b: Pair, c: Pair) -> Pair:
        if self._native:
            return cute.arch.fma_packed_f32x2(a, b, c)
        return cute.math.fma(a[0], b[0], c[0]), cute.math.fma(a[1], b[1], c[1])

    def add_word(self, sums: Pair, word: Int32, dtype: Any) -> Pair:
        """Add the two 16-bit values of a register."""
        if not self._native:
            return self.add(sums, unpack(word, dtype))
        name = "bf16" if dtype is BFloat16 else "f16"  # Blackwell's addition can widen an operand itself
        code = f"{{ {_HALVES} add.rn.f32.{name} $0, low, $3; add.rn.f32.{name} $1, high, $4; }}"
        return compute(code, [word, *sums], Float32, Float32)

    def exp2(self, x: Pair, by_polynomial: bool = False) -> Pair:
        """The polynomial spares the special-function unit, as in FlashAttention-4. It needs x <= 127.

        It gives exactly 0 for -inf, but also for NaN, which the caller must keep in sight another way.
        """
        if not by_polynomial:
            return exp2(x[0]), exp2(x[1])
        lowest = float(-_EXPONENT_BIAS)
        x = cute.arch.fmax(x[0], lowest), cute.arch.fmax(x[1], lowest)
        rounded = self.add(x, both(_ROUNDER))
        fraction = self.subtract(x, self.subtract(rounded, both(_ROUNDER)))
        value = both(_EXP2_COEFFICIENTS[0])
        for coefficient in _EXP2_COEFFICIENTS[1:]:
            value = self.multiply_add(value, fraction, both(coefficient))
        low, high = (
            (power.bitcast(Int32) + (whole.bitcast(Int32) << _MANTISSA_BITS)).bitcast(Float32)
            for power, whole in zip(value, rounded, strict=True)
        )
        return low, high
