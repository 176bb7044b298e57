"""warploom's own calls, with the options and habits that several peers share."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from warploom.compat import _latent
from warploom.compat._ranges import from_chunks, rows_in_cache, rows_of
from warploom.core.checks import check_count, check_flag, check_hint, check_indices, check_tensor
from warploom.core.problem import FP8_DTYPES
from warploom.integrations import precision
from warploom.interface import attention, kvcache


def attend(
    q: Tensor, k: Tensor, v: Tensor, /, *lengths: Any, attention_chunk: Any = 0, **options: Any
) -> Any:
    """`lengths` are the varlen call's positional arguments."""
    cu_q, cu_k, *longest = lengths
    if size := _chunk_size(attention_chunk):
        given = {**options, "cu_seqlens_q": cu_q, "cu_seqlens_k": cu_k}
        options["key_ranges"] = from_chunks(rows_of(q, k, v, given), size)
    if options.get("key_indices") is not None:
        check_tensor("q", q)
        _latent.check_lists(q, options["key_indices"])
        is_flat = options.get("page_table") is None and cu_q is not None and cu_k is not None
        if is_flat and options.get("seqused_k") is not None:
            cu_q, cu_k = _latent.as_one_sequence(q, k, v, cu_q, cu_k, options)
    options = precision.switched(q, k, v, **options)
    call = partial(attention.flash_attn_varlen_func, q, k, v, cu_q, cu_k, *longest, **options)
    inputs = q, k, v, options.get("qv"), options.get("learnable_sink")
    if not _tracked(inputs):
        return call()
    if isinstance(k, Tensor) and k.dtype in FP8_DTYPES:
        return _forward_only("FP8 attention", call, inputs)
    for name in "page_table", "out":
        if options.get(name) is not None:
            return _forward_only(f"a call with {name}", call, inputs)
    if options.get("qv") is None:
        return call()
    if options.get("dropout_p"):
        return _forward_only("a call with qv and dropout_p", call, inputs)
    for name, hint in zip(("max_seqlen_q", "max_seqlen_k"), longest, strict=False):
        check_hint(name, hint)
    deterministic, return_lse = (
        check_flag(x, options.pop(x, False)) for x in ("deterministic", "return_lse")
    )
    rest = {
        name: x for name, x in options.items() if name not in ("qv", "learnable_sink", "dropout_p", "out")
    }
    rest |= {"cu_seqlens_q": cu_q, "cu_seqlens_k": cu_k}
    results = _latent.WithBackward.apply(rest, deterministic, *inputs)  # type: ignore[no-untyped-call]
    return results if return_lse else results[0]


def attend_to_cache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    /,
    *,
    attention_chunk: Any = 0,
    **options: Any,
) -> Any:
    if k is None and (offsets := options.pop("cu_seqlens_k_new", None)) is not None:
        check_tensor("q", q)
        check_indices("cu_seqlens_k_new", offsets, q, "q")  # SGLang passes it, though it appends nothing
    if options.get("rotary_cos") is None and (positions := options.pop("rotary_seqlens", None)) is not None:
        check_tensor("q", q)
        check_indices("rotary_seqlens", positions, q, "q")  # nothing is rotated
    for name in "rotary_cos", "rotary_sin":  # FlashAttention-3 wants them in q's dtype, even if that is FP8
        if isinstance(table := options.get(name), Tensor) and table.dtype in FP8_DTYPES:
            options[name] = table.bfloat16()
    if size := _chunk_size(attention_chunk):
        options["key_ranges"] = from_chunks(rows_in_cache(q, k_cache, v_cache, k, options), size)
    call = partial(kvcache.flash_attn_with_kvcache, q, k_cache, v_cache, k, v, **options)
    inputs = q, k_cache, v_cache, k, v, options.get("qv"), options.get("learnable_sink")
    return _forward_only("flash_attn_with_kvcache", call, inputs)


def _chunk_size(attention_chunk: Any) -> int:
    return 0 if attention_chunk is None else check_count("attention_chunk", attention_chunk)


def _tracked(inputs: tuple[Any, ...]) -> list[Tensor]:
    return [x for x in inputs if isinstance(x, Tensor) and x.requires_grad] if torch.is_grad_enabled() else []


def _forward_only(what: str, call: Callable[[], Any], inputs: tuple[Any, ...]) -> Any:
    """The peers take inputs that require a gradient where there is none. Only a backward then fails."""
    if not (tracked := _tracked(inputs)):
        return call()
    with torch.no_grad():
        results = call()
    mark: Callable[..., Tensor] = partial(_NoBackward.apply, what)
    return (
        mark(results, *tracked) if isinstance(results, Tensor) else tuple(mark(x, *tracked) for x in results)
    )


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, what: str, result: Tensor, *inputs: Tensor) -> Tensor:
        ctx.what = what
        return result.detach()  # a Function's view of its input may not be edited

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> NoReturn:
        raise NotImplementedError(f"{ctx.what} has no backward: detach its inputs or its results")
