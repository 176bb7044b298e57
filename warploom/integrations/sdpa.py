"""warploom behind torch's own flash attention ops: `torch.nn.attention.activate_flash_attention_impl`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.attention
from torch import Tensor

from warploom.interface import notices
from warploom.interface.passes import flash_attn_backward, flash_attn_forward
from warploom.interface.targets import target_of

NAME = "warploom"
_TENSORS = "grad_out", "query", "key", "value", "out", "logsumexp"


class Override:
    """Takes over the ops on one kind of device, until `remove`.

    That is all GPUs at once. So a call that no kernel of ours takes goes on to whatever served the op before.
    """

    def __init__(self, dispatch_key: str = "CUDA") -> None:
        library: Any = torch.library.Library
        self._library = library("aten", "IMPL")
        for name, function in _OPS.items():
            if op := getattr(torch.ops.aten, name, None):  # older releases of torch lack some
                served = op.default.has_kernel_for_dispatch_key(dispatch_key)
                earlier = torch.library.get_kernel(op.default, dispatch_key) if served else None
                kernel = partial(_call, op.default._schema, function, earlier)
                self._library.impl(name, kernel, dispatch_key, with_keyset=True, allow_override=True)

    def remove(self) -> None:
        self._library._destroy()


def _call(
    schema: Any, ours: Callable[..., Any], earlier: Any, keys: Any, *arguments: Any, **keywords: Any
) -> Any:
    """The dispatcher leaves out trailing defaults, and the schemas grow between releases."""
    given = {each.name: each.default_value for each in schema.arguments}
    given |= dict(zip(given, arguments, strict=False)) | keywords
    target = target_of(given["query"])
    lacking = next((name for name in ("dropout_p", "return_debug_mask") if given.get(name)), None)
    if earlier is not None and (lacking or target is None):
        reason = f"the kernels have no {lacking}" if target else notices.no_kernels(given["query"])
        notices.fall_back(reason, target, "torch's own flash attention")
        return earlier.call_boxed(keys, *arguments, **keywords)
    if lacking:
        raise NotImplementedError(f"warploom's flash attention provider does not have {lacking}")
    tensors = [given[name] for name in _TENSORS if name in given]
    with torch.no_grad():  # torch has its own formula for these ops
        return ours(*tensors, options=_options(given))


def _options(given: dict[str, Any]) -> dict[str, Any]:
    sides = given.get("window_size_left"), given.get("window_size_right")
    return {
        "cu_seqlens_q": given.get("cum_seq_q"),
        "cu_seqlens_k": given.get("cum_seq_k"),
        "seqused_k": given.get("seqused_k"),
        "page_table": given.get("block_table"),
        "num_splits": given.get("num_splits"),
        "alibi_slopes": given.get("alibi_slopes"),
        "softmax_scale": given["scale"],
        "causal": given["is_causal"],
        "window_size": tuple(None if side is None or side < 0 else side for side in sides),
    }


def _placeholders(q: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The state of a dropout that there is not, and its mask."""
    return q.new_zeros(2, dtype=torch.uint64), q.new_zeros((), dtype=torch.uint64), q.new_empty(0)


def _forward(query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> tuple[Tensor, ...]:
    # Compiled graphs expect the strides of torch's own kernel.
    return *flash_attn_forward(query, key, value, out=torch.empty_like(query), **options), *_placeholders(
        query
    )


def _forward_into(query: Tensor, key: Tensor, value: Tensor, out: Tensor, options: dict[str, Any]) -> Tensor:
    return flash_attn_forward(query, key, value, out=out, **options)[1]


def _backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    options: dict[str, Any],
) -> tuple[Tensor, ...]:
    dq, dk, dv = map(torch.empty_like, (query, key, value))
    return flash_attn_backward(grad_out, query, key, value, out, logsumexp, dq=dq, dk=dk, dv=dv, **options)


def _sdpa_forward(query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> tuple[Any, ...]:
    out, lse, *placeholders = _forward(
        query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), options
    )
    return out.transpose(1, 2), lse, None, None, query.shape[2], key.shape[2], *placeholders


def _sdpa_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    options: dict[str, Any],
) -> tuple[Tensor, ...]:
    d_out, q, k, v, out = (x.transpose(1, 2) for x in (grad_out, query, key, value, out))
    return tuple(x.transpose(1, 2) for x in _backward(d_out, q, k, v, out, logsumexp, options))


_OPS: dict[str, Callable[..., Any]] = {
    "_flash_attention_forward": _forward,
    "_flash_attention_forward_no_dropout_inplace": _forward_into,
    "_flash_attention_backward": _backward,
    "_scaled_dot_product_flash_attention": _sdpa_forward,
    "_scaled_dot_product_flash_attention_backward": _sdpa_backward,
}


def register() -> None:
    """Make the name known. Nothing changes until the user activates it."""
    torch.nn.attention.register_flash_attention_impl(NAME, register_fn=Override)
