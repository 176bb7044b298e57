"""The loading warp of each pass."""

from collections.abc import Sequence

import cutlass
from cutlass import Constexpr, cute

from warploom.kernels.common.call import Options, Serving
from warploom.kernels.common.gradients import Scratch, block_of
from warploom.kernels.common.results import signed_scale
from warploom.kernels.common.schedule import Scheduler, key_blocks, query_blocks
from warploom.kernels.common.tma import Rider, Stream


@cute.jit
def load_forward(
    tiles: Scheduler, options: Options, serving: Serving | None, q: Stream, k: Stream, v: Stream
) -> None:
    """K runs one block ahead of V, as the MMAs do."""
    tile = tiles.next()
    while tile.exists:
        blocks, width = key_blocks(tiles.spec, options, tile), tiles.spec.config.tile_k
        keys = tile.other_place(blocks.edges_first(0) * width, tile.other_head)
        # K goes first: Q's one buffer is the last to come free.
        if blocks.count > 0:
            k.load(keys)
        if cutlass.const_expr(tiles.spec.fp8_cache):
            if signed_scale(options, serving, tile) < 0:
                q.load_negated(tile.own_place())
            else:
                q.load(tile.own_place())
        else:
            q.load(tile.own_place())
        for step in cutlass.range(1, blocks.count + 1, unroll=1):
            values, keys = keys, tile.other_place(blocks.edges_first(step) * width, tile.other_head)
            if step < blocks.count:
                k.load(keys)
            v.load(values)
        tile = tiles.next()


@cute.jit
def load_backward(
    tiles: Scheduler,
    options: Options,
    scratch: Scratch,
    of_keys: Sequence[Stream],
    of_queries: Sequence[Stream],
    statistics: cute.Tensor,
    sweeps: Constexpr = 1,
) -> None:
    """A query block's statistics ride on its first stream. A tile goes through its blocks `sweeps` times."""
    spec, group = tiles.spec, tiles.work.group
    tile = tiles.next()
    while tile.exists:
        for index in cutlass.range_constexpr(len(of_keys)):
            of_keys[index].load(tile.own_place())
        blocks, first_block = query_blocks(spec, options, tile), scratch.first_block_of(spec, tile)
        for _ in cutlass.range(sweeps, unroll=1):
            for head in cutlass.range(tile.other_head, tile.other_head + group, unroll=1):
                for step in cutlass.range(blocks.count, unroll=1):
                    block = blocks.end - 1 - step
                    place = tile.other_place(block * spec.config.tile_q, head)
                    layout = cute.make_layout(spec.statistics * spec.config.tile_q)
                    rider = Rider(block_of(scratch.statistics, head, first_block + block, layout), statistics)
                    for index in cutlass.range_constexpr(len(of_queries)):
                        of_queries[index].load(place, rider if index == 0 else None)
        tile = tiles.next()
