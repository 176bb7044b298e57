"""A key tile's partial dQ: dS is staged for its MMA, and the result is collected for `dq_reduce`."""

from collections.abc import Sequence
from typing import Any

from cutlass import cute

from warploom.kernels.blackwell import mma, tmem
from warploom.kernels.blackwell.backward.roles import Cta
from warploom.kernels.blackwell.cluster import Cluster
from warploom.kernels.blackwell.tmem import CHUNK
from warploom.kernels.common.dq_reduce import PartialDq
from warploom.kernels.common.tracing import WARP_SIZE, Record, warp_index
from warploom.kernels.spec import KernelSpec

DQ_PIECE = 16  # columns in one reduction. Small pieces keep more of the staging buffer in flight.


def stage_d_scores(stager: mma.Stager, chunks: Sequence[cute.Tensor]) -> None:
    for index, chunk in enumerate(chunks):
        stager.write(chunk, index * CHUNK)
    cute.arch.fence_view_async_shared()


def dq_stages(spec: KernelSpec, taken: int) -> int:
    """How many pieces fit beside tiles of `taken` 16-bit elements. Two blocks' worth is enough."""
    piece = 2 * spec.config.tile_q * DQ_PIECE // spec.config.ctas
    return min((spec.chip.tile_bytes // 2 - taken) // piece, 2 * spec.qk_dim // DQ_PIECE)


class DqChannels(Record):
    def __init__(self, smem: Any, spec: KernelSpec, cluster: Cluster, stages: int) -> None:
        self.staged = PartialDq(smem, spec, DQ_PIECE, stages, tmem.WARPS, cluster.rank)
        self.made = cluster.from_mmas(smem, 1, tmem.WARPS)  # in tensor memory

    def initialise(self) -> None:
        self.staged.initialise()
        self.made.initialise()


class Collector(Record):
    """Takes dQ out of tensor memory at once, since an MMA waits for those columns."""

    def __init__(self, cta: Cta, dq: DqChannels, column: int, width: int) -> None:
        self._dq, self._address, self._width = dq, cta.memory.own_lanes() + column, width
        self._rows, lane = cta.spec.config.tile_q, cute.arch.lane_idx()
        self._warp_rows = self._rows // tmem.WARPS  # an MMA of 64 rows uses the first 16 lanes of each warp
        self._row, self._has_row = (
            (warp_index() & tmem.WARPS - 1) * self._warp_rows + lane,
            lane < self._warp_rows,
        )

    def collect(self) -> None:
        dq, values, columns = self._dq, tmem.row(self._width), self._dq.staged.size // self._rows
        tmem.wait(dq.made)
        tmem.load(self._address, values)
        tmem.release(dq.made)
        for index in range(self._width // columns):
            dq.staged.acquire()
            self._write(tmem.chunk(values.values, index, columns))
            cute.arch.fence_view_async_shared()
            dq.staged.publish()

    @cute.jit
    def _write(self, values: cute.Tensor) -> None:
        piece = cute.make_tensor(
            self._dq.staged.piece, cute.make_layout((4, self._rows, cute.size(values) // 4))
        )
        if self._warp_rows == WARP_SIZE or self._has_row:
            mine = piece[None, self._row, None]
            cute.autovec_copy(cute.make_tensor(values.iterator, cute.make_layout(mine.shape)), mine)
