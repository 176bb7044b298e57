"""An attention call after its arguments are checked: what every path computes."""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from warploom.kernels import draws
from warploom.kernels.spec import Config

if TYPE_CHECKING:
    from warploom.core.mask_plan import MaskPlan

FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
# As `Problem.splits`: the kernel that a call gets without any, but with its keys never split.
UNSPLIT = -1


class Lengths(NamedTuple):
    """Where the sequences of one side, queries or keys, lie. Both are int32 and contiguous.

    Bad values are clamped, alike on every path: an offset to the largest one before it and into
    [0, rows]; a used length into [0, the rows that the sequence spans].
    """

    offsets: Tensor | None = None  # (batch + 1,) if the side is packed
    used: Tensor | None = None  # (batch,) leading rows of each sequence that count

    @property
    def ragged(self) -> bool:
        return self.offsets is not None or self.used is not None


class Descales(NamedTuple):
    """What FP8 values are multiplied by. Each is fp32 (batch, key heads), maybe expanded; None is 1."""

    q: Tensor | None = None
    k: Tensor | None = None
    v: Tensor | None = None


DENSE, NO_DESCALES = Lengths(), Descales()


class Dropout(NamedTuple):
    p: float
    seed: Tensor  # two 32-bit words as int64. Both passes derive the mask from it.

    @property
    def threshold(self) -> int:
        return draws.threshold(self.p)

    @property
    def keep_rate(self) -> float:
        return 1 - self.p


class Extras(NamedTuple):
    """What few calls have. docs/masks.md gives their shapes."""

    key_ranges: Tensor | None = None
    mask: Tensor | None = None
    plan: "MaskPlan | None" = None
    draft_mask: Tensor | None = None
    bias: Tensor | None = None
    max_logit: Tensor | None = None  # fp32 (heads,). It starts at -inf, and a forward raises it.
    d_bias: Tensor | None = None  # a backward writes it
    qv: Tensor | None = None  # this and the next are in docs/large-heads.md
    key_indices: Tensor | None = None

    @property
    def inputs(self) -> tuple[Tensor | None, ...]:
        cells, bits = self.plan[:2] if self.plan else (None, None)
        return self.key_ranges, self.mask, cells, bits, self.draft_mask, self.bias, self.qv, self.key_indices

    def with_inputs(self, *inputs: Tensor | None) -> "Extras":
        key_ranges, mask, cells, bits, draft_mask, bias, qv, key_indices = inputs
        plan = self.plan and self.plan._replace(cells=cells, bits=bits)  # type: ignore[arg-type]
        return Extras(key_ranges, mask, plan, draft_mask, bias, qv=qv, key_indices=key_indices)


class Configs(NamedTuple):
    """The caller's choice of tiles. None leaves it to dispatch."""

    forward: Config | None = None
    backward: Config | None = None


class Problem(NamedTuple):
    """Row i sees key j when `i + offset - left <= j <= i + offset + right`.

    A side is (batch, length, heads, dim), or (tokens, heads, dim) if its `Lengths` has offsets.
    With a page table, k and v are (pages, page size, heads, dim). A bad page id is clamped.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    batch: int
    q_lengths: Lengths
    k_lengths: Lengths
    scale: float
    left: int | None  # None is unbounded
    right: int | None
    bottom_right: bool  # the offset is len_k - len_q, or else 0
    softcap: float  # 0 is off
    alibi_slopes: Tensor | None  # (batch, heads), maybe expanded
    sink: Tensor | None  # (heads,)
    precise: bool = False
    descales: Descales = NO_DESCALES
    dropout: Dropout | None = None
    page_table: Tensor | None = None  # int32 (batch, pages)
    splits: int | None = None  # of each row's keys, among SMs. 0 asks for the best count.
    configs: Configs = Configs()
    # int32 (batch,): keys that lie past the end of a cache, and so do not exist. They count in the
    # bottom-right offset, which is then len_k + dropped - len_q. The keys stay [0, len_k).
    dropped: Tensor | None = None
    # A graph reads a scale that varies from this float64 scalar on the CPU, and ignores `scale`.
    traced_scale: Tensor | None = None
    cast_to: torch.dtype | None = None  # autocast's dtype for out, if the call computes in its cache's
    sm_margin: int = 0  # SMs that the persistent kernels leave free
    leftpad: Tensor | None = (
        None  # int32 (batch,): rows before each sequence's first key, which count as used
    )
    extras: Extras | None = None

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        """All that a kernel reads."""
        operands = self.q, self.k, self.v, self.sink, self.alibi_slopes, self.page_table, self.dropped
        if (
            self.q_lengths is self.k_lengths is DENSE
            and self.descales is NO_DESCALES
            and self.leftpad is None
            and self.extras is None
        ):
            return operands
        more = () if self.extras is None else self.extras.inputs
        return (*operands, *self.q_lengths, *self.k_lengths, *self.descales, self.leftpad, *more)

    @property
    def bias(self) -> Tensor | None:
        return None if self.extras is None else self.extras.bias

    @property
    def qv(self) -> Tensor | None:
        return None if self.extras is None else self.extras.qv

    @property
    def key_indices(self) -> Tensor | None:
        return None if self.extras is None else self.extras.key_indices

    def after_append(self, q: Tensor, lengths: Tensor, dropped: Tensor | None) -> "Problem":
        """With rotated queries and the new lengths. `_replace` would cost a step 3% of its host time."""
        fields: list[object] = list(self)
        fields[0], fields[_K_LENGTHS], fields[_DROPPED] = q, Lengths(None, lengths), dropped
        return tuple.__new__(Problem, fields)

    def with_d_bias(self, wanted: bool) -> tuple["Problem", Tensor | None]:
        """For a backward, with the memory in which it leaves the bias's gradient."""
        if not wanted or self.extras is None or (bias := self.extras.bias) is None:
            return self, None
        d_bias = torch.empty(size=bias.shape, dtype=bias.dtype, device=bias.device)
        return self._replace(extras=self.extras._replace(d_bias=d_bias)), d_bias

    @property
    def serving(self) -> bool:
        """Whether the forward needs what only a serving kernel has."""
        asks_for_splits = self.splits is not None and self.splits != UNSPLIT
        return self.page_table is not None or asks_for_splits or self.k.dtype in FP8_DTYPES

    @property
    def has_mask(self) -> bool:
        extras = self.extras
        data = () if extras is None else (extras.draft_mask, extras.key_ranges, extras.key_indices)
        return self.left is not None or self.right is not None or any(x is not None for x in data)

    @property
    def key_rows(self) -> int:
        """No sequence has more keys."""
        return self.k.shape[-3] if self.page_table is None else self.k.shape[1] * self.page_table.shape[1]

    @property
    def fp8(self) -> bool:
        """Whether k and v are FP8. Then q has their dtype or 16 bits, and there is no backward."""
        return self.k.dtype in FP8_DTYPES

    @property
    def out_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.q.dtype in FP8_DTYPES else self.q.dtype

    @property
    def ragged(self) -> bool:
        (q_offsets, q_used), (k_offsets, k_used) = self.q_lengths, self.k_lengths
        dense = q_offsets is None and q_used is None and k_offsets is None and k_used is None
        return not (dense and self.page_table is None and self.leftpad is None)

    @property
    def out_shape(self) -> tuple[int, ...]:
        shape, v_dim = self.q.shape, self.v.shape[-1]
        return (shape[0], shape[1], shape[2], v_dim) if len(shape) == 4 else (shape[0], shape[1], v_dim)

    @property
    def lse_shape(self) -> tuple[int, ...]:
        shape = self.q.shape
        return (shape[0], shape[2], shape[1]) if len(shape) == 4 else (shape[1], shape[0])

    @property
    def lse_dtype(self) -> torch.dtype:
        return torch.float64 if self.q.dtype == torch.float64 else torch.float32

    @property
    def needs_gradient(self) -> bool:
        q, k, v, sink = self.q, self.k, self.v, self.sink
        wanted = (
            q.requires_grad or k.requires_grad or v.requires_grad or (sink is not None and sink.requires_grad)
        )
        if not wanted and self.extras is not None and self.extras.bias is not None:
            wanted = self.extras.bias.requires_grad
        return wanted and torch.is_grad_enabled()

    @property
    def differentiable(self) -> tuple[Tensor | None, ...]:
        """The inputs that can have a gradient."""
        return self.q, self.k, self.v, self.sink, self.bias


_K_LENGTHS, _DROPPED = map(Problem._fields.index, ("k_lengths", "dropped"))
