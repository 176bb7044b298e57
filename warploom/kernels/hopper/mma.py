"""Hopper's warpgroup MMA: 64 rows for each warpgroup, with the accumulator in its registers."""

from typing import Any, NamedTuple

from cutlass import BFloat16, Float16, Float32, Int32, cute
from cutlass.cute.nvgpu import warpgroup

from warploom.kernels.common.call import VECTOR
from warploom.kernels.common.fragment import Fragment
from warploom.kernels.common.tma import TileShape
from warploom.kernels.common.tracing import (
    WARP_SIZE,
    Record,
    assembly,
    at_caller,
    elements,
    hoist,
    pin,
    quotient,
    thread_index,
)

ROWS = 64
WARPS = 4  # in a warpgroup
WARP_ROWS = ROWS // WARPS
THREADS = WARPS * WARP_SIZE
_DEPTH = 16
_SWIZZLE_MODES = {64: 1, 32: 2}  # by the panel's width
_TYPE_NAMES = {BFloat16: "bf16", Float16: "f16"}


class Operand(NamedTuple):
    """A matrix in shared memory as an MMA reads it: `rows` rows of M or N, by the whole of K.

    A tile whose columns are K is K-major. Its transpose is MN-major.
    """

    start: Int32  # the low half of its matrix descriptor
    shape: TileShape
    dtype: Any
    is_transposed: bool
    rows: int

    @staticmethod
    def of(buffer: cute.Pointer, shape: TileShape, is_transposed: bool = False) -> "Operand":
        start = shape.descriptor_start(buffer, is_transposed)
        return Operand(
            start, shape, buffer.dtype, is_transposed, shape.columns if is_transposed else shape.rows
        )

    def part(self, rows: int, index: Int32) -> "Operand":
        step = self.shape.offset(0, rows) if self.is_transposed else self.shape.offset(rows, 0)
        return self._replace(start=self.start + index * (step // VECTOR), rows=rows)

    def stage(self, index: Int32) -> "Operand":
        return self._replace(start=self.start + index * (self.shape.size // VECTOR))

    def hoisted(self) -> "Operand":
        """Hide where the descriptor came from, or ptxas would work it out again in every turn of a loop."""
        return self._replace(start=cute.arch.make_warp_uniform(self.start))

    def walk(self, name: str, start: str) -> list[str]:
        """For each MMA along K, PTX that leaves its descriptor in the register `name`.

        Stepping the low half in place is the one form that ptxas turns into a single instruction.
        """
        high = self.shape.offset(8, 0) // VECTOR | _SWIZZLE_MODES[self.shape.panel] << 30
        return [f"mov.b64 {name}, {{{start}, {high}}};"] + [
            f"mov.b64 {{low, high}}, {name}; add.s32 low, low, {step}; mov.b64 {name}, {{low, high}};"
            for step in self.shape.descriptor_steps(self.is_transposed, _DEPTH)
        ]


def accumulator(columns: int, first_row: Int32 = 0, first_column: Int32 = 0) -> Fragment:
    """For the 64 rows that start at `first_row` of a tile. A thread has two rows, and pairs of columns."""
    values = cute.make_rmem_tensor(columns // 2, Float32)
    layout = cute.make_layout((2, (2, columns // 8)), stride=(2, (1, 4)))
    thread = thread_index() & THREADS - 1
    row = first_row + quotient(thread, WARP_SIZE) * WARP_ROWS + quotient(thread & WARP_SIZE - 1, 4)
    return Fragment(values, layout, row, first_column + 2 * (thread & 3), row_offsets=(0, 8), run=2, lanes=4)


@at_caller
def multiply(out: Fragment, a: Operand | cute.Tensor, b: Operand, accumulate: bool) -> None:
    """Start `out (+)= a @ b.T` as one group. `a` is in shared memory, or is a rounded accumulator.

    It is one block of PTX, so that the compiler cannot sink a write of its registers below the fence.
    """
    count, name = cute.size(out.values), _TYPE_NAMES[b.dtype]
    opcode = (
        f"wgmma.mma_async.sync.aligned.m{ROWS}n{b.rows}k{_DEPTH}.f32.{name}.{name} {_registers(0, count)}"
    )
    lines = ["{", ".reg .b64 a, b;", ".reg .b32 low, high;", "wgmma.fence.sync.aligned;"]
    for step, find_b in enumerate(b.walk("b", f"${count}")):
        flags = f"{accumulate or step > 0:d}, 1, 1"
        if isinstance(a, Operand):
            find_a = a.walk("a", f"${count + 1}")[step]
            lines += [find_a, find_b, f"{opcode}, a, b, {flags}, {a.is_transposed:d}, {b.is_transposed:d};"]
        else:
            lines += [
                find_b,
                f"{opcode}, {_registers(count + 1 + 4 * step, 4)}, b, {flags}, {b.is_transposed:d};",
            ]
    inputs = [a.start] if isinstance(a, Operand) else elements(cute.recast_tensor(a, Int32))
    assembly(
        "\n".join([*lines, "wgmma.commit_group.sync.aligned;", "}"]),
        out.values,
        [b.start, *inputs],
        accumulate,
    )


def _registers(first: int, count: int) -> str:
    return "{" + ", ".join(f"${number}" for number in range(first, first + count)) + "}"


@at_caller
def wait(*finished: Fragment, pending: int = 0) -> None:
    """Wait until only the newest `pending` products are in flight. `finished` may then be read."""
    warpgroup.wait_group(pending)
    for fragment in finished:
        pin(fragment.values)


class Stager(Record):
    """Writes a warpgroup's rounded accumulator to a tile in shared memory, from the given row and column."""

    def __init__(
        self, buffer: cute.Pointer, shape: TileShape, first_row: Int32, first_column: Int32 = 0
    ) -> None:
        # One stmatrix takes 16 rows by 16 columns, and each lane names the address of 8 columns.
        thread = thread_index() & THREADS - 1
        row = first_row + quotient(thread, WARP_SIZE) * WARP_ROWS + (thread & 15)
        column = first_column + (quotient(thread, 16) & 1) * VECTOR
        self._shape, self._address = shape, hoist(shape.address(buffer, row, column))

    @at_caller
    def write(self, rounded: cute.Tensor, stage: Int32 = 0) -> None:
        shape, words = self._shape, elements(cute.recast_tensor(rounded, Int32))
        first = self._address + stage * (2 * shape.size)
        for step in range(len(words) // 4):
            panel, column = divmod(16 * step, shape.panel)
            address = (first ^ 2 * column) + 2 * shape.offset(0, panel * shape.panel)
            cute.arch.inline_ptx(
                "stmatrix.sync.aligned.m8n8.x4.shared.b16 [{$r0}], { {$r1}, {$r2}, {$r3}, {$r4} };",
                read_only_args=[address, *words[4 * step : 4 * step + 4]],
            )


class NamedBarrier(Record):
    def __init__(self, number: Int32, warpgroups: int) -> None:
        self._arguments = {"barrier_id": number, "number_of_threads": warpgroups * THREADS}

    @at_caller
    def wait(self) -> None:
        cute.arch.barrier(**self._arguments)

    @at_caller
    def arrive(self) -> None:
        cute.arch.barrier_arrive(**self._arguments)
