"""A call's masks that are data, and its bias's gradient, on a tile of (blocks, heads, rows, keys)."""

from typing import NamedTuple

import torch
from torch import Tensor

from warploom.core.mask_plan import clamped_at, sees
from warploom.core.problem import Extras
from warploom.core.sequences import batched


class Places(NamedTuple):
    """Of a tile's scores, within their sequences. They broadcast."""

    sequence: Tensor
    head: Tensor
    query: Tensor
    key: Tensor


def seen(extras: Extras, at: Places, start: Tensor, len_q: Tensor, draft_start: Tensor) -> list[Tensor]:
    """What each mask shows. `start` is a sequence's first row of q, and `draft_start` its first draft."""
    found = []
    if (ranges := extras.key_ranges) is not None:
        own = clamped_at(batched(ranges), at.sequence, start + at.query)
        found.append(((own[..., 0] <= at.key[..., None]) & (at.key[..., None] < own[..., 1])).any(-1))
    if extras.mask is not None:
        found.append(clamped_at(extras.mask, *at))
    if extras.plan is not None:
        found.append(sees(extras.plan, *at))
    if (draft := extras.draft_mask) is not None:
        is_spared = (at.key < draft_start) | (len_q > draft.shape[1])
        found.append(is_spared | clamped_at(draft, at.sequence, at.query, at.key - draft_start))
    if (indices := extras.key_indices) is not None:
        lists = clamped_at(indices if indices.ndim == 3 else indices[None], at.sequence, start + at.query)
        found.append(_are_listed(lists[..., 0, :], at.key))
    return found


def _are_listed(lists: Tensor, keys: Tensor) -> Tensor:
    """The keys are consecutive along the last axis. One more column takes the indices that miss them."""
    width, columns = keys.shape[-1], lists.long() - keys[..., :1]
    columns = columns.masked_fill((columns < 0) | (columns >= width), width)
    return columns.new_zeros(*columns.shape[:-1], width + 1, dtype=torch.bool).scatter_(-1, columns, True)[
        ..., :width
    ]


def add_to_gradient_(d_bias: Tensor, at: Places, d_logits: Tensor) -> None:
    """Padding lands on the last row or key, and must be 0."""
    index = torch.zeros_like(at.head[:, :1])
    for x, side in zip(at, d_bias.shape, strict=True):
        index = index * side + x.clamp(0, side - 1)
    d_bias.view(-1).index_add_(0, index.expand_as(d_logits).flatten(), d_logits.flatten())
