"""warploom and FlashAttention-4 behind one face: run a pass under the emulator, and return its launches."""

import contextlib
import dataclasses
import os
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from warploom.core.arguments import make_problem
from warploom.emulator import Device
from warploom.emulator.barriers import MBarrier
from warploom.emulator.launch import Launch
from warploom.harness.dsl_host import Host, align_allocations, aligned
from warploom.interface import dispatch
from warploom.kernels.spec import Config, KernelSpec
from warploom.store import cache
from warploom.timing.chips import CHIPS
from warploom.tuner.trials import Operands, traced

# The call whose configuration each library keeps for the small runs that stand in for it.
BATCH, LENGTH, WIDTH = 2, 8192, 2048


class Call(NamedTuple):
    kind: str
    dim: int
    causal: bool = False
    left: int | None = None
    packed: bool = False

    def operands(
        self, batch: int, len_q: int, len_k: int, heads: int = 1
    ) -> tuple[list[Tensor], dict[str, Any]]:
        generator = torch.Generator().manual_seed(0)
        shapes = [(batch, length, heads, self.dim) for length in (len_q, len_k, len_k)]
        tensors = [torch.randn(shape, generator=generator, dtype=torch.bfloat16) for shape in shapes]
        options: dict[str, Any] = {"causal": self.causal}
        if self.left is not None:
            options["window_size"] = self.left, 0
        if self.packed:
            tensors = [x.flatten(0, 1) for x in tensors]
            for name, length in ("cu_seqlens_q", len_q), ("cu_seqlens_k", len_k):
                options[name] = torch.arange(batch + 1, dtype=torch.int32) * length
        return tensors, options


class Warploom:
    def __init__(self, arch: str) -> None:
        self.arch = arch
        self._spec: KernelSpec

    def prepare(
        self, call: Call, batch: int = BATCH, length: int = LENGTH, config: Config | None = None
    ) -> tuple[int, int]:
        """Returns the queries and keys in a cluster's tile."""
        tensors, options = call.operands(batch, length, length)
        spec = dispatch.spec_for(call.kind, make_problem(*tensors, **options), self.arch)
        self._spec = spec._replace(config=config or spec.config)
        return self._spec.config[:2]

    def run(self, call: Call, batch: int, len_q: int, len_k: int) -> list[Launch]:
        tensors, options = call.operands(batch, len_q, len_k)
        return traced(self._spec, Operands(tensors, options))

    def compile_seconds(self) -> float:
        from warploom.kernels import compiler  # not at the top: the peer must load the DSL itself

        start = time.process_time()
        compiler.compile_spec(self._spec, cache.OPTIONS)
        return time.process_time() - start


class FlashAttention4:
    """Importing it patches the DSL, so it needs a process of its own."""

    def __init__(self, arch: str) -> None:
        self.arch, self._folder = arch, tempfile.TemporaryDirectory()
        self._host = Host(arch, Path(self._folder.name), 2, lambda *call: self._device.call(*call))
        align_allocations()
        os.environ["FLASH_ATTENTION_NUM_SMS"] = str(CHIPS[arch].sm_count)  # for its choice of configuration
        from flash_attn.cute import interface

        self._interface, self.config = interface, None
        for name in "select_fwd_config", "select_bwd_config":
            setattr(interface, name, self._keeping(getattr(interface, name)))

    def _keeping(self, select: Any) -> Any:
        def chosen(inputs: Any) -> Any:
            if self.config is None:
                self.config = select(inputs)
                raise _Chosen
            return self.config

        return chosen

    def prepare(
        self, call: Call, batch: int = BATCH, length: int = LENGTH, **changes: Any
    ) -> tuple[int, int]:
        self.config, self._host.compile_seconds = None, 0.0
        with contextlib.suppress(_Chosen):
            self._call(call, *call.operands(batch, length, length, WIDTH // call.dim), length, length)
        config = self.config = dataclasses.replace(self.config, **changes)
        self._host.sm_count = ctas = 1 + config.use_2cta_instrs
        if call.kind == "forward":
            return config.tile_m * config.q_stage * ctas, config.tile_n
        return config.tile_m, config.tile_n * ctas

    def run(self, call: Call, batch: int, len_q: int, len_k: int) -> list[Launch]:
        self._device = Device(self.arch, schedule="early", sm_count=1, allow_warnings=True, trace=True)
        # At dim 256 its forward has a wait that the sanitizer cannot prove safe. Only its time counts here.
        with mock.patch.object(MBarrier, "note_wait"):
            self._call(call, *call.operands(batch, len_q, len_k), len_q, len_k)
        return self._device.launches

    def compile_seconds(self) -> float:
        return self._host.compile_seconds

    def _call(
        self, call: Call, tensors: list[Tensor], options: dict[str, Any], len_q: int, len_k: int
    ) -> None:
        theirs = {name: value for name, value in options.items() if name != "window_size"}
        if call.left is not None:
            theirs |= {"window_size_left": call.left, "window_size_right": 0}
        if call.packed:
            theirs |= {"max_seqlen_q": len_q, "max_seqlen_k": len_k}
        q, k, v = map(aligned, tensors)
        if call.kind == "forward":
            self._interface._flash_attn_fwd(q, k, v, **theirs)
        else:  # what the backward does depends on no value
            lse = torch.zeros(q.shape[:-1]).mT.contiguous() + 10
            self._interface._flash_attn_bwd(q, k, v, q, q, aligned(lse), **theirs)


class _Chosen(Exception):
    """Ends a call once it has selected its configuration."""
