"""Chooses the cases, and runs each on each implementation."""

import glob
import shlex
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from warploom.harness.child import Child
from warploom.stress.case import Case
from warploom.stress.checks import accuracy, captured, invariants, memory, metadata
from warploom.stress.implementations import Implementation, Source, resolve
from warploom.stress.reading import Reading
from warploom.stress.report import Report, Result
from warploom.stress.settings import Settings
from warploom.stress.subject import Subject
from warploom.stress.text import printable
from warploom.stress.verdict import Verdict


def run(
    *implementations: Source, only: str | Sequence[str] = (), progress: bool = False, **settings: Any
) -> Report:
    """Stress attention functions, and return what was found. docs/stress.md lists the settings.

    An implementation is "precise", "default", "sdpa", "module:function", a function, or a pair of functions
    for dense and packed batches. With none it is "precise", and with `inputs=` "default" as well.
    `only` holds the starts of case names, or patterns such as "values/*/causal/65".
    """
    checked = Settings.of(settings)
    sources = implementations or (("default", "precise") if checked.inputs else ("precise",))
    resolved = _named_apart([resolve(each) for each in sources])
    checked, cases, reading = plan(settings, only)
    results = []
    console = Console(stderr=True)
    columns = (
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.description}", markup=False),
    )
    with Progress(
        *columns, console=console, transient=True, disable=not (progress and console.is_terminal)
    ) as bar:
        task = bar.add_task("", total=len(resolved) * len(cases))
        for name, implementation in resolved.items():
            subject, topic = Subject(implementation, checked), None
            with Child(checked.timeout) as child:
                for index, case in enumerate(cases):
                    bar.update(task, description=case.name)
                    verdict = _run_case(case, subject, child)
                    results.append(Result(name, case.name, verdict, _repeat(case, subject)))
                    bar.advance(task)
                    if progress and not console.is_terminal and topic != results[-1].topic:
                        topic = results[-1].topic
                        console.out(f"{printable(name)}: {index + 1}/{len(cases)} {topic}", highlight=False)
    return Report(checked, results, reading)


def plan(given: dict[str, Any], only: str | Sequence[str]) -> tuple[Settings, list[Case], Reading | None]:
    """The settings in force, the chosen cases, and how any file of inputs was read."""
    settings, reading = Settings.of(given), None
    if settings.inputs is None:
        cases = [*accuracy.cases(settings), *memory.CASES, *invariants.CASES, *metadata.CASES]
    else:
        settings, cases, reading = captured.load(settings, given)
    return settings, _select(cases, only), reading


def _select(cases: list[Case], only: str | Sequence[str]) -> list[Case]:
    """Whole parts of a name come first, so that a length of 1 does not bring 127 along."""
    patterns, chosen = [only] if isinstance(only, str) else list(only), set[str]()
    for pattern in patterns:
        found = [case.name for case in cases if _matches(case, pattern)]
        if not (found := found or [case.name for case in cases if pattern and case.name.startswith(pattern)]):
            groups = ", ".join(dict.fromkeys(case.name.partition("/")[0] for case in cases))
            raise ValueError(
                f"only: no case matches {pattern!r}; names start with {groups}, as {cases[0].name}"
            )
        chosen.update(found)
    return [case for case in cases if not patterns or case.name in chosen]


def _matches(case: Case, pattern: str) -> bool:
    return (
        case.name == pattern
        or fnmatchcase(case.name, pattern)
        or fnmatchcase(case.name, f"{pattern.rstrip('/')}/*")
    )


def _named_apart(implementations: list[Implementation]) -> dict[str, Implementation]:
    named: dict[str, Implementation] = {}
    for index, each in enumerate(implementations, 1):
        named[f"{each.name} ({index})" if each.name in named else each.name] = each
    return named


def _run_case(case: Case, subject: Subject, child: Child) -> Verdict:
    # One fault on a GPU spoils the process's context, and with it every later case.
    on_gpu = subject.settings.torch_device.type == "cuda"
    if case.process == "starts its own" or (case.process == "any" and not on_gpu):
        return case.run(subject)
    verdict = case._replace(check=lambda _: child.call(partial(case.run, subject))).run(subject)
    if verdict.skipped and case.process == "any":
        return case.run(subject)  # the implementation may be one that cannot be sent
    if any(finding.kind in ("crash", "out-of-bounds") for finding in verdict.findings):
        child.stop()
    return verdict


def _repeat(case: Case, subject: Subject) -> str:
    """A shell command that runs this case alone, or a Python call if the function has no importable name."""
    name, settings = (
        subject.implementation.name,
        {"only": glob.escape(case.name), **subject.settings.changed()},
    )
    if subject.settings.inputs is not None:  # without these, the file may be ambiguous
        settings |= {"layout": subject.settings.layout, "dtype": subject.settings.dtype}
    if not subject.implementation.on_command_line:
        return (
            f"warploom.stress.run({name}, {', '.join(f'{key}={value!r}' for key, value in settings.items())})"
        )
    words = ["warploom", "stress", "--impl", name]
    for key, value in settings.items():
        words.append("--" + key.replace("_", "-"))
        if value is not True:
            words += map(str, value if isinstance(value, tuple) else [value])
    return shlex.join(words)
