"""Causal attention in PyTorch that rounds where the bf16 kernels do. A test holds it to them."""

import math
from typing import Any

import torch
from torch import Tensor


def rounded(x: Tensor) -> Tensor:
    return x.bfloat16().float()


def _logits(q: Tensor, k: Tensor) -> Tensor:
    hidden = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).triu(1 + k.shape[-2] - q.shape[-2])
    return (q @ k.mT).mul_(q.shape[-1] ** -0.5).masked_fill_(hidden, -math.inf)


class RoundedAttention(torch.autograd.Function):
    """On fp32 tensors of (..., length, dim). It takes a row's keys as one block."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, precise: bool) -> Tensor:
        q, k, v = map(rounded, (q, k, v))
        logits = _logits(q, k)
        top, anchor = logits.max(-1, keepdim=True)
        raw = logits.sub_(top).exp_()
        applied, total = rounded(raw), raw.sum(-1, keepdim=True)
        exact = applied @ v / (applied.sum(-1, keepdim=True) if precise else total)
        out = rounded(exact)
        ctx.save_for_backward(
            q, k, v, raw.div_(total), out + rounded(exact - out) if precise else out, anchor
        )
        ctx.precise = precise
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        (q, k, v, weights, out, anchor), d_out = ctx.saved_tensors, rounded(d_out)
        d_scores = rounded((d_out @ v.mT).sub_((d_out * out).sum(-1, keepdim=True)).mul_(weights))
        dq, scale = d_scores @ k, q.shape[-1] ** -0.5
        if ctx.precise:
            dq -= d_scores.sum(-1, keepdim=True) * k.take_along_dim(anchor, -2)
        return *map(rounded, (dq * scale, d_scores.mT @ q * scale, rounded(weights).mT @ d_out)), None
