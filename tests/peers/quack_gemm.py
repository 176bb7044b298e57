"""quack's Hopper GEMM on the emulator: replaces the (a, b) in a file by a @ b.T and the kernel's PTX."""

import os
import sys
from pathlib import Path

import torch

from benchmarks.emulated_fa4 import Emulated
from warploom.emulator import Device
from warploom.harness.dsl_host import aligned

if __name__ == "__main__":
    path = Path(sys.argv[1])
    os.environ.update(QUACK_ARCH="90", QUACK_CACHE_ENABLED="0")
    host = Emulated("sm90", path.parent)
    from quack.gemm import gemm

    a, b = (aligned(x[None]) for x in torch.load(path))
    product = torch.empty(1, a.shape[1], b.shape[1], dtype=torch.float32)
    host.device = Device("sm90", allow_warnings=True)
    gemm(a, b, product, None, None, tile_M=128, tile_N=128, cluster_M=1, cluster_N=1, persistent=False)
    torch.save((product[0], host.device.launches[0].ptx), path)
