"""Time warploom on a GPU, in turn with FlashAttention-4 and 3 where installed, and cuDNN and flash SDPA.

Without a GPU it runs compare.py. With `--emulate` it runs tiny shapes on the CPU, only to test this script.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from workloads import LIBRARIES, SUITES, Attend, Workload, workloads

import warploom
from warploom.harness.stopwatch import gpu_seconds

BUDGET, FP8_BUDGET = 0.01, 0.05  # relative L2 error: a wrong result is not worth timing
Row = dict[str, Any]


def cpu_seconds(calls: Sequence[Callable[[], object]]) -> list[float]:
    marks = [time.perf_counter()]
    for call in calls:
        call()
        marks.append(time.perf_counter())
    return [end - start for start, end in itertools.pairwise(marks)]


def passes_of(
    attend: Attend, work: Workload, tensors: list[Tensor]
) -> dict[str, Callable[[], Sequence[Tensor]]]:
    *operands, d_out = tensors
    calls = {"forward": lambda: [attend(*operands)]}
    if "backward" in work.passes:
        leaves = [x.detach().requires_grad_() for x in operands]
        out = attend(*leaves)
        calls["backward"] = lambda: torch.autograd.grad(out, leaves, d_out, retain_graph=True)
    return calls


def measure(work: Workload, device: str, names: list[str]) -> list[Row]:
    tensors = work.tensors(device)
    expected, timed, errors, absent = work.expected(tensors), {}, {}, {}
    for name in names:
        try:
            calls = passes_of(LIBRARIES[name](work, device), work, tensors)
            results = work.samples([x for call in calls.values() for x in call()])
        except Exception as error:
            if name == "warploom":
                raise
            absent[name] = repr(error)[:200]
            continue
        errors[name] = float(
            torch.stack([(a - b).norm() / b.norm() for a, b in zip(results, expected, strict=True)]).max()
        )
        if errors[name] < (FP8_BUDGET if work.suite == "fp8" else BUDGET):
            timed[name] = calls
    rows = []
    for kind in work.passes:
        times = (cpu_seconds if device == "cpu" else gpu_seconds)([calls[kind] for calls in timed.values()])
        seconds = dict(zip(timed, times, strict=True))
        rates = {name: work.flops(kind) / each / 1e12 for name, each in seconds.items()}
        call = {"call": f"{work.label}, {kind}", "length": work.length}
        rows.append({**call, "seconds": seconds, "tflops": rates, "errors": errors, "absent": absent})
    return rows


def show(row: Row) -> None:
    rates = row["tflops"]
    cells = [
        f"{rates[name]:.4g}" if name in rates else "wrong" if name in row["errors"] else ""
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
    for index, (call, points) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(height, 4, index, title=call, xlabel="length", ylabel="TFLOP/s")
        for colour, name in enumerate(LIBRARIES):
            if line := [(row["length"], row["tflops"][name]) for row in points if name in row["tflops"]]:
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
    parser.add_argument("--json", type=Path, help="write every time and error, and why a library is absent")
    parser.add_argument("--plot", type=Path, help="draw the rates; needs matplotlib")
    parser.add_argument("--emulate", metavar="ARCH")
    arguments = parser.parse_args()
    if not (arguments.emulate or torch.cuda.is_available()):
        print("There is no GPU, so nothing is timed. Here is the comparison that needs none.\n", flush=True)
        return subprocess.run(
            [sys.executable, Path(__file__).with_name("compare.py")], check=False
        ).returncode
    os.environ["WARPLOOM_STRICT"] = "1"
    tiny = bool(arguments.emulate)
    device, names = ("cpu", ["warploom", "flash SDPA"]) if tiny else ("cuda", list(LIBRARIES))
    title = f"emulated {arguments.emulate}" if tiny else f"measured on {torch.cuda.get_device_name()}"
    chosen = list(
        workloads(
            arguments.suites, arguments.dims, arguments.masks, [64] if tiny else arguments.lengths, tiny
        )
    )

    print(f"TFLOP/s, {title}\n\n| Call | Length | {' | '.join(LIBRARIES)} | Over the best peer |")
    print("|---" * (len(LIBRARIES) + 3) + "|")
    rows: list[Row] = []
    with warploom.emulate(arguments.emulate) if tiny else nullcontext():
        for work in chosen:  # compile ours first, since importing FlashAttention-4 patches the DSL
            for call in passes_of(LIBRARIES["warploom"](work, device), work, work.tensors(device)).values():
                call()
        for work in chosen:
            for row in measure(work, device, names):
                show(row)
                rows.append(row)
            if arguments.json:  # after each, in case the next one hangs
                arguments.json.write_text(json.dumps({"device": title, "rows": rows}, indent=1))
    if arguments.plot:
        plot(rows, title, arguments.plot)
    return int(not all("warploom" in row["tflops"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
