"""The ways in which a model is called, as far as each gives its attention another kind of call."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from warploom.integrations.transformers.band import BandMask

LENGTH = 12
_SPAN_IDS = "token_type_ids", "mm_token_type_ids"
_OFFSETS = "cu_seq_lens_q", "cu_seq_lens_k"
_INDEX = torch.arange(LENGTH)


class Use(NamedTuple):
    trains: bool  # or else it generates
    batch: str  # what sets its inputs apart
    run: Callable[[], Any]


def _padded(is_token: Tensor) -> dict[str, Any]:
    return {"attention_mask": torch.stack([_INDEX >= 0, is_token]).long()}


def of_model(model: PreTrainedModel) -> Iterator[Use]:
    takes = inspect.signature(model.forward).parameters
    if (source := _main_inputs(model)) is None or hasattr(model, "get_text_features"):  # CLIP is only towers
        return
    left, right = _padded(_INDEX >= 3), _padded(_INDEX < LENGTH - 3)
    batches: dict[str, dict[str, Any]] = {"plain": {}}
    prompts = dict(batches)
    if "input_ids" in source:
        batches |= {"padded on the right": right, "padded on the left": left}
        prompts |= {"padded on the left": left, "padded on the right": right}
    if "input_ids" in source and "position_ids" in takes and not model.config.is_encoder_decoder:
        offsets, positions = torch.tensor([0, 5, LENGTH]).int(), (_INDEX - 5 * (_INDEX >= 5))[None]
        packed = {"input_ids": _tokens(LENGTH)[:1], "position_ids": positions}
        batches |= {"packed": packed, "with cu_seq_lens": packed | dict.fromkeys(_OFFSETS, offsets)}
    spans = next((name for name in _SPAN_IDS if name in takes), None)
    if spans and "input_ids" in source and "vision_config" in model.config.sub_configs:
        for inputs in *batches.values(), *prompts.values():
            inputs[spans] = torch.zeros_like((source | inputs)["input_ids"])
        image = {spans: (_INDEX > LENGTH // 2).long().expand(2, -1)}
        for inputs in batches, prompts:
            inputs |= {"with images": image, "with images, padded": left | image}

    rest: dict[str, Any] = {"use_cache": False} if "use_cache" in takes else {}
    if "decoder_input_ids" in takes:
        rest["decoder_input_ids"] = _tokens(LENGTH - 2)
        if "decoder_attention_mask" in takes:
            batches["with padded targets"] = {"decoder_attention_mask": right["attention_mask"][:, 2:]}
    for name, given in batches.items():
        yield Use(True, name, partial(model, **(source | rest | given)))
    for name, given in prompts.items() if model.can_generate() else ():
        run = partial(_generate, model, **(source | given))
        yield Use(False, name, run)
        if model._can_compile_fullgraph:  # which is how transformers says that it takes a static cache
            yield Use(False, f"{name}, static cache", partial(run, cache_implementation="static"))


def of_layer(layer: torch.nn.Module, attend: Callable[..., Any]) -> Iterator[Use]:
    """The usual calls of a tower's layer, from its sizes alone."""
    dim = _size(layer, "head_dim", "attention_head_size", "head_size", "dim_per_head")
    heads = _size(layer, "num_heads", "num_attention_heads", "n_heads")
    if not (dim and heads):
        return
    key_heads = max(heads // (_size(layer, "num_key_value_groups") or 1), 1)
    q, k = (torch.zeros(2, count, LENGTH, dim, dtype=torch.bfloat16) for count in (heads, key_heads))
    offsets = torch.tensor([0, LENGTH, 2 * LENGTH], dtype=torch.int32)
    padding = BandMask((2, 1, LENGTH, LENGTH), q.dtype, q.device, tokens=(_INDEX > 2).expand(2, -1))
    run = partial(attend, layer, q.requires_grad_(), k, k.clone())
    yield Use(True, "plain", partial(run, None))
    yield Use(True, "packed", partial(run, None, is_causal=False, **dict.fromkeys(_OFFSETS, offsets)))
    yield Use(True, "padded", partial(run, padding))


def _size(layer: torch.nn.Module, *names: str) -> int | None:
    found = (
        getattr(owner, name, None) for owner in (layer, getattr(layer, "config", None)) for name in names
    )
    return next((each for each in found if isinstance(each, int)), None)


def _tokens(length: int) -> Tensor:
    return torch.full((2, length), 3)


def _main_inputs(model: PreTrainedModel) -> dict[str, Any] | None:
    takes, config = inspect.signature(model.forward).parameters, model.config
    zeros = partial(torch.zeros, dtype=model.dtype)
    if "input_ids" in takes:
        return {"input_ids": _tokens(LENGTH)}
    if "pixel_values" in takes and isinstance(side := getattr(config, "image_size", None), int):
        return {"pixel_values": zeros(1, getattr(config, "num_channels", 3), side, side)}
    if (
        "input_features" in takes
        and hasattr(config, "num_mel_bins")
        and hasattr(config, "max_source_positions")
    ):
        return {"input_features": zeros(2, config.num_mel_bins, 2 * config.max_source_positions)}
    return {"input_values": zeros(2, 4000)} if "input_values" in takes else None


def _generate(model: Any, **inputs: Any) -> None:
    """The prompt, and one step on its cache. Both are made to pick token 3, which is seldom a special one."""
    options = {
        "max_new_tokens": 2,
        "do_sample": False,
        "num_beams": 1,
        "eos_token_id": None,
        "pad_token_id": 0,
    }
    if model.config.is_encoder_decoder:
        options["decoder_start_token_id"] = 3
    model.generate(**inputs, **options, use_cache=True, prefix_allowed_tokens_fn=lambda *_: [3])
