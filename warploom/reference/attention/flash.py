"""Hands a call to the FlashAttention-2 inside torch, on a GPU for which warploom has no kernel.

Unlike SDPA, its operators take packed sequences, windows and a bottom-right mask, and return the LSE. They
trust their lengths, leave rows outside all sequences unwritten, and give a row with no key an LSE of +inf.
"""

import math
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention

from warploom.core.problem import Lengths, Problem
from warploom.core.sequences import batched, spans_of
from warploom.reference.attention.fused import is_plain
from warploom.reference.attention.tiled import Gradients, Upstream

_ALIGNMENT = 16  # bytes
_MOST_ROWS = 2**29
_MOST_SEQUENCES = 2**15  # they and the gaps between them lie along a grid's y axis
_BLOCK_ROWS, _MOST_IDLE_BLOCKS = 128, 2**17  # that many take an estimated millisecond to start and end
_WIDEST_ANYWHERE = 192  # beyond it, the backward runs on some GPUs only for dim 256 without dropout


class _Side(NamedTuple):
    """The queries or the keys, as the operators want them: packed, unless the whole call is dense."""

    offsets: Tensor | None
    longest: int  # a bound
    outside: Tensor | None = None  # (rows, 1, 1): the rows that lie in no sequence

    def laid_out(self, x: Tensor) -> Tensor:
        steps = [step * x.itemsize for step in x.stride()[:-1]]
        if x.stride(-1) != 1 or any(each % _ALIGNMENT for each in (x.storage_offset() * x.itemsize, *steps)):
            x = x.clone(memory_format=torch.contiguous_format)
        x = x if self.offsets is None else x.flatten(0, -3)
        return (
            self.cleared(x) if x.requires_grad and torch.is_grad_enabled() else x
        )  # for its gradient's sake

    def cleared(self, x: Tensor) -> Tensor:
        return x if self.outside is None else x.masked_fill(self.outside, 0)


def takes(problem: Problem) -> bool:
    """Whether the call has the same meaning there. Dropout is left to the caller."""
    q, dim = problem.q, problem.q.shape[-1]
    return (
        is_available(problem)
        and is_plain(problem._replace(dropout=None))
        and not problem.precise
        and problem.dropped is None
        and problem.splits != 1  # its splits follow the batch
        and dim % 8 == 0
        and (dim <= _WIDEST_ANYWHERE or (dim == 256 and problem.dropout is None))
        and 0 < problem.batch <= _MOST_SEQUENCES
        and max(q.shape[:-2].numel(), problem.k.shape[:-2].numel()) < _MOST_ROWS
        and _window(problem) is not None
    )


def is_available(problem: Problem) -> bool:
    """torch's own test of the GPU and the dtype, which also heeds `sdpa_kernel`."""
    if not problem.q.is_cuda or torch.version.hip:
        return False
    row = batched(problem.q)[:1, :1].transpose(1, 2).detach().contiguous()
    return can_use_flash_attention(SDPAParams(row, row, row, None, 0.0, False, False))


def forward(problem: Problem) -> tuple[Tensor, Tensor]:
    """Out has torch's autograd, which alone knows the mask of a dropout."""
    # Only the forward takes seqused_k, and with it the quick path for decoding.
    is_cache = problem.k_lengths.used is not None and problem.q_lengths.used is None and not problem.dropout
    queries, keys = _sides(problem, is_cache)
    out, lse, *_ = torch.ops.aten._flash_attention_forward(
        queries.laid_out(problem.q),
        *map(keys.laid_out, (problem.k, problem.v)),
        *_lengths(queries, keys),
        problem.dropout.p if problem.dropout else 0.0,
        return_debug_mask=False,
        seqused_k=spans_of(problem.k, problem.k_lengths, problem.batch).length.int() if is_cache else None,
        **_options(problem),
    )
    keyless = lse.isposinf() if queries.outside is None else lse.isposinf() | queries.outside.flatten()
    lse = lse.detach().masked_fill(keyless, -math.inf)
    if queries.offsets is not None and problem.q.ndim == 4:
        lse = lse.unflatten(1, problem.q.shape[:2]).transpose(0, 1)
    return queries.cleared(out).reshape(problem.out_shape).contiguous(), lse.contiguous()


def backward(problem: Problem, upstream: Upstream) -> Gradients:
    queries, keys = _sides(problem)
    q, k, v, lse = problem.q, problem.k, problem.v, upstream.lse.float()
    if queries.offsets is not None and q.ndim == 4:
        lse = lse.transpose(0, 1).flatten(1)
    keyless = upstream.lse.isneginf().mT[..., None]  # a loss easily sends NaN back to such a row
    no_dropout = q.new_empty(2, dtype=torch.uint64), q.new_empty((), dtype=torch.uint64)
    dq, dk, dv = torch.ops.aten._flash_attention_backward(
        *map(queries.laid_out, (upstream.d_out.to(q.dtype).masked_fill(keyless, 0), q)),
        *map(keys.laid_out, (k, v)),
        queries.laid_out(upstream.out.to(q.dtype)),
        lse.masked_fill(lse.isneginf(), math.inf).contiguous(),
        *_lengths(queries, keys),
        0.0,
        rng_state=no_dropout[0],
        unused=no_dropout[1],
        **_options(problem),
    )
    triples = (queries, dq, q), (keys, dk, k), (keys, dv, v)
    dq, dk, dv = (side.cleared(gradient).reshape(x.shape).contiguous() for side, gradient, x in triples)
    return dq, dk, dv, None


def _window(problem: Problem) -> tuple[int, int] | None:
    """The band from the bottom-right corner, with -1 for no bound. None if it cannot be said so."""
    left, right, len_q, len_k = problem.left, problem.right, problem.q.shape[-3], problem.k.shape[-3]
    if (left, right) == (None, None):
        return -1, -1
    shift = 0
    if not problem.bottom_right:
        is_square = all(map(operator.is_, problem.q_lengths, problem.k_lengths))
        if problem.ragged and not (is_square and len_q == len_k):
            return None
        shift = len_k - len_q
    # It takes a side that is as long as the keys for no bound, which is wrong if there are more queries.
    if not problem.ragged and len_q > len_k and (left, right, shift) != (None, 0, 0):
        return None
    if right is not None and right < shift:
        return None
    most = len_q + len_k
    return -1 if left is None else min(left + shift, most), -1 if right is None else min(right - shift, most)


def _options(problem: Problem) -> dict[str, Any]:
    left, right = _window(problem) or (-1, -1)
    if (left, right) == (-1, 0):
        return {"is_causal": True, "scale": problem.scale}
    return {"is_causal": False, "scale": problem.scale, "window_size_left": left, "window_size_right": right}


def _sides(problem: Problem, is_cache: bool = False) -> tuple[_Side, _Side]:
    q, k = problem.q, problem.k
    if not problem.ragged:
        return _Side(None, q.shape[1]), _Side(None, k.shape[1])
    k_lengths = Lengths(problem.k_lengths.offsets) if is_cache else problem.k_lengths
    has_gaps = problem.q_lengths.used is not None or k_lengths.used is not None
    # A longest query of 1 promises one in each sequence. The longest key stands for a side with no bound.
    len_q = q.shape[1] if q.ndim == 4 and not has_gaps else max(q.shape[-3], 2)
    queries = _packed(q, problem.q_lengths, problem.batch, len_q, has_gaps)
    keys = _packed(k, k_lengths, problem.batch, max(k.shape[-3], len_q), has_gaps)
    return _tightened(queries, keys, q.shape[-2]) if q.ndim == 3 and not is_cache else (queries, keys)


def _tightened(queries: _Side, keys: _Side, heads: int) -> tuple[_Side, _Side]:
    """Each sequence gets the thread blocks of the longest. Past a point, waiting to read that costs less."""
    assert queries.offsets is not None
    assert keys.offsets is not None
    blocks = len(queries.offsets) * heads * keys.longest // _BLOCK_ROWS
    if blocks < _MOST_IDLE_BLOCKS or (queries.offsets.is_cuda and torch.cuda.is_current_stream_capturing()):
        return queries, keys
    len_q, len_k = torch.stack([queries.offsets, keys.offsets]).diff().amax(1).clamp(min=2).tolist()
    return queries._replace(longest=len_q), keys._replace(longest=max(len_q, len_k))


def _packed(x: Tensor, lengths: Lengths, batch: int, longest: int, has_gaps: bool) -> _Side:
    """The unused rows between two sequences become a sequence of their own, whose results are cleared."""
    entry, start, length = spans_of(x, lengths, batch)
    start = start + entry * x.shape[-3]
    edges = torch.stack([start, start + length], 1).flatten().int()
    offsets = edges if has_gaps else torch.cat([edges[::2], edges[-1:]])
    if lengths.offsets is None and lengths.used is None:
        return _Side(offsets, longest)
    rows = torch.arange(x.shape[:-2].numel(), dtype=torch.int32, device=x.device)
    return _Side(offsets, longest, (torch.searchsorted(edges, rows, right=True) % 2 == 0)[:, None, None])


def _lengths(queries: _Side, keys: _Side) -> tuple[Tensor | None, Tensor | None, int, int]:
    return queries.offsets, keys.offsets, queries.longest, keys.longest
