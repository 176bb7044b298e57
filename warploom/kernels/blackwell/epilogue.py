"""The two ways in which Blackwell's forward writes its output. The correction warps call `store`."""

import math
from collections.abc import Callable
from typing import Any

import cutlass
from cutlass import Constexpr, Int32, cute

from warploom.kernels.blackwell import mma, tmem
from warploom.kernels.blackwell.budget import out_columns
from warploom.kernels.blackwell.tmem import CHUNK, LANES
from warploom.kernels.common import tma
from warploom.kernels.common.call import VECTOR, element_type
from warploom.kernels.common.channel import Channel
from warploom.kernels.common.epilogue import Outputs, ResultRow
from warploom.kernels.common.precise import output_part
from warploom.kernels.common.schedule import Scheduler
from warploom.kernels.common.tma import Place, TileShape
from warploom.kernels.common.tracing import Record, quotient
from warploom.kernels.spec import KernelSpec

Reader = Callable[[Int32], cute.Tensor]  # a chunk of the thread's finished row, by its first column
_STAGED_COLUMNS = 128


def slab_shape(spec: KernelSpec) -> TileShape:
    """Narrow slabs are the last resort, since each costs a round trip to L2 before its buffer is free."""
    widths = (64, CHUNK) if spec.precise else (64, 96, CHUNK)  # a stage then holds the residual too
    columns = next(each for each in widths if out_columns(spec) % each == 0)
    return TileShape(LANES, columns, tma.panel_width(columns), pack=spec.pack)


class TmaEpilogue(Record):
    """Slabs of 128 rows are staged in shared memory, and a warp of its own sends them by TMA."""

    warps = 1

    def __init__(self, smem: Any, spec: KernelSpec, outputs: Outputs) -> None:
        self._spec, self._maps, self._shape = spec, outputs.maps, slab_shape(spec)
        self._parts = len(self._maps)
        stages = min(_STAGED_COLUMNS // (self._parts * self._shape.columns), 2)
        self._buffer = tma.allocate(smem, element_type(spec), stages * self._parts * self._shape.size)
        self._slabs = Channel(smem, stages, consumer_warps=1, producer_warps=tmem.WARPS)
        self._round = math.gcd(stages * self._shape.columns, out_columns(spec))  # columns in flight together
        self.channels = [self._slabs, *self._maps]

    def stager(self) -> mma.Stager:
        return mma.Stager(self._buffer, self._shape)

    @cute.jit
    def store(self, stager: mma.Stager, row: ResultRow, read: Constexpr) -> None:
        for column in cutlass.range(0, self._spec.v_dim, self._shape.columns, unroll=1):
            self._stage_slab(stager, read, column)

    def _stage_slab(self, stager: mma.Stager, read: Reader, column: Int32) -> None:
        self._slabs.acquire()
        for first in range(0, self._shape.columns, CHUNK):
            values = read(column + first)
            for part in range(self._parts):
                rounded = output_part(values, element_type(self._spec), part)
                stager.write(rounded, first, self._slabs.stage * self._parts + part)
        cute.arch.fence_view_async_shared()
        self._slabs.publish()

    @cute.jit
    def run(self, tiles: Scheduler, first_row: Int32, halves: Constexpr) -> None:
        """The epilogue warp's role. It takes each tile early, or the next could not be claimed."""
        tile = tiles.next()
        while tile.exists:
            following = tiles.next()
            for half in cutlass.range(halves, unroll=1):
                for column in cutlass.range(0, self._spec.v_dim, self._round, unroll=1):
                    position = quotient(first_row + half * LANES, self._shape.pack)
                    self._send_round(tile.result_place(position), column)
            tile = following

    def _send_round(self, place: Place, column: Int32) -> None:
        buffers, sent = self._shape.at(self._buffer, self._slabs.stages * self._parts), []
        for first in range(0, self._round, self._shape.columns):
            self._slabs.wait()
            for part, target in enumerate(self._maps):
                slab = buffers[None, None, self._slabs.stage * self._parts + part]
                tma.send_slab(
                    target, slab, self._shape, place._replace(column=column + first), self._spec.ragged
                )
            sent.append(self._slabs.hold())
        tma.wait_for_slabs()
        for each in sent:
            each.release()


class DirectEpilogue(Record):
    """For serving, where a tile may be a split, or pack any number of heads. Each thread writes its own."""

    warps = 0

    def __init__(self, smem: Any, spec: KernelSpec, outputs: Outputs) -> None:
        self._columns = spec.v_dim
        self.channels: list[Channel] = []

    def stager(self) -> None: ...

    @cute.jit
    def store(self, stager: None, row: ResultRow, read: Constexpr) -> None:
        for column in cutlass.range(0, self._columns, CHUNK, unroll=1):
            row.store(read(column), column, VECTOR)
            cute.arch.sync_warp()  # the next load needs all lanes

    def run(self, tiles: Scheduler, first_row: Int32, halves: int) -> None: ...
