"""The function that a model's attention layers call."""

from typing import Any

import torch
from torch import Tensor

from warploom.interface import dispatch
from warploom.interface.attention import flash_attn_varlen_func
from warploom.interface.targets import target_of
from warploom.interface.transformers import general
from warploom.interface.transformers.layout import Side, layout_of
from warploom.interface.transformers.masks import BandMask


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: BandMask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    position_ids: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    output_attentions: bool | None = False,
    **_: Any,  # a model passes on all of its own keywords, such as `use_cache`
) -> tuple[Tensor, Tensor | None]:
    """Takes (batch, heads, length, dim) and returns (batch, length, heads, dim), and maybe the weights.

    As in eager attention, a mask has the last word: `is_causal` and `sliding_window` count without one.
    """
    batch, _heads, queries, _dim = query.shape
    if isinstance(attention_mask, Tensor):
        reason, matrix = "the model's mask is not a band over each sequence", attention_mask
    else:
        mask, bottom_right = attention_mask, True
        if mask is None:
            causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
            mask = _implied_mask(query, key, causal, sliding_window)
            bottom_right = queries == 1 or cu_seq_lens_q is not None  # as transformers' SDPA and flash do
        sides = _sides(mask, query, key, position_ids, cu_seq_lens_q, cu_seq_lens_k)
        if position_bias is None and not output_attentions:
            q_side, k_side = sides
            out = flash_attn_varlen_func(
                q_side.arrange(query.transpose(1, 2)),
                k_side.arrange(key.transpose(1, 2)),
                k_side.arrange(value.transpose(1, 2)),
                q_side.offsets,
                k_side.offsets,
                seqused_k=k_side.used,
                softmax_scale=scaling,
                bottom_right=bottom_right,
                window_size=(mask.left, mask.right),
                softcap=softcap,
                learnable_sink=s_aux,
                dropout_p=dropout,
            )
            return q_side.restore(out, batch, queries), None
        reason = (
            "output_attentions needs every weight" if output_attentions else "the model has a position_bias"
        )
        matrix = general.visible(sides, mask.left, mask.right, bottom_right, query, key)

    _announce(reason, query)
    out, weights = general.attend(
        query,
        key,
        value,
        matrix,
        position_bias,
        scale=scaling,
        softcap=softcap,
        sinks=s_aux,
        dropout_p=dropout,
        return_weights=bool(output_attentions),
    )
    return out.transpose(1, 2).contiguous(), weights


def _implied_mask(query: Tensor, key: Tensor, causal: bool, sliding_window: int | None) -> BandMask:
    queries, keys = query.shape[2], key.shape[2]
    reach = None if sliding_window is None else sliding_window - 1
    first_query = 0 if causal and queries == keys else None
    return BandMask((query.shape[0], 1, queries, keys), reach, 0 if causal else reach, first_query)


def _sides(
    mask: BandMask,
    query: Tensor,
    key: Tensor,
    position_ids: Tensor | None,
    cu_q: Tensor | None,
    cu_k: Tensor | None,
) -> tuple[Side, Side]:
    shape = query.shape[0], 1, query.shape[2], key.shape[2]
    if mask.shape != shape:
        raise ValueError(f"attention_mask was made for the shape {mask.shape}, but this layer has {shape}")
    if (cu_q is None) != (cu_k is None):
        raise ValueError("give both of cu_seq_lens_q and cu_seq_lens_k, or neither")
    if cu_q is not None and cu_k is not None:
        if mask.tokens is None and mask.starts is None and (mask.first_query is None or shape[2] == shape[3]):
            return Side(cu_q.to(query.device, torch.int32)), Side(cu_k.to(query.device, torch.int32))
        if mask.first_query is None and shape[2] != shape[3]:
            raise ValueError("cu_seq_lens_k and a padding mask cannot both describe a cross-attention's keys")
    return layout_of(mask, query.device, position_ids, cu_q)


# So that it runs while a graph is traced.
@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _announce(reason: str, query: Tensor) -> None:
    dispatch.fall_back(reason, target_of(query))
