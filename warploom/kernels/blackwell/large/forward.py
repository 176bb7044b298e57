"""The forward for large heads on Blackwell. `roles.py` has its table of warps."""

from functools import partial

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Int32, cute

from warploom.kernels.blackwell import tmem
from warploom.kernels.blackwell.large.roles import Pipeline, SoftmaxWarps, threads_of
from warploom.kernels.common.call import VECTOR, Call, weight_type
from warploom.kernels.common.epilogue import Outputs, ResultRow
from warploom.kernels.common.fragment import Fragment
from warploom.kernels.common.order import Work
from warploom.kernels.common.tile import Tile
from warploom.kernels.common.tracing import Record, elements, in_registers, pin, trade, variables
from warploom.kernels.large.forward import Softmax, launch_forward
from warploom.kernels.large.rings import Sources
from warploom.kernels.spec import KernelSpec

_COLUMNS_AT_ONCE = 16  # of each of a pair's two products, which whole would take all registers


class Attention(Record):
    """One thread's half of a row."""

    def __init__(self, outputs: Outputs, warps: SoftmaxWarps, tile: Tile) -> None:
        self.outputs, self.warps, self.pipe = outputs, warps, (pipe := warps.pipe)
        self.walk, self.has_sum = pipe.tiles.walk(tile), variables(Int32, 1, 0)
        self.softmax = Softmax(self.walk, pipe.options, pipe.rings.sources.descales, self.fragment())

    def fragment(self) -> Fragment:
        return self.warps.fold.scores().pack_gqa(self.pipe.spec.pack)

    def run(self) -> None:
        self.walk.visit(self.step)
        is_used = ResultRow(self.pipe.spec, self.outputs, self.walk.tile, self.fragment(), 0).used
        (factor,) = self.softmax.finish(self.outputs)
        self.warps.wait_for_sum()
        self.warps.store_sum(factor, self.walk.count > 0, is_used, self.store)

    @cute.jit
    def store(self, values: cute.Tensor, column: Int32) -> None:
        """A split's result is fp32."""
        if self.walk.tile.splits == 1:
            self.store_sectors(values, column, VECTOR)
        elif cutlass.const_expr(self.pipe.spec.serving):
            self.store_sectors(values, column, VECTOR // 2)

    def store_sectors(self, values: cute.Tensor, column: Int32, run: int) -> None:
        """Adjacent lanes write each of their two rows together. A `run` is half of a sector."""
        fold, own = self.warps.fold, elements(values)
        both = trade(*([x for n, x in enumerate(own) if n // run % 2 == side] for side in range(2)))
        like = Fragment(
            values, cute.make_layout((2, 1)), fold.first_row + (fold.row & ~1), 0, (0, 1), lanes=2
        )
        for index, half in enumerate(both):
            row = ResultRow(
                self.pipe.spec, self.outputs, self.walk.tile, like.pack_gqa(self.pipe.spec.pack), index
            )
            row.store(in_registers(half), column + (fold.row & 1) * run, run)

    def step(self, block: Int32, masked: bool) -> None:
        pipe, warps = self.pipe, self.warps
        scores, count = self.fragment(), pipe.shapes.accumulators
        width = _COLUMNS_AT_ONCE if count > 1 and pipe.cluster.paired else scores.width
        tmem.wait(pipe.products)
        for index, first in enumerate(range(0, scores.width, width)):
            products = [warps.fold.scores(first, width) for _ in range(count)]
            warps.load(products, first)
            joined = self.softmax.joined(products).values
            if count > 1:
                pin(joined)
            tmem.chunk(scores.values, index, width).store(joined.load())
        tmem.release(pipe.products)
        weights = self.softmax.update(scores, block, masked).rounded(weight_type(pipe.spec))
        self.softmax.online.add_rounded(weights)
        warps.wait_for_sum()
        self.correct()
        warps.send([weights])

    @cute.jit
    def correct(self) -> None:
        correction = self.softmax.online.correction[0]
        if cute.arch.vote_any_sync((correction != 1.0) & (self.has_sum[0] != 0)):
            self.warps.scale_sum(correction)
        self.has_sum[0] = Int32(1)


def attend(outputs: Outputs, warps: SoftmaxWarps, tile: Tile) -> None:
    Attention(outputs, warps, tile).run()


@cute.kernel
def forward(shapes: Constexpr, sources: Sources, outputs: Outputs, work: Work) -> None:
    Pipeline(shapes, sources, work).run(partial(attend, outputs))


def launch(spec: KernelSpec, call: Call, stream: CUstream) -> None:
    launch_forward(forward, threads_of(spec), spec, call, stream)
