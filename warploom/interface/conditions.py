"""Conditions that neither wait for a device nor tie a traced graph to one size."""

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

_PLAIN = (Tensor, torch.nn.Parameter)


def is_traced(x: Tensor) -> bool:
    """Whether torch is recording the ops on x. Then x may have no values, and a bare launch is missed.

    It does so in a compiler, through a tensor subclass, or in a dispatch mode of its own such as make_fx's or
    selective checkpointing's. A user's mode is left to see what an eager call does.
    """
    if torch.compiler.is_compiling() or type(x) not in _PLAIN:
        return True
    return torch._C._len_torch_dispatch_stack() > 0 and any(
        type(mode).__module__.startswith("torch.") for mode in _get_current_dispatch_mode_stack()
    )


def known(condition: bool) -> bool:
    """A condition on sizes. In a traced graph it counts as true only if it holds at every size."""
    if not torch.compiler.is_compiling():
        return condition
    # Imported late, since it loads sympy.
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def require(holds: Tensor, message: str) -> None:
    """A condition on values, kept in traced graphs: RuntimeError on a CPU, a device-side assert on CUDA."""
    if holds.device.type in ("cpu", "cuda"):  # other backends may lack the op
        torch._assert_async(holds.all(), message)
