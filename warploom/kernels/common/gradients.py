"""What surrounds the backward's main kernel: its scratch, and the kernels before and after it.

prepare    for each query row, the LSE in base 2 and delta = dO . O - dLSE; clears the accumulator of dQ
(main)     each key tile adds its partial dQ to the accumulator, through `dq_reduce`
finish     scales and rounds the accumulator; adds up dK and dV if the main kernel's tiles were split

Each may start while the one before it ends.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from cuda.bindings.driver import CUstream
from cutlass import Int32, cute

from warploom.kernels.common.bias_gradient import launch_bias_gradient
from warploom.kernels.common.call import Call
from warploom.kernels.common.cells import launch_packer
from warploom.kernels.common.finish import launch_finish
from warploom.kernels.common.mask import seen_rows
from warploom.kernels.common.plan import launch_planner
from warploom.kernels.common.prepare import prepare
from warploom.kernels.common.query_blocks import THREADS, QueryBlocks
from warploom.kernels.common.tile import Tiling
from warploom.kernels.common.tma import Mapped, TileShape
from warploom.kernels.common.tracing import (
    quotient,
)
from warploom.kernels.spec import PLAN_ENTRY_INTS, KernelSpec


def map_operands(spec: KernelSpec, call: Call, boxes: Mapping[str, TileShape]) -> tuple[Mapped, ...]:
    """Tensor maps for the main kernel's loads, by their operands' names. A name may end in `_t`."""
    queries, keys = seen_rows(spec, call)
    operands = {
        "q": (call.q, queries),
        "d_out": (call.gradients.d_out, queries),
        "k": (call.k, keys),
        "v": (call.v, keys),
    }
    chosen = ((*operands[name.removesuffix("_t")], box) for name, box in boxes.items())
    return tuple(Mapped.of_rows(tensor, box, rows) for tensor, rows, box in chosen)


@contextmanager
def surround(shapes: Any, call: Call, stream: CUstream) -> Iterator[QueryBlocks]:
    """Launch all but the main kernel, which must wait for `prepare`.

    `shapes` has the spec, `statistics_layout` and, unless dQ is made apart, `accumulator_layout`.
    """
    spec, blocks = shapes.spec, QueryBlocks.of(shapes.spec, call)
    by_queries = Tiling(spec, True, spec.config.tile_q, spec.config.tile_k)
    launch_packer(spec, call.options, stream)
    launch_planner(call, {Tiling.of(spec): call.key_plan, by_queries: call.query_plan}, stream)
    if spec.ragged:
        count = quotient(cute.size(call.query_plan), PLAN_ENTRY_INTS) - 1
    else:
        count = call.batch * blocks.per_entry
    ctas = count * call.q.shape[2]
    prepare(shapes, call, blocks.per_entry).launch(
        grid=[ctas, 1, 1], block=[THREADS, 1, 1], stream=stream, use_pdl=spec.ragged
    )
    yield blocks
    if spec.dq_apart and spec.corrects_dq and spec.ragged:  # the kernel for dQ has used that plan's memory
        launch_planner(call, {by_queries: call.query_plan}, stream)
    launch_finish(shapes, call, blocks.per_entry, ctas if spec.accumulates_dq else Int32(0), stream)
    launch_bias_gradient(shapes, call, blocks.per_entry, stream)
