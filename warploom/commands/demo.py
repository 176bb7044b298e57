"""Run two attention calls through the kernels, on a GPU or emulated, and compare them with float64."""

import argparse
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from rich.console import Console
from torch import Tensor

import warploom
from warploom.interface import targets

_CPU = torch.device("cpu")
_DIM = 128
# Relative L2 error in bf16.
_BUDGETS = {"out": 0.005, "dq": 0.006, "dk": 0.006, "dv": 0.006}


class Example(NamedTuple):
    title: str
    tensors: list[Tensor]  # q, k, v and the output's gradient
    offsets: Tensor | None = None
    deterministic: bool = False

    def attend(self, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
        *operands, d_out = (x.to(device, dtype, copy=True) for x in self.tensors)
        q, k, v = (x.requires_grad_() for x in operands)
        options: dict[str, Any] = {"causal": True, "deterministic": self.deterministic}
        if self.offsets is None:
            out = warploom.flash_attn_func(q, k, v, **options)
        else:
            offsets = self.offsets.to(device)
            out = warploom.flash_attn_varlen_func(q, k, v, offsets, offsets, **options)
        results = out, *torch.autograd.grad(out, operands, d_out)
        return {name: x.detach().cpu().double() for name, x in zip(_BUDGETS, results, strict=True)}

    def kernels(self) -> tuple[str | None, str | None]:
        q, k, v, _ = self.tensors
        lengths: dict[str, Any] = {"cu_seqlens_q": self.offsets, "cu_seqlens_k": self.offsets}
        chosen = warploom.explain(q, k, v, causal=True, deterministic=self.deterministic, **lengths)
        return chosen.kernel, chosen.backward_kernel


def run(arguments: argparse.Namespace) -> int:
    console, passed = Console(highlight=False, soft_wrap=True), True
    for arch, device in _places(arguments.emulate):
        where = "emulated on the CPU" if device == _CPU else torch.cuda.get_device_name(device)
        console.print(f"[bold]{arch}[/], {where}")
        for example in _examples():
            console.print(f"\n  [bold]{example.title}[/]")
            with console.status("compiling and running"):
                passed &= _show(console, example, arch, device)
        console.print()
    console.print(
        "[green]All results are within budget.[/]" if passed else "[red]A result is over budget.[/]"
    )
    return 0 if passed else 1


def _places(emulate: str | None) -> Iterator[tuple[str, torch.device]]:
    if emulate is None and torch.cuda.is_available():
        probe = torch.zeros(1, device="cuda")
        if target := targets.target_of(probe):
            yield target.arch, probe.device
            return
    for arch in [emulate] if emulate else targets.ARCHITECTURES:
        yield arch, _CPU


def _examples() -> Iterator[Example]:
    generator = torch.Generator().manual_seed(0)

    def tensors(rows: tuple[int, ...], heads: int, key_heads: int) -> list[Tensor]:
        counts = heads, key_heads, key_heads, heads
        return [torch.randn(*rows, count, _DIM, generator=generator).bfloat16() for count in counts]

    yield Example(f"Causal, 200 tokens, 4 query heads on 2 key heads, dim {_DIM}", tensors((1, 200), 4, 2))
    lengths = [130, 1, 0, 61]
    yield Example(
        f"Causal and deterministic, packed sequences of {lengths} tokens, 2 heads on 1, dim {_DIM}",
        tensors((sum(lengths),), 2, 1),
        warploom.complete_cumsum(torch.tensor(lengths, dtype=torch.int32)),
        deterministic=True,
    )


def _show(console: Console, example: Example, arch: str, device: torch.device) -> bool:
    # Beside a GPU too, it is the emulator that records the launches: it runs the same host code.
    with warploom.emulate(arch) as emulator:
        actual, names = example.attend(_CPU, torch.bfloat16), example.kernels()
    if device != _CPU:
        actual = example.attend(device, torch.bfloat16)
    for name, launch in zip(names, (each for each in emulator.launches if each.mma_flops), strict=True):
        console.print(
            f"    {name}\n      {launch.threads} threads, {launch.registers} registers each at launch, "
            f"{launch.dynamic_shared_bytes / 1024:.0f} KiB of shared memory"
        )
    expected = example.attend(_CPU, torch.float64)  # by the reference path
    errors = {name: float((actual[name] - x).norm() / x.norm()) for name, x in expected.items()}
    console.print("    error against float64: " + ", ".join(f"{name} {x:.2%}" for name, x in errors.items()))
    return all(error < _BUDGETS[name] for name, error in errors.items())
