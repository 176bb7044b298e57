"""Instructions by which the lanes of a warp exchange values."""

from functools import lru_cache

import numpy as np

from warploom.emulator.decode import Instruction, convergent, decodes
from warploom.emulator.errors import Unsupported
from warploom.emulator.values import LANES, PRED, S32, U32, WARP_SIZE, Array, splat
from warploom.emulator.warp import Operation, Warp

_REDUCTIONS = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
}


def _ballot(lanes: Array) -> int:
    return int((1 << lanes).sum())


@lru_cache(maxsize=256)
def _sources(mode: str, selectors: bytes, bounds: bytes) -> tuple[Array, Array]:
    """The lane that each lane of a shuffle reads, and whether it was in range."""
    step, packed = np.frombuffer(selectors, S32) & 31, np.frombuffer(bounds, S32)
    segment = packed >> 8 & 31
    limit = LANES & segment | packed & 31 & ~segment
    if mode == "idx":
        source = LANES & segment | step & ~segment
    else:
        source = LANES ^ step if mode == "bfly" else LANES - step if mode == "up" else LANES + step
    in_range = source >= limit if mode == "up" else source <= limit
    return np.where(in_range, source, LANES), in_range


@decodes("shfl.sync")
def shuffle(instruction: Instruction) -> Operation:
    mode = instruction.need("idx", "up", "down", "bfly")
    instruction.need("b32")
    targets = instruction.slots(0, U32)
    value, selector, bounds, members = (instruction.slot(n, U32) for n in range(1, 5))

    def run(warp: Warp) -> None:
        source, in_range = _sources(
            mode, warp.read(selector, S32).tobytes(), warp.read(bounds, S32).tobytes()
        )
        result = warp.read(value, U32)[source]
        if warp.mask is not None:  # an inactive lane gives an undefined value
            result = np.where(warp.mask[source], result, ~np.uint32(0))
        for slot, each in zip(targets, (result, in_range), strict=False):
            warp.write(slot, each)

    return convergent(run, members)


@decodes("vote.sync")
def vote(instruction: Instruction) -> Operation:
    mode = instruction.need("ballot", "all", "any")
    instruction.need("b32" if mode == "ballot" else "pred")
    target, source = instruction.slot(0, U32), instruction.slot(1, PRED)

    def run(warp: Warp) -> None:
        votes = warp.active(source, PRED)
        if mode == "ballot":
            warp.write(target, splat(_ballot(warp.lanes[votes]), U32))
        else:
            warp.write(target, np.full(WARP_SIZE, votes.all() if mode == "all" else votes.any()))

    return convergent(run, instruction.slot(2, U32))


@decodes("redux.sync")
def reduce_lanes(instruction: Instruction) -> Operation:
    combine = instruction.choose(_REDUCTIONS)
    dtype = instruction.choose({"u32": U32, "s32": S32, "b32": U32})
    target, source = instruction.slot(0, dtype), instruction.slot(1, dtype)

    def run(warp: Warp) -> None:
        warp.write(target, splat(int(combine.reduce(warp.active(source, dtype))), dtype))

    return convergent(run, instruction.slot(2, U32))


@decodes("elect.sync")
def elect(instruction: Instruction) -> Operation:
    if len(instruction.items(0)) != 2:
        raise Unsupported("elect.sync needs a lane and a predicate as its destinations")
    lane_target, predicate_target = instruction.slots(0, U32)
    outcomes = [(splat(lane, U32), lane == LANES) for lane in range(WARP_SIZE)]

    def run(warp: Warp) -> None:
        lane, elected = outcomes[warp.lanes[0]]
        warp.write(lane_target, lane)
        warp.write(predicate_target, elected)

    return convergent(run, instruction.slot(1, U32))


@decodes("bar.warp.sync")
def synchronize(instruction: Instruction) -> Operation:
    return convergent(lambda warp: warp.order.synchronize_lanes(), instruction.slot(0, U32))
