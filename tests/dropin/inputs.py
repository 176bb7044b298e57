"""What these tests share. Their kernels are all bf16 with dim 64, so that few are compiled."""

import os
import subprocess
import sys
from pathlib import Path

import torch

from tests import oracle

ROOT = Path(__file__).parents[2]
OUT_BUDGET, GRADIENT_BUDGET = 0.005, 0.006  # of bf16, as relative L2 errors


def normal(*shapes, dtype=torch.float64, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def leaves(*tensors):
    return [x.detach().requires_grad_() for x in tensors]


def assert_within(budget, actual, expected):
    for one, other in zip(actual, expected, strict=True):
        assert one.shape == other.shape
        assert oracle.relative_error(one, other.detach().cpu().double()) < budget


def start_python(*arguments, **environment):
    variables = {**os.environ, "OMP_NUM_THREADS": "1", **{k: str(v) for k, v in environment.items()}}
    command, pipe = [sys.executable, *map(str, arguments)], subprocess.PIPE
    return subprocess.Popen(command, cwd=ROOT, env=variables, stdout=pipe, stderr=pipe, text=True)


def finish(process, seconds=900):
    try:
        output, errors = process.communicate(timeout=seconds)
    finally:
        process.kill()
    assert process.returncode == 0, (output + errors)[-4000:]
    return output


def run_python(*arguments, **environment):
    return finish(start_python(*arguments, **environment))
