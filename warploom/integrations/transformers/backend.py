"""What runs a layer's call. `warploom info --model` puts a recorder in its place."""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warploom.core.arguments import autocast_dtype
from warploom.core.checks import HALVES
from warploom.integrations import precision
from warploom.integrations.transformers.notices import announce
from warploom.interface.attention import flash_attn_func, flash_attn_varlen_func
from warploom.interface.kvcache import flash_attn_with_kvcache
from warploom.interface.targets import target_of_gpu
from warploom.store import bundle


class Call(NamedTuple):
    """The arguments of one of the three public calls. Its options say which."""

    q: Tensor
    k: Tensor
    v: Tensor
    options: dict[str, Any]


class Backend:
    def attend(self, layer: torch.nn.Module, call: Call) -> Any:
        is_cached = "cache_seqlens" in call.options
        return self.run(
            layer, call if is_cached else Call(*call[:3], precision.switched(*call[:3], **call.options))
        )

    def run(self, layer: torch.nn.Module, call: Call) -> Any:
        q, k, v, options = call
        if "cache_seqlens" in options:
            return flash_attn_with_kvcache(q, k, v, **options)
        if "cu_seqlens_q" in options:
            return flash_attn_varlen_func(q, k, v, **options)
        return flash_attn_func(q, k, v, **options)

    def fall_back(self, layer: torch.nn.Module, reason: str, q: Tensor) -> None:
        announce(reason, q)

    def may_read(self) -> bool:
        """Whether the host can wait for a tensor's values."""
        return not torch.compiler.is_compiling()

    def lack(self, q: Tensor, *flags: str) -> str | None:
        """Why there are no kernels with these flags of a spec, where another way would then be better."""
        return _lack(q.device, autocast_dtype(q) or q.dtype, *flags)  # type: ignore[no-any-return]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _lack(device: torch.device, dtype: torch.dtype, *flags: str) -> str | None:
    if device.type == "cuda" and (dtype not in HALVES or target_of_gpu(device.index) is None):
        return f"there are no kernels for {dtype} on {device}"
    active = bundle.active()
    if active and (missing := [flag for flag in flags if not _has(active, flag)]):
        return f"the bundle has no kernel with {missing[0]}: extend it by `warploom precompile --model`"
    return None


@cache
def _has(active: bundle.Bundle, flag: str) -> bool:
    """Large heads decode by their serving kernel, and a kernel that gathers takes lists too."""
    alike = {"decode": ("serving", "is_large"), "indices": ("gathers",)}.get(flag, (flag,))
    return any(getattr(spec, flag) or all(getattr(spec, name) for name in alike) for spec in active.entries)
