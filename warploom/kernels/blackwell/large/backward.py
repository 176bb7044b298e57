"""One gradient for large heads on Blackwell. `roles.py` has its table of warps."""

from functools import partial
from typing import Any

from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, cute

from warploom.kernels.blackwell import tmem
from warploom.kernels.blackwell.large.roles import Pipeline, SoftmaxWarps, threads_of
from warploom.kernels.blackwell.sectors import RowPair
from warploom.kernels.blackwell.tmem import CHUNK
from warploom.kernels.common.call import Call, weight_type
from warploom.kernels.common.order import Work
from warploom.kernels.common.query_blocks import QueryBlocks
from warploom.kernels.common.scores import HeadChain
from warploom.kernels.common.split_sum import Target
from warploom.kernels.common.tile import Tile
from warploom.kernels.large.backward import SoftmaxGrad, destination, launch_backward
from warploom.kernels.large.rings import Sources
from warploom.kernels.spec import KernelSpec


def differentiate(target: Target, blocks: QueryBlocks, warps: SoftmaxWarps, tile: Tile) -> None:
    pipe, walk = warps.pipe, warps.pipe.tiles.walk(tile)
    softmax = SoftmaxGrad(pipe.shapes, walk, pipe.options, blocks, warps.fold.scores())
    walk.visit(partial(softmax.chain.at, tile), partial(step, warps, softmax))
    softmax.finish(warps.fold.half)
    warps.wait_for_sum()
    place, scale = destination(pipe.shapes, target, blocks, pipe.options)
    place.write(tile, partial(store, warps, tile, walk.count, scale))


def step(warps: SoftmaxWarps, softmax: SoftmaxGrad, chain: HeadChain, block: Int32, masked: bool) -> None:
    pipe, fold, weights = warps.pipe, warps.fold, []
    firsts = range(0, fold.width, CHUNK)
    statistics = [softmax.statistics(chain.head, block, fold.scores(first, CHUNK)) for first in firsts]
    tmem.wait(pipe.products)
    for first, own in zip(firsts, statistics, strict=True):
        products = [fold.scores(first, CHUNK) for _ in range(pipe.shapes.accumulators)]
        warps.load(products, first)
        weights.append(softmax.weights(chain, block, masked, products, own).rounded(weight_type(pipe.spec)))
    tmem.release(pipe.products)
    warps.wait_for_sum()
    warps.send(weights)


def store(warps: SoftmaxWarps, tile: Tile, steps: Int32, scale: Float32, row_at: Any) -> None:
    row = warps.fold.first_row + warps.fold.row
    rows = RowPair([tile.result_place(each) for each in (row & ~1, row | 1)], row_at)
    is_used = tile.first_row + row < tile.length
    warps.store_sum(scale, steps > 0, is_used, rows.store)


@cute.kernel
def backward(shapes: Constexpr, sources: Sources, target: Target, blocks: QueryBlocks, work: Work) -> None:
    Pipeline(shapes, sources, work).run(partial(differentiate, target, blocks))


def launch(spec: KernelSpec, call: Call, stream: CUstream) -> None:
    launch_backward(backward, threads_of(spec), spec, call, stream)
