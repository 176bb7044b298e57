"""`torch.nn.functional.scaled_dot_product_attention`, with its masks and dropout in the kernels."""

from typing import Any

import torch
from torch import Tensor

from warploom.compat._heads_first import to_heads_second
from warploom.core.checks import check_tensor
from warploom.integrations import precision
from warploom.interface.attention import flash_attn_func

__all__ = ["scaled_dot_product_attention"]


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """The tensors are (..., heads, length, dim). A bool mask is True where seen, and any other is added."""
    (q, k, v), leading = to_heads_second(query, key, value, enable_gqa)
    options: dict[str, Any] = {"causal": is_causal, "bottom_right": False}
    if variant := getattr(attn_mask, "variant", None):  # torch.nn.attention.bias.CausalBias
        if is_causal:
            raise ValueError("attn_mask is a CausalBias, so is_causal must be False")
        options = {"causal": True, "bottom_right": variant.name == "LOWER_RIGHT"}
    elif attn_mask is not None:
        matrix = _as_matrix(attn_mask, leading, q.shape[1], k.shape[1])
        options["mask" if matrix.dtype == torch.bool else "bias"] = matrix
    if dropout_p == 1:  # torch allows it
        v, dropout_p = v * 0, 0.0
    options = precision.switched(q, k, v, **options)
    out: Tensor = flash_attn_func(q, k, v, softmax_scale=scale, dropout_p=dropout_p, **options)
    return out.transpose(1, 2).reshape(*leading, q.shape[1], v.shape[-1])


def _as_matrix(mask: Tensor, leading: tuple[int, ...], len_q: int, len_k: int) -> Tensor:
    """With four axes. One that broadcasts keeps its one element, so that a gradient stays small."""
    check_tensor("attn_mask", mask)
    whole = (*leading, len_q, len_k)
    if mask.ndim > len(whole) or any(
        a != 1 and a != b for a, b in zip(mask.shape[::-1], whole[::-1], strict=False)
    ):
        raise ValueError(f"attn_mask has shape {tuple(mask.shape)}, which does not broadcast to {whole}")
    mask = mask[(None,) * (max(len(whole), 4) - mask.ndim)]
    batch = leading[:-1] if mask.shape[:-3].numel() != 1 else mask.shape[:-3]
    return mask.expand(*batch, -1, -1, len_k).flatten(0, -4)
