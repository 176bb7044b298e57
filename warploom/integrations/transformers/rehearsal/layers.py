"""Runs a weightless model in each of its uses, and sorts the calls by layer."""

import copy
import inspect
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from logging import CRITICAL
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import logging

from warploom.integrations.transformers import NAME
from warploom.integrations.transformers.attention import attention
from warploom.integrations.transformers.rehearsal import shortcuts, uses, weightless
from warploom.integrations.transformers.rehearsal.recorder import Record, Recorder, recording
from warploom.integrations.transformers.rehearsal.uses import Use


@dataclass
class Layer:
    class_name: str
    calls_us: bool  # or else it has attention code of its own
    training: list[Record] = field(default_factory=list)
    generation: list[Record] = field(default_factory=list)
    is_guessed: bool = False  # no input reached it, so its calls were made up from its sizes


@dataclass
class Rehearsal:
    model_class: str = ""
    longest: int | None = None  # sequence that the model has positions for
    layers: dict[str, Layer] = field(default_factory=dict)  # by their names in the model
    failures: dict[str, list[str]] = field(default_factory=dict)  # the uses that ended in each error
    builds_matrix: bool = False


def rehearse(source: str) -> Rehearsal:
    """Raises ValueError if there is no such model, or if it cannot be loaded with warploom."""
    result = Rehearsal()
    with (
        _quietly() as caught,
        recording(False, _attend_every_way) as recorder,
        torch.random.fork_rng(devices=[]),
    ):
        config = weightless.read_config(source)
        result.longest = getattr(config.get_text_config(), "max_position_embeddings", None)
        for variant in _variants(config):
            model = _build(variant)
            result.model_class = type(model).__name__
            _rehearse(model, recorder, result)
    result.builds_matrix = any("reads its mask as a matrix" in str(each.message) for each in caught)
    return result


def _attend_every_way(
    layer: torch.nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, *rest: Any, **options: Any
) -> Any:
    """Also as in a graph, and as with fp32 weights under autocast, where all but v may arrive in fp32."""
    recorder, mask = options["_backend"], attention_mask
    for recorder.as_in_a_graph in False, True:
        result = attention(layer, q, k, v, mask, *rest, **options)
        if q.dtype == torch.bfloat16:
            bias = options.get("position_bias")
            wide: dict[str, Any] = options | {"position_bias": None if bias is None else bias.float()}
            wide_mask = mask.float() if type(mask) is Tensor and mask.is_floating_point() else mask
            with torch.autocast("cpu", q.dtype):
                attention(layer, q.float(), k.float(), v, wide_mask, *rest, **wide)
    return result


def _variants(config: PreTrainedConfig) -> Iterator[PreTrainedConfig]:
    yield config
    if getattr(config.get_text_config(), "attention_chunk_size", None):  # as for a sequence of several chunks
        chunked = copy.deepcopy(config)
        chunked.get_text_config().attention_chunk_size = uses.LENGTH // 3
        yield chunked


def _build(config: PreTrainedConfig) -> PreTrainedModel:
    try:
        return weightless.build(config)
    except Exception as error:  # of the model's own code
        if isinstance(error, KeyError) and error.args == (NAME,):
            message = "cannot be loaded with warploom: it has a table of its own attention classes"
        else:
            message = f"cannot be built from this configuration: {weightless.brief(error)}"
        raise ValueError(f"{config.model_type} {message}") from error


def _rehearse(model: PreTrainedModel, recorder: Recorder, result: Rehearsal) -> None:
    names = {module: name for name, module in model.named_modules()}
    reached: set[torch.nn.Module] = set()
    skipped: dict[torch.nn.Module, Any] = {}

    def layer_of(module: torch.nn.Module) -> Layer:
        return result.layers.setdefault(names.get(module, ""), Layer(type(module).__name__, True))

    def play(chosen: Iterable[Use], reports: bool = False) -> None:
        for use in chosen:
            with shortcuts.skipping(skipped):
                error = _play(model, use, recorder)
            if error and skipped:  # the shortcuts may be to blame
                error = _play(model, use, recorder)
            if error and reports:
                what = f"{'training' if use.trains else 'generation'} ({use.batch})"
                result.failures[error] = list(dict.fromkeys([*result.failures.get(error, ()), what]))
            for record in recorder.records if not error else ():
                reached.add(record.layer)
                layer = layer_of(record.layer)
                (layer.training if use.trains else layer.generation).append(record)

    classes = set(filter(_calls_us, {type(x) for x in names if not isinstance(x, PreTrainedModel)}))
    callers = [module for module in names if type(module) in classes]
    chosen = list(uses.of_model(model)) if callers else []
    with shortcuts.noting_shapes(model) as shapes:
        play(chosen[:1], reports=True)
    skipped |= shortcuts.skippable(shapes, {*reached, *callers})
    play(chosen[1:], reports=True)
    for tower in names:  # those that the text alone does not reach
        if isinstance(tower, PreTrainedModel) and tower is not model:
            inner = set(tower.modules())
            play(uses.of_model(tower) if inner.intersection(callers) and not inner & reached else ())
    skipped.clear()
    for module in callers:
        if module not in reached:
            layer_of(module).is_guessed = True
            play(uses.of_layer(module, partial(_attend_every_way, _backend=recorder)))
    attending = {*reached, *callers, *(each for each in names if type(each).__name__.endswith("Attention"))}
    for module, name in names.items():
        if name not in result.layers and attending.intersection(module.modules()) == {module}:
            result.layers[name] = Layer(type(module).__name__, calls_us=False)


def _play(model: PreTrainedModel, use: Use, recorder: Recorder) -> str | None:
    """The error, if the model refuses such inputs."""
    recorder.records = []
    model.train(use.trains)
    # No backward runs, so nothing is kept for one.
    forgetting = torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0))
    try:
        with torch.set_grad_enabled(use.trains), forgetting:
            use.run()
    except Exception as error:  # of the model's own code
        return weightless.brief(error)
    return None


def _calls_us(layer: type[torch.nn.Module]) -> bool:
    methods = (inspect.unwrap(each) for _, each in inspect.getmembers_static(layer, inspect.isfunction))
    return any(
        "ALL_ATTENTION_FUNCTIONS" in each.__code__.co_names for each in methods if inspect.isfunction(each)
    )


@contextmanager
def _quietly() -> Iterator[list[warnings.WarningMessage]]:
    """What transformers says of these made-up inputs would only confuse."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity(CRITICAL)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield caught
    finally:
        logging.set_verbosity(verbosity)
