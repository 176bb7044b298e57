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
    wider      | S, P (64) | dP, dS (64) | dQ (128)      | dK, and then dV (256)          |

The widest heads take two *sweeps* over the blocks, one for dK and dQ and one for dV. A dQ that is wider than
its columns goes in pieces.

At dim 128 a pair of CTAs can share a tile of 256 keys. Each then makes dQ for half of the queries, which
halves the traffic to the sums.
"""

from functools import partial
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Int32, cute

from warploom.kernels.blackwell import mma, tmem
from warploom.kernels.blackwell.backward_pipeline import WARPS, Pipeline, Shapes, Sweep, Tensors
from warploom.kernels.blackwell.cluster import LEADER, Relay, launch_shape
from warploom.kernels.blackwell.differentiate import Differentiator
from warploom.kernels.common.call import Call, Options
from warploom.kernels.common.gradients import Gradients, Scratch, surround
from warploom.kernels.common.loads import load_backward
from warploom.kernels.common.operand import Operand
from warploom.kernels.common.schedule import Work
from warploom.kernels.common.sums import add_to_sums
from warploom.kernels.common.tracing import WARP_SIZE, Record, quotient, warp_index
from warploom.kernels.spec import KernelSpec

# The first warpgroup has a role for each warp, the second collects, and the last two differentiate.
_MULTIPLY_WARP, _LOAD_WARP, _SCHEDULE_WARP, _SUM_WARP = range(4)
_LAUNCH_REGISTERS = 128


class Multiplier(Record):
    """A name with `_t` is a transpose."""

    def __init__(self, pipe: Pipeline) -> None:
        self.pipe, self.shapes = pipe, pipe.shapes
        self.issuer = mma.Issuer(pipe.memory.base(), pipe.cluster.ctas)
        self.k, self.v, self.q, self.d_out = (
            Operand.of(x.buffer, x.shape) for x in (pipe.k, pipe.v, pipe.q, pipe.d_out)
        )
        self.k_t, self.q_t, self.d_out_t = (
            Operand.of(x.buffer, x.shape, True) for x in (pipe.k_t, pipe.q_t, pipe.d_out_t)
        )
        self.d_scores_t = Operand.of(pipe.staged_d_scores, pipe.shapes.d_scores, is_transposed=True)
        self.next_q = pipe.q.fork()

    @cute.jit
    def run(self) -> None:
        pipe = self.pipe
        tile = pipe.tiles.next()
        while tile.exists:
            for index in cutlass.range_constexpr(len(pipe.of_keys)):
                pipe.of_keys[index].wait()
            for index in cutlass.range_constexpr(len(self.shapes.sweeps)):
                self.sweep(self.shapes.sweeps[index], pipe.steps(tile))
            for index in cutlass.range_constexpr(len(pipe.of_keys)):
                mma.release(pipe.of_keys[index])
            tile = pipe.tiles.next()
        mma.signal(pipe.drained)

    @cute.jit
    def sweep(self, makes: Constexpr, steps: Int32) -> None:
        """Turn n finishes block n, and starts block n + 1."""
        for step in cutlass.range(-1, steps, unroll=1):
            self.issuer.begin_turn(step + 1)
            self.turn(makes, step, more=step + 1 < steps)
        if steps == 0:
            self.pipe.results.acquire()
        mma.publish(self.pipe.results)

    @cute.jit
    def turn(self, makes: Constexpr, step: Int32, more: Any) -> None:
        looks_ahead = self.pipe.q.stages > 1
        if cutlass.const_expr(looks_ahead):
            if more:
                self.score()
        if cutlass.const_expr(makes.dk):
            if step >= 0:
                self.add_to_dk(first=step == 0)
                self.make_dq()
        if more:
            if cutlass.const_expr(not looks_ahead):
                self.score()
            self.use_d_out(makes, first=step < 0)

    def score(self) -> None:
        self.next_q.wait()
        self.issuer.multiply(0, self.k, self.q.stage(self.next_q.stage), accumulate=False)
        mma.signal(self.pipe.scores)
        self.next_q.advance()

    def use_d_out(self, makes: Sweep, first: Any) -> None:
        pipe = self.pipe
        pipe.d_out.wait()
        if makes.dk:
            if self.shapes.dq_over_dp:
                mma.acquire(pipe.dq)
            self.make_dp()
        if not makes.dv:
            mma.release(pipe.d_out)
        self.take_weights(first)
        if not makes.dk:
            mma.release(pipe.q)
        if makes.dv:
            self.add_to_dv(first)

    def make_dp(self) -> None:
        self.issuer.multiply(
            self.shapes.dp_column, self.v, self.d_out.stage(self.pipe.d_out.stage), accumulate=False
        )
        mma.signal(self.pipe.d_scores)

    @cute.jit
    def take_weights(self, first: Any) -> None:
        if first:
            self.pipe.results.acquire()  # the fence of the wait that follows covers this one
        mma.reclaim(self.pipe.scores)
        self.pipe.scores.advance()

    def add_to_dv(self, first: Any) -> None:
        shapes, d_out = self.shapes, self.d_out_t.stage(self.pipe.d_out_t.stage)
        weights = mma.InTensorMemory(0, shapes.queries, shapes.between_weights)
        self.issuer.multiply(shapes.dv_column, weights, d_out, accumulate=~first)
        mma.release(self.pipe.d_out_t)

    def add_to_dk(self, first: Any) -> None:
        pipe, shapes = self.pipe, self.shapes
        mma.reclaim(pipe.d_scores)
        pipe.d_scores.advance()
        d_scores = mma.InTensorMemory(shapes.dp_column, shapes.queries, shapes.queries)
        self.issuer.multiply(shapes.dk_column, d_scores, self.q_t.stage(pipe.q_t.stage), accumulate=~first)
        mma.release(pipe.q_t)

    def make_dq(self) -> None:
        pipe, shapes = self.pipe, self.shapes
        for piece in range(pipe.spec.qk_dim // shapes.dq_width):
            if not shapes.dq_over_dp:
                mma.acquire(pipe.dq)
            keys = self.k_t.part(shapes.dq_width, piece)
            self.issuer.multiply(shapes.dq_column, self.d_scores_t, keys, accumulate=False)
            mma.publish(pipe.dq)


class PairMultiplier(Multiplier):
    """dQ comes later, so that dS is exchanged under dK and the next dP. It lies between the runs of P."""

    @cute.jit
    def turn(self, makes: Constexpr, step: Int32, more: Any) -> None:
        pipe = self.pipe
        mma.acquire(pipe.dq)
        if more:
            self.score()
            mma.release(pipe.q)
        if step >= 0:
            pipe.q_t.wait()
            self.add_to_dk(first=step == 0)
        if more:
            pipe.d_out.wait()
            self.make_dp()
            mma.release(pipe.d_out)
            tmem.wait(pipe.scores_read)
            pipe.scores_read.advance()
        if step >= 0:
            self.make_dq()
        if more:
            self.take_weights(first=step < 0)
            pipe.d_out_t.wait()
            self.add_to_dv(first=step < 0)

    def make_dq(self) -> None:
        self.pipe.exchange.wait()
        self.issuer.multiply(self.shapes.dq_column, self.d_scores_t, self.k_t, accumulate=False)
        mma.publish(self.pipe.dq)
        mma.release(self.pipe.exchange)


def multiply(pipe: Pipeline) -> None:
    (PairMultiplier if pipe.shapes.paired else Multiplier)(pipe).run()


def load(pipe: Pipeline, scratch: Scratch) -> None:
    of_queries, sweeps = (pipe.statistics, *pipe.of_queries), len(pipe.shapes.sweeps)
    load_backward(pipe.tiles, pipe.options, scratch, pipe.of_keys, of_queries, pipe.row_statistics, sweeps)


def relay(pipe: Pipeline, scratch: Scratch) -> None:
    of_keys, of_queries = (tuple(map(Relay, streams)) for streams in (pipe.of_keys, pipe.of_queries))
    load_backward(pipe.tiles, pipe.options, scratch, of_keys, of_queries, pipe.row_statistics)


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
    (cute.arch.setmaxregister_increase if count > _LAUNCH_REGISTERS else cute.arch.setmaxregister_decrease)(
        count
    )


@cute.kernel
def backward(shapes: Constexpr, tensors: Tensors, scratch: Scratch, options: Options, work: Work) -> None:
    pipe, warp = Pipeline(shapes, tensors, options, work), warp_index()
    pipe.cluster.meet()  # a pair allocates together, so both must have started
    if warp == _MULTIPLY_WARP:
        pipe.memory.allocate()
    pipe.cluster.initialise(*pipe.channels)
    if warp < tmem.WARPS:
        _set_registers(shapes.registers[0])
        if warp == _MULTIPLY_WARP:
            pipe.cluster.lead_or_relay(partial(multiply, pipe), partial(relay, pipe, scratch))
            pipe.drained.wait()  # so that no MMA or commit outlives the CTA
        elif warp == _LOAD_WARP:
            load(pipe, scratch)
        elif warp == _SCHEDULE_WARP:
            pipe.tiles.run()
        else:
            add_to_sums(pipe.shares, pipe.row_sums, pipe.tiles, scratch, options)
    elif warp < 2 * tmem.WARPS:
        _set_registers(shapes.registers[1])
        Collector(pipe).run()
    else:
        _set_registers(shapes.registers[2])
        Differentiator(pipe, quotient(warp, tmem.WARPS) - 2).run()
    pipe.memory.free(owner=warp == _MULTIPLY_WARP)


def launch(
    spec: KernelSpec, call: Call, gradients: Gradients, scratch: Scratch, plans: Any, stream: CUstream
) -> None:
    shapes, work = Shapes(spec), Work.of(spec, call, plans[1])
    with surround(shapes, call, gradients, scratch, plans, stream):
        backward(shapes, Tensors.of(shapes, call, gradients), scratch, call.options, work).launch(
            grid=work.grid(spec, call.sm_count),
            block=[WARPS * WARP_SIZE, 1, 1],
            **launch_shape(spec),
            min_blocks_per_mp=1,
            stream=stream,
            use_pdl=True,
        )
