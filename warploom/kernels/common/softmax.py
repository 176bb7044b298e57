"""From products of queries and keys to logits, and the online softmax over them. All is in base 2."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

from cutlass import Float32, Int32, cute

from warploom.kernels.common.call import Options
from warploom.kernels.common.fragment import Fragment
from warploom.kernels.common.pairs import Pair, Pairs, both, exp2
from warploom.kernels.common.tracing import Record, compute, elements, select, variables
from warploom.kernels.spec import FP8, KernelSpec

LOG2_E = math.log2(math.e)
LN_2 = math.log(2)
LOWEST = -3.4028234663852886e38
# The backward's statistics of a query. The shift is its LSE, or if precise what that adds to the maximum.
SHIFT, DELTA, MAXIMUM = range(3)
# FP8 weights are 2^8 times too large, which keeps the small ones from rounding to 0. The largest e4m3 value
# is 2^8.8, so the maximum may lag by little.
FP8_BOOST, FP8_SLACK = 8.0, 0.75

Slope: TypeAlias = Float32 | tuple[Float32, ...] | None  # for all of a thread's rows, or for each


def _rounded_product(a: Float32, b: Float32) -> Float32:
    """A product that ptxas may not fuse into the subtraction of the maximum, which was taken from it."""
    return compute("mul.rn.f32 $0, $1, $2;", [a, b], Float32)


class Logits(Record):
    """After `transform`, a score's logit is `score * factor`. The factor is positive, or None for 1.

    A plain score stays as it is: its scale rides on the multiply-add that subtracts the row's maximum.
    """

    def __init__(self, spec: KernelSpec, options: Options) -> None:
        self.spec, self._options, self.pairs = spec, options, Pairs(packed=spec.family == "blackwell")
        self._to_tanh = options.scale / options.softcap if spec.softcap else None
        self._to_logit = (options.softcap if spec.softcap else options.scale) * LOG2_E
        self.factor = None if spec.prescale or spec.alibi else self._to_logit

    def slope(self, sequence: Int32, head: Int32) -> Float32 | None:
        return self._options.slopes[sequence, head] * -LOG2_E if self.spec.alibi else None

    def slopes(self, sequence: Int32, first_head: Int32, like: Fragment) -> Slope:
        if not self.spec.alibi:
            return None
        return tuple(self.slope(sequence, first_head + offset) for offset in like.head_offsets)

    def cap(self, scores: Fragment) -> None:
        if self.spec.softcap:
            for at in scores.positions():
                scores[at] = cute.math.tanh(scores[at] * self._to_tanh, fastmath=True)

    def bias(self, scores: Fragment, slope: Slope, corner_distance: Int32) -> None:
        """`corner_distance` is how far the tile's first column lies past the diagonal in its first row."""
        if self.factor is not None:
            return
        own_distance = corner_distance + scores.first_column - scores.first_row
        distances = [Float32(own_distance - offset) for offset in scores.row_offsets]
        slopes = slope if isinstance(slope, tuple) else (slope,) * scores.height
        for row, column in scores.positions():
            if slope is None:
                scores[row, column] = _rounded_product(scores[row, column], self._to_logit)
            else:
                penalty = slopes[row] * cute.math.abs(distances[row] + scores.column_offset(column))
                scores[row, column] = cute.math.fma(scores[row, column], self._to_logit, penalty)

    def transform(self, scores: Fragment, slope: Slope, corner_distance: Int32) -> None:
        self.cap(scores)
        self.bias(scores, slope, corner_distance)

    def minus(self, scores: Pair, shifts: Pair) -> Pair:
        """The logits, less the shifts."""
        if self.factor is None:
            return self.pairs.subtract(scores, shifts)
        return self.pairs.multiply_add(scores, both(self.factor), (-shifts[0], -shifts[1]))

    def recompute_weights(self, scores: Fragment, statistic: Callable[[int], cute.Tensor]) -> None:
        """For the backward, where each column is a query. `statistic` reads one for each column."""
        if self.spec.precise:
            self.subtract_columns(scores, statistic(MAXIMUM))
        shifts = statistic(SHIFT)
        for row, column in scores.pair_positions():
            logits = self.minus(scores.pair(row, column), (shifts[column], shifts[column + 1]))
            if self.spec.precise:  # a huge score may come out a bit larger than it did in the forward
                logits = cute.arch.fmin(logits[0], 0.0, nan=True), cute.arch.fmin(logits[1], 0.0, nan=True)
            scores.set_pair(row, column, self.pairs.exp2(logits))

    def subtract_columns(self, target: Fragment, values: cute.Tensor) -> None:
        for row, column in target.pair_positions():
            pair = values[column], values[column + 1]
            target.set_pair(row, column, self.pairs.subtract(target.pair(row, column), pair))

    def multiply(self, target: Fragment, factors: Fragment) -> None:
        for at in target.pair_positions():
            target.set_pair(*at, self.pairs.multiply(target.pair(*at), factors.pair(*at)))

    def differentiate_cap(self, target: Fragment, capped: Fragment) -> None:
        """Multiply by the derivative of tanh, given its values."""
        for at in target.positions():
            target[at] *= cute.math.fma(-capped[at], capped[at], Float32(1))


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

    def __init__(self, logits: Logits, rows: int, slack: float = 0.0, polynomial: int = 0) -> None:
        """The maximum may lag by `slack`, so that the output is seldom rescaled (as in FlashAttention-4)."""
        self.logits, self._slack, self._polynomial = logits, slack, polynomial
        self.maximum = variables(Float32, rows, LOWEST)
        self.total = variables(Float32, rows, 0.0)  # over this thread's columns only
        self.decay = variables(Float32, rows, 1.0)  # what the last tile did to the earlier weights

    def update(self, scores: Fragment, first_key: Int32) -> None:
        """Replace the scores by their weights."""
        self.raise_maximum(scores, first_key)
        self.exponentiate(scores, range(scores.width))
        self.add_up(scores)

    def raise_maximum(self, scores: Fragment, first_key: Int32) -> None:
        # The polynomial would hide a NaN, so then the maximum keeps it.
        factor, fmax = self.logits.factor, partial(cute.arch.fmax, nan=self._polynomial > 0)
        for row in range(scores.height):
            old = self.maximum[row]
            top = scores.across_lanes(combine_all(elements(scores.row(row)), fmax, 4 // scores.height), fmax)
            top = top if factor is None else top * factor
            top = top - FP8_BOOST if self.logits.spec.weights_dtype == FP8 else top
            top = select(top - old <= self._slack, old, top) if self._slack else fmax(old, top)
            self.decay[row], self.maximum[row] = exp2(old - top), top

    def exponentiate(self, scores: Fragment, columns: range) -> None:
        for row in range(scores.height):
            for column in columns[::2]:
                logits = self.logits.minus(scores.pair(row, column), both(self.maximum[row]))
                # Spread evenly, so that both kinds of unit stay busy.
                by_polynomial = column * self._polynomial % 64 + 2 * self._polynomial >= 64
                scores.set_pair(row, column, self.logits.pairs.exp2(logits, by_polynomial))

    def add_up(self, weights: Fragment) -> None:
        for row in range(weights.height):
            pairs = [weights.pair(row, column) for column in range(0, weights.width, 2)]
            even, odd = combine_all(pairs, self.logits.pairs.add, 2 // weights.height)
            self.total[row] = cute.math.fma(self.total[row], self.decay[row], even + odd)

    def rescale(self, out: Fragment) -> None:
        for row in range(out.height):
            out.row(row).store(out.row(row).load() * self.decay[row])

    def finish(self, like: Fragment, row: int, sink: Float32) -> tuple[Float32, Float32, tuple[Any, ...]]:
        """What to multiply the row's output by, its LSE, and any more state that the backward needs."""
        total = like.across_lanes(self.total[row], operator.add)
        decay, total, lse = with_sink(total, self.maximum[row], sink)
        return select(total == 0.0, 0.0, decay * cute.arch.rcp_approx(total)), lse, ()


def sink_logit(sink: Float32) -> Float32:
    """In base 2, where the largest finite sinks would overflow. A sink of -inf is no sink."""
    logit = cute.arch.fmax(cute.arch.fmin(sink * LOG2_E, -LOWEST, nan=True), LOWEST, nan=True)
    return select(sink == -math.inf, sink, logit)


def with_sink(total: Float32, maximum: Float32, sink: Float32) -> tuple[Float32, Float32, Float32]:
    """Add the sink to a row's sum. Returns what that did to the keys' weights, the new sum, and the LSE."""
    logit = sink_logit(sink)
    top = cute.arch.fmax(maximum, logit)
    decay = exp2(maximum - top)
    total = cute.math.fma(total, decay, exp2(logit - top))
    log_total = cute.math.log2(total, fastmath=True)
    # A sink that leads skips the trip through base 2: the backward takes its weight from sink - LSE.
    return decay, total, select(logit >= maximum, sink + log_total * LN_2, (top + log_total) * LN_2)


@cute.jit
def optional(tensor: cute.Tensor, at: Any, default: float) -> Float32:
    """An element of a tensor that is empty if the caller left it out."""
    value = Float32(default)
    if cute.size(tensor) > 0:
        value = tensor[at]
    return value


def sink_of(options: Options, head: Int32) -> Float32:
    return optional(options.sinks, head, -math.inf)
