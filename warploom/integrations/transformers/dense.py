"""Calls whose mask is more than lengths: it goes to the kernels as ranges, a matrix, a bias or lists."""

import math
from typing import Any

import torch
from torch import Tensor

from warploom.core.conditions import require
from warploom.integrations.transformers import general, ranges
from warploom.integrations.transformers.backend import Backend, Call
from warploom.integrations.transformers.band import BandMask
from warploom.integrations.transformers.layout import Layout
from warploom.integrations.transformers.selections import by_groups, for_each_head
from warploom.kernels.spec import MOST_USUAL_DIM

_ONLY_HIDE = ("DeepseekV4Attention",)  # layers whose additive masks hold nothing but 0 and -inf
_LEAST_BF16 = torch.finfo(torch.bfloat16).min  # which a mask keeps when it is cast to fp32
_FLAGS = {"key_ranges": "ranges", "mask": "cells", "bias": "bias", "key_indices": "indices"}


def of_band(mask: BandMask, layout: Layout) -> dict[str, Any]:
    """The options for a mask that is linear in the length."""
    options: dict[str, Any] = {}
    is_band = layout.is_full and layout.spans is None
    if is_band:  # told of it, a kernel orders its tiles better
        options["window_size"] = layout.left, layout.right
    if not is_band or layout.starts is not None or layout.tokens is not None:
        options["key_ranges"] = layout.once(ranges.of_layout)
    if layout.facts.spans == "split":
        options["mask"] = mask.seen().to(layout.device)
    elif layout.tokens is not None and layout.facts.padding == "holes":
        options["mask"] = layout.tokens[:, None, None]
    return options


def of_matrix(layer: torch.nn.Module, matrix: Tensor, q: Tensor, k: Tensor, may_read: bool) -> dict[str, Any]:
    """A boolean mask is True where a key is seen. One in floating point is added to the scores."""
    is_additive = matrix.is_floating_point()
    if matrix.ndim != 4 or matrix.shape[-1] != k.shape[1] or not (is_additive or matrix.dtype == torch.bool):
        raise ValueError(
            f"attention_mask must be a boolean or additive (batch, heads, queries, {k.shape[1]}) mask, "
            f"not {matrix.dtype} {tuple(matrix.shape)}"
        )
    matrix = for_each_head(matrix, q.shape[2])
    if not is_additive:
        return {"mask": matrix}
    # The kernels skip the blocks that a mask hides, and not those that a bias does.
    hidden = matrix <= max(torch.finfo(matrix.dtype).min, _LEAST_BF16)
    if type(layer).__name__ in _ONLY_HIDE:
        require(hidden | (matrix == 0), "this model's attention_mask may hide keys, but not weigh them")
        return {"mask": ~hidden}
    # No kernel for large heads takes a bias, so there it is worth a wait to learn that this is none.
    may_drop = q.shape[-1] > MOST_USUAL_DIM and may_read and not matrix.requires_grad
    if may_drop and (hidden | (matrix == 0)).all():
        return {"mask": ~hidden}
    return {"mask": ~hidden, "bias": matrix}


def with_bias(options: dict[str, Any], bias: Tensor | None, q: Tensor, k: Tensor) -> dict[str, Any]:
    if bias is not None and "bias" in options:
        bias = bias + options["bias"]
    if (bias := options.get("bias") if bias is None else bias) is None:
        return options
    if bias.dtype != q.dtype:
        bias = bias.to(torch.promote_types(q.dtype, torch.float32))
    bias = bias[(None,) * (4 - bias.ndim)]
    return options | {"bias": bias.expand(-1, -1, -1, k.shape[1])}


def attend(
    backend: Backend,
    layer: torch.nn.Module,
    call: Call,
    sinks: Tensor | None,
    fills: bool,
    return_weights: bool,
) -> tuple[Tensor, Tensor | None]:
    """With `fills`, a row that sees no key gets the mean of all values, as it does in eager attention."""
    q, _, v, options = call
    fills = fills and sinks is None
    flags = [flag for name, flag in _FLAGS.items() if name in options]
    if reason := "output_attentions needs every weight" if return_weights else backend.lack(q, *flags):
        backend.fall_back(layer, reason, q)
        return general.attend(call, sinks, fills, return_weights)
    if not fills and (sinks is None or sinks.ndim == 1):
        calls = by_groups(call._replace(options=options | {"learnable_sink": sinks}))
        return _joined([backend.attend(layer, each) for each in calls]), None

    calls = by_groups(call._replace(options=options | {"return_lse": True}))
    results = [backend.attend(layer, each) for each in calls]
    out, lse = _joined([x for x, _ in results]), _joined([x.transpose(1, 2)[..., None] for _, x in results])
    if sinks is not None:  # one for each query. The keys keep this share of the weight.
        return (out * (lse - sinks.transpose(1, 2)).sigmoid()).to(out.dtype), None
    mean = v.mean(1, keepdim=True).repeat_interleave(q.shape[2] // v.shape[2], dim=2)
    return out.where(lse != -math.inf, mean.to(out.dtype)), None


def _joined(heads: list[Tensor]) -> Tensor:
    return heads[0] if len(heads) == 1 else torch.cat(heads, 2)
