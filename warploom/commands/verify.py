"""Check every kind of kernel on the GPU, and time real shapes beside cuDNN and FlashAttention-4."""

import argparse
import math
import sys
import time
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from warploom.store import bundle
from warploom.store.files import write_atomically
from warploom.usage.checks import GPU_TIMEOUT, TOY_TIMEOUT

if TYPE_CHECKING:
    from warploom.harness.child import Child
    from warploom.verify.report import Report

_PATIENCE_WITHOUT_COMPILES = 100


def run(arguments: argparse.Namespace) -> int:
    deadline = time.monotonic() + (math.inf if arguments.seconds is None else arguments.seconds)
    from warploom.harness.child import Child, Failure
    from warploom.verify.report import FAILED_RUN

    with Child(TOY_TIMEOUT, fresh=True) as child:
        try:
            report = _planned(arguments, child)
            _save(report, arguments.json)
        except KeyboardInterrupt:
            return FAILED_RUN
        except (Failure, OSError, RuntimeError, ValueError) as error:
            print(
                f"warploom verify: {error.message if isinstance(error, Failure) else error}",
                file=sys.stderr,
            )
            return FAILED_RUN
        child.timeout = arguments.timeout or (TOY_TIMEOUT if report.place.toy else GPU_TIMEOUT)
        if bundle.active() and not report.place.toy:
            child.patience = _PATIENCE_WITHOUT_COMPILES
        finished = _climb(report, child, deadline, arguments.json)
    print(
        f"\n{report.summary()}" + ("" if finished else " The run was stopped, or its --json was not saved.")
    )
    return report.status or (0 if finished else FAILED_RUN)


def _planned(arguments: argparse.Namespace, child: "Child") -> "Report":
    from warploom.verify import place, plan, step
    from warploom.verify.report import Report

    # This process stays clear of CUDA: a GPU may admit only one process at a time.
    found, facts = child.call(partial(place.find, arguments.emulate))
    for fact in facts:
        if not fact.sound and (fact.label == "C compiler" or not arguments.emulate):
            raise RuntimeError(fact.text)
    if found is None:
        seen = "; ".join(fact.text for fact in facts if fact.label.startswith("device"))
        raise RuntimeError(f"it needs a Hopper or Blackwell GPU, and found {seen}. Try --emulate sm90.")
    steps = plan.steps(found)
    if (active := bundle.active()) and not any(spec.arch == found.arch for spec in active.entries):
        raise RuntimeError(
            f"the bundle {active.folder} has no kernels for {found.name}, which is {found.arch}"
        )
    names = step.chosen([each.name for each in steps], arguments.only)
    return Report(found, facts, [each for each in steps if each.name in names])


def _climb(report: "Report", child: "Child", deadline: float, path: Path | None) -> bool:
    """False if the user stopped it, or if its results could not be saved."""
    from warploom.verify import runner
    from warploom.verify.report import brief
    from warploom.verify.step import Outcome

    numbers, saved = {step.name: number for number, step in enumerate(report.steps, 1)}, True
    print(f"Verifying on {report.place.name}. A kernel compiles for some seconds at its first use.")
    try:
        for step, outcome in runner.climb(report.place, report.steps, child, deadline):
            if report.outcomes[step.name].status != "running":
                print(f"[{numbers[step.name]}/{len(numbers)}] {step.name}: ", end="", flush=True)
            if outcome.status != "running":
                detail = f": {brief(outcome.detail)}" if outcome.detail else ""
                print(f"{outcome.status} ({outcome.seconds:.1f} s){detail}", flush=True)
            report.outcomes[step.name] = outcome
            saved = _try_to_save(report, path, quietly=not saved)
    except KeyboardInterrupt:
        print("stopped")
        report.outcomes |= {
            name: Outcome() for name, each in report.outcomes.items() if each.status == "running"
        }
        _try_to_save(report, path, quietly=not saved)
        return False
    return saved


def _save(report: "Report", path: Path | None) -> None:
    try:
        if path:
            write_atomically(path, report.as_json())
    except OSError as error:
        raise RuntimeError(f"cannot write --json {path}: {error.strerror}") from None


def _try_to_save(report: "Report", path: Path | None, quietly: bool) -> bool:
    """A disk that fills up must not cost the rest of the run."""
    try:
        _save(report, path)
    except RuntimeError as error:
        if not quietly:
            print(f"warploom verify: {error}", file=sys.stderr)
        return False
    return True
