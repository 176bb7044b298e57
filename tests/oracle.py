"""Attention in float64, one sequence at a time, straight from the definition.

It shares no code with the package. Gradients come from autograd.
"""

import math

import torch


def visible(len_q, len_k, causal=False, window_size=(-1, -1), bottom_right=True):
    """The (len_q, len_k) boolean matrix of which row sees which key."""
    left, right = (math.inf if side in (None, -1) else side for side in window_size)
    ahead = _distance(len_q, len_k, bottom_right)
    return (-left <= ahead) & (ahead <= (0 if causal else right))


def attention(
    q,
    k,
    v,
    cu_seqlens_q=None,
    cu_seqlens_k=None,
    *,
    seqused_q=None,
    seqused_k=None,
    alibi_slopes=None,
    q_descale=None,
    k_descale=None,
    v_descale=None,
    key_ranges=None,
    mask=None,
    draft_mask=None,
    bias=None,
    qv=None,
    key_indices=None,
    factors=None,
    tops=None,
    **options,
):
    """Return (out, lse) in float64 on the CPU, laid out as the package returns them.

    `factors(sequence, len_q, len_k)` gives what dropout multiplies the weights by. Each sequence's largest
    logits are appended to the list `tops`.
    """
    q, k, v = (x.cpu().double() for x in (q, k, v))
    out = q.new_zeros(*q.shape[:-1], v.shape[-1])
    lse = q.new_full(q.shape[:-1], -math.inf)
    sequences = zip(rows_of(q, cu_seqlens_q, seqused_q), rows_of(k, cu_seqlens_k, seqused_k), strict=True)
    for index, (queries, keys) in enumerate(sequences):
        slopes = alibi_slopes[index] if alibi_slopes is not None and alibi_slopes.ndim == 2 else alibi_slopes
        pairs = (q[queries], q_descale), (k[keys], k_descale), (v[keys], v_descale)
        operands = [x if descale is None else _descaled(x, descale[index]) for x, descale in pairs]
        if qv is not None:
            own = qv.cpu().double()[queries]
            operands[0] = torch.cat(
                [operands[0], own if q_descale is None else _descaled(own, q_descale[index])], -1
            )
            operands[1] = torch.cat(operands[1:], -1)
        len_q, len_k = len(q[queries]), len(k[keys])
        added = q.new_zeros(len_q, len_k) if bias is None else bias[index % len(bias)].cpu().double()
        seen = _seen(index, queries, len_q, len_k, key_ranges, mask, draft_mask)
        if key_indices is not None:
            seen = seen & (key_indices.cpu()[queries][..., None] == torch.arange(len_k)).any(1)
        more = added, seen, 1 if factors is None else factors(index, len_q, len_k), tops
        out[queries], lse[queries] = _one_sequence(*operands, slopes, *more, **options)
    return out, lse.transpose(-1, -2)


def _seen(index, queries, len_q, len_k, key_ranges, mask, draft_mask):
    seen, key = torch.ones(len_q, len_k, dtype=torch.bool), torch.arange(len_k)
    if key_ranges is not None:
        own = key_ranges.cpu()[queries if key_ranges.ndim == 3 else (index % len(key_ranges), queries[1])]
        seen = ((own[..., :1] <= key) & (key < own[..., 1:])).any(1)
    if draft_mask is not None and 0 < len_q <= draft_mask.shape[1] and len_k:
        seen[:, -len_q:] &= draft_mask[index, :len_q, :len_q].cpu()[:, -len_k:]
    return seen if mask is None else seen & mask[index % len(mask)].cpu()


def gradients(q, k, v, d_out, d_lse=None, *, learnable_sink=None, bias=None, **options):
    """Return dq, dk, dv, and the gradients of any sinks and of any bias."""
    given = {"q": q, "k": k, "v": v, "learnable_sink": learnable_sink, "bias": bias}
    leaves = {name: x.detach().cpu().double().requires_grad_() for name, x in given.items() if x is not None}
    inputs, (out, lse) = list(leaves.values()), attention(**leaves, **options)
    loss = (out * d_out.cpu().double()).sum() + sum(x.flatten()[:0].sum() for x in inputs)
    if d_lse is not None:
        loss = loss + (lse.nan_to_num(neginf=0.0) * d_lse.cpu().double()).sum()
    return torch.autograd.grad(loss, inputs)


def relative_error(actual, expected):
    """Relative L2 error. NaN if `actual` holds one, so that no budget passes it."""
    difference = (actual.detach().cpu().double() - expected).norm()
    return 0.0 if difference == 0 else float(difference / expected.norm())


def _descaled(x, per_key_head):
    return x * per_key_head.cpu().double().repeat_interleave(x.shape[1] // len(per_key_head))[:, None]


def _distance(len_q, len_k, bottom_right):
    offset = len_k - len_q if bottom_right else 0
    return torch.arange(len_k).double()[None, :] - torch.arange(len_q).double()[:, None] - offset


def rows_of(x, cu_seqlens, seqused):
    """For each sequence, the index that picks its rows of x."""
    if cu_seqlens is None:
        used = [x.shape[1]] * x.shape[0] if seqused is None else seqused.tolist()
        return [(index, slice(0, length)) for index, length in enumerate(used)]
    starts = cu_seqlens.tolist()
    used = cu_seqlens.diff().tolist() if seqused is None else seqused.tolist()
    return [slice(start, start + length) for start, length in zip(starts[:-1], used, strict=True)]


def _one_sequence(
    q,
    k,
    v,
    slopes,
    added,
    seen,
    factors,
    tops,
    *,
    softmax_scale=None,
    softcap=0.0,
    learnable_sink=None,
    bottom_right=True,
    **mask,
):
    (len_q, heads, dim), len_k = q.shape, k.shape[0]
    k, v = (x.repeat_interleave(heads // x.shape[1], dim=1) for x in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q, k) * (dim**-0.5 if softmax_scale is None else softmax_scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if slopes is not None:
        scores = scores - slopes.cpu().double()[:, None, None] * _distance(len_q, len_k, bottom_right).abs()
    hidden = ~(seen & visible(len_q, len_k, bottom_right=bottom_right, **mask))
    scores = (scores + added).masked_fill(hidden, -math.inf)
    if tops is not None and scores.numel():
        tops.append(scores.detach().amax((1, 2)))

    sink = q.new_full((heads,), -math.inf) if learnable_sink is None else learnable_sink.cpu().double()
    logits = torch.cat([scores, sink[:, None, None].expand(heads, len_q, 1)], dim=-1)
    empty = logits.isneginf().all(dim=-1, keepdim=True)
    logits = logits.masked_fill(empty, 0.0)
    weights = logits.softmax(dim=-1).masked_fill(empty, 0.0)[..., :len_k]
    lse = logits.logsumexp(dim=-1).masked_fill(empty[..., 0], -math.inf)
    return torch.einsum("hij,jhd->ihd", weights * factors, v), lse.T
