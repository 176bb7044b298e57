"""One gradient for large heads on Hopper. `roles.py` has its table of warps."""

from functools import partial
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, cute

from warploom.kernels.common.call import Call
from warploom.kernels.common.epilogue import clear_if, store_row_if
from warploom.kernels.common.order import Work
from warploom.kernels.common.query_blocks import QueryBlocks
from warploom.kernels.common.scores import HeadChain
from warploom.kernels.common.split_sum import Target
from warploom.kernels.common.tile import Tile
from warploom.kernels.hopper.large.roles import THREADS, Pipeline, Scorer, Sums
from warploom.kernels.large.backward import SoftmaxGrad, destination, launch_backward
from warploom.kernels.large.rings import Sources
from warploom.kernels.spec import KernelSpec


def score(pipe: Pipeline, blocks: QueryBlocks, scorer: Scorer, tile: Tile) -> None:
    walk = pipe.tiles.walk(tile)
    softmax = SoftmaxGrad(pipe.shapes, walk, pipe.options, blocks, scorer.fragment())
    scorer.begin(walk.count)
    walk.visit(partial(softmax.chain.at, tile), partial(step, pipe, scorer, softmax))
    softmax.finish()


def step(
    pipe: Pipeline, scorer: Scorer, softmax: SoftmaxGrad, chain: HeadChain, block: Int32, masked: bool
) -> None:
    statistics = softmax.statistics(chain.head, block, scorer.fragment())
    pipe.handover.send(softmax.weights(chain, block, masked, scorer.score(), statistics))


@cute.jit
def add_up(pipe: Pipeline, target: Constexpr, scale: Float32, sums: Sums, tile: Tile) -> None:
    sums.clear()
    for _ in cutlass.range(pipe.tiles.walk(tile).count, unroll=1):
        sums.add(pipe.handover.receive(has_factors=False)[0])
    sums.scale([scale] * 2)
    target.write(tile, partial(store, sums, tile))


def store(sums: Sums, tile: Tile, row_at: Any) -> None:
    for panel in sums.panels:
        for index, offset in enumerate(panel.row_offsets):
            row, values = panel.first_row + offset, panel.row(index)
            place = tile.result_place(row)
            clear_if(tile.first_row + row >= tile.length, values)
            store_row_if(place.rows > 0, values, row_at(place), panel.first_column, panel.run, panel.lanes)


@cute.kernel
def backward(shapes: Constexpr, sources: Sources, target: Target, blocks: QueryBlocks, work: Work) -> None:
    pipe = Pipeline(shapes, sources, work)
    pipe.run(
        partial(score, pipe, blocks),
        partial(add_up, pipe, *destination(shapes, target, blocks, work.options)),
    )


def launch(spec: KernelSpec, call: Call, stream: CUstream) -> None:
    launch_backward(backward, THREADS, spec, call, stream)
