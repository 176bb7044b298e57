"""The forward for large heads on Hopper. `roles.py` has its table of warps."""

from functools import partial

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, cute

from warploom.kernels.common.call import Call, weight_type
from warploom.kernels.common.epilogue import Outputs, ResultRow, clear_if
from warploom.kernels.common.fragment import Fragment
from warploom.kernels.common.order import Work
from warploom.kernels.common.tile import Tile
from warploom.kernels.common.tracing import elements, in_registers, trade
from warploom.kernels.hopper.large.roles import THREADS, Pipeline, Scorer, Sums
from warploom.kernels.large.forward import Softmax, launch_forward
from warploom.kernels.large.rings import Sources
from warploom.kernels.spec import KernelSpec


def score(pipe: Pipeline, outputs: Outputs, scorer: Scorer, tile: Tile) -> None:
    walk = pipe.tiles.walk(tile)
    softmax = Softmax(walk, pipe.options, pipe.rings.sources.descales, scorer.fragment())
    held = scorer.begin(walk.count)
    walk.visit(partial(step, pipe, scorer, softmax, held))
    pipe.handover.send(None, softmax.finish(outputs))


def step(
    pipe: Pipeline, scorer: Scorer, softmax: Softmax, held: list[Int32], block: Int32, masked: bool
) -> None:
    weights = softmax.update(softmax.joined(scorer.score(held)), block, masked)
    pipe.handover.send(weights, elements(softmax.online.correction))
    softmax.online.add_rounded(weights.rounded(weight_type(pipe.spec)))


@cute.jit
def add_up(pipe: Pipeline, outputs: Outputs, sums: Sums, tile: Tile) -> None:
    sums.clear()
    for _ in cutlass.range(pipe.tiles.walk(tile).count, unroll=1):
        weights, corrections = pipe.handover.receive()
        if cute.arch.vote_any_sync((corrections[0] != 1.0) | (corrections[1] != 1.0)):
            sums.scale(corrections)
        sums.add(weights)
    sums.scale(pipe.handover.receive(has_weights=False)[1])
    store(pipe, outputs, sums, tile)


def store(pipe: Pipeline, outputs: Outputs, sums: Sums, tile: Tile) -> None:
    for index in range(sums.panels[0].height):
        row = ResultRow(pipe.spec, outputs, tile, sums.panels[0], index)
        for panel in sums.panels:
            if pipe.spec.ragged:
                clear_if(~row.used, panel.row(index))
            store_sectors(row, panel, index)


def store_sectors(row: ResultRow, panel: Fragment, index: int) -> None:
    """Four lanes' runs fill only half of a sector, so adjacent lanes join theirs into runs twice as long."""
    run, own, is_odd = panel.run, elements(panel.row(index)), cute.arch.lane_idx() & 1
    joined: list[Float32] = []
    for first in range(0, len(own), 2 * run):
        evens, odds = trade(own[first : first + run], own[first + run : first + 2 * run])
        joined += evens + odds
    row.store(in_registers(joined), panel.first_column + is_odd * (panel.lanes - 1) * run, 2 * run)


@cute.kernel
def forward(shapes: Constexpr, sources: Sources, outputs: Outputs, work: Work) -> None:
    pipe = Pipeline(shapes, sources, work)
    pipe.run(partial(score, pipe, outputs), partial(add_up, pipe, outputs))


def launch(spec: KernelSpec, call: Call, stream: CUstream) -> None:
    launch_forward(forward, THREADS, spec, call, stream)
