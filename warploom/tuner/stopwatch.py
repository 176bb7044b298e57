"""Times calls on the current GPU."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch

_WARM_UP, _ROUNDS = 3, 15
# Writing this much empties L2. It also keeps the GPU busy while the host prepares the call.
_FLUSH_BYTES = 2**30


def gpu_seconds(calls: Sequence[Callable[[], object]]) -> list[float]:
    """Each call's median, by device events and with a cold L2. They take turns, to share any throttling."""
    flush, event = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device="cuda"), torch.cuda.Event
    marks: list[list[Any]] = [[] for _ in calls]
    for _ in range(_WARM_UP + _ROUNDS):
        for call, own in zip(calls, marks, strict=True):
            start, end = (event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
            flush.zero_()
            start.record()
            call()
            end.record()
            own.append((start, end))
    torch.cuda.synchronize()
    return [
        statistics.median(start.elapsed_time(end) for start, end in own[_WARM_UP:]) / 1e3 for own in marks
    ]
