"""Where a batch's tokens and documents lie. A model's first layer works that out for the others."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from warploom.core.conditions import known
from warploom.integrations.transformers.band import BandMask, Facts
from warploom.integrations.transformers.survey import assume, survey
from warploom.interface.notices import warn_once

T = TypeVar("T")

_PARTED = (
    "warploom starts a document wherever position_ids return to their least value, as flash attention does "
    "for a packed batch. Eager attention does not when there is a cache or an attention_mask, so the results "
    "differ, and later steps on this cache will see all of its documents. If the batch is packed, pass "
    "cu_seq_lens_q and cu_seq_lens_k, or use_cache=False and no attention_mask. If it is one document, pass "
    'a 4D attention_mask or use attn_implementation="sdpa".'
)


@dataclass(eq=False)
class Layout:
    """A mask's tensors on a layer's device, with the documents that the layer's own arguments add."""

    batch: int
    queries: int
    keys: int
    device: torch.device
    left: int | None
    right: int | None
    span_left: int | None
    first: int | Tensor | None  # the key at query 0's place; None in cross-attention
    facts: Facts
    tokens: Tensor | None  # (batch, keys), False at padding and past the keys in use
    spans: Tensor | None
    starts: Tensor | None
    documents: int | None  # in the whole batch, if the host knows
    exact: bool
    _derived: dict[str, Any] = field(default_factory=dict)

    @property
    def is_full(self) -> bool:
        """Whether the host knows that the last query stands at the last key."""
        if isinstance(self.first, Tensor):
            return False
        return self.first is None or known(self.first + self.queries == self.keys)

    def own_keys(self) -> Tensor:
        return torch.arange(self.queries, device=self.device) + (0 if self.first is None else self.first)

    def once(self, derive: Callable[["Layout"], T]) -> T:
        if torch.compiler.is_compiling():
            return derive(self)
        if derive.__name__ not in self._derived:
            self._derived[derive.__name__] = derive(self)
        return self._derived[derive.__name__]  # type: ignore[no-any-return]


def layout_of(
    mask: BandMask, device: torch.device, position_ids: Tensor | None, offsets: Tensor | None, may_read: bool
) -> Layout:
    if not may_read:  # nor may a checkpointed layer of a graph have a side effect
        return _lay_out(mask, device, position_ids, offsets, False)
    kept = mask.layout
    if kept is None or kept[0] != device or kept[1] is not position_ids or kept[2] is not offsets:
        kept = device, position_ids, offsets, _lay_out(mask, device, position_ids, offsets, True)
        mask.layout = kept
    layout: Layout = kept[3]
    return layout


def _lay_out(
    mask: BandMask, device: torch.device, position_ids: Tensor | None, offsets: Tensor | None, may_read: bool
) -> Layout:
    batch, _, queries, keys = mask.shape
    tokens, starts, spans = (
        None if x is None else x.to(device) for x in (mask.tokens, mask.starts, mask.spans)
    )
    first = mask.first_query.to(device) if isinstance(mask.first_query, Tensor) else mask.first_query
    if first is None and offsets is not None:
        first = 0  # an encoder's self-attention
    parted: Tensor | bool = False
    if first is not None and (added := _added_starts(mask, first, tokens, position_ids, offsets)) is not None:
        if offsets is None:
            parted = (added if starts is None else added & ~starts).any()
        starts = added if starts is None else starts | added
    if starts is not None:
        starts = pad(starts.expand(batch, keys)[:, 1:], (1, 0), value=True)

    documents = None
    if not may_read:
        facts = assume(mask)
    elif starts is None or (queries == 1 and mask.whole is None):
        facts, _ = survey(mask, [])
    else:
        facts, (documents, is_parted) = survey(mask, [starts.sum(), parted])
        starts = None if documents == batch else starts
        if is_parted:
            warn_once(_PARTED, "position_ids")
    layout = Layout(
        batch, queries, keys, device, mask.left, mask.right, mask.span_left, first, facts,
        None if facts.padding == "none" else tokens, None if facts.spans == "none" else spans, starts,
        documents, mask.exact and facts.padding != "none",
    )  # fmt: skip
    if layout.tokens is not None and first is not None and not layout.is_full:
        layout.tokens = layout.tokens & (torch.arange(keys, device=device) < first + queries)
    return layout


def _added_starts(
    mask: BandMask,
    first: int | Tensor,
    tokens: Tensor | None,
    positions: Tensor | None,
    offsets: Tensor | None,
) -> Tensor | None:
    """(batch, keys). The offsets and the positions still count any rows that the model has sliced off."""
    batch, _, queries, keys = mask.shape
    rows = queries if mask.whole is None else mask.whole.shape[2]
    has_positions = positions is not None and positions.ndim == 2 and positions.shape[1] == rows
    given = offsets if offsets is not None else positions if has_positions and mask.right == 0 else None
    if given is None or (offsets is None and rows == 1):
        return None
    own_keys = torch.arange(queries - rows, queries, device=given.device) + first
    if offsets is None:
        starts = _resets(given.expand(batch, rows), None if tokens is None else tokens[:, own_keys])
    else:
        flags = torch.zeros(batch * rows + 1, dtype=torch.bool, device=given.device)
        starts = flags.index_fill(0, offsets.long(), True)[:-1].view(batch, rows)
    return starts.new_zeros(batch, keys).index_copy(1, own_keys, starts)


def _resets(positions: Tensor, tokens: Tensor | None) -> Tensor:
    """Where a row's positions return to their least value, which starts a document. A gap starts none."""
    tokens = torch.ones_like(positions, dtype=torch.bool) if tokens is None else tokens
    least = positions.masked_fill(~tokens, torch.iinfo(positions.dtype).max).amin(1, keepdim=True)
    return tokens & (positions == least) & (tokens.cumsum(1) > 1)
