"""Hopper's warpgroup MMA: 64 rows for each warpgroup, with the accumulator in its registers."""

from collections.abc import Sequence

from cutlass import BFloat16, Float8E4M3FN, Float16, Float32, Int32, cute
from cutlass.cute.nvgpu import warpgroup

from warploom.kernels.common.call import VECTOR
from warploom.kernels.common.fragment import Fragment
from warploom.kernels.common.operand import Operand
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
_TYPE_NAMES = {BFloat16: "bf16", Float16: "f16", Float8E4M3FN: "e4m3"}


def accumulator(columns: int, first_row: Int32 = 0, first_column: Int32 = 0) -> Fragment:
    """For the 64 rows that start at `first_row` of a tile. A thread has two rows, and pairs of columns."""
    values = cute.make_rmem_tensor(columns // 2, Float32)
    layout = cute.make_layout((2, (2, columns // 8)), stride=(2, (1, 4)))
    thread = thread_index() & THREADS - 1
    row = first_row + quotient(thread, WARP_SIZE) * WARP_ROWS + quotient(thread & WARP_SIZE - 1, 4)
    return Fragment(values, layout, row, first_column + 2 * (thread & 3), row_offsets=(0, 8), run=2, lanes=4)


@at_caller
def multiply(
    out: Fragment, a: Operand | cute.Tensor, b: Operand, accumulate: bool, held: Sequence[Int32] = ()
) -> None:
    """Start `out (+)= a @ b.T` as one group. `a` is in shared memory, or is a rounded accumulator.

    `held` has the first columns of an `a` in shared memory, which the MMAs then need not read there.
    It is one block of PTX, so that the compiler cannot sink a write of its registers below the fence.
    """
    count, name = cute.size(out.values), _TYPE_NAMES[b.dtype]
    shape = f"m{ROWS}n{b.rows}k{b.shape.depth}"
    opcode = f"wgmma.mma_async.sync.aligned.{shape}.f32.{name}.{name} {_registers(0, count)}"
    lines = ["{", ".reg .b64 a, b;", ".reg .b32 low, high;", "wgmma.fence.sync.aligned;"]
    starts = [b.start, a.start] if isinstance(a, Operand) else [b.start]
    words = held if isinstance(a, Operand) else elements(cute.recast_tensor(a, Int32))
    for step, find_b in enumerate(b.descriptors("b", f"${count}")):
        if isinstance(a, Operand):
            lines.append(a.descriptors("a", f"${count + 1}")[step])
        in_registers = 4 * step < len(words)
        source = _registers(count + len(starts) + 4 * step, 4) if in_registers else "a"
        flags = [accumulate or step > 0, 1, 1]
        if b.shape.itemsize == 2:  # 8-bit operands cannot be transposed
            flags += [b.is_transposed] if in_registers else [a.is_transposed, b.is_transposed]
        lines += [find_b, f"{opcode}, {source}, b, {', '.join(f'{flag:d}' for flag in flags)};"]
    assembly(
        "\n".join([*lines, "wgmma.commit_group.sync.aligned;", "}"]),
        out.values,
        [*starts, *words],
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
    def read(self, columns: int) -> list[Int32]:
        """The other way: the first columns of these rows, as an A operand in registers."""
        code = "ldmatrix.sync.aligned.m8n8.x4.shared.b16 { {$w0}, {$w1}, {$w2}, {$w3} }, [{$r0}];"
        addresses = (self._shape.step_along_row(self._address, column, 0) for column in range(0, columns, 16))
        return [
            word
            for address in addresses
            for word in cute.arch.inline_ptx(code, write_only_types=[Int32] * 4, read_only_args=[address])
        ]

    @at_caller
    def write(self, rounded: cute.Tensor, stage: Int32 = 0, first_column: int = 0) -> None:
        shape, words = self._shape, elements(cute.recast_tensor(rounded, Int32))
        for step in range(len(words) // 4):
            address = shape.step_along_row(self._address, first_column + 16 * step, stage)
            cute.arch.inline_ptx(
                "stmatrix.sync.aligned.m8n8.x4.shared.b16 [{$r0}], { {$r1}, {$r2}, {$r3}, {$r4} };",
                read_only_args=[address, *words[4 * step : 4 * step + 4]],
            )
