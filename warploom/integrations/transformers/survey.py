"""The adapter's one wait for the device: it reads what decides a mask's kernel and its calls' shapes."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from warploom.core.conditions import require
from warploom.integrations.transformers.band import BandMask, Facts


def survey(mask: BandMask, more: Sequence[Tensor | int]) -> tuple[Facts, list[int]]:
    """Also reads `more`, in the same transfer. It waits for nothing if all is known already."""
    if mask.facts is not None:
        return mask.facts, _read(more)
    before, after, holes, has_spans, split, *values = _read([*_padding(mask), *_spans(mask), *more])
    facts = Facts(
        "holes"
        if holes
        else "both"
        if before and after
        else "left"
        if before
        else "right"
        if after
        else "none",
        "none" if not has_spans else "split" if split else "whole",
    )
    return facts, values


def assume(mask: BandMask) -> Facts:
    """What holds whatever the values are, for a graph, which cannot read them."""
    if mask.facts is not None:
        return mask.facts
    split = _spans(mask)[1]
    if isinstance(split, Tensor) and mask.trusts_spans:
        require(~split, "other tokens lie within a bidirectional span: run this batch without torch.compile")
    spans = "none" if mask.spans is None else "whole" if mask.trusts_spans else "split"
    return Facts("none" if mask.tokens is None else "holes", spans)  # type: ignore[arg-type]


def _read(values: Sequence[Tensor | int]) -> list[int]:
    tensors = [x for x in values if isinstance(x, Tensor)]
    read = iter(
        torch.stack([x.to(tensors[0].device, torch.int64) for x in tensors]).tolist() if tensors else ()
    )
    return [next(read) if isinstance(x, Tensor) else x for x in values]


def _padding(mask: BandMask) -> tuple[Tensor | int, ...]:
    """Whether some row has padding at its start, after a token, and between two tokens."""
    if (tokens := mask.tokens) is None or not tokens.numel():
        return False, False, False
    padding = ~tokens
    if mask.first_query is not None:
        in_use = torch.arange(mask.shape[3], device=tokens.device) < mask.first_query + mask.shape[2]
        tokens, padding = tokens & in_use, padding & in_use
    runs = tokens[:, 0] + (tokens[:, 1:] & padding[:, :-1]).sum(1)
    return padding[:, 0].any(), (tokens[:, :-1] & padding[:, 1:]).any(), (runs > 1).any()


def _spans(mask: BandMask) -> tuple[Tensor | int, ...]:
    """Whether some query is in a span, and whether a document has two runs of one span."""
    if mask.spans is None or mask.first_query is None:
        return False, False
    ids = mask.spans.long() if mask.tokens is None else mask.spans.long().masked_fill(~mask.tokens, -1)
    if mask.starts is not None:
        ids = torch.where(ids >= 0, ids + mask.starts.cumsum(1) * (ids.amax() + 1), -1)
    begins = pad(ids[:, 1:] != ids[:, :-1], (1, 0), value=True)
    runs = ids.masked_fill(~begins, -1).sort(1).values
    own = mask.spans[:, torch.arange(mask.shape[2], device=ids.device) + mask.first_query]
    return (own >= 0).any(), ((runs[:, 1:] == runs[:, :-1]) & (runs[:, 1:] >= 0)).any()
