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
_OR = library.or_masks().__code__
_SPANS = library.blockwise_overlay(_NO_TENSOR).__code__
_WINDOW = library.sliding_window_overlay(1).__code__
_TWO_SIDED_WINDOW = library.sliding_window_bidirectional_overlay(1).__code__
_CHUNKS = library.chunked_overlay(1, _NO_TENSOR).__code__
_DOCUMENTS = library.packed_sequence_mask_function(_NO_TENSOR).__code__
_BY_POSITION = library.remap_positions_for_packed_sequence(library.causal_mask_function, _NO_TENSOR).__code__
_OWN_WINDOW = "sliding_window_mask_function.<locals>.inner_mask"
FACTORIES = """
    and_masks or_masks blockwise_overlay sliding_window_overlay sliding_window_bidirectional_overlay
    chunked_overlay packed_sequence_mask_function remap_positions_for_packed_sequence
    sliding_window_mask_function
    """.split()  # noqa: SIM905


class Rule(NamedTuple):
    """A query sees the keys in its band or its span that are also in its document and its chunk."""

    left: int | None = None
    right: int | None = None
    documents: Tensor | None = None  # (batch, length) ids, equal along each document
    chunks: tuple[int, Tensor] | None = None  # their size, and where each row's first one starts
    positions: Tensor | None = None  # (batch, length), if the rule is applied to these and not to indices
    spans: Tensor | None = None  # (batch, length) ids of images and the like, or -1
    span_left: int | None = None  # a window that also cuts the spans


def read_rule(function: MaskFunction) -> Rule | None:
    """None if the function is not a conjunction of parts that the kernels can express."""
    rule = _narrow(Rule(), function)
    # Positions step like indices only inside a document.
    return None if rule is None or (rule.positions is not None and rule.documents is None) else rule


def _narrow(rule: Rule, function: MaskFunction) -> Rule | None:
    if function is library.bidirectional_mask_function:
        return rule
    if function is library.causal_mask_function:
        return rule._replace(right=0) if rule.spans is None else None
    if torch.compiler.is_compiling() and not hasattr(function, "made_from"):
        return None
    code = getattr(function, "__code__", None)
    if code is _AND:
        for part in _captured(function, "mask_functions"):
            narrowed = _narrow(rule, part)
            if narrowed is None:
                return None
            rule = narrowed
        return rule
    if code is _OR:
        return _with_spans(rule, _captured(function, "mask_functions"))
    if code is _WINDOW or (code is _TWO_SIDED_WINDOW and rule.spans is None):
        size = _captured(function, "sliding_window")
        if not isinstance(size, int) or size < 1:
            return None
        if code is _WINDOW:  # the size counts the query's own key
            return rule._replace(left=_least(rule.left, size - 1), span_left=_least(rule.span_left, size - 1))
        return rule._replace(left=_least(rule.left, size), right=_least(rule.right, size))
    if code is _CHUNKS and rule.chunks is None:
        return rule._replace(chunks=(_captured(function, "chunk_size"), _captured(function, "left_padding")))
    if code is _DOCUMENTS and rule.documents is None:
        return rule._replace(documents=_captured(function, "packed_sequence_mask"))
    if code is _BY_POSITION and rule.positions is None and rule.chunks is None:
        positions = _captured(function, "position_ids")
        inner = _narrow(rule._replace(positions=positions), _captured(function, "mask_function"))
        if inner is None or inner.spans is None or rule.spans is not None:
            return inner
        return inner._replace(spans=inner.spans.gather(1, positions))
    return _own_window(rule, function)


def _with_spans(rule: Rule, parts: tuple[MaskFunction, ...]) -> Rule | None:
    """A causal band, or else the query's own span."""
    if len(parts) != 2 or getattr(parts[1], "__code__", None) is not _SPANS or rule.right is not None:
        return None
    band = _narrow(Rule(positions=rule.positions), parts[0])
    if band is None or band.right != 0:
        return None
    if band.spans is not None or band.documents is not None or band.chunks is not None:
        return None
    left = rule.left if band.left is None else _least(rule.left, band.left)
    spans = _captured(parts[1], "block_sequence_ids")
    return rule._replace(left=left, right=0, positions=band.positions, spans=spans)


def _own_window(rule: Rule, function: MaskFunction) -> Rule | None:
    """Two encoders define a window of their own. Both of its sizes count the query's key."""
    code = getattr(function, "__code__", None)
    if code is None or code.co_qualname != _OWN_WINDOW or rule.spans is not None:
        return None
    size = _captured(function, "sliding_window")
    if function.__module__.endswith(".modeling_t5gemma2") and not _captured(function, "is_causal"):
        size = (size + 1) // 2, size // 2 + 1
    elif not function.__module__.endswith(".modeling_moonshine_streaming"):
        return None
    left, right = size[0] - 1, max(size[1] - 1, 0)
    return None if left < 0 else rule._replace(left=_least(rule.left, left), right=_least(rule.right, right))


def _captured(function: Any, name: str) -> Any:
    if torch.compiler.is_compiling():
        return function.made_from[name]
    return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents


def _least(bound: int | None, other: int) -> int:
    return other if bound is None else min(bound, other)
