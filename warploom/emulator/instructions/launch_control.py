"""Cluster launch control: a running cluster takes over the work of one that has not started."""

import numpy as np

from warploom.emulator.cta import unflatten
from warploom.emulator.decode import Instruction, decodes, lanewise
from warploom.emulator.errors import IllegalInstruction
from warploom.emulator.instructions.addressing import Pointer
from warploom.emulator.instructions.bulk import begin_delivery
from warploom.emulator.memory import CHUNK
from warploom.emulator.queues import Queue
from warploom.emulator.values import U8, U32, U64, Array
from warploom.emulator.warp import YIELD, Operation, Signal, Warp

# The response is opaque to kernels. Here it is the first CTA's x, y and z, then whether it was cancelled.
_QUERIES = {"get_first_ctaid::x": 0, "get_first_ctaid::y": 1, "get_first_ctaid::z": 2, "is_canceled": 3}
_UNDEFINED = 0xDEADBEEF


@decodes("clusterlaunchcontrol.try_cancel")
def try_cancel(instruction: Instruction) -> Operation:
    for modifier in ("async", "shared::cta", "mbarrier::complete_tx::bytes", "b128"):
        instruction.need(modifier)
    multicast = instruction.take("multicast::cluster::all")
    target, signal = (Pointer(instruction, n, "shared::cta") for n in range(2))

    def request(warp: Warp, lane: int) -> None:
        grid, cluster = warp.grid, warp.cta.cluster
        if cluster.cancel_failed:
            raise IllegalInstruction("try_cancel is undefined once a request has failed")
        offset, barrier = target.local_offset(warp, lane), signal.local_offset(warp, lane)
        landings = [
            begin_delivery(warp, cta.resident(), cta.shared.chunks(offset, CHUNK), (cta, barrier), CHUNK)
            for cta in (cluster.ctas if multicast else [warp.cta])
        ]

        def respond() -> None:
            number = grid.claim_cluster()
            cluster.cancel_failed = number is None
            if number is None:
                response = [_UNDEFINED] * 3 + [0]
            else:
                response = [*np.multiply(unflatten(number, grid.clusters), grid.launch.cluster), 1]
            for land in landings:
                land(np.array(response, U32).view(U8))

        Queue(warp.order.leader, grid.backlog).push(respond, warp.site)

    def run(warp: Warp) -> Signal:
        for lane in warp.lanes.tolist():
            request(warp, lane)
        return YIELD

    return run


@decodes("clusterlaunchcontrol.query_cancel")
def query(instruction: Instruction) -> Operation:
    word = instruction.choose(_QUERIES)
    is_flag = instruction.need("pred", "b32") == "pred"
    instruction.need("b128")

    def answer(response: Array) -> Array:
        value: Array = np.ascontiguousarray(response).view(U32)[:, word]
        return value == 1 if is_flag else value

    return lanewise(instruction, answer, [U64])
