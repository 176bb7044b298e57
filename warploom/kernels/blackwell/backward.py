"""Attention's backward on Blackwell. The order of the MMAs is FlashAttention-4's (Zadouri et al., 2026).

    role            warps   takes                       gives
    schedule        1       the plan                    tiles
    load            1       tiles                       k, v; then q, its statistics and dO for each block
    multiply        1       k, v, q, dO, P, dS          S = KQ', dP = V dO', dV += P dO, dK += dS Q, dQ = dS'K
    differentiate   8       S, dP, statistics; dK, dV   P = exp(S - LSE), dS = P (dP - delta); dk, dv
    collect         4       dQ                          shares of dQ
    add_to_sums     1       shares of dQ                the sums of dQ (bulk reduction)

A tile is 128 keys of one key head, and a thread has one of them. It visits the query blocks that see it, for
each query head of its group. Each of the two warpgroups that differentiate takes half of a block's queries.

P is computed under the dK, dQ and dP of the block before; dS under dV and the next S. Tensor memory:

    dim 64     | S, P (128)   | dP, dS (128)     | dQ (64) | dK (64) | dV (64) |
    dim 128    | S, P (128)   | dP, dS, dQ (128) | dK (128)          | dV (128)          |
    a pair     | S, P, dQ     | dP, dS (128)     | dK (128)          | dV (128)          |
    192/128    | S, P (64) | dP, dS (64) | dQ (64) | dK (192)                  | dV (128) |
    a pair, 256| S (128)      | dP, dS or P (128)| dK, dV or dQ (256)                    |
    wider      | S, P (64) | dP, dS (64) | dQ (128)      | dK, and then dV (256)          |

Wider heads take two *sweeps* over the blocks, one for dK and dQ and one for dV. A dQ that is wider than
its columns goes in pieces.

At dim 128 a pair of CTAs can share a tile of 256 keys. Each then makes dQ for half of the queries, which
halves the traffic to the sums. At dim 256 a pair makes one gradient at a time: dK and dV in two sweeps, and
dQ in a second, mirrored launch. That is eight MMAs for five, but all at the full rate, and with no sums.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, cute

from warploom.kernels.blackwell import tmem
from warploom.kernels.blackwell.backward_mmas import multiply
from warploom.kernels.blackwell.backward_pipeline import WARPS, Pipeline, Shapes, Tensors
from warploom.kernels.blackwell.cluster import LEADER, Relay, launch_shape
from warploom.kernels.blackwell.differentiate import differentiate
from warploom.kernels.common.call import Call, Options
from warploom.kernels.common.gradients import Gradients, Scratch, surround
from warploom.kernels.common.loads import Lagging, load_backward
from warploom.kernels.common.plan import plan_forward
from warploom.kernels.common.schedule import Work
from warploom.kernels.common.sums import add_to_sums
from warploom.kernels.common.tracing import WARP_SIZE, Record, quotient, warp_index
from warploom.kernels.spec import KernelSpec

# The first warpgroup has a role for each warp, the second collects, and the last two differentiate.
_MULTIPLY_WARP, _LOAD_WARP, _SCHEDULE_WARP, _SUM_WARP = range(4)
_LAUNCH_REGISTERS = 128


def in_order(pipe: Pipeline, streams: Sequence[Any]) -> tuple[Any, ...]:
    """A pair's last stream meets dS, a block behind the others."""
    return (streams[0], Lagging(streams[-1]), *streams[1:-1]) if pipe.shapes.paired else tuple(streams)


def load(pipe: Pipeline) -> None:
    sweeps, statistics = [in_order(pipe, streams) for streams in pipe.sweeps], None
    if not pipe.shapes.mirrored:
        sweeps, statistics = [(pipe.statistics, *streams) for streams in sweeps], pipe.row_statistics
    load_backward(pipe.tiles, pipe.options, pipe.scratch, pipe.held, sweeps, statistics)


def relay(pipe: Pipeline) -> None:
    held, *sweeps = (tuple(map(Relay, streams)) for streams in (pipe.held, *pipe.sweeps))
    load_backward(
        pipe.tiles, pipe.options, pipe.scratch, held, [in_order(pipe, each) for each in sweeps], None
    )


class Collector(Record):
    """Takes dQ out of tensor memory at once, since an MMA waits for those columns."""

    def __init__(self, pipe: Pipeline) -> None:
        self.pipe, self.address = pipe, pipe.memory.own_lanes() + pipe.shapes.dq_column
        # An MMA of 64 rows uses the first 16 lanes of each warp.
        self.warp_rows, lane = pipe.spec.config.tile_q // tmem.WARPS, cute.arch.lane_idx()
        self.row, self.has_row = (
            (warp_index() & tmem.WARPS - 1) * self.warp_rows + lane,
            lane < self.warp_rows,
        )

    @cute.jit
    def run(self) -> None:
        pipe = self.pipe
        tile = pipe.tiles.next()
        while tile.exists:
            for _ in cutlass.range(pipe.steps(tile) * (pipe.spec.qk_dim // pipe.shapes.dq_width), unroll=1):
                if cutlass.const_expr(pipe.shapes.paired):
                    if (pipe.cluster.rank != LEADER) & (warp_index() == tmem.WARPS):
                        Relay(pipe.exchange).load()
                self.collect()
            tile = pipe.tiles.next()

    def collect(self) -> None:
        pipe, shapes = self.pipe, self.pipe.shapes
        dq = tmem.row(shapes.dq_width // pipe.cluster.ctas)
        tmem.wait(pipe.dq)
        tmem.load(self.address, dq)
        tmem.release(pipe.dq)
        for index in range(dq.width // shapes.share_columns):
            pipe.shares.acquire()
            self.write(tmem.chunk(dq.values, index, shapes.share_columns))
            cute.arch.fence_view_async_shared()
            pipe.shares.publish()

    @cute.jit
    def write(self, values: cute.Tensor) -> None:
        layout = cute.make_layout((4, self.pipe.spec.config.tile_q, cute.size(values) // 4))
        piece = cute.make_tensor(self.pipe.shares.piece, layout)
        if self.warp_rows == WARP_SIZE or self.has_row:
            mine = piece[None, self.row, None]
            cute.autovec_copy(cute.make_tensor(values.iterator, cute.make_layout(mine.shape)), mine)


def _set_registers(count: int) -> None:
    if count > _LAUNCH_REGISTERS:
        cute.arch.setmaxregister_increase(count)
    else:
        cute.arch.setmaxregister_decrease(count)


@cute.kernel
def backward(shapes: Constexpr, tensors: Tensors, scratch: Scratch, options: Options, work: Work) -> None:
    pipe, warp = Pipeline(shapes, tensors, scratch, options, work), warp_index()
    pipe.cluster.meet()  # a pair allocates together, so both must have started
    if warp == _MULTIPLY_WARP:
        pipe.memory.allocate()
    pipe.cluster.initialise(*pipe.channels)
    if warp < tmem.WARPS:
        _set_registers(shapes.registers[0])
        if warp == _MULTIPLY_WARP:
            pipe.cluster.lead_or_relay(partial(multiply, pipe), partial(relay, pipe))
            pipe.drained.wait()  # so that no MMA or commit outlives the CTA
        elif warp == _LOAD_WARP:
            load(pipe)
        elif warp == _SCHEDULE_WARP:
            pipe.tiles.run()
        else:
            if cutlass.const_expr(not shapes.one_at_a_time):
                add_to_sums(pipe.shares, pipe.row_sums, pipe.tiles, scratch, options)
    elif warp < 2 * tmem.WARPS:
        _set_registers(shapes.registers[1])
        if cutlass.const_expr(not shapes.one_at_a_time):
            Collector(pipe).run()
    else:
        _set_registers(shapes.registers[2])
        differentiate(pipe, quotient(warp, tmem.WARPS) - 2)
    pipe.memory.free(owner=warp == _MULTIPLY_WARP)


def launch(
    spec: KernelSpec, call: Call, gradients: Gradients, scratch: Scratch, plans: Any, stream: CUstream
) -> None:
    def start(shapes: Shapes, plan: cute.Tensor | None) -> None:
        work = Work.of(shapes.spec, call, plan)
        backward(shapes, Tensors.of(shapes, call, gradients), scratch, call.options, work).launch(
            grid=work.grid(shapes.spec, call.sm_count),
            block=[WARPS * WARP_SIZE, 1, 1],
            **launch_shape(spec),
            min_blocks_per_mp=1,
            stream=stream,
            use_pdl=plan is not None,
        )

    shapes, (query_plan, key_plan) = Shapes(spec), plans
    with surround(shapes, call, gradients, scratch, plans, stream):
        start(shapes, key_plan)
    if spec.dq_apart:
        config = spec.config._replace(tile_q=spec.config.tile_k, tile_k=spec.config.tile_q)
        mirrored = spec._replace(kind="forward", config=config)
        plan = (
            None if mirrored.static_schedule else query_plan if spec.ragged else key_plan
        )  # both are free now
        plan_forward(mirrored, call, plan, stream)
        start(Shapes(mirrored), plan)
