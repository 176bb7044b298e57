"""How attention meets torch's transforms: the derivatives that it lacks, and its rule for `vmap`."""

from collections.abc import Callable, Container, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from warploom.core.conditions import in_forward_mode


class FirstOrder(torch.autograd.Function):
    """A pass of attention. Only a forward overrides `backward`."""

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise NotImplementedError(
            "warploom's attention has no second derivative: its gradients cannot be differentiated again"
        )

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        raise NotImplementedError(
            "warploom's attention has no forward-mode derivative (jvp, jacfwd, duals): use vjp or jacrev"
        )


def record(op: Any, function: type[FirstOrder], arguments: Sequence[Any]) -> Any:
    """An operator's autograd kernel. `function` gets a callable for the results, and then the arguments.

    Like a built-in operator's, it records one level of a `torch.func` transform. The kernel that
    `torch.library` generates fails under those transforms, and drops a tangent in silence.
    """
    has_grad = torch.is_grad_enabled()

    def redispatch() -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return op(*arguments)

    def with_modes_on() -> Any:
        # A Function turns both off, but the outer levels of a transform have yet to see this call.
        with torch.set_grad_enabled(has_grad), forward_ad._set_fwd_grad_enabled(True):
            return redispatch()

    if not (in_forward_mode() or (has_grad and torch._C._any_requires_grad(*arguments))):
        return redispatch()
    with torch._functorch.utils.enable_single_level_autograd_function():
        return super(torch.autograd.Function, function).apply(with_modes_on, *arguments)  # type: ignore[misc]


Results = tuple[tuple[Tensor, ...], int]  # and their mapped axis


def map_by_heads(
    call: Callable[..., Sequence[Tensor]],
    size: int,
    dims: Sequence[Any],
    arguments: Sequence[Any],
    heads_last: Container[int] = (),
) -> Results:
    """One call for all entries of a `vmap`, which take turns along the heads. That suits any layout and mask.

    Heads are the second-to-last axis of a floating-point tensor or a precise state, or the last of a vector
    and of the arguments that `heads_last` numbers.
    """

    def fold(index: int, x: Any, dim: int | None) -> Any:
        if not (isinstance(x, Tensor) and (x.is_floating_point() or x.dtype == torch.int16) and x.ndim):
            return x
        x = x.expand(size, *x.shape) if dim is None else x.movedim(dim, 0)
        axis = -1 if x.ndim == 2 or index in heads_last else -2
        return x.movedim(0, axis - 1).flatten(axis - 1, axis)

    def unfold(x: Tensor) -> Tensor:
        axis = -1 if x.ndim == 1 else -2
        return torch.unflatten(x, axis, (size, x.shape[axis] // size)).movedim(axis - 1, 0)

    return tuple(map(unfold, call(*map(fold, range(len(dims)), arguments, dims)))), 0


def map_in_turn(
    call: Callable[..., Sequence[Tensor]], size: int, dims: Sequence[Any], arguments: Sequence[Any]
) -> Results:
    """A call for each entry of a `vmap`."""
    pairs = list(zip(arguments, dims, strict=True))
    results = [
        call(*(x.select(dim, entry) if isinstance(dim, int) else x for x, dim in pairs))
        for entry in range(size)
    ]
    return tuple(map(torch.stack, zip(*results, strict=True))), 0
