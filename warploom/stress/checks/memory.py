"""Cases in which memory that should not matter holds NaN."""

import math
from functools import partial

import torch
from torch import Tensor

from warploom.harness.allocator import NAN_BYTE
from warploom.stress.case import Case
from warploom.stress.checks.accuracy import Build
from warploom.stress.scoring import differences, reordering
from warploom.stress.subject import Subject
from warploom.stress.verdict import Finding, Verdict

_MARGIN_ROWS = 256  # the tallest tile

_CALLS: dict[str, Build] = {
    "dense": lambda s: s.dense("normal", 65, 129, causal=True),
    "keyless-rows": lambda s: s.dense("normal", 130, 3, causal=True),
    "unseen-keys": lambda s: s.packed([0, 4, 3], [5, 0, 4], causal=True),
    "packed": lambda s: s.packed([128, 65, 7], causal=True),
}


def surround(x: Tensor, filler: float = math.nan, margin: int = _MARGIN_ROWS) -> Tensor:
    """The same values and strides, with rows of `filler` before and after."""
    edge = x.new_full((margin, *x.shape[-2:]), filler)
    return torch.cat([edge, x.flatten(0, -3), edge])[margin:-margin].view(x.shape)


def _new_buffers(build: Build, subject: Subject) -> Verdict:
    inputs = build(subject)
    zeroed, poisoned = subject.attend(inputs, fill=0), subject.attend(inputs, fill=NAN_BYTE)
    return Verdict(differences(zeroed, poisoned, reordering(inputs), "NaN in new buffers", "uninitialised"))


def _surroundings(build: Build, subject: Subject) -> Verdict:
    inputs = build(subject)
    clean, poisoned = (subject.attend(inputs.map(partial(surround, filler=x))) for x in (0.0, math.nan))
    return Verdict(differences(clean, poisoned, reordering(inputs), "NaN around the inputs", "out-of-bounds"))


def _unused_rows(subject: Subject) -> Verdict:
    """Rows past the last sequence must have no effect, and give 0."""
    inputs, spare = subject.packed([4, 66], causal=True), 7
    used = len(inputs.q)
    padded = inputs.map(lambda x: torch.cat([x, x.new_full((spare, *x.shape[1:]), math.nan)]))
    clean, results = subject.attend(inputs), subject.attend(padded, fill=NAN_BYTE)
    kept = {name: x[:used] for name, x in results.items()}
    findings = differences(clean, kept, subject.settings.budget, "NaN in unused rows")
    for name, x in results.items():
        if x[used:].any():
            findings.append(Finding("uninitialised", f"{name} is not 0 on rows outside every sequence"))
    return Verdict(findings)


CASES = [
    *(Case(f"memory/new-buffers/{name}", partial(_new_buffers, build)) for name, build in _CALLS.items()),
    *(
        Case(f"memory/surroundings/{name}", partial(_surroundings, _CALLS[name]))
        for name in ("dense", "packed")
    ),
    Case("memory/unused-rows", _unused_rows),
]
