"""warploom behind torch's own flash attention ops: `torch.nn.attention.activate_flash_attention_impl`."""

import sys
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.attention
from torch import Tensor
from torch.nn.attention import _registry

from warploom.integrations import dropout, precision
from warploom.interface import notices
from warploom.interface.launch import Buffers
from warploom.interface.targets import target_of

NAME = "warploom"
_PEERS = "FA3", "FA4"  # torch's own providers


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


class _Lasting(Override):
    """Comes back if "FA3" or "FA4" is activated over it, as torchtitan does when it builds a layer."""

    def remove(self) -> None:
        super().remove()
        # torch removes a provider in the same way to restore its own, so only the stack tells the two apart.
        activate = torch.nn.attention.activate_flash_attention_impl.__code__
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code is activate)
        name = next((frame.f_locals.get("impl") for frame in frames), None)
        theirs = _registry._FLASH_ATTENTION_IMPLS.get(str(name))
        if name in _PEERS and theirs is not None and theirs is not _Lasting:
            torch.nn.attention.register_flash_attention_impl(name, register_fn=partial(_return, name, theirs))


def _return(name: str, theirs: Callable[..., Any]) -> Override:
    torch.nn.attention.register_flash_attention_impl(name, register_fn=theirs)
    notices.warn_once(
        f'warploom stays active under the name "{name}". For the real one, first call '
        "torch.nn.attention.restore_flash_attention_impl()",
        name,
    )
    return _Lasting()


def _call(
    schema: Any, ours: Callable[..., Any], earlier: Any, keys: Any, *arguments: Any, **keywords: Any
) -> Any:
    """The dispatcher leaves out trailing defaults, and the schemas grow between releases."""
    given = {each.name: each.default_value for each in schema.arguments}
    given |= dict(zip(given, arguments, strict=False)) | keywords
    if earlier is not None and target_of(given["query"]) is None:
        notices.fall_back(notices.no_kernels(given["query"]), None, "torch's own flash attention")
        return earlier.call_boxed(keys, *arguments, **keywords)
    with torch.no_grad():  # torch has its own formula for these ops
        return ours(given)


def _options(given: dict[str, Any]) -> dict[str, Any]:
    sides = given.get("window_size_left"), given.get("window_size_right")
    options = {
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
    # An op cannot tell whether a backward will follow. None follows a step of decoding.
    q = given["query"]
    is_decoding = given.get("max_q", q.shape[1]) == 1 and not (q.requires_grad or "grad_out" in given)
    if precision.can_apply(given["key"], options) and not is_decoding:
        options |= {"precise": True, "num_splits": None}
    return options


def _forward(given: dict[str, Any]) -> tuple[Tensor, ...]:
    q, k, v = given["query"], given["key"], given["value"]
    # Compiled graphs expect the strides of torch's own kernel.
    buffer = given["out"] if "out" in given else torch.empty_like(q)
    out, lse, problem = dropout.forward(q, k, v, given["dropout_p"], out=buffer, **_options(given))
    longest = given.get("max_q"), given.get("max_k")
    weights = dropout.signed_weights(problem, *longest) if given["return_debug_mask"] else q.new_empty(0)
    return out, lse, dropout.seed_of(problem).view(torch.uint64), q.new_zeros((), dtype=torch.uint64), weights


def _forward_into(given: dict[str, Any]) -> Tensor:
    if given["dropout_p"]:
        raise ValueError("dropout_p must be 0 with out=, since this op returns no seed for a backward")
    return _forward(given)[1]


def _backward(given: dict[str, Any]) -> tuple[Tensor, ...]:
    operands = given["query"], given["key"], given["value"]
    seed = given["rng_state"].view(torch.int64) if given["dropout_p"] else None
    results, buffers = (given["out"], given["logsumexp"]), Buffers(*map(torch.empty_like, operands))
    return dropout.backward(
        given["grad_out"], *operands, *results, buffers, given["dropout_p"], seed, **_options(given)
    )


def _rows_first(given: dict[str, Any]) -> dict[str, Any]:
    names = "grad_out", "query", "key", "value", "out"
    return given | {name: given[name].transpose(1, 2) for name in names if name in given}


def _sdpa_forward(given: dict[str, Any]) -> tuple[Any, ...]:
    out, lse, *rest = _forward(_rows_first(given))
    return out.transpose(1, 2), lse, None, None, given["query"].shape[2], given["key"].shape[2], *rest


def _sdpa_backward(given: dict[str, Any]) -> tuple[Tensor, ...]:
    gradients = _backward(_rows_first(given) | {"rng_state": given["philox_seed"]})
    return tuple(x.transpose(1, 2) for x in gradients)


_OPS: dict[str, Callable[..., Any]] = {
    "_flash_attention_forward": _forward,
    "_flash_attention_forward_no_dropout_inplace": _forward_into,
    "_flash_attention_backward": _backward,
    "_scaled_dot_product_flash_attention": _sdpa_forward,
    "_scaled_dot_product_flash_attention_backward": _sdpa_backward,
}


def register() -> None:
    """Make the name known. Nothing changes until the user activates it."""
    torch.nn.attention.register_flash_attention_impl(NAME, register_fn=_Lasting)


def stand_in_for(name: str) -> None:
    """torch's provider of this name, if it has one, would call compiled code that warploom has replaced."""
    if name in _PEERS:
        torch.nn.attention.register_flash_attention_impl(name, register_fn=_Lasting)
