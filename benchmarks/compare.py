"""warploom beside FlashAttention-4's compiled kernels, without a GPU. Nothing here is a time on a GPU."""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import host_time
from libraries import LENGTH, Call, FlashAttention4, Warploom

from warploom.emulator.launch import Launch
from warploom.emulator.trace import SharedAccess
from warploom.native import cubin, sass
from warploom.timing import attention, simulation
from warploom.timing.attention import Shape
from warploom.timing.chips import CHIPS

LIBRARIES = {"warploom": Warploom, "FlashAttention-4": FlashAttention4}
PASSES = "forward", "backward"
# Calls on which tiles are mostly empty: each with its batch and length.
SPARSE = {
    "window (127, 0), 2048, dim 64": ({"dim": 64, "left": 127}, 1, 2048),
    "32 packed causal sequences of 34, dim 128": ({"dim": 128, "packed": True}, 32, 34),
}
Figures = dict[str, Any]


def counted(launches: list[Launch], shape: Shape, batch: int, dim: int) -> Figures:
    events = (
        event for launch in launches if launch.mma_flops for warp in launch.trace for event in warp.events
    )
    accesses = [event for event in events if isinstance(event, SharedAccess)]
    return {
        "issued over useful MMA work": sum(each.mma_flops for each in launches)
        / (batch * shape.useful_flops(dim, dim)),
        "global MB": sum(each.global_bytes_read + each.global_bytes_written for each in launches) / 1e6,
        "bank conflicts, % of wavefronts": 100
        * sum(x.conflicts for x in accesses)
        / sum(x.wavefronts for x in accesses),
        "launches": len(launches),
    }


def dense(library: Any, call: Call, timelines: Path | None) -> Figures:
    chip, shape, runs = CHIPS[library.arch], Shape(call.kind, LENGTH, call.causal), []

    def probe(*sizes: int) -> list[Launch]:
        runs.append(library.run(call, *sizes))
        return runs[-1]

    seconds = attention.seconds(probe, shape, *library.prepare(call), chip)
    main = next(each for each in runs[-1] if each.mma_flops)
    if timelines:
        mask = "causal" if call.causal else "full"
        name = f"{type(library).__name__}-{library.arch}-{call.kind}-{call.dim}-{mask}"
        simulation.simulate(main, chip).write(timelines / f"{name.lower()}.json")
    loop = sass.softmax_loops(main.cubin)[0]
    return {
        "modelled TFLOP/s": shape.useful_flops(call.dim, call.dim) / seconds / 1e12,
        "SASS for each score": loop.size / loop.scores,
        "registers at launch": main.registers,
        "spilled bytes": cubin.resources(main.cubin)[main.name].stack_bytes,
        "compile seconds": library.compile_seconds(),
    }


def measure(name: str, arch: str, dims: list[int], timelines: Path | None) -> dict[str, dict[str, Figures]]:
    library, tables = LIBRARIES[name](arch), {"dense": {}, "sparse": {}}
    for kind, dim, mask in itertools.product(PASSES, dims, ("full", "causal")):
        print(f"{name}, {arch}: {kind}, dim {dim}, {mask}", file=sys.stderr)
        tables["dense"][f"{kind}, {dim}, {mask}"] = dense(
            library, Call(kind, dim, mask == "causal"), timelines
        )
    for (label, (fields, batch, length)), kind in itertools.product(SPARSE.items(), PASSES):
        call = Call(kind, causal=True, **fields)
        library.prepare(call, batch, length)
        launches = library.run(call, batch, length, length)
        tables["sparse"][f"{label}, {kind}"] = counted(
            launches, Shape(kind, length, True, call.left), batch, call.dim
        )
    return tables


def measure_both(arch: str, passed_on: list[str]) -> list[dict[str, dict[str, Figures]]]:
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, name) for name in LIBRARIES]
        start = partial(subprocess.Popen, stdout=subprocess.DEVNULL)
        command = [sys.executable, "-W", "ignore", __file__, *passed_on, "--arch", arch, "--only"]
        children = [start([*command, file.name, "--json", file]) for file in files]
        if any([child.wait() for child in children]):  # noqa: C419  (wait for both)
            sys.exit("a library's run failed")
        return [json.loads(file.read_text()) for file in files]


def show(title: str, ours: dict[str, Figures], theirs: dict[str, Figures]) -> None:
    def line(cells: Iterable[str]) -> None:
        print(f"| {' | '.join(cells)} |", flush=True)

    def number(value: float) -> str:
        return f"{value:.0f}" if value >= 100 or isinstance(value, int) else f"{value:.3g}"

    columns, rate = list(next(iter(ours.values()))), "modelled TFLOP/s"
    header = [title, *["modelled time, ratio"] * (rate in columns), *columns]
    print()
    line(header)
    line(["---"] * len(header))
    for row, mine in ours.items():
        ratio = [f"{theirs[row][rate] / mine[rate]:.3f}"] if rate in mine else []
        line([row, *ratio, *(f"{number(mine[name])} / {number(theirs[row][name])}" for name in columns)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", nargs="+", choices=["sm90", "sm100"], default=["sm90", "sm100"])
    parser.add_argument("--dims", nargs="+", type=int, default=[64, 128, 256])
    parser.add_argument(
        "--timelines", type=Path, metavar="FOLDER", help="write modelled timelines for Perfetto"
    )
    parser.add_argument("--json", type=Path, help="write the figures here too")
    parser.add_argument("--only", choices=LIBRARIES, help="measure one library in this process, for --json")
    arguments = parser.parse_args()
    if arguments.timelines:
        arguments.timelines.mkdir(parents=True, exist_ok=True)
    figures: Any = {}
    if arguments.only:
        figures = measure(arguments.only, arguments.arch[0], arguments.dims, arguments.timelines)
    else:
        print("Each cell is warploom / FlashAttention-4.")
        for arch in arguments.arch:
            ours, theirs = measure_both(arch, sys.argv[1:])
            show(f"{arch}, length {LENGTH}", ours["dense"], theirs["dense"])
            show(f"{arch}, counted", ours["sparse"], theirs["sparse"])
            print()
            host_time.report(arch)
            figures[arch] = dict(zip(LIBRARIES, (ours, theirs), strict=True))
    if arguments.json:
        arguments.json.write_text(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
