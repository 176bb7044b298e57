"""One candidate's trial: compile it, check its results, and time or model it. It runs in a child process."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import warploom
from warploom.core.arguments import make_problem
from warploom.emulator.launch import Launch
from warploom.harness.stopwatch import gpu_seconds
from warploom.interface import dispatch, targets
from warploom.kernels.spec import KernelSpec
from warploom.native import cubin
from warploom.timing import attention
from warploom.timing.attention import Shape
from warploom.timing.chips import CHIPS

_BUDGET = 0.007  # relative L2 error of bf16 against float64
_TIMED_TOKENS, _TIMED_WIDTH = 32768, 2048


class Outcome(NamedTuple):
    tflops: float = 0.0
    rejected: str = ""  # why, if it is


class Operands(NamedTuple):
    tensors: list[Tensor]  # q, k and v
    options: dict[str, Any]

    @staticmethod
    def of(
        spec: KernelSpec,
        shape: Shape,
        batch: int,
        len_q: int,
        len_k: int,
        heads: int = 1,
        device: str = "cpu",
    ) -> "Operands":
        """A call that gets the spec's kind of kernel."""
        generator = torch.Generator(device).manual_seed(0)
        tensors = [
            torch.randn(batch, length, heads, dim, generator=generator, device=device, dtype=torch.bfloat16)
            for length, dim in ((len_q, spec.qk_dim), (len_k, spec.qk_dim), (len_k, spec.v_dim))
        ]
        options: dict[str, Any] = {
            "causal": shape.causal,
            "window_size": (shape.left, None),
            "softcap": 30.0 * spec.softcap,
        }
        if spec.alibi:
            options["alibi_slopes"] = torch.full((heads,), 2**-8, device=device)
        if spec.prescale:
            options["softmax_scale"] = -(spec.qk_dim**-0.5)
        if spec.ragged:
            tensors = [x.flatten(0, 1) for x in tensors]
            for name, length in ("cu_seqlens_q", len_q), ("cu_seqlens_k", len_k):
                options[name] = torch.arange(batch + 1, dtype=torch.int32, device=device) * length
        return Operands(tensors, {**options, "precise": spec.precise})

    def kernel(self, spec: KernelSpec) -> KernelSpec:
        """The one that `prepare` launches. It can differ from the spec, by the call's lengths and batch."""
        problem = make_problem(*self.tensors, **self.options, config=(spec.config, spec.config))
        return dispatch.spec_for(spec.kind, problem, spec.arch, spec.deterministic)

    def prepare(self, spec: KernelSpec) -> Callable[[], Any]:
        """The spec's pass, with its config. It returns the output, or else the gradients."""
        options: dict[str, Any] = {"cu_seqlens_q": None, "cu_seqlens_k": None, **self.options}
        if spec.kind == "forward":
            return lambda: [warploom.flash_attn_varlen_func(*self.tensors, **options, config=spec.config)]
        q, k, v = leaves = [x.detach().requires_grad_() for x in self.tensors]
        out = warploom.flash_attn_varlen_func(
            q, k, v, **options, deterministic=spec.deterministic, config=(None, spec.config)
        )
        d_out = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(out)
        return lambda: torch.autograd.grad(out, leaves, d_out, retain_graph=True)


def traced(spec: KernelSpec, operands: Operands) -> list[Launch]:
    """The launches of the spec's pass, on one cluster."""
    (q, k, v), options = operands
    if spec.kind == "backward" and not spec.precise:  # the reference path is a far quicker forward
        out, lse = warploom.flash_attn_forward(q, k, v, **options)
    with warploom.emulate(spec.arch, schedule="early", sm_count=1, trace=True) as device:
        if spec.kind == "backward" and not spec.precise:
            config = None, spec.config
            warploom.flash_attn_backward(
                out, q, k, v, out, lse, deterministic=spec.deterministic, config=config, **options
            )
        else:
            run = operands.prepare(spec)
            device.launches.clear()
            run()
    return device.launches


class _Rejected(Exception):
    """The candidate spills or is wrong."""


def try_candidate(spec: KernelSpec, shape: Shape, device: str) -> Outcome:
    """On the CPU, the check is emulated and the time is modelled. A kernel is checked before it is timed."""
    check = cache(partial(_check, shape=shape, device=device))

    def checked(batch: int, len_q: int, len_k: int, heads: int = 1) -> Operands:
        operands = Operands.of(spec, shape, batch, len_q, len_k, heads, device)
        check(operands.kernel(spec))
        return operands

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
    if not (error := _error(kernel, small_call(kernel, shape, device), device)) < _BUDGET:
        raise _Rejected(f"is wrong by {error:.2%}")


def small_call(kernel: KernelSpec, shape: Shape, device: str = "cpu") -> Operands:
    """Operands that get this very kernel, with whole and partial tiles."""
    tile_q, tile_k = kernel.config[:2]
    batch, len_q, len_k = 1, tile_q + 9, tile_q + (2 * tile_k if kernel.kind == "forward" else tile_k + 9)
    if kernel.short and kernel.mask != "window":
        batch, len_q, len_k = dispatch.SHORT_BATCH, 9, dispatch.SHORT_ROWS - 7
    operands = Operands.of(
        kernel, shape, batch, len_q if kernel.bottom_right else len_k, len_k, device=device
    )
    assert operands.kernel(kernel) == kernel
    return operands


def _error(spec: KernelSpec, operands: Operands, device: str) -> float:
    with warploom.emulate(spec.arch) if device == "cpu" else nullcontext():
        actual = operands.prepare(spec)()
    options = {name: x.cpu() if isinstance(x, Tensor) else x for name, x in operands.options.items()}
    expected = Operands([x.cpu().double() for x in operands.tensors], options).prepare(spec)()
    errors = [(x.cpu().double() - y).norm() / y.norm() for x, y in zip(actual, expected, strict=True)]
    return float(torch.stack(errors).max())


def _modelled(spec: KernelSpec, shape: Shape, operands: Callable[..., Operands]) -> float:
    def probe(batch: int, len_q: int, len_k: int) -> list[Launch]:
        return traced(spec, operands(batch, len_q, len_k))

    return attention.seconds(probe, shape, *spec.config[:2], CHIPS[spec.arch])


def _measured(spec: KernelSpec, shape: Shape, operands: Callable[..., Operands], device: str) -> float:
    batch, heads = max(_TIMED_TOKENS // shape.length, 1), _TIMED_WIDTH // spec.qk_dim
    with torch.cuda.device(device):
        run = operands(batch, shape.length, shape.length, heads).prepare(spec)
        return gpu_seconds([run])[0] / (batch * heads)
