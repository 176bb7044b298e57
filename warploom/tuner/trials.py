"""One candidate's trial: compile it, check its results, and time or model it. It runs in a child process."""

from contextlib import nullcontext
from typing import Any, NamedTuple

import torch

import warploom
from warploom.core import signature
from warploom.harness.judge import Wrong, judge
from warploom.harness.stopwatch import median_seconds
from warploom.harness.workload import Workload
from warploom.interface import targets
from warploom.kernels.spec import KernelSpec
from warploom.native import cubin
from warploom.timing.call import seconds
from warploom.timing.chips import CHIPS, GPUS

_NARROW_WINDOW, _WIDE_WINDOW = 127, 4095


class Outcome(NamedTuple):
    tflops: float = 0.0
    rejected: str = ""  # why, if it is


def workload_for(spec: KernelSpec, batch: int, len_q: int, len_k: int, heads: tuple[int, int]) -> Workload:
    """A call that gets the spec's kind of kernel. Its sizes can still ask for another variant."""
    left = None if spec.mask != "window" else _NARROW_WINDOW if spec.short else _WIDE_WINDOW
    options: dict[str, Any] = {
        "causal": spec.mask != "full",
        "window_size": (left, None),
        "softcap": 30.0 * spec.softcap,
        "precise": spec.precise,
    }
    if spec.prescale:
        options["softmax_scale"] = -(spec.qk_dim**-0.5)
    return Workload(
        ((len_q, len_k),) * batch,
        heads,
        (spec.qk_dim, spec.v_dim),
        options,
        packed=spec.ragged,
        alibi=spec.alibi,
        deterministic=spec.deterministic,
    )


def kernel_of(spec: KernelSpec, workload: Workload) -> KernelSpec:
    """The one that the workload launches, in the spec's pass and with its config."""
    return workload.spec(spec.pass_, spec.arch, spec.config)


def try_candidate(spec: KernelSpec, call: Workload, device: str, gpu: str = "") -> Outcome:
    """A kernel is checked before it is timed. On the CPU, that is emulated, and `gpu`'s time is modelled."""
    kernel = kernel_of(spec, call)
    code = targets.compiled(kernel).cubin
    if spilled := max(each.stack_bytes for each in cubin.resources(code).values()):
        return Outcome(rejected=f"spills {spilled} bytes")
    try:
        _judge(kernel, small_call(kernel), device)
    except Wrong as error:
        return Outcome(rejected=f"is wrong: {error}")
    time = _modelled(kernel, call, gpu) if device == "cpu" else _measured(kernel, call, device)
    return Outcome(call.flops(spec.pass_) / time / 1e12)


def small_call(kernel: KernelSpec) -> Workload:
    """One that gets this very kernel, with whole and partial tiles."""
    tile_q, tile_k = kernel.positions, kernel.config.tile_k
    batch, len_q, len_k = 1, tile_q + 9, tile_q + (2 * tile_k if kernel.kind == "forward" else tile_k + 9)
    if kernel.short and kernel.mask != "window":
        batch, len_q, len_k = signature.SHORT_BATCH, 9, signature.SHORT_ROWS - 7
    workload = workload_for(kernel, batch, len_q if kernel.bottom_right else len_k, len_k, (kernel.pack, 1))
    assert kernel_of(kernel, workload) == kernel
    return workload


def _judge(spec: KernelSpec, workload: Workload, device: str) -> None:
    operands = workload.operands(device)
    exact = operands.exact(spec.pass_, torch.float64)
    with warploom.emulate(spec.arch) if device == "cpu" else nullcontext():
        results = operands.ours(spec.pass_, exact, spec.config)()
    judge(workload, results, exact)


def _modelled(spec: KernelSpec, call: Workload, gpu: str) -> float:
    from warploom.harness import modelled  # it loads the DSL, which a GPU with a bundle can do without

    chip = GPUS.get(gpu, CHIPS[spec.arch])
    return seconds(modelled.stages(call, spec.pass_, chip, config=spec.config), chip)


def _measured(spec: KernelSpec, call: Workload, device: str) -> float:
    (time,) = median_seconds([call.operands(device).ours(spec.pass_, config=spec.config)], device)
    return time
