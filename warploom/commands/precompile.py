"""Compile kernels ahead of time, into the cache or a bundle. It needs no GPU."""

import argparse
import importlib.util
import multiprocessing
import os
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

import warploom
from warploom.commands import model, selection
from warploom.kernels.spec import REVISION, KernelSpec
from warploom.native.binary import Binary
from warploom.store import bundle, cache, tables
from warploom.usage.kernels import MOST_JOBS


def run(arguments: argparse.Namespace) -> int:
    architectures = selection.architectures(arguments)
    if not architectures:
        raise SystemExit("warploom precompile: give --arch, since no GPU here has kernels")
    if arguments.model:
        print(*model.report(model.rehearsal_of(arguments)), sep="\n")
    if not (specs := selection.specs(arguments, architectures)):
        raise SystemExit("warploom precompile: none of these calls has a kernel")
    try:
        build(_with_scoped(specs), arguments.bundle, arguments.jobs)
    except (OSError, RuntimeError) as error:
        raise SystemExit(f"warploom precompile: {error}") from error
    return 0


def _with_scoped(specs: Sequence[KernelSpec]) -> list[KernelSpec]:
    """Also the tiles that a tuning table gives to some lengths and groups. A bundle prefers the first."""
    scoped = (spec._replace(config=config) for spec in specs for config in tables.scoped_configs(spec))
    return list(dict.fromkeys([*specs, *scoped]))


def build(specs: Sequence[KernelSpec], folder: Path | None = None, jobs: int | None = None) -> None:
    """Put the kernels in the cache, and in the bundle at `folder` if there is one."""
    if importlib.util.find_spec("cutlass") is None:
        raise RuntimeError("the compiler is missing: pip install 'nvidia-cutlass-dsl[cu13]'")
    built_with = {"warploom": warploom.__version__, **cache.tools()}
    # Find out now, not after the compiles, if the results cannot be kept.
    if folder:
        bundle.add(folder, {}, built_with)
        specs = list(dict.fromkeys([*specs, *_partners(specs, bundle.Bundle(folder))]))
    else:
        cache.folder().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache.folder()).close()

    console, binaries = Console(highlight=False, soft_wrap=True, markup=False), {}
    missing = {spec for spec in specs if not cache.is_stored(spec)}
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        bar = progress.add_task("compiling", total=len(specs))
        for spec, binary in _compile(specs, missing, jobs or min(len(os.sched_getaffinity(0)), MOST_JOBS)):
            binaries[spec] = binary
            console.print(
                f"[{len(binaries)}/{len(specs)}] {spec.name}{'' if spec in missing else ' (cached)'}"
            )
            progress.advance(bar)
    if folder:
        bundle.add(folder, {spec: binaries[spec] for spec in specs}, built_with)
        if faults := bundle.Bundle(folder).faults():  # among the kernels that it had before
            raise RuntimeError(f"{len(specs)} kernels were added, but " + "; and ".join(faults))
    elif lost := [spec for spec in missing if not cache.is_stored(spec)]:
        raise RuntimeError(
            f"{len(lost)} of {len(specs)} kernels could not be written to {cache.folder()}: "
            "make room there, or set WARPLOOM_CACHE_DIR"
        )
    console.print(f"{len(specs)} kernels are in {folder or cache.folder()}; {len(missing)} were compiled")


def _partners(specs: Sequence[KernelSpec], earlier: bundle.Bundle) -> Iterator[KernelSpec]:
    """The two passes of a precise call share state, and so must be of one revision."""
    renewed = {spec.arch for spec in specs if spec.precise}
    for spec in reversed(earlier.entries):
        if spec.precise and spec.arch in renewed and spec.revision < REVISION:
            yield spec._replace(revision=REVISION)


def _compile(
    specs: Sequence[KernelSpec], missing: set[KernelSpec], jobs: int
) -> Iterator[tuple[KernelSpec, Binary]]:
    elsewhere = [spec for spec in specs if spec in missing] if min(jobs, len(missing)) > 1 else []
    yield from ((spec, cache.get(spec)) for spec in specs if spec not in elsewhere)
    if not elsewhere:
        return
    # The compiler keeps global state, and a fork is unsafe once CUDA has been touched.
    pool = ProcessPoolExecutor(min(jobs, len(elsewhere)), multiprocessing.get_context("spawn"))
    try:
        futures = {pool.submit(cache.get, spec): spec for spec in elsewhere}
        yield from ((futures[done], done.result()) for done in as_completed(futures))
    finally:
        pool.shutdown(cancel_futures=True)
