"""How each key tile adds its partial dQ to the fp32 accumulator, in any order or in a fixed one."""

from typing import Any

import cutlass
from cutlass import Constexpr, Float32, Int32, Int64, cute

from warploom.kernels.common.call import Scratch
from warploom.kernels.common.channel import Channel
from warploom.kernels.common.query_blocks import FLOATS, QueryBlocks
from warploom.kernels.common.row_sums import RowSums
from warploom.kernels.common.schedule import Scheduler
from warploom.kernels.common.tracing import Record, at_caller, least, quotient, variables
from warploom.kernels.spec import KernelSpec


class PartialDq(Channel):
    """A channel for what a key tile adds to a block's dQ. Each CTA of the tile sends that in `pieces`.

    A stage is busy for a whole trip to L2, so the reductions of several stages are in flight at once.
    """

    def __init__(
        self, smem: Any, spec: KernelSpec, columns: int, stages: int, producer_warps: int, rank: Int32 = 0
    ) -> None:
        """A piece has so many `columns`, but the last may have fewer."""
        super().__init__(smem, stages, consumer_warps=1, producer_warps=producer_warps)
        rows, self.spec, self.pieces = (
            spec.config.tile_q // spec.config.ctas,
            spec,
            -(-spec.qk_dim // columns),
        )
        self.size, self._total, self._first = rows * columns, rows * spec.qk_dim, rank * rows * spec.qk_dim
        self._buffer = smem.allocate_array(Float32, stages * self.size, byte_alignment=128)
        self._rank, self._oldest, self._in_flight = rank, self.fork(), variables(Int32, 1, 0)

    @property
    def piece(self) -> cute.Pointer:
        return self._buffer + cute.assume(self.stage * self.size, divby=FLOATS)

    def add_block(
        self, row_sums: RowSums, scratch: Scratch, at: tuple[Int32, Int32], is_drained: bool
    ) -> None:
        if self.spec.corrects_dq:
            row_sums.add_to(scratch.row_sums[*at, None].iterator + self._rank * self.spec.config.tile_q)
        self._add_to(scratch.dq_accum[*at, None].iterator, is_drained)

    @cute.jit
    def _add_to(self, sums: cute.Pointer, is_drained: Constexpr) -> None:
        """Start the reductions of one block, and leave the producer a free stage.

        `is_drained` says that none of an earlier block is still in flight.
        """
        for offset in cutlass.range(0, self._total, self.size, unroll=1):
            self.wait()
            self._start(sums + (self._first + offset), self._total - offset)
            if cutlass.const_expr(not is_drained or self.pieces >= self.stages):
                self.retire(self.stages - 1)

    def _start(self, target: cute.Pointer, left: Int32) -> None:
        size = least(left, self.size) if self._total % self.size else Int32(self.size)
        with cute.arch.elect_one():
            cute.arch.inline_ptx(
                "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [{$r0}], [{$r1}], {$r2};",
                read_only_args=[target.toint(), self.piece.toint(), 4 * size],
            )
            cute.arch.cp_async_bulk_commit_group()
        self._in_flight[0] += 1
        self.advance()

    @cute.jit
    def retire(self, pending: Constexpr, added: Constexpr = False) -> None:
        """Free the stages of all but the newest `pending` pieces, once they are read, or even `added`."""
        with cute.arch.elect_one():
            cute.arch.cp_async_bulk_wait_group(pending, read=not added)
        for _ in cutlass.range(pending, self._in_flight[0], unroll=1):
            self._oldest.release()
        self._in_flight[0] = least(self._in_flight[0], pending)


class _AnyOrder(Record):
    drains = False

    def __init__(self, partials: PartialDq) -> None:
        self._leaves_some_in_flight = partials.stages > 1

    def enter(self, scratch: Scratch, at: tuple[Int32, Int32], order: Int32) -> None: ...
    def leave(self, scratch: Scratch, at: tuple[Int32, Int32]) -> None: ...
    def end_tile(self) -> None: ...

    @at_caller
    def end(self) -> None:
        """Shared memory must outlive its readers."""
        if self._leaves_some_in_flight:
            with cute.arch.elect_one():
                cute.arch.cp_async_bulk_wait_group(0, read=True)


class _FixedOrder(Record):
    """A block's counter says how many CTAs have added to it, and so whose turn it is.

    Reading a counter, a reduction, and admitting the next tile each take a trip to L2. So the warp reads the
    next block's counter while a block is in flight. Where blocks are brief, it even starts the next block
    before it admits anyone to this one. It never waits for a turn while another tile waits for it.
    """

    def __init__(self, partials: PartialDq) -> None:
        self._partials, self._spec = partials, partials.spec
        self._runs_ahead = self._spec.family == "blackwell" and partials.stages > partials.pieces
        self.drains = not self._runs_ahead
        self._owed = variables(Int64, 1, 0)  # the address of the counter of the block in flight

    @cute.jit
    def enter(self, scratch: Scratch, at: tuple[Int32, Int32], order: Int32) -> None:
        counter = _counter(scratch, at)
        turn = self._turn(counter)
        if not self._runs_ahead or turn != order:
            self._admit(pending=0)
        while turn != order:
            turn = self._turn(counter)

    def leave(self, scratch: Scratch, at: tuple[Int32, Int32]) -> None:
        if self._runs_ahead:
            self._admit(pending=self._partials.pieces)
        if self._spec.corrects_dq:
            cute.arch.sync_warp()  # every lane has added to the row sums
        self._owed[0] = _counter(scratch, at).toint()

    def end_tile(self) -> None:
        self._admit(pending=0)

    def end(self) -> None: ...

    def _turn(self, counter: cute.Pointer) -> Int32:
        return quotient(cute.arch.load(counter, Int32, sem="acquire", scope="gpu"), self._spec.config.ctas)

    @cute.jit
    def _admit(self, pending: Constexpr) -> None:
        if self._owed[0] != 0:
            self._partials.retire(pending, added=True)
            with cute.arch.elect_one():
                cute.arch.inline_ptx(
                    "red.release.gpu.global.add.s32 [{$r0}], 1;", read_only_args=[self._owed[0]]
                )
        self._owed[0] = Int64(0)


def _counter(scratch: Scratch, at: tuple[Int32, Int32]) -> cute.Pointer:
    return scratch.dq_order[at[0], None].iterator + at[1]


@cute.jit
def dq_reduce(partials: PartialDq, row_sums: RowSums, tiles: Scheduler, blocks: QueryBlocks) -> None:
    """The role of one warp."""
    turns, tile = (_FixedOrder if partials.spec.deterministic else _AnyOrder)(partials), tiles.next()
    while tile.exists:
        walk, first = tiles.walk(tile), blocks.first(partials.spec, tile.sequence, tile.other_start)
        for step in cutlass.range(walk.count, unroll=1):
            head, block = walk.at(step)
            turns.enter(blocks.scratch, (head, first + block), walk.dq_order(step))
            partials.add_block(row_sums, blocks.scratch, (head, first + block), turns.drains)
            turns.leave(blocks.scratch, (head, first + block))
        turns.end_tile()
        tile = tiles.next()
    turns.end()
