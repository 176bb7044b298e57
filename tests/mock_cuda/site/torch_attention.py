"""Stand-ins, on the CPU, for the attention operators that torch has only for CUDA.

They keep the habits of its FlashAttention-2, as read in torch's flash_api.cpp: lengths are trusted, rows
outside all sequences are left unwritten, a row with no key has an LSE of +inf, and a long side of a window
is no bound.
"""

import math

import torch

aten = torch.ops.aten


def _sequences(q, k, cum_seq_q, cum_seq_k, seqused_k, max_q):
    """The index of each sequence's queries, and of its keys."""
    if cum_seq_q is None:
        return [(index, index) for index in range(len(q))]
    ends = cum_seq_k[1:] if seqused_k is None else cum_seq_k[:-1] + seqused_k
    for offsets, x in (cum_seq_q, q), (cum_seq_k, k):
        assert offsets.dtype == torch.int32
        assert offsets[0] >= 0
        assert offsets.diff().min() >= 0
        assert offsets[-1] <= len(x)
    assert cum_seq_q.diff().max() <= max_q
    assert max_q > 1 or len(q) == len(ends)
    sides = (cum_seq_q[:-1], cum_seq_q[1:]), (cum_seq_k[:-1], ends)
    return list(zip(*(map(slice, starts.tolist(), stops.tolist()) for starts, stops in sides), strict=True))


def _logits(q, k, max_k, is_causal, scale=None, window_size_left=None, window_size_right=None):
    left, right = (
        -1 if side is None or side >= max_k else side for side in (window_size_left, window_size_right)
    )
    right = 0 if is_causal else right
    ahead = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
    hidden = (ahead < -(max_k if left < 0 else left)) | (ahead > (max_k if right < 0 else right))
    logits = torch.einsum("ihd,jhd->hij", q.float(), _per_query_head(k, q)) * (scale or q.shape[-1] ** -0.5)
    return logits if (left, right) == (-1, -1) else logits.masked_fill(hidden, -math.inf)


def _per_query_head(x, q):
    return x.float().repeat_interleave(q.shape[1] // x.shape[1], 1)


def _check(*tensors):
    for x in tensors:
        assert x.dtype in (torch.bfloat16, torch.float16)
        assert x.stride(-1) == 1
        assert x.data_ptr() % 16 == 0


def flash_forward(
    q, k, v, cum_q, cum_k, max_q, max_k, p, is_causal, debug_mask, *, seqused_k=None, **options
):
    _check(q, k, v)
    out, lse = torch.full_like(q, math.nan), torch.full(q.shape[:-1], math.nan)
    for rows, keys in _sequences(q, k, cum_q, cum_k, seqused_k, max_q):
        logits = _logits(q[rows], k[keys], max_k, is_causal, **options)
        total = logits.logsumexp(-1).nan_to_num(math.nan, neginf=math.inf)
        weights = (logits - total[..., None]).exp() * _kept(logits.shape, p)
        out[rows] = torch.einsum("hij,jhd->ihd", weights, _per_query_head(v[keys], q[rows])).to(q.dtype)
        lse[rows] = total.T
    state = torch.zeros(2, dtype=torch.uint64)
    return out, lse.mT.contiguous(), state, state[0].clone(), q.new_empty(0)


def flash_backward(
    d_out, q, k, v, out, lse, cum_q, cum_k, max_q, max_k, p, is_causal, state, unused, **options
):
    _check(d_out, q, k, v, out)
    assert lse.is_contiguous()
    dq, dk, dv = (torch.full_like(x, math.nan) for x in (q, k, v))
    for rows, keys in _sequences(q, k, cum_q, cum_k, None, max_q):
        upstream, heads = d_out[rows].float(), k.shape[-2]
        logits = _logits(q[rows], k[keys], max_k, is_causal, **options)
        weights, kept = (logits - lse.mT[rows].T[..., None]).exp(), _kept(logits.shape, p)
        d_weights = torch.einsum("ihd,jhd->hij", upstream, _per_query_head(v[keys], q[rows])) * kept
        d_logits = weights * (d_weights - (upstream * out[rows]).sum(-1).T[..., None])
        d_logits *= options.get("scale") or q.shape[-1] ** -0.5
        dq[rows] = torch.einsum("hij,jhd->ihd", d_logits, _per_query_head(k[keys], q[rows])).to(q.dtype)
        for gradient, factor, x in (dk, d_logits, q[rows].float()), (dv, weights * kept, upstream):
            gradient[keys] = (
                torch.einsum("hij,ihd->jhd", factor, x).unflatten(1, (heads, -1)).sum(2).to(q.dtype)
            )
    return dq, dk, dv


def _kept(shape, p):
    return (torch.rand(shape, generator=torch.Generator().manual_seed(0)) >= p) / (1 - p)


def _cudnn_forward(q, k, v, bias, wants_lse, p=0.0, is_causal=False, debug_mask=False, **options):
    rows_first = (x.transpose(1, 2) for x in (q, k, v))
    sizes = q.shape[2], k.shape[2]
    out, lse, *rest = flash_forward(*rows_first, None, None, *sizes, p, is_causal, False, **options)
    return out.transpose(1, 2), lse, None, None, *sizes, *rest


def _cudnn_backward(d_out, q, k, v, out, lse, seed, offset, bias, *rest, **options):
    rows_first = (x.transpose(1, 2).contiguous() for x in (d_out, q, k, v, out))
    gradients = flash_backward(*rows_first, lse, *rest, None, None, **options)
    return tuple(x.transpose(1, 2) for x in gradients)


STAND_INS = {
    aten._flash_attention_forward: flash_forward,
    aten._flash_attention_backward: flash_backward,
    aten._scaled_dot_product_cudnn_attention: _cudnn_forward,
    aten._scaled_dot_product_cudnn_attention_backward: _cudnn_backward,
}
# The provider may take these over. torch's own versions of the last two call the first two.
OVERRIDABLE = {
    aten._flash_attention_forward,
    aten._flash_attention_backward,
    aten._scaled_dot_product_flash_attention,
    aten._scaled_dot_product_flash_attention_backward,
}
