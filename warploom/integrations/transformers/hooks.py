"""The changes that warploom makes in transformers. None alters a model that has another implementation."""

import inspect
import sys
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from transformers import PreTrainedModel, masking_utils
from transformers.utils.generic import is_flash_attention_requested

from warploom.integrations.transformers import NAME
from warploom.integrations.transformers.rules import FACTORIES, MaskFunction


@cache
def install() -> None:
    _label_masks(vars(masking_utils))
    check = PreTrainedModel.get_correct_attn_implementation  # a model calls it as it is built or switched

    @wraps(check)
    def checked(model: PreTrainedModel, *arguments: Any, **options: Any) -> str:
        name = check(model, *arguments, **options)
        for source in {each.__module__ for each in type(model).__mro__} if name == NAME else ():
            if source.startswith("transformers.models."):
                _label_masks(vars(sys.modules[source]))
                _pack_windows(vars(sys.modules[source]))
        return name

    PreTrainedModel.get_correct_attn_implementation = checked  # type: ignore[method-assign, assignment]


def _label_masks(names: dict[str, Any]) -> None:
    """torch.compile cannot look into a closure that was made in its graph, but can read its attributes."""
    for name in FACTORIES:
        if name in names and not hasattr(names[name], "__wrapped__"):
            names[name] = _labelling(names[name])


def _labelling(factory: Callable[..., MaskFunction]) -> Callable[..., MaskFunction]:
    parameters = inspect.signature(factory).parameters.values()
    names = tuple(each.name for each in parameters)
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    takes_many = any(each.kind is each.VAR_POSITIONAL for each in parameters)

    @wraps(factory)
    def make(*arguments: Any, **options: Any) -> MaskFunction:
        function = factory(*arguments, **options)
        given = dict(zip(names, (arguments,) if takes_many else arguments, strict=False))
        function.made_from = {**defaults, **given, **options}  # type: ignore[attr-defined]
        return function

    return make


def _pack_windows(names: dict[str, Any]) -> None:
    """A tower makes one packed call, and not one for each window, only for a name with "flash" in it.

    transformers would look for such a name on the Hub, so the test is replaced instead. Files without
    one of these two helpers ask about flash attention for reasons of their own.
    """
    packs = "get_max_seqlen" in names or "generate_block_attention_mask" in names
    if packs and "is_flash_attention_requested" in names:
        names["is_flash_attention_requested"] = _takes_offsets


def _takes_offsets(config: Any = None, *arguments: Any, **options: Any) -> bool:
    is_ours = config is not None and config._attn_implementation == NAME
    return is_ours or is_flash_attention_requested(config, *arguments, **options)
