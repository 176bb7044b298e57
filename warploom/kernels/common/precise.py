"""What `precise` adds to the forward, and the state that it leaves. docs/precise.md derives it."""

import math
import operator
from collections.abc import Sequence
from typing import Any

from cutlass import Constexpr, Float32, Int32, Uint32, cute

from warploom.kernels.common.call import element_type
from warploom.kernels.common.f32x2 import both, exp2, unpack
from warploom.kernels.common.fragment import Fragment
from warploom.kernels.common.scores import ScoreChain
from warploom.kernels.common.softmax import (
    FP8_SLACK,
    LOWEST,
    SLACK,
    OnlineSoftmax,
    combine_all,
    sink_logit,
    with_sink,
)
from warploom.kernels.common.tracing import Record, elements, greatest, select, variables
from warploom.kernels.spec import FP8

# Up to here, the rounding of a logit in base 2 changes a weight by less than 2^-13.
_LARGEST_FUSED_LOGIT = 2.0**11


def is_huge(logit: Float32) -> Any:
    return cute.math.abs(logit) > _LARGEST_FUSED_LOGIT


class _Anchors(Record):
    """Each row's base and anchor, which few blocks need. Where four lanes share two rows, each keeps one."""

    def __init__(self, rows: int) -> None:
        self._rows, self._lane = rows, cute.arch.lane_idx()
        self._kept = variables(Int32, 2 if rows == 1 else 1, 0)  # bases first; an anchor counts from 1

    def _get(self, index: int) -> Int32:
        if self._rows == 1:
            return self._kept[index]
        return cute.arch.shuffle_sync(self._kept[0], self._lane & ~3 | index)

    def of(self, row: int) -> tuple[Float32, Int32]:
        return self._get(row).bitcast(Float32), self._get(self._rows + row) - 1

    def set(self, row: int, base: Float32, anchor: Int32) -> None:
        for index, value in (row, base.bitcast(Int32)), (self._rows + row, anchor + 1):
            if self._rows == 1:
                self._kept[index] = value
            else:
                self._kept[0] = select(self._lane & 3 == index, value, self._kept[0])

    @property
    def has_base(self) -> Any:
        """True in some lane, if a row of the warp has one. Its bits are above those of any anchor."""
        return Uint32(self._kept[0]) > 2**29


class PreciseSoftmax(OnlineSoftmax):
    """Its maximum lags, and the key that last raised it is the row's *anchor*.

    So a block is searched for that key only when a row's maximum jumps, which is seldom after the first.
    A huge maximum is kept as a score, the row's *base*, and is subtracted before the scale applies.
    """

    def __init__(self, chain: ScoreChain, rows: int) -> None:
        super().__init__(chain, rows, SLACK, chain.spec.config.polynomial)
        self._anchors = _Anchors(rows)
        self.applied = variables(Float32, rows, 0.0)  # the sum of the rounded weights

    def raise_maximum(self, scores: Fragment, first_key: Int32) -> None:
        tops = [self.top_score(scores, row) for row in range(scores.height)]
        jumps = [~(self.chain.logit(top) - self.maximum[row] <= SLACK) for row, top in enumerate(tops)]
        self.correction.fill(1.0)
        self._move_if(combine_all([self._anchors.has_base, *jumps], operator.or_, 1), scores, first_key, tops)

    @cute.jit
    def _move_if(self, is_needed: Any, scores: Constexpr, first_key: Int32, tops: Sequence[Float32]) -> None:
        if cute.arch.vote_any_sync(is_needed):
            bases = [self._move(scores, row, top, first_key) for row, top in enumerate(tops)]
            self._subtract(scores, bases)

    def _subtract(self, scores: Fragment, bases: Sequence[Float32]) -> None:
        for row, column in scores.pair_positions():
            scores.set_pair(
                row, column, self.chain.f32x2.subtract(scores.pair(row, column), both(bases[row]))
            )

    def _move(self, scores: Fragment, row: int, top: Float32, first_key: Int32) -> Float32:
        """Returns the row's new base."""
        chain, (old_base, anchor), old = self.chain, self._anchors.of(row), self.maximum[row]
        stays, logit = chain.logit(top - old_base) - old <= SLACK, chain.logit(top)
        base = select(stays, old_base, select(is_huge(logit), top, 0.0))
        self.maximum[row] = select(stays, old, select(is_huge(logit), 0.0, logit))
        fall = chain.logit(old_base - base) + (old - self.maximum[row])
        self.correction[row] = exp2(cute.arch.fmin(fall, 0.0, nan=True))
        self.applied[row] *= self.correction[row]
        self._anchors.set(row, base, select(stays, anchor, _find(scores, row, top, first_key)))
        return base

    def add_up(self, weights: Fragment) -> None:
        super().add_up(weights)
        if self.chain.dropout:  # which keeps some of them from the MMA
            self._add(weights.rounded(element_type(self.chain.spec)))

    def add_rounded(self, weights: cute.Tensor) -> None:
        if not self.chain.dropout:
            self._add(weights)

    def _add(self, weights: cute.Tensor) -> None:
        """A thread's rows take turns, word by word."""
        words, rows = elements(cute.recast_tensor(weights, Int32)), cute.size(self.total)
        for row in range(rows):
            sums = both(-0.0)  # not the sum so far, which would swallow small weights
            for word in words[row::rows]:
                sums = self.chain.f32x2.add_word(sums, word, weights.element_type)
            self.applied[row] += sums[0] + sums[1]

    @cute.jit
    def rescale(self, out: Constexpr) -> None:
        if cute.arch.vote_any_sync(
            combine_all([x != 1.0 for x in elements(self.correction)], operator.or_, 1)
        ):
            OnlineSoftmax.rescale(self, out)

    def finish(self, like: Fragment, row: int, sink: Float32) -> tuple[Float32, Float32, tuple[Any, ...]]:
        chain, (base, anchor), maximum = self.chain, self._anchors.of(row), self.maximum[row]
        total, applied = (like.across_lanes(x[row], operator.add) for x in (self.total, self.applied))
        logit = cute.arch.fmax(chain.logit(base) + maximum, LOWEST, nan=True)
        correction, applied, _ = with_sink(applied, logit, sink)
        score = select(base == 0.0, select(anchor < 0, 0.0, chain.score(maximum)), base)
        lost = select(base == 0.0, chain.logits_minus(both(score), both(maximum))[0], 0.0)
        log_total = select(total == 0.0, math.inf, cute.math.log2(total, fastmath=True) - lost)
        state = score, log_total, anchor.bitcast(Float32)
        return select(applied == 0.0, 0.0, correction / applied), with_sink(total, logit, sink)[2], state


def _find(scores: Fragment, row: int, score: Float32, first_key: Int32) -> Int32:
    """A key with this score, or -1."""
    offset = Int32(-1)
    for column in range(scores.width):
        offset = select(scores[row, column] == score, scores.column_offset(column), offset)
    return scores.across_lanes(select(offset < 0, -1, first_key + scores.first_column + offset), greatest)


def split_with_sink(
    chain: ScoreChain, score: Float32, log_total: Float32, sink: Float32
) -> tuple[Float32, Float32, Float32]:
    """From a row's state: the log of its sum with the sink in it, the sink's weight, and the keys' weight.

    Neither weight is taken as 1 less the other, which would leave nothing of a small one.
    """
    log_odds = sink_logit(sink) - chain.logit(score) - log_total
    odds = exp2(-cute.math.abs(log_odds))
    larger, leads = 1.0 / (1.0 + odds), log_odds > 0.0
    shift = log_total + cute.arch.fmax(log_odds, 0.0) + cute.math.log2(1.0 + odds, fastmath=True)
    return shift, select(leads, larger, odds * larger), select(leads, odds * larger, larger)


def make_softmax(chain: ScoreChain, rows: int, slack: float = 0.0) -> OnlineSoftmax:
    if chain.spec.precise:
        return PreciseSoftmax(chain, rows)
    slack = min(slack, FP8_SLACK) if chain.spec.weights_dtype == FP8 else slack
    return OnlineSoftmax(chain, rows, slack, chain.spec.config.polynomial)


def output_part(values: cute.Tensor, dtype: Any, part: int) -> cute.Tensor:
    """Part 0 is the rounded output. Part 1 is what that rounding lost."""
    rounded = cute.make_rmem_tensor(values.shape, dtype)
    rounded.store(values.load().to(dtype))
    if part:
        lost = cute.make_rmem_tensor(values.shape, Float32)
        for index, word in enumerate(elements(cute.recast_tensor(rounded, Int32))):
            for at, kept in enumerate(unpack(word, dtype), 2 * index):
                lost[at] = values[at] - kept
        rounded.store(lost.load().to(dtype))
    return rounded
