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

from warploom.emulator import Device
from warploom.emulator.barriers import MBarrier
from warploom.emulator.launch import Launch
from warploom.harness.dsl_host import Host, align_allocations, aligned
from warploom.harness.peers import flash_options
from warploom.harness.workload import Workload
from warploom.kernels.spec import KernelSpec, Pass
from warploom.store import cache
from warploom.timing.chips import CHIPS
from warploom.tuner.trials import traced

# The call whose configuration each library keeps for the small runs that stand in for it.
BATCH, LENGTH, WIDTH = 2, 8192, 2048


class Call(NamedTuple):
    kind: Pass
    dim: int
    causal: bool = False
    left: int | None = None
    packed: bool = False

    def workload(self, batch: int, len_q: int, len_k: int, heads: int = 1) -> Workload:
        options = {"causal": self.causal, "window_size": (self.left, None if self.left is None else 0)}
        lengths = ((len_q, len_k),) * batch
        return Workload(lengths, (heads, heads), (self.dim, self.dim), options, packed=self.packed)


class Warploom:
    def __init__(self, arch: str) -> None:
        self.arch = arch
        self._spec: KernelSpec

    def prepare(self, call: Call, batch: int = BATCH, length: int = LENGTH) -> tuple[int, int]:
        """Returns the queries and keys in a cluster's tile."""
        self._spec = call.workload(batch, length, length).spec(call.kind, self.arch)
        return self._spec.config[:2]

    def run(self, call: Call, batch: int, len_q: int, len_k: int) -> list[Launch]:
        return traced(self._spec, call.workload(batch, len_q, len_k))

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
            self._call(call.kind, call.workload(batch, length, length, WIDTH // call.dim))
        config = self.config = dataclasses.replace(self.config, **changes)
        self._host.sm_count = ctas = 1 + config.use_2cta_instrs
        if call.kind == "forward":
            return config.tile_m * config.q_stage * ctas, config.tile_n
        return config.tile_m, config.tile_n * ctas

    def run(self, call: Call, batch: int, len_q: int, len_k: int) -> list[Launch]:
        self._device = Device(self.arch, schedule="early", sm_count=1, allow_warnings=True, trace=True)
        # At dim 256 its forward has a wait that the sanitizer cannot prove safe. Only its time counts here.
        with mock.patch.object(MBarrier, "note_wait"):
            self._call(call.kind, call.workload(batch, len_q, len_k))
        return self._device.launches

    def compile_seconds(self) -> float:
        return self._host.compile_seconds

    def _call(self, kind: Pass, workload: Workload) -> None:
        operands = workload.operands("cpu")
        theirs = flash_options(operands, None)
        theirs["window_size_left"], theirs["window_size_right"] = theirs.pop("window_size")
        q, k, v = map(aligned, (operands.q, operands.k, operands.v))
        if kind == "forward":
            self._interface._flash_attn_fwd(q, k, v, **theirs)
        else:  # what the backward does depends on no value
            lse = torch.zeros(q.shape[:-1]).mT.contiguous() + 10
            self._interface._flash_attn_bwd(q, k, v, q, q, aligned(lse), **theirs)


class _Chosen(Exception):
    """Ends a call once it has selected its configuration."""
