"""A torch model of a precise flash kernel, with the rounding of a real one and a switch for each fault."""

import ctypes
import math
import os
import signal
import time
from itertools import pairwise

import torch
from einops import rearrange, repeat
from torch.nn.functional import pad

TILE = 64
_scales = {}


def flash_attn_func(q, k, v, causal=False, softmax_scale=None, fault=None):
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
    if fault == "cache-key":
        scale = _scales.setdefault((q.shape, causal), scale)
    if fault == "one-cached-scale":
        scale = _scales.setdefault(None, scale)
    if fault == "strides-of-k" and v.shape == k.shape:
        v = v.as_strided(k.shape, k.stride())
    if fault == "aligned-pointer":
        q = q.as_strided(q.shape, q.stride(), q.storage_offset() // 8 * 8)
    if fault == "empty-crash":
        scale *= q.numel() / q.numel()
    if fault == "batch-maximum":
        k = k - (k.detach().amax((0, 1), keepdim=True) * 0.01)
    spans = [((entry, slice(None)),) * 2 for entry in range(len(q))]
    out = _Attention.apply(q, k, v, spans, causal, scale, fault)
    return out.transpose(1, 2) if fault == "heads-first" else out


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal=False, fault=None
):
    if fault == "assumes-int32":
        cu_seqlens_q = cu_seqlens_q.view(torch.int32)[: len(cu_seqlens_q)]
    if fault == "hang" and (cu_seqlens_q.diff() == 0).any():
        time.sleep(3600)
    if fault == "dies" and cu_seqlens_q[-1] > len(q):
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "refuses" and (cu_seqlens_q.diff() < 0).any():
        raise ValueError("cu_seqlens_q decreases")
    if fault == "trusts-offsets" and cu_seqlens_k[-1] > len(k):
        v = v.as_strided(v.shape, v.stride(), v.storage_offset() + v.stride(0))
    most = max_seqlen_q if fault == "trusts-maximum" else len(q)
    queries, keys = (
        pairwise(cu.cummax(0).values.clamp(0, len(x)).tolist())
        for cu, x in ((cu_seqlens_q, q), (cu_seqlens_k, k))
    )
    spans = [(slice(a, min(b, a + most)), slice(*each)) for (a, b), each in zip(queries, keys, strict=True)]
    return _Attention.apply(q, k, v, spans, causal, q.shape[-1] ** -0.5, fault)


def _buffer(like, fault):
    buffer = torch.empty(like.shape, dtype=like.dtype)
    return buffer if fault == "skips-rows" else buffer.zero_()


def _by_head(x, heads):
    return repeat(x.float(), "row head dim -> (head group) row dim", group=heads // x.shape[1])


def _narrow(x, dtype, fault):
    if fault == "truncates":
        return (x.contiguous().view(torch.int32) & -(2**16)).view(torch.float32).to(dtype)
    if fault == "drifts":
        return (x + 0.004 * x.square().mean().sqrt()).to(dtype)
    return x.bfloat16().to(dtype) if fault == "through-bf16" else x.to(dtype)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, spans, causal, scale, fault):
        out, ctx.sequences = _buffer(q.new_empty(*q.shape[:-1], v.shape[-1]), fault), []
        for queries, keys in spans:
            if len(q[queries]) and len(k[keys]):
                operands = (_by_head(x, q.shape[-2]) for x in (q[queries], k[keys], v[keys]))
                sequence = _Sequence(*operands, causal, scale, q.dtype, fault)
                rows = sequence.forward().transpose(0, 1)
                if fault == "loads-whole-tiles":
                    own = v[keys]
                    rows += 0 * own.as_strided(own.shape[1:], own.stride()[1:], _next_row(own))
                out[queries] = _narrow(rows, q.dtype, fault)
                ctx.sequences.append((queries, keys, sequence))
        if fault == "overrun":
            _write_past(out)
        if fault == "scales-q-in-place":
            q.data.mul_(scale)
        ctx.operands, ctx.fault = (q, k, v), fault
        return out

    @staticmethod
    def backward(ctx, d_out):
        q, k, _ = ctx.operands
        dq, dk, dv = (_buffer(x, ctx.fault) for x in ctx.operands)
        scratch = torch.empty(q.shape)
        scratch[: 128 if ctx.fault == "clears-too-little" else None] = 0
        for queries, keys, sequence in ctx.sequences:
            own_dq, *shared = sequence.backward(_by_head(d_out[queries], q.shape[-2]))
            dq[queries] = _narrow(scratch[queries] + own_dq.transpose(0, 1), q.dtype, ctx.fault)
            for total, x in zip((dk, dv), shared, strict=True):
                groups = rearrange(x, "(head group) row dim -> group row head dim", head=k.shape[-2])
                summed = groups[0] if ctx.fault == "forgets-group" else groups.sum(0)
                total[keys] = _narrow(summed, q.dtype, ctx.fault)
        return dq, dk, dv, None, None, None, None


def _next_row(x):
    """The offset of the row after x, or of its last if the allocation ends there."""
    end = x.untyped_storage().nbytes() // x.itemsize
    return min(x.storage_offset() + x.numel(), end - x.stride(0))


def _write_past(x):
    """Only the guarded allocator's tensors have room after them, so nothing else is touched."""
    assert not x.untyped_storage().resizable()
    ctypes.memset(x.data_ptr() + x.nbytes, 0, 2)


class _Sequence:
    """Operands are (heads, length, dim) in fp32."""

    def __init__(self, q, k, v, causal, scale, dtype, fault):
        self.q, self.k, self.v, self.scale, self.dtype, self.fault = q, k, v, scale, dtype, fault
        len_q, len_k = q.shape[1], k.shape[1]
        diagonal = 0 if fault == "top-left" else len_k - len_q
        self.hidden = torch.full((len_q, len_k), causal).triu(diagonal + 1)
        if fault == "drops-partial-tile" and len_k > TILE:
            self.hidden[:, len_k // TILE * TILE :] = True

    def rounded(self, x):
        return x.to(self.dtype).float()

    def forward(self):
        scores, fault = self.q @ self.k.mT, self.fault
        logits = (scores * self.scale).masked_fill(self.hidden, -5e3 if fault == "finite-mask" else -math.inf)
        if fault == "masks-before-scaling":
            logits = scores.masked_fill(self.hidden, -math.inf) * self.scale
        self.top, self.top_key = logits.max(-1, keepdim=True)
        if fault != "keyless-nan":
            self.top = self.top.nan_to_num(nan=math.nan, neginf=0.0)
        self.weights = (logits - self.top).exp()
        if fault == "fused-maximum":
            factor = torch.tensor(self.scale * math.log2(math.e))
            fused = scores.double() * factor - scores.amax(-1, keepdim=True) * factor
            self.weights = fused.float().exp2().masked_fill(self.hidden, 0)
        applied = self.rounded(self.weights)
        self.total = applied.sum(-1, keepdim=True).clamp(min=1e-30)
        self.out = applied @ self.v / self.total
        return self.out

    def backward(self, d_out):
        weights, k, fault = self.weights / self.total, self.k, self.fault
        out = self.rounded(self.out)
        if fault != "rounded-delta":
            out = out + self.rounded(self.out - out)
        delta = (d_out * out).sum(-1, keepdim=True)
        d_scores = self.rounded(weights * (d_out @ self.v.mT - delta))
        dq = d_scores @ k
        if fault != "row-remainder":
            dq -= d_scores.sum(-1, keepdim=True) * k.gather(1, self.top_key.expand_as(dq))
        if fault == "unmasked-padding":
            padding = pad(k, (0, 0, 0, -k.shape[1] % TILE))[:, k.shape[1] :]
            dq += ((self.q @ padding.mT - self.top).exp() / self.total * -delta) @ padding
        return dq * self.scale, d_scores.mT @ self.q * self.scale, self.rounded(weights).mT @ d_out
