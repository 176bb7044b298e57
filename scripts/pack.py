"""Pack warploom for an offline GPU machine that has only torch, numpy, pytest and a C compiler.

There, unpack it and run its `run.py`. Packing needs the development install and a package index, and no GPU.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from warploom.commands import precompile
from warploom.interface import targets
from warploom.kernels.spec import KernelSpec
from warploom.native import driver

ROOT = Path(__file__).resolve().parents[1]
MOST_BYTES = 60_000_000
# What warploom imports beyond the requirements of torch, numpy and pytest.
LIBRARIES = [
    "apache-tvm-ffi",
    "cloudpickle",
    "markdown-it-py",
    "mdurl",
    "ml_dtypes",
    "platformdirs",
    "pyelftools",
    "rich",
]
DEVICE_CHECKS = ["tests/dropin/test_devices.py"]
KERNEL_CHECKS = [
    f"tests/kernels/test_{name}.py" for name in ("matrix", "values", "memory", "sizes", "determinism")
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", choices=targets.ARCHITECTURES, required=True)
    parser.add_argument("--python", metavar="3.N", help="the machine's Python (default: this one)")
    parser.add_argument("--output", type=Path, help="default: dist/warploom-ARCH.tar.gz")
    parser.add_argument("--quick", action="store_true", help="only the device checks, and one timed shape")
    arguments = parser.parse_args()
    name = f"warploom-{arguments.arch}"
    output = arguments.output or ROOT / "dist" / f"{name}.tar.gz"
    output.parent.mkdir(parents=True, exist_ok=True)

    timed = (
        {"dims": [64], "masks": ["causal"]}
        if arguments.quick
        else {"dims": [64, 128], "masks": ["full", "causal"]}
    )
    checks = DEVICE_CHECKS + ([] if arguments.quick else KERNEL_CHECKS)
    with tempfile.TemporaryDirectory() as temporary:
        stage = Path(temporary, name)
        add_libraries(stage / "site", arguments.python)
        add_sources(stage)
        precompile.build(specs(arguments.arch, arguments.quick, **timed), stage / "bundle")
        (stage / "plan.json").write_text(json.dumps({"arch": arguments.arch, "checks": checks, **timed}))
        with tarfile.open(output, "w:gz", compresslevel=6) as archive:
            archive.add(stage, name)

    size = output.stat().st_size
    print(f"{output}: {size / 1e6:.1f} MB\nOn the machine: tar xf {output.name} && python {name}/run.py")
    if size >= MOST_BYTES:
        sys.exit(f"that is over the limit of {MOST_BYTES / 1e6:.0f} MB")


def specs(arch: str, quick: bool, dims: list[int], masks: list[str]) -> list[KernelSpec]:
    sys.path.insert(0, str(ROOT))  # the tests say which kernels they need
    from tests.dropin.test_devices import VARIANTS
    from tests.kernels.cases import CAUSAL, SHARED

    timed = [CAUSAL.with_dim(dim)._replace(mask=mask) for dim in dims for mask in masks]
    variants = [*VARIANTS, *timed, *([] if quick else SHARED)]
    return list(dict.fromkeys(each.spec(kind, arch) for each in variants for kind in ("forward", "backward")))


def add_libraries(site: Path, python: str | None) -> None:
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-deps",
        "--no-compile",
        "--target",
        site,
    ]
    wheels = ["--only-binary=:all:", *(["--python-version", python] if python else [])]
    subprocess.run([*install, *wheels, "--constraint", ROOT / "constraints.txt", *LIBRARIES], check=True)
    runtime = driver.runtime_library()
    destination = site.joinpath(*runtime.parts[-4:])  # where it lies in the DSL's own package
    destination.parent.mkdir(parents=True)
    shutil.copy(runtime, destination)


def add_sources(stage: Path) -> None:
    for folder in "warploom", "tests", "benchmarks":
        shutil.copytree(ROOT / folder, stage / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in "pyproject.toml", "LICENSE":
        shutil.copy(ROOT / file, stage)
    shutil.copy(ROOT / "scripts" / "run_pack.py", stage / "run.py")


if __name__ == "__main__":
    main()
