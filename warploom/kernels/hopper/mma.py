"""Hopper's warpgroup MMA: 64 rows for each warpgroup, with the accumulator in its registers."""

from typing import Any

from cutlass import AddressSpace, Float32, Int32, cute
from cutlass.cute.nvgpu import OperandMajorMode, warp, warpgroup

from warploom.kernels.common.fragment import Fragment
from warploom.kernels.common.tracing import WARP_SIZE, Record, at_caller, quotient, thread_index

ROWS = 64
WARPS = 4  # in a warpgroup
WARP_ROWS = ROWS // WARPS
THREADS = WARPS * WARP_SIZE
_DEPTH = 16


def _major(tile: cute.Tensor) -> Any:
    return OperandMajorMode.MN if cute.flatten(tile.stride)[0] == 1 else OperandMajorMode.K


def _tiled_mma(dtype: Any, columns: int, a: cute.Tensor | None = None, b: cute.Tensor | None = None) -> Any:
    source = warpgroup.OperandSource.RMEM if a is None else warpgroup.OperandSource.SMEM
    majors = [OperandMajorMode.K if tile is None else _major(tile) for tile in (a, b)]
    return cute.make_tiled_mma(warpgroup.MmaF16BF16Op(dtype, Float32, (ROWS, columns, _DEPTH), source, *majors))


def accumulator(columns: int, first_row: Int32 = 0, first_column: Int32 = 0) -> Fragment:
    """For the 64 rows that start at `first_row` of a tile. A thread has two rows, and pairs of columns."""
    values = cute.make_rmem_tensor(((2, 2, columns // 8), 1, 1), Float32)
    layout = cute.make_layout((2, (2, columns // 8)), stride=(2, (1, 4)))
    thread = thread_index() & THREADS - 1
    row = first_row + quotient(thread, WARP_SIZE) * WARP_ROWS + quotient(thread & WARP_SIZE - 1, 4)
    return Fragment(values, layout, row, first_column + 2 * (thread & 3), row_offsets=(0, 8), run=2, lanes=4)


@at_caller
def multiply(out: Fragment, a: cute.Tensor, b: cute.Tensor, accumulate: Any) -> None:
    """Start `out (+)= a @ b.T` as one group. `a` is a tile in shared memory, or a rounded accumulator."""
    in_registers = a.memspace == AddressSpace.rmem
    mma = _tiled_mma(b.element_type, cute.size(b, mode=[0]), None if in_registers else a, b)
    part = mma.get_slice(0)  # descriptors are the same for every thread
    steps = cute.size(b, mode=[1]) // _DEPTH
    if in_registers:
        a = cute.make_tensor(a.iterator, cute.make_layout(((2, 2, 2), 1, steps)))
    else:
        a = mma.make_fragment_A(part.partition_A(a))
    b = mma.make_fragment_B(part.partition_B(b))
    warpgroup.fence()
    for step in range(steps):
        mma.set(warpgroup.Field.ACCUMULATE, accumulate if step == 0 else True)
        cute.gemm(mma, out.values, a[None, None, step], b[None, None, step], out.values)
    warpgroup.commit_group()


@at_caller
def wait(pending: int = 0) -> None:
    """Wait until only the newest `pending` products are unfinished."""
    warpgroup.wait_group(pending)


@at_caller
def stage(rounded: cute.Tensor, tile: cute.Tensor) -> None:
    """Write a warpgroup's rounded accumulator to a tile of 64 rows in shared memory."""
    atom = cute.make_copy_atom(warp.StMatrix8x8x16bOp(transpose=False, num_matrices=4), tile.element_type)
    copy = cute.make_tiled_copy_C(atom, _tiled_mma(tile.element_type, cute.size(tile, mode=[1])))
    mine = copy.get_slice(thread_index() & THREADS - 1)
    cute.copy(copy, mine.retile(rounded), mine.partition_D(tile))


def part(tile: cute.Tensor, rows: int, row_index: Int32, columns: int | None = None, column_index: Int32 = 0) -> cute.Tensor:
    return cute.local_tile(tile, (rows, columns or cute.size(tile, mode=[1])), (row_index, column_index))


class NamedBarrier(Record):
    def __init__(self, number: Int32, warpgroups: int) -> None:
        self._arguments = {"barrier_id": number, "number_of_threads": warpgroups * THREADS}

    @at_caller
    def wait(self) -> None:
        cute.arch.barrier(**self._arguments)

    @at_caller
    def arrive(self) -> None:
        cute.arch.barrier_arrive(**self._arguments)
