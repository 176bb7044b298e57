"""Feeds for serving. They copy row by row with `cp.async`, so a row may lie in any page, or come from a list.

FP8 lands in the first half of the very bytes that its 16-bit values will take, and is widened in place.
"""

from typing import Any

import cutlass
from cutlass import Int32, Int64, cute

from warploom.kernels.common.call import VECTOR_BYTES, itemsize
from warploom.kernels.common.channel import Channel
from warploom.kernels.common.fp8 import widen
from warploom.kernels.common.gather import (
    Location,
    arrive_when_gathered,
    clamp_key,
    copy_vector,
    finish_gathers,
    of_lane,
    through_table,
)
from warploom.kernels.common.tma import TileShape
from warploom.kernels.common.tracing import (
    WARP_SIZE,
    Divisor,
    Record,
    at_caller,
    greatest,
    least,
    quotient,
    read_words,
    select,
    variables,
    write_words,
)
from warploom.kernels.large.budget import ROWS
from warploom.kernels.large.feeds import Cut, Feed
from warploom.kernels.large.shapes import PANEL

_ROW_BYTES = 2 * PANEL
_ROWS_AT_ONCE = 4  # of a converter's lane


class GatheredRing(Channel):
    """With `converters`, the copies arrive on `landed`, and those warps publish the stage."""

    finish = staticmethod(finish_gathers)

    def __init__(
        self,
        smem: Any,
        shape: TileShape,
        buffer: cute.Pointer,
        stages: int,
        consumer_warps: int,
        loaders: int,
        converters: int,
    ) -> None:
        super().__init__(smem, stages, consumer_warps, converters or loaders * WARP_SIZE)
        self.shape, self.buffer, self.loaders, self.converters = shape, buffer, loaders, converters
        self.landed = Channel(smem, stages, 0, loaders * WARP_SIZE) if converters else None

    def initialise(self) -> None:
        super().initialise()
        if self.landed:
            self.landed.initialise()

    @at_caller
    def publish_gathered(self) -> None:
        arrive_when_gathered((self.landed or self).full)
        for channel in filter(None, (self, self.landed)):
            channel.advance()

    @at_caller
    def wait(self) -> None:
        """`cp.async` writes as a thread does, and an MMA reads through the async proxy."""
        super().wait()
        if not self.converters:
            cute.arch.fence_view_async_shared()


class _Share(Record):
    """A lane's vectors of a piece: one column of each of several rows."""

    def __init__(self, ring: GatheredRing, width: int, warp: Int32, warps: int) -> None:
        self._ring, self.vector = ring, VECTOR_BYTES // (1 if ring.converters else 2)
        lane, lanes = cute.arch.lane_idx(), min(width // self.vector, _ROW_BYTES // VECTOR_BYTES)
        self.first_row, self.rows = warp * (ROWS // warps), range(0, ROWS // warps, WARP_SIZE // lanes)
        self.row, self.column = quotient(lane, lanes), (lane & lanes - 1) * self.vector
        self.columns = range(0, width, lanes * self.vector)
        self._corner = ring.shape.address(ring.buffer, self.first_row + self.row, self.column)

    def address(self, row: int) -> Int32:
        """In the ring's current stage, and without the row's offset."""
        return (self._corner ^ (row & 7) << 4) + self._ring.stage * (2 * self._ring.shape.size)


class _Gather(Feed):
    def __init__(self, ring: GatheredRing, tensor: cute.Tensor, cut: Cut, warp: Int32) -> None:
        self._ring, self._tensor, self._cut = ring, tensor, cut
        self._share = _Share(ring, cut.width, warp, ring.loaders)
        # The rows that this lane finds for its warp.
        height, first = ROWS // ring.loaders, cut.row + self._share.first_row
        lane = cute.arch.lane_idx() & min(height, WARP_SIZE) - 1
        self._rows = [first + lane + more for more in range(0, height, WARP_SIZE)]

    def _copy(self, addresses: list[Int64], counts: list[Any]) -> None:
        """Zeros fill the rows that do not count, and the columns past the tensor's."""
        share, size = self._share, itemsize(self._tensor.element_type)
        first = (self._cut.column + share.column) * size
        sources = [
            of_lane(addresses[row // WARP_SIZE], row % WARP_SIZE + share.row) + first for row in share.rows
        ]
        ballots = [cute.arch.vote_ballot_sync(each) >> share.row for each in counts]
        for index in range(self._cut.pieces):
            self._ring.acquire()
            for column in share.columns:
                far = index * self._cut.stride * self._cut.width + column
                is_inside = self._cut.column + share.column + far < self._tensor.shape[1]
                wanted = [select(is_inside, each, 0) for each in ballots]
                for row, source in zip(share.rows, sources, strict=True):
                    near = 2 * self._ring.shape.offset(row, column)
                    copy_vector(
                        share.address(row),
                        near,
                        source,
                        far * size,
                        wanted[row // WARP_SIZE],
                        row % WARP_SIZE,
                    )
            self._ring.publish_gathered()


class QueryGather(_Gather):
    def load(self, walk: Any, step: Int32) -> None:
        tile, spec, addresses, counts = walk.tile, walk.tiling.spec, [], []
        for row in self._rows:
            own = quotient(row, spec.pack)
            position, head = tile.first_row + own, tile.head + row - own * spec.pack
            counts.append((position < tile.length) & (own < spec.positions))
            where = Location(tile.start + least(position, tile.span - 1), tile.sequence)
            addresses.append(where.address(self._tensor, head))
        self._copy(addresses, counts)


class KeyGather(_Gather):
    """It reads a key's number two steps ahead, and its page id one, so that it waits for neither."""

    def __init__(
        self, ring: GatheredRing, tensor: cute.Tensor, cut: Cut, warp: Int32, table: cute.Tensor
    ) -> None:
        super().__init__(ring, tensor, cut, warp)
        self._table, self._page_size = table, Divisor.of(tensor.shape[0])
        self._keys, self._found = (
            variables(Int32, len(self._rows), 0),
            variables(Int32, (3, len(self._rows)), 0),
        )

    def begin(self, walk: Any) -> None:
        self._read_keys(walk, 0)
        self._look_ahead(walk, 1)

    def _read_keys(self, walk: Any, step: Int32) -> None:
        for index, row in enumerate(self._rows):
            self._keys[index] = walk.key_at(step, row)

    @cute.jit
    def _look_ahead(self, walk: Any, step: Int32) -> None:
        """Find the rows of the keys that are at hand, and read those of this step."""
        tile, (first, end) = walk.tile, walk.seen_keys()
        for index in cutlass.range_constexpr(len(self._rows)):
            key = self._keys[index]
            row, entry = tile.other_start + greatest(clamp_key(key, first, end), 0), tile.sequence
            if (cute.size(self._table) > 0) & (first < end):
                row, entry = through_table(self._table, self._page_size, tile.sequence, row)
            self._found[0, index], self._found[1, index] = row, entry
            self._found[2, index] = select((key >= first) & (key < end), 1, 0)
        self._read_keys(walk, step)

    def load(self, walk: Any, step: Int32) -> None:
        found = [[self._found[field, index] for field in range(3)] for index in range(len(self._rows))]
        addresses = [Location(*each[:2]).address(self._tensor, walk.tile.other_head) for each in found]
        self._look_ahead(walk, step + 2)
        self._copy(addresses, [each[2] != 0 for each in found])


class Converter(Feed):
    def __init__(self, ring: GatheredRing, cut: Cut, warp: Int32) -> None:
        self._ring, self._count = ring, cut.pieces if ring.converters else 0
        self._share = _Share(ring, cut.width, warp, ring.converters or 1)

    @cute.jit
    def load(self, walk: Any, step: Int32) -> None:
        if cutlass.const_expr(self._count > 0):
            for _ in cutlass.range(self._count, unroll=1):
                self._widen_piece()

    def _widen_piece(self) -> None:
        ring, share = self._ring, self._share
        ring.acquire()  # it is free by now, but the arrival of a copy passes on no order from its thread
        ring.landed.wait()
        for first in range(0, len(share.rows), _ROWS_AT_ONCE):
            addresses = [
                share.address(row) + row * _ROW_BYTES for row in share.rows[first : first + _ROWS_AT_ONCE]
            ]
            for address, vector in [(each, read_words("ld.shared.v4.b32", each)) for each in addresses]:
                for half in range(2):
                    words = [
                        x for word in vector[2 * half : 2 * half + 2] for x in widen(word, ring.buffer.dtype)
                    ]
                    write_words("st.shared.v4.b32", address ^ half * VECTOR_BYTES, words)
        cute.arch.fence_view_async_shared()
        ring.landed.advance()
        ring.publish()
