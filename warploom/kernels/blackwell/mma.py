"""Blackwell's MMA: one thread issues it for a whole CTA or a pair, and it accumulates in tensor memory."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cutlass import BFloat16, Int32, cute

from warploom.kernels.blackwell import tmem
from warploom.kernels.common.call import VECTOR
from warploom.kernels.common.channel import Channel
from warploom.kernels.common.operand import Operand
from warploom.kernels.common.tma import TileShape
from warploom.kernels.common.tracing import Record, at_caller, compute, elements, hoist, variables

_DESCRIPTOR_VERSION = 1
_KINDS = {1: "f8f6f4", 2: "f16"}  # by the size of an element. Type 0 is e4m3 in one, and fp16 in the other.
_ELECT = ".reg .pred elected; elect.sync _|elected, -1;"


class InTensorMemory(NamedTuple):
    """A rounded matrix, in runs of `run` elements that start `stride` columns apart."""

    column: Int32
    run: int
    stride: int = 0
    rows: int = tmem.LANES  # or 64, which both halves of the lanes then hold

    def offset(self, step: int, like: TileShape) -> int:
        whole, rest = divmod(step * like.depth, self.run)
        return whole * self.stride + rest * like.itemsize // 4


def _instruction_descriptor(a: Operand | InTensorMemory, b: Operand, ctas: int) -> int:
    rows, a_transposed = a.rows, isinstance(a, Operand) and a.is_transposed
    types = 1 << 4 | (b.dtype is BFloat16) * (1 << 7 | 1 << 10)  # of D, then A and B
    return (
        types | a_transposed << 15 | b.is_transposed << 16 | ctas * b.rows >> 3 << 17 | ctas * rows >> 4 << 24
    )


class Issuer(Record):
    """Issues MMAs for a whole warp, of which one lane acts. Tensor memory is named by its columns."""

    def __init__(self, base: Int32, ctas: int, stationary: bool = False) -> None:
        """If weight-`stationary`, one CTA's MMA of 64 rows has the rate and the layout of a pair's."""
        self._base, self._ctas, self._zero = base, ctas, variables(Int32, 1, 0)
        self._form, self._no_mask = (".ws", ", 0") if stationary else ("", "")

    def begin_step(self, number: Int32) -> None:
        """Make every address seem to depend on the step, whose number is in [0, 2^31).

        Otherwise ptxas hoists each MMA's descriptors out of the loop, and spills them.
        """
        self._zero[0] = compute("shr.u32 $0, $1, 31;", [number], Int32)

    @at_caller
    def multiply(
        self,
        column: Int32,
        a: Operand | InTensorMemory,
        b: Operand,
        accumulate: Any,
        depth: range | None = None,
    ) -> None:
        """Start `D (+)= a @ b.T` over all of K, or the part `depth`. D starts at `column`."""
        descriptor = _instruction_descriptor(a, b, self._ctas)
        lines = [
            "{",
            _ELECT,
            ".reg .pred keep; .reg .b64 a, b; .reg .b32 low, high;",
            "setp.ne.b32 keep, {$r3}, 0;",
        ]
        for step, find_b in enumerate(b.descriptors("b", " {$r2}", _DESCRIPTOR_VERSION)):
            if isinstance(a, Operand):
                lines.append(a.descriptors("a", " {$r1}", _DESCRIPTOR_VERSION)[step])
            source = "a" if isinstance(a, Operand) else f"[{{$r1}}+{a.offset(step, b.shape)}]"
            operands = f"[{{$r0}}], {source}, b, {descriptor:#x}, {1 if step else 'keep'}"
            lines.append(find_b)
            if depth is None or step * b.shape.depth in depth:
                kind = f"cta_group::{self._ctas}.kind::{_KINDS[b.shape.itemsize]}"
                lines.append(f"@elected tcgen05.mma{self._form}.{kind} {operands}{self._no_mask};")
        starts = self._base + column, a.start if isinstance(a, Operand) else self._base + a.column, b.start
        arguments = [*(start + self._zero[0] for start in starts), Int32(accumulate)]
        cute.arch.inline_ptx("\n".join([*lines, "}"]), read_only_args=arguments)

    @at_caller
    def copy(self, target: InTensorMemory, source: Operand) -> None:
        """Start to copy 64 rows. The MMAs that follow wait for it, but it waits for no earlier one."""
        lines, shape = ["{", _ELECT, ".reg .b64 a; .reg .b32 low, high;"], source.shape
        opcode = f"tcgen05.cp.cta_group::{self._ctas}.64x128b.warpx2::02_13"
        for column, find in zip(
            range(0, shape.columns, shape.vector),
            source.descriptors("a", " {$r1}", _DESCRIPTOR_VERSION, shape.vector),
            strict=True,
        ):
            lines += [find, f"@elected {opcode} [{{$r0}}+{column * shape.itemsize // 4}], a;"]
        starts = [start + self._zero[0] for start in (self._base + target.column, source.start)]
        cute.arch.inline_ptx("\n".join([*lines, "}"]), read_only_args=starts)


def _commit(barrier: cute.Pointer, paired: bool) -> None:
    """Arrive once in each CTA, when every MMA so far has finished."""
    group, multicast, mask = (2, ".multicast::cluster", ", 3") if paired else (1, "", "")
    arrive = f"tcgen05.commit.cta_group::{group}.mbarrier::arrive::one.shared::cluster{multicast}.b64"
    cute.arch.inline_ptx(
        f"{{ {_ELECT} @elected {arrive} [{{$r0}}]{mask}; }}", read_only_args=[barrier.toint()]
    )


@at_caller
def signal(channel: Channel) -> None:
    """For a stage that the MMAs so far write. The cursor stays, for `reclaim`."""
    _commit(channel.full, channel.crosses)


@at_caller
def publish(channel: Channel) -> None:
    signal(channel)
    channel.advance()


@at_caller
def release(channel: Channel) -> None:
    """For a stage that the MMAs so far read."""
    _commit(channel.empty, channel.crosses)
    channel.advance()


@at_caller
def acquire(channel: Channel) -> None:
    channel.acquire()
    tmem.after_signal()


@at_caller
def reclaim(channel: Channel) -> None:
    channel.reclaim()
    tmem.after_signal()


class Stager(Record):
    """Writes a thread's row of 16-bit values to a tile in shared memory, from the given row and column."""

    def __init__(
        self, buffer: cute.Pointer, shape: TileShape, first_row: Int32 = 0, first_column: Int32 = 0
    ) -> None:
        self._shape, self._address = (
            shape,
            hoist(shape.address(buffer, first_row + tmem.own_lane(), first_column)),
        )

    @at_caller
    def write(self, rounded: cute.Tensor, first_column: int = 0, stage: Int32 = 0) -> None:
        words: Sequence[Int32] = elements(cute.recast_tensor(rounded, Int32))
        for vector in range(len(words) // 4):
            address = self._shape.step_along_row(self._address, first_column + vector * VECTOR, stage)
            cute.arch.inline_ptx(
                "st.shared.v4.b32 [{$r0}], { {$r1}, {$r2}, {$r3}, {$r4} };",
                read_only_args=[address, *words[4 * vector : 4 * vector + 4]],
            )
