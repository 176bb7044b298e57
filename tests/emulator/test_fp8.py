"""The FP8 MMAs, on published kernels. test_against_cute.py has the layout of an operand in registers."""

import numpy as np
import pytest
import torch

from benchmarks import emulated_fa4
from tests import oracle
from tests.dropin.inputs import normal, run_python
from warploom.emulator.instructions import wgmma

FP8 = torch.float8_e4m3fn


@pytest.mark.wide
@pytest.mark.parametrize("dim", [64, 128])
def test_flash_attention_4_on_blackwell(dim):
    q, k, v = normal((1, 150, 1, dim), (1, 300, 1, dim), (1, 300, 1, dim), dtype=FP8)
    (result,) = emulated_fa4.call("sm100", [{"q": q, "k": k, "v": v, "causal": True}])
    assert "kind::f8f6f4" in result["launches"][0]["ptx"]
    assert oracle.relative_error(result["out"], oracle.attention(q, k, v, causal=True)[0]) < 0.04


@pytest.mark.wide
def test_quacks_gemm_on_hopper(tmp_path):
    a, b = normal((130, 256), (136, 256), dtype=FP8)
    torch.save((a, b), tmp_path / "exchange.pt")
    run_python("-m", "tests.peers.quack_gemm", tmp_path / "exchange.pt")
    product, ptx = torch.load(tmp_path / "exchange.pt")
    assert "k32.f32.e4m3.e4m3" in ptx
    assert oracle.relative_error(product, a.double() @ b.double().T) < 2**-10


def test_hopper_drops_products_14_bits_below_the_accumulator():
    ones = np.ones((1, 32), np.float32)
    sums = [
        wgmma._narrow_sum(ones, ones, np.full((1, 1), 2.0**power, np.float32)).item() for power in (13, 14)
    ]
    assert sums == [2**13 + 32, 2**14]
