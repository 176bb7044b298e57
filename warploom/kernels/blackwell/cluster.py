"""One CTA, or a pair whose MMAs span both. A pair halves what each SM loads and reads of the B operands.

The CTA of rank 0 *leads*: it issues the MMAs, and its commits reach both. The other's idle warp *relays*
each of its loads to the leader's barrier.
"""

import copy
from typing import Any

import cutlass
from cutlass import Int32, cute

from warploom.kernels.common.channel import Channel, initialise_barriers
from warploom.kernels.common.order import Work
from warploom.kernels.common.schedule import Scheduler
from warploom.kernels.common.tile import Tiling
from warploom.kernels.common.tma import Place, Stream
from warploom.kernels.common.tracing import Record, at_caller, compute, quotient
from warploom.kernels.spec import KernelSpec

LEADER = 0


def in_cta(pointer: cute.Pointer, rank: Int32) -> Int32:
    """The address of the same place in that CTA's shared memory."""
    return compute("mapa.shared::cluster.u32 $0, $1, $2;", [Int32(pointer.toint()), Int32(rank)], Int32)


def _arrive_at_leader(barrier: cute.Pointer, releases: bool = True) -> None:
    """It releases at most this CTA's shared memory. A whole release would wait for every global store."""
    address = in_cta(barrier, LEADER)
    with cute.arch.elect_one():
        if releases:
            cute.arch.inline_ptx("fence.release.sync_restrict::shared::cta.cluster;")
        cute.arch.inline_ptx(
            "mbarrier.arrive.relaxed.cluster.shared::cluster.b64 _, [{$r0}];", read_only_args=[address]
        )


class _ToLeader(Channel):
    """The warps of both CTAs arrive on the leader's barriers."""

    crosses = True

    def arrive(self, barrier: cute.Pointer) -> None:
        _arrive_at_leader(barrier, releases=self.in_shared_memory)


class _TensorToLeader(_ToLeader):
    in_shared_memory = False


class Relay(Record):
    """Takes a stream's place in the loader's loop."""

    def __init__(self, channel: Channel) -> None:
        self._channel = copy.copy(channel)
        self._channel.crosses = not isinstance(channel, Stream)  # this CTA's own loader fills a stream

    def look_ahead(self, place: Place) -> None: ...

    @at_caller
    def load(self, place: Place | None = None, rider: Any = None) -> None:
        self._channel.wait()
        _arrive_at_leader(self._channel.full)
        self._channel.advance()


class _PairScheduler(Scheduler):
    """Both CTAs work on each tile. The leader claims its number, and sends that on."""

    def __init__(self, smem: Any, tiling: Tiling, work: Work, consumer_warps: int, rank: Int32) -> None:
        super().__init__(smem, tiling, work, consumer_warps)
        self._rank, self._mail = rank, _ToLeader(smem, 1, consumer_warps=1)
        self._number = smem.allocate_tensor(Int32, cute.make_layout(1))

    def initialise(self) -> None:
        super().initialise()
        self._mail.initialise()

    def place_in_grid(self) -> tuple[Int32, Int32]:
        index, count = super().place_in_grid()
        return quotient(index, 2), quotient(count, 2)

    @cute.jit
    def open_counter(self) -> None:
        if self._rank == LEADER:
            Scheduler.open_counter(self)

    @cute.jit
    def claim(self, claims: Int32) -> Int32:
        index = Int32(0)
        if self._rank == LEADER:
            index = Scheduler.claim(self, claims)
            self._send(index)
        else:
            self._mail.wait()
            index = self._number[0]
            self._mail.release(after_loads=True)
        return index

    def _send(self, index: Int32) -> None:
        self._mail.acquire()
        number, full = in_cta(self._number.iterator, 1), in_cta(self._mail.full, 1)
        with cute.arch.elect_one():
            cute.arch.inline_ptx("st.shared::cluster.b32 [{$r0}], {$r1};", read_only_args=[number, index])
            cute.arch.inline_ptx(
                "mbarrier.arrive.release.cluster.shared::cluster.b64 _, [{$r0}];", read_only_args=[full]
            )
        self._mail.advance()


class Cluster(Record):
    def __init__(self, spec: KernelSpec) -> None:
        self.ctas, self.paired = spec.config.ctas, spec.config.ctas > 1
        self.rank = cute.arch.make_warp_uniform(cute.arch.block_idx_in_cluster()) if self.paired else LEADER

    def from_mmas(self, smem: Any, stages: int, consumer_warps: int, copies: int = 1) -> Channel:
        """A channel in tensor memory that the MMAs fill, for so many warps in each CTA."""
        return (_TensorToLeader if self.paired else Channel)(
            smem, stages, self.ctas * consumer_warps, copies=copies
        )

    def to_mmas(
        self, smem: Any, stages: int, producer_warps: int, copies: int = 1, is_released: bool = False
    ) -> Channel:
        """A signal about tensor memory, from so many warps in each CTA. A commit may release its stages."""
        return (_TensorToLeader if self.paired else Channel)(
            smem, stages, int(is_released), self.ctas * producer_warps, copies
        )

    def staged_for_mmas(self, smem: Any, producer_warps: int) -> Channel:
        """An operand that so many warps of each CTA write to their shared memory. A commit releases it."""
        return (_ToLeader if self.paired else Channel)(smem, 1, 1, self.ctas * producer_warps)

    def split_rows(self, stream: Stream) -> Stream:
        """Each CTA of a pair loads its own rows of each tile."""
        return self._split(stream, stream.shape.positions, 0)

    def split_columns(self, stream: Stream) -> Stream:
        return self._split(stream, 0, stream.shape.columns)

    def _split(self, stream: Stream, rows: int, columns: int) -> Stream:
        if self.paired:
            stream.corner = self.rank * rows, self.rank * columns
            self.expect_relay(stream)
        return stream

    def expect_relay(self, channel: Channel) -> None:
        channel.crosses, channel.producer_warps = True, channel.producer_warps + 1 - self.rank

    def scheduler(self, smem: Any, tiling: Tiling, work: Work, consumer_warps: int) -> Scheduler:
        if self.paired:
            return _PairScheduler(smem, tiling, work, consumer_warps, self.rank)
        return Scheduler(smem, tiling, work, consumer_warps)

    @at_caller
    def initialise(self, *parts: Any) -> None:
        initialise_barriers(parts)
        self.synchronise()

    @at_caller
    def synchronise(self) -> None:
        """For every warp."""
        if self.paired:
            cute.arch.cluster_arrive()
            cute.arch.cluster_wait()
        else:
            cute.arch.sync_threads()

    @at_caller
    def meet(self) -> None:
        """For every warp of a pair. It says only that both CTAs run, and orders no memory."""
        if self.paired:
            cute.arch.cluster_arrive_relaxed()
            cute.arch.cluster_wait()

    @cute.jit
    def lead_or_relay(self, lead: cutlass.Constexpr, relay: cutlass.Constexpr) -> None:
        if cutlass.const_expr(not self.paired):
            lead()
        else:
            if self.rank == LEADER:
                lead()
            else:
                relay()
