"""Keys that a model selects by a keyword, as (batch, groups of heads, queries, k) lists. -1 is none."""

import sys

import torch
from torch import Tensor
from torch.nn.functional import pad

from warploom.integrations.transformers.backend import Call


def listed(indices: Tensor, keys: int) -> Tensor:
    """For a model, an entry out of range selects nothing and a repeated one counts once."""
    if indices.ndim not in (3, 4) or indices.is_floating_point():
        raise ValueError(
            "indices must be integers of shape (batch, queries, k) or (batch, heads, queries, k), "
            f"not {indices.dtype} {tuple(indices.shape)}"
        )
    lists = indices.masked_fill((indices < 0) | (indices >= keys), -1).int().sort(-1, descending=True).values
    lists = lists.masked_fill(pad(lists[..., 1:] == lists[..., :-1], (1, 0)), -1)
    return lists[:, None] if lists.ndim == 3 else lists


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def repeats_as_a_matrix(source: str) -> bool:
    """Whether the mask that a model's file passes beside its lists is only built from them."""
    return hasattr(sys.modules.get(source), "build_attention_mask_from_topk")


def blocks(module: torch.nn.Module, block_indices: Tensor, positions: Tensor | None, keys: int) -> Tensor:
    """MiniMax-M3's lists of blocks, one for each group of heads. A query sees no key after its position."""
    size = getattr(getattr(module, "indexer", None), "block_size", None)
    if size is None or positions is None:
        raise NotImplementedError(
            "warploom applies block_indices only with cache_position and the layer's indexer.block_size"
        )
    if "full_attention" not in getattr(module.config, "layer_types", ()):
        raise NotImplementedError(
            "warploom applies block_indices only in a model that has a full_attention layer, since no other "
            'shows it the padding: use attn_implementation="sdpa"'
        )
    chosen = listed(block_indices, -(-keys // size))
    lists: Tensor = (
        chosen[..., None] * size + torch.arange(size, dtype=torch.int32, device=chosen.device)
    ).flatten(-2)
    return lists.masked_fill((lists < 0) | (lists >= keys) | (lists > positions[:, None]), -1)


def by_groups(call: Call) -> list[Call]:
    """The kernels take one list for each query, so each group of heads with its own lists is a call."""
    q, k, v, options = call
    if "key_indices" not in options:
        return [call]
    lists, heads = options["key_indices"].expand(q.shape[0], -1, -1, -1), q.shape[2]
    if lists.shape[1] == 1:
        return [Call(q, k, v, options | {"key_indices": lists[:, 0]})]
    if heads % lists.shape[1]:
        raise ValueError(f"indices has lists for {lists.shape[1]} groups, which do not divide {heads} heads")
    size, sharers, calls = heads // lists.shape[1], heads // k.shape[2], []
    if size % sharers and sharers % size:  # a group would hold unequal parts of two key heads' queries
        k, v, sharers = k.repeat_interleave(sharers, 2), v.repeat_interleave(sharers, 2), 1
    for first in range(0, heads, size):
        own, keys = slice(first, first + size), slice(first // sharers, (first + size - 1) // sharers + 1)
        changes = {"key_indices": lists[:, first // size]}
        for name in "mask", "bias":
            if name in options and options[name].shape[1] > 1:
                changes[name] = options[name][:, own]
        if options.get("learnable_sink") is not None:
            changes["learnable_sink"] = options["learnable_sink"][own]
        calls.append(Call(q[:, :, own], k[:, :, keys], v[:, :, keys], options | changes))
    return calls


def as_matrix(lists: Tensor, keys: int, heads: int) -> Tensor:
    slots = lists.long().masked_fill(lists < 0, keys)
    chosen = slots.new_zeros((*slots.shape[:-1], keys + 1), dtype=torch.bool).scatter(-1, slots, True)
    return for_each_head(chosen[..., :keys], heads)


def for_each_head(matrix: Tensor, heads: int) -> Tensor:
    """From one for each group of heads."""
    return (
        matrix.repeat_interleave(heads // matrix.shape[1], dim=1) if 1 < matrix.shape[1] < heads else matrix
    )
