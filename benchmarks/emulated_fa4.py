"""FlashAttention-4 on the emulator. Importing it patches the DSL, so `call` runs it in a new process."""

import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from warploom.harness.dsl_host import Host, align_allocations, aligned
from warploom.native.binary import Binary

ROOT = Path(__file__).parents[1]


def call(arch: str, cases: list[dict[str, Any]], change: str = "") -> list[dict[str, Any]]:
    """Run each case, a dict of `run_case`'s arguments. `change` names one of `CHANGES` to make first."""
    with tempfile.TemporaryDirectory() as folder:
        exchange = Path(folder, "exchange.pt")
        torch.save(cases, exchange)
        command = [sys.executable, "-m", "benchmarks.emulated_fa4", arch, str(exchange), change]
        child = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
        assert child.returncode == 0, child.stderr[-4000:]
        return torch.load(exchange)


class Emulated:
    """Sends what the library compiles to an emulated device."""

    def __init__(self, arch: str, folder: Path, sm_count: int = 2) -> None:
        self.arch, self.sm_count, self.device, self.seconds = arch, sm_count, None, 0.0
        Host(arch, folder, sm_count, self._call)
        align_allocations()

    def _call(self, binary: Binary, *arguments: Any) -> None:
        start = time.process_time()
        self.device.call(binary, *arguments)
        self.seconds += time.process_time() - start

    def run_case(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        d_out: Tensor | None = None,
        schedule: str = "random",
        **options: Any,
    ) -> dict[str, Any]:
        from flash_attn.cute import flash_attn_func, flash_attn_varlen_func

        from warploom.emulator import Device, matrix

        self.device = Device(self.arch, schedule=schedule, sm_count=self.sm_count, allow_warnings=True)
        self.seconds = 0.0
        inputs = [aligned(x).requires_grad_(d_out is not None) for x in (q, k, v)]
        options = {name: aligned(x) if name == "qv" else x for name, x in options.items()}
        attend = flash_attn_func if q.ndim == 4 else flash_attn_varlen_func
        with mock.patch.object(matrix, "swizzle", wraps=matrix.swizzle) as swizzle:
            out, lse = attend(*inputs, return_lse=True, **options)
            gradients = () if d_out is None else torch.autograd.grad(out, inputs, d_out)
        launches = [
            {**vars(launch), "warnings": [(each.kind, str(each)) for each in launch.warnings]}
            for launch in self.device.launches
        ]
        results = {"out": out.detach(), "lse": lse.detach(), "gradients": gradients}
        results["new_mma_swizzles"] = sorted({call.args[1] for call in swizzle.call_args_list})
        return {**results, "launches": launches, "seconds": self.seconds}


def use_amperes_forward() -> None:
    """It must not see the compiler's target, or it would store by a TMA that it has not set up."""
    os.environ["FLASH_ATTENTION_ARCH"] = "sm_80"
    from cutlass.cutlass_dsl import Arch
    from flash_attn.cute.flash_fwd import FlashAttentionForwardSm80

    FlashAttentionForwardSm80.arch = property(lambda _: Arch.sm_80, lambda *_: None)


def fence_after_waits() -> None:
    """On sm100 its MMA reads what cp.async wrote with no proxy fence, which the sanitizer refuses."""
    from cutlass import cute

    wait = cute.arch.mbarrier_wait

    def fenced(*args: Any, **kwargs: Any) -> None:
        wait(*args, **kwargs)
        cute.arch.fence_view_async_shared()

    cute.arch.mbarrier_wait = fenced


def use_one_cta_for_mla() -> None:
    os.environ["FLASH_ATTENTION_MLA_1CTA"] = "1"


CHANGES = {"ampere": use_amperes_forward, "fenced": fence_after_waits, "one CTA": use_one_cta_for_mla}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    path = Path(sys.argv[2])
    host = Emulated(sys.argv[1], path.parent)
    if sys.argv[3]:
        CHANGES[sys.argv[3]]()
    torch.save([host.run_case(**case) for case in torch.load(path)], path)
