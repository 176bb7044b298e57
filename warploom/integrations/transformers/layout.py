"""Turns a `BandMask` into the lengths of one attention call."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from warploom.core.conditions import known
from warploom.integrations.transformers.band import BandMask
from warploom.interface.notices import warn_once

_PARTED = (
    "warploom starts a document wherever position_ids return to their least value, as flash attention does "
    "for a packed batch. Eager attention does not when there is a cache or an attention_mask, so the results "
    "differ, and later steps on this cache will see all of its documents. If the batch is packed, pass "
    "cu_seq_lens_q and cu_seq_lens_k, or use_cache=False and no attention_mask. If it is one document, pass "
    'a 4D attention_mask or use attn_implementation="sdpa".'
)


class Side(NamedTuple):
    """The queries or the keys. They are packed if there are offsets."""

    offsets: Tensor | None = None
    order: Tensor | None = None  # of the batch's rows: the tokens, and then the padding
    used: Tensor | None = None

    def arrange(self, x: Tensor) -> Tensor:
        if self.offsets is None:
            return x
        if self.order is None:
            return x.flatten(0, 1)
        return x[self.order // x.shape[1], self.order % x.shape[1]]

    def restore(self, out: Tensor, batch: int, length: int) -> Tensor:
        if self.order is not None:
            out = torch.empty_like(out).index_copy(0, self.order, out)
        return out.view(batch, length, *out.shape[-2:])


def layout_of(
    mask: BandMask, device: torch.device, position_ids: Tensor | None, cu_seqlens: Tensor | None
) -> tuple[Side, Side]:
    """Worked out in a model's first layer, and kept in the mask for the others."""
    kept = mask.layout
    if kept is None or kept[0] != device or kept[1] is not position_ids or kept[2] is not cu_seqlens:
        kept = device, position_ids, cu_seqlens, _lay_out(mask, device, position_ids, cu_seqlens)
        if not torch.compiler.is_compiling():  # a checkpointed layer of a graph may have no side effect
            mask.layout = kept
    sides: tuple[Side, Side] = kept[3]
    return sides


def _lay_out(
    mask: BandMask, device: torch.device, position_ids: Tensor | None, cu_seqlens: Tensor | None
) -> tuple[Side, Side]:
    batch, _, queries, keys = mask.shape
    k_tokens, starts = (None if x is None else x.to(device) for x in (mask.tokens, mask.starts))
    first = mask.first_query.to(device) if isinstance(mask.first_query, Tensor) else mask.first_query
    if first is None and cu_seqlens is not None:
        first = 0  # an encoder's self-attention
    if first is None:
        if k_tokens is None:
            return Side(), Side()
        return Side(), _packed(k_tokens, torch.arange(batch, device=device) * keys)

    # The offsets and the positions still count any rows that the model has sliced off.
    rows = queries if mask.whole is None else mask.whole.shape[2]
    own_keys = torch.arange(queries - rows, queries, device=device) + first
    row_tokens = None if k_tokens is None else k_tokens[:, own_keys]
    q_tokens = None if row_tokens is None else row_tokens[:, rows - queries :]
    row_starts = None
    if cu_seqlens is not None:
        flags = torch.zeros(batch * rows + 1, dtype=torch.bool, device=device)
        row_starts = flags.index_fill(0, cu_seqlens.long(), True)[:-1].view(batch, rows)
    elif mask.right == 0 and position_ids is not None:
        row_starts = _resets(position_ids, row_tokens, batch, rows)
    if row_starts is not None:
        placed = row_starts.new_zeros(batch, keys).index_copy(1, own_keys, row_starts)
        is_inferred = cu_seqlens is None and not torch.compiler.is_compiling()
        if is_inferred and (starts is None or (placed & ~starts).any()):
            warn_once(_PARTED, "position_ids")
        starts = placed if starts is None else starts | placed

    used = first + queries
    full = not isinstance(used, Tensor) and known(used == keys)
    if k_tokens is None and starts is None:
        lengths = None if full else torch.zeros(batch, dtype=torch.int32, device=device) + used
        return Side(), Side(used=None if lengths is None else lengths.int())
    if not full:
        in_use = (torch.arange(keys, device=device) < used).expand(batch, keys)
        k_tokens = in_use if k_tokens is None else k_tokens & in_use

    if starts is None:
        k_first = torch.arange(batch, device=device) * keys
    else:  # the number of documents sizes the call, so this waits for the device
        k_first = pad(starts.expand(batch, keys)[:, 1:], (1, 0), value=True).flatten().nonzero()[:, 0]
    q_first = k_first // keys * queries + (k_first % keys - first).clamp(0, queries)
    return _packed(q_tokens, q_first, batch * queries), _packed(k_tokens, k_first, batch * keys)


def _packed(tokens: Tensor | None, first_rows: Tensor, rows: int = 0) -> Side:
    """Padding goes to the end and is not cut off, so that no shape depends on the data."""
    if tokens is None:
        return Side(torch.cat([first_rows, first_rows.new_full((1,), rows)]).int())
    before = pad(tokens.flatten().cumsum(0), (1, 0))
    return Side(torch.cat([before[first_rows], before[-1:]]).int(), (~tokens).flatten().argsort(stable=True))


def _resets(position_ids: Tensor, tokens: Tensor | None, batch: int, queries: int) -> Tensor | None:
    """Where a row's positions return to their least value, which starts a document. A gap starts none."""
    if position_ids.ndim != 2 or queries == 1 or position_ids.shape[1] != queries:
        return None
    positions = position_ids.expand(batch, queries)
    tokens = torch.ones_like(positions, dtype=torch.bool) if tokens is None else tokens
    least = positions.masked_fill(~tokens, torch.iinfo(positions.dtype).max).amin(1, keepdim=True)
    resets = tokens & (positions == least) & (tokens.cumsum(1) > 1)
    return resets if torch.compiler.is_compiling() or resets.any() else None
