"""The forward's online softmax. All is in base 2."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from cutlass import Constexpr, Float32, Int32, cute

from warploom.kernels.common.call import Options, optional
from warploom.kernels.common.f32x2 import both, exp2
from warploom.kernels.common.fragment import Fragment
from warploom.kernels.common.scores import LOG2_E, ScoreChain
from warploom.kernels.common.tracing import Record, elements, select, variables
from warploom.kernels.spec import FP8

LN_2 = math.log(2)
_NAN_BITS = 0x7FFFFFFF
LOWEST = -3.4028234663852886e38
# FP8 weights are 2^8 times too large, which keeps the small ones from rounding to 0. The largest e4m3 value
# is 2^8.8, so the maximum may lag by little.
FP8_BOOST, FP8_SLACK = 8.0, 0.75
SLACK = 8.0  # of a maximum that lags: weights then reach at most 2^8, which fp16 holds


def combine_all(values: Sequence[Float32], combine: Callable[[Any, Any], Any], chains: int = 2) -> Float32:
    """Combine in interleaved chains, so that no instruction waits for the one before it."""
    ends = list(values[:chains])
    for index, value in enumerate(values[chains:]):
        ends[index % chains] = combine(ends[index % chains], value)
    return ends[0] if chains == 1 else combine_all(ends, combine, 1)


class OnlineSoftmax(Record):
    """Each row's running maximum and sum (Milakov and Gimelshein, 2018).

    The maximum starts at the lowest finite number and not at -inf. A row with no key so far then has
    weights of 0 with no special case, and no real logit is lower.
    """

    def __init__(self, chain: ScoreChain, rows: int, slack: float = 0.0, polynomial: int = 0) -> None:
        """The maximum may lag by `slack`, so that the output is seldom rescaled (as in FlashAttention-4)."""
        self.chain, self._slack, self._polynomial = chain, slack, polynomial
        self.maximum = variables(Float32, rows, LOWEST)
        self.total = variables(Float32, rows, 0.0)  # over this thread's columns only
        self.correction = variables(Float32, rows, 1.0)  # what the last block did to earlier weights
        self.highest = variables(Float32, rows, -math.inf)  # the largest logit, which never lags

    def update(self, scores: Fragment, first_key: Int32) -> None:
        """Replace the scores by their weights."""
        self.raise_maximum(scores, first_key)
        self.exponentiate(scores, range(scores.width))
        self.add_up(scores)

    def top_score(self, scores: Fragment, row: int) -> Float32:
        # The polynomial would hide a NaN, so then the maximum keeps it.
        fmax = partial(cute.arch.fmax, nan=self._polynomial > 0)
        top = scores.across_lanes(combine_all(elements(scores.row(row)), fmax, 4 // scores.height), fmax)
        if self.chain.spec.max_logit:
            self.highest[row] = fmax(self.highest[row], self.chain.logit(top))
        return top

    def raise_maximum(self, scores: Fragment, first_key: Int32) -> None:
        fmax = partial(cute.arch.fmax, nan=self._polynomial > 0)
        for row in range(scores.height):
            old, top = self.maximum[row], self.chain.logit(self.top_score(scores, row))
            top = top - FP8_BOOST if self.chain.spec.weights_dtype == FP8 else top
            top = select(top - old <= self._slack, old, top) if self._slack else fmax(old, top)
            self.correction[row], self.maximum[row] = exp2(old - top), top

    def exponentiate(self, scores: Fragment, columns: range) -> None:
        for row in range(scores.height):
            for column in columns[::2]:
                logits = self.chain.logits_minus(scores.pair(row, column), both(self.maximum[row]))
                # Spread evenly, so that both kinds of unit stay busy.
                by_polynomial = column * self._polynomial % 64 + 2 * self._polynomial >= 64
                scores.set_pair(row, column, self.chain.f32x2.exp2(logits, by_polynomial))

    def add_up(self, weights: Fragment) -> None:
        for row in range(weights.height):
            pairs = [weights.pair(row, column) for column in range(0, weights.width, 2)]
            even, odd = combine_all(pairs, self.chain.f32x2.add, max(2 // weights.height, 1))
            self.total[row] = cute.math.fma(self.total[row], self.correction[row], even + odd)

    def add_rounded(self, weights: cute.Tensor) -> None:
        """It is shown all weights as the MMA gets them, before the next block raises the maximum."""

    def rescale(self, out: Fragment) -> None:
        for row in range(out.height):
            out.row(row).store(out.row(row).load() * self.correction[row])

    @cute.jit
    def report(self, row: Constexpr, witness: Float32, target: cute.Tensor, head: Int32, counts: Any) -> None:
        """Raise the head's largest logit to the row's. It becomes NaN if the witness is."""
        bits = select(witness != witness, _NAN_BITS, (self.highest[row] * LN_2).bitcast(Int32))
        # As ints, positive floats are in order, and negative ones in the reverse order.
        if counts & (self.highest[row] != -math.inf):
            address = cute.recast_ptr(target.iterator + head, dtype=Int32)
            old = cute.arch.load(address, Int32, sem="relaxed", scope="gpu")
            if (bits >= 0) & (bits > old):
                cute.arch.inline_ptx(
                    "red.relaxed.gpu.global.max.s32 [{$r0}], {$r1};", read_only_args=[address.toint(), bits]
                )
            if (bits < 0) & (old < 0) & (bits < old):
                cute.arch.inline_ptx(
                    "red.relaxed.gpu.global.min.u32 [{$r0}], {$r1};", read_only_args=[address.toint(), bits]
                )

    def finish(self, like: Fragment, row: int, sink: Float32) -> tuple[Float32, Float32, tuple[Any, ...]]:
        """What to multiply the row's output by, its LSE, and any more state that the backward needs."""
        total = like.across_lanes(self.total[row], operator.add)
        correction, total, lse = with_sink(total, self.maximum[row], sink)
        return select(total == 0.0, 0.0, correction * cute.arch.rcp_approx(total)), lse, ()


class SparingSoftmax(OnlineSoftmax):
    """For blocks so narrow that most raise no row's maximum. Those cost no shuffle and no rescaling."""

    @cute.jit
    def update_with(self, scores: Fragment, out: Fragment) -> None:
        """Replace the scores by their weights, and keep `out` in step with those."""
        self.correction.fill(1.0)
        rises = [
            self.chain.logit(scores[at]) > self.maximum[at[0]] + self._slack for at in scores.positions()
        ]
        if cute.arch.vote_any_sync(combine_all(rises, operator.or_)):
            self.raise_maximum(scores, 0)
            self.rescale(out)
        self.exponentiate(scores, range(scores.width))
        self.add_up(scores)


def sink_logit(sink: Float32) -> Float32:
    """In base 2, where the largest finite sinks would overflow. A sink of -inf is no sink."""
    logit = cute.arch.fmax(cute.arch.fmin(sink * LOG2_E, -LOWEST, nan=True), LOWEST, nan=True)
    return select(sink == -math.inf, sink, logit)


def with_sink(total: Float32, maximum: Float32, sink: Float32) -> tuple[Float32, Float32, Float32]:
    """Add the sink to a row's sum. Returns what that did to the keys' weights, the new sum, and the LSE."""
    logit = sink_logit(sink)
    top = cute.arch.fmax(maximum, logit)
    correction = exp2(maximum - top)
    total = cute.math.fma(total, correction, exp2(logit - top))
    log_total = cute.math.log2(total, fastmath=True)
    # A sink that leads skips the trip through base 2: the backward takes its weight from sink - LSE.
    return correction, total, select(logit >= maximum, sink + log_total * LN_2, (top + log_total) * LN_2)


def sink_of(options: Options, head: Int32) -> Float32:
    return optional(options.sink, head, -math.inf)
