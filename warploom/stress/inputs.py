"""One call's tensors and options, and its four results."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

OPERANDS = ("q", "k", "v", "d_out")
RESULTS = ("out", "dq", "dk", "dv")

Results = dict[str, Tensor]
Rows = tuple[int | slice, ...]


class Packing(NamedTuple):
    """The keyword arguments of a packed call."""

    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int


class Inputs(NamedTuple):
    """Tensors are (batch, length, heads, dim), or (tokens, heads, dim) with a packing."""

    q: Tensor
    k: Tensor
    v: Tensor
    d_out: Tensor
    causal: bool = False  # aligned at the bottom right
    softmax_scale: float | None = None
    packing: Packing | None = None

    @property
    def operands(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return self.q, self.k, self.v, self.d_out

    @property
    def scale(self) -> float:
        return float(self.q.shape[-1] ** -0.5) if self.softmax_scale is None else self.softmax_scale

    @property
    def result_templates(self) -> Results:
        """For each result, the operand that has its shape."""
        return dict(zip(RESULTS, (self.d_out, self.q, self.k, self.v), strict=True))

    def map(self, change: Callable[[Tensor], Tensor]) -> "Inputs":
        return self._replace(q=change(self.q), k=change(self.k), v=change(self.v), d_out=change(self.d_out))

    def to(self, device: torch.device) -> "Inputs":
        moved = self.map(lambda x: x.to(device))
        if self.packing is None:
            return moved
        cu_q, cu_k, most_q, most_k = self.packing
        return moved._replace(packing=Packing(cu_q.to(device), cu_k.to(device), most_q, most_k))

    def sequences(self) -> Iterator[tuple[Rows, Rows]]:
        """For each sequence, the indices of its queries and of its keys."""
        if self.packing is None:
            yield from (((entry,), (entry,)) for entry in range(len(self.q)))
            return
        cu_q, cu_k, _, _ = self.packing
        for queries, keys in zip(pairwise(cu_q.tolist()), pairwise(cu_k.tolist()), strict=True):
            yield (slice(*queries),), (slice(*keys),)


def pack(sequences: list[Inputs]) -> Inputs:
    """Join dense batches of one sequence each."""
    q, k, v, d_out = (
        torch.cat([x[0] for x in group]) for group in zip(*(each.operands for each in sequences), strict=True)
    )
    len_q, len_k = [each.q.shape[1] for each in sequences], [each.k.shape[1] for each in sequences]
    cu_q, cu_k = (torch.tensor([0, *side], device=q.device).cumsum(0).int() for side in (len_q, len_k))
    return Inputs(q, k, v, d_out, sequences[0].causal, packing=Packing(cu_q, cu_k, max(len_q), max(len_k)))
