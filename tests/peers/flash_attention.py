"""FlashAttention-4 on the emulator. `call` is for tests; the rest runs in the process that it starts."""

import os
import subprocess
import sys
import tempfile
import time
import types
import warnings
from pathlib import Path
from unittest import mock

import torch

ROOT = Path(__file__).parents[2]
GPU_ALIGNMENT = 512


def call(arch, cases):
    """Run each case, a dict of `run_case`'s arguments, and return their results."""
    with tempfile.TemporaryDirectory() as folder:
        exchange = Path(folder, "exchange.pt")
        torch.save(cases, exchange)
        command = [sys.executable, "-m", "tests.peers.flash_attention", arch, str(exchange)]
        child = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
        assert child.returncode == 0, child.stderr[-4000:]
        return torch.load(exchange)


def aligned(tensor):
    """A copy that is aligned like a GPU's allocation. The CPU's allocator gives 64 bytes."""
    size = tensor.untyped_storage().nbytes() // tensor.itemsize
    buffer = tensor.new_empty(size + GPU_ALIGNMENT)
    skip = -buffer.data_ptr() % GPU_ALIGNMENT // tensor.itemsize
    return buffer.as_strided(tensor.shape, tensor.stride(), skip).detach().copy_(tensor)


def _aligning(factory):
    return lambda *args, **kwargs: aligned(factory(*args, **kwargs))


class Host:
    """Makes the library believe in a GPU, and sends what it compiles to the current emulated device."""

    def __init__(self, arch, folder, sm_count=2):
        os.environ["FLASH_ATTENTION_ARCH"] = arch.replace("sm", "sm_")
        os.environ["CUTE_DSL_ARCH"] = arch.replace("sm", "sm_") + "a"
        os.environ["FLASH_ATTENTION_NUM_SMS"] = str(sm_count)
        import cutlass
        from cutlass import cute

        from warploom.emulator.runtime import as_device_tensor

        self.arch, self.folder, self.sm_count, self.device = arch, Path(folder), sm_count, None
        self.seconds = self.compile_seconds = 0.0
        self._compile, from_dlpack = cute.compile, cute.runtime.from_dlpack
        cute.compile = self.compile
        cute.runtime.from_dlpack = lambda x, *args, **kwargs: from_dlpack(
            as_device_tensor(x)[0], *args, **kwargs
        )
        cutlass.utils.HardwareInfo = lambda *_, **__: types.SimpleNamespace(
            get_max_active_clusters=lambda cluster_size, **_: self.sm_count // cluster_size,
            get_device_multiprocessor_count=lambda: self.sm_count,
        )
        torch.Tensor.is_cuda = property(lambda _: True)
        for name in ("empty", "empty_like", "zeros", "zeros_like"):
            setattr(torch, name, _aligning(getattr(torch, name)))

    def compile(self, *args, options="", **kwargs):
        from warploom.native.binary import ENTRY, Binary

        keep = f"--keep-ptx --keep-cubin --generate-line-info --dump-dir {self.folder}"
        start = time.process_time()
        compiled = self._compile(*args, options=f"{options} {keep}", **kwargs)
        compiled.export_to_c(str(self.folder / "host.o"), ENTRY)
        self.compile_seconds += time.process_time() - start
        binary = Binary((self.folder / "host.o").read_bytes(), compiled.__ptx__, compiled.__cubin__)

        def emulated(*arguments):
            start = time.process_time()
            self.device.call(binary, *arguments)
            self.seconds += time.process_time() - start

        return emulated

    def run_case(self, q, k, v, d_out=None, schedule="random", **options):
        from flash_attn.cute import flash_attn_func, flash_attn_varlen_func

        from warploom.emulator import Device, matrix

        self.device = Device(self.arch, schedule=schedule, sm_count=self.sm_count, allow_warnings=True)
        self.seconds = 0.0
        inputs = [aligned(x).requires_grad_(d_out is not None) for x in (q, k, v)]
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


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    path = Path(sys.argv[2])
    host = Host(sys.argv[1], path.parent)
    torch.save([host.run_case(**case) for case in torch.load(path)], path)
