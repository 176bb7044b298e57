"""Tensor memory: 128 lanes by 512 columns. A thread reads and writes the lane of its place in a warpgroup."""

import math
from typing import Any

from cutlass import Float32, Int32, cute

from warploom.kernels.blackwell.budget import TENSOR_COLUMNS
from warploom.kernels.blackwell.cluster import Cluster
from warploom.kernels.common.channel import Channel
from warploom.kernels.common.fragment import Fragment
from warploom.kernels.common.tracing import (
    WARP_SIZE,
    Record,
    assembly,
    at_caller,
    elements,
    thread_index,
    warp_index,
)

LANES = 128
WARPS = LANES // WARP_SIZE  # in a warpgroup
CHUNK = 32  # columns in one load


def _ptx(code: str, *arguments: Any) -> None:
    cute.arch.inline_ptx(code, read_only_args=list(arguments))


@at_caller
def before_signal() -> None:
    """Order this thread's use of tensor memory before the arrival that follows."""
    _ptx("tcgen05.fence::before_thread_sync;")


@at_caller
def after_signal() -> None:
    _ptx("tcgen05.fence::after_thread_sync;")


@at_caller
def wait(channel: Channel) -> None:
    """Wait for a stage that lies in tensor memory."""
    channel.wait()
    after_signal()


@at_caller
def release(channel: Channel) -> None:
    before_signal()
    channel.release(after_loads=True)


class Allocation(Record):
    """All of the SM's tensor memory. The warp that issues the MMAs owns it."""

    def __init__(self, smem: Any, cluster: Cluster) -> None:
        self._cluster, self._group = cluster, f"cta_group::{cluster.ctas}"
        self._address = smem.allocate_tensor(Int32, cute.make_layout(1))

    @at_caller
    def allocate(self) -> None:
        """Before the CTA's first barrier."""
        address = self._address.iterator.toint()
        _ptx(
            f"tcgen05.alloc.{self._group}.sync.aligned.shared::cta.b32 [{{$r0}}], {TENSOR_COLUMNS};", address
        )
        _ptx(f"tcgen05.relinquish_alloc_permit.{self._group}.sync.aligned;")

    def base(self) -> Int32:
        return cute.arch.make_warp_uniform(self._address[0])

    def own_lanes(self) -> Int32:
        """The address of column 0 in the lanes that this warp can reach."""
        return self.base() + ((warp_index() & WARPS - 1) * WARP_SIZE << 16)

    @cute.jit
    def free(self, owner: Any) -> None:
        """For every warp, after the `before_signal` that follows its last use."""
        self._cluster.synchronise()  # nor may a CTA exit while its partner can reach it
        if owner:
            after_signal()
            _ptx(f"tcgen05.dealloc.{self._group}.sync.aligned.b32 {{$r0}}, {TENSOR_COLUMNS};", self.base())


def own_lane() -> Int32:
    return thread_index() & LANES - 1


def row(columns: int, first_row: Int32 = 0, first_column: Int32 = 0) -> Fragment:
    """Registers for the thread's row of a tile, whose 128 rows start at `first_row`."""
    values = cute.make_rmem_tensor(columns, Float32)
    return Fragment(values, cute.make_layout((1, columns)), first_row + own_lane(), first_column)


def chunk(values: cute.Tensor, index: int, width: int = CHUNK) -> cute.Tensor:
    return cute.make_tensor(values.iterator + index * width, cute.make_layout(width))


@at_caller
def load(address: Int32, *fragments: Fragment) -> None:
    """Fill the fragments from adjacent columns, which may then be overwritten."""
    start_load(address, *fragments)
    finish_loads()


@at_caller
def start_load(address: Int32, *fragments: Fragment) -> None:
    """The values can be used at once."""
    for fragment in fragments:
        width = math.gcd(fragment.width, CHUNK)
        registers = ", ".join(f"${number}" for number in range(width))
        code = f"tcgen05.ld.sync.aligned.32x32b.x{width}.b32 {{{registers}}}, [${width}];"
        for index in range(fragment.width // width):
            assembly(code, chunk(fragment.values, index, width), [address], reads_outputs=False)
            address += width


@at_caller
def finish_loads() -> None:
    _ptx("tcgen05.wait::ld.sync.aligned;")


@at_caller
def store(address: Int32, values: cute.Tensor) -> None:
    """Start a store. Narrow values share a column, as an MMA wants them."""
    words = elements(cute.recast_tensor(values, Int32))
    registers = ", ".join(f"{{$r{number + 1}}}" for number in range(len(words)))
    _ptx(f"tcgen05.st.sync.aligned.32x32b.x{len(words)}.b32 [{{$r0}}], {{ {registers} }};", address, *words)


@at_caller
def finish_stores() -> None:
    _ptx("tcgen05.wait::st.sync.aligned;")


def rounded(values: cute.Tensor, dtype: Any) -> cute.Tensor:
    narrow = cute.make_rmem_tensor(values.shape, dtype)
    narrow.store(values.load().to(dtype))
    return narrow
