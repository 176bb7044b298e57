"""A dense call by PyTorch's own operations, in memory quadratic in the length. It can return the weights."""

import math

import torch
from torch import Tensor
from torch.nn.functional import dropout, scaled_dot_product_attention

from warploom.integrations.transformers.backend import Call
from warploom.integrations.transformers.selections import as_matrix


def attend(
    call: Call, sinks: Tensor | None, fills: bool, return_weights: bool
) -> tuple[Tensor, Tensor | None]:
    """The sinks are (heads,), or (batch, heads, queries, 1). With `fills`, a row without keys sees all."""
    options, group = call.options, call.q.shape[2] // call.k.shape[2]
    q = call.q.transpose(1, 2)
    k, v = (x.transpose(1, 2).repeat_interleave(group, dim=1) for x in (call.k, call.v))
    scale, softcap, dropout_p = options["softmax_scale"], options["softcap"], options["dropout_p"]
    wide, seen = torch.promote_types(q.dtype, torch.float32), _seen(call)
    added = torch.where(seen, options["bias"].to(wide) if "bias" in options else 0.0, -math.inf).to(wide)
    if not (softcap or sinks is not None or return_weights or options["deterministic"]):
        out = scaled_dot_product_attention(q, k, v, added.to(q.dtype), dropout_p, scale=scale)
        out = out.where(seen.any(-1, keepdim=True), v.mean(2, keepdim=True)) if fills else out
        return out.transpose(1, 2).contiguous(), None

    scores = (q @ k.mT).to(wide) * (q.shape[-1] ** -0.5 if scale is None else scale)
    logits = (softcap * (scores / softcap).tanh() if softcap else scores) + added
    if sinks is not None:
        sinks = sinks[:, None, None] if sinks.ndim == 1 else sinks
        logits = torch.cat([logits, sinks.to(wide).expand(*logits.shape[:-1], 1)], dim=-1)
    keyless = logits.isneginf().all(-1, keepdim=True)
    weights = logits.masked_fill(keyless, 0).softmax(-1)[..., : k.shape[2]]
    weights = dropout((weights if fills else weights.masked_fill(keyless, 0)).to(v.dtype), dropout_p)
    return (weights @ v).transpose(1, 2).contiguous(), weights if return_weights else None


def _seen(call: Call) -> Tensor:
    q, k, _, options = call
    queries, keys = q.shape[1], k.shape[1]
    key, (left, right) = torch.arange(keys, device=q.device), options["window_size"]
    own = torch.arange(queries, device=q.device)[:, None] + (keys - queries if options["bottom_right"] else 0)
    seen = torch.ones(1, 1, queries, keys, dtype=torch.bool, device=q.device)
    if left is not None:
        seen = seen & (key >= own - left)
    if right is not None:
        seen = seen & (key <= own + right)
    if "key_ranges" in options:
        ranges = options["key_ranges"][:, None]
        seen = seen & ((ranges[..., :1] <= key) & (key < ranges[..., 1:])).any(-2)
    if "key_indices" in options:
        seen = seen & as_matrix(options["key_indices"], keys, q.shape[2])
    return seen & options["mask"] if "mask" in options else seen
