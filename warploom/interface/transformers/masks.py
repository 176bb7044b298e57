"""The mask function: it describes a mask in space linear in the length, wherever the kernels can apply it."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers import masking_utils as library

from warploom.interface.transformers.rules import MaskFunction, Rule, read_rule


@dataclass(eq=False)
class BandMask:
    """What a model hands from its mask function to its attention layers.

    It is no tensor, so a model that does arithmetic on its mask fails instead of misreading it.
    """

    shape: tuple[int, int, int, int]  # of the matrix that it stands for: (batch, 1, queries, keys)
    left: int | None = None
    right: int | None = None
    first_query: int | Tensor | None = None  # the key at query 0's place; None in cross-attention
    tokens: Tensor | None = None  # (batch, keys), False at padding
    starts: Tensor | None = None  # (batch, keys), True where a document or a chunk starts
    layout: tuple[Any, ...] | None = field(default=None, repr=False)  # the first layer's work, for the rest
    ndim: ClassVar[int] = 4  # tells `generate` that the mask is finished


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
    **_: Any,
) -> BandMask | Tensor | None:
    """A `BandMask`, or else the whole boolean matrix."""
    if isinstance(attention_mask, BandMask):  # with a static cache, `generate` has made it already
        return attention_mask
    shape = batch_size, 1, q_length, kv_length
    rule = read_rule(mask_function)
    mask = rule and _band(rule, shape, q_offset - kv_offset, kv_offset, attention_mask, device)
    return mask or library.sdpa_mask(
        batch_size,
        q_length,
        kv_length,
        q_offset,  # type: ignore[arg-type]
        kv_offset,
        mask_function,
        attention_mask,
        allow_is_causal_skip=False,
        use_vmap=use_vmap,
        device=device,
    )


def _band(
    rule: Rule,
    shape: tuple[int, int, int, int],
    first_query: int | Tensor,
    kv_offset: int,
    padding: Tensor | None,
    device: torch.device | str,
) -> BandMask | None:
    batch, _, queries, keys = shape
    if padding is not None and padding.ndim != 2:
        return None
    tokens = library.prepare_padding_mask(padding, keys, kv_offset)
    if tokens is not None:
        tokens = tokens[:, kv_offset : kv_offset + keys].bool().expand(batch, keys)
    starts = _starts(rule, torch.arange(keys, device=device) + kv_offset)
    if rule.left is None and rule.right is None and starts is None:
        return BandMask(shape, tokens=_unless_all(tokens))

    # From here on the queries must be among the keys: the last ones in use, and all if they see ahead.
    on_host = not isinstance(first_query, Tensor)
    if on_host and not 0 <= first_query <= keys - queries:
        return None
    if rule.right != 0 and not (on_host and queries == keys):
        return None
    if tokens is not None:
        in_use = torch.arange(keys, device=device) < first_query + queries
        tokens = _unless_all(tokens | ~in_use)
        # Leaving a hole out would move the keys beside it into the window.
        if tokens is not None and (rule.left is not None or rule.right) and _has_holes(tokens & in_use):
            return None
    return BandMask(shape, rule.left, rule.right, first_query, tokens, starts)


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
