"""One group of query blocks: the rows it reads and writes, its key tiles, and their logits.

Tiles are (blocks, key heads, rows, columns). The query heads that share a key head are stacked along
the rows. A tile holds rows of its own sequence and zeros, so that no NaN elsewhere can reach it.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from warploom.core.dropout import is_kept
from warploom.core.mask_plan import clamped_at
from warploom.core.problem import Descales, Problem
from warploom.core.sequences import Sequences, batched, diagonal_offsets
from warploom.reference.attention.extras import Places, seen
from warploom.reference.attention.schedule import TILE_KEYS, Group, reach
from warploom.reference.attention.scores import from_products_, working_dtype

# Below this it overflows in base 2, so the kernels take it as -inf.
_LOWEST_BIAS = torch.finfo(torch.float32).min * math.log(2)


class Buffer:
    """A result, (..., rows, heads, dim), with one spare row that takes what padding writes."""

    def __init__(self, shape: tuple[int, ...], fill: float, dtype: torch.dtype, device: torch.device) -> None:
        self.rows_per_entry = shape[-3]
        self.flat = torch.full((math.prod(shape[:-2]) + 1, *shape[-2:]), fill, dtype=dtype, device=device)
        # Detached, since autograd forbids in-place edits of a view that a custom function returns.
        self.tensor = self.flat[:-1].view(shape).detach()


class Rows(NamedTuple):
    """Which rows of one side a tile holds."""

    entry: Tensor  # (blocks, 1), or like `row` if they are pages
    row: Tensor  # (blocks, rows); 0 at padding
    padding: Tensor  # (blocks, rows)
    key_heads: int
    dtype: torch.dtype

    def read(self, x: Tensor, descale: Tensor | None = None) -> Tensor:
        """`descale` is (blocks, key heads). It comes before the padding, which stays 0 whatever it holds."""
        rows = batched(x)[self.entry, self.row].to(self.dtype)
        if descale is not None:
            torch.unflatten(rows, 2, (self.key_heads, -1)).mul_(descale[:, None, :, None, None])
        tile = rows.transpose(1, 2).masked_fill(self.padding[:, None, :, None], 0)
        tile = tile.reshape(len(tile), self.key_heads, -1, tile.shape[-1])
        return tile

    def write(self, buffer: Buffer, tile: Tensor) -> None:
        buffer.flat.index_copy_(0, *self._flatten(buffer, tile))

    def add(self, buffer: Buffer, tile: Tensor) -> None:
        buffer.flat.index_add_(0, *self._flatten(buffer, tile))

    def _flatten(self, buffer: Buffer, tile: Tensor) -> tuple[Tensor, Tensor]:
        index = (self.entry * buffer.rows_per_entry + self.row).masked_fill(
            self.padding, len(buffer.flat) - 1
        )
        by_head = tile.to(buffer.flat.dtype).reshape(len(tile), -1, index.shape[1], tile.shape[-1])
        return index.flatten(), by_head.transpose(1, 2).flatten(0, 1)


class KeyTile(NamedTuple):
    rows: Rows
    position: Tensor  # (blocks, 1, keys) in the sequence
    k: Tensor
    v: Tensor


class QueryBlocks:
    def __init__(self, problem: Problem, sequences: Sequences, group: Group) -> None:
        self.problem, self.group, self.dtype = problem, group, working_dtype(problem)
        q_entry, q_start, len_q = (x[group.sequence, None] for x in sequences.queries)
        self._k_entry, self._k_start, len_k = (x[group.sequence, None] for x in sequences.keys)

        position = group.first_row[:, None] + torch.arange(group.height, device=len_q.device)
        self.rows = self._rows(q_entry, q_start + position, padding=position >= len_q)
        self._descales = Descales(*(x if x is None else x[group.sequence] for x in problem.descales))

        dropped = 0 if problem.dropped is None else problem.dropped[group.sequence, None].clamp(min=0)
        self._extents = [x[..., None, None] for x in (q_start, len_q, len_k + dropped - len_q)]
        left, right = reach(problem)
        self._diagonal = position + diagonal_offsets(problem, sequences)[group.sequence, None]
        self._first_key = (self._diagonal - left).clamp(min=0)
        self._end_key = (self._diagonal + right + 1).minimum(len_k).masked_fill(self.rows.padding, 0)
        # A row that sees no key has no effect, whatever it holds.
        self.live_rows = self.rows._replace(padding=self._end_key <= self._first_key)
        self.q = self.live_rows.read(problem.q, self._descales.q)
        self._qv = None if problem.qv is None else self.live_rows.read(problem.qv, self._descales.q)

    def key_tiles(self) -> Iterator[KeyTile]:
        first, end = self._first_key[:, :1], self._end_key.amax(1, keepdim=True)
        for start in range(0, self.group.width, TILE_KEYS):
            position = first + torch.arange(
                start, min(start + TILE_KEYS, self.group.width), device=end.device
            )
            rows = self._through_pages(self._rows(self._k_entry, self._k_start + position, position >= end))
            k, v = rows.read(self.problem.k, self._descales.k), rows.read(self.problem.v, self._descales.v)
            yield KeyTile(rows, position[:, None], k, v)

    def scores(self, keys: KeyTile) -> Tensor:
        """The scaled and capped products."""
        products = self.q @ keys.k.mT
        return from_products_(products if self._qv is None else products + self._qv @ keys.v.mT, self.problem)

    def to_logits_(self, scores: Tensor, keys: KeyTile) -> Tensor:
        """Apply ALiBi, the bias and the masks, in place."""
        by_head = self.by_head(scores)
        if self.problem.alibi_slopes is not None:
            slopes = self.problem.alibi_slopes[self.group.sequence].to(self.dtype)
            distance = (keys.position - self._diagonal[..., None]).abs().to(self.dtype)
            by_head.addcmul_(slopes[:, :, None, None], distance[:, None], value=-1)
        if (extras := self.problem.extras) is not None:
            places = self.places(keys)
            if extras.bias is not None:
                added = clamped_at(extras.bias, *places).to(self.dtype)
                by_head += added.masked_fill_(added < _LOWEST_BIAS, -math.inf)
            for shown in seen(extras, places, *self._extents):
                by_head.masked_fill_(~shown, -math.inf)
        hidden = (keys.position < self._first_key[..., None]) | (keys.position >= self._end_key[..., None])
        by_head.masked_fill_(hidden[:, None], -math.inf)
        return scores

    def places(self, keys: KeyTile) -> Places:
        sequence, first_row = (x[:, None, None, None] for x in (self.group.sequence, self.group.first_row))
        head = torch.arange(self.problem.q.shape[-2], device=self.q.device)[None, :, None, None]
        row = first_row + torch.arange(self.group.height, device=self.q.device)[:, None]
        return Places(sequence, head, row, keys.position[:, None])

    def by_head(self, tile: Tensor) -> Tensor:
        return tile.view(len(tile), -1, self.group.height, tile.shape[-1])

    def dropout_factors(self, keys: KeyTile) -> Tensor:
        """What each weight is multiplied by: 0, or 1 / (1 - p)."""
        dropout = self.problem.dropout
        assert dropout is not None
        kept = is_kept(dropout, *self.places(keys))
        return kept.view(*self.q.shape[:-1], -1).to(self.dtype).div_(1 - dropout.p)

    def sink_logits(self) -> Tensor:
        """Each row's sink as a tile of one column: -inf if there are none."""
        shape = (*self.q.shape[:-1], 1)
        if self.problem.sink is None:
            return self.q.new_full(shape, -math.inf)
        finite = self.problem.sink.to(self.dtype).clamp(max=torch.finfo(self.dtype).max)  # inf - inf is NaN
        per_row = finite.repeat_interleave(self.group.height)
        return per_row.view(shape[1:]).expand(shape)

    def _through_pages(self, rows: Rows) -> Rows:
        table, (pages, size, *_) = self.problem.page_table, self.problem.k.shape
        if table is None:
            return rows
        return rows._replace(
            entry=table[rows.entry, rows.row // size].clamp(0, pages - 1), row=rows.row % size
        )

    def _rows(self, entry: Tensor, row: Tensor, padding: Tensor) -> Rows:
        return Rows(entry, row.masked_fill(padding, 0), padding, self.problem.k.shape[-2], self.dtype)
