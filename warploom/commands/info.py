"""Print the versions, the devices, the cache, the bundle, and where each kernel would come from."""

import argparse
import importlib.util
import os
import platform
import shlex
import shutil
from collections.abc import Iterator
from importlib import metadata

import torch

import warploom
from warploom.commands import selection
from warploom.interface import bundle, tables, targets
from warploom.kernels import cache
from warploom.kernels.spec import KernelSpec
from warploom.native import gpu


def add_arguments(parser: argparse.ArgumentParser) -> None:
    selection.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    """Fails if WARPLOOM_BUNDLE names a bundle that this release cannot use."""
    for label, text in _facts():
        print(f"{label:<20}{text}")
    try:
        active = bundle.active()
    except RuntimeError as error:
        print(f"{'bundle':<20}{error}")
        return 1
    print(f"{'bundle':<20}{_describe(active) if active else 'none: WARPLOOM_BUNDLE is not set'}")
    architectures = arguments.arch or selection.local_architectures()
    if not architectures:
        print("\nCalls take the reference path, in PyTorch. With --arch, this lists a GPU's kernels.")
        return 0
    print("\nCalls would use:")
    for spec in selection.specs(arguments, architectures):
        print(f"  {_origin(spec, active)}")
    return 0


def _facts() -> Iterator[tuple[str, str]]:
    yield "warploom", warploom.__version__
    yield "python", f"{platform.python_version()} on {platform.machine()}"
    yield (
        "torch",
        f"{torch.__version__}, " + (f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"),
    )
    for name in "nvidia-cutlass-dsl", "apache-tvm-ffi", "transformers":
        yield name, _version(name) or "not installed"
    try:
        yield "DSL runtime", str(gpu.runtime_library())
    except RuntimeError as error:
        yield "DSL runtime", str(error)
    linker = shlex.split(os.environ.get("CC") or "cc")[0]
    yield "C compiler", shutil.which(linker) or f"`{linker}` is missing, so no kernel can be loaded"
    for index in range(torch.cuda.device_count()):
        target = targets.target_of_gpu(index)
        kernels = f"{target.arch}, {target.sm_count} SMs" if target else "no kernels"
        yield f"device cuda:{index}", f"{torch.cuda.get_device_name(index)}: {kernels}"
    if not torch.cuda.device_count():
        yield "device", "no GPU"
    sizes = [path.stat().st_size for path in cache.folder().glob("*.zip")]
    yield "cache", f"{cache.folder()}: {len(sizes)} entries, {sum(sizes) / 1e6:.1f} MB"
    try:
        yield "tuning table", f"{tables.user_path()}: {len(tables.read(tables.user_path()))} entries"
    except RuntimeError as error:
        yield "tuning table", str(error)


def _version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def _describe(active: bundle.Bundle) -> str:
    manifest = active.manifest
    tools = {
        f"{name} {version}" for each in manifest["kernels"] for name, version in each["built_with"].items()
    }
    versions = f"format {manifest['format']}, convention {manifest['convention']}"
    return (
        f"{active.folder}: {len(active.entries)} kernels, {versions}, built with {', '.join(sorted(tools))}"
    )


def _origin(spec: KernelSpec, active: bundle.Bundle | None) -> str:
    if active:
        found = active.find(spec)
        return (
            f"{found.name}: from the bundle" if found else f"{spec.name}: an error, since the bundle lacks it"
        )
    if not (_version("nvidia-cutlass-dsl") and importlib.util.find_spec("cutlass")):
        return f"{spec.name}: an error, since there is neither a compiler nor a bundle"
    cached = cache.entry_path(spec).exists()
    return f"{spec.name}: {'from the cache' if cached else 'compiled at its first call'}"
