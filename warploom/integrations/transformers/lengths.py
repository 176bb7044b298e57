"""A layout as the lengths of a variable-length call, or of a call on a cache."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from warploom.integrations.transformers.layout import Layout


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


def sides(layout: Layout) -> tuple[Side, Side]:
    """Padding on the right is only counted. Any other is moved out of the way, which copies the operands."""
    batch, queries, keys, first = layout.batch, layout.queries, layout.keys, layout.first
    tokens, starts, device = layout.tokens, layout.starts, layout.device
    if starts is None and tokens is None:
        return Side(), Side(used=_in_use(layout))
    if starts is None and tokens is not None and layout.facts.padding == "right":
        counted = Side(used=tokens.sum(1, dtype=torch.int32))
        if first is None or queries == keys:
            return Side() if first is None else counted, counted

    if starts is None:
        k_first = torch.arange(batch, device=device) * keys
    elif layout.documents is None:
        k_first = starts.flatten().nonzero()[:, 0]
    else:
        k_first = starts.flatten().nonzero_static(size=layout.documents)[:, 0]
    if first is None:
        return Side(), _packed(tokens, k_first)
    q_tokens = None if tokens is None else tokens[:, layout.own_keys()]
    if tokens is None and not layout.is_full:
        tokens = (torch.arange(keys, device=device) < first + queries).expand(batch, keys)
    q_first = k_first // keys * queries + (k_first % keys - first).clamp(0, queries)
    return _packed(q_tokens, q_first, batch * queries), _packed(tokens, k_first, batch * keys)


def cache_bounds(layout: Layout) -> tuple[Tensor | None, Tensor | None]:
    """Each row's first key and its end, where its tokens are one run. Only a lone query may have `starts`."""
    start, end = None, _in_use(layout)
    if layout.tokens is not None:
        start = (layout.tokens.cumsum(1) == 0).sum(1, dtype=torch.int32)
        if layout.first is None:
            end = start + layout.tokens.sum(1, dtype=torch.int32)
    if layout.starts is not None:
        index = torch.arange(layout.keys, device=layout.device)
        own = torch.where(layout.starts & (index <= layout.own_keys()), index, 0).amax(1).int()
        start = own if start is None else start.maximum(own)
    return start if start is None or end is None else start.minimum(end), end


def _in_use(layout: Layout) -> Tensor | None:
    if layout.first is None or layout.is_full:
        return None
    return (
        torch.zeros(layout.batch, dtype=torch.int32, device=layout.device) + layout.first + layout.queries
    ).int()


def _packed(tokens: Tensor | None, first_rows: Tensor, rows: int = 0) -> Side:
    """Padding goes to the end and is not cut off, so that no shape depends on the data."""
    if tokens is None:
        return Side(torch.cat([first_rows, first_rows.new_full((1,), rows)]).int())
    before = pad(tokens.flatten().cumsum(0), (1, 0))
    return Side(torch.cat([before[first_rows], before[-1:]]).int(), (~tokens).flatten().argsort(stable=True))
