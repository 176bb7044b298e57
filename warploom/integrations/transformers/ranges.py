"""A layout, or a packed batch's offsets, as `key_ranges`."""

import torch
from torch import Tensor

from warploom.integrations.transformers.layout import Layout
from warploom.reference.ranges import document_ranges


def of_layout(layout: Layout) -> Tensor:
    """All that one interval can say: neither the holes in the padding, nor a span that is split."""
    own, tokens = layout.own_keys(), layout.tokens
    start = torch.zeros(layout.batch, layout.queries, dtype=torch.int64, device=layout.device)
    end = start + layout.keys
    if layout.first is not None and layout.facts.spans != "split":
        start = start if layout.left is None else start + own - layout.left
        end = end if layout.right is None else end.minimum(own + layout.right + 1)
        if layout.spans is not None:
            spans = layout.spans if tokens is None else layout.spans.masked_fill(~tokens, -1)
            span_start, span_end = _run_of(spans, own)
            if layout.span_left is not None:
                span_start = span_start.maximum(own - layout.span_left)
            inside = spans[:, own] >= 0
            start, end = (
                start.minimum(span_start).where(inside, start),
                end.maximum(span_end).where(inside, end),
            )
    if layout.starts is not None:
        document_start, document_end = _run_of(layout.starts.cumsum(1), own)
        start, end = start.maximum(document_start), end.minimum(document_end)
    if tokens is not None and layout.facts.padding != "holes":
        first_token = (tokens.cumsum(1) == 0).sum(1, keepdim=True)
        start, end = start.maximum(first_token), end.minimum(first_token + tokens.sum(1, keepdim=True))
    if tokens is not None and layout.first is not None and not layout.exact:
        end = end.where(tokens[:, own], start)  # the padding's rows cost nothing
    return torch.stack([start, end], -1)[:, :, None].int()


def of_offsets(
    cu_q: Tensor, cu_k: Tensor, q: Tensor, k: Tensor, window: tuple[int | None, int | None]
) -> Tensor:
    """For a dense (batch, length, heads, dim) call, whose rows the offsets count from the batch's first."""
    row, sequence = _sequences(cu_q, q)
    start, end = cu_k[sequence], cu_k[sequence + 1]
    own, (left, right) = end - (cu_q[sequence + 1] - row), window
    start = start if left is None else start.maximum(own - left)
    end = end if right is None else end.minimum(own + right + 1)
    return _in_rows(torch.stack([start, end.where(row < cu_q[-1], start)], -1)[:, :, None], k)


def beside_a_matrix(cu_q: Tensor, cu_k: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """Rows past the offsets' end, such as DeepSeek-V4's compressed keys, are left to the model's mask."""
    row, sequence = _sequences(cu_q, q)
    rest = torch.stack([cu_k[-1] * (row < cu_q[-1]), torch.full_like(row, k.shape[0] * k.shape[1])], -1)
    return _in_rows(torch.stack([torch.stack([cu_k[sequence], cu_k[sequence + 1]], -1).long(), rest], 2), k)


def _run_of(ids: Tensor, own: Tensor) -> tuple[Tensor, ...]:
    return document_ranges(ids)[:, own, 0].long().unbind(-1)


def _sequences(offsets: Tensor, q: Tensor) -> tuple[Tensor, Tensor]:
    row = torch.arange(q.shape[0] * q.shape[1], device=q.device).view(q.shape[:2])
    return row, torch.searchsorted(offsets[1:-1].long(), row, right=True)


def _in_rows(ranges: Tensor, k: Tensor) -> Tensor:
    return (ranges - torch.arange(k.shape[0], device=k.device)[:, None, None, None] * k.shape[1]).int()
