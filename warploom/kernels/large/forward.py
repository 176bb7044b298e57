"""The forward's softmax, and its launch."""

from collections.abc import Sequence
from typing import Any

from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32

from warploom.kernels.common.call import Call, Options
from warploom.kernels.common.cells import launch_packer
from warploom.kernels.common.combine import combine_splits
from warploom.kernels.common.epilogue import Outputs, ResultRow
from warploom.kernels.common.fp8 import Descales
from warploom.kernels.common.fragment import Fragment
from warploom.kernels.common.mask import seen_rows
from warploom.kernels.common.order import Work
from warploom.kernels.common.plan import launch_planner
from warploom.kernels.common.precise import make_softmax
from warploom.kernels.common.scores import ScoreChain
from warploom.kernels.common.softmax import SLACK
from warploom.kernels.common.tile import Tiling
from warploom.kernels.common.tma import Mapped
from warploom.kernels.common.tracing import Record
from warploom.kernels.large.rings import Sources
from warploom.kernels.large.shapes import Products, Shapes
from warploom.kernels.spec import KernelSpec


class Softmax(Record):
    """Of a thread's rows of one tile. `like` says where its scores lie."""

    def __init__(self, walk: Any, options: Options, descales: Descales | None, like: Fragment) -> None:
        self._walk, self._options, self._descales, self._like = walk, options, descales, like
        self._spec, tile = walk.tiling.spec, walk.tile
        self.online = make_softmax(ScoreChain(self._spec, options), like.height, SLACK)
        self._chain = self.online.chain.at(tile, tile.head, like.head_offsets)
        self._factors: list[Float32] = []
        if descales is not None:
            q, k, v = descales.of_tile(tile)
            self._factors = [q * v] if self._spec.tied else [q * k, q * v]

    def joined(self, products: Sequence[Fragment]) -> Fragment:
        """The scores, which take the place of the first product."""
        if self._factors:
            terms = [x.values.load() * factor for x, factor in zip(products, self._factors, strict=False)]
            products[0].values.store(sum(terms[1:], terms[0]))
        return products[0]

    def update(self, scores: Fragment, block: Int32, masked: bool) -> Fragment:
        """From a block's scores to its weights, in place."""
        first_key = self._walk.first_column(block)
        self._chain.apply(scores, first_key, masked)
        if masked:
            self._walk.mask(scores, block, self._walk.tile.head)
        self.online.update(scores, first_key)
        self._chain.drop(scores, first_key)
        return scores

    def finish(self, outputs: Outputs) -> list[Float32]:
        """Write the LSEs. Returns what to multiply each row of the output by."""
        rows = (
            ResultRow(self._spec, outputs, self._walk.tile, self._like, n) for n in range(self._like.height)
        )
        return [row.finish(self.online, self._options, self._descales) for row in rows]


def _sources(shapes: Shapes, call: Call) -> Sources:
    spec, tensors = shapes.spec, {name: getattr(call, name) for name in shapes.names}
    if spec.serving:
        return Sources(tuple(tensors.values()), call.serving.page_table, Descales.of(spec, call.serving))
    rows = {name: None if name in shapes.own else seen_rows(spec, call)[1] for name in tensors}
    return Sources(tuple(Mapped.of_rows(x, shapes.piece(name), rows[name]) for name, x in tensors.items()))


def launch_forward(kernel: Any, threads: int, spec: KernelSpec, call: Call, stream: CUstream) -> None:
    shapes = Shapes(Tiling.of(spec), Products.of_forward(spec))
    launch_packer(spec, call.options, stream)
    launch_planner(call, {shapes.tiling: call.plan}, stream)
    work = Work.of(shapes.tiling, call, call.plan)
    outputs = Outputs(
        call.lse, call.row_state, (), call.out, call.serving and call.serving.partials, call.residual
    )
    kernel(shapes, _sources(shapes, call), outputs, work).launch(
        **work.launch_options(shapes.tiling, call.sm_count, threads), stream=stream
    )
    combine_splits(spec, call, stream)
