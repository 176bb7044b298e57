"""A `BandMask` as a real tensor, so that a model which asks what its mask is treats it as it does eager's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from warploom.integrations.transformers.band import BandMask

# What checkpointing, sharding and hooks ask of every tensor that a layer is given.
_QUESTIONS = frozenset(
    """
    requires_grad grad grad_fn is_leaf layout is_nested is_sparse is_quantized is_cpu is_cuda is_meta
    get_device is_floating_point is_complex is_contiguous numel nelement ndimension element_size
    itemsize nbytes
    """.split()  # noqa: SIM905
)


class MaskTensor(Tensor):
    """It has no memory. Whatever needs its values is done to the band's matrix.

    A compiler takes it for a plain object, and can follow only the methods that are written out here.
    """

    band: BandMask

    def __new__(cls, band: BandMask) -> "MaskTensor":
        mask = Tensor._make_wrapper_subclass(cls, band.shape, dtype=band.dtype, device=band.device)
        mask.band = band
        return mask

    @property
    def _current(self) -> Any:
        """An edit in place may have changed even the matrix's shape."""
        return self.band if self.band.dense is None else self.band.dense

    shape = property(lambda self: self._current.size())
    ndim = property(lambda self: self._current.ndim)
    dtype = property(lambda self: self._current.dtype)
    device = property(lambda self: self._current.device)

    def dim(self) -> int:
        return len(self.shape)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def __len__(self) -> int:
        return self.shape[0]  # type: ignore[no-any-return]

    def contiguous(self, *arguments: Any, **options: Any) -> Any:
        return self if self.band.dense is None else self.band.dense.contiguous(*arguments, **options)

    def detach(self) -> Any:
        return as_tensor(self.band) if self.band.dense is None else self.band.dense.detach()

    def to(self, *arguments: Any, **options: Any) -> Any:
        moved = self.band.to(*arguments, **options)
        return self if moved is self.band else as_tensor(moved)

    def __getitem__(self, index: Any) -> Any:
        return as_tensor(self.band[index])

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        name = getattr(function, "__name__", None)
        is_property = name == "__get__" or (name == "__set__" and arguments[1] is False)
        name = function.__self__.__name__ if is_property else name  # type: ignore[attr-defined]
        if name in _QUESTIONS and arguments and arguments[0].band.dense is None:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*arguments, **(options or {}))
        return _on_matrices(function, arguments, options)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:  # type: ignore[override]
        """For what passes `__torch_function__` by, such as `torch.tensor(mask)` and saved tensors."""
        if op is torch.ops.aten.detach.default:
            return cls(arguments[0].band)
        return _on_matrices(op, arguments, options)


def _on_matrices(function: Callable[..., Any], arguments: Any, options: Any) -> Any:
    arguments, options = tree_map_only(MaskTensor, lambda x: x.band.matrix(), (arguments, options or {}))
    return function(*arguments, **options)


def as_tensor(mask: BandMask | Tensor) -> BandMask | Tensor:
    """A compiler cannot trace the making of a `MaskTensor`, so in a graph the band stands in by itself."""
    return MaskTensor(mask) if isinstance(mask, BandMask) and not torch.compiler.is_compiling() else mask
