"""For results that have no gradient. `torch.func.grad` would take that for a gradient of zero."""

from collections.abc import Callable
from functools import wraps
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from warploom.core.layouts import deliver

Pass = TypeVar("Pass", bound=Callable[..., tuple[Tensor, ...]])


def outside_autograd(*buffers: str) -> Callable[[Pass], Pass]:
    """Like `torch.no_grad()`, but under a transform the results raise if they are differentiated.

    To raise at once would be wrong: a transform also records a Function's backward, and seldom uses that.
    `buffers` are the keywords that may receive the leading results.
    """

    def decorate(function: Pass) -> Pass:
        name = function.__name__

        @wraps(function)
        def call(*arguments: Any, **options: Any) -> tuple[Tensor, ...]:
            with torch.no_grad():
                results = function(*arguments, **options)
            if not (torch.is_grad_enabled() and torch._C._are_functorch_transforms_active()):
                return results
            sources = [x for x in (*arguments, *options.values()) if isinstance(x, Tensor)]
            marked = [_Refusal.apply(name, x, *sources) for x in results]  # type: ignore[no-untyped-call]
            for index, keyword in enumerate(buffers):
                marked[index] = deliver(marked[index], options.get(keyword))
            return tuple(marked)

        return call  # type: ignore[return-value]

    return decorate


class _Refusal(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(operation: str, result: Tensor, *sources: Tensor) -> Tensor:
        return result.clone()  # a Function's view of its input may not be edited

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.operation = inputs[0]

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> NoReturn:
        raise NotImplementedError(
            f"{ctx.operation} is outside autograd, so its results cannot be differentiated: "
            "use flash_attn_func or flash_attn_varlen_func, or detach them"
        )
