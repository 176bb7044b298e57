"""Reads the closures that transformers composes its masks from. An unknown one is never guessed at."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils as library

MaskFunction = Callable[..., Any]

# Every closure that a factory returns has the same code.
_NO_TENSOR = torch.empty(0)
_AND = library.and_masks().__code__
_WINDOW = library.sliding_window_overlay(1).__code__
_TWO_SIDED_WINDOW = library.sliding_window_bidirectional_overlay(1).__code__
_CHUNKS = library.chunked_overlay(1, _NO_TENSOR).__code__
_DOCUMENTS = library.packed_sequence_mask_function(_NO_TENSOR).__code__
_BY_POSITION = library.remap_positions_for_packed_sequence(library.causal_mask_function, _NO_TENSOR).__code__


class Rule(NamedTuple):
    """A query sees the keys in its band that are also in its document and its chunk."""

    left: int | None = None
    right: int | None = None
    documents: Tensor | None = None  # (batch, length) ids, equal along each document
    chunks: tuple[int, Tensor] | None = None  # their size, and where each row's first one starts
    positions: Tensor | None = None  # (batch, length), if the rule is applied to these and not to indices


def read_rule(function: MaskFunction) -> Rule | None:
    """None if the function is not a conjunction of parts that the kernels can express."""
    rule = _narrow(Rule(), function)
    # Positions step like indices only inside a document.
    return None if rule is None or (rule.positions is not None and rule.documents is None) else rule


def _narrow(rule: Rule, function: MaskFunction) -> Rule | None:
    if function is library.bidirectional_mask_function:
        return rule
    if function is library.causal_mask_function:
        return rule._replace(right=0)
    code = getattr(function, "__code__", None)
    if code is _AND:
        for part in _captured(function, "mask_functions"):
            narrowed = _narrow(rule, part)
            if narrowed is None:
                return None
            rule = narrowed
        return rule
    if code is _WINDOW or code is _TWO_SIDED_WINDOW:
        size = _captured(function, "sliding_window")
        if not isinstance(size, int) or size < 1:
            return None
        if code is _WINDOW:  # the size counts the query's own key
            return rule._replace(left=_least(rule.left, size - 1))
        return rule._replace(left=_least(rule.left, size), right=_least(rule.right, size))
    if code is _CHUNKS and rule.chunks is None:
        return rule._replace(chunks=(_captured(function, "chunk_size"), _captured(function, "left_padding")))
    if code is _DOCUMENTS and rule.documents is None:
        return rule._replace(documents=_captured(function, "packed_sequence_mask"))
    if code is _BY_POSITION and rule.positions is None and rule.chunks is None:
        rule = rule._replace(positions=_captured(function, "position_ids"))
        return _narrow(rule, _captured(function, "mask_function"))
    return None


def _captured(function: Any, name: str) -> Any:
    return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents


def _least(bound: int | None, other: int) -> int:
    return other if bound is None else min(bound, other)
