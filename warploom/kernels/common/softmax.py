"""From products of queries and keys to logits, and the online softmax over them. All is in base 2."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from cutlass import Float32, Int32, cute

from warploom.kernels.common.call import Options
from warploom.kernels.common.fragment import Fragment
from warploom.kernels.common.pairs import Pair, Pairs, both, exp2
from warploom.kernels.common.tracing import Record, elements, select, variables
from warploom.kernels.spec import KernelSpec

LOG2_E = math.log2(math.e)
LN_2 = math.log(2)
_LOWEST = -3.4028234663852886e38


def _rounded_product(a: Float32, b: Float32) -> Float32:
    """A product that ptxas may not fuse into the subtraction of the maximum, which was taken from it."""
    return cute.arch.inline_ptx(
        "mul.rn.f32 {$w0}, {$r0}, {$r1};",
        write_only_types=[Float32],
        read_only_args=[a, b],
        has_side_effects=False,
    )


class Logits(Record):
    """After `transform`, a score's logit is `score * factor`. The factor is positive, or None for 1.

    A plain score stays as it is: its scale rides on the multiply-add that subtracts the row's maximum.
    """

    def __init__(self, spec: KernelSpec, options: Options) -> None:
        self._spec, self._options, self.pairs = spec, options, Pairs(packed=spec.family == "blackwell")
        self._to_tanh = options.scale / options.softcap if spec.softcap else None
        self._to_logit = (options.softcap if spec.softcap else options.scale) * LOG2_E
        self.factor = None if spec.prescale or spec.alibi else self._to_logit

    def slope(self, sequence: Int32, head: Int32) -> Float32 | None:
        return self._options.slopes[sequence, head] * -LOG2_E if self._spec.alibi else None

    def cap(self, scores: Fragment) -> None:
        if self._spec.softcap:
            for at in scores.positions():
                scores[at] = cute.math.tanh(scores[at] * self._to_tanh, fastmath=True)

    def bias(self, scores: Fragment, slope: Float32 | None, corner_distance: Int32) -> None:
        """`corner_distance` is how far the tile's first column lies past the diagonal in its first row."""
        if self.factor is not None:
            return
        own_distance = corner_distance + scores.first_column - scores.first_row
        distances = [Float32(own_distance - offset) for offset in scores.row_offsets]
        for row, column in scores.positions():
            if slope is None:
                scores[row, column] = _rounded_product(scores[row, column], self._to_logit)
            else:
                penalty = slope * cute.math.abs(distances[row] + scores.column_offset(column))
                scores[row, column] = cute.math.fma(scores[row, column], self._to_logit, penalty)

    def transform(self, scores: Fragment, slope: Float32 | None, corner_distance: Int32) -> None:
        self.cap(scores)
        self.bias(scores, slope, corner_distance)

    def minus(self, scores: Pair, shifts: Pair) -> Pair:
        """The logits, less the shifts."""
        if self.factor is None:
            return self.pairs.subtract(scores, shifts)
        return self.pairs.multiply_add(scores, both(self.factor), (-shifts[0], -shifts[1]))

    def recompute_weights(self, scores: Fragment, lse: cute.Tensor) -> None:
        """For the backward, where each column is a query."""
        for row, column in scores.pair_positions():
            logits = self.minus(scores.pair(row, column), (lse[column], lse[column + 1]))
            scores.set_pair(row, column, self.pairs.exp2(logits))

    def subtract_delta(self, d_weights: Fragment, delta: cute.Tensor) -> None:
        for row, column in d_weights.pair_positions():
            deltas = delta[column], delta[column + 1]
            d_weights.set_pair(row, column, self.pairs.subtract(d_weights.pair(row, column), deltas))

    def multiply(self, target: Fragment, factors: Fragment) -> None:
        for at in target.pair_positions():
            target.set_pair(*at, self.pairs.multiply(target.pair(*at), factors.pair(*at)))

    def differentiate_cap(self, target: Fragment, capped: Fragment) -> None:
        """Multiply by the derivative of tanh, given its values."""
        for at in target.positions():
            target[at] *= cute.math.fma(-capped[at], capped[at], Float32(1))


def _tree(values: Sequence[Float32], combine: Callable[[Any, Any], Any], chains: int = 2) -> Float32:
    """Combine in interleaved chains, so that no instruction waits for the one before it."""
    ends = list(values[:chains])
    for index, value in enumerate(values[chains:]):
        ends[index % chains] = combine(ends[index % chains], value)
    return ends[0] if chains == 1 else _tree(ends, combine, 1)


class OnlineSoftmax(Record):
    """Each row's running maximum and sum (Milakov and Gimelshein, 2018).

    The maximum starts at the lowest finite number and not at -inf. A row with no key so far then has
    weights of 0 with no special case, and no real logit is lower.
    """

    def __init__(self, logits: Logits, rows: int, slack: float = 0.0, polynomial: int = 0) -> None:
        """The maximum may lag by `slack`, so that the output is seldom rescaled (as in FlashAttention-4)."""
        self.logits, self._slack, self._polynomial = logits, slack, polynomial
        self.maximum = variables(Float32, rows, _LOWEST)
        self.total = variables(Float32, rows, 0.0)  # over this thread's columns only
        self.decay = variables(Float32, rows, 1.0)  # what the last tile did to the earlier weights

    def update(self, scores: Fragment) -> None:
        """Replace the scores by their weights."""
        self.raise_maximum(scores)
        self.exponentiate(scores, range(scores.width))
        self.add_up(scores)

    def raise_maximum(self, scores: Fragment) -> None:
        # The polynomial would hide a NaN, so then the maximum keeps it.
        factor, fmax = self.logits.factor, partial(cute.arch.fmax, nan=self._polynomial > 0)
        for row in range(scores.height):
            old = self.maximum[row]
            top = scores.across_lanes(_tree(elements(scores.row(row)), fmax, 4 // scores.height), fmax)
            top = top if factor is None else top * factor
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
            even, odd = _tree(pairs, self.logits.pairs.add, 2 // weights.height)
            self.total[row] = cute.math.fma(self.total[row], self.decay[row], even + odd)

    def rescale(self, out: Fragment) -> None:
        for row in range(out.height):
            out.row(row).store(out.row(row).load() * self.decay[row])

    def finish(self, like: Fragment, row: int, sink: Float32) -> tuple[Float32, Float32]:
        """What to multiply the row's output by, and its LSE. A sink of -inf is no sink."""
        total, sink = like.across_lanes(self.total[row], operator.add), sink * LOG2_E
        top = cute.arch.fmax(self.maximum[row], sink)
        decay = exp2(self.maximum[row] - top)
        total = cute.math.fma(total, decay, exp2(sink - top))
        lse = (top + cute.math.log2(total, fastmath=True)) * LN_2
        return select(total == 0.0, 0.0, decay * cute.arch.rcp_approx(total)), lse


@cute.jit
def sink_of(options: Options, head: Int32) -> Float32:
    sink = Float32(-math.inf)
    if cute.size(options.sinks) > 0:
        sink = options.sinks[head]
    return sink
