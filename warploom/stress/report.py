"""The results of a run, as objects, as JSON, as a table and as a heat map."""

import json
import math
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from rich import box
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

import warploom
from warploom.store.files import write_atomically
from warploom.stress import heatmap
from warploom.stress.inputs import RESULTS
from warploom.stress.reading import AXES, Reading
from warploom.stress.scoring import percent
from warploom.stress.settings import Settings
from warploom.stress.text import printable
from warploom.stress.verdict import UNSUPPORTED, Verdict

FORMAT_VERSION = 1


class Result(NamedTuple):
    implementation: str
    case: str
    verdict: Verdict
    repeat: str  # runs this case alone

    @property
    def topic(self) -> str:
        return "/".join(self.case.split("/")[:2])


@dataclass(frozen=True)
class Report:
    settings: Settings
    results: list[Result]
    reading: Reading | None = None  # of the file of inputs

    @property
    def failures(self) -> list[Result]:
        return [result for result in self.results if result.verdict.findings]

    @property
    def passed(self) -> bool:
        return not self.failures and not self.unanswered

    @property
    def unanswered(self) -> str | None:
        """Why the run is no verdict. Not every generated case suits every function, but a user's own must."""
        skipped = [result for result in self.results if result.verdict.status == "skipped"]
        for _, case, verdict, _ in skipped:
            if str(verdict.skipped).startswith(UNSUPPORTED):
                return f"{case} was skipped because {verdict.skipped}"
        if skipped and (self.settings.inputs is not None or len(skipped) == len(self.results)):
            which = skipped[0].case if self.settings.inputs is not None else "every case"
            return f"{which} was skipped because {skipped[0].verdict.skipped}"
        return None

    def to_dict(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "versions": {"warploom": warploom.__version__, "torch": str(torch.__version__)},
            "place": self.settings.place,
            "settings": asdict(self.settings),
            "reading": None if self.reading is None else self.reading.to_dict(),
            "passed": self.passed,
            "results": [_record(result) for result in self.results],
        }

    def write_json(self, path: str | os.PathLike[str]) -> None:
        write_atomically(Path(path), f"{json.dumps(self.to_dict(), indent=1, allow_nan=False)}\n".encode())

    def write_heatmap(self, path: str | os.PathLike[str]) -> None:
        """The value families by length if any ran, or else each case by result."""
        panels: dict[str, heatmap.Panel] = {}
        by_length = [result for result in self.results if result.case.startswith("values/")]
        for name, case, verdict, _ in by_length or self.results:
            panel, errors = (
                panels.setdefault(printable(name), {}),
                {k: _error(v.error) for k, v in verdict.scores.items()},
            )
            if by_length:
                _, family, mask, length = case.split("/")
                worst = max(errors.values(), default=None)
                panel[family, f"{mask} {length}"] = heatmap.Cell(worst, bool(verdict.findings))
                continue
            for tensor in RESULTS:
                failed = any(not errors or each.message.startswith(f"{tensor} ") for each in verdict.findings)
                panel[case, tensor] = heatmap.Cell(errors.get(tensor), failed)
        title = f"{self.settings.dtype} on {self.settings.place}"
        if self.reading is not None:
            title += (
                f"\nread as {AXES[self.settings.layout]}, {'causal' if self.settings.causal else 'no mask'}"
            )
        heatmap.draw(panels, self.settings.budget, title, Path(path))

    def __rich_console__(self, *_: object) -> Iterator[RenderableType]:
        for result in self.failures:
            yield Text.assemble(("FAILED ", "red"), _text(f"{result.implementation}: {result.case}"))
            for finding in result.verdict.findings:
                yield _text(f"  {finding.kind}: {finding.message}")
            yield _text(f"  {result.repeat}", style="dim", overflow="ignore", no_wrap=True)
        yield self._table()
        yield Text(f"Worst error against float64, in {self.settings.dtype} on {self.settings.place}.")
        for name, results in self._by_implementation().items():
            counts = Counter(result.verdict.status for result in results)
            tally = ", ".join(f"{count} {status}" for status, count in counts.items())
            yield _text(f"{name}: {tally}", style="red" if counts["failed"] else "green")
            for reason in dict.fromkeys(
                result.verdict.skipped for result in results if result.verdict.skipped
            ):
                yield _text(f"  skipped because {reason}")
        if self.reading is not None:
            yield from map(_text, self.reading.lines(self.settings))
        if advice := self._advice() or self._hint():
            yield Text(advice, style="bold")

    def _by_implementation(self) -> dict[str, list[Result]]:
        names = dict.fromkeys(result.implementation for result in self.results)
        return {name: [each for each in self.results if each.implementation == name] for name in names}

    def _table(self) -> Table:
        columns, table = self._by_implementation(), Table(box=box.SIMPLE_HEAD)
        for title in "case", *columns:
            table.add_column(_text(title), overflow="fold")
        for topic in dict.fromkeys(result.topic for result in self.results):
            cells = (
                _cell([each.verdict for each in results if each.topic == topic])
                for results in columns.values()
            )
            table.add_row(Text(topic), *cells)
        return table

    def _hint(self) -> str | None:
        """What a newcomer would misread in a run on the generated cases."""
        if self.settings.inputs is not None:
            return None
        if self._by_implementation().keys() == {"precise"}:
            return "This tested precise=True, which calls must ask for. --impl default tests a plain call."
        if any(
            each.implementation == "default" and each.case.startswith("values/") for each in self.failures
        ):
            return (
                "These values are made to break the usual flash backward, which a plain call has too. "
                "precise=True is for such inputs, and --inputs tells whether your model has them."
            )
        return None

    def _advice(self) -> str | None:
        """The answer to "does my model need precise?"."""
        if self.settings.inputs is None or not {"default", "precise"} <= self._by_implementation().keys():
            return None
        failed = {result.implementation for result in self.failures}
        if any(not result.verdict.scores for result in self.results):
            return None
        if "default" not in failed:
            if self.reading is not None and (self.reading.unread or self.reading.without_gradients):
                return "The default is within the budget on what was tested, which is not the whole file."
            return "These tensors do not need precise=True: the default is within the budget."
        if "precise" in failed:
            return "These tensors are over the budget even with precise=True."
        return "These tensors need precise=True to be within the budget."


def _text(text: str, **style: Any) -> Text:
    return Text(printable(text), **style)


def _error(error: float) -> float:
    """NaN does not order, and is the worst."""
    return math.inf if math.isnan(error) else error


def _cell(verdicts: list[Verdict]) -> Text:
    counts = Counter(verdict.status for verdict in verdicts)
    if counts["failed"]:
        text = Text(f"FAIL {counts['failed']}/{len(verdicts)}", style="red")
    elif counts["skipped"] == len(verdicts):
        text = Text("skipped", style="dim")
    else:
        text = Text("ok" if counts["passed"] else "refused", style="green")
    scores = [each for verdict in verdicts for each in verdict.scores.items()]
    if any(score.error for _, score in scores):
        name, worst = max(scores, key=lambda each: _error(each[1].error))
        text.append(f" {name} {percent(worst.error)}")
        if worst.naive_error and math.isfinite(ratio := worst.error / worst.naive_error):
            text.append(f" ({ratio:.{2 if ratio < 10 else 0}f}x naive)")
    return text


def _record(result: Result) -> dict[str, Any]:
    verdict = result.verdict
    return {
        "implementation": result.implementation,
        "case": result.case,
        "status": verdict.status,
        "reason": verdict.skipped or verdict.refused,
        "findings": [finding._asdict() for finding in verdict.findings],
        "scores": {
            name: {key: value if math.isfinite(value) else None for key, value in score._asdict().items()}
            for name, score in verdict.scores.items()
        },
        "repeat": result.repeat,
    }
