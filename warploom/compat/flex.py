"""`torch.nn.attention.flex_attention.flex_attention`. A block mask is data here, so none is compiled."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as flex

from warploom.compat._heads_first import to_heads_second
from warploom.core.mask_plan import MaskPlan
from warploom.integrations import precision
from warploom.interface.attention import flash_attn_func
from warploom.interface.notices import warn_once

__all__ = ["flex_attention"]


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Any:
    """The tensors are (batch, heads, length, dim). `block_mask` may also be a `MaskPlan`.

    `kernel_options` only tune torch's own kernels, which take a call with a `score_mod` or `max_scores`.
    """
    if score_mod is not None or (return_aux is not None and return_aux.max_scores):
        if isinstance(block_mask, MaskPlan):
            raise TypeError("block_mask is a MaskPlan, but this call goes to torch: pass the BlockMask")
        if not torch.compiler.is_compiling():
            lacking = "return_aux.max_scores" if score_mod is None else "score_mod"
            warn_once(
                f"warploom does not have {lacking}, so torch's own flex attention takes this call", lacking
            )
        options = block_mask, scale, enable_gqa, return_lse, kernel_options
        return flex.flex_attention(query, key, value, score_mod, *options, return_aux=return_aux)
    if return_lse and return_aux is not None:
        raise ValueError("return_lse and return_aux are both given: ask for the LSE by return_aux alone")
    (q, k, v), leading = to_heads_second(query, key, value, enable_gqa)
    if len(leading) != 2:
        raise ValueError(f"query must be (batch, heads, length, dim); it has shape {tuple(query.shape)}")
    out, lse = flash_attn_func(
        q, k, v, softmax_scale=scale, mask=block_mask, return_lse=True, **precision.switched(q, k, v)
    )
    if return_aux is not None:
        return out.transpose(1, 2), flex.AuxOutput(lse if return_aux.lse else None)
    return (out.transpose(1, 2), lse) if return_lse else out.transpose(1, 2)
