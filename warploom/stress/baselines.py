"""What results are compared with: float64, naive low-precision attention, and the noise of fp32."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from warploom.stress.inputs import Inputs, Results

_BLOCK_SCORES = 2**22  # a captured sequence may be too long for its whole matrix of scores
_FP32_EPSILON = torch.finfo(torch.float32).eps


class Baselines(NamedTuple):
    exact: Results
    naive: Results
    noise: dict[str, float]  # the norm of an error that fp32 sums and underflow excuse


class _Block(NamedTuple):
    """Some rows of one head of one sequence."""

    queries: tuple[int | slice, ...]
    keys: tuple[int | slice, ...]
    rows: slice
    hidden: Tensor


def baselines(inputs: Inputs) -> Baselines:
    dtype = inputs.q.dtype
    exact, noise = _attend(inputs.map(Tensor.double), lambda x: x, dtype)
    naive, _ = _attend(inputs.map(Tensor.float), lambda x: x.to(dtype).float(), dtype)
    return Baselines(
        {name: x.cpu() for name, x in exact.items()},
        {name: x.to(dtype).double().cpu() for name, x in naive.items()},
        noise,
    )


def _attend(
    x: Inputs, rounded: Callable[[Tensor], Tensor], dtype: torch.dtype
) -> tuple[Results, dict[str, float]]:
    """The results with each intermediate matrix `rounded`, and the norm of a bound on their noise."""
    underflow = torch.finfo(dtype).smallest_normal * torch.finfo(dtype).eps
    results = {name: torch.zeros_like(like) for name, like in x.result_templates.items()}
    noise = {name: torch.full_like(like, underflow) for name, like in x.result_templates.items()}
    for queries, keys, rows, hidden in _blocks(x):
        q, k, v, d_out = x.q[queries][rows], x.k[keys], x.v[keys], x.d_out[queries][rows]
        logits = rounded(rounded(q @ k.T) * x.scale).masked_fill(hidden, -math.inf)
        weights = rounded(logits.softmax(-1).masked_fill(hidden, 0))
        d_weights = rounded(d_out @ v.T)
        d_scores = rounded(weights * (d_weights - (weights * d_weights).sum(-1, keepdim=True))) * x.scale
        results["out"][queries][rows] = weights @ v
        results["dq"][queries][rows] = d_scores @ k
        results["dk"][keys] += d_scores.T @ q
        results["dv"][keys] += weights.T @ d_out

        # A score's gradient is a difference of two fp32 dot products, each good to an ulp of its terms.
        cancellation = weights * (d_out.abs() @ v.abs().T) * _FP32_EPSILON
        lost = (underflow * ~hidden).to(q.dtype)
        noise["dq"][queries][rows] += abs(x.scale) * (cancellation @ k.abs() + _in_quadrature(lost, k))
        noise["dk"][keys] += abs(x.scale) * (cancellation.T @ q.abs() + _in_quadrature(lost.T, q))
    return results, {name: float(each.norm()) for name, each in noise.items()}


def _in_quadrature(errors: Tensor, x: Tensor) -> Tensor:
    return (errors.square() @ x.square()).sqrt()


def _blocks(x: Inputs) -> Iterator[_Block]:
    heads, everything = x.q.shape[-2], slice(None)
    group = heads // x.k.shape[-2]
    for queries, keys in x.sequences():
        len_q, len_k = len(x.q[queries]), len(x.k[keys])
        if x.packing is None:
            queries, keys = (*queries, everything), (*keys, everything)
        height = max(1, _BLOCK_SCORES // max(1, len_k))
        for start in range(0, len_q if len_k else 0, height):
            rows = slice(start, min(start + height, len_q))
            hidden = torch.full((rows.stop - start, len_k), x.causal, device=x.q.device)
            hidden = hidden.triu(start + len_k - len_q + 1)
            for head in range(heads):
                yield _Block((*queries, head), (*keys, head // group), rows, hidden)
