"""The loading warp of each pass."""

from collections.abc import Sequence

import cutlass
from cutlass import Int32, cute

from warploom.kernels.common.call import Options, Serving
from warploom.kernels.common.gradients import Scratch, block_of
from warploom.kernels.common.results import signed_scale
from warploom.kernels.common.schedule import Scheduler, key_blocks, other_blocks, other_tile
from warploom.kernels.common.tma import Place, Rider, Stream
from warploom.kernels.common.tracing import Record, at_caller, elements, variables


@cute.jit
def load_forward(
    tiles: Scheduler, options: Options, serving: Serving | None, q: Stream, k: Stream, v: Stream
) -> None:
    """K runs one block ahead of V, as the MMAs do."""
    tile = tiles.next()
    while tile.exists:
        blocks, width = key_blocks(tiles.spec, options, tile), tiles.spec.config.tile_k
        keys = tile.other_place(tiles.spec, options, blocks.edges_first(0) * width, tile.other_head)
        # K goes first: Q's one buffer is the last to come free.
        if blocks.count > 0:
            k.load(keys)
        if cutlass.const_expr(tiles.spec.fp8_cache):
            if signed_scale(options, serving, tile) < 0:
                q.load_negated(tile.own_place(tiles.spec, options))
            else:
                q.load(tile.own_place(tiles.spec, options))
        else:
            q.load(tile.own_place(tiles.spec, options))
        for step in cutlass.range(1, blocks.count + 1, unroll=1):
            values, keys = (
                keys,
                tile.other_place(tiles.spec, options, blocks.edges_first(step) * width, tile.other_head),
            )
            if step < blocks.count:
                k.load(keys)
            v.load(values)
        tile = tiles.next()


class Lagging(Record):
    """A stream that loads each block a step late, so that its loader waits for buffers as they come free."""

    def __init__(self, stream: Stream) -> None:
        self._stream, self._owed = (
            stream,
            variables(Int32, 5, -1),
        )  # a place, whose head is -1 if there is none

    @at_caller
    def load(self, place: Place, rider: None) -> None:
        self.catch_up()
        for field in range(5):
            self._owed[field] = place[field]

    @cute.jit
    def catch_up(self) -> None:
        if self._owed[1] >= 0:
            self._stream.load(Place(*elements(self._owed)))
        self._owed[1] = Int32(-1)


@cute.jit
def load_backward(
    tiles: Scheduler,
    options: Options,
    scratch: Scratch,
    held: Sequence[Stream],
    sweeps: Sequence[Sequence[Stream]],
    statistics: cute.Tensor | None,
) -> None:
    """A tile loads `held` once, and each sweep's streams for each block. Statistics ride on the first."""
    spec = tiles.spec
    tile = tiles.next()
    while tile.exists:
        for index in cutlass.range_constexpr(len(held)):
            held[index].load(tile.own_place(tiles.spec, options))
        blocks, first_block = other_blocks(spec, options, tile), scratch.first_block_of(spec, tile)
        for index in cutlass.range_constexpr(len(sweeps)):
            for head in cutlass.range(
                tile.other_head, tile.other_head + tiles.work.other_heads(spec), unroll=1
            ):
                for step in cutlass.range(blocks.count, unroll=1):
                    block = blocks.end - 1 - step
                    rider = _statistics_rider(scratch, head, first_block + block, statistics)
                    _load_each(
                        sweeps[index], tile.other_place(spec, options, block * other_tile(spec), head), rider
                    )
            _catch_up(sweeps[index])
        tile = tiles.next()


def _statistics_rider(
    scratch: Scratch, head: Int32, block: Int32, stages: cute.Tensor | None
) -> Rider | None:
    if stages is None:
        return None
    return Rider(block_of(scratch.statistics, head, block, cute.make_layout(stages.shape[0])), stages)


def _load_each(streams: Sequence[Stream], place: Place, rider: Rider | None) -> None:
    for index, stream in enumerate(streams):
        stream.load(place, rider if index == 0 else None)


def _catch_up(streams: Sequence[Stream]) -> None:
    for stream in streams:
        if isinstance(stream, Lagging):
            stream.catch_up()
