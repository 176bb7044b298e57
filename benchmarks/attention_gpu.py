"""Time warploom on a GPU, in turn with FlashAttention-4 and 3 where installed, and cuDNN and flash SDPA.

Without a GPU it runs training.py. With `--emulate` it runs tiny shapes on the CPU, only to test this script.
"""

import argparse
import json
import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from workloads import SUITES, Point, points

import warploom
from warploom.harness.judge import Wrong, judge
from warploom.harness.peers import PEERS
from warploom.harness.stopwatch import median_seconds
from warploom.harness.workload import Operands

LIBRARIES = {
    "warploom": Operands.ours,
    **{name: PEERS[name] for name in ("FA4", "FA3", "cuDNN", "flash SDPA")},
}
Row = dict[str, Any]


def measure(point: Point, device: str, names: list[str]) -> Iterator[Row]:
    operands = point.operands(device)
    workload = operands.workload
    exact = operands.exact(workload.passes[-1])
    for kind in workload.passes:
        runs, errors, wrong, absent = {}, {}, {}, {}
        for name in names:
            try:
                run = LIBRARIES[name](operands, kind, exact)
                each = judge(workload, run(), exact)
            except Wrong as error:  # a wrong result is not worth timing
                wrong[name] = str(error)
            except Exception as error:
                if name == "warploom":
                    raise
                absent[name] = repr(error)[:200]
            else:
                runs[name], errors[name] = run, max(each[result] for result in each.keys() - {"lse"})
        seconds = dict(zip(runs, median_seconds(list(runs.values()), device), strict=True))
        rates = {name: workload.flops(kind) / each / 1e12 for name, each in seconds.items()}
        call = {"call": f"{point.label}, {kind}", "length": point.length}
        yield {
            **call,
            "seconds": seconds,
            "tflops": rates,
            "errors": errors,
            "wrong": wrong,
            "absent": absent,
        }


def show(row: Row) -> None:
    rates = row["tflops"]
    cells = [
        f"{rates[name]:.4g}" if name in rates else "wrong" if name in row["wrong"] else ""
        for name in LIBRARIES
    ]
    best = max((rate for name, rate in rates.items() if name != "warploom"), default=None)
    ratio = f"{rates['warploom'] / best:.2f}" if best and "warploom" in rates else ""
    print(f"| {row['call']} | {row['length']} | {' | '.join(cells)} | {ratio} |", flush=True)


def plot(rows: list[Row], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    panels = defaultdict(list)
    for row in rows:
        panels[row["call"]].append(row)
    height = -(-len(panels) // 4)
    figure = Figure(figsize=(16, 3 * height), layout="constrained")
    figure.suptitle(title)
    for index, (call, curve) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(height, 4, index, title=call, xlabel="length", ylabel="TFLOP/s")
        for colour, name in enumerate(LIBRARIES):
            if line := [(row["length"], row["tflops"][name]) for row in curve if name in row["tflops"]]:
                axes.plot(*zip(*line, strict=True), "o-", color=f"C{colour}", label=name)
        axes.set_xscale("log", base=2)
        axes.set_ylim(bottom=0)
        axes.legend()
    figure.savefig(path)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--dims", nargs="+", type=int, default=[64, 128, 256])
    parser.add_argument("--masks", nargs="+", choices=["full", "causal"], default=["full", "causal"])
    parser.add_argument("--lengths", nargs="+", type=int, default=[2**n for n in range(9, 16)])
    parser.add_argument("--json", type=Path, help="write every time and error, and why a library has none")
    parser.add_argument("--plot", type=Path, help="draw the rates; needs matplotlib")
    parser.add_argument("--emulate", metavar="ARCH")
    arguments = parser.parse_args()
    if not (arguments.emulate or torch.cuda.is_available()):
        print("There is no GPU, so nothing is timed. Here is the comparison that needs none.\n", flush=True)
        return subprocess.run(
            [sys.executable, Path(__file__).with_name("training.py")], check=False
        ).returncode
    os.environ["WARPLOOM_STRICT"] = "1"
    tiny = bool(arguments.emulate)
    device, names = ("cpu", ["warploom", "flash SDPA"]) if tiny else ("cuda", list(LIBRARIES))
    title = f"emulated {arguments.emulate}" if tiny else f"measured on {torch.cuda.get_device_name()}"
    chosen = list(
        points(arguments.suites, arguments.dims, arguments.masks, [64] if tiny else arguments.lengths, tiny)
    )

    print(f"TFLOP/s, {title}\n\n| Call | Length | {' | '.join(LIBRARIES)} | Over the best peer |")
    print("|---" * (len(LIBRARIES) + 3) + "|")
    rows: list[Row] = []
    with warploom.emulate(arguments.emulate) if tiny else nullcontext():
        for point in chosen:  # compile ours first, since importing FlashAttention-4 patches the DSL
            operands = point.operands(device)
            forward = operands.ours("forward")()
            if "backward" in operands.workload.passes:
                operands.ours("backward", forward)()
        for point in chosen:
            for row in measure(point, device, names):
                show(row)
                rows.append(row)
            if arguments.json:  # after each, in case the next one hangs
                arguments.json.write_text(json.dumps({"device": title, "rows": rows}, indent=1))
    if arguments.plot:
        plot(rows, title, arguments.plot)
    return int(not all("warploom" in row["tflops"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
