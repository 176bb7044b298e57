"""Families of values on which attention kernels go wrong. Each edits standard normal tensors in place."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from warploom.stress.inputs import Inputs

MIN_DIM = 16  # the ties use nine channels


def _signs(x: Tensor) -> Tensor:
    """One sign for each head and channel. It is read off the first row, so that it follows the seed."""
    return torch.ones_like(x[:, :1]).copysign(x[:, :1].flip(-1))


def _spread_logits(x: Inputs, std: float) -> None:
    x.q.mul_(math.sqrt(std))
    x.k.mul_(math.sqrt(std))


def _shift_logits(x: Inputs, shift: float) -> None:
    size = math.sqrt(abs(shift) / x.scale)
    x.q[..., 0], x.k[..., 0] = size, math.copysign(size, shift)


def _offset(x: Inputs, k: float = 0.0, v: float = 0.0) -> None:
    x.k.add_(k * _signs(x.k))
    x.v.add_(v * _signs(x.v))


def _offset_that_q_ignores(x: Inputs) -> None:
    x.q[..., :8] = 0
    x.k[..., :8] += 64 * _signs(x.k)[..., :8]


def _sink(x: Inputs, lead: float, keys: int = 1) -> None:
    x.q[..., 0], x.k[..., 0] = 1 / x.scale, 0
    x.k[:, :keys] = 0
    x.k[:, :keys, :, 0] = lead


def _ties(x: Inputs) -> None:
    """Tied maxima over values of one sign, after arXiv 2510.04212."""
    _sink(x, 16, keys=2)
    x.q[..., 1:9], x.k[:, :1, :, 1:9], x.k[:, 1:2, :, 1:9] = 0, 1, -1
    x.v.mul_(0.1).sub_(2.5)
    x.d_out.mul_(0.3).sub_(1)


def _one_hot(x: Inputs, logit: float) -> None:
    """Each row matches the key on its diagonal."""
    x.k.div_(x.k.norm(dim=-1, keepdim=True) * x.scale)
    rows = min(x.q.shape[1], x.k.shape[1])
    if rows:
        x.q[:, -rows:] = x.k[:, -rows:].repeat_interleave(x.q.shape[2] // x.k.shape[2], 2) * logit * x.scale


def _huge_logits(x: Inputs) -> None:
    """The scores are exact in fp32, but their product with the scale and log2(e) is not."""
    for tensor in x.q, x.k, x.v:
        tensor.fill_(133120)


FAMILIES: dict[str, Callable[[Inputs], None]] = {
    "normal": lambda _: None,
    "logit-std-64": partial(_spread_logits, std=64),
    "logits-plus-2500": partial(_shift_logits, shift=2500),
    "logits-minus-120": partial(_shift_logits, shift=-120),
    "logits-minus-8192": partial(_shift_logits, shift=-8192),
    "huge-logits": _huge_logits,
    "k-offset-16": partial(_offset, k=16),
    "k-offset-ignored": _offset_that_q_ignores,
    "v-offset-16": partial(_offset, v=16),
    "kv-offset-16": partial(_offset, k=16, v=16),
    "sink-12": partial(_sink, lead=12),
    "sink-16": partial(_sink, lead=16),
    "one-hot-16": partial(_one_hot, logit=16),
    "one-hot-24": partial(_one_hot, logit=24),
    "ties": _ties,
}

# Their rows have nearly equal weights, which all round one way in any kernel that rounds them.
ROUND_ONE_WAY = frozenset({"huge-logits", "one-hot-16", "one-hot-24"})


def generate(
    family: str,
    len_q: int,
    len_k: int | None = None,
    *,
    batch: int = 1,
    heads: int = 2,
    kv_heads: int | None = None,
    dim: int = 64,
    dtype: torch.dtype = torch.bfloat16,
    causal: bool = False,
    seed: int = 0,
) -> Inputs:
    """A dense call on the CPU."""
    generator = torch.Generator().manual_seed(seed)
    queries = batch, len_q, heads, dim
    keys = batch, len_q if len_k is None else len_k, kv_heads or heads, dim
    q, k, v, d_out = (
        torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        for shape in (queries, keys, keys, queries)
    )
    inputs = Inputs(q, k, v, d_out, causal)
    FAMILIES[family](inputs)
    return inputs.map(lambda x: x.to(dtype))
