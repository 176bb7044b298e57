"""Compiles a spec with the DSL. The entry point here fixes the arguments that the interface passes."""

import importlib
import platform
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, cute
from cutlass._mlir import ir
from cutlass.cute.runtime import make_fake_stream, make_fake_tensor

from warploom.kernels.common.call import (
    Call,
    Lengths,
    Options,
    Serving,
    by_rows,
    cache_type,
    element_type,
    out_type,
)
from warploom.kernels.common.gradients import Gradients, Scratch, blocks_per_entry
from warploom.kernels.spec import KernelSpec
from warploom.native.binary import ENTRY, Binary


def compile_spec(spec: KernelSpec, options: Sequence[str]) -> Binary:
    stream = make_fake_stream(use_tvm_ffi_env_stream=True)
    with tempfile.TemporaryDirectory() as folder:
        target = f"--gpu-arch sm_{spec.arch.removeprefix('sm')}a"
        flags = " ".join([*options, target, "--keep-ptx --keep-cubin --dump-dir", folder])
        compiled = cute.compile(_Entry(spec), stream, *_arguments(spec), options=flags)
        return export(compiled, Path(folder))


def export(compiled: Any, folder: Path) -> Binary:
    """The host code is made for any CPU of this architecture, since caches and bundles travel."""
    # What `export_to_c(host_cpu=)` does from DSL 4.9 on.
    cpu = "x86-64" if platform.machine() == "x86_64" else "generic"
    with compiled.ir_module.context:
        for function in compiled.ir_module.body.operations:
            if function.operation.name == "llvm.func":
                function.attributes["target_cpu"] = ir.StringAttr.get(cpu)
                function.attributes["target_features"] = ir.Attribute.parse("#llvm.target_features<[]>")
    compiled.export_to_c(str(folder / "host.o"), ENTRY)
    return Binary((folder / "host.o").read_bytes(), compiled.__ptx__, compiled.__cubin__)


def _tensor(dtype: Any, rank: int, align: int = 4, unit_stride: bool = True) -> Any:
    shape = tuple(cute.sym_int32() for _ in range(rank))
    strides = tuple(1 if unit_stride and axis == rank - 1 else cute.sym_int64() for axis in range(rank))
    return make_fake_tensor(dtype, shape, strides, assumed_align=align)


def _arguments(spec: KernelSpec) -> list[Any]:
    """Stand-ins for the run-time arguments, in the order that `_launch` takes them apart."""

    def operands(count: int) -> list[Any]:
        return [_tensor(element_type(spec), 4, align=16) for _ in range(count)]

    def per_row(count: int) -> list[Any]:
        return [_tensor(Float32, 3, unit_stride=False) for _ in range(count)]

    def plan(needed: bool) -> Any:
        return _tensor(Int32, 1, align=16) if needed else None

    lengths = [_tensor(Int32, 1) if spec.ragged else None for _ in range(4)]
    slopes = _tensor(Float32, 2, unit_stride=False) if spec.alibi else None
    options = [Float32(1), Float32(1), Int32(0), Int32(0), slopes, _tensor(Float32, 1)]
    precision = [*operands(1), _tensor(Float32, 4)] if spec.precise else [None, None]
    types = element_type(spec), cache_type(spec), cache_type(spec), out_type(spec)
    tensors = [*(_tensor(dtype, 4, align=16) for dtype in types), *per_row(1)]
    call = [*tensors, *lengths, *options, Int32(1), Int32(1), *precision]
    if spec.serving:
        table = _tensor(Int32, 2, unit_stride=False) if spec.page_rows else None
        descales = [_tensor(Float32, 2, unit_stride=False) if spec.fp8_cache else None for _ in range(3)]
        partials = _tensor(Float32, 5, align=16), _tensor(Float32, 4)
        return [*call, plan(True), table, *descales, Int32(1), *partials]
    if spec.kind == "forward":
        return [*call, plan(not spec.static_schedule)]
    scratch = [_tensor(Float32, 3, align=16), _tensor(Float32, 3, align=16)]
    row_sums = _tensor(Float32, 3) if spec.corrects_dq else None
    turns = _tensor(Int32, 2) if spec.deterministic else None
    return [*call, *operands(4), *per_row(2), *scratch, turns, row_sums, plan(spec.ragged), plan(True)]


def _launch(spec: KernelSpec, stream: CUstream, arguments: Sequence[Any]) -> None:
    remaining = iter(arguments)

    def take(count: int) -> list[Any]:
        return [next(remaining) for _ in range(count)]

    kernels = importlib.import_module(f"warploom.kernels.{spec.family}.{spec.kind}")
    tensors = [*map(by_rows, take(4)), *take(1)]
    call = Call._make([*tensors, Lengths(*take(2)), Lengths(*take(2)), Options(*take(6)), *take(4), None])
    if spec.precise:
        call = call._replace(residual=by_rows(call.residual))
    if spec.kind == "forward":
        (plan,) = take(1)
        kernels.launch(spec, call._replace(serving=Serving(*take(7))) if spec.serving else call, plan, stream)
    else:
        gradients = Gradients(*map(by_rows, take(4)), *take(2))
        scratch = Scratch._make([*take(4), blocks_per_entry(spec, call)])
        kernels.launch(spec, call, gradients, scratch, take(2), stream)


class _Entry:
    def __init__(self, spec: KernelSpec) -> None:
        self.spec = spec

    @cute.jit
    def __call__(self, stream: CUstream, *arguments: Any) -> None:
        _launch(self.spec, stream, arguments)
