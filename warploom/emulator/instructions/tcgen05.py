"""Blackwell's tensor memory instructions: allocation, loads and stores, waits and fences."""

import numpy as np

from warploom.emulator.decode import Instruction, aligned, decodes
from warploom.emulator.errors import Hazard, IllegalInstruction, MemoryFault, Unsupported
from warploom.emulator.instructions.addressing import Pointer
from warploom.emulator.order import CAUSAL, FORMAL, Access, join
from warploom.emulator.ptx import Statement
from warploom.emulator.queues import Queue
from warploom.emulator.tmem import ROWS, Region, split_address
from warploom.emulator.values import F32, U32, WARP_SIZE
from warploom.emulator.warp import YIELD, Operation, Signal, Wait, Warp

_GROUPS = {"cta_group::1": 1, "cta_group::2": 2}
_REPEATS = {f"x{2**n}": 2**n for n in range(8)}


def cta_group(instruction: Instruction) -> int:
    group = instruction.choose(_GROUPS)
    if _GROUPS.keys() <= instruction.program.tcgen05_modifiers:
        raise Unsupported("a kernel must use one cta_group in all its tcgen05 instructions")
    return group


def tensor_access(warp: Warp, queue: Queue, time: int, ordered: tuple[Queue, ...]) -> Access:
    """An access of tensor memory. The hardware keeps it after the earlier ones of the `ordered` queues."""
    clock, visible = warp.order.clock(warp.alone).copy(), warp.order.tensor_visible.copy()
    join(clock[FORMAL], visible)  # between the two tcgen05.fence, a relaxed signal is enough
    for each in ordered:
        clock[: FORMAL + 1, each.agent.index] = visible[each.agent.index] = each.agent.time
    return Access(queue.agent, time, clock, visible)


def _own_queues(warp: Warp) -> tuple[Queue, Queue]:
    return warp.queue("tcgen05.ld", "a tcgen05.ld"), warp.queue("tcgen05.st", "a tcgen05.st")


def _require_pair(warp: Warp, group: int) -> None:
    if group == 2 and warp.grid.cluster_size % 2:
        raise IllegalInstruction("cta_group::2 needs a cluster with an even number of CTAs")


@decodes("tcgen05.alloc")
def allocate(instruction: Instruction) -> Operation:
    group = cta_group(instruction)
    instruction.need("b32")
    result, count = Pointer(instruction, 0, instruction.take("shared::cta")), instruction.slot(1, U32)

    def run(warp: Warp) -> Signal:
        _require_pair(warp, group)
        memory, columns = warp.cta.tensor_memory, warp.uniform(count, U32)
        start = memory.find_room(columns)
        if start is None:
            return Wait(f"{columns} columns of tensor memory", lambda: memory.find_room(columns) is not None)
        memory.allocate(start, columns)
        shared, addresses = result.resolve(warp)
        rows = shared.rows(addresses, U32.itemsize)
        shared.note(rows, U32.itemsize, warp.access(), write=True)
        shared.data.view(U32)[rows] = start
        return YIELD

    return aligned(instruction, run)


@decodes("tcgen05.dealloc")
def free(instruction: Instruction) -> Operation:
    cta_group(instruction)
    instruction.need("b32")
    address, count = instruction.slot(0, U32), instruction.slot(1, U32)

    def run(warp: Warp) -> Signal:
        memory, start, columns = warp.cta.tensor_memory, warp.uniform(address, U32), warp.uniform(count, U32)
        # The next owner may write at once, so freeing counts as a write.
        own = _own_queues(warp)
        access = tensor_access(warp, own[1], own[1].agent.tick(warp.site), own)
        memory.shadow.write(memory.region(slice(0, ROWS), start, columns).cells, access)
        memory.free(start, columns)
        return YIELD

    return aligned(instruction, run)


@decodes("tcgen05.relinquish_alloc_permit")
def relinquish(instruction: Instruction) -> Operation:
    cta_group(instruction)

    def run(warp: Warp) -> None:
        warp.cta.tensor_memory.may_allocate = False

    return aligned(instruction, run)


class TensorPointer:
    """An address operand in tensor memory."""

    def __init__(self, instruction: Instruction, position: int) -> None:
        address = instruction.address(position)
        self._slot, self._offset = instruction.slot(address.base, U32), address.offset

    def read(self, warp: Warp) -> tuple[int, int]:
        return split_address((warp.uniform(self._slot, U32) + self._offset) % 2**32)


def _warp_region(warp: Warp, pointer: TensorPointer, columns: int) -> Region:
    row, column = pointer.read(warp)
    if row != (own := warp.index % 4 * WARP_SIZE):
        raise MemoryFault(
            f"lane {row} of tensor memory is out of bounds for a warp whose lanes start at {own}"
        )
    return warp.cta.tensor_memory.region(slice(row, row + WARP_SIZE), column, columns)


def _registers(instruction: Instruction, position: int) -> list[int]:
    instruction.need("32x32b")
    instruction.need("b32")
    slots = instruction.slots(position, U32)
    if len(slots) != instruction.choose(_REPEATS):
        raise Unsupported("the number of registers does not match the shape")
    return slots


class _Unfinished(list[tuple[slice, Statement]]):
    """The columns of a warp's loads since its last tcgen05.wait::ld."""


def _check_loaded(warp: Warp, columns: slice) -> None:
    """A load's registers can be used at once, but by the ISA that does not free its cells."""
    for loaded, site in warp.units.get(_Unfinished, ()):
        if loaded.start < columns.stop and columns.start < loaded.stop:
            message = f"no tcgen05.wait::ld lies between the load at {site} and this store to its columns"
            warp.grid.report(Hazard("tcgen05-wait", message, warning=True))


@decodes("tcgen05.ld")
def load(instruction: Instruction) -> Operation:
    slots, pointer = _registers(instruction, 0), TensorPointer(instruction, 1)

    def run(warp: Warp) -> None:
        memory, (elements, cells) = warp.cta.tensor_memory, _warp_region(warp, pointer, len(slots))
        loads, stores = own = _own_queues(warp)
        time = loads.agent.tick(warp.site)
        memory.shadow.read(cells, tensor_access(warp, loads, time, own))
        # The values are taken at once. Formally the load is over only at a wait::ld.
        warp.order.observe(loads.agent, time, alone=False, rows=CAUSAL + 1)
        stores.finish_until(stores.agent.time)
        warp.units.setdefault(_Unfinished, _Unfinished()).append((elements[1], warp.site))
        for slot, column in zip(slots, memory.data[elements].T.copy().view(F32), strict=True):
            warp.registers[slot] = column

    return aligned(instruction, run)


@decodes("tcgen05.st")
def store(instruction: Instruction) -> Operation:
    slots, pointer = _registers(instruction, 1), TensorPointer(instruction, 0)

    def run(warp: Warp) -> None:
        memory, (elements, cells) = warp.cta.tensor_memory, _warp_region(warp, pointer, len(slots))
        _, stores = own = _own_queues(warp)
        _check_loaded(warp, elements[1])
        memory.shadow.write(cells, tensor_access(warp, stores, stores.agent.tick(warp.site), own))
        values = np.array([warp.read(slot, U32) for slot in slots]).T
        stores.push(lambda: memory.data.__setitem__(elements, values), warp.site)

    return aligned(instruction, run)


@decodes("tcgen05.wait::ld", "tcgen05.wait::st")
def wait(instruction: Instruction) -> Operation:
    side = instruction.statement.modifiers[0] == "wait::st"

    def run(warp: Warp) -> None:
        queue = _own_queues(warp)[side]
        if not side:
            warp.units.pop(_Unfinished, None)
        queue.finish_until(queue.agent.time)
        warp.order.observe(queue.agent, queue.agent.time, alone=False)

    return aligned(instruction, run)


@decodes("tcgen05.fence::before_thread_sync")
def fence_before(_: Instruction) -> Operation:
    return lambda warp: warp.order.fence_tensor_before(warp.alone)


@decodes("tcgen05.fence::after_thread_sync")
def fence_after(_: Instruction) -> Operation:
    return lambda warp: warp.order.fence_tensor_after(warp.alone)
