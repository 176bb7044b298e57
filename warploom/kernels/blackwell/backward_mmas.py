"""The order of the MMAs in Blackwell's backward: for a lone CTA, and for each kind of pair."""

from typing import Any

import cutlass
from cutlass import Constexpr, Int32, cute

from warploom.kernels.blackwell import mma, tmem
from warploom.kernels.blackwell.backward_pipeline import Pipeline, Sweep
from warploom.kernels.common.operand import Operand
from warploom.kernels.common.tracing import Record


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
        if not pipe.shapes.one_at_a_time:
            self.d_scores_t = Operand.of(pipe.staged_d_scores, pipe.shapes.d_scores, is_transposed=True)
        self.next_q = pipe.q.fork()

    @cute.jit
    def run(self) -> None:
        pipe = self.pipe
        tile = pipe.tiles.next()
        while tile.exists:
            for index in cutlass.range_constexpr(len(pipe.held)):
                pipe.held[index].wait()
            for index in cutlass.range_constexpr(len(self.shapes.sweeps)):
                self.sweep(self.shapes.sweeps[index], pipe.steps(tile))
            for index in cutlass.range_constexpr(len(pipe.held)):
                mma.release(pipe.held[index])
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


class OneAtATime(Multiplier):
    """The sweep for dV is that for dK without dP: P takes the place of dS, and dO that of Q."""

    @cute.jit
    def turn(self, makes: Constexpr, step: Int32, more: Any) -> None:
        pipe = self.pipe
        if more:
            self.score()
            mma.release(pipe.q)
        if step >= 0:
            pipe.q_t.wait()
            self.add_to_dk(first=step == 0)
        if more:
            if cutlass.const_expr(makes.dk):
                pipe.d_out.wait()
                self.make_dp()
                mma.release(pipe.d_out)
            else:
                mma.signal(pipe.d_scores)
            self.take_weights(first=step < 0)


def multiply(pipe: Pipeline) -> None:
    kind = OneAtATime if pipe.shapes.one_at_a_time else PairMultiplier if pipe.shapes.paired else Multiplier
    kind(pipe).run()
