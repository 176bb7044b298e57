"""A stand-in for eager attention's mask. It stays linear in the length until a model reads the matrix."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from warploom.core.checks import FLOATS
from warploom.integrations.transformers.notices import warn

_OPERATORS = """add radd iadd sub rsub isub mul rmul imul truediv rtruediv itruediv neg abs
    eq ne lt le gt ge setitem iter"""
_READ = "the model reads its mask as a matrix, so warploom builds one, in memory quadratic in the length"


class Facts(NamedTuple):
    """What the host knows of a mask's tensors."""

    # A row's tokens are one run, unless there are "holes". Those are assumed where nothing can be read.
    padding: Literal["none", "left", "right", "both", "holes"]
    spans: Literal["none", "whole", "split"]  # "split" if other tokens lie between those of one span


@dataclass(eq=False)
class BandMask:
    """What a model hands from its mask function to its attention layers.

    To any code that treats it as a tensor it is the additive matrix that eager attention would get.
    Outside a compiler it travels in a `MaskTensor`.
    """

    shape: tuple[int, int, int, int]  # of the matrix that it stands for: (batch, 1, queries, keys)
    dtype: torch.dtype
    device: torch.device
    left: int | None = None
    right: int | None = None
    first_query: int | Tensor | None = None  # the key at query 0's place; None in cross-attention
    tokens: Tensor | None = None  # (batch, keys), False at padding
    starts: Tensor | None = None  # (batch, keys), True where a document or a chunk starts
    spans: Tensor | None = None  # (batch, keys) ids, or -1: the tokens of a span all see each other
    span_left: int | None = None  # as far back as this
    trusts_spans: bool = False  # the model numbers its spans so that none is split
    exact: bool = False  # the padding's rows must be eager attention's, and not 0
    facts: Facts | None = None
    whole: "BandMask | None" = field(default=None, repr=False)  # if this is only its last rows
    layout: tuple[Any, ...] | None = field(default=None, repr=False)  # the first layer's work, for the rest
    dense: Tensor | None = field(default=None, repr=False)  # the matrix, once a model has asked for it
    cast_from: torch.dtype | None = None  # the dtype whose least value hides a key, if it is not `dtype`
    ndim: ClassVar[int] = 4  # tells `generate` that the mask is finished

    @property
    def has_one_row(self) -> bool:
        """Whether every query sees the same keys."""
        return self.left is None and self.right is None and self.starts is None

    @property
    def edited(self) -> bool:
        """Whether the model has written to the matrix, so that the band no longer describes it."""
        if self.dense is None:
            return self.whole is not None and self.whole.edited
        if torch.compiler.is_compiling() or self.dense._version > 0 or self.dense.requires_grad:
            return True
        # A write through `.data`, numpy or a shallow copy is not counted: only the values show it.
        return not torch.equal(self.dense, self._additive(self.seen()))

    def matrix(self) -> Tensor:
        if self.dense is None and self.whole is not None:
            self.dense = self.whole.matrix()[:, :, self.whole.shape[2] - self.shape[2] :]
        if self.dense is None:
            seen = self.seen()
            warn(_READ)
            with torch.inference_mode(False):  # an inference tensor does not count its writes
                self.dense = self._additive(seen)
        return self.dense

    def _additive(self, seen: Tensor) -> Tensor:
        zero = torch.zeros((), dtype=self.cast_from or self.dtype, device=self.device)
        return torch.where(seen, zero, torch.finfo(zero.dtype).min).to(self.dtype)

    def seen(self) -> Tensor:
        batch, _, queries, keys = self.shape
        seen = torch.ones(batch, queries, keys, dtype=torch.bool, device=self.device)
        if self.first_query is not None:
            own_keys = torch.arange(queries, device=self.device) + self.first_query
            ahead = torch.arange(keys, device=self.device) - own_keys[:, None]
            if self.left is not None:
                seen &= ahead >= -self.left
            if self.right is not None:
                seen &= ahead <= self.right
            if self.spans is not None:
                spans = self.spans.to(self.device)
                shared = (spans[:, own_keys, None] == spans[:, None]) & (spans[:, None] >= 0)
                seen |= shared if self.span_left is None else shared & (ahead >= -self.span_left)
            if self.starts is not None:
                document = self.starts.to(self.device).cumsum(1)
                seen &= document[:, own_keys, None] == document[:, None]
        if self.tokens is not None:
            seen &= self.tokens.to(self.device)[:, None]
        return seen[:, None]

    # What needs no matrix.

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return torch.Size(self.shape) if dim is None else self.shape[dim]

    def __len__(self) -> int:
        return self.shape[0]

    def contiguous(self) -> "BandMask":
        return self

    def to(self, *arguments: Any, **options: Any) -> "BandMask | Tensor":
        """Hooks that spread a model over devices, or mix precisions, call this on a layer's arguments."""
        like = torch.empty(0, dtype=self.dtype, device=self.device)
        wanted = like.to(*arguments, **options)
        is_first_cast = self.cast_from is None and wanted.dtype in FLOATS
        if self.edited or not (wanted.dtype == self.dtype or is_first_cast):
            return self.matrix().to(*arguments, **options)
        return self if wanted is like else self._copy_like(wanted)

    def _copy_like(self, x: Tensor) -> "BandMask":
        whole = None if self.whole is None else self.whole._copy_like(x)
        cast_from = self.cast_from if x.dtype == self.dtype else self.dtype
        return replace(self, dtype=x.dtype, device=x.device, whole=whole, dense=None, cast_from=cast_from)

    def __copy__(self) -> "BandMask":
        """A tensor's shallow copy shares its memory."""
        return self

    def __getitem__(self, index: Any) -> "BandMask | Tensor":
        """The last rows of a causal mask are a band too. Gemma 4 gives its last layers only those."""
        dropped = None if self.edited else _rows_dropped(index, self.shape)
        if dropped == 0:
            return self
        if dropped is None or self.right != 0 or self.first_query is None:
            return self.matrix()[index]
        batch, heads, queries, keys = self.shape
        return replace(
            self,
            shape=(batch, heads, queries - dropped, keys),
            first_query=self.first_query + dropped,
            whole=self if self.whole is None else self.whole,
            layout=None,
            dense=None,
        )

    # All else is done to the matrix.

    @property
    def data(self) -> Tensor:
        return self.matrix().data

    @data.setter
    def data(self, values: Tensor) -> None:
        self.matrix().data = values

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        return function(*_matrices(arguments), **{name: _matrices(x) for name, x in (options or {}).items()})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        if callable(getattr(Tensor, name)):  # so that asking whether there is such a method builds nothing
            return _on_matrix(name).__get__(self)
        return getattr(self.matrix(), name)


def _on_matrix(name: str) -> Any:
    def method(mask: BandMask, *arguments: Any, **options: Any) -> Any:
        return getattr(mask.matrix(), name)(*_matrices(arguments), **options)

    return method


for _name in _OPERATORS.split():
    setattr(BandMask, f"__{_name}__", _on_matrix(f"__{_name}__"))


def _matrices(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_matrices, value))
    return value.matrix() if isinstance(value, BandMask) else value


def _rows_dropped(index: Any, shape: tuple[int, ...]) -> int | None:
    """How many leading rows the index leaves out. None if it does anything else."""
    parts = list(index) if isinstance(index, tuple) else [index]
    if parts and parts[0] is Ellipsis:
        parts[:1] = [slice(None)] * (len(shape) + 1 - len(parts))
    if len(parts) > len(shape) or not all(isinstance(part, slice) for part in parts):
        return None
    dropped = 0
    for axis, (part, size) in enumerate(zip(parts, shape, strict=False)):
        start, stop, step = part.indices(size)
        if (stop, step) != (size, 1) or start >= size or (start and axis != 2):
            return None
        dropped += start
    return dropped
