"""Runs each step in a process of its own, so that a hang or a fault costs that step alone."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial

import torch

from warploom.emulator.errors import Deadlock
from warploom.harness.child import Child, Failure
from warploom.harness.judge import Wrong
from warploom.interface import targets
from warploom.kernels.spec import KernelSpec
from warploom.store import bundle
from warploom.verify.place import Place
from warploom.verify.step import FAILED_CHECKS, Outcome, Step

_MOST_COMPILERS = 4  # each takes a gigabyte, and a container may have far fewer cores than it sees


def climb(
    place: Place, steps: Sequence[Step], child: Child, deadline: float
) -> Iterator[tuple[Step, Outcome]]:
    """Yields each step as it starts and again as it ends, until the deadline of `time.monotonic`."""
    faulty: dict[KernelSpec, str] = {}
    with ExitStack() as compilers:
        _compile_ahead(steps, compilers)
        for step in steps:
            if (start := time.monotonic()) >= deadline:
                return
            if blamed := next((faulty[each] for each in step.kernels if each in faulty), None):
                yield step, Outcome("skipped", f"it needs the kernel that failed in {blamed}")
                continue
            yield step, Outcome("running")
            outcome = _in_child(child, place, step, deadline)
            outcome.seconds = round(time.monotonic() - start, 2)
            if step.optional and outcome.status in (*FAILED_CHECKS, "error"):
                outcome.status = "absent"
            elif outcome.status in FAILED_CHECKS or (outcome.status, step.section) == ("error", "rungs"):
                faulty[step.kernels[-1]] = step.name
            yield step, outcome


def _in_child(child: Child, place: Place, step: Step, deadline: float) -> Outcome:
    try:
        return child.call_in_two_stages(partial(_prepare, place, step), deadline)
    except Failure as failure:
        return Outcome("hang" if failure.kind == "hang" else "fault", failure.message)
    except TimeoutError:
        return Outcome()


def _prepare(place: Place, step: Step) -> Callable[[], Outcome]:
    """An error here comes before the kernel has run, and so is no verdict on it."""
    try:
        with place.running():
            work = step.prepare()
    except Exception as error:
        return partial(Outcome, "error", _described(error))

    def run() -> Outcome:
        try:
            with place.running():
                return Outcome("passed", figures=work())
        except Wrong as error:
            return Outcome("wrong", str(error))
        except Deadlock as error:
            return Outcome("hang", _described(error))
        except (torch.OutOfMemoryError, MemoryError, OSError) as error:
            return Outcome("error", _described(error))
        except Exception as error:
            return Outcome("fault", _described(error))

    return run


def _described(error: Exception) -> str:
    return (
        str(error)
        if type(error) in (RuntimeError, NotImplementedError)
        else f"{type(error).__name__}: {error}"
    )


def _compile_ahead(steps: Sequence[Step], stack: ExitStack) -> None:
    """Spare cores fill the cache meanwhile. A step that needs a kernel waits for whoever compiles it."""
    specs = (
        [] if bundle.active() else list(dict.fromkeys(spec for step in steps for spec in step.kernels))[1:]
    )
    count = min(len(os.sched_getaffinity(0)) - 1, len(specs), _MOST_COMPILERS)
    for index in range(count):
        stack.enter_context(Child(0)).begin(partial(_compile, specs[index::count]))


def _compile(specs: Sequence[KernelSpec]) -> None:
    for spec in specs:
        with suppress(Exception):  # the step itself will report it
            targets.compiled(spec)
