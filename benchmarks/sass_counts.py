"""Counts what ptxas makes of the kernels: spills, and instructions for each score. Needs no GPU."""

import argparse

import torch

from warploom.core.arguments import make_problem
from warploom.interface import dispatch, targets
from warploom.native import cubin, sass

OFFSETS = torch.tensor([0, 1], dtype=torch.int32)
PACKED = {"cu_seqlens_q": OFFSETS, "cu_seqlens_k": OFFSETS}
CALLS = {
    "128, full": (128, 128, {}),
    "128, causal": (128, 128, {"causal": True}),
    "128, causal, packed": (128, 128, {"causal": True, **PACKED}),
    "128, causal, softcap": (128, 128, {"causal": True, "softcap": 30.0}),
    "64, causal": (64, 64, {"causal": True}),
    "64, window, packed": (64, 64, {"window_size": (9, 0), **PACKED}),
    "192/128, causal": (192, 128, {"causal": True}),
    "256, causal": (256, 256, {"causal": True}),
}


def report(arch: str, label: str) -> None:
    dim, v_dim, options = CALLS[label]
    rows = (1, 1) if "cu_seqlens_q" in options else (1, 1, 1)
    problem = make_problem(*(torch.zeros(*rows, d).bfloat16() for d in (dim, dim, v_dim)), **options)
    for kind in "forward", "backward":
        code = targets.compiled(dispatch.spec_for(kind, problem, arch)).cubin
        interior, *_, edge = sass.softmax_loops(code)
        loops = (f"{loop.size}/{loop.scores} = {loop.size / loop.scores:4.1f}" for loop in (interior, edge))
        spilled = max(each.stack_bytes for each in cubin.resources(code).values())
        print(f"{label:22} {kind:9} interior {next(loops)}   edge {next(loops)}   {spilled} bytes spilled")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", choices=targets.ARCHITECTURES, default=targets.ARCHITECTURES[0])
    arch = parser.parse_args().arch
    for label in CALLS:
        report(arch, label)


if __name__ == "__main__":
    main()
