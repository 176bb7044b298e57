"""Whole training calls beside FlashAttention-4's, by the cycle model. Nothing here is a time on a GPU."""

import argparse
import json
import statistics
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from modelled_calls import OURS, PEER, Libraries, Unmodelled
from training_calls import CALLS

from warploom.harness.workload import Workload
from warploom.kernels.spec import Pass
from warploom.timing import call
from warploom.timing.chips import CHIPS, GPUS, SCENARIOS, Assumed, Chip

PASSES: tuple[Pass, ...] = "forward", "backward"
DETERMINISTIC = "deterministic"
# What the project aims at: for the worst row, for it at the least favourable constants, and for the mean.
WORST_GOAL, UNFAVOURABLE_GOAL, MEAN_GOAL, DETERMINISTIC_GOAL = 1.03, 1.08, 0.88, 1.15
HOPPER_FORWARD_GOAL = 0.98  # both libraries' loops run at the tensor cores' peak
Row = dict[str, Any]  # its lists have an item for each scenario, with the best guess first


def model(libraries: Libraries, name: str, chip: Chip, scenarios: Sequence[Assumed]) -> Iterable[Row]:
    def milliseconds(library: str, each: Workload, kind: Pass) -> list[float]:
        stages = libraries.stages(library, each, kind, chip, scenarios)
        return [1e3 * call.seconds(stages, chip._replace(assumed=assumed)) for assumed in scenarios]

    def row(kind: str, times: list[float], base: list[float]) -> Row:
        ratios = [a / b for a, b in zip(times, base, strict=True)]
        return {"call": name, "gpu": chip.name, "pass": kind, "ratio": ratios, "milliseconds": times}

    workload = CALLS[name]
    for kind in PASSES:
        ours, theirs = (milliseconds(library, workload, kind) for library in (OURS, PEER))
        yield row(kind, ours, theirs) | {"tflops": workload.flops(kind) / ours[0] / 1e9, PEER: theirs}
    if workload.options.get("causal"):
        yield row(DETERMINISTIC, milliseconds(OURS, workload._replace(deterministic=True), "backward"), ours)


def spread(values: Sequence[float]) -> str:
    best, least, most = (f"{each:.2f}" for each in (values[0], min(values), max(values)))
    return best if len(values) == 1 else f"{best} ({least}-{most})"


def table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *lines))


def calls_table(rows: Sequence[Row], gpu: str) -> str:
    found = {(each["call"], each["pass"]): each for each in rows if each["gpu"] == gpu}

    def line(name: str) -> list[str]:
        ratios = (found.get((name, kind)) for kind in (*PASSES, DETERMINISTIC))
        rates = (float(f"{found[name, kind]['tflops']:.2g}") for kind in PASSES)
        return [name, *(spread(x["ratio"]) if x else "" for x in ratios), " / ".join(f"{x:g}" for x in rates)]

    header = f"{gpu}, modelled", "Forward", "Backward", "Deterministic over default", "Our TFLOP/s"
    return table(header, map(line, dict.fromkeys(name for name, _ in found)))


def summary_table(rows: Sequence[Row]) -> str:
    def against(value: float, goal: float) -> str:
        return f"{goal:.2f}, {'met' if round(value, 2) <= goal else 'missed'}"

    def line(gpu: str, kind: str) -> list[str]:
        chosen = [each for each in rows if (each["gpu"], each["pass"]) == (gpu, kind)]
        ratios = np.array([each["ratio"] for each in chosen])
        means = [statistics.geometric_mean(column) for column in ratios.T]
        worst, name = ratios[:, 0].max(), chosen[ratios[:, 0].argmax()]["call"]
        if kind == DETERMINISTIC:
            goals = "", against(worst, DETERMINISTIC_GOAL), ""
        else:
            mean_goal = HOPPER_FORWARD_GOAL if (GPUS[gpu].arch, kind) == ("sm90", "forward") else MEAN_GOAL
            pairs = (means[0], mean_goal), (worst, WORST_GOAL), (ratios.max(), UNFAVOURABLE_GOAL)
            goals = tuple(against(*each) for each in pairs)
        figures = spread(means), f"{worst:.2f}: {name}", f"{ratios.max():.2f}"
        cells = [f"{gpu} {kind}", *(cell for pair in zip(figures, goals, strict=True) for cell in pair)]
        return cells[: len(header)]

    header = ["Modelled", "Geometric mean", "Goal", "Worst row", "Goal"]
    header += ["Worst at any constants", "Goal"] * (len(rows[0]["ratio"]) > 1)
    return table(header, (line(*key) for key in sorted({(each["gpu"], each["pass"]): 0 for each in rows})))


def plot(rows: Sequence[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    gpus, names = (list(dict.fromkeys(each[key] for each in rows)) for key in ("gpu", "call"))
    figure = Figure(figsize=(3.5 + 3.5 * len(gpus), 1.5 + 0.26 * len(names)), layout="constrained")
    for axes, gpu in zip(
        figure.subplots(1, len(gpus), sharex=True, sharey=True, squeeze=False)[0], gpus, strict=True
    ):
        for kind, shift, marker in zip(PASSES, (-0.17, 0.17), "os", strict=True):
            ratios = np.array([each["ratio"] for each in rows if (each["gpu"], each["pass"]) == (gpu, kind)])
            best, places = ratios[:, 0], np.arange(len(names)) + shift
            bars = best - ratios.min(1), ratios.max(1) - best
            axes.errorbar(best, places, xerr=bars, fmt=marker, markersize=4, label=kind)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(title=gpu, yticks=range(len(names)), yticklabels=names, ylim=(len(names) - 0.5, -0.5))
        axes.grid(alpha=0.25)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper right", ncols=2)
    figure.supxlabel(
        "Modelled time over FlashAttention-4's; left is faster. Bars span the assumed constants."
    )
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", nargs="+", choices=GPUS, default=[CHIPS[x].name for x in ("sm90", "sm100")])
    parser.add_argument(
        "--only", nargs="+", default=[""], metavar="TEXT", help="calls with this in their name"
    )
    parser.add_argument("--best-guess", action="store_true", help="give no ranges, which is quicker")
    parser.add_argument("--json", type=Path, help="write every time, under each set of constants")
    parser.add_argument("--plot", type=Path, help="draw the ratios; needs matplotlib")
    arguments = parser.parse_args()
    names = [name for name in CALLS if any(text.lower() in name.lower() for text in arguments.only)]
    if not names:
        parser.error("no call has such a name. They are:\n  " + "\n  ".join(CALLS))
    for path in filter(None, (arguments.json, arguments.plot)):
        if path.is_dir() or not path.absolute().parent.is_dir():
            parser.error(f"cannot write {path}: it must name a file in a folder that exists")

    rows: list[Row] = []
    print("Each ratio is our time over FlashAttention-4's. Any brackets hold its range over the constants.")
    with Libraries() as libraries:
        for gpu in dict.fromkeys(arguments.gpus):
            for name in names:
                print(f"{gpu}: {name}", file=sys.stderr)
                try:
                    rows += model(
                        libraries, name, GPUS[gpu], SCENARIOS[: 1 if arguments.best_guess else None]
                    )
                except Unmodelled as error:
                    sys.exit(f"{name} cannot be modelled on {gpu}: {error}")
            print(f"\n{calls_table(rows, gpu)}", flush=True)
    print(f"\n{summary_table(rows)}")
    if arguments.json:
        arguments.json.write_text(json.dumps(rows, indent=1))
    if arguments.plot:
        plot(rows, arguments.plot)


if __name__ == "__main__":
    main()
