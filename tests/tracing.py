"""What the tests of plain PyTorch code share: a dispatch trace, the ways to capture a graph, and equality."""

from typing import NamedTuple

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

EXPORTS = ["strict", "non-strict"]
# Inductor builds C++ for each graph, so most tests meet it only in the wider matrix.
CAPTURES_OF_ANY_SIZE = [*EXPORTS, pytest.param("inductor", marks=pytest.mark.wide)]
CAPTURES = ["aot_eager", *CAPTURES_OF_ANY_SIZE]


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def assert_identical(actual, expected, equal_nan=False):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=equal_nan)


class Call(NamedTuple):
    op: str
    args: tuple
    result: object


class Trace(TorchDispatchMode):
    """The ops dispatched, and the size of the largest result. Kept calls keep their tensors alive."""

    def __init__(self, keep_calls=False):
        super().__init__()
        self.ops, self.largest, self.calls = [], 0, [] if keep_calls else None

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.ops.append(func.overloadpacket.__name__)
        self.largest = max([self.largest, *(x.numel() for x in tree_leaves(result) if torch.is_tensor(x))])
        if self.calls is not None:
            self.calls.append(Call(self.ops[-1], args, result))
        return result


class _AsModule(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, args):
        return self.function(*args)


def export(function, example, how, free_dims=None):
    """`free_dims` names, for each argument, the leading dims that may take any size from 0 up."""
    shapes = None
    if free_dims is not None:
        dims = {name: torch.export.Dim(name, min=0) for names in free_dims for name in names}
        shapes = (tuple(dict(enumerate(map(dims.get, names))) for names in free_dims),)
    return torch.export.export(_AsModule(function), (example,), dynamic_shapes=shapes, strict=how == "strict")


def capture(function, example, how, free_dims=None):
    """`function` as one graph: exported from the example, or compiled by the backend named `how`."""
    if how in EXPORTS:
        module = export(function, example, how, free_dims).module()
        return lambda *args: module(args)
    torch.compiler.reset()
    return torch.compile(function, backend=how, fullgraph=True, dynamic=free_dims is not None)
