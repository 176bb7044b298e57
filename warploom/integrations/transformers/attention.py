"""The function that a model's attention layers call."""

from typing import Any

import torch
from torch import Tensor

from warploom.integrations.transformers import general, selections
from warploom.integrations.transformers.band import BandMask
from warploom.integrations.transformers.keywords import check_others
from warploom.integrations.transformers.layout import Side, layout_of
from warploom.integrations.transformers.mask_tensor import MaskTensor
from warploom.integrations.transformers.notices import announce
from warploom.interface.attention import flash_attn_varlen_func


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
    sinks: Tensor | None = None,
    position_bias: Tensor | None = None,
    indices: Tensor | None = None,
    block_indices: Tensor | None = None,
    cache_position: Tensor | None = None,
    position_ids: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    deterministic: bool | None = False,
    output_attentions: bool | None = False,
    **others: Any,
) -> tuple[Tensor, Tensor | None]:
    """Takes (batch, heads, length, dim) and returns (batch, length, heads, dim), and maybe the weights.

    As in eager attention, a mask has the last word: `is_causal` and `sliding_window` count without one.
    A model that passes a matrix beside `indices` has built it from them.
    """
    check_others(module, others)
    if (cu_seq_lens_q is None) != (cu_seq_lens_k is None):
        raise ValueError("give both of cu_seq_lens_q and cu_seq_lens_k, or neither")
    if s_aux is not None and sinks is not None:
        raise ValueError("s_aux and sinks are both given: they are two names for the sinks")
    sinks = s_aux if sinks is None else sinks
    dropout = dropout if getattr(module, "training", True) else 0.0
    mask = _fitted(attention_mask, query, key)

    masks = []  # that a key must all pass
    if block_indices is not None:
        if cu_seq_lens_q is not None:
            raise NotImplementedError(
                "block_indices are chosen across the documents of cu_seq_lens_q: pad instead"
            )
        masks.append(selections.blocks(module, block_indices, cache_position, key))
    if indices is not None and not isinstance(mask, Tensor):
        masks.append(selections.listed(indices, key.shape[2]))
    if isinstance(mask, Tensor) or (mask is None and masks):
        reason = "the model's mask is not a band over each sequence"
        if cu_seq_lens_q is not None and cu_seq_lens_k is not None:
            masks.append(selections.documents(cu_seq_lens_q, cu_seq_lens_k, query, key))
        masks += [] if mask is None else [mask]
    else:
        bottom_right = True
        if mask is None:
            mask = _implied_mask(query, key, _is_causal(module, is_causal), sliding_window)
            bottom_right = query.shape[2] == 1 or cu_seq_lens_q is not None  # as transformers' SDPA and flash
        sides = q_side, k_side = _sides(mask, query, position_ids, cu_seq_lens_q, cu_seq_lens_k)
        if output_attentions:
            reason = "output_attentions needs every weight"
        elif position_bias is not None:
            reason = "the model has a position_bias"
        elif sinks is not None and sinks.ndim > 1:
            reason = "the model has sinks for each query"
        elif masks:
            reason = "the model selects keys by indices"
        else:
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
                learnable_sink=sinks,
                dropout_p=dropout,
                deterministic=bool(deterministic),
            )
            return q_side.restore(out, query.shape[0], query.shape[2]), None
        masks.append(general.visible(sides, mask.left, mask.right, bottom_right, query, key))

    announce(reason, query)
    out, weights = general.attend(
        query,
        key,
        value,
        masks,
        position_bias,
        scale=scaling,
        softcap=softcap,
        sinks=sinks,
        dropout_p=dropout,
        return_weights=bool(output_attentions),
        deterministic=bool(deterministic),
    )
    return out.transpose(1, 2).contiguous(), weights


def _fitted(mask: BandMask | Tensor | None, query: Tensor, key: Tensor) -> BandMask | Tensor | None:
    """The matrix in place of a band that the model has edited, or that it expects to be broadcast."""
    if isinstance(mask, MaskTensor):
        mask = mask.band
    if not isinstance(mask, BandMask):
        return mask
    if mask.edited:
        return mask.matrix()
    if mask.shape == (query.shape[0], 1, query.shape[2], key.shape[2]):
        return mask
    return _implied_mask(query, key, False, None) if mask.hides_nothing else mask.matrix()


def _is_causal(module: torch.nn.Module, given: bool | None) -> bool:
    """Those of transformers' own layers that do not say are encoders and cross-attention."""
    if given is not None:
        return given
    return getattr(module, "is_causal", not type(module).__module__.startswith("transformers."))


def _implied_mask(query: Tensor, key: Tensor, causal: bool, sliding_window: int | None) -> BandMask:
    queries, keys = query.shape[2], key.shape[2]
    reach = None if sliding_window is None else sliding_window - 1
    first_query = 0 if causal and queries == keys else None
    shape = query.shape[0], 1, queries, keys
    return BandMask(shape, query.dtype, query.device, reach, 0 if causal else reach, first_query)


def _sides(
    mask: BandMask, query: Tensor, position_ids: Tensor | None, cu_q: Tensor | None, cu_k: Tensor | None
) -> tuple[Side, Side]:
    *_, queries, keys = mask.shape
    if cu_q is not None and cu_k is not None:
        if mask.tokens is None and mask.starts is None and (mask.first_query is None or queries == keys):
            return Side(cu_q.to(query.device, torch.int32)), Side(cu_k.to(query.device, torch.int32))
        if mask.first_query is None and queries != keys:
            raise ValueError("cu_seq_lens_k and a padding mask cannot both describe a cross-attention's keys")
    return layout_of(mask, query.device, position_ids, cu_q)
