"""Counts what warploom's compiled kernels do, beside FlashAttention-4's. It needs no GPU."""

import argparse
import itertools
import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from modelled_calls import OURS, PEER, Libraries
from training import PASSES, table

from warploom.emulator.launch import Launch
from warploom.emulator.trace import SharedAccess
from warploom.harness.workload import Workload
from warploom.kernels.spec import Pass
from warploom.native import cubin, sass
from warploom.timing import simulation
from warploom.timing.chips import CHIPS, Chip

# Calls on which tiles are mostly empty.
SPARSE = {
    "window (127, 0), 2048, dim 64": Workload(
        ((2048, 2048),), dims=(64, 64), options={"causal": True, "window_size": (127, 0)}
    ),
    "32 packed causal sequences of 34, dim 128": Workload(
        ((34, 34),) * 32, options={"causal": True}, packed=True
    ),
}
Figures = dict[str, float]


def traced(library: str, call: Workload, small: Workload, kind: Pass, chip: Chip) -> list[Launch]:
    """The small call, under the configuration that the library chooses for the other."""
    if library == OURS:
        from warploom.harness import modelled

        return modelled.traced(call.spec(kind, chip.arch), small)
    import fa4_model

    peer = fa4_model.library(chip.arch)
    return peer.run(kind, small, peer.choose(kind, call, chip.sm_count))


def sparse(library: str, call: Workload, kind: Pass, chip: Chip) -> Figures:
    launches = traced(library, call, call, kind, chip)
    events = (event for each in launches if each.mma_flops for warp in each.trace for event in warp.events)
    accesses = [event for event in events if isinstance(event, SharedAccess)]
    conflicts, wavefronts = sum(x.conflicts for x in accesses), sum(x.wavefronts for x in accesses)
    return {
        "issued over useful MMA work": sum(each.mma_flops for each in launches) / call.flops(kind),
        "global MB": sum(each.global_bytes_read + each.global_bytes_written for each in launches) / 1e6,
        "bank conflicts, % of wavefronts": 100 * conflicts / wavefronts,
        "launches": len(launches),
    }


def dense(library: str, dim: int, mask: str, kind: Pass, chip: Chip, timelines: Path | None) -> Figures:
    call = Workload(((8192, 8192),) * 2, (2048 // dim,) * 2, (dim, dim), {"causal": mask == "causal"})
    small = call._replace(lengths=((768 if timelines else 128,) * 2,), heads=(1, 1))
    main = next(each for each in traced(library, call, small, kind, chip) if each.mma_flops)
    if timelines:
        name = f"{library}-{chip.arch}-{kind}-{dim}-{mask}.json".lower()
        simulation.simulate(main, chip).write(timelines / name)
    loop = sass.softmax_loops(main.cubin)[0]
    return {
        "SASS instructions for each score": loop.size / loop.scores,
        "spilled bytes": cubin.resources(main.cubin)[main.name].stack_bytes,
    }


def compare(
    libraries: Libraries, chip: Chip, title: str, counts: dict[str, Callable[[str], Figures]]
) -> dict[str, dict[str, Figures]]:
    found, lines = {}, []
    for label, count in counts.items():
        print(f"{chip.arch}: {label}", file=sys.stderr)
        found[label] = {name: libraries.call(name, chip, partial(count, name)) for name in (OURS, PEER)}
        ours, theirs = found[label].values()
        lines.append([label, *(f"{ours[name]:.3g} / {theirs[name]:.3g}" for name in ours)])
    print(f"\n{table([f'{chip.arch}, counted: {title}', *ours], lines)}", flush=True)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", nargs="+", choices=["sm90", "sm100"], default=["sm90", "sm100"])
    parser.add_argument("--dims", nargs="+", type=int, default=[64, 128, 256])
    parser.add_argument(
        "--timelines", type=Path, metavar="FOLDER", help="write modelled timelines for Perfetto"
    )
    parser.add_argument("--json", type=Path, help="write the figures here too")
    arguments, figures = parser.parse_args(), {}
    if arguments.timelines:
        arguments.timelines.mkdir(parents=True, exist_ok=True)
    print(f"Each cell is {OURS} / {PEER}.")
    with Libraries() as libraries:
        for chip in map(CHIPS.get, arguments.arch):
            loops = {
                f"{kind}, {dim}, {mask}": partial(
                    dense, dim=dim, mask=mask, kind=kind, chip=chip, timelines=arguments.timelines
                )
                for kind, dim, mask in itertools.product(PASSES, arguments.dims, ("full", "causal"))
            }
            calls = {
                f"{label}, {kind}": partial(sparse, call=call, kind=kind, chip=chip)
                for (label, call), kind in itertools.product(SPARSE.items(), PASSES)
            }
            figures[chip.arch] = compare(libraries, chip, "pass, head dim, mask", loops)
            figures[chip.arch] |= compare(libraries, chip, "one head", calls)
    if arguments.json:
        arguments.json.write_text(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
