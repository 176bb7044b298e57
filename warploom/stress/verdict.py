"""What a check finds."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

UNSUPPORTED = "the implementation does not take it"  # a reason to skip that leaves the run unanswered

Kind = Literal[
    "error",
    "worse-than-naive",
    "bias",
    "non-finite",
    "shape",
    "uninitialised",
    "out-of-bounds",
    "input-changed",
    "dependence",
    "key-sum",
    "exception",
    "crash",
    "hang",
]


class Finding(NamedTuple):
    kind: Kind
    message: str


class Score(NamedTuple):
    """One result against float64. Sizes are fractions of the result's norm, or of its floor."""

    error: float
    naive_error: float
    bias: float  # the part of the error that leans one way
    bias_sigmas: float  # how far that is from chance


@dataclass
class Verdict:
    findings: list[Finding] = field(default_factory=list)
    scores: dict[str, Score] = field(default_factory=dict)
    refused: str | None = None  # the error, where an error is a right answer
    skipped: str | None = None  # why the case does not apply

    @property
    def status(self) -> str:
        return (
            "failed"
            if self.findings
            else "skipped"
            if self.skipped
            else "refused"
            if self.refused
            else "passed"
        )
