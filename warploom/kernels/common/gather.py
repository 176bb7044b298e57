"""Copies of rows that may lie anywhere, by `cp.async`. A lane finds one row, and the warp moves them all."""

from typing import NamedTuple

from cutlass import Int32, Int64, cute

from warploom.kernels.common.call import batch_entry, itemsize
from warploom.kernels.common.tma import TileShape
from warploom.kernels.common.tracing import WARP_SIZE, Divisor, compute, greatest, least, quotient, select

_COPY = """{ .reg .b32 bit; .reg .pred zeros; and.b32 bit, {$r2}, %d; setp.eq.b32 zeros, bit, 0;
cp.async.cg.shared.global [{$r0} + %d], [{$r1} + %d], 16, zeros; }"""


class Location(NamedTuple):
    """Of a row, in a tensor that is viewed `by_rows`."""

    row: Int32
    entry: Int32  # or page

    def address(self, tensor: cute.Tensor, head: Int32) -> Int64:
        """A bad page id is clamped."""
        entry = batch_entry(tensor.shape[3], greatest(self.entry, 0))
        offset = tensor.layout((self.row, 0, head, entry))
        return Int64(tensor.iterator.toint()) + offset * itemsize(tensor.element_type)


def through_table(table: cute.Tensor, page_size: Divisor, sequence: Int32, row: Int32) -> Location:
    column, row = page_size.divide(row)
    return Location(row, table[sequence, column])


def take_first(found: cute.Tensor) -> Location:
    """From a queue in registers, with a `Location` in each column."""
    first = Location(found[0, 0], found[1, 0])
    for index in range(1, found.shape[1]):
        found[0, index - 1], found[1, index - 1] = found[0, index], found[1, index]
    return first


def gather_rows(
    shape: TileShape,
    buffer: cute.Pointer,
    first_row: Int32,
    rows: int,
    address: Int64,
    counts: Int32,
    columns: Int32,
) -> None:
    """Start to fill `rows` rows of a tile. Lane i has the address of the i-th, and bit i says if it `counts`.

    Zeros fill the other rows, and the columns from `columns` on. `first_row` is a multiple of 8.
    """
    lane, lanes = cute.arch.lane_idx(), shape.panel // shape.vector  # for one row of a panel
    own_row, column = quotient(lane, lanes), (lane & lanes - 1) * shape.vector
    wanted = [
        select(column + panel * shape.panel < columns, counts >> own_row, 0) for panel in range(shape.panels)
    ]
    corner, width = shape.address(buffer, first_row + own_row, column), shape.panel * shape.itemsize
    for first in range(0, rows, WARP_SIZE // lanes):
        source = of_lane(address, first + own_row) + column * shape.itemsize
        target = corner ^ (first * width >> 7 & lanes - 1) << 4  # the swizzle of the rows between
        for panel, bits in enumerate(wanted):
            near = shape.offset(first, panel * shape.panel) * shape.itemsize
            copy_vector(target, near, source, panel * width, bits, first)


def of_lane(address: Int64, lane: Int32) -> Int64:
    halves = compute("mov.b64 {$0, $1}, $2;", [address], Int32, Int32)
    return compute("mov.b64 $0, {$1, $2};", [cute.arch.shuffle_sync(half, lane) for half in halves], Int64)


def copy_vector(target: Int32, near: int, source: Int64, far: int, bits: Int32, bit: int) -> None:
    """Start to copy 16 bytes from `source + far` to `target + near`, or zeros if that bit is clear."""
    cute.arch.inline_ptx(_COPY % (1 << bit, near, far), read_only_args=[target, source, bits])


def arrive_when_gathered(barrier: cute.Pointer) -> None:
    """Each lane arrives once its own copies have landed."""
    cute.arch.inline_ptx(
        "cp.async.mbarrier.arrive.noinc.shared.b64 [{$r0}];", read_only_args=[barrier.toint()]
    )


def finish_gathers() -> None:
    """Before a warp exits."""
    cute.arch.inline_ptx("cp.async.wait_all;")


def clamp_key(key: Int32, first: Int32, end: Int32) -> Int32:
    """One that exists, for a row that does not count: its page id may be read."""
    return greatest(least(key, end - 1), first)
