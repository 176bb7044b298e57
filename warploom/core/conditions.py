"""Conditions that neither wait for a device nor tie a traced graph to one size."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

_PLAIN = (Tensor, torch.nn.Parameter)
# Every eager call asks these.
_in_transform, _in_jit_trace = torch._C._are_functorch_transforms_active, torch._C._is_tracing


def is_traced(*tensors: Tensor | None) -> bool:
    """Whether a call must go through torch's dispatcher, because a bare launch would be missed or misled.

    That is so in a compiler or `torch.jit.trace`, under a `torch.func` transform or forward-mode AD, and in
    a dispatch mode of torch's own, such as make_fx's or selective checkpointing's. A user's mode is left to
    see what an eager call does. It is also so if a tensor's values are not simply those in its memory.
    """
    if torch.compiler.is_compiling() or _in_transform() or _in_jit_trace() or forward_ad._current_level >= 0:
        return True
    try:
        for x in tensors:
            if x is not None and (
                type(x) not in _PLAIN or x.is_neg() or (not x.data_ptr() and x._is_zerotensor())
            ):
                return True
    except RuntimeError:  # it has no pointer: a batched gradient, or a wrapper that outlived its transform
        return True
    return torch._C._len_torch_dispatch_stack() > 0 and any(
        type(mode).__module__.startswith("torch.") for mode in dispatch_modes()
    )


def is_autocast(x: Tensor) -> bool:
    """Whether autocast is on for x's device. The compiler of torch 2.11 cannot ask which devices have one."""
    device = x.device.type
    has_one = device != "meta" if torch.compiler.is_compiling() else torch.amp.is_autocast_available(device)
    return has_one and torch.is_autocast_enabled(device)


def without_autocast(x: Tensor) -> AbstractContextManager[Any]:
    return torch.autocast(x.device.type, enabled=False) if is_autocast(x) else nullcontext()


def in_transform() -> bool:
    """One of `torch.func`."""
    return _in_transform()


def in_forward_mode() -> bool:
    """Whether a tensor may carry a tangent."""
    return forward_ad._current_level >= 0


def dispatch_modes() -> list[Any]:
    return torch.utils._python_dispatch._get_current_dispatch_mode_stack()


def is_subclass(x: Any) -> bool:
    return isinstance(x, Tensor) and type(x) not in _PLAIN


def is_dtensor(x: Tensor) -> bool:
    return type(x).__name__ == "DTensor"  # to import the class would load much of torch.distributed


def has_memory(x: Tensor) -> bool:
    """Whether x's pointer is the address of its elements."""
    return (
        not (torch.compiler.is_compiling() or is_subclass(x))
        and torch._C._has_storage(x)
        and x.data_ptr() > 0
    )


def varies(number: float) -> bool:
    """Whether a number may differ from one run of a traced graph to the next."""
    if not torch.compiler.is_compiling():
        return False
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return not has_static_value(number)


def known(condition: bool) -> bool:
    """A condition on sizes. In a traced graph it counts as true only if it holds at every size."""
    if not torch.compiler.is_compiling():
        return type(condition) is not Tensor and condition  # type: ignore[comparison-overlap]  # jit.trace's
    # Imported late, since it loads sympy.
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def require(holds: Tensor, message: str) -> None:
    """A condition on values, kept in traced graphs: RuntimeError on a CPU, a device-side assert on CUDA."""
    if is_dtensor(holds):  # the op has no rule for that, nor for vmap
        holds = holds.to_local()  # type: ignore[attr-defined]
    elif not torch.compiler.is_compiling():
        holds = torch.func.debug_unwrap(holds)
    if holds.device.type in ("cpu", "cuda"):  # other backends may lack the op
        torch._assert_async(holds.all(), message)
