"""PTX's types as numpy's, and the 32-lane arrays that registers hold."""

from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

Array = np.ndarray[Any, Any]
DType = np.dtype[Any]

WARP_SIZE = 32
LANES = np.arange(WARP_SIZE)
ALL_LANES, NO_LANES = b"\1" * WARP_SIZE, b"\0" * WARP_SIZE  # as the bytes of a predicate

PRED = np.dtype(np.bool_)
U8, U16, U32, U64 = (np.dtype(f"u{size}") for size in (1, 2, 4, 8))
S8, S16, S32, S64 = (np.dtype(f"i{size}") for size in (1, 2, 4, 8))
F16, F32, F64 = (np.dtype(f"f{size}") for size in (2, 4, 8))
BF16: DType = np.dtype(ml_dtypes.bfloat16)
E4M3: DType = np.dtype(ml_dtypes.float8_e4m3fn)
E5M2: DType = np.dtype(ml_dtypes.float8_e5m2)

UNSIGNED: dict[int, DType] = {1: PRED, 8: U8, 16: U16, 32: U32, 64: U64}  # by bits
BITS: dict[str, DType] = {"b8": U8, "b16": U16, "b32": U32, "b64": U64}
INTEGERS: dict[str, DType] = {
    "u8": U8, "u16": U16, "u32": U32, "u64": U64, "s8": S8, "s16": S16, "s32": S32, "s64": S64,
}  # fmt: skip
FLOATS: dict[str, DType] = {"f16": F16, "bf16": BF16, "f32": F32, "f64": F64}
TYPES: dict[str, DType] = {"pred": PRED, **BITS, **INTEGERS, **FLOATS}

# Memory and registers start as this byte: a NaN in every float format, and a wild address.
POISON = 0xFF

_HALF_WORD = np.array(16, U32)


def poison(bits: int) -> Array:
    if bits == 1:
        return np.zeros(WARP_SIZE, PRED)
    words = np.full(WARP_SIZE * bits // 8, POISON, U8).view(UNSIGNED[min(bits, 64)])
    return words.reshape(WARP_SIZE, 2) if bits == 128 else words


def splat(value: int | float, dtype: DType) -> Array:
    """The same value in every lane. An integer wraps."""
    if dtype.kind in "iu":
        return np.full(WARP_SIZE, int(value) % 2 ** (8 * dtype.itemsize), f"u{dtype.itemsize}").view(dtype)
    return np.full(WARP_SIZE, value, dtype)


def is_uniform(values: Array) -> bool:
    """Whether all have the same bits. Comparing bytes is several times quicker than a numpy reduction."""
    raw = values.tobytes()
    return raw.startswith(raw[values.itemsize :])


def widen(raw: Array, dtype: DType) -> Array:
    """The float32 values of the narrow floats that lie along the last axis. A cast would be slower."""
    if dtype is BF16:
        bits = raw.view(U16).astype(U32)
        bits <<= _HALF_WORD
        return bits.view(F32)
    return _value_table(dtype).take(raw.view(UNSIGNED[8 * dtype.itemsize]))


@cache
def _value_table(dtype: DType) -> Array:
    with np.errstate(invalid="ignore"):
        return np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype).astype(F32)
