"""The mask function: it describes a mask in space linear in the length, wherever the kernels can apply it."""

from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils as library

from warploom.core.conditions import require
from warploom.integrations.transformers.band import BandMask
from warploom.integrations.transformers.mask_tensor import MaskTensor, as_tensor
from warploom.integrations.transformers.rules import MaskFunction, Rule, read_rule

_LEAKING_SIDE = {
    "blt_local_encoder": "left",  # pools the padding into its patches
    "kolibri1_1": "right",  # its indexer counts the tokens from the end
    "recurrent_gemma": "left",  # convolves over the padding
}


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: MaskFunction = library.causal_mask_function,
    attention_mask: Tensor | BandMask | None = None,
    device: torch.device | str = "cpu",
    use_vmap: bool = False,
    dtype: torch.dtype = torch.float32,
    config: Any = None,
    **_: Any,  # leave to skip the mask, and a `local_size` that the mask function also holds
) -> BandMask | Tensor | None:
    """A `BandMask`, or else the additive matrix, which is what a model that edits its mask expects."""
    if isinstance(attention_mask, (BandMask, MaskTensor)):  # `generate` makes it for a static cache
        return attention_mask
    if _selects_blocks(config) and _pads(attention_mask, "left"):
        raise NotImplementedError(
            f"{config.model_type} gives its attention block_indices and no mask, so warploom cannot hide "
            'padding that comes before a token: pad on the right, or use attn_implementation="sdpa"'
        )
    rule = None if _reads_padding_rows(config, attention_mask) else read_rule(mask_function)
    if rule is not None:
        blank = BandMask((batch_size, 1, q_length, kv_length), dtype, torch.device(device))
        if (mask := _band(blank, rule, q_offset - kv_offset, kv_offset, attention_mask)) is not None:
            return as_tensor(mask)
    return library.eager_mask(
        batch_size,
        q_length,
        kv_length,
        q_offset,  # type: ignore[arg-type]
        kv_offset,
        mask_function,
        attention_mask,
        dtype=dtype,
        use_vmap=use_vmap,
        device=device,
    )


def _selects_blocks(config: Any) -> bool:
    """MiniMax-M3's sparse layers get no mask, so only the mask function learns of the padding."""
    return hasattr(config, "index_topk_blocks") and "indexed_attention" in config.layer_types


def _reads_padding_rows(config: Any, padding: Tensor | None) -> bool:
    """Whether the rows of the padding reach the tokens' results. The kernels leave those rows 0."""
    side = _LEAKING_SIDE.get(getattr(config, "model_type", ""))
    return side is not None and _pads(padding, side)


def _pads(padding: Tensor | None, side: str) -> bool:
    """Whether some token has padding on that side of it."""
    if padding is None or padding.ndim != 2:
        return False
    earlier, later = padding[:, :-1], padding[:, 1:]
    return bool((earlier < later if side == "left" else earlier > later).any())


def _band(
    blank: BandMask, rule: Rule, first_query: int | Tensor, kv_offset: int, padding: Tensor | None
) -> BandMask | None:
    shape, dtype, device = blank.shape, blank.dtype, blank.device
    batch, _, queries, keys = shape
    if padding is not None and padding.ndim != 2:
        return None
    tokens = library.prepare_padding_mask(padding, keys, kv_offset)
    if tokens is not None:
        tokens = tokens[:, kv_offset : kv_offset + keys].bool().expand(batch, keys)
    starts = _starts(rule, torch.arange(keys, device=device) + kv_offset)
    if rule.left is None and rule.right is None and starts is None:
        return BandMask(shape, dtype, device, tokens=_unless_all(tokens))

    # From here on the queries must be among the keys: the last ones in use, and all if they see ahead.
    on_host = not isinstance(first_query, Tensor)
    if on_host and not 0 <= first_query <= keys - queries:
        return None
    if rule.right != 0 and not (on_host and queries == keys):
        return None
    if padding is not None and not _covers(padding, kv_offset + first_query + queries):
        return None
    if tokens is not None:
        in_use = torch.arange(keys, device=device) < first_query + queries
        tokens = _unless_all(tokens | ~in_use)
        # Leaving a hole out would move the keys beside it into the window.
        if tokens is not None and (rule.left is not None or rule.right) and _has_holes(tokens & in_use):
            return None
    return BandMask(shape, dtype, device, rule.left, rule.right, first_query, tokens, starts)


def _covers(padding: Tensor, length: int | Tensor) -> bool:
    """Past a short mask's end the keys are hidden, but the queries are tokens, whose rows must not be 0."""
    covers = length <= padding.shape[1]
    if isinstance(covers, Tensor) and torch.compiler.is_compiling():
        require(covers, "attention_mask is too short: it must cover the cache's tokens and the new ones")
        return True
    return bool(covers)


def _starts(rule: Rule, index: Tensor) -> Tensor | None:
    ids = [] if rule.documents is None else [rule.documents[:, index]]
    if rule.chunks is not None:
        size, origin = rule.chunks
        ids.append(
            ((index if rule.positions is None else rule.positions[:, index]) - origin[:, None]) // size
        )
    return torch.stack([x.diff(prepend=x[:, :1]) != 0 for x in ids]).any(0) if ids else None


def _unless_all(tokens: Tensor | None) -> Tensor | None:
    """Waits for the device, to spare every layer a copy of its operands. A traced graph cannot ask."""
    return None if tokens is None or (not torch.compiler.is_compiling() and tokens.all()) else tokens


def _has_holes(tokens: Tensor) -> bool:
    runs = tokens[:, 0].int() + (tokens[:, 1:] & ~tokens[:, :-1]).sum(1)
    return bool((runs > 1).any())
