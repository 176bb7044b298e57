"""Find the best tiles for some kernels: by timing on a GPU, or by the cycle model without one."""

import argparse
import itertools
import warnings

import torch
from rich.console import Console
from rich.progress import Progress

from warploom.commands import model, selection
from warploom.core.signature import signature_of
from warploom.interface import targets
from warploom.interface.specs import default_kernel
from warploom.kernels.spec import KernelSpec
from warploom.store import tables
from warploom.stress.text import printable
from warploom.timing.chips import CHIPS, GPUS
from warploom.usage.kernels import is_given

_LONGEST, _MOST_ROWS = 2**21, 2**28  # no GPU holds more

_Choice = tuple[KernelSpec, int, tuple[int, int] | None]  # with the length and the heads to tune it for


def run(arguments: argparse.Namespace) -> int:
    """Fails if some kernel has no candidate that works."""
    from warploom.tuner import search  # it loads the emulator

    rows = (arguments.batch or 1) * arguments.length * (arguments.heads[0] if arguments.heads else 32)
    if rows > _MOST_ROWS or arguments.length > _LONGEST:
        raise SystemExit("warploom tune: the call is too large: lower --length, --batch or --heads")
    architectures = selection.architectures(arguments)
    if not architectures:
        raise SystemExit("warploom tune: give --arch, since no GPU here has kernels")
    with warnings.catch_warnings():  # the search is about to make a missing table
        warnings.filterwarnings("ignore", "there is no tuning table")
        chosen = (
            _of_model(arguments, architectures) if arguments.model else _of_flags(arguments, architectures)
        )
    calls = [(spec, search.call_for(spec, length, heads, arguments.batch)) for spec, length, heads in chosen]
    # A search starts from the configuration that its call gets today.
    calls = [(spec._replace(config=call.spec(spec.pass_, spec.arch).config), call) for spec, call in calls]
    console, table = (
        Console(highlight=False, soft_wrap=True, markup=False, emoji=False),
        arguments.table or tables.user_path(),
    )
    if arguments.list:
        for spec, _ in calls:
            console.print("\n  ".join([spec.name, *map(str, search.candidates(spec, None))]))
        return 0
    try:
        tables.prepare(table)
        entries, jobs = tables.read(table), []
        for fault in tables.faults(table):
            console.print(fault)
        for spec, call in calls:
            device = _device(spec.arch)
            name = (
                _modelled_gpu(spec.arch, arguments.arch)
                if device == "cpu"
                else torch.cuda.get_device_name(device)
            )
            job = search.Job(spec, call, device, name, search.candidates(spec, arguments.most))
            if device == "cpu" and (old := tables.measured_within(entries, spec, job.scope)):
                where = printable(str(old.device)) or "a GPU"
                console.print(f"{spec.name}: its entry was measured on {where}, so the model leaves it")
            else:
                jobs.append(job)
        total, tuned = sum(len(job.configs) for job in jobs), set()
        with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
            trials = progress.track(search.tune(jobs, table, arguments.timeout), total, description="tuning")
            for done, (job, config, outcome) in enumerate(trials, 1):
                verdict = outcome.rejected or f"{outcome.tflops:.0f} TFLOP/s, {job.how}"
                if config == job.configs[0]:
                    console.print(f"{job.spec.name}, {job.sizes}, {job.device_name}")
                console.print(f"  [{done}/{total}] {config}: {verdict}")
                tuned |= set() if outcome.rejected else {(job.spec, job.scope)}
    except (OSError, RuntimeError) as error:
        raise SystemExit(f"warploom tune: {error}") from error
    console.print(f"{len(tuned)} of {len(jobs)} kernels have a new entry in {table}")
    return int(len(tuned) < len(jobs))


def _of_flags(arguments: argparse.Namespace, architectures: list[str]) -> list[_Choice]:
    specs = {str(tables.describe(each)): each for each in selection.specs(arguments, architectures)}
    return [(spec, arguments.length, arguments.heads) for spec in specs.values()]


def _of_model(arguments: argparse.Namespace, architectures: list[str]) -> list[_Choice]:
    """Those of its training calls. An entry also serves the kernels with a bias, ranges or dropout."""
    rehearsal, length = model.rehearsal_of(arguments), arguments.length
    found: dict[tuple[str, int], _Choice] = {}
    if isinstance(rehearsal.longest, int) and rehearsal.longest > 0 and not is_given(arguments, "length"):
        length = min(length, rehearsal.longest)
    for call, arch, kind in itertools.product(selection.of_model(arguments), architectures, arguments.passes):
        plain = call.problem._replace(extras=None, dropout=None)
        heads = arguments.heads or (plain.q.shape[-2], plain.k.shape[-2])
        spec = default_kernel(signature_of(plain), kind, arch, kind == "backward" and call.deterministic)
        if call.has_backward and not (spec.serving or spec.is_large):  # those have one configuration
            found.setdefault((str(tables.describe(spec)), heads[0] // heads[1]), (spec, length, heads))
    if not found:
        raise SystemExit(
            "warploom tune: --model: it has no kernel to tune. `warploom info --model` says why."
        )
    return list(found.values())


def _modelled_gpu(arch: str, given: list[str]) -> str:
    """The first that --arch names, if the model has its constants."""
    named = (GPUS[each.upper()] for each in given if each.upper() in GPUS)
    return next((chip for chip in named if chip.arch == arch), CHIPS[arch]).name


def _device(arch: str) -> str:
    found = ((index, targets.target_of_gpu(index)) for index in range(torch.cuda.device_count()))
    return next((f"cuda:{index}" for index, target in found if target and target.arch == arch), "cpu")
