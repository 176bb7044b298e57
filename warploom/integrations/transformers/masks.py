"""The mask function: it describes a mask in space linear in the length, wherever the kernels can apply it."""

from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils as library

from warploom.core.conditions import require
from warploom.integrations.transformers.band import BandMask
from warploom.integrations.transformers.mask_tensor import MaskTensor, as_tensor
from warploom.integrations.transformers.rules import MaskFunction, Rule, read_rule
from warploom.integrations.transformers.survey import survey

_READ_PADDING_ROWS = (
    "blt_local_encoder",  # pools the padding into its patches
    "kolibri1_1",  # its indexer counts the tokens from the end
    "recurrent_gemma",  # convolves over the padding
)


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
    if _selects_blocks(config) and _pads_on_the_left(attention_mask):
        raise NotImplementedError(
            f"{config.model_type} gives its attention block_indices and no mask, so warploom cannot hide "
            'padding that comes before a token: pad on the right, or use attn_implementation="sdpa"'
        )
    rule = read_rule(mask_function)
    if rule is not None and (attention_mask is None or attention_mask.ndim == 2):
        mask = BandMask((batch_size, 1, q_length, kv_length), dtype, torch.device(device))
        model_type = getattr(config, "model_type", "")
        mask.exact = attention_mask is not None and q_length > 1 and model_type in _READ_PADDING_ROWS
        mask.trusts_spans = model_type.startswith("gemma")
        if _describe(mask, rule, q_offset - kv_offset, kv_offset, attention_mask):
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


def _pads_on_the_left(padding: Tensor | None) -> bool:
    return padding is not None and padding.ndim == 2 and bool((padding[:, :-1] < padding[:, 1:]).any())


def _describe(
    mask: BandMask, rule: Rule, first: int | Tensor, kv_offset: int, padding: Tensor | None
) -> bool:
    """Fills the mask in, or says that no band describes the rule."""
    batch, _, queries, keys = mask.shape
    if (tokens := library.prepare_padding_mask(padding, keys, kv_offset)) is not None:
        mask.tokens = tokens[:, kv_offset : kv_offset + keys].bool().expand(batch, keys)
    mask.left, mask.right, mask.span_left = rule.left, rule.right, rule.span_left
    mask.starts = _starts(rule, torch.arange(keys, device=mask.device) + kv_offset)
    if rule.spans is not None:
        mask.spans = rule.spans[:, kv_offset : kv_offset + keys].to(mask.device).expand(batch, keys)
    on_host, short = not isinstance(first, Tensor), False
    if not mask.has_one_row:
        # The queries must be among the keys: the last ones in use, and all if they see ahead.
        if on_host and not 0 <= first <= keys - queries:
            return False
        if rule.right != 0 and not (on_host and queries == keys):
            return False
        mask.first_query = first
        # Past a short mask's end the keys are hidden, but the queries are tokens, whose rows must not be 0.
        short = padding is not None and kv_offset + first + queries > padding.shape[1]  # type: ignore[assignment]

    if torch.compiler.is_compiling():
        if isinstance(short, Tensor):
            require(~short, "attention_mask is too short: it must cover the cache's tokens and the new ones")
            short = False
    elif not on_host or queries != keys:  # `generate` may hand this to a compiled step, which cannot read it
        mask.facts, (short,) = survey(mask, [short])  # type: ignore[assignment]
    if short:
        mask.exact = True
    return True


def _starts(rule: Rule, index: Tensor) -> Tensor | None:
    ids = [] if rule.documents is None else [rule.documents[:, index]]
    if rule.chunks is not None:
        size, origin = rule.chunks
        ids.append(
            ((index if rule.positions is None else rule.positions[:, index]) - origin[:, None]) // size
        )
    return torch.stack([x.diff(prepend=x[:, :1]) != 0 for x in ids]).any(0) if ids else None
