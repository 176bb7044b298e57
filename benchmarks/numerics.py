"""Makes the tables and the picture of docs/numerics.md. Needs no GPU.

Run it from the repository's root as `python -m benchmarks.numerics`, with the `test` extra installed.
"""

import argparse
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

import warploom
from benchmarks import emulated_fa4
from benchmarks.capture_attention import MODEL, capture
from warploom.harness import modelled
from warploom.harness.workload import Workload
from warploom.stress import heatmap
from warploom.stress.baselines import baselines
from warploom.stress.families import generate
from warploom.stress.implementations import sdpa
from warploom.stress.inputs import OPERANDS, RESULTS, Inputs
from warploom.timing.call import seconds
from warploom.timing.chips import GPUS

ARCHITECTURES = "sm90", "sm100"
CARDS = {"sm90": "H100", "sm100": "B200"}
BUDGET = 0.01
FAMILIES = [
    "normal",
    "logit-std-64",
    "logits-plus-2500",
    "k-offset-16",
    "v-offset-16",
    "kv-offset-16",
    "sink-12",
    "one-hot-16",
    "ties",
]
ERROR_TOKENS, COST_TOKENS = 256, 1024


def both_passes(attend: Callable[..., Tensor], inputs: Inputs) -> tuple[Tensor, ...]:
    leaves = [x.detach().requires_grad_() for x in inputs.operands[:3]]
    out = attend(*leaves, causal=inputs.causal)
    return out, *torch.autograd.grad(out, leaves, inputs.d_out)


def results_of_each(calls: list[Inputs]) -> Iterable[tuple[str, list[tuple[Tensor, ...]]]]:
    for arch in ARCHITECTURES:
        for name, precise in ("precise", True), ("default", False):
            attend = partial(warploom.flash_attn_func, precise=precise)
            with warploom.emulate(arch):
                results = [both_passes(attend, inputs) for inputs in calls]
            yield f"{name}, {arch}", results
        cases = [dict(zip(OPERANDS, inputs.operands, strict=True), causal=True) for inputs in calls]
        yield (
            f"FA4, {arch}",
            [(each["out"], *each["gradients"]) for each in emulated_fa4.call(arch, cases)],
        )
    yield "SDPA, CPU", [both_passes(sdpa, inputs) for inputs in calls]


def compare_errors(picture: Path) -> None:
    calls = {family: generate(family, ERROR_TOKENS, heads=1, causal=True) for family in FAMILIES}
    tensors = capture()
    last = len(tensors) // len(OPERANDS) - 1
    real = Inputs(*(tensors[f"layer{last}.{name}"] for name in OPERANDS), causal=True)
    calls[f"{MODEL.partition('/')[2]}, layer {last}"] = real
    exact = [baselines(inputs).exact for inputs in calls.values()]
    panels: dict[str, heatmap.Panel] = {}
    for name, results in results_of_each(list(calls.values())):
        panels[name] = {}
        for row, actual, expected in zip(calls, results, exact, strict=True):
            for tensor, x in zip(RESULTS, actual, strict=True):
                error = float((x.detach().double() - expected[tensor]).norm() / expected[tensor].norm())
                panels[name][row, tensor] = heatmap.Cell(error, not error < BUDGET)
    rows = {
        row: [" / ".join(heatmap.cell_text(each[row, x]) for x in ("dq", "dk")) for each in panels.values()]
        for row in calls
    }
    print_table("dQ / dK, %", panels, rows)
    heatmap.draw(panels, BUDGET, "Causal bfloat16; sm90 and sm100 kernels are emulated on a CPU", picture)


class Allocations(TorchDispatchMode):
    """Counts the bytes of the results and the scratch."""

    total = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self.total += result.nbytes if func.overloadpacket is torch.ops.aten.empty else 0
        return result


def count(arch: str, dim: int, precise: bool) -> dict[str, float]:
    saved = []

    def keep(x: Tensor) -> Tensor:
        saved.append(x.nbytes)
        return x

    inputs = generate("normal", COST_TOKENS, heads=1, dim=dim)
    hooks = torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x)
    with warploom.emulate(arch) as device, hooks, Allocations() as allocations:
        both_passes(partial(warploom.flash_attn_func, precise=precise), inputs)
    call, chip = Workload(((4096, 4096),) * 4, (32, 8), (dim, dim), {"precise": precise}), GPUS[CARDS[arch]]
    times = [1e6 * seconds(modelled.stages(call, kind, chip), chip) for kind in call.passes]
    return {
        "Time of the forward, µs": times[0],
        "Time of the backward, µs": times[1],
        "Time of both, µs": sum(times),
        "PTX instructions run by all warps, thousands": sum(x.instructions for x in device.launches) / 1e3,
        "Saved for the backward, bytes a row": sum(saved) / COST_TOKENS,
        "Allocated by both passes, bytes a row": allocations.total / COST_TOKENS,
    }


def compare_costs() -> None:
    columns = {
        f"{arch}, dim {dim}": (count(arch, dim, False), count(arch, dim, True))
        for arch in ARCHITECTURES
        for dim in (64, 128)
    }

    def change(default: float, precise: float) -> str:
        digits = int(default < 100)
        return f"{default:.{digits}f} → {precise:.{digits}f} ({precise / default - 1:+.1%})"

    names, _ = next(iter(columns.values()))
    rows = {name: [change(old[name], new[name]) for old, new in columns.values()] for name in names}
    print_table("Default → `precise`", columns, rows)


def print_table(corner: str, columns: Iterable[str], rows: dict[str, list[str]]) -> None:
    header = [corner, *columns]
    for cells in header, ["---"] * len(header), *([name, *cells] for name, cells in rows.items()):
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["errors", "costs"])
    parser.add_argument(
        "--picture", type=Path, default=Path("docs/numerics.png"), help="drawn with the errors"
    )
    arguments = parser.parse_args()
    compare_errors(arguments.picture) if arguments.table == "errors" else compare_costs()
