"""The reference path on a CPU: its time beside torch's SDPA, and its memory at 32k tokens (Linux)."""

import re
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from cpu_timing import best_times, describe_machine
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import warploom

HEADS, DIM = 8, 64
TIME_LIMIT, MEMORY_LIMIT = 1.2, 1e9


def operands(*rows: int, dtype: torch.dtype = torch.bfloat16) -> list[Tensor]:
    return [torch.randn(*rows, HEADS, DIM, dtype=dtype, requires_grad=True) for _ in range(3)]


def torch_causal(*qkv: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in qkv)
    return scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)


def run(attention: Callable[..., Tensor], qkv: list[Tensor], backward: bool) -> list[Tensor]:
    with torch.set_grad_enabled(backward):
        out = attention(*qkv)
    return [out, *torch.autograd.grad(out, qkv, qkv[0])] if backward else [out]


def resident_bytes(field: str) -> int:
    match = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert match
    return 1024 * int(match[1])


def report_memory(backward: bool) -> bool:
    qkv = operands(1, 32768)
    windowed = partial(warploom.flash_attn_func, causal=True, window_size=(1024, 0))
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = resident_bytes("VmRSS"), time.perf_counter()
    results = run(windowed, qkv, backward)
    seconds = time.perf_counter() - start
    extra = resident_bytes("VmHWM") - before - sum(x.nbytes for x in results)
    print(f"  {'both passes' if backward else 'forward':12} {extra / 1e6:5.0f} MB  {seconds:5.2f} s")
    return extra < MEMORY_LIMIT


def report_time(dtype: torch.dtype, length: int, backward: bool) -> bool:
    qkv = operands(1, length, dtype=dtype)
    contenders = {"ours": partial(warploom.flash_attn_func, causal=True), "torch": torch_causal}
    calls = {name: partial(run, attention, qkv, backward) for name, attention in contenders.items()}
    ours, theirs = best_times(calls, rounds=max(5, 2**14 // length)).values()
    label = f"{dtype!s:15} {length:5} {'both passes' if backward else 'forward':12}"
    print(f"  {label} {ours * 1e3:8.2f} ms  SDPA {theirs * 1e3:8.2f} ms  ratio {ours / theirs:.2f}")
    return ours <= TIME_LIMIT * theirs


def report_tiny_sequences() -> None:
    offsets = torch.arange(70_001, dtype=torch.int32)
    packed = partial(warploom.flash_attn_varlen_func, cu_seqlens_q=offsets, cu_seqlens_k=offsets)
    (seconds,) = best_times({"packed": partial(run, packed, operands(70_000), False)}, rounds=2).values()
    print(f"70,000 packed sequences of length 1, forward: {seconds:.2f} s")


def main() -> None:
    print(f"{describe_machine()}; {HEADS} heads of dim {DIM}")
    # Memory comes first: later, the allocator would hold freed pages that hide new use.
    print("32,768 tokens, window 1,024, bf16: peak memory beyond inputs and results")
    met = [report_memory(backward) for backward in (False, True)]
    print("Causal, batch 1")
    for dtype in (torch.bfloat16, torch.float32):
        met += [report_time(dtype, n, backward) for n in (256, 1024, 4096) for backward in (False, True)]
    report_tiny_sequences()
    if not all(met):
        raise SystemExit(f"over a limit: {TIME_LIMIT} times SDPA's time, or {MEMORY_LIMIT / 1e9:.0f} GB")


if __name__ == "__main__":
    main()
