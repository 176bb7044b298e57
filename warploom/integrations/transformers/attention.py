"""The function that a model's attention layers call. It chooses the cheapest call that says their mask."""

from typing import Any

import torch
from torch import Tensor

from warploom.core.arguments import autocast_dtype
from warploom.integrations.transformers import dense, lengths, ranges, selections
from warploom.integrations.transformers.backend import Backend, Call
from warploom.integrations.transformers.band import BandMask
from warploom.integrations.transformers.keywords import check_others
from warploom.integrations.transformers.layout import Layout, layout_of
from warploom.integrations.transformers.lengths import Side
from warploom.integrations.transformers.mask_tensor import MaskTensor

_KERNELS = Backend()


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: BandMask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    position_bias: Tensor | None = None,
    indices: Tensor | None = None,
    block_indices: Tensor | None = None,
    cache_position: Tensor | None = None,
    position_ids: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    deterministic: bool | None = False,
    output_attentions: bool | None = False,
    _backend: Backend = _KERNELS,
    **others: Any,
) -> tuple[Tensor, Tensor | None]:
    """Takes (batch, heads, length, dim) and returns (batch, length, heads, dim), and maybe the weights.

    As in eager attention, a mask has the last word: `is_causal` and `sliding_window` count without one.
    """
    check_others(module, others)
    if (cu_seq_lens_q is None) != (cu_seq_lens_k is None):
        raise ValueError("give both of cu_seq_lens_q and cu_seq_lens_k, or neither")
    if s_aux is not None and sinks is not None:
        raise ValueError("s_aux and sinks are both given: they are two names for the sinks")
    sinks = s_aux if sinks is None else sinks
    dropout = dropout if getattr(module, "training", True) else 0.0
    mask, (q, k, v) = _fitted(attention_mask, query, key), (x.transpose(1, 2) for x in (query, key, value))
    v = k if value is key else v  # a kernel then reads it once
    offsets = None
    if cu_seq_lens_q is not None and cu_seq_lens_k is not None:
        offsets = cu_seq_lens_q.to(q.device, torch.int32), cu_seq_lens_k.to(q.device, torch.int32)
    options: dict[str, Any] = {
        "softmax_scale": scaling,
        "softcap": softcap or 0.0,
        "dropout_p": dropout,
        "deterministic": bool(deterministic),
        "window_size": (None, None),
        "bottom_right": True,
    }
    if block_indices is not None:
        if offsets is not None:
            raise NotImplementedError(
                "block_indices are chosen across the documents of cu_seq_lens_q: pad instead"
            )
        if indices is not None:
            raise ValueError("indices and block_indices are both given: a layer selects its keys by one")
        options["key_indices"] = selections.blocks(module, block_indices, cache_position, k.shape[1])
    elif indices is not None:
        options["key_indices"] = selections.listed(indices, k.shape[1])
        if isinstance(mask, Tensor) and selections.repeats_as_a_matrix(type(module).__module__):
            mask = None

    if isinstance(mask, Tensor) or (mask is None and "key_indices" in options):
        if mask is not None:
            options |= dense.of_matrix(module, mask, q, k, _backend.may_read())
        if offsets is not None:
            options["key_ranges"] = ranges.beside_a_matrix(*offsets, q, k)
        fills = mask is not None and mask.is_floating_point()
    else:
        if mask is None:
            mask = _implied_mask(query, key, _is_causal(module, is_causal), sliding_window)
            # As in transformers' SDPA and flash attention.
            options["bottom_right"] = q.shape[1] == 1 or offsets is not None
        has_more = output_attentions or position_bias is not None or "key_indices" in options
        has_more = has_more or (sinks is not None and sinks.ndim > 1)
        window, fills = (mask.left, mask.right), False
        if offsets is not None and _offsets_suffice(mask):
            if not has_more:
                call = Call(q, k, v, options | {"window_size": window, "learnable_sink": sinks})
                return _by_lengths(_backend, module, call, Side(offsets[0]), Side(offsets[1])), None
            options["key_ranges"] = ranges.of_offsets(*offsets, q, k, window)
        else:
            layout = layout_of(mask, q.device, position_ids, cu_seq_lens_q, _backend.may_read())
            call = Call(q, k, v, options | {"window_size": window, "learnable_sink": sinks})
            if not has_more and (out := _without_a_mask(_backend, module, call, layout)) is not None:
                return out, None
            options, fills = options | dense.of_band(mask, layout), layout.exact
    call = Call(q, k, v, dense.with_bias(options, position_bias, q, k))
    return dense.attend(_backend, module, call, sinks, fills, bool(output_attentions))


def _without_a_mask(backend: Backend, layer: torch.nn.Module, call: Call, layout: Layout) -> Tensor | None:
    """The result, unless lengths cannot say the mask, or could only after a wait or a copy of a cache."""
    q, k, v, options = call
    padding, has_window = layout.facts.padding, layout.left is not None or bool(layout.right)
    # To leave a hole out would move the keys beside it into the window.
    if layout.exact or layout.spans is not None or (padding == "holes" and has_window):
        return None
    is_step = layout.queries == 1 or (layout.right == 0 and layout.first is not None and _has_cache(layout))
    if is_step and _only_reads(call) and not backend.lack(q, "decode"):
        is_one_run = padding != "holes" if layout.first is None else padding in ("none", "left")
        if is_one_run and (layout.starts is None or layout.queries == 1):
            start, end = layout.once(lengths.cache_bounds)
            options = {name: x for name, x in options.items() if name not in ("dropout_p", "deterministic")}
            options |= {"cache_leftpad": start, "cache_seqlens": end}
            return backend.attend(layer, Call(q, k, v, options))  # type: ignore[no-any-return]
        if not backend.lack(q, "ranges"):
            return None
    if layout.starts is not None and not backend.may_read() and not backend.lack(q, "ranges"):
        return None
    return _by_lengths(backend, layer, call, *layout.once(lengths.sides))


def _has_cache(layout: Layout) -> bool:
    """A prompt that is padded on the left counts too, since to pack it would copy what it has just cached."""
    return layout.queries < layout.keys or (layout.facts.padding == "left" and layout.starts is None)


def _only_reads(call: Call) -> bool:
    """Whether a call on a cache can stand in: it has no backward and no dropout, and never casts k and v."""
    q, k, v, options = call
    operands = q, k, v, options["learnable_sink"]
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in operands):
        return False
    return not options["dropout_p"] and k.dtype == v.dtype == (autocast_dtype(q) or q.dtype)


def _by_lengths(backend: Backend, layer: torch.nn.Module, call: Call, q_side: Side, k_side: Side) -> Tensor:
    q, k, v, options = call
    if k_side.offsets is not None or k_side.used is not None:
        options = options | {"cu_seqlens_q": q_side.offsets, "cu_seqlens_k": k_side.offsets}
        options |= {"seqused_q": q_side.used, "seqused_k": k_side.used}
    out = backend.attend(layer, Call(q_side.arrange(q), k_side.arrange(k), k_side.arrange(v), options))
    return q_side.restore(out, q.shape[0], q.shape[1])


def _offsets_suffice(mask: BandMask) -> bool:
    """Whether cu_seq_lens say all of the mask but its window."""
    *_, queries, keys = mask.shape
    has_padding = mask.tokens is not None and (mask.facts is None or mask.facts.padding != "none")
    if mask.first_query is None and queries != keys and has_padding:
        raise ValueError("cu_seq_lens_k and a padding mask cannot both describe a cross-attention's keys")
    is_plain = not has_padding and mask.starts is None and mask.spans is None
    return is_plain and (mask.first_query is None or queries == keys)


def _fitted(mask: BandMask | Tensor | None, query: Tensor, key: Tensor) -> BandMask | Tensor | None:
    """The matrix in place of a band that the model has edited, or that it expects to be broadcast."""
    if isinstance(mask, MaskTensor):
        mask = mask.band
    if not isinstance(mask, BandMask):
        return mask
    if mask.edited:
        return mask.matrix()
    shape = query.shape[0], 1, query.shape[2], key.shape[2]
    if mask.shape == shape:
        return mask
    if not mask.has_one_row or (mask.tokens is not None and mask.shape[3] != shape[3]):
        return mask.matrix()
    tokens = None if mask.tokens is None else mask.tokens.expand(shape[0], -1)
    return BandMask(shape, query.dtype, query.device, tokens=tokens, exact=mask.exact, facts=mask.facts)


def _is_causal(module: torch.nn.Module, given: bool | None) -> bool:
    """Those of transformers' own layers that do not say are encoders and cross-attention."""
    if given is not None:
        return given
    return getattr(module, "is_causal", not type(module).__module__.startswith("transformers."))


def _implied_mask(query: Tensor, key: Tensor, causal: bool, sliding_window: int | None) -> BandMask:
    queries, keys = query.shape[2], key.shape[2]
    reach = None if sliding_window is None else sliding_window - 1
    first_query = 0 if causal and queries == keys else None
    shape = query.shape[0], 1, queries, keys
    return BandMask(shape, query.dtype, query.device, reach, 0 if causal else reach, first_query)
