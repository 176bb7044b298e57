"""The producer warp of each pass, which loads by TMA."""

from collections.abc import Sequence

import cutlass
from cutlass import Int32, cute

from warploom.kernels.common.fp8 import Descales
from warploom.kernels.common.gather import finish_gathers
from warploom.kernels.common.query_blocks import QueryBlocks, block_of
from warploom.kernels.common.schedule import Scheduler
from warploom.kernels.common.tile import Tile
from warploom.kernels.common.tma import Place, Rider, Stream
from warploom.kernels.common.tracing import Record, at_caller, elements, variables

_PLACE_FIELDS = Place._fields.index("column")


@cute.jit
def load_forward(tiles: Scheduler, descales: Descales | None, q: Stream, k: Stream, v: Stream | None) -> None:
    """K runs one block ahead of V, as the MMAs do. Without `v`, another warp runs `load_values`."""
    tile = tiles.next(keep=True)
    while tile.exists:
        walk = tiles.walk(tile)
        tiles.progress(0, walk.count)
        keys = walk.place(walk.block(0), tile.other_head)
        k.look_ahead(keys)
        k.look_ahead(walk.place(walk.block(1), tile.other_head))
        if cutlass.const_expr(v is not None):
            v.look_ahead(keys)
        # K goes first: Q's one buffer is the last to come free.
        if walk.count > 0:
            k.load(keys)
        if cutlass.const_expr(descales is not None):
            if descales.signed_scale(tiles.work.options, tile) < 0:
                q.load_negated(walk.tile_place())
            else:
                q.load(walk.tile_place())
        else:
            q.load(walk.tile_place())
        for step in cutlass.range(1, walk.count + 1, unroll=1):
            values, keys = keys, walk.place(walk.block(step), tile.other_head)
            k.look_ahead(walk.place(walk.block(step + 1), tile.other_head))
            if step < walk.count:
                k.load(keys)
            if cutlass.const_expr(v is not None):
                v.look_ahead(keys)
                v.load(values)
            tiles.progress(step, walk.count)
        tile = tiles.next(keep=True)
    if cutlass.const_expr(tiles.spec.page_rows == 1):
        finish_gathers()


@cute.jit
def load_values(tiles: Scheduler, v: Stream) -> None:
    """Small pages take more copies than one warp can issue in time."""
    tile = tiles.next()
    while tile.exists:
        walk = tiles.walk(tile)
        v.look_ahead(walk.place(walk.block(0), tile.other_head))
        for step in cutlass.range(walk.count, unroll=1):
            v.look_ahead(walk.place(walk.block(step + 1), tile.other_head))
            v.load(walk.place(walk.block(step), tile.other_head))
        tile = tiles.next()
    if cutlass.const_expr(tiles.spec.page_rows == 1):
        finish_gathers()


class Lagging(Record):
    """A stream that loads each block a step late, so that its loader waits for buffers as they come free."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._owed = variables(Int32, _PLACE_FIELDS, -1)  # a place, whose head is -1 if there is none

    @at_caller
    def load(self, place: Place, rider: None) -> None:
        self.catch_up()
        for field in range(_PLACE_FIELDS):
            self._owed[field] = place[field]

    @cute.jit
    def catch_up(self) -> None:
        if self._owed[1] >= 0:
            self._stream.load(Place(*elements(self._owed)))
        self._owed[1] = Int32(-1)


class StatisticsRiders(Record):
    """Sends each query block's statistics to `stages`, in shared memory."""

    def __init__(self, blocks: QueryBlocks, stages: cute.Tensor) -> None:
        self.blocks, self._stages = blocks, stages

    def of(self, head: Int32, block: Int32) -> Rider:
        layout = cute.make_layout(self._stages.shape[0])
        return Rider(block_of(self.blocks.scratch.statistics, head, block, layout), self._stages)


@cute.jit
def load_backward(
    tiles: Scheduler,
    held: Sequence[Stream],
    sweeps: Sequence[Sequence[Stream]],
    riders: StatisticsRiders | None = None,
) -> None:
    """A tile loads `held` once, and each sweep's streams for each block. Statistics ride on the first."""
    tile = tiles.next(keep=True)
    while tile.exists:
        walk = tiles.walk(tile)
        tiles.progress(0, len(sweeps) * walk.count)
        for index in cutlass.range_constexpr(len(held)):
            held[index].load(walk.tile_place())
        first = _first_block(riders, tiles, tile)
        for index in cutlass.range_constexpr(len(sweeps)):
            for step in cutlass.range(walk.count, unroll=1):
                head, block = walk.at(step)
                _load_each(sweeps[index], walk.place(block, head), _rider(riders, head, first + block))
                tiles.progress(index * walk.count + step + 1, len(sweeps) * walk.count)
            _catch_up(sweeps[index])
        tile = tiles.next(keep=True)


def _first_block(riders: StatisticsRiders | None, tiles: Scheduler, tile: Tile) -> Int32:
    return 0 if riders is None else riders.blocks.first(tiles.spec, tile.sequence, tile.other_start)


def _rider(riders: StatisticsRiders | None, head: Int32, block: Int32) -> Rider | None:
    return None if riders is None else riders.of(head, block)


def _load_each(streams: Sequence[Stream], place: Place, rider: Rider | None) -> None:
    for index, stream in enumerate(streams):
        stream.load(place, rider if index == 0 else None)


def _catch_up(streams: Sequence[Stream]) -> None:
    for stream in streams:
        if isinstance(stream, Lagging):
            stream.catch_up()
