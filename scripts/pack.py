"""Pack `warploom verify` for an offline GPU machine that has only torch, numpy and a C compiler.

There, unpack it and run its `run.py`. Packing needs the development install and a package index, and no GPU.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from warploom.commands import precompile
from warploom.interface import targets
from warploom.kernels.spec import KernelSpec
from warploom.native import cubin, driver
from warploom.store import bundle, cache
from warploom.timing.chips import CHIPS
from warploom.tuner.search import candidates
from warploom.usage import values
from warploom.verify import plan, step
from warploom.verify.place import Place

ROOT = Path(__file__).resolve().parents[1]
MOST_BYTES = 60_000_000
# What warploom imports beyond the requirements of torch and numpy.
LIBRARIES = [
    *("apache-tvm-ffi", "cloudpickle", "einops", "ml_dtypes", "platformdirs", "pyelftools"),
    *("rich", "markdown-it-py", "mdurl", "pygments"),
]
QUICK = ["causal-64", "time/gpt-oss-4k"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", type=values.architecture, choices=targets.ARCHITECTURES, required=True)
    parser.add_argument(
        "--python",
        type=python_version,
        default=f"3.{sys.version_info.minor}",
        metavar="3.N",
        help="the machine's Python (default: this one)",
    )
    parser.add_argument("--output", type=Path, help="default: dist/warploom-ARCH.tar.gz")
    parser.add_argument("--configs", type=values.positive, default=3, help="of each kernel (default: 3)")
    parser.add_argument("--quick", action="store_true", help="only two rungs, and one timed shape")
    arguments = parser.parse_args()
    if bundle.active():
        parser.error("unset WARPLOOM_BUNDLE: the pack gets a bundle of its own")
    arch, only, name = arguments.arch, QUICK * arguments.quick, f"warploom-{arguments.arch}"
    output = arguments.output or ROOT / "dist" / f"{name}.tar.gz"
    output.parent.mkdir(parents=True, exist_ok=True)

    with tempfile.TemporaryDirectory() as temporary:
        stage = Path(temporary, name)
        add_runtime(stage, arguments.python)
        add_bundle(stage / "bundle", arch, only, arguments.configs)
        record = [sys.executable, ROOT / "scripts" / "record_fa4.py", stage / "bundle", "--arch", arch]
        # That library warns at length of what the DSL deprecates.
        recorded = subprocess.run([*record, *(["--only", *only] if only else [])], stderr=subprocess.PIPE)
        if recorded.returncode:
            sys.exit(f"recording FlashAttention-4 failed:\n{recorded.stderr.decode()[-3000:]}")
        (stage / "pack.json").write_text(json.dumps({"arch": arch, "python": arguments.python, "only": only}))
        with tarfile.open(output, "w:gz", compresslevel=6) as archive:
            archive.add(stage, name)

    size = output.stat().st_size
    print(
        f"{output}: {size / 1e6:.1f} MB, for Python {arguments.python} and a CUDA {driver.flavour()} driver"
    )
    print(f"On the machine: tar xf {output.name} && python{arguments.python} {name}/run.py")
    if size >= MOST_BYTES:
        sys.exit(f"that is over the limit of {MOST_BYTES / 1e6:.0f} MB")


def python_version(text: str) -> str:
    if not re.fullmatch(r"3\.1[1-9]", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a version from 3.11 on, such as 3.12")
    return text


def add_runtime(stage: Path, python: str) -> None:
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    wheels = ["--only-binary=:all:", "--python-version", python, "--constraint", ROOT / "constraints.txt"]
    subprocess.run([*install, "--target", stage / "site", *wheels, *LIBRARIES], check=True)
    runtime = driver.runtime_library()
    destination = stage.joinpath("site", *runtime.parts[-4:])  # where it lies in the DSL's own package
    destination.parent.mkdir(parents=True)
    shutil.copy(runtime, destination)
    shutil.copytree(ROOT / "warploom", stage / "site/warploom", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "LICENSE", stage)
    shutil.copy(ROOT / "scripts" / "run_pack.py", stage / "run.py")


def add_bundle(folder: Path, arch: str, only: list[str], configs: int) -> None:
    """Each kernel has its default config, and then the tuner's first candidates, less those that spill."""
    steps = plan.steps(Place(arch, "cuda", arch, CHIPS[arch].sm_count))
    names = step.chosen([each.name for each in steps], only)
    defaults = dict.fromkeys(spec for each in steps if each.name in names for spec in each.kernels)
    specs = [spec._replace(config=config) for spec in defaults for config in candidates(spec, configs)]
    precompile.build(specs)
    precompile.build([spec for spec in specs if spec in defaults or not spills(spec)], folder)


def spills(spec: KernelSpec) -> bool:
    return any(each.stack_bytes for each in cubin.resources(cache.get(spec).cubin).values())


if __name__ == "__main__":
    main()
