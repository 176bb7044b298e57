"""Whole calls at dim 512, with absorbed MLA and with top-k keys. All is modelled."""

import argparse
import itertools
import statistics

from warploom.harness import modelled
from warploom.harness.workload import Workload
from warploom.kernels.spec import Pass
from warploom.timing import call as model
from warploom.timing.chips import GPUS

FLOPS_IN_A_CYCLE = {"H100": 4096, "B200": 8192}  # of an SM's tensor cores
MLA_FLOOR_SECONDS = 25e-6
FULL = Workload(((8192, 8192),), (32, 4), (512, 512))
SHARES: dict[str, Workload] = {
    "Dim 512, 8k": FULL,
    "Dim 512, 8k, causal": FULL._replace(options={"causal": True}),
    "Top 2,048 of 128k keys, 4k queries, 128 heads": Workload(
        ((4096, 131072),), (128, 1), (64, 512), {"causal": True}, page_size=64, latent=True, listed=2048
    ),
}


def timed(call: Workload, kind: Pass, gpu: str) -> tuple[float, float]:
    """The call's seconds, and those of its useful MMAs at the peak of the clock that it runs at."""
    chip = GPUS[gpu]
    loads = model.loads_of(modelled.stages(call, kind, chip), chip)
    times = model.times_of(loads, chip)
    cycles = sum(time * load.hertz(chip, sum(times)) for load, time in zip(loads, times, strict=True))
    return sum(times), sum(times) * call.flops(kind) / (FLOPS_IN_A_CYCLE[gpu] * chip.sm_count * cycles)


def shares(gpu: str, only: str) -> None:
    print("\n| Call | Pass | TFLOP/s | Share of the peak |\n|---|---|---|---|")
    for name, call in SHARES.items():
        for kind in call.passes * (only.lower() in name.lower()):
            seconds, at_peak = timed(call, kind, gpu)
            rate = call.flops(kind) / seconds / 1e12
            print(f"| {name} | {kind} | {rate:.0f} | {at_peak / seconds:.0%} |", flush=True)


def decoding(gpu: str, all_heads: list[int]) -> None:
    print("\n| MLA decoding, over its floor | Geometric mean | Worst | At |\n|---|---|---|---|")
    for heads in all_heads:
        found = []
        for batch, keys in itertools.product((1, 8, 32, 128), (2048, 8192, 32768, 131072)):
            call = Workload(
                ((1, keys),) * batch, (heads, 1), (64, 512), {"causal": True}, page_size=64, latent=True
            )
            seconds, at_peak = timed(call, "forward", gpu)
            size = 2 * (batch * keys * 576 + batch * heads * (576 + 512))
            floor = max(size / GPUS[gpu].memory_bytes_per_second, at_peak) + MLA_FLOOR_SECONDS
            found.append((seconds / floor, f"{batch} x {keys // 1024}k"))
        mean, (worst, where) = statistics.geometric_mean(each for each, _ in found), max(found)
        print(f"| {heads} heads | {mean:.2f} | {worst:.2f} | {where} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", nargs="+", choices=FLOPS_IN_A_CYCLE, default=list(FLOPS_IN_A_CYCLE))
    parser.add_argument("--only", default="", help="the calls whose names hold this")
    parser.add_argument("--heads", nargs="*", type=int, default=[16, 64, 128], help="for MLA decoding")
    arguments = parser.parse_args()
    for gpu in arguments.gpus:
        print(f"\n## {gpu}, modelled")
        shares(gpu, arguments.only)
        decoding(gpu, arguments.heads)


if __name__ == "__main__":
    main()
