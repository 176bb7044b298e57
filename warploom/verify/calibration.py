"""The measurements that the cycle model's constants can be fitted to."""

import json
import sys
from collections.abc import Callable
from functools import partial

import torch

from warploom.harness import instruments
from warploom.harness.judge import judge
from warploom.harness.stopwatch import median_seconds
from warploom.harness.workload import GRADIENTS, Results, Run, Workload
from warploom.interface import launch, targets
from warploom.interface.dispatch import Route
from warploom.kernels.spec import Pass
from warploom.verify import shapes, trials
from warploom.verify.place import Place
from warploom.verify.step import Figures

_COPY_BYTES, _PRODUCT_SIDE, _ONE_SM_LENGTHS = 2**30, 8192, (1536, 3072, 6144)
_TOY_FACTOR = 24
_PROFILED = (
    "import json, sys; sys.path[:], place, name = json.loads(sys.argv[1]);"
    "from warploom.verify import calibration; calibration.run_once(place, name)"
)


def copy(place: Place) -> Callable[[], Figures]:
    """The memory's bandwidth, counting the bytes read and those written."""
    source, target = torch.zeros(2, _scaled(_COPY_BYTES, place, 2), dtype=torch.uint8, device=place.device)
    return partial(_rate, place, lambda: target.copy_(source), "terabytes_per_second", 2 * len(source))


def product(place: Place) -> Callable[[], Figures]:
    """What the tensor cores sustain in bf16. Random values draw more power than zeros do."""
    side = _scaled(_PRODUCT_SIDE, place)
    a, b = torch.randn(2, side, side, device=place.device).bfloat16()
    torch.mm(a, b)  # loads cuBLAS
    return partial(_rate, place, lambda: torch.mm(a, b), "tflops", 2 * side**3)


def one_sm(place: Place, shape: Workload, kind: Pass) -> Callable[[], Figures]:
    """One head on one SM, or one pair, at three lengths. The slopes are the cycles of a tile and a block."""
    trials.load(place, shape, kind)
    lengths = [_scaled(length, place) for length in _ONE_SM_LENGTHS]
    spec = shape.spec(kind, place.arch)
    workloads = [shape._replace(lengths=((n, n),), heads=(1, 1)) for n in lengths]
    runs, exacts = zip(*(_on_few_sms(place, each, kind) for each in workloads), strict=True)

    def measure() -> Figures:
        # Nowhere else does a CTA take so many tiles in a row.
        judge(workloads[-1], runs[-1](), exacts[-1])
        seconds = median_seconds(runs, place.device, rehearsal=place.toy)
        figures = {"config": spec.config._asdict(), "lengths": lengths, "seconds": seconds}
        return figures if place.toy else figures | instruments.under_load(runs[-1], seconds[-1], place.device)

    return measure


def launches(place: Place, workload: Workload, kind: Pass) -> Callable[[], Figures]:
    """The time of each kernel in a pass, the small ones round the main one included."""
    run = _ours(place, workload, kind)
    instruments.kernel_times(run, place.device)  # the profiler is slow to start
    return lambda: {"microseconds": instruments.kernel_times(run, place.device)}


def counters(place: Place, name: str) -> Callable[[], Figures]:
    """Nsight Compute's summary of a timed pass. It replays each kernel many times, which is no hang."""
    if place.emulated:
        raise NotImplementedError("it needs a GPU")
    rows = instruments.nsight(
        [sys.executable, "-c", _PROFILED, json.dumps([sys.path, place, name], default=str)]
    )
    return lambda: {"metrics": rows}


def run_once(fields: list[str], name: str) -> None:
    place = Place._make(fields)
    with place.running():
        _ours(place, *shapes.passes(place.toy)[name])()
        place.wait()


def _ours(place: Place, workload: Workload, kind: Pass) -> Callable[[], object]:
    operands = workload.operands(place.device)
    return operands.ours(kind, operands.exact("forward"))


def _on_few_sms(place: Place, workload: Workload, kind: Pass) -> tuple[Run, Results]:
    """The pass, and its exact results."""
    operands = workload.operands(place.device)
    problem, target = operands.problem(), targets.target_of(operands.q)
    assert target is not None
    spec = workload.spec(kind, place.arch)
    route = Route(target._replace(sm_count=spec.config.ctas), spec)
    exact = operands.exact(kind)
    if kind == "forward":
        return lambda: {"out": launch.forward(problem, route)[0]}, exact
    given = exact["out"].to(workload.dtype), exact["lse"], operands.d_out, None
    return lambda: dict(zip(GRADIENTS, launch.backward(problem, route, *given)[:3], strict=False)), exact


def _rate(place: Place, run: Callable[[], object], name: str, amount: float) -> Figures:
    (seconds,) = median_seconds([run], place.device, rehearsal=place.toy)
    figures = {name: amount / seconds / 1e12}
    return figures if place.toy else figures | instruments.under_load(run, seconds, place.device)


def _scaled(size: int, place: Place, power: int = 1) -> int:
    return size // int(_TOY_FACTOR**power) if place.toy else size
