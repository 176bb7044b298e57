"""How each key tile adds its share of dQ to the sums, in any order or in a fixed one."""

from typing import Any

import cutlass
from cutlass import Float32, Int32, cute

from warploom.kernels.common.call import Options
from warploom.kernels.common.channel import Channel
from warploom.kernels.common.gradients import FLOATS, Scratch
from warploom.kernels.common.precise import NoRowSums, RowSums
from warploom.kernels.common.schedule import Scheduler, query_blocks
from warploom.kernels.common.tracing import quotient
from warploom.kernels.spec import KernelSpec


class Shares(Channel):
    """A channel for pieces of a key tile's share of dQ. Each CTA of a tile has `pieces` of a block's sums."""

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
def add_to_sums(
    shares: Shares, row_sums: RowSums | NoRowSums, tiles: Scheduler, scratch: Scratch, options: Options
) -> None:
    """The role of one warp."""
    spec = shares.spec
    tile = tiles.next()
    while tile.exists:
        blocks, first_block = query_blocks(spec, options, tile), scratch.first_block_of(spec, tile)
        for head in cutlass.range(tile.other_head, tile.other_head + tiles.work.group, unroll=1):
            for step in cutlass.range(blocks.count, unroll=1):
                block = blocks.end - 1 - step
                turn = turn_of(spec, tile.band(spec, options), tile.first_row, block)
                _add_block(shares, row_sums, scratch, (head, first_block + block), turn)
        tile = tiles.next()


def _add_block(shares: Shares, row_sums: Any, scratch: Scratch, at: tuple[Int32, Int32], turn: Int32) -> None:
    spec, (head, block), totals = shares.spec, at, row_sums.take()
    if spec.deterministic:
        turns = scratch.turns[head, None].iterator + block
        _wait_for_turn(turns, turn, spec.config.ctas)
    if spec.corrects_dq:
        row_sums.add(totals, scratch.row_sums[head, block, None].iterator)
    for piece in range(shares.pieces):
        _add_piece(
            shares, scratch.sums[head, block, None].iterator + (shares.first_piece + piece) * shares.size
        )
    if spec.deterministic:
        if spec.corrects_dq:
            cute.arch.sync_warp()
        _pass_turn(turns)


def turn_of(spec: KernelSpec, band: Any, first_key: Any, block: Any) -> Any:
    """How many of the key tiles that see this query block add to it before the one at `first_key`."""
    tile_q, tile_k = spec.config.tile_q, spec.config.tile_k
    return quotient(first_key, tile_k) - quotient(band.transposed().first_column(block * tile_q), tile_k)


def _add_piece(shares: Shares, target: cute.Pointer) -> None:
    shares.wait()
    with cute.arch.elect_one():
        cute.arch.inline_ptx(
            "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 "
            f"[{{$r0}}], [{{$r1}}], {4 * shares.size};",
            read_only_args=[target.toint(), shares.piece.toint()],
        )
        cute.arch.cp_async_bulk_commit_group()
        cute.arch.cp_async_bulk_wait_group(0, read=True)
    shares.release()


@cute.jit
def _wait_for_turn(turns: cute.Pointer, turn: Int32, ctas: cutlass.Constexpr) -> None:
    """Each CTA of a tile adds 1."""
    while quotient(cute.arch.load(turns, Int32, sem="acquire", scope="gpu"), ctas) != turn:
        pass


def _pass_turn(turns: cute.Pointer) -> None:
    with cute.arch.elect_one():
        cute.arch.cp_async_bulk_wait_group(0)
        cute.arch.inline_ptx("red.release.gpu.global.add.s32 [{$r0}], 1;", read_only_args=[turns.toint()])
