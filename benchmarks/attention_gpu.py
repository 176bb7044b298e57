"""Time both passes on a GPU, beside torch's SDPA with the backend that torch picks.

With `--emulate` it runs one tiny shape of each kind on the CPU. That only tests this script.
"""

import argparse
import itertools
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import warploom

TOKENS, WIDTH = 16384, 2048  # in a batch, and of all heads together
LENGTHS = (1024, 4096, 16384)
MOST_DIFFERENCE = 0.02  # from SDPA, as a relative L2 error: a wrong result is not worth timing
BACKWARD_COST = 2.5  # five products to the forward's two


def ours(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    return warploom.flash_attn_func(q, k, v, causal=causal)


def sdpa(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    operands = (x.transpose(1, 2) for x in (q, k, v))
    return scaled_dot_product_attention(*operands, is_causal=causal).transpose(1, 2)


def seconds(call: Callable[[], object], on_gpu: bool) -> float:
    """The median of five batches of calls, after one batch to warm up."""

    def batch(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            call()
        if on_gpu:
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / count

    return statistics.median([batch(10) for _ in range(6)][1:]) if on_gpu else batch(1)


def measure(
    attend: Callable[..., Tensor], tensors: list[Tensor], causal: bool
) -> tuple[list[Tensor], list[float]]:
    *inputs, d_out = tensors
    out = attend(*inputs, causal)

    def backward() -> tuple[Tensor, ...]:
        return torch.autograd.grad(out, inputs, d_out, retain_graph=True)

    times = [seconds(call, out.is_cuda) for call in (lambda: attend(*inputs, causal), backward)]
    return [out.detach().float(), *(x.float() for x in backward())], times


def compare(shape: tuple[int, int, int, int], mask: str, device: str) -> dict[str, object]:
    batch, length, heads, dim = shape
    tensors = [torch.randn(shape, dtype=torch.bfloat16, device=device, requires_grad=n < 3) for n in range(4)]
    (mine, my_times), (theirs, their_times) = (measure(f, tensors, mask == "causal") for f in (ours, sdpa))
    difference = (
        torch.stack([(a - b).norm() / b.norm() for a, b in zip(mine, theirs, strict=True)]).max().item()
    )
    flops = 4 * batch * heads * length**2 * dim / (2 if mask == "causal" else 1)
    rates = [
        flops * cost / t[n] / 1e12
        for n, cost in enumerate((1, BACKWARD_COST))
        for t in (my_times, their_times)
    ]
    print(
        f"{dim:>4}{mask:>8}{length:>8}" + "".join(f"{rate:>10.3g}" for rate in rates) + f"{difference:>12.2%}"
    )
    return {
        "shape": shape,
        "mask": mask,
        "seconds": my_times,
        "sdpa_seconds": their_times,
        "difference": difference,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dims", nargs="+", type=int, default=[64, 128])
    parser.add_argument("--masks", nargs="+", choices=["full", "causal"], default=["full", "causal"])
    parser.add_argument("--json", type=Path, help="write the times here too")
    parser.add_argument("--emulate", metavar="ARCH")
    arguments = parser.parse_args()
    if not (arguments.emulate or torch.cuda.is_available()):
        parser.error("there is no GPU: pass --emulate to try the script without one")
    os.environ["WARPLOOM_STRICT"] = "1"
    device = "cpu" if arguments.emulate else "cuda"
    name = f"emulated {arguments.emulate}" if arguments.emulate else torch.cuda.get_device_name()

    print(
        f"{name}: TFLOP/s in bf16\n dim    mask  length   forward      SDPA  backward      SDPA  difference"
    )
    rows, lengths = [], (64,) if arguments.emulate else LENGTHS
    with warploom.emulate(arguments.emulate) if arguments.emulate else nullcontext():
        for dim, mask, length in itertools.product(arguments.dims, arguments.masks, lengths):
            batch, heads = (1, 1) if arguments.emulate else (TOKENS // length, WIDTH // dim)
            rows.append(compare((batch, length, heads, dim), mask, device))
            if arguments.json:  # after each row, in case the next one hangs
                arguments.json.write_text(json.dumps({"device": name, "rows": rows}, indent=1))
    return int(not all(row["difference"] < MOST_DIFFERENCE for row in rows))


if __name__ == "__main__":
    sys.exit(main())
