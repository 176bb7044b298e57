"""An attention call as plain data, from which its operands, its kernels and its FLOPs follow."""

import itertools
import operator
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import warploom
from warploom.core.arguments import make_problem
from warploom.core.dropout import with_dropout
from warploom.core.new_rows import New, Rotary
from warploom.core.problem import Problem
from warploom.core.sequences import locate
from warploom.core.signature import signature_of
from warploom.emulator.trace import LINE_BYTES
from warploom.harness import as_data
from warploom.interface import dispatch
from warploom.interface.specs import append_kernel
from warploom.kernels.spec import Config, KernelSpec, Pass
from warploom.reference import append
from warploom.reference.attention import tiled
from warploom.timing.work import useful_flops, visible_scores

Results = dict[str, Tensor]  # out and lse, or else the gradients
Run = Callable[[], Results]  # one pass, which does not wait for the device

GRADIENTS = "dq", "dk", "dv", "d_sink"


class Workload(NamedTuple):
    lengths: tuple[tuple[int, int], ...]  # the queries and the keys of each sequence
    heads: tuple[int, int] = (1, 1)  # of q, and of k and v
    dims: tuple[int, int] = (128, 128)  # of q and k, and of v
    options: Mapping[str, Any] = {}  # those of the call that are no tensors
    dtype: torch.dtype = torch.bfloat16
    packed: bool = False
    page_size: int | None = None  # if k and v are a cache. 0 is a cache without pages.
    fp8_cache: bool = False
    alibi: bool = False
    sinks: bool = False
    strided: bool = False  # q has its heads first, and all sequences share one k and one v
    deterministic: bool = False
    appends: bool = False  # each query brings a row for the cache, with a rotary embedding
    stated_as: str = ""  # "ranges", "matrix" or "plan": the band reaches the call as such data
    density: float = 1  # of a planned mask, whose cells are full or empty at random
    bias: torch.dtype | None = None  # which the batch shares
    drafts: bool = False  # the queries are a tree
    latent: bool = False  # the call has qv
    tied: bool = False  # k is v
    listed: int = 0  # keys in each query's list, at random

    @property
    def passes(self) -> tuple[Pass, ...]:
        is_served = self.page_size is not None or self.fp8_cache or self.latent
        return ("forward",) if is_served else ("forward", "backward")

    @property
    def band(self) -> tuple[int | None, int | None]:
        """How far a query sees to its left and to its right. None is no bound."""
        left, right = self.options.get("window_size", (None, None))
        return left, 0 if self.options.get("causal") else right

    @property
    def rows(self) -> tuple[int, int]:
        """Of q and of k, over all heads."""
        len_q, len_k = map(sum, zip(*self.lengths, strict=True))
        return len_q * self.heads[0], len_k * self.heads[1]

    def flops(self, kind: Pass) -> float:
        scores = sum(visible_scores(*each, *self.band) for each in self.lengths)
        if self.listed:
            scores = sum(len_q * min(self.listed, len_k) for len_q, len_k in self.lengths)
        qk_dim, v_dim = self.dims
        return useful_flops(kind, self.heads[0] * scores, qk_dim + v_dim * self.latent, v_dim)

    def spec(self, kind: Pass, arch: str, config: Config | None = None) -> KernelSpec:
        problem = self.operands("meta").problem(kind, config)
        return dispatch.spec_for(kind, problem, arch, self.deterministic and kind == "backward")

    def kernels(self, kind: Pass, arch: str, config: Config | None = None) -> tuple[KernelSpec, ...]:
        """All that a pass launches, with its `spec` last."""
        spec, problem = self.spec(kind, arch, config), self.operands("meta").problem(kind, config)
        dtypes = self.dtype, problem.k.dtype, self.dtype, self.dtype, torch.float32, torch.float32
        first = append_kernel(arch, *dtypes) if self.appends else None
        return *filter(None, (first, dispatch.beside(signature_of(problem), spec))), spec

    def operands(self, device: str) -> "Operands":
        """Normal values, the same at each call."""
        generator = None if device == "meta" else torch.Generator(device).manual_seed(0)

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, device=device)

        def ints(values: Any) -> Tensor:
            return torch.tensor(list(values), dtype=torch.int32, device=device)

        batch, (heads, key_heads), options = len(self.lengths), self.heads, dict(self.options)
        len_q, len_k = zip(*self.lengths, strict=True)
        q_rows, k_rows = ((sum(x),) if self.packed else (batch, max(x)) for x in (len_q, len_k))
        if self.packed:
            options["cu_seqlens_q"] = ints(itertools.accumulate(len_q, initial=0))
        if self.page_size is not None:
            options = {"num_splits": 0, **options, "seqused_k": ints(len_k)}
            columns = -(-max(len_k) // (self.page_size or max(len_k)))
            k_rows = batch * columns, self.page_size or max(len_k)
            if self.page_size:
                pages = normal(batch * columns).argsort().int()
                options["page_table"] = pages.view(batch, columns)
        elif self.packed:
            options["cu_seqlens_k"] = ints(itertools.accumulate(len_k, initial=0))

        cache_dtype = torch.float8_e4m3fn if self.fp8_cache else self.dtype
        q, d_out = (normal(*q_rows, heads, dim).to(self.dtype) for dim in self.dims)
        k, v = (_as_on_a_gpu(normal(*k_rows, key_heads, dim).to(cache_dtype)) for dim in self.dims)
        k = v if self.tied else k
        if self.strided:
            q, k, v = q.transpose(1, 2).contiguous().transpose(1, 2), k[:1].expand_as(k), v[:1].expand_as(v)
        for name, x in ("q_descale", q), ("k_descale", k), ("v_descale", v):
            if x.dtype == torch.float8_e4m3fn:
                options[name] = 0.5 + normal(batch, key_heads).sigmoid()
        if self.alibi:
            options["alibi_slopes"] = normal(batch, heads).sigmoid() / 64
        if self.sinks:
            options["learnable_sink"] = 4 + normal(heads)
        if self.bias:
            options["bias"] = normal(1, heads, max(len_q), max(len_k)).to(self.bias)
        if self.drafts:
            options["draft_mask"] = normal(batch, max(len_q), max(len_q)) < 0.5
        if self.latent:
            options["qv"] = normal(*q_rows, heads, self.dims[1]).to(self.dtype)
        if self.listed:
            options["key_indices"] = (
                normal(*q_rows, max(*len_k, self.listed)).argsort()[..., : self.listed].int()
            )
        if self.stated_as:
            options |= {"causal": False, "window_size": None} | self._as_data(device)
        if not self.appends:
            return Operands(self, q, k, v, d_out, options)
        angles = 3 * normal(max(len_k), self.dims[0] // 2)
        new_k, new_v = (normal(*q_rows, key_heads, dim).to(self.dtype) for dim in self.dims)
        before, rotary = (
            ints(map(operator.sub, len_k, len_q)),
            Rotary(angles.cos(), angles.sin(), False, None),
        )
        return Operands(
            self, q, k, v, d_out, options, New(new_k, new_v, options.get("cu_seqlens_q"), before, 0, rotary)
        )

    def _as_data(self, device: str) -> dict[str, Any]:
        bottom_right = self.options.get("bottom_right", True)
        if self.stated_as == "ranges":
            ranges = [as_data.ranges(*each, self.band, bottom_right) for each in self.lengths]
            return {"key_ranges": (torch.cat if self.packed else torch.stack)(ranges).to(device)}
        make = as_data.plan if self.stated_as == "plan" else as_data.matrix
        return {"mask": make(*self.lengths[0], self.band, bottom_right, self.density).to(device)}


def _as_on_a_gpu(x: Tensor) -> Tensor:
    """CUDA starts an allocation at a cache line. A CPU may not, and each row would then touch one more."""
    if not x.is_cpu:
        return x
    memory = torch.empty(x.nbytes + LINE_BYTES, dtype=torch.uint8, device="cpu")
    first = -memory.data_ptr() % LINE_BYTES
    return memory[first : first + x.nbytes].view(x.dtype).view(x.shape).copy_(x)


class Operands(NamedTuple):
    workload: Workload
    q: Tensor
    k: Tensor
    v: Tensor
    d_out: Tensor
    options: dict[str, Any]
    new: New | None = None

    def problem(self, kind: Pass = "forward", config: Config | None = None) -> Problem:
        options = self._with_config(kind, config)
        p = options.pop("dropout_p", 0.0)
        self._rewind()
        return with_dropout(make_problem(self.q, self.k, self.v, **options), p)

    def _rewind(self) -> None:
        """So that every run draws the same dropout."""
        if self.options.get("dropout_p") and not self.q.is_meta:
            torch.manual_seed(0)

    def exact(self, kind: Pass, dtype: torch.dtype = torch.float32) -> Results:
        """The results up to this pass, by the reference path's tiles. They use no attention kernel."""
        problem = self.problem()
        if self.new:
            problem, writes = append.prepare(problem._replace(k=self.k.clone(), v=self.v.clone()), self.new)
            for write in writes:
                write.cache[write.slots] = write.new
        q, k, v, d_out = (x.to(dtype) for x in (problem.q, problem.k, problem.v, self.d_out))
        problem = problem._replace(q=q, k=k, v=v)
        out, lse = tiled.forward(problem, locate(problem))
        top = problem.extras and problem.extras.max_logit
        results = {"out": out, "lse": lse, "max_logit": top}
        if kind == "backward":
            problem, results["d_bias"] = problem.with_d_bias(True)
            gradients = tiled.backward(problem, locate(problem), tiled.Upstream(out, lse, d_out, None))
            results |= zip(GRADIENTS, gradients, strict=True)
        return {name: x for name, x in results.items() if x is not None}

    def ours(self, kind: Pass, exact: Results | None = None, config: Config | None = None) -> Run:
        """A backward starts from the exact forward, so that it owes nothing to another kernel.

        With `precise` or dropout it cannot: it needs what its own forward keeps.
        """
        q, k, v, options = self.q, self.k, self.v, self._with_config(kind, config)
        if (new := self.new) and new.rotary:
            del options["seqused_k"]
            options |= {
                "rotary_cos": new.rotary.cos,
                "rotary_sin": new.rotary.sin,
                "rotary_interleaved": False,
            }
            options |= {"cache_seqlens": new.seqlens, "return_lse": True}
            step = partial(warploom.flash_attn_with_kvcache, q, k, v, new.k, new.v, **options)
            return lambda: dict(zip(("out", "lse"), step(), strict=True))
        if kind == "backward":
            options |= {"deterministic": self.workload.deterministic, "return_max_logit": False}
        if options.get("dropout_p") or (kind == "backward" and options.get("precise")):
            return self.through_autograd(kind, partial(self._attend, options))
        if kind == "forward":
            return lambda: dict(
                zip(
                    ("out", "lse", "max_logit"), warploom.flash_attn_forward(q, k, v, **options), strict=False
                )
            )
        exact = exact or self.exact("forward")
        given = self.d_out, q, k, v, exact["out"].to(q.dtype), exact["lse"].float()
        names = [*GRADIENTS[: 3 + self.workload.sinks], "d_bias"]
        return lambda: dict(zip(names, warploom.flash_attn_backward(*given, **options), strict=False))

    def _attend(self, options: dict[str, Any], q: Tensor, k: Tensor, v: Tensor) -> Any:
        self._rewind()
        options = {"cu_seqlens_q": None, "cu_seqlens_k": None, **options}
        return warploom.flash_attn_varlen_func(q, k, v, **options)

    def through_autograd(self, kind: Pass, attend: Callable[..., Tensor]) -> Run:
        """A pass of a function from q, k and v to out."""
        if kind == "forward":
            return lambda: {"out": attend(self.q, self.k, self.v)}
        leaves = [x.detach().requires_grad_() for x in (self.q, self.k, self.v)]
        out = attend(*leaves)
        return lambda: dict(
            zip(GRADIENTS, torch.autograd.grad(out, leaves, self.d_out, retain_graph=True), strict=False)
        )

    def _with_config(self, kind: Pass, config: Config | None) -> dict[str, Any]:
        return {**self.options, "config": (config, None) if kind == "forward" else (None, config)}
