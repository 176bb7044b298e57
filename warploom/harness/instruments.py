"""What a GPU's own tools say of a call: its clock and power, each kernel's time, and hardware counters."""

import csv
import math
import re
import select
import shutil
import statistics
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress

import torch

from warploom.native import driver

_LOAD_SECONDS, _SAMPLE_MILLISECONDS, _BURST_SECONDS = 0.8, 50, 0.02
_START_SECONDS = 3
_PROFILED_CALLS = 5
_NSIGHT_SECONDS = 90


def under_load(run: Callable[[], object], seconds: float, device: str) -> dict[str, float]:
    """The SM clock and the power while a call of about `seconds` repeats. Empty if nvidia-smi cannot tell."""
    if not (smi := shutil.which("nvidia-smi")):
        return {}
    # From the drivers of CUDA 12.1 on, the plain field is the mean of the last second.
    power = "power.draw.instant" if (driver.version() or (0, 0)) >= (12, 1) else "power.draw"
    query = (
        f"--query-gpu=clocks.sm,{power}",
        "--format=csv,noheader,nounits",
        f"--loop-ms={_SAMPLE_MILLISECONDS}",
    )
    gpu = f"--id=GPU-{torch.cuda.get_device_properties(device).uuid}"
    with subprocess.Popen(
        [smi, gpu, *query], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as tool:
        try:
            assert tool.stdout is not None
            select.select([tool.stdout], [], [], _START_SECONDS)  # it starts slowly beside many GPUs
            end = time.monotonic() + _LOAD_SECONDS
            while time.monotonic() < end:
                for _ in range(math.ceil(_BURST_SECONDS / seconds)):
                    run()
                torch.cuda.synchronize(device)
        finally:
            tool.terminate()
        lines = tool.communicate()[0].splitlines()
    samples = defaultdict(list)
    for row in csv.reader(lines[len(lines) // 2 :]):  # the clock takes a while to settle
        for name, text in zip(("megahertz", "watts"), row, strict=False):
            with suppress(ValueError):  # a field that the card lacks is "[N/A]"
                samples[name].append(float(text))
    return {name: statistics.median(values) for name, values in samples.items() if values}


def kernel_times(run: Callable[[], object], device: str) -> dict[str, float]:
    """Microseconds in each kernel of a call, by torch's profiler."""
    if device == "cpu":
        raise NotImplementedError("it needs a GPU")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        for _ in range(_PROFILED_CALLS):
            run()
        torch.cuda.synchronize(device)
    times: dict[str, float] = defaultdict(float)
    for event in profiler.events() or ():
        if event.device_type.name == "CUDA":
            times[_short_name(event.name)] += event.time_range.elapsed_us() / _PROFILED_CALLS
    if not times:
        raise RuntimeError("torch's profiler saw no kernel")
    return dict(times)


def nsight(command: list[str]) -> list[dict[str, str]]:
    """Nsight Compute's summary of the DSL's kernels in a program."""
    if not (ncu := shutil.which("ncu")):
        raise RuntimeError("ncu is not on the PATH")
    sections = (
        "--section=SpeedOfLight",
        "--section=MemoryWorkloadAnalysis",
        "--section=ComputeWorkloadAnalysis",
    )
    flags = "--csv", "--clock-control=none", "--kernel-name=regex:kernel_cutlass", *sections
    done = subprocess.run([ncu, *flags, *command], capture_output=True, text=True, timeout=_NSIGHT_SECONDS)
    table = csv.DictReader(line for line in done.stdout.splitlines() if line.startswith('"'))
    columns = {"metric": "Metric Name", "unit": "Metric Unit", "value": "Metric Value"}
    rows = [
        {"kernel": _short_name(row["Kernel Name"]), **{name: row[each] for name, each in columns.items()}}
        for row in table
        if row.get("Metric Name")
    ]
    if not rows:
        raise RuntimeError(f"ncu gave no metrics: {(done.stdout + done.stderr).strip()[-300:]}")
    return rows


def _short_name(kernel: str) -> str:
    """The DSL appends the types of all arguments."""
    return re.split(r"_(?=warploom|tensor|[A-Z])", kernel.removeprefix("kernel_cutlass_"))[0][:60]
