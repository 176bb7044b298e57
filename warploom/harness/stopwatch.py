"""Times calls on a GPU."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

_WARM_UP, _ROUNDS = 3, 15
# Writing this much empties L2. It also keeps the GPU busy while the host prepares the call.
_FLUSH_BYTES = 2**30

Call = Callable[[], object]


def median_seconds(calls: Sequence[Call], device: str, rehearsal: bool = False) -> list[float]:
    """A rehearsal runs each call once. On a CPU, which only rehearses, it is the host that is timed."""
    if device == "cpu":
        return list(map(_host_seconds, calls))
    with torch.cuda.device(device):
        return gpu_seconds(calls, 0, 1, 1) if rehearsal else gpu_seconds(calls)


def gpu_seconds(
    calls: Sequence[Call], warm_up: int = _WARM_UP, rounds: int = _ROUNDS, flush_bytes: int = _FLUSH_BYTES
) -> list[float]:
    """Each call's median, by device events and with a cold L2. They take turns, to share any throttling."""
    flush, event = torch.empty(flush_bytes, dtype=torch.uint8, device="cuda"), torch.cuda.Event
    marks: list[list[Any]] = [[] for _ in calls]
    for _ in range(warm_up + rounds):
        for call, own in zip(calls, marks, strict=True):
            start, end = (event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
            flush.zero_()
            start.record()
            call()
            end.record()
            own.append((start, end))
    torch.cuda.synchronize()
    return [statistics.median(start.elapsed_time(end) for start, end in own[warm_up:]) / 1e3 for own in marks]


def _host_seconds(call: Call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start
