"""One candidate's trial: compile it, check its results, and time or model it. It runs in a child process."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from typing import Any, NamedTuple

import torch

import warploom
from warploom.emulator.launch import Launch
from warploom.harness.judge import Wrong, judge
from warploom.harness.stopwatch import median_seconds
from warploom.harness.workload import Workload
from warploom.interface import signature, targets
from warploom.kernels.spec import KernelSpec
from warploom.native import cubin
from warploom.timing import attention
from warploom.timing.attention import Shape
from warploom.timing.chips import CHIPS

_TIMED_TOKENS, _TIMED_WIDTH = 32768, 2048


class Outcome(NamedTuple):
    tflops: float = 0.0
    rejected: str = ""  # why, if it is


def workload_for(
    spec: KernelSpec, shape: Shape, batch: int, len_q: int, len_k: int, heads: int = 1
) -> Workload:
    """A call that gets the spec's kind of kernel. Its lengths and batch can still ask for another variant."""
    options: dict[str, Any] = {
        "causal": shape.causal,
        "window_size": (shape.left, None),
        "softcap": 30.0 * spec.softcap,
        "precise": spec.precise,
    }
    if spec.prescale:
        options["softmax_scale"] = -(spec.qk_dim**-0.5)
    return Workload(
        ((len_q, len_k),) * batch,
        (heads, heads),
        (spec.qk_dim, spec.v_dim),
        options,
        packed=spec.ragged,
        alibi=spec.alibi,
        deterministic=spec.deterministic,
    )


def kernel_of(spec: KernelSpec, workload: Workload) -> KernelSpec:
    """The one that the workload launches, in the spec's pass and with its config."""
    return workload.spec(spec.kind, spec.arch, spec.config)


def traced(spec: KernelSpec, workload: Workload) -> list[Launch]:
    """The launches of the spec's pass, on one cluster."""
    with warploom.emulate(spec.arch, schedule="early", sm_count=1, trace=True) as device:
        run = workload.operands("cpu").ours(spec.kind, config=spec.config)
        device.launches.clear()  # a precise backward has run its forward
        run()
    return device.launches


class _Rejected(Exception):
    """The candidate spills or is wrong."""


def try_candidate(spec: KernelSpec, shape: Shape, device: str) -> Outcome:
    """On the CPU, the check is emulated and the time is modelled. A kernel is checked before it is timed."""
    check = cache(partial(_check, shape=shape, device=device))

    def checked(batch: int, len_q: int, len_k: int, heads: int = 1) -> Workload:
        workload = workload_for(spec, shape, batch, len_q, len_k, heads)
        check(kernel_of(spec, workload))
        return workload

    try:
        seconds = (
            _modelled(spec, shape, checked) if device == "cpu" else _measured(spec, shape, checked, device)
        )
    except _Rejected as reason:
        return Outcome(rejected=str(reason))
    return Outcome(shape.useful_flops(spec.qk_dim, spec.v_dim) / seconds / 1e12)


def _check(kernel: KernelSpec, shape: Shape, device: str) -> None:
    code = targets.compiled(kernel).cubin
    if spilled := max(each.stack_bytes for each in cubin.resources(code).values()):
        raise _Rejected(f"spills {spilled} bytes")
    try:
        _judge(kernel, small_call(kernel, shape), device)
    except Wrong as error:
        raise _Rejected(f"is wrong: {error}") from error


def small_call(kernel: KernelSpec, shape: Shape) -> Workload:
    """One that gets this very kernel, with whole and partial tiles."""
    tile_q, tile_k = kernel.config[:2]
    batch, len_q, len_k = 1, tile_q + 9, tile_q + (2 * tile_k if kernel.kind == "forward" else tile_k + 9)
    if kernel.short and kernel.mask != "window":
        batch, len_q, len_k = signature.SHORT_BATCH, 9, signature.SHORT_ROWS - 7
    workload = workload_for(kernel, shape, batch, len_q if kernel.bottom_right else len_k, len_k)
    assert kernel_of(kernel, workload) == kernel
    return workload


def _judge(spec: KernelSpec, workload: Workload, device: str) -> None:
    operands = workload.operands(device)
    exact = operands.exact(spec.kind, torch.float64)
    with warploom.emulate(spec.arch) if device == "cpu" else nullcontext():
        results = operands.ours(spec.kind, exact, spec.config)()
    judge(workload, results, exact)


def _modelled(spec: KernelSpec, shape: Shape, checked: Callable[..., Workload]) -> float:
    def probe(batch: int, len_q: int, len_k: int) -> list[Launch]:
        return traced(spec, checked(batch, len_q, len_k))

    return attention.seconds(probe, shape, *spec.config[:2], CHIPS[spec.arch])


def _measured(spec: KernelSpec, shape: Shape, checked: Callable[..., Workload], device: str) -> float:
    batch, heads = max(_TIMED_TOKENS // shape.length, 1), _TIMED_WIDTH // spec.qk_dim
    operands = checked(batch, shape.length, shape.length, heads).operands(device)
    (seconds,) = median_seconds([operands.ours(spec.kind, config=spec.config)], device)
    return seconds / (batch * heads)
