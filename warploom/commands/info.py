"""Print the versions, driver, devices, cache and bundle, and where each kernel would come from."""

import argparse
import importlib.util
from collections.abc import Iterator

from warploom.commands import model, selection
from warploom.harness import machine
from warploom.harness.machine import Fact
from warploom.kernels.spec import KernelSpec
from warploom.native import driver
from warploom.store import bundle, cache, tables


def run(arguments: argparse.Namespace) -> int:
    """Fails if the bundle is broken or empty, or if a GPU here has kernels that it could not launch."""
    layers = list(model.report(model.rehearsal_of(arguments))) if arguments.model else []
    local, facts = selection.local_architectures(), [*machine.facts(), *_stores()]
    for label, text, _ in facts:
        print(f"{label:<20}{text}")
    stranded = bool(local) and not all(fact.sound for fact in facts)
    try:
        active = bundle.active()
    except RuntimeError as error:
        print(f"{'bundle':<20}{error}")
        return 1
    faults = active.faults() if active else []
    if active and not active.entries:
        faults.append("it has no kernel that this release can use, so every call is an error")
    for text in _describe(active) if active else "none: WARPLOOM_BUNDLE is not set", *faults:
        print(f"{'bundle':<20}{text}")
    if layers:
        print("\nOn a Hopper or Blackwell GPU, in bf16 or fp16, " + "\n".join(layers))
    if architectures := selection.architectures(arguments):
        print("\nCalls would use:")
        origins = (_origin(spec, active) for spec in selection.specs(arguments, architectures))
        for origin in dict.fromkeys(origins):  # one of a bundle's kernels may serve for several
            print(f"  {origin}")
    else:
        print("\nOn this machine, calls take the reference path. With --arch, this lists a GPU's kernels.")
    return int(stranded or bool(faults))


def _stores() -> Iterator[Fact]:
    sizes = [path.stat().st_size for path in cache.folder().glob("*.zip") if path.is_file()]
    yield Fact("cache", f"{cache.folder()}: {len(sizes)} entries, {sum(sizes) / 1e6:.1f} MB")
    try:
        yield Fact("tuning table", f"{tables.user_path()}: {len(tables.read(tables.user_path()))} entries")
        yield from (Fact("tuning table", fault) for fault in tables.faults(tables.user_path()))
    except RuntimeError as error:
        yield Fact("tuning table", str(error))


def _describe(active: bundle.Bundle) -> str:
    versions = f"format {active.manifest['format']}, convention {active.manifest['convention']}"
    tools = ", ".join(active.built_with) or "tools that it does not name"
    later = f" and {active.passed_over} of a later release" if active.passed_over else ""
    return f"{active.folder}: {len(active.entries)} kernels{later}, {versions}, built with {tools}"


def _origin(spec: KernelSpec, active: bundle.Bundle | None) -> str:
    try:
        if active:
            return _in_bundle(spec, active)
        if not (machine.installed("nvidia-cutlass-dsl") and importlib.util.find_spec("cutlass")):
            return f"{spec.name}: an error, since there is neither a compiler nor a bundle"
        return f"{spec.name}: {'from the cache' if cache.is_stored(spec) else 'compiled at its first call'}"
    except RuntimeError as error:
        return f"{spec.name}: an error, since {error}"


def _in_bundle(spec: KernelSpec, active: bundle.Bundle) -> str:
    if (found := active.find(spec)) is None:
        raise RuntimeError("the bundle lacks it")
    if not driver.runs(needed := active.read(found).cuda):
        raise RuntimeError(driver.too_old(needed, "the bundle's kernel"))
    return f"{found.name}: from the bundle"
