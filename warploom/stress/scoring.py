"""Judges results: against float64 with a budget, against naive attention, and for a signed bias."""

import math

import torch
from torch import Tensor

from warploom.stress.baselines import baselines
from warploom.stress.inputs import RESULTS, Inputs, Results
from warploom.stress.verdict import Finding, Kind, Score, Verdict

NAIVE_FACTOR = 2.0
BIAS_SIGMAS = 6.0
_MIDPOINT_SLACK = 1.125


def roundoff(dtype: torch.dtype) -> float:
    """The largest relative error of one rounding."""
    return torch.finfo(dtype).eps / 2


def judge(inputs: Inputs, results: Results, budget: float, judge_bias: bool = True) -> Verdict:
    exact, naive, noise = baselines(inputs)
    dtype, verdict = inputs.q.dtype, Verdict()
    for name in RESULTS:
        actual, expected = results[name], exact[name]
        # Near zero a relative error means nothing, so the budget never asks for less than the noise.
        norm = max(float(expected.norm()), noise[name] / budget, math.ulp(0.0))
        error, naive_error = (float((x - expected).norm()) / norm for x in (actual, naive[name]))
        bias, sigmas = _bias(_beyond_rounding(actual, expected, dtype), expected)
        verdict.scores[name] = score = Score(error, naive_error, bias / norm, sigmas)

        if broken := int((~actual.isfinite()).sum()):
            verdict.findings.append(Finding("non-finite", f"{name} has {broken} NaN or infinite elements"))
        elif error > noise[name] / norm:
            verdict.findings += _findings(name, score, budget, roundoff(dtype), judge_bias)
    return verdict


def _findings(name: str, score: Score, budget: float, unit: float, judge_bias: bool) -> list[Finding]:
    error, naive_error, bias, sigmas = score
    findings = []
    if error > budget:
        findings.append(Finding("error", f"{name} is off by {percent(error)} (budget {percent(budget)})"))
    elif error > NAIVE_FACTOR * max(naive_error, unit):
        message = f"{name} is off by {percent(error)}, and naive attention by {percent(naive_error)}"
        findings.append(Finding("worse-than-naive", message))
    # Truncating in place of rounding leans by about 0.7 of the roundoff.
    if judge_bias and sigmas > BIAS_SIGMAS and bias > unit / 3:
        findings.append(Finding("bias", f"{name} leans one way by {percent(bias)} ({sigmas:.0f} sigma)"))
    return findings


def _beyond_rounding(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> Tensor:
    """The error that one right rounding does not explain. Near a midpoint, either neighbour is right."""
    nearest = expected.to(dtype).double()
    as_near = (actual - expected).abs() <= (nearest - expected).abs() * _MIDPOINT_SLACK
    return (actual - nearest).masked_fill(as_near, 0)


def _bias(error: Tensor, expected: Tensor) -> tuple[float, float]:
    """The norm of the error's part that rows share, and its standard score.

    Rows can share a drift, which is one vector for each head, or a gain, which scales the true value.
    Elements of a row err together, so rows are the samples. This returns the larger, if both are significant.
    """
    if not error.any() or not error.isfinite().all():
        return 0.0, 0.0
    error, expected = error.flatten(0, -3), expected.flatten(0, -3)
    total = float(error.sum(0).norm())
    drift = total / math.sqrt(len(error)), total / float(error.norm())
    along = (error * expected).sum(-1)
    if not along.norm():
        return drift
    total = abs(float(along.sum()))
    gain = total / float(expected.norm()), total / float(along.norm())
    return max([each for each in (drift, gain) if each[1] > BIAS_SIGMAS] or [drift, gain])


def reordering(inputs: Inputs) -> float:
    """How far two runs may differ. Atomic sums have no fixed order, which flips a few last bits."""
    return roundoff(inputs.q.dtype) / 4


def differences(
    first: Results, second: Results, tolerance: float, cause: str, kind: Kind = "dependence"
) -> list[Finding]:
    """The results that `cause` changed."""
    findings = []
    for name in RESULTS:
        change, norm = float((second[name] - first[name]).norm()), float(first[name].norm())
        if not first[name].isfinite().all():
            findings.append(Finding("non-finite", f"{name} is not finite even without {cause}"))
        elif not change <= tolerance * norm:
            how = (
                f"changes by {percent(change / (norm or change))}"
                if math.isfinite(change)
                else "is not finite"
            )
            findings.append(Finding(kind, f"{name} {how} with {cause}"))
    return findings


def percent(fraction: float) -> str:
    if not math.isfinite(fraction):
        return "NaN"
    value = 100 * fraction
    return f"{value:.2f}%" if value < 10 else f"{value:.0f}%" if value < 1e4 else f"{value:.0e}%"
