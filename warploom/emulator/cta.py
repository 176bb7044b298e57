"""A CTA and its cluster: the memory and barriers that their warps share, and the checks at exit."""

import math
from functools import cached_property
from typing import TYPE_CHECKING

from warploom.emulator.barriers import HardwareBarrier, MBarrier
from warploom.emulator.errors import Hazard, IllegalInstruction, MemoryFault
from warploom.emulator.launch import Dim3
from warploom.emulator.memory import OFFSET_MASK, RANK_SHIFT, SharedMemory
from warploom.emulator.order import CAUSAL, Agent, join
from warploom.emulator.tmem import TensorMemory
from warploom.emulator.values import WARP_SIZE
from warploom.emulator.warp import Warp

if TYPE_CHECKING:
    from warploom.emulator.grid import Grid

_NAMED_BARRIERS = 16


def unflatten(number: int, shape: Dim3) -> Dim3:
    return tuple(number // math.prod(shape[:axis]) % side for axis, side in enumerate(shape))


class Cluster:
    def __init__(self, grid: "Grid", number: int, place: int) -> None:
        self.index: Dim3 = unflatten(number, grid.clusters)
        self.place = place
        self.cancel_failed = False
        self.ctas = [Cta(grid, self, rank) for rank in range(grid.cluster_size)]
        for cta in self.ctas:
            cta.start()
        agent = grid.agents.get((place, "cluster"), "the cluster barrier")
        self.barrier = HardwareBarrier(agent, self.live_warps, grid.agents, grid.report)

    def live_warps(self) -> int:
        return sum(len(cta.warps) for cta in self.ctas)

    def member(self, rank: int) -> "Cta":
        if rank >= len(self.ctas):
            raise MemoryFault(f"a shared address is out of bounds: the cluster has no CTA of rank {rank}")
        return self.ctas[rank]

    def members(self, mask: int) -> list["Cta"]:
        return [self.member(rank) for rank in range(mask.bit_length()) if mask >> rank & 1]


class Cta:
    def __init__(self, grid: "Grid", cluster: Cluster, rank: int) -> None:
        self.grid, self.cluster, self.rank = grid, cluster, rank
        launch = grid.launch
        self.slot = cluster.place * grid.cluster_size + rank
        self.index_in_cluster: Dim3 = unflatten(rank, launch.cluster)
        corners = zip(cluster.index, launch.cluster, self.index_in_cluster, strict=True)
        self.index: Dim3 = tuple(corner * side + offset for corner, side, offset in corners)
        self._number = sum(at * math.prod(launch.grid[:axis]) for axis, at in enumerate(self.index))
        self.name = f"CTA {self.index}"
        size = grid.program.kernel.dynamic_shared_offset + launch.dynamic_shared_bytes
        self.shared = SharedMemory(size, grid.agents, grid.report)
        self.mbarriers: dict[int, MBarrier] = {}
        self.spare_registers = 0  # given up with setmaxnreg, counted for one lane
        self.register_requests: dict[tuple[int, int], int] = {}  # by warpgroup and turn
        self.warps: list[Warp] = []
        self.async_users: dict[Agent, tuple[int, bool]] = {}  # the last use of shared memory; is it a store?
        self._barriers: dict[int, HardwareBarrier] = {}
        self._known_at_exit = grid.agents.new_clock()

    def start(self) -> None:
        launch = self.grid.launch
        self.warps = [Warp(self, n, launch.threads - n * WARP_SIZE) for n in range(launch.warps)]

    def count_mma(self, flops: int) -> None:
        self.grid.launch.mma_flops += flops
        self.grid.launch.mma_flops_by_cta[self._number] += flops

    def count_read(self, size: int) -> None:
        self.grid.launch.global_bytes_read += size
        self.grid.launch.bytes_read_by_cta[self._number] += size

    @cached_property
    def tensor_memory(self) -> TensorMemory:
        return TensorMemory(self.grid.tensor_columns(self.slot), self.grid.agents, self.grid.report)

    def barrier(self, number: int) -> HardwareBarrier:
        if not 0 <= number < _NAMED_BARRIERS:
            raise IllegalInstruction(f"barrier {number} does not exist: a CTA has {_NAMED_BARRIERS}")
        if number not in self._barriers:
            agents, report = self.grid.agents, self.grid.report
            agent = agents.get((self.slot, "barrier", number), f"barrier {number}")
            self._barriers[number] = HardwareBarrier(agent, lambda: len(self.warps), agents, report)
        return self._barriers[number]

    def locate(self, address: int) -> tuple["Cta", int]:
        """The CTA that a shared address belongs to, and the offset in it."""
        owner = self.cluster.member(address >> RANK_SHIFT)
        return owner.resident(), address & OFFSET_MASK

    def resident(self) -> "Cta":
        if not self.warps:
            self.grid.report(Hazard("early-exit", f"{self.name} has exited, and its shared memory is gone"))
        return self

    def mbarrier(self, offset: int) -> MBarrier:
        if offset not in self.mbarriers:
            raise Hazard(
                "mbarrier", f"no mbarrier is initialised at shared address {offset:#x} of {self.name}"
            )
        return self.mbarriers[offset]

    def retire(self, warp: Warp) -> None:
        self.warps.remove(warp)
        clock = warp.order.release(alone=False)
        join(self._known_at_exit, clock)
        for barrier in (*self._barriers.values(), self.cluster.barrier):
            barrier.settle()
        if not self.warps:
            self._check_exit()

    def _check_exit(self) -> None:
        for agent, (time, is_store) in self.async_users.items():
            if self._known_at_exit[CAUSAL, agent.index] < time:
                message = f"{self.name} exits without waiting for {agent.describe(time)}"
                self.grid.report(Hazard("early-exit", f"{message}, which uses its memory", warning=is_store))
        if "tensor_memory" in self.__dict__:
            self.tensor_memory.check_freed()
