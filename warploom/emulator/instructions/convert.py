"""Moves, selects, and conversions between types and between address spaces."""

from collections.abc import Callable
from functools import partial

import ml_dtypes
import numpy as np

from warploom.emulator.decode import Instruction, decodes, lanewise
from warploom.emulator.errors import MemoryFault, Unsupported
from warploom.emulator.instructions.floating import flush, round_to
from warploom.emulator.memory import OFFSET_MASK, RANK_SHIFT, SHARED_WINDOW
from warploom.emulator.ptx import Vector
from warploom.emulator.values import (
    ALL_LANES,
    BF16,
    E4M3,
    E5M2,
    F16,
    F32,
    F64,
    FLOATS,
    INTEGERS,
    NO_LANES,
    PRED,
    TYPES,
    U32,
    U64,
    UNSIGNED,
    WARP_SIZE,
    Array,
    DType,
)
from warploom.emulator.warp import Operation, Warp

_PAIRS = {"f16x2": F16, "bf16x2": BF16, "e4m3x2": E4M3, "e5m2x2": E5M2}
_LOW, _HIGH = slice(0, None, 2), slice(1, None, 2)
_TO_INTEGER = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


def _pack(parts: list[Array]) -> Array:
    """The first part takes the lowest bits."""
    count = len(parts)
    packed = np.empty(WARP_SIZE * count, parts[0].dtype)
    for index, part in enumerate(parts):
        packed[index::count] = part
    bits = 8 * packed.itemsize * count
    return packed.view(U64).reshape(WARP_SIZE, 2) if bits == 128 else packed.view(UNSIGNED[bits])


def _round_pair(dtype: DType, high: Array, low: Array) -> Array:
    pairs = np.empty(2 * WARP_SIZE, dtype)
    pairs[_LOW], pairs[_HIGH] = low, high
    return pairs.view(U32)


def _unpack(value: Array, dtype: DType) -> list[Array]:
    flat = value.ravel().view(dtype)
    count = len(flat) // WARP_SIZE
    return [flat[index::count].copy() for index in range(count)]


@decodes("mov")
def move(instruction: Instruction) -> Operation:
    wide = instruction.take("b128")
    dtype = U64 if wide else instruction.choose(TYPES)
    whole = dtype if dtype is PRED else UNSIGNED[8 * dtype.itemsize]
    parts = max(len(instruction.items(0)), len(instruction.items(1)))
    part = UNSIGNED[(128 if wide else 8 * dtype.itemsize) // parts] if parts > 1 else dtype
    targets = instruction.slots(0, part)
    sources = instruction.slots(1, part if isinstance(instruction.operands[1], Vector) else dtype)
    target, source = targets[0], sources[0]

    def copy(warp: Warp) -> None:
        # Not a read: the compiler moves accumulators that are in flight, and ptxas removes the moves.
        if warp.mask is None:
            warp.registers[target] = warp.registers[source]
        else:
            warp.write(target, warp.read(source, whole))

    def pack(warp: Warp) -> None:
        warp.write(target, _pack([warp.read(slot, part) for slot in sources]))

    def unpack(warp: Warp) -> None:
        for slot, value in zip(targets, _unpack(warp.read(source, whole), part), strict=True):
            warp.write(slot, value)

    # Nearly all of these feed f32x2 arithmetic, and there are more of them than of the arithmetic.
    def pack_words(warp: Warp) -> None:
        pairs = np.empty(2 * WARP_SIZE, F32)
        pairs[_LOW], pairs[_HIGH] = warp.read(source, F32), warp.read(sources[1], F32)
        warp.write(target, pairs)

    def unpack_words(warp: Warp) -> None:
        pairs = warp.read(source, F32)
        warp.write(target, pairs[_LOW])
        warp.write(targets[1], pairs[_HIGH])

    if parts == 2 and part is U32:
        return pack_words if len(sources) > 1 else unpack_words
    return pack if len(sources) > 1 else unpack if len(targets) > 1 else copy


def _selected(a: Array, b: Array, chosen: Array) -> Array:
    lanes = chosen.tobytes()
    return a.copy() if lanes == ALL_LANES else b.copy() if lanes == NO_LANES else np.where(chosen, a, b)


@decodes("selp")
def select(instruction: Instruction) -> Operation:
    dtype = instruction.choose(TYPES)
    return lanewise(instruction, _selected, [dtype, dtype, PRED])


@decodes("cvt")
def convert(instruction: Instruction) -> Operation:
    names = (*INTEGERS, *FLOATS, *_PAIRS)
    to_name, from_name = instruction.need(*names), instruction.need(*names)
    if from_name in _PAIRS:
        return _widen_pair(instruction, _PAIRS[from_name], to_name)
    source = TYPES[from_name]
    if to_name in _PAIRS:
        if _PAIRS[to_name].itemsize == 2 and instruction.take("rn"):
            return lanewise(instruction, partial(_round_pair, _PAIRS[to_name]), [source, source])
        narrow = _to_float(instruction, _PAIRS[to_name], source)
        return lanewise(instruction, lambda high, low: _pack([narrow(low), narrow(high)]), [source, source])
    target = TYPES[to_name]
    function = (_to_float if to_name in FLOATS else _to_integer)(instruction, target, source)
    # An integer may sit in a register that is wider than its type.
    from_bits = instruction.bits(instruction.operands[1], 8 * source.itemsize)
    to_bits = instruction.bits(instruction.operands[0], 8 * target.itemsize)
    if (from_bits, to_bits) == (8 * source.itemsize, 8 * target.itemsize):
        return lanewise(instruction, function, [source])
    if from_name in FLOATS or to_name in FLOATS:
        raise Unsupported("a conversion of floats in registers wider than their type is not modelled")
    return lanewise(
        instruction, lambda a: function(a.astype(source)).astype(UNSIGNED[to_bits]), [UNSIGNED[from_bits]]
    )


def _to_float(instruction: Instruction, target: DType, source: DType) -> Callable[[Array], Array]:
    if whole := instruction.take(*_TO_INTEGER):
        return lambda a: _TO_INTEGER[whole](a).astype(target)
    mode = instruction.take("rn", "rz", "rm", "rp") or "rn"
    if target.itemsize == 1:
        instruction.need("satfinite")
        largest = float(ml_dtypes.finfo(target).max)
        return lambda a: round_to(np.clip(a, -largest, largest), target, mode)
    if mode == "rn":
        return lambda a: a.astype(target)
    return lambda a: round_to(a.astype(F64), target, mode)


def _to_integer(instruction: Instruction, target: DType, source: DType) -> Callable[[Array], Array]:
    if source.kind in "iu":
        return lambda a: a.astype(target)
    whole, limits = instruction.choose(_TO_INTEGER), np.iinfo(target)
    flushes = source is F32 and instruction.take("ftz")

    def saturated(a: Array) -> Array:
        values = np.nan_to_num(whole((flush(a) if flushes else a).astype(F64))).tolist()
        return np.array([min(max(int(value), limits.min), limits.max) for value in values], target)

    return saturated


def _widen_pair(instruction: Instruction, source: DType, to_name: str) -> Operation:
    instruction.need("rn")
    if source.itemsize != 1 or to_name != "f16x2":
        raise Unsupported("a pair is converted only from 8-bit floats to f16x2")
    return lanewise(instruction, lambda a: a.ravel().view(source).astype(F16).view(U32), [UNSIGNED[16]])


@decodes("cvta")
def convert_address(instruction: Instruction) -> Operation:
    from_generic = instruction.take("to")
    space = instruction.need("global", "param", "shared", "shared::cta", "shared::cluster")
    instruction.need("u64")
    target, source = instruction.slot(0, U64), instruction.slot(1, U64)

    def run(warp: Warp) -> None:
        base = {"global": 0, "param": warp.grid.parameters.ctypes.data}.get(space, SHARED_WINDOW)
        address = warp.read(source, U64)
        warp.write(target, address - np.uint64(base) if from_generic else address + np.uint64(base))

    return run


@decodes("mapa")
def map_to_peer(instruction: Instruction) -> Operation:
    instruction.take("shared::cluster")
    dtype = instruction.choose({"u32": U32, "u64": U64})
    target, source, peer = instruction.slot(0, dtype), instruction.slot(1, dtype), instruction.slot(2, U32)
    rank_bits = dtype.type(0xFFFFFFFF & ~OFFSET_MASK)

    def run(warp: Warp) -> None:
        if warp.active(peer, U32).max() >= warp.grid.cluster_size:
            raise MemoryFault("mapa names a CTA that is out of the cluster's bounds")
        ranks = warp.read(peer, U32).astype(dtype)
        warp.write(target, warp.read(source, dtype) & ~rank_bits | ranks << RANK_SHIFT)

    return run
