"""Keys that a model selects by a keyword, as boolean (batch, heads, queries, keys) masks."""

import torch
from torch import Tensor

from warploom.integrations.transformers.general import places
from warploom.integrations.transformers.layout import Side


def listed(indices: Tensor, count: int) -> Tensor:
    """For (batch, queries, k) or (batch, heads, queries, k) lists. An entry out of range selects nothing."""
    slots = indices.long().masked_fill((indices < 0) | (indices >= count), count)
    chosen = slots.new_zeros((*slots.shape[:-1], count + 1), dtype=torch.bool).scatter(-1, slots, True)
    return (chosen[:, None] if chosen.ndim == 3 else chosen)[..., :count]


def blocks(module: torch.nn.Module, block_indices: Tensor, positions: Tensor | None, key: Tensor) -> Tensor:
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
    keys = torch.arange(key.shape[2], device=key.device)
    return listed(block_indices, -(-len(keys) // size))[..., keys // size] & (keys <= positions[:, None])


def documents(cu_q: Tensor, cu_k: Tensor, query: Tensor, key: Tensor) -> Tensor:
    """Rows past the offsets' end, such as DeepSeek-V4's compressed keys, are left to the model's mask."""
    q_ids, k_ids = (places(Side(cu.to(x.device)), x)[0] for cu, x in ((cu_q, query), (cu_k, key)))
    q_ids, k_ids = q_ids[:, None, :, None], k_ids[:, None, None]
    return (q_ids == k_ids) | (q_ids < 0) | (k_ids < 0)
