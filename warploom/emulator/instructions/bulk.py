"""TMA, the bulk copy engine: linear and tensor copies, reductions, their groups, and tensor-map edits."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from warploom.emulator import tensormap, trace
from warploom.emulator.cta import Cta
from warploom.emulator.decode import Instruction, aligned, decodes
from warploom.emulator.errors import Hazard, IllegalInstruction, MemoryFault, Unsupported
from warploom.emulator.instructions.addressing import SHARED_SPACES, Pointer
from warploom.emulator.memory import CHUNK, OFFSET_MASK, RANK_SHIFT, Block
from warploom.emulator.order import CAUSAL, GLOBAL_PROXY, SHARED_PROXY, Access, Agent
from warploom.emulator.queues import Queue
from warploom.emulator.values import BF16, F16, F32, S32, U8, U16, U32, U64, Array, DType
from warploom.emulator.warp import YIELD, Operation, Signal, Warp

_RANKS = {f"{rank}d": rank for rank in range(1, 6)}
_SUMMED_TYPES = {"f32": F32, "u32": U32, "s32": S32, "f16": F16, "bf16": BF16}


class _FarSide(Protocol):
    """The side of a copy that is not its shared-memory tile."""

    bytes_inside: int

    def note(self, access: Access, write: bool) -> bool: ...
    def read(self) -> Array: ...
    def write(self, chunks: Array, add: bool) -> None: ...


class _Span:
    """Contiguous bytes, with the same methods as a tensor's box."""

    def __init__(self, block: Block, address: int, size: int, dtype: DType) -> None:
        self._block, self._chunks, self._dtype = block, block.chunks(address, size), dtype
        self.bytes_inside = size

    def note(self, access: Access, write: bool) -> bool:
        return self._block.note(self._chunks, CHUNK, access, write)

    def read(self) -> Array:
        return self._block.data.reshape(-1, CHUNK)[self._chunks].copy()

    def write(self, chunks: Array, add: bool) -> None:
        target = self._block.data.reshape(-1, CHUNK)[self._chunks].view(self._dtype)
        target[...] = target + chunks.view(self._dtype) if add else chunks.view(self._dtype)


class _Copy(NamedTuple):
    far: _FarSide
    size: int
    swizzle_bytes: int | None  # None for a linear copy

    def chunks(self, cta: Cta, offset: int) -> Array | slice:
        span = cta.shared.chunks(offset, self.size)
        if self.swizzle_bytes is None:
            return span
        return tensormap.shared_chunks(offset, self.size, self.swizzle_bytes)


_Describe = Callable[[Warp, int], _Copy]


def _async_access(warp: Warp, agent: Agent, time: int, proxy: int, atomic: bool = False) -> Access:
    clock = warp.order.clock(alone=True)
    return Access(agent, time, clock, clock[proxy], atomic=atomic)


def _read_tensor_map(warp: Warp, address: int) -> Array:
    if address % 64:
        raise MemoryFault(f"the tensor map at {address:#x} is misaligned: it needs 64 bytes")
    block = warp.grid.memory.find(address)
    return block.data.reshape(-1, CHUNK)[block.chunks(address, tensormap.SIZE)].reshape(-1)


def _describe_tensor(instruction: Instruction, position: int, stores: bool) -> _Describe:
    instruction.take("tile")
    rank = instruction.choose(_RANKS)
    pointer = Pointer(instruction, position, None)
    slots = [instruction.slot(item, S32) for item in instruction.address(position).coordinates]
    if len(slots) != rank:
        raise Unsupported(f"a {rank}d copy has {len(slots)} coordinates")

    def describe(warp: Warp, lane: int) -> _Copy:
        raw = _read_tensor_map(warp, pointer.of_lane(warp, lane))
        tensor_map = tensormap.decode(raw[: tensormap.FILLED_BYTES].tobytes())
        corner = [int(warp.read(slot, S32)[lane]) for slot in slots]
        if stores and min(corner) < 0:
            raise IllegalInstruction(f"a tensor store has the negative coordinates {corner}")
        box = tensormap.Box(tensor_map, corner, warp.grid.memory)
        return _Copy(box, tensor_map.box_bytes, tensor_map.swizzle_bytes)

    return describe


def _describe_linear(instruction: Instruction, position: int, space: str, dtype: DType) -> _Describe:
    pointer, sizes = Pointer(instruction, position, space), instruction.slot(2, U32)

    def describe(warp: Warp, lane: int) -> _Copy:
        size = int(warp.read(sizes, U32)[lane])
        if space == "global":
            address = pointer.of_lane(warp, lane)
            return _Copy(_Span(warp.grid.memory.find(address), address, size, dtype), size, None)
        return _Copy(_Span(warp.cta.shared, pointer.local_offset(warp, lane), size, dtype), size, None)

    return describe


@decodes("cp.async.bulk", "cp.reduce.async.bulk")
def bulk_copy(instruction: Instruction) -> Operation:
    reduces = instruction.statement.modifiers[0] == "reduce"
    tensor = instruction.take("tensor")
    to_space, from_space = (instruction.need("global", *SHARED_SPACES) for _ in range(2))
    instruction.take("L2::cache_hint")
    stores, dtype = to_space == "global", U8
    if reduces:
        instruction.need("add")
        if not stores:
            raise Unsupported("a bulk reduction into shared memory is not modelled")
        if not tensor:
            instruction.take("noftz")
            dtype = instruction.choose(_SUMMED_TYPES)
    if tensor:
        describe = _describe_tensor(instruction, int(not stores), stores)
    else:
        describe = _describe_linear(instruction, int(not stores), to_space if stores else from_space, dtype)
    if stores:
        instruction.need("bulk_group")
        return _store(Pointer(instruction, 1, from_space), describe, reduces)
    return _load(instruction, Pointer(instruction, 0, to_space), describe, 2 if tensor else 3, from_space)


def _load(
    instruction: Instruction, target: Pointer, describe: _Describe, at: int, from_space: str
) -> Operation:
    instruction.need("mbarrier::complete_tx::bytes")
    signal = Pointer(instruction, at, "shared::cluster")
    multicast = instruction.slot(at + 1, U16) if instruction.take("multicast::cluster") else None
    paired = instruction.take("cta_group::1", "cta_group::2") == "cta_group::2"

    def run(warp: Warp) -> Signal:
        cluster = warp.cta.cluster
        for lane in warp.lanes.tolist():
            copy, address, barrier = (
                describe(warp, lane),
                target.of_lane(warp, lane),
                signal.of_lane(warp, lane),
            )
            target.check_owner(warp, address >> RANK_SHIFT)
            mask = 1 << (address >> RANK_SHIFT) if multicast is None else int(warp.read(multicast, U16)[lane])
            if multicast is None and (address ^ barrier) >> RANK_SHIFT > paired:
                raise IllegalInstruction("a copy's mbarrier is not in the CTA that receives the data")
            for cta in cluster.members(mask):
                owner = cluster.member(cta.rank & ~1 | barrier >> RANK_SHIFT & 1) if paired else cta
                _deliver(warp, copy, (cta, address & OFFSET_MASK), (owner, barrier & OFFSET_MASK), from_space)
            if from_space == "global":
                warp.cta.count_read(copy.far.bytes_inside)
        return YIELD

    return run


def _deliver(warp: Warp, copy: _Copy, to: tuple[Cta, int], signal: tuple[Cta, int], from_space: str) -> None:
    cta, chunks = to[0].resident(), copy.chunks(*to)
    land = begin_delivery(warp, cta, chunks, signal, copy.size)
    barrier = signal[0].mbarrier(signal[1])
    proxy = GLOBAL_PROXY if from_space == "global" else SHARED_PROXY
    copy.far.note(_async_access(warp, barrier.agent, barrier.agent.time, proxy), write=False)
    warp.log(
        trace.Copy(copy.size, (barrier.signal,), None if from_space == "global" else warp.cta.rank, cta.rank)
    )
    # Copies are unordered among themselves, so each has a queue of its own.
    Queue(barrier.agent, warp.grid.backlog).push(lambda: land(copy.far.read()), warp.site)


def begin_delivery(
    warp: Warp, cta: Cta, chunks: Array | slice, signal: tuple[Cta, int], size: int
) -> Callable[[Array], None]:
    """Check an asynchronous write that completes on an mbarrier. Returns the function that lands it."""
    barrier = signal[0].resident().mbarrier(signal[1])
    barrier.check_use(warp.order.clock(alone=True), from_afar=True)
    time = barrier.begin_copy(warp.site)
    cta.shared.note(chunks, CHUNK, _async_access(warp, barrier.agent, time, SHARED_PROXY), write=True)
    cta.async_users[barrier.agent] = time, False
    issued = warp.order.clock(alone=True)[CAUSAL].copy()

    def land(data: Array) -> None:
        cta.shared.data.reshape(-1, CHUNK)[chunks] = data
        barrier.finish_copy(size, issued)

    return land


class _StoreQueues(dict[int, tuple[Queue, Queue]]):
    """For each lane that has stored: the reads of shared memory, and the writes of global memory."""


def _store(source: Pointer, describe: _Describe, reduces: bool) -> Operation:
    def issue(warp: Warp, lane: int) -> None:
        cta, copy = warp.cta, describe(warp, lane)
        chunks = copy.chunks(cta, source.local_offset(warp, lane))
        reads, writes = (warp.queue((side, lane), "a bulk store") for side in ("bulk read", "bulk write"))
        warp.units.setdefault(_StoreQueues, _StoreQueues())[lane] = reads, writes
        time = reads.agent.tick(warp.site)
        cta.shared.note(chunks, CHUNK, _async_access(warp, reads.agent, time, SHARED_PROXY), write=False)
        cta.async_users[reads.agent] = time, True
        write = _async_access(warp, writes.agent, writes.agent.tick(warp.site), GLOBAL_PROXY, reduces)
        if copy.far.note(write, write=True):
            warp.grid.note_unordered_sum()
        warp.grid.launch.global_bytes_written += copy.far.bytes_inside
        warp.log(trace.Copy(copy.size, ((reads, time), (writes, write.time)), cta.rank, None))
        taken: list[Array] = []

        def land() -> None:
            reads.finish_until(time)
            copy.far.write(taken[0], reduces)

        reads.push(lambda: taken.append(cta.shared.data.reshape(-1, CHUNK)[chunks].copy()), warp.site)
        writes.push(land, warp.site)

    def run(warp: Warp) -> Signal:
        lanes = warp.lanes.tolist()
        if len(lanes) > 1 and not reduces and len(set(source.addresses(warp).tolist())) == 1:
            warp.grid.report(
                Hazard("repeated-store", f"{len(lanes)} lanes issue the same store", warning=True)
            )
            lanes = lanes[:1]
        for lane in lanes:
            issue(warp, lane)
        return YIELD

    return run


def _active_queues(warp: Warp) -> list[tuple[Queue, Queue]]:
    by_lane = warp.units.get(_StoreQueues, {})
    return [queues for lane, queues in by_lane.items() if warp.mask is None or warp.mask[lane]]


@decodes("cp.async.bulk.commit_group")
def commit(_: Instruction) -> Operation:
    def run(warp: Warp) -> None:
        for reads, writes in _active_queues(warp):
            reads.commit()
            writes.commit()

    return run


@decodes("cp.async.bulk.wait_group")
def wait(instruction: Instruction) -> Operation:
    sides, groups = 1 if instruction.take("read") else 2, instruction.constant(0)

    def run(warp: Warp) -> None:
        for queues in _active_queues(warp):
            for queue in queues[:sides]:
                time = queue.time_before_newest(groups)
                queue.finish_until(time)
                warp.log(trace.Await((queue, time)))
                warp.order.observe(queue.agent, time, alone=True)  # groups belong to one thread

    return run


@decodes("tensormap.replace")
def replace_field(instruction: Instruction) -> Operation:
    instruction.need("tile")
    instruction.need("b1024")
    field = instruction.need("global_address", "global_dim", "global_stride")
    pointer = Pointer(instruction, 0, instruction.take("global", "shared::cta"))
    dtype = instruction.choose({"b32": U32, "b64": U64})
    dimension = 0 if field == "global_address" else instruction.constant(1)
    values = instruction.slot(len(instruction.operands) - 1, dtype)

    def run(warp: Warp) -> None:
        block, addresses = pointer.resolve(warp)
        for address, value in zip(addresses.tolist(), warp.active(values, dtype).tolist(), strict=True):
            raw = block.data.reshape(-1, CHUNK)[block.chunks(address, tensormap.SIZE)].reshape(-1)
            tensormap.replace(raw, field, dimension, value)

    return run


@decodes("tensormap.cp_fenceproxy")
def publish_tensor_map(instruction: Instruction) -> Operation:
    target, source = (
        Pointer(instruction, 0, instruction.need("global")),
        Pointer(instruction, 1, "shared::cta"),
    )
    for modifier in ("shared::cta", "tensormap::generic", "release"):
        instruction.need(modifier)
    instruction.need("cta", "cluster", "gpu", "sys")

    def run(warp: Warp) -> None:
        shared = warp.cta.shared
        raw = shared.data.reshape(-1, CHUNK)[shared.chunks(source.local_offset(warp, 0), tensormap.SIZE)]
        _read_tensor_map(warp, target.of_lane(warp, 0))[:] = raw.reshape(-1)

    return aligned(instruction, run)
