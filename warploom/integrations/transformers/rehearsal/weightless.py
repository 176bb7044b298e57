"""Builds a model of any size without its weights. Its activations, masks and caches are real tensors."""

import copy
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import PreTrainedConfig, PreTrainedModel

from warploom.integrations.transformers import NAME

_CPU = torch.device("cpu")
_SMALL = 2**16  # elements. Such a tensor is cheaper to hold than to stand in for.
_MAKERS = "AutoModelForImageTextToText", "AutoModelForCausalLM", "AutoModel"
# These decide no attention call. At their real values, the PyTorch forms of some layers take gigabytes.
_SCAN_CHUNKS = "chunk_size", "mamba_chunk_size"


class _Weight(Tensor):
    """It claims to be on the CPU, so that a model puts nothing else on the meta device."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, like: Tensor) -> "_Weight":
        return Tensor._make_wrapper_subclass(cls, like.shape, like.stride(), dtype=like.dtype, device=_CPU)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:  # type: ignore[override]
        tensors = [x for x in tree_leaves(arguments) if isinstance(x, Tensor)]
        if op._schema.is_mutable:
            return arguments[0]
        if op is torch.ops.aten.mm.default or op is torch.ops.aten.addmm.default:  # most calls: skip the rest
            left, right = arguments[-2:]
            if not (isinstance(left, cls) and isinstance(right, cls)):
                return torch.zeros(left.shape[0], right.shape[1], dtype=left.dtype)
        has_activation = any(x.is_floating_point() and not isinstance(x, cls) for x in tensors)
        has_activation |= op is torch.ops.aten.embedding.default
        options = {name: x for name, x in (options or {}).items() if name != "device"}

        def stand_in(x: Tensor) -> Tensor:
            is_weight = op.is_view or (x.numel() > _SMALL and not has_activation)
            return cls(x) if is_weight else torch.zeros(x.shape, dtype=x.dtype)

        arguments, options = tree_map_only(Tensor, _on_meta, (arguments, options))
        return tree_map_only(Tensor, stand_in, op(*arguments, **options))


def _on_meta(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")


def read_config(source: str) -> PreTrainedConfig:
    """From a folder, a config.json or the Hub. It never runs a model's own code."""
    path = Path(source).expanduser()
    if path.is_dir() and not (path / "config.json").is_file():
        raise ValueError(f"{path} has no config.json")
    if not path.exists() and (path.suffix == ".json" or source.startswith((".", "/", "~"))):
        raise ValueError(f"there is no {path}")
    try:
        found = str(path) if path.exists() else source
        config: PreTrainedConfig = transformers.AutoConfig.from_pretrained(found, trust_remote_code=False)
    except Exception as error:  # transformers and the Hub's client have errors of many kinds
        raise ValueError(f"cannot read the configuration of {source}: {brief(error)}") from error
    return config


def brief(error: BaseException) -> str:
    if isinstance(error, KeyError):  # its text is only the key
        return f"nothing is known by the name {error}"
    return " ".join(str(error).split("\n\n")[0].split())[:300] or type(error).__name__


def build(config: PreTrainedConfig) -> PreTrainedModel:
    config = copy.deepcopy(config)
    text = config.get_text_config()
    for name in _SCAN_CHUNKS:
        if isinstance(vars(text).get(name), int):
            setattr(text, name, 8)
    with torch.device("meta"):
        model: PreTrainedModel = _class_of(config)._from_config(
            config, attn_implementation=NAME, experts_implementation="eager", dtype=torch.bfloat16
        )
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False, remove_duplicate=False):
            values = _Weight(weight) if weight.numel() > _SMALL else torch.zeros_like(weight, device="cpu")
            module._parameters[name] = torch.nn.Parameter(values, weight.requires_grad)
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            is_large = buffer.is_floating_point() and buffer.numel() > _SMALL
            module._buffers[name] = _Weight(buffer) if is_large else torch.zeros_like(buffer, device="cpu")
    # For the buffers that hold positions.
    model.initialize_weights()  # type: ignore[no-untyped-call]
    return model


def _class_of(config: PreTrainedConfig) -> Any:
    for name in config.architectures or ():
        if getattr(getattr(transformers, str(name), None), "config_class", None) is type(config):
            return getattr(transformers, name)
    for maker in ("AutoModelForSeq2SeqLM",) * config.is_encoder_decoder + _MAKERS:
        if found := getattr(transformers, maker)._model_mapping.get(type(config), None):
            return found[0] if isinstance(found, tuple | list) else found
    raise ValueError("its `architectures` names no class of transformers")
