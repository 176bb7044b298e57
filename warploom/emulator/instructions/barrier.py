"""Named barriers, the cluster barrier, and fences."""

from warploom.emulator import trace
from warploom.emulator.barriers import Generation, HardwareBarrier
from warploom.emulator.decode import Instruction, convergent, decodes
from warploom.emulator.errors import IllegalInstruction
from warploom.emulator.order import GLOBAL_PROXY, SHARED_PROXY
from warploom.emulator.values import U32
from warploom.emulator.warp import YIELD, Operation, Signal, Wait, Warp

_SCOPES = ("cta", "cluster", "gpu", "sys")


def _wait(warp: Warp, barrier: HardwareBarrier, generation: Generation) -> Wait:
    warp.log(trace.Await(generation))
    return Wait(
        barrier, lambda: generation.complete, lambda: warp.order.acquire(generation.clock, alone=False)
    )


@decodes("bar", "barrier")
def named_barrier(instruction: Instruction) -> Operation:
    instruction.take("cta")
    instruction.take("aligned")
    waits = instruction.need("sync", "arrive") == "sync"
    number = instruction.slot(0, U32)
    count = instruction.slot(1, U32) if len(instruction.operands) > 1 else None

    def run(warp: Warp) -> Signal:
        barrier = warp.cta.barrier(warp.uniform(number, U32))
        threads = None if count is None else warp.uniform(count, U32)
        generation = barrier.arrive(warp, threads, warp.order.release(alone=False))
        warp.log(trace.Arrive(generation))
        return _wait(warp, barrier, generation) if waits else YIELD

    return convergent(run)


@decodes("barrier.cluster.arrive")
def arrive_at_cluster(instruction: Instruction) -> Operation:
    relaxed = instruction.take("release", "relaxed") == "relaxed"
    instruction.take("aligned")

    def run(warp: Warp) -> Signal:
        if Generation in warp.units:
            raise IllegalInstruction("the warp arrives at the cluster barrier again without waiting")
        clock = warp.order.release_relaxed(alone=False) if relaxed else warp.order.release(alone=False)
        warp.units[Generation] = warp.cta.cluster.barrier.arrive(warp, None, clock)
        warp.log(trace.Arrive(warp.units[Generation], remote=True))
        return YIELD

    return convergent(run)


@decodes("barrier.cluster.wait")
def wait_for_cluster(instruction: Instruction) -> Operation:
    instruction.take("acquire")
    instruction.take("aligned")

    def run(warp: Warp) -> Signal:
        if Generation not in warp.units:
            raise IllegalInstruction("the warp waits at the cluster barrier without having arrived")
        return _wait(warp, warp.cta.cluster.barrier, warp.units.pop(Generation))

    return convergent(run)


@decodes("fence", "membar")
def fence(instruction: Instruction) -> Operation:
    instruction.take("acq_rel", "sc")
    instruction.need(*_SCOPES, "gl")
    return lambda warp: warp.order.fence(warp.alone)


@decodes("fence.release.sync_restrict::shared::cta")
def release_shared_memory(instruction: Instruction) -> Operation:
    instruction.need("cluster")
    return lambda warp: warp.order.release_shared(warp.alone)


@decodes("fence.acquire.sync_restrict::shared::cluster")
def acquire_shared_memory(instruction: Instruction) -> Operation:
    instruction.need("cluster")
    return lambda warp: warp.order.acquire_shared(warp.alone)


def _publish_inits(warp: Warp) -> None:
    for barrier in warp.cta.mbarriers.values():
        barrier.init_fenced |= barrier.made[0] in (warp.order.lanes, warp.order.leader)


@decodes("fence.mbarrier_init")
def fence_inits(instruction: Instruction) -> Operation:
    instruction.need("release")
    instruction.need("cluster")
    return _publish_inits


@decodes("fence.proxy.async")
def fence_proxy(instruction: Instruction) -> Operation:
    space = instruction.take("global", "shared::cta", "shared::cluster")

    def run(warp: Warp) -> None:
        if space in (None, "global"):
            warp.order.fence_proxy(GLOBAL_PROXY, warp.alone)
        if space != "global":
            warp.order.fence_proxy(SHARED_PROXY, warp.alone)
            _publish_inits(warp)

    return run


@decodes("fence.proxy.tensormap::generic")
def fence_tensor_maps(instruction: Instruction) -> Operation:
    """The emulator has no cache of tensor maps to go stale, so this orders nothing that it checks."""
    instruction.need("acquire", "release")
    instruction.need(*_SCOPES)
    return lambda _: None
