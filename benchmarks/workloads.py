"""The calls that the GPU benchmark times, and how each library is asked to make them."""

import importlib
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import warploom
from warploom.core.arguments import make_problem
from warploom.reference import attention as reference

SUITES = "dense", "gqa", "window", "ragged", "decode", "fp8"
TOKENS, WIDTH = 32768, 2048  # in a batch, and of all heads together

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


class Workload(NamedTuple):
    suite: str
    dim: int
    length: int  # of the keys; if ragged, of the longest sequence
    causal: bool = True
    group: int = 1
    left: int | None = None
    tiny: bool = False  # to try the benchmark under the emulator

    @property
    def label(self) -> str:
        mask = "full" if not self.causal else "causal" if self.left is None else f"window {self.left}"
        return f"{self.suite}, dim {self.dim}, {mask}"

    @property
    def passes(self) -> tuple[str, ...]:
        return ("forward",) if self.suite in ("decode", "fp8") else ("forward", "backward")

    def lengths(self) -> list[tuple[int, int]]:
        """Of the queries and the keys of each sequence."""
        batch = 1 if self.tiny else max(TOKENS // self.length, 1)
        if self.suite == "ragged":
            others = torch.randint(
                1, self.length, (2 * batch - 1,), generator=torch.Generator().manual_seed(0)
            )
            return [(length, length) for length in (self.length, *others.tolist())]
        return [(1 if self.suite == "decode" else self.length, self.length)] * batch

    @property
    def heads(self) -> int:
        return self.group if self.tiny else WIDTH // self.dim

    def flops(self, kind: str) -> float:
        scores = 0.0
        for len_q, len_k in self.lengths():
            width = min(len_k, len_k if self.left is None else self.left + 1)
            scores += len_q * width - (width * (width - 1) / 2 if self.causal and len_q > 1 else 0)
        return scores * self.heads * self.dim * (4 if kind == "forward" else 10)

    def tensors(self, device: str) -> list[Tensor]:
        """q, k, v and the output's gradient."""
        lengths, generator, made = self.lengths(), torch.Generator(device).manual_seed(0), []
        for side in 0, 1, 1, 0:
            rows = (
                (sum(x[side] for x in lengths),)
                if self.suite == "ragged"
                else (len(lengths), lengths[0][side])
            )
            x = torch.randn(
                *rows, self.heads // self.group**side, self.dim, generator=generator, device=device
            )
            made.append(x.to(torch.float8_e4m3fn if self.suite == "fp8" else torch.bfloat16))
        return made

    def packing(self, device: str) -> dict[str, Any]:
        if self.suite != "ragged":
            return {}
        ends = itertools.accumulate((length for length, _ in self.lengths()), initial=0)
        offsets = torch.tensor(list(ends), dtype=torch.int32, device=device)
        return {
            "cu_seqlens_q": offsets,
            "cu_seqlens_k": offsets,
            "max_seqlen_q": self.length,
            "max_seqlen_k": self.length,
        }

    def samples(self, results: list[Tensor]) -> list[Tensor]:
        """Of q, k, v and dO, or of O, dQ, dK and dV: the first sequence, and the first key head's group."""
        first = [x[None, : self.length] if self.suite == "ragged" else x[:1] for x in results]
        return [x[:, :, : self.group if x.shape[2] == self.heads else 1].detach().float() for x in first]

    def expected(self, tensors: list[Tensor]) -> list[Tensor]:
        """The samples of the results, in fp32 by the reference path."""
        *operands, d_out = self.samples(tensors)
        problem = make_problem(*operands, causal=self.causal, window_size=(self.left, None))
        out, lse = reference.attention(problem, True)
        return [
            out,
            *(reference.backward(problem, out, lse, d_out, None)[:3] if len(self.passes) > 1 else ()),
        ]


def workloads(
    suites: list[str], dims: list[int], masks: list[str], lengths: list[int], tiny: bool
) -> Iterator[Workload]:
    for suite, dim in itertools.product(suites, dims):
        make = partial(Workload, suite, dim, tiny=tiny)
        if suite in ("dense", "fp8"):
            yield from (make(length, mask == "causal") for mask in masks for length in lengths)
        elif suite == "window":
            yield from (
                make(length, left=left) for left in (127, 1023) for length in lengths if tiny or left < length
            )
        elif suite == "ragged":
            yield from map(make, sorted({64, *(length for length in lengths if length <= 2048)}))
        else:
            yield from (make(length, group=4) for length in lengths)


def _ours(work: Workload, device: str) -> Attend:
    if work.suite == "decode":
        return partial(warploom.flash_attn_with_kvcache, causal=True)
    function = warploom.flash_attn_varlen_func if work.suite == "ragged" else warploom.flash_attn_func
    return partial(function, causal=work.causal, window_size=(work.left, None), **work.packing(device))


def _flash_attention(module: str, unbounded: int | None, work: Workload, device: str) -> Attend:
    library = importlib.import_module(module)
    function = library.flash_attn_varlen_func if work.suite == "ragged" else library.flash_attn_func
    window = (unbounded, unbounded) if work.left is None else (work.left, 0)
    options = {"causal": work.causal, "window_size": window, **work.packing(device)}
    if work.suite == "decode":
        options["num_splits"] = 0  # its own rule

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        result = function(q, k, v, **options)
        return result[0] if isinstance(result, tuple) else result

    return attend


def _sdpa(backend: SDPBackend, work: Workload, device: str) -> Attend:
    if work.suite in ("window", "ragged", "fp8"):
        raise NotImplementedError("SDPA has no such call")
    options = {"is_causal": work.causal and work.suite != "decode", "enable_gqa": work.group > 1}

    def attend(*operands: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(*(x.transpose(1, 2) for x in operands), **options).transpose(
                1, 2
            )

    return attend


LIBRARIES: dict[str, Callable[[Workload, str], Attend]] = {
    "warploom": _ours,
    "FA4": partial(_flash_attention, "flash_attn.cute", None),
    "FA3": partial(_flash_attention, "flash_attn_interface", -1),
    "cuDNN": partial(_sdpa, SDPBackend.CUDNN_ATTENTION),
    "flash SDPA": partial(_sdpa, SDPBackend.FLASH_ATTENTION),
}
