"""Which rows each rank of a ring holds, and what one rank's queries see of another's keys.

The zigzag order that balances a causal mask is from Zilin Zhu's ring-flash-attention.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

ALL = slice(None)


class Block(NamedTuple):
    """The part of one step's scores that the mask leaves, and the options of the call that computes it."""

    queries: slice
    keys: slice
    options: dict[str, Any]


class Plan(NamedTuple):
    size: int  # of the ring
    rows: int  # on each rank
    zigzag: bool
    left: int | None = None  # the band, over the whole sequence
    right: int | None = None

    def pieces(self, rank: int) -> list[range]:
        """The rank's rows of the whole sequence. They rise, so any interval of it is an interval of them."""
        if not self.zigzag or self.size == 1:
            return [range(rank * self.rows, (rank + 1) * self.rows)]
        half = self.rows // 2
        return [range(piece * half, (piece + 1) * half) for piece in (rank, 2 * self.size - 1 - rank)]

    def block(self, rank: int, source: int, offsets: Tensor | None, device: torch.device) -> Block | None:
        """None if the rank sees none of the source's keys. `offsets` are those of any packed sequences."""
        has_band = (self.left, self.right) != (None, None)
        if offsets is None and not has_band:
            return Block(ALL, ALL, {})
        own, theirs, pairs = self.pieces(rank), self.pieces(source), self._seen(rank, source)
        if not pairs:
            return Block(ALL, ALL, _packed(offsets, offsets)) if source == rank else None  # there are no rows
        (rows, own), (keys, theirs) = _hull(own, [i for i, _ in pairs]), _hull(theirs, [j for _, j in pairs])
        options: dict[str, Any] = {}
        is_masked = not all(self._sees(a, b, whole=True) for a in own for b in theirs)
        # A rank's own rows keep their order, and keep their distances if they are one piece.
        if source == rank and (self.left, self.right) == (None, 0):
            options, is_masked = {"causal": True}, False
        elif source == rank and len(own) == 1:
            options, is_masked = {"window_size": (self.left, self.right)}, False
        if offsets is None and not is_masked:
            return Block(rows, keys, options)

        q_at, k_at = positions(own, device), positions(theirs, device)
        first: Tensor | int = 0
        if offsets is not None:
            cu_q, cu_k = (torch.searchsorted(at, offsets, out_int32=True) for at in (q_at, k_at))
            options |= _packed(cu_q, cu_k)
            first = cu_k[(torch.searchsorted(offsets, q_at, right=True) - 1).clamp(min=0)]
        if is_masked:
            whole = self.size * self.rows
            left, right = (whole if side is None else min(side, whole) for side in (self.left, self.right))
            ends = [torch.searchsorted(k_at, edge) - first for edge in (q_at - left, q_at + right + 1)]
            ranges = torch.stack(ends, -1).clamp(min=0).int()[:, None]
            options["key_ranges"] = ranges[None] if offsets is None else ranges
        return Block(rows, keys, options)

    def _seen(self, rank: int, source: int) -> list[tuple[int, int]]:
        """The pairs of pieces in which some query sees some key."""
        own, theirs = self.pieces(rank), self.pieces(source)
        return [(i, j) for i, a in enumerate(own) for j, b in enumerate(theirs) if self._sees(a, b)]

    def _sees(self, queries: range, keys: range, whole: bool = False) -> bool:
        left, right = (math.inf if side is None else side for side in (self.left, self.right))
        least, most = keys.start - (queries.stop - 1), keys.stop - 1 - queries.start
        if whole:
            return -left <= least and most <= right
        return bool(queries) and -left <= most and least <= right


@lru_cache(maxsize=256)
def hops(plan: Plan) -> int:
    """How far the keys must travel. Under a window, the ranks beyond may have no use for them."""
    if plan.left is None:
        return plan.size - 1
    ranks = range(plan.size)
    useful = (step for step in ranks if any(plan._seen(rank, (rank - step) % plan.size) for rank in ranks))
    return max(useful, default=0)


def positions(pieces: list[range], device: torch.device | str) -> Tensor:
    return torch.cat([torch.arange(piece.start, piece.stop, device=device) for piece in pieces])


def _hull(pieces: list[range], chosen: list[int]) -> tuple[slice, list[range]]:
    first, end, rows = min(chosen), max(chosen) + 1, len(pieces[0])
    return slice(first * rows, end * rows), pieces[first:end]


def _packed(cu_q: Tensor | None, cu_k: Tensor | None) -> dict[str, Any]:
    return {"cu_seqlens_q": cu_q, "cu_seqlens_k": cu_k}
