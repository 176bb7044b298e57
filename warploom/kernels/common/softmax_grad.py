"""The softmax in the backward: P = exp(S - LSE) once more, and dS = P (dP - delta). All is in base 2."""

import itertools
from collections.abc import Callable
from typing import Any

from cutlass import Constexpr, Float32, Int32, cute

from warploom.kernels.common.fragment import Fragment
from warploom.kernels.common.scores import Derivative, ScoreChain
from warploom.kernels.common.softmax import LOWEST

# A query's statistics. The shift is its LSE, less the logit of any base. Only `precise` has bases, and most
# are 0. The lowest bit of each shift then says whether some query of the block has another.
SHIFT, DELTA, BASE = range(3)
_COLUMNS_AT_ONCE = 8  # for whose bases Hopper has registers to spare

Statistics = Callable[[int], cute.Tensor]  # reads one statistic for each column of the thread's scores


def marked(shift: Float32, any_base: Any) -> Float32:
    return (cute.arch.fmin(shift, -LOWEST, nan=True).bitcast(Int32) & ~1 | Int32(any_base)).bitcast(Float32)


def recompute_weights(chain: ScoreChain, scores: Fragment, statistics: Statistics, masked: bool) -> None:
    """From S, after the chain and the mask, to P. Only a `masked` step can have huge logits."""
    if chain.spec.precise and chain.has_derivative:  # then all rows have a base
        _subtract_bases(chain, scores, statistics, range(scores.width))
    elif chain.spec.precise and masked:
        step = _COLUMNS_AT_ONCE if scores.height > 1 else scores.width
        for first in range(0, scores.width, step):
            _subtract_any_bases(chain, scores, statistics, range(first, first + step))
    shifts = statistics(SHIFT)
    for row, column in scores.pair_positions():
        logits = chain.logits_minus(scores.pair(row, column), (shifts[column], shifts[column + 1]))
        # A huge score may come out a bit larger than it did in the forward. A bias of -1e9 makes one.
        if chain.spec.bias:
            logits = cute.arch.fmin(logits[0], 0.0, nan=True), cute.arch.fmin(logits[1], 0.0, nan=True)
        scores.set_pair(row, column, chain.f32x2.exp2(logits))


@cute.jit
def _subtract_any_bases(
    chain: Constexpr, scores: Constexpr, statistics: Constexpr, columns: Constexpr
) -> None:
    if statistics(SHIFT)[0].bitcast(Int32) & 1 != 0:
        _subtract_bases(chain, scores, statistics, columns)


def _subtract_bases(chain: ScoreChain, scores: Fragment, statistics: Statistics, columns: range) -> None:
    """It also keeps a weight from passing 1, if its score has come out larger than in the forward."""
    bases, shifts = statistics(BASE), statistics(SHIFT)
    for row, column in itertools.product(range(scores.height), columns):
        ceiling = chain.score(shifts[column])
        scores[row, column] = cute.arch.fmin(scores[row, column] - bases[column], ceiling, nan=True)


def rest_of(
    chain: ScoreChain, derivative: Derivative, target: Fragment, *by_row: Statistics
) -> Fragment | None:
    """For P or dP - delta: its factor in the part of dS whose sum is not known. See docs/precise.md.

    One function for statistics stands for all rows.
    """
    if not (chain.spec.corrects_dq and chain.has_derivative):
        return None
    bases = (statistics(BASE) for statistics in by_row)
    slopes = [[chain.slope(each[column]) for column in range(target.width)] for each in bases]
    return derivative.rest(target, slopes * (target.height // len(slopes)))


def subtract_delta(chain: ScoreChain, d_weights: Fragment, statistics: Statistics) -> None:
    _subtract_columns(chain, d_weights, statistics(DELTA))


def multiply_by_weights(chain: ScoreChain, target: Fragment | None, weights: Fragment) -> None:
    for at in target.pair_positions() if target else ():
        target.set_pair(*at, chain.f32x2.multiply(target.pair(*at), weights.pair(*at)))


def _subtract_columns(chain: ScoreChain, target: Fragment, values: cute.Tensor) -> None:
    for row, column in target.pair_positions():
        pair = values[column], values[column + 1]
        target.set_pair(row, column, chain.f32x2.subtract(target.pair(row, column), pair))
