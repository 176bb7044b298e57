"""Spares a rehearsal the layers that have no attention in them, where most of a model's time would go."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module


@contextmanager
def noting_shapes(model: Module) -> Iterator[dict[Module, Any]]:
    """Finds the modules whose result has their input's shape. Each maps to None, or to its other results."""
    found: dict[Module, Any] = {}

    def note(module: Module, arguments: Any, options: Any, result: Any) -> None:
        first, rest = (result[0], result[1:]) if type(result) is tuple and result else (result, None)
        given = _input(arguments, options)
        is_states = isinstance(first, Tensor) and isinstance(given, Tensor) and first.is_floating_point()
        if is_states and (first.shape, first.dtype) == (given.shape, given.dtype):
            found[module] = rest

    hooks = [module.register_forward_hook(note, with_kwargs=True) for module in model.modules()]
    try:
        yield found
    finally:
        for hook in hooks:
            hook.remove()


def skippable(found: dict[Module, Any], attending: Collection[Module]) -> dict[Module, Any]:
    """Those that have weights and no attention, such as experts and state-space layers."""
    return {
        module: rest
        for module, rest in found.items()
        if next(module.parameters(), None) is not None and not any(x in attending for x in module.modules())
    }


@contextmanager
def skipping(modules: dict[Module, Any]) -> Iterator[None]:
    """They only return zeros."""
    for module, rest in modules.items():
        module.forward = _zeros(rest)
    try:
        yield
    finally:
        for module in modules:
            del module.forward


def _zeros(rest: Any) -> Callable[..., Any]:
    def forward(*arguments: Any, **options: Any) -> Any:
        given = _input(arguments, options)
        states = torch.zeros_like(given, requires_grad=torch.is_grad_enabled()).clone()
        return states if rest is None else (states, *rest)

    return forward


def _input(arguments: Any, options: Any) -> Any:
    return arguments[0] if arguments else options.get("hidden_states")
