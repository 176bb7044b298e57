"""Timing on a noisy CPU, for the benchmarks in this folder."""

import platform
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch


def best_times(calls: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Each call's least time in seconds. The calls take turns, so that a slow spell hits them all."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds + 1):
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - start)
    return {name: min(samples[1:]) for name, samples in times.items()}  # the first round warms up


def describe_machine() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    cpu, vectors = next(names, platform.processor()), torch.backends.cpu.get_cpu_capability()
    return f"{cpu} ({vectors}), {torch.get_num_threads()} thread(s), torch {torch.__version__}"
