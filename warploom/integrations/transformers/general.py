"""Attention under any mask and bias, in memory quadratic in the length. Tensors have their heads second."""

import math
from functools import reduce

import torch
from torch import Tensor
from torch.nn.functional import dropout, pad, scaled_dot_product_attention

from warploom.integrations.transformers.layout import Side


def visible(
    sides: tuple[Side, Side], left: int | None, right: int | None, bottom_right: bool, q: Tensor, k: Tensor
) -> Tensor:
    """The (batch, 1, queries, keys) mask that an attention call with these lengths and bounds applies."""
    (q_sequence, row, len_q), (k_sequence, key, len_k) = map(places, sides, (q, k))
    if bottom_right:
        row, key = row - len_q, key - len_k
    ahead = key[:, None] - row[..., None]
    seen = (q_sequence[..., None] == k_sequence[:, None]) & (k_sequence[:, None] >= 0)
    if left is not None:
        seen = seen & (ahead >= -left)
    return (seen if right is None else seen & (ahead <= right))[:, None]


def places(side: Side, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each row: its sequence or -1, its index in it, and that sequence's length."""
    batch, _, length, _ = x.shape
    index = torch.arange(batch * length, device=x.device)
    if side.offsets is None:
        sequence, row = index // length, index % length
        size = torch.full_like(row, length) if side.used is None else side.used[sequence]
    else:
        index = index if side.order is None else side.order.argsort()
        sequence = torch.searchsorted(side.offsets[1:].long(), index, right=True)
        row, size = index - side.offsets[sequence], pad(side.offsets.diff(), (0, 1))[sequence]
    return sequence.masked_fill(row >= size, -1).view(batch, -1), row.view(batch, -1), size.view(batch, -1)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    masks: list[Tensor],
    bias: Tensor | None,
    *,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
    dropout_p: float,
    return_weights: bool,
    deterministic: bool,
) -> tuple[Tensor, Tensor | None]:
    """The sinks are (heads,), or (batch, heads, queries, 1). A key must pass all the masks."""
    wide = torch.promote_types(q.dtype, torch.float32)
    added = reduce(torch.add, [_additive(mask, q, k, wide) for mask in masks])
    added = added if bias is None else added + bias
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    if not (softcap or sinks is not None or return_weights or deterministic):
        return scaled_dot_product_attention(q, k, v, added.to(q.dtype), dropout_p, scale=scale), None

    scores = (q @ k.mT).to(wide) * (q.shape[-1] ** -0.5 if scale is None else scale)
    logits = (softcap * (scores / softcap).tanh() if softcap else scores) + added
    if sinks is not None:
        sinks = sinks[:, None, None] if sinks.ndim == 1 else sinks
        logits = torch.cat([logits, sinks.to(wide).expand(*logits.shape[:-1], 1)], dim=-1)
    keyless = logits.isneginf().all(-1, keepdim=True)
    weights = logits.masked_fill(keyless, 0).softmax(-1).masked_fill(keyless, 0)[..., : k.shape[2]]
    weights = dropout(weights.to(v.dtype), dropout_p)
    return weights @ v, weights if return_weights else None


def _additive(mask: Tensor, q: Tensor, k: Tensor, dtype: torch.dtype) -> Tensor:
    """A boolean mask is True where a key is seen. One in floating point is added to the scores."""
    if (
        mask.ndim != 4
        or mask.shape[-1] != k.shape[2]
        or not (mask.is_floating_point() or mask.dtype == torch.bool)
    ):
        raise ValueError(
            f"attention_mask must be a boolean or additive (batch, heads, queries, {k.shape[2]}) mask, "
            f"not {mask.dtype} {tuple(mask.shape)}"
        )
    if 1 < mask.shape[1] < q.shape[1]:  # one for each group of heads
        mask = mask.repeat_interleave(q.shape[1] // mask.shape[1], dim=1)
    return mask.to(dtype) if mask.is_floating_point() else torch.where(mask, 0.0, -math.inf).to(dtype)
