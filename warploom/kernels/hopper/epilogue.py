"""The two ways in which Hopper's forward writes its output."""

from typing import Any

from cutlass import Int32, cute

from warploom.kernels.common import tma
from warploom.kernels.common.call import element_type
from warploom.kernels.common.channel import NamedBarrier
from warploom.kernels.common.epilogue import Outputs, ResultRow
from warploom.kernels.common.fragment import Fragment
from warploom.kernels.common.precise import output_part
from warploom.kernels.common.tile import Tile
from warploom.kernels.common.tma import TileShape
from warploom.kernels.common.tracing import Record, warp_index
from warploom.kernels.hopper import mma
from warploom.kernels.spec import KernelSpec

_FIRST_GROUP_BARRIER = 4  # after those of the ping-pong


class TmaEpilogue(Record):
    """Each warp stages its 16 rows in shared memory, and sends them by TMA."""

    def __init__(
        self, smem: Any, spec: KernelSpec, shape: TileShape, outputs: Outputs, q: cute.Pointer | None
    ) -> None:
        """`q` is Q's buffer, if the output has no room for one of its own."""
        self._spec, self._shape, self._maps, self._over_q = spec, shape, outputs.maps, q is not None
        self._buffer = q if self._over_q else tma.allocate(smem, element_type(spec), shape.size)

    def store_row(self, row: ResultRow, out: Fragment, index: int) -> None: ...

    def store_tile(self, tile: Tile, out: Fragment, group: Int32) -> None:
        shape, slab = self._shape, warp_index() - mma.WARPS
        stager = mma.Stager(self._buffer, shape, group * mma.ROWS)
        rows = tma.part(shape.at(self._buffer)[None, None, 0], mma.WARP_ROWS, slab, shape.columns)
        place = tile.result_place(slab * (mma.WARP_ROWS // shape.pack))
        for part, target in enumerate(self._maps):
            if self._over_q and part == 0:
                NamedBarrier(_FIRST_GROUP_BARRIER + group, mma.WARPS).wait()  # its MMAs have all read Q
            else:
                tma.wait_for_slabs()
            stager.write(output_part(out.values, element_type(self._spec), part))
            tma.store_slab(target, rows, shape, place, self._spec.ragged)
        if self._over_q:
            tma.wait_for_slabs()

    def drain(self) -> None:
        if not self._over_q:
            cute.arch.cp_async_bulk_wait_group(0, read=True)


class DirectEpilogue(Record):
    """For serving, where a tile may be a split, or pack any number of heads. Each thread writes its own."""

    def __init__(self, *unused: Any) -> None: ...

    def store_row(self, row: ResultRow, out: Fragment, index: int) -> None:
        row.store(out.row(index), out.first_column, out.run)

    def store_tile(self, tile: Tile, out: Fragment, group: Int32) -> None: ...

    def drain(self) -> None: ...
