"""Conditions that neither wait for a device nor tie a traced graph to one size."""

import torch
from torch import Tensor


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
