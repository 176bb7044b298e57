"""Cuts the queries into blocks, each inside one sequence, and groups blocks of like size."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from warploom.core.problem import Problem
from warploom.core.sequences import Sequences, diagonal_offsets, on_host

BLOCK_ROWS = 128
TILE_KEYS = 512
# Elements in a step's largest temporary: a CPU wants it in cache, an accelerator wants few launches.
_CPU_STEP = 2**20
_ACCELERATOR_STEP = 2**25
_MOST_WASTE = 2  # scores computed for each that is needed
_FEW_SCORES = 2**20  # up to here, more and smaller steps would cost more than they save


class Group(NamedTuple):
    """Query blocks that are computed as one batch, padded to one size."""

    sequence: Tensor  # (blocks,)
    first_row: Tensor  # (blocks,) counted from the start of the sequence
    height: int  # no block has more rows
    width: int  # no block sees more keys


def groups(problem: Problem, sequences: Sequences) -> Iterator[Group]:
    """Groups that hold every query row of every sequence once."""
    if problem.q.numel() == 0 or problem.batch == 0:
        return iter(())
    if not problem.ragged and problem.dropped is None:
        return _from_shapes(problem)
    if on_host(problem.q) or _may_wait(problem):
        return _from_lengths(problem, sequences)
    return _from_bounds(problem, sequences)


def reach(problem: Problem) -> tuple[int, int]:
    """The band's (left, right), cut to a size that hides no more keys and cannot overflow."""
    everything = problem.q.shape[-3] + problem.key_rows + (0 if problem.dropped is None else 2**31)
    left, right = (everything if n is None else min(n, everything) for n in (problem.left, problem.right))
    return left, right


def _from_shapes(problem: Problem) -> Iterator[Group]:
    len_q, len_k = problem.q.shape[1], problem.k.shape[1]
    left, right = reach(problem)
    offset = len_k - len_q if problem.bottom_right else 0
    sequence = torch.arange(problem.batch, device=problem.q.device)
    for first in range(0, len_q, BLOCK_ROWS):
        end = min(first + BLOCK_ROWS, len_q)
        width = min(end + offset + right, len_k) - max(first + offset - left, 0)
        yield from _split(problem, Group(sequence, torch.full_like(sequence, first), end - first, width))


def _may_wait(problem: Problem) -> bool:
    """Reading the lengths once is far cheaper than covering any that they might be. A server never waits."""
    q = problem.q
    return not (problem.serving or q.is_meta or (q.is_cuda and torch.cuda.is_current_stream_capturing()))


def _from_lengths(problem: Problem, sequences: Sequences) -> Iterator[Group]:
    """Read the lengths, and take the largest blocks that do not waste too much at the mask's edges."""
    sides = sequences.queries.length, sequences.keys.length, diagonal_offsets(problem, sequences)
    lengths, rows = torch.stack(sides).cpu(), BLOCK_ROWS
    found = _alike(*_cut(problem, lengths, rows))
    if _scores_in(found) * problem.q.shape[-2] > _FEW_SCORES:
        needed = int(_cut(problem, lengths, 1)[-1].sum())
        while rows > 1 and _scores_in(found) > _MOST_WASTE * needed:
            rows //= 2
            found = _alike(*_cut(problem, lengths, rows))
    for group in found:
        sequence, first = (x.to(problem.q.device) for x in (group.sequence, group.first_row))
        yield from _split(problem, group._replace(sequence=sequence, first_row=first))


def _cut(problem: Problem, lengths: Tensor, rows: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each block's sequence, first row, height and width. `lengths` stacks len_q, len_k and the diagonal."""
    sequence, first = _number_blocks(lengths[0], rows, int(_blocks_in(lengths[0], rows).sum()))
    (len_q, len_k, offset), (left, right) = lengths[:, sequence], reach(problem)
    end = (first + rows).minimum(len_q)
    widths = ((end + offset + right).minimum(len_k) - (first + offset - left).clamp(min=0)).clamp(min=0)
    return sequence, first, end - first, widths


def _alike(sequence: Tensor, first: Tensor, heights: Tensor, widths: Tensor) -> list[Group]:
    """Put together the blocks that need little padding to match."""
    classes, order = (_size_class(heights) * 256 + _size_class(widths)).sort(stable=True)
    parts = torch.split(order, torch.unique_consecutive(classes, return_counts=True)[1].tolist())
    return [Group(sequence[at], first[at], int(heights[at].max()), int(widths[at].max())) for at in parts]


def _scores_in(found: list[Group]) -> int:
    return sum(len(group.sequence) * group.height * group.width for group in found)


def _from_bounds(problem: Problem, sequences: Sequences) -> Iterator[Group]:
    """Cover any lengths that the shapes allow, without reading them. Surplus blocks hold no row."""
    rows, batch = problem.q.shape[-3], problem.batch
    if problem.q_lengths.offsets is None:
        height = min(rows, BLOCK_ROWS)
        count = batch * -(-rows // height)
    else:
        # Each sequence may end in a partial block. At the mean length, that at most doubles the rows.
        height = min(-(-rows // batch), BLOCK_ROWS)
        count = (rows + batch * (height - 1)) // height
    width = min(height + sum(reach(problem)), problem.key_rows)
    return _split(problem, Group(*_number_blocks(sequences.queries.length, height, count), height, width))


def _blocks_in(lengths: Tensor, height: int) -> Tensor:
    return (lengths + height - 1) // height


def _number_blocks(lengths: Tensor, height: int, count: int) -> tuple[Tensor, Tensor]:
    """The sequence and first row of `count` blocks. Any surplus lies past the last sequence's end."""
    blocks = _blocks_in(lengths, height)
    ends = blocks.cumsum(0)
    number = torch.arange(count, device=lengths.device)
    sequence = torch.searchsorted(ends, number, right=True).clamp(max=len(lengths) - 1)
    return sequence, (number - (ends - blocks)[sequence]) * height


def _size_class(sizes: Tensor) -> Tensor:
    """Sizes of one class are within a factor of the square root of 2."""
    return (2 * (sizes + 1.0).log2()).long()


def _split(problem: Problem, group: Group) -> Iterator[Group]:
    """Cut a group into steps of bounded memory."""
    width = max(group.width, 0) if problem.k.numel() else 0
    keys, dim = min(width, TILE_KEYS), max(problem.q.shape[-1], problem.v.shape[-1])
    per_block = max(problem.q.shape[-2] * group.height * max(keys, dim), problem.k.shape[-2] * keys * dim)
    blocks = max((_CPU_STEP if problem.q.is_cpu else _ACCELERATOR_STEP) // per_block, 1)
    for start in range(0, len(group.sequence), blocks):
        step = slice(start, start + blocks)
        yield Group(group.sequence[step], group.first_row[step], group.height, width)
