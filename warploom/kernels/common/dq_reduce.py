"""How each key tile adds its partial dQ to the fp32 accumulator, in any order or in a fixed one."""

from typing import Any

import cutlass
from cutlass import Float32, Int32, cute

from warploom.kernels.common.channel import Channel
from warploom.kernels.common.gradients import FLOATS, QueryBlocks
from warploom.kernels.common.precise import NoRowSums, RowSums
from warploom.kernels.common.schedule import Scheduler
from warploom.kernels.common.tracing import quotient
from warploom.kernels.spec import KernelSpec


class PartialDq(Channel):
    """A channel for what a key tile adds to a block's dQ. Each CTA of the tile sends that in `pieces`."""

    def __init__(
        self, smem: Any, spec: KernelSpec, pieces: int, stages: int, producer_warps: int, rank: Int32 = 0
    ) -> None:
        super().__init__(smem, stages, consumer_warps=1, producer_warps=producer_warps)
        self.spec, self.pieces, self.first_piece = spec, pieces, rank * pieces
        self.size = spec.config.tile_q * spec.qk_dim // (pieces * spec.config.ctas)
        self._buffer = smem.allocate_array(Float32, stages * self.size, byte_alignment=128)

    @property
    def piece(self) -> cute.Pointer:
        return self._buffer + cute.assume(self.stage * self.size, divby=FLOATS)


@cute.jit
def dq_reduce(
    partials: PartialDq, row_sums: RowSums | NoRowSums, tiles: Scheduler, blocks: QueryBlocks
) -> None:
    """The role of one warp."""
    tile = tiles.next()
    while tile.exists:
        walk, first = tiles.walk(tile), blocks.first(partials.spec, tile.sequence, tile.other_start)
        for head in cutlass.range(tile.other_head, tile.other_head + walk.heads, unroll=1):
            for step in cutlass.range(walk.count, unroll=1):
                block = walk.block(step)
                _add_block(partials, row_sums, blocks.scratch, (head, first + block), walk.dq_order(block))
        tile = tiles.next()


def _add_block(
    partials: PartialDq, row_sums: Any, scratch: Any, at: tuple[Int32, Int32], order: Int32
) -> None:
    spec, (head, block), totals = partials.spec, at, row_sums.take()
    if spec.deterministic:
        counter = scratch.dq_order[head, None].iterator + block
        _wait_for_earlier_tiles(counter, order, spec.config.ctas)
    if spec.corrects_dq:
        row_sums.add(totals, scratch.row_sums[head, block, None].iterator)
    for piece in range(partials.pieces):
        offset = (partials.first_piece + piece) * partials.size
        _add_piece(partials, scratch.dq_accum[head, block, None].iterator + offset)
    if spec.deterministic:
        if spec.corrects_dq:
            cute.arch.sync_warp()
        _admit_next_tile(counter)


def _add_piece(partials: PartialDq, target: cute.Pointer) -> None:
    partials.wait()
    with cute.arch.elect_one():
        cute.arch.inline_ptx(
            "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 "
            f"[{{$r0}}], [{{$r1}}], {4 * partials.size};",
            read_only_args=[target.toint(), partials.piece.toint()],
        )
        cute.arch.cp_async_bulk_commit_group()
        cute.arch.cp_async_bulk_wait_group(0, read=True)
    partials.release()


@cute.jit
def _wait_for_earlier_tiles(counter: cute.Pointer, order: Int32, ctas: cutlass.Constexpr) -> None:
    """Each CTA of a tile adds 1."""
    while quotient(cute.arch.load(counter, Int32, sem="acquire", scope="gpu"), ctas) != order:
        pass


def _admit_next_tile(counter: cute.Pointer) -> None:
    with cute.arch.elect_one():
        cute.arch.cp_async_bulk_wait_group(0)
        cute.arch.inline_ptx("red.release.gpu.global.add.s32 [{$r0}], 1;", read_only_args=[counter.toint()])
