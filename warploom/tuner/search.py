"""Tries each kernel's candidates, and writes the best to a table."""

import json
import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from warploom.core.signature import SHORT_BATCH, SHORT_ROWS
from warploom.harness.child import Child, Failure
from warploom.harness.workload import Workload
from warploom.kernels import tuning
from warploom.kernels.spec import Config, KernelSpec
from warploom.store import cache, tables
from warploom.tuner.trials import Outcome, try_candidate, workload_for

_WORTHWHILE = 1.01  # a smaller gain over the configuration in force may be noise
_SHORT_LENGTH = 34
_TOKENS, _WIDTH = 32768, 2048  # by default: in a batch, and of all heads together
_REACH = math.sqrt(2)  # of an entry's lengths, so that the entries for powers of two leave no gap


class Job(NamedTuple):
    spec: KernelSpec
    call: Workload
    device: str  # as torch names it: the CPU stands for the model
    device_name: str
    configs: list[Config]

    @property
    def how(self) -> str:
        return "modelled" if self.device == "cpu" else "measured"

    @property
    def length(self) -> int:
        return self.call.lengths[0][0]

    @property
    def sizes(self) -> str:
        return "batch {}, length {}, heads {}/{}".format(
            len(self.call.lengths), self.length, *self.call.heads
        )

    @property
    def scope(self) -> tables.Scope:
        """The calls that the result speaks for."""
        lengths = math.ceil(self.length / _REACH), math.floor(self.length * _REACH)
        group = self.call.heads[0] // self.call.heads[1]
        return tables.Scope((1, SHORT_ROWS) if _is_brief(self.spec) else lengths, (group, group))


def _is_brief(spec: KernelSpec) -> bool:
    return spec.short and spec.mask != "window"


def call_for(
    spec: KernelSpec, length: int, heads: tuple[int, int] | None = None, batch: int | None = None
) -> Workload:
    """The whole call that ranks the kernel's candidates. Its sizes give way where they would get another."""
    length = _SHORT_LENGTH if _is_brief(spec) else length
    batch = batch or max(_TOKENS // length, 1)
    if length <= SHORT_ROWS and spec.mask != "window":
        batch = max(batch, SHORT_BATCH) if spec.short else min(batch, SHORT_BATCH - 1)
    return workload_for(spec, batch, length, length, heads or (_WIDTH // spec.qk_dim,) * 2)


def candidates(spec: KernelSpec, most: int | None) -> list[Config]:
    """The spec's own configuration, and then the others from the most like it."""
    start = spec.config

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
    trial: Callable[[KernelSpec, Workload, str, str], Outcome] = try_candidate,
) -> Iterator[tuple[Job, Config, Outcome]]:
    """Yields each trial as it ends. A kernel's entry is written once its last has."""
    journal = Journal(table)
    with Child(timeout) as child:
        for job in jobs:
            rates = {}
            for config in job.configs:
                spec = job.spec._replace(config=config)
                key = f"{cache.entry_path(spec).stem} {job.device_name} {job.how} {job.sizes}"
                outcome = journal.outcome(
                    key,
                    partial(_in_child, child, partial(trial, spec, job.call, job.device, job.device_name)),
                )
                if not outcome.rejected:
                    rates[config] = outcome.tflops
                yield job, config, outcome
            if rates:
                best = max(
                    rates, key=lambda each: rates[each] * (_WORTHWHILE if each == job.configs[0] else 1)
                )
                fields = job.how, job.device_name, job.length, round(rates[best], 1), job.scope
                tables.add(table, tables.Entry(tables.describe(job.spec), best, *fields))
    journal.discard()


def _in_child(child: Child, trial: Callable[[], Outcome]) -> Outcome:
    try:
        return child.call(trial)
    except Failure as failure:
        return Outcome(rejected=f"fails: {failure.message}")
