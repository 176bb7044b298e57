"""Blackwell's MMA for one CTA or a pair, the copy that feeds it, and the commit that reports on both."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from warploom.emulator import matrix, trace
from warploom.emulator.cta import Cta
from warploom.emulator.decode import Instruction, decodes
from warploom.emulator.errors import Hazard, IllegalInstruction, Unsupported
from warploom.emulator.instructions.addressing import Pointer
from warploom.emulator.instructions.tcgen05 import TensorPointer, cta_group, tensor_access
from warploom.emulator.memory import CHUNK, OFFSET_MASK, RANK_SHIFT
from warploom.emulator.order import CAUSAL, FORMAL, SHARED_PROXY, TENSOR, Access, join
from warploom.emulator.ptx import Address, Vector
from warploom.emulator.queues import Queue
from warploom.emulator.tmem import ROWS
from warploom.emulator.values import (
    BF16,
    E4M3,
    E5M2,
    F16,
    F32,
    PRED,
    U8,
    U16,
    U32,
    U64,
    Array,
    DType,
    widen,
)
from warploom.emulator.warp import YIELD, Operation, Signal, Warp

_KINDS = {"kind::f16": (F16, BF16), "kind::f8f6f4": (E4M3, E5M2)}
_MODELLED_BITS = 3 << 4 | 1 << 7 | 1 << 10 | 15 << 13 | 63 << 17 | 31 << 24
_A_COLUMNS = matrix.K_BYTES // 4
_EVERY_ROW = slice(0, ROWS)
_COPIES = "tcgen05.cp"


class _Shape(NamedTuple):
    """An instruction descriptor. M and N are those of the whole pair."""

    m: int
    n: int
    a_type: DType
    b_type: DType
    a_mn_major: bool
    b_mn_major: bool
    sign: int


@cache
def _shape(descriptor: int, types: tuple[DType, ...], group: int) -> _Shape:
    if descriptor & ~_MODELLED_BITS or descriptor >> 4 & 3 != 1:
        raise Unsupported(
            f"the instruction descriptor {descriptor:#010x} asks for a form that is not modelled"
        )
    m, n = (descriptor >> 24 & 31) << 4, (descriptor >> 17 & 63) << 3
    if m not in (64 * group, 128 * group) or not 0 < n <= 256 or n % (16 if m > 64 else 8):
        raise IllegalInstruction(f"tcgen05.mma has no shape {m} x {n} for cta_group::{group}")
    a_type, b_type, negate_a, negate_b, a_major, b_major = (
        descriptor >> bit & 1 for bit in (7, 10, 13, 14, 15, 16)
    )
    return _Shape(
        m, n, types[a_type], types[b_type], bool(a_major), bool(b_major), (-1) ** (negate_a + negate_b)
    )


class _Placement(NamedTuple):
    """Where one CTA's rows of D lie in tensor memory."""

    rows: slice | Array
    folded: bool  # 64 rows on 128 lanes, each with half of the columns

    def product(self, a: Array, b: Array) -> Array:
        """If A is in tensor memory, each folded half reads it from its own lanes, as CUTLASS lays it out."""
        if self.folded and len(a) == ROWS:
            return np.concatenate([x @ y for x, y in zip(np.vsplit(a, 2), np.hsplit(b, 2), strict=True)])
        return np.concatenate(np.hsplit(a @ b, 2)) if self.folded else a @ b


def _placement(shape: _Shape, group: int, lane: int, stationary: bool) -> _Placement:
    if stationary and (group > 1 or shape.n not in (64, 128, 256)):
        raise IllegalInstruction(f"tcgen05.mma.ws has no shape {shape.m} x {shape.n} for cta_group::{group}")
    if (shape.m, group) == (64, 1) and lane in (0, 16) and not stationary:
        row = np.arange(64)
        return _Placement(32 * (row // 16) + row % 16 + lane, folded=False)
    if lane:
        raise IllegalInstruction(f"an MMA's operand cannot start at lane {lane} of tensor memory")
    return _Placement(_EVERY_ROW, folded=shape.m == 64 * group)


class _OpenAccumulators(dict[tuple[int, int, int, int], int]):
    """(first column, columns, M, first lane) of each accumulator of a warp's MMAs, and its last MMA."""


def _queue(warp: Warp) -> Queue:
    return warp.queue("tcgen05.mma", "the tcgen05.mma")


def _copies(warp: Warp) -> tuple[Queue, ...]:
    """A warp's MMAs come after its earlier copies. A copy comes after nothing that was not waited for."""
    return (warp.queues[_COPIES],) if _COPIES in warp.queues else ()


def _ctas(warp: Warp, group: int) -> list[Cta]:
    first = warp.cta.rank // group * group
    return [warp.cta.cluster.member(first + n).resident() for n in range(group)]


def _check_chain(warp: Warp, queue: Queue, key: tuple[int, int, int, int]) -> None:
    """Two MMAs are ordered on an accumulator only if its address and shape are the same."""
    accumulators = warp.units.setdefault(_OpenAccumulators, _OpenAccumulators())
    order, index = warp.order, queue.agent.index
    finished = max(order.clock(alone=True)[FORMAL, index], order.tensor_visible[index])
    for other, time in accumulators.items():
        is_interleaved = other[2] == key[2] and other[3] != key[3]  # two of 64 rows, on lanes of their own
        meets = other[0] < key[0] + key[1] and key[0] < other[0] + other[1] and not is_interleaved
        if other != key and time > finished and meets:
            message = f"this MMA overlaps the accumulator of {queue.agent.describe(time)}, of another shape"
            warp.grid.report(Hazard("unpublished", message, warning=True))
    accumulators[key] = queue.agent.time


class _Mma:
    def __init__(self, instruction: Instruction) -> None:
        self.group, self.types = cta_group(instruction), instruction.choose(_KINDS)
        instruction.take("collector::a::discard")
        self.stationary = bool(instruction.take("ws"))
        self.d = TensorPointer(instruction, 0)
        in_tensor_memory = isinstance(instruction.operands[1], Address)
        self.a = TensorPointer(instruction, 1) if in_tensor_memory else instruction.slot(1, U64)
        self.b, self.descriptor = instruction.slot(2, U64), instruction.slot(3, U32)
        masked = isinstance(instruction.operands[4], Vector)
        self.disabled_lanes = instruction.slots(4, U32) if masked else []
        self.keeps = instruction.slot(4 + masked, PRED)
        if len(instruction.operands) > 5 + masked and (not self.stationary or instruction.constant(5)):
            raise Unsupported("scale-input-d and the zero-column mask are not modelled")

    def __call__(self, warp: Warp) -> None:
        for _ in warp.lanes:  # it acts once for each thread
            self._issue(warp)

    def _issue(self, warp: Warp) -> None:
        if any(warp.uniform(slot, U32) for slot in self.disabled_lanes):
            raise Unsupported("disable-output-lane is not modelled")
        shape = _shape(warp.uniform(self.descriptor, U32), self.types, self.group)
        ctas, queue, keeps = _ctas(warp, self.group), _queue(warp), warp.uniform(self.keeps, PRED)
        time, clock = queue.agent.tick(warp.site), warp.order.clock(warp.alone)
        shared_read = Access(queue.agent, time, clock, clock[SHARED_PROXY])

        b = matrix.layout(
            warp.uniform(self.b, U64), shape.n // self.group, shape.b_type, shape.b_mn_major, True
        )
        lane, column = self.d.read(warp)
        placement = _placement(shape, self.group, lane, self.stationary)
        columns = shape.n // 2 if placement.folded else shape.n
        _check_chain(warp, queue, (column, columns, shape.m, lane))
        parts = []
        for cta in ctas:
            b.note_read(cta.shared, shared_read)
            cta.async_users[queue.agent] = time, False
            read_a = self._a_reader(warp, cta, shape, shared_read)
            elements, cells = cta.tensor_memory.region(placement.rows, column, columns)
            cta.tensor_memory.shadow.write(cells, tensor_access(warp, queue, time, (queue, *_copies(warp))))
            parts.append((read_a, elements, cta.tensor_memory.data.view(F32)))
            cta.count_mma(2 * shape.m // self.group * shape.n * matrix.K_BYTES // shape.a_type.itemsize)
        read = (shape.n + shape.m * (not isinstance(self.a, TensorPointer))) * matrix.K_BYTES // self.group
        warp.log(trace.Multiply(shape.n, read, tuple(cta.rank for cta in ctas), folded=placement.folded))

        def finish() -> None:
            b_values = shape.sign * np.concatenate([b.values(cta.shared) for cta in ctas]).T
            for read_a, elements, data in parts:
                product = placement.product(read_a(), b_values)
                if keeps:
                    data[elements] += product
                else:
                    data[elements] = product

        queue.push(finish, warp.site)

    def _a_reader(self, warp: Warp, cta: Cta, shape: _Shape, shared_read: Access) -> Callable[[], Array]:
        rows = shape.m // self.group
        if not isinstance(self.a, TensorPointer):
            a = matrix.layout(warp.uniform(self.a, U64), rows, shape.a_type, shape.a_mn_major, True)
            a.note_read(cta.shared, shared_read)
            return lambda: a.values(cta.shared)
        if shape.a_mn_major:
            raise IllegalInstruction("A in tensor memory must be K-major")
        lane, column = self.a.read(warp)
        placement = _placement(shape, self.group, lane, self.stationary)
        memory, queue = cta.tensor_memory, _queue(warp)
        elements, cells = memory.region(placement.rows, column, _A_COLUMNS)
        access = tensor_access(warp, queue, shared_read.time, _copies(warp))
        access.clock[CAUSAL, queue.agent.index] = access.time  # in order in practice, but by no rule
        memory.shadow.read(cells, access)
        return lambda: widen(memory.data[elements], shape.a_type)


@decodes("tcgen05.mma")
def multiply(instruction: Instruction) -> Operation:
    return _Mma(instruction)


@decodes("tcgen05.cp")
def copy(instruction: Instruction) -> Operation:
    """16 bytes of each of 64 rows, from shared memory to both halves of the lanes."""
    group = cta_group(instruction)
    instruction.need("64x128b")
    instruction.need("warpx2::02_13")
    target, source = TensorPointer(instruction, 0), instruction.slot(1, U64)

    def issue(warp: Warp) -> None:
        (lane, column), ctas = target.read(warp), _ctas(warp, group)
        if lane:
            raise IllegalInstruction(f"a copy cannot start at lane {lane} of tensor memory")
        queue, rows = warp.queue(_COPIES, "the tcgen05.cp"), ROWS // 2
        layout = matrix.layout(warp.uniform(source, U64), rows, F16, False, True, CHUNK)
        time, clock, parts = queue.agent.tick(warp.site), warp.order.clock(warp.alone), []
        for cta in ctas:
            layout.note_read(cta.shared, Access(queue.agent, time, clock, clock[SHARED_PROXY]))
            cta.async_users[queue.agent] = time, False
            elements, cells = cta.tensor_memory.region(_EVERY_ROW, column, CHUNK // U32.itemsize)
            cta.tensor_memory.shadow.write(cells, tensor_access(warp, queue, time, ()))
            parts.append((cta, elements))
        warp.log(trace.Multiply(0, rows * CHUNK, tuple(cta.rank for cta in ctas)))

        def finish() -> None:
            for cta, elements in parts:
                words = cta.shared.table(U8, CHUNK).take(layout.chunks[:, 0], axis=0).view(U32)
                cta.tensor_memory.data[elements] = np.tile(words, (2, 1))

        _queue(warp).push(finish, warp.site)  # before the MMAs and commits that follow

    def run(warp: Warp) -> None:
        for _ in warp.lanes:
            issue(warp)

    return run


@decodes("tcgen05.commit")
def commit(instruction: Instruction) -> Operation:
    cta_group(instruction)
    instruction.need("mbarrier::arrive::one")
    instruction.need("b64")
    pointer = Pointer(instruction, 0, instruction.need("shared::cluster"))
    multicast = instruction.slot(1, U16) if instruction.take("multicast::cluster") else None

    def signal(warp: Warp, cta: Cta, offset: int) -> None:
        queue, barrier, site = _queue(warp), cta.resident().mbarrier(offset), warp.site
        clock = warp.order.release(alone=True)
        barrier.check_use(clock, from_afar=True)
        join(clock[TENSOR], clock[FORMAL])  # a commit includes the fence::before_thread_sync
        for each in (queue, *_copies(warp)):
            clock[:, each.agent.index] = each.agent.time

        def arrive() -> None:
            if cta.warps:
                barrier.arrive(1, clock)
            else:  # the barrier's agent may belong to the next CTA by now
                message = f"the commit at {site} arrives after {cta.name} has exited"
                warp.grid.report(Hazard("early-exit", message, warning=True))

        warp.log(trace.Commit(barrier.signal))
        queue.push(arrive, site)

    def run(warp: Warp) -> Signal:
        for lane in warp.lanes.tolist():
            address = pointer.of_lane(warp, lane)
            mask = 1 << (address >> RANK_SHIFT) if multicast is None else int(warp.read(multicast, U16)[lane])
            for cta in warp.cta.cluster.members(mask):
                signal(warp, cta, address & OFFSET_MASK)
        return YIELD

    return run
