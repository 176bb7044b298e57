"""The peers' habits for latent attention (MLA): a backward with `qv`, and lists into a flat cache."""

from typing import Any

import torch
from torch import Tensor

from warploom.compat._ranges import locate_rows
from warploom.compat._shared import refuse
from warploom.core.arguments import make_problem
from warploom.core.checks import check_lengths, check_like, check_tensor
from warploom.core.transforms import FirstOrder
from warploom.integrations import precision
from warploom.interface.passes import flash_attn_backward, flash_attn_forward


def gradients(
    d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, qv: Tensor, out: Tensor, lse: Tensor, **options: Any
) -> tuple[Tensor, ...]:
    """dq, dk, dv, dqv and any sinks' gradient. The scores are those of (q, qv) against (k, v)."""
    precision.cannot_apply("a call with qv")
    joined = torch.cat([q, qv], -1), torch.cat([k, v], -1)
    dq, dk, dv, *d_sink = flash_attn_backward(d_out, *joined, v, out, lse, **options)
    dim = q.shape[-1]
    return dq[..., :dim], dk[..., :dim], dv + dk[..., dim:], dq[..., dim:], *d_sink


class WithBackward(FirstOrder):
    """Returns (out, lse). The forward has `qv`'s own kernels, and the backward is one of a wider head."""

    @staticmethod
    def forward(options: dict[str, Any], deterministic: bool, *tensors: Any) -> tuple[Tensor, ...]:
        q, k, v, qv, sink = tensors
        return flash_attn_forward(q, k, v, qv=qv, learnable_sink=sink, **options)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        options, deterministic, *operands = inputs
        ctx.options = {**options, "deterministic": deterministic, "num_splits": None}
        ctx.save_for_backward(*operands, *output)
        ctx.set_materialize_grads(False)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *upstream: Any) -> tuple[Tensor | None, ...]:
        (*operands, sink, out, lse), (d_out, d_lse) = ctx.saved_tensors, upstream
        q, k, v, qv = (x.to(out.dtype) for x in operands)  # autocast may have cast them
        d_out = torch.zeros_like(out) if d_out is None else d_out
        found = gradients(d_out, q, k, v, qv, out, lse, d_lse=d_lse, learnable_sink=sink, **ctx.options)
        return None, None, *found, *[None] * (sink is None)


def as_one_sequence(
    q: Tensor, k: Tensor, v: Tensor, cu_q: Tensor, cu_k: Tensor, options: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """For lists of keys whose sequences may overlap. Edits `options`, and returns the new offsets.

    vLLM starts every sequence at row 0 of its cache, and gives each all the rows as `seqused_k`.
    """
    names = "alibi_slopes", "key_ranges", "q_descale", "k_descale", "v_descale"
    if any(options.get(name) is not None for name in names) or options.get("dropout_p"):
        name = next((name for name in names if options.get(name) is not None), "dropout_p")
        refuse(**{f"{name} beside gather_kv_indices, cu_seqlens_k and seqused_k": True})
    used_q, used_k, indices = options.pop("seqused_q", None), options.pop("seqused_k"), options["key_indices"]
    band = {name: options.pop(name) for name in ("causal", "window_size")}
    with torch.no_grad():
        problem = make_problem(q, k, v, cu_q, cu_k, used_q, **band)
    check_like("seqused_k", used_k, (problem.batch,), torch.int32, q)
    check_lists(q, indices)
    rows = locate_rows(q, check_lengths("q", q, cu_q, used_q)[1], problem.batch, used_k.long())
    ahead = indices - rows.position[..., None]
    seen = (indices >= 0) & (indices < rows.len_k[..., None]) & rows.is_used[..., None]
    if problem.left is not None:
        seen &= ahead >= -problem.left
    if problem.right is not None:
        seen &= ahead <= problem.right
    options["key_indices"] = torch.where(seen, indices + cu_k[rows.sequence][..., None], -1)
    ends = torch.arange(2, dtype=torch.int32, device=q.device)
    return ends * q.shape[0], ends * k.shape[0]


def check_lists(q: Tensor, indices: Any) -> None:
    """So that an error has the peers' name for them."""
    check_tensor("gather_kv_indices", indices, q)
    check_like("gather_kv_indices", indices, (*q.shape[:-2], *indices.shape[-1:]), torch.int32, q)
