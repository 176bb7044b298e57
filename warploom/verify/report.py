"""The outcomes so far: as JSON, and as a short table for a bug report."""

import json
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict

from warploom.harness.machine import Fact
from warploom.verify.place import Place
from warploom.verify.plan import OURS, PEERS
from warploom.verify.step import FAILED_CHECKS, Outcome, Step

PASSED, FAILED_CHECK, FAILED_RUN = range(3)  # the command's status
_SHOWN_FACTS = "warploom", "python", "torch", "nvidia-cutlass-dsl", "driver"
_WIDTH = 110


class Report:
    def __init__(self, place: Place, facts: Sequence[Fact], steps: Sequence[Step]) -> None:
        self.place, self.facts, self.steps = place, facts, steps
        self.outcomes = {step.name: Outcome() for step in steps}

    @property
    def status(self) -> int:
        found = {outcome.status for outcome in self.outcomes.values()}
        return FAILED_CHECK if found & {*FAILED_CHECKS} else FAILED_RUN if "error" in found else PASSED

    def as_json(self) -> bytes:
        place = self.place
        whole = {"status": self.status, "device": place.name, "arch": place.arch, "sm_count": place.sm_count}
        whole |= {
            "times_are_measured": not place.toy,
            "machine": {each.label: each.text for each in self.facts},
        }
        sections: dict[str, list[object]] = {"rungs": [], "timings": [], "calibration": []}
        for step in self.steps:
            kernel = step.kernels[-1].name if step.kernels else None
            sections[step.section].append(
                {"name": step.name, "kernel": kernel, **asdict(self.outcomes[step.name])}
            )
        return json.dumps(whole | sections, indent=1).encode() + b"\n"

    def summary(self) -> str:
        """Markdown that reads as well in a terminal."""
        versions = ", ".join(f"{each.label} {each.text}" for each in self.facts if each.label in _SHOWN_FACTS)
        heading = f"warploom verify on {self.place.name} ({self.place.arch}, {self.place.sm_count} SMs)"
        parts = [f"{heading}\n{versions}", self._counts(), self._failures(), self._times(), *self._notes()]
        return "\n\n".join([*filter(None, parts), self._verdict()])

    def _counts(self) -> str:
        rows = []
        for section in dict.fromkeys(step.section for step in self.steps):
            counts = Counter(
                self.outcomes[step.name].status for step in self.steps if step.section == section
            )
            rows.append([section, ", ".join(f"{count} {status}" for status, count in counts.most_common())])
        return _table(["Steps", "Outcome"], rows)

    def _failures(self) -> str:
        rows, causes = [], set()
        for step in self.steps:
            outcome = self.outcomes[step.name]
            if outcome.status in (*FAILED_CHECKS, "error"):
                detail = "the same" if outcome.detail in causes else brief(outcome.detail)
                rows.append([step.name, outcome.status, step.kernels[-1].name, detail])
                causes.add(outcome.detail)
        return _table(["Failed", "How", "Kernel", "Detail"], rows)

    def _times(self) -> str:
        passes: dict[str, dict[str, Outcome]] = {}
        for step in self.steps:
            if step.section == "timings":
                name, _, who = step.name.removeprefix("time/").rpartition("/")
                passes.setdefault(name, {})[who] = self.outcomes[step.name]
        rows = [
            [name, *(_cell(columns.get(who)) for who in (OURS, *PEERS)), _best_other(columns)]
            for name, columns in passes.items()
            if any(each.status != "not reached" for each in columns.values())
        ]
        header = ["Rehearsal, no real times" if self.place.toy else "Measured ms (TFLOP/s)", OURS, *PEERS]
        if any(row[-1] for row in rows):
            return _table([*header, "Our best other config"], rows)
        return _table(header, [row[:-1] for row in rows])

    def _notes(self) -> Iterator[str]:
        copy, product = (
            self.outcomes.get(f"calibrate/{name}", Outcome()).figures for name in ("copy", "product")
        )
        if copy and product and not self.place.toy:
            load = f", at {product['megahertz']:.0f} MHz" if "megahertz" in product else ""
            rates = (
                f"{copy['terabytes_per_second']:.2f} TB/s, and a product at {product['tflops']:.0f} TFLOP/s"
            )
            yield f"A copy ran at {rates}{load}."
        reasons: dict[str, str] = {}
        for step in self.steps:
            if self.outcomes[step.name].status == "absent":
                who = step.name.split("/")[-1 if step.section == "timings" else 1]
                reasons.setdefault(who, brief(self.outcomes[step.name].detail))
        yield "\n".join(f"- {who} has gaps: {reason}" for who, reason in reasons.items())
        missed = [step for step in self.steps if self.outcomes[step.name].status == "not reached"]
        if rungs := [step.name for step in missed if step.section == "rungs"]:
            text = f"Not reached, which is no failure: {', '.join(rungs)}."
            yield textwrap.fill(text, _WIDTH, break_on_hyphens=False)

    def _verdict(self) -> str:
        if self.status != PASSED:
            return (
                "A check FAILED."
                if self.status == FAILED_CHECK
                else "The run FAILED: some checks could not run."
            )
        checked = any(self.outcomes[step.name].status == "passed" for step in self.steps if not step.optional)
        return "Every check that ran passed." if checked else "No check ran."


def brief(detail: str) -> str:
    return textwrap.shorten(detail.replace("|", "/"), 2 * _WIDTH, placeholder=" ...")


def _cell(outcome: Outcome | None) -> str:
    if outcome is None or outcome.status != "passed":
        return outcome.status if outcome else ""
    return f"{outcome.figures['milliseconds']:.3f} ({outcome.figures['tflops']:.0f})"


def _best_other(columns: dict[str, Outcome]) -> str:
    timed = [who for who, each in columns.items() if who.startswith("config-") and each.status == "passed"]
    best = min(timed, key=lambda who: columns[who].figures["milliseconds"], default=None)
    return f"{_cell(columns[best])}, {best.removeprefix('config-')}" if best else ""


def _table(header: list[str], rows: list[list[str]]) -> str:
    if not rows:
        return ""
    widths = [min(max(map(len, column)), _WIDTH // 2) for column in zip(header, *rows, strict=True)]
    lines = header, ["-" * width for width in widths], *rows
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
