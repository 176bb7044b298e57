"""Tries each kernel's candidates, and writes the best to a table."""

import json
import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from warploom.harness.child import Child, Failure
from warploom.kernels import tuning
from warploom.kernels.spec import Config, KernelSpec
from warploom.store import cache, tables
from warploom.timing.attention import Shape
from warploom.tuner.trials import Outcome, try_candidate

_WORTHWHILE = 1.01  # a smaller gain over the rule's choice may be noise
_SHORT_LENGTH, _NARROW_WINDOW, _WIDE_WINDOW = 34, 127, 4095


class Job(NamedTuple):
    spec: KernelSpec
    shape: Shape
    device: str  # as torch names it: the CPU stands for the model
    device_name: str
    configs: list[Config]

    @property
    def how(self) -> str:
        return "modelled" if self.device == "cpu" else "measured"


def shape_for(spec: KernelSpec, length: int) -> Shape:
    if spec.mask == "window":
        return Shape(spec.kind, length, True, _NARROW_WINDOW if spec.short else _WIDE_WINDOW)
    return Shape(spec.kind, _SHORT_LENGTH if spec.short else length, spec.mask == "causal")


def candidates(spec: KernelSpec, most: int | None) -> list[Config]:
    """The rule's choice, and then the others from the most like it."""
    start = tuning.rule(spec)

    def distance(config: Config) -> float:
        rows = config.tile_q * start.ctas / (start.tile_q * config.ctas)
        tiles = abs(math.log2(rows)) / 2 + abs(math.log2(config.tile_k / start.tile_k)) * (
            1 + (config.tile_k < start.tile_k)
        )
        return (
            tiles
            + abs(config.stages - start.stages) / 3
            + abs(config.polynomial - start.polynomial) / 8
            + abs(config.ctas - start.ctas) / 2
        )

    return sorted(tuning.legal_configs(spec), key=distance)[:most]


class Journal:
    """The trials so far, a line for each, so that a search that was stopped goes on from there."""

    def __init__(self, table: Path) -> None:
        self._path, self._outcomes = Path(f"{table}.trials"), {}
        for line in self._path.read_text().splitlines() if self._path.exists() else ():
            try:
                key, *outcome = json.loads(line)
                self._outcomes[key] = Outcome(*outcome)
            except (ValueError, TypeError):  # the search was killed as it wrote this
                continue

    def outcome(self, key: str, run: Callable[[], Outcome]) -> Outcome:
        if key not in self._outcomes:
            self._outcomes[key] = run()
            with self._path.open("a") as file:
                file.write("\n" + json.dumps([key, *self._outcomes[key]]))
        return self._outcomes[key]

    def discard(self) -> None:
        self._path.unlink(missing_ok=True)


def tune(
    jobs: list[Job],
    table: Path,
    timeout: float,
    trial: Callable[[KernelSpec, Shape, str], Outcome] = try_candidate,
) -> Iterator[tuple[Job, Config, Outcome]]:
    """Yields each trial as it ends. A kernel's entry is written once its last has."""
    journal = Journal(table)
    with Child(timeout) as child:
        for job in jobs:
            rates = {}
            for config in job.configs:
                spec = job.spec._replace(config=config)
                key = f"{cache.entry_path(spec).stem} {job.device_name} {job.how} {job.shape.length}"
                outcome = journal.outcome(
                    key, partial(_in_child, child, partial(trial, spec, job.shape, job.device))
                )
                if not outcome.rejected:
                    rates[config] = outcome.tflops
                yield job, config, outcome
            if rates:
                best = max(
                    rates, key=lambda each: rates[each] * (_WORTHWHILE if each == job.configs[0] else 1)
                )
                fields = job.how, job.device_name, job.shape.length, round(rates[best], 1)
                tables.add(table, tables.Entry(tables.describe(job.spec), best, *fields))
    journal.discard()


def _in_child(child: Child, trial: Callable[[], Outcome]) -> Outcome:
    try:
        return child.call(trial)
    except Failure as failure:
        return Outcome(rejected=f"fails: {failure.message}")
