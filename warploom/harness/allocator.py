"""Makes uninitialised memory visible: torch's `empty` tensors come filled, and between guard regions."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

NAN_BYTE = 0xFF  # a NaN in every floating-point type, and -1 in a signed integer
_GUARD_BYTE = 0xA5
_GUARD_BYTES = 2**16  # room for a stray tile, and a multiple of any alignment

_aten = torch.ops.aten
_ALLOCATORS = {_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty, _aten.new_empty_strided}


class _Allocation(NamedTuple):
    buffer: Tensor
    description: str


class GuardedAllocator(TorchDispatchMode):
    def __init__(self, fill: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._fill = fill
        self._allocations: list[_Allocation] = []

    def overruns(self) -> list[str]:
        """The tensors beside which something was written."""
        return [
            description
            for buffer, description in self._allocations
            if (torch.cat([buffer[:_GUARD_BYTES], buffer[-_GUARD_BYTES:]]) != _GUARD_BYTE).any()
        ]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        if func.namespace not in ("aten", "prim", "prims") and tensors:
            # A mode is off inside an operator, which is where a library's own operators allocate.
            backend = (
                torch._C.DispatchKey.CUDA if any(x.is_cuda for x in tensors) else torch._C.DispatchKey.CPU
            )
            with self:
                return func.redispatch(torch._C.DispatchKeySet(backend), *args, **kwargs)
        result = func(*args, **kwargs)
        if func.overloadpacket in _ALLOCATORS and result.numel() and not result.is_meta:
            return self._guarded(result)
        return result

    def _guarded(self, x: Tensor) -> Tensor:
        end = _GUARD_BYTES + x.untyped_storage().nbytes()
        buffer = torch.full((end + _GUARD_BYTES,), _GUARD_BYTE, dtype=torch.uint8, device=x.device)
        buffer[_GUARD_BYTES:end] = self._fill
        self._allocations.append(_Allocation(buffer, f"a {x.dtype} tensor of shape {tuple(x.shape)}"))
        return x.set_(buffer.untyped_storage()[_GUARD_BYTES:end], 0, x.shape, x.stride())
