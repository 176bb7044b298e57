"""The buffers and channels of Blackwell's backward. backward.py draws its roles and its tensor memory."""

import copy
from typing import Any, NamedTuple

from cutlass import Float32, Int32, cute
from cutlass.memory.smem import SmemAllocator

from warploom.kernels import tuning
from warploom.kernels.blackwell import tmem
from warploom.kernels.blackwell.cluster import Cluster, in_cta
from warploom.kernels.blackwell.tmem import CHUNK, LANES
from warploom.kernels.common import tma
from warploom.kernels.common.call import Call, Options, element_type
from warploom.kernels.common.channel import Channel
from warploom.kernels.common.gradients import Gradients, Scratch
from warploom.kernels.common.mask import seen_rows
from warploom.kernels.common.precise import make_row_sums
from warploom.kernels.common.schedule import Tile, Work, other_blocks, other_tile, own_tile
from warploom.kernels.common.sums import Shares
from warploom.kernels.common.tma import Mapped, Riders, Stream, TileShape
from warploom.kernels.common.tracing import WARP_SIZE, Record, select, warp_index
from warploom.kernels.spec import KernelSpec

GROUPS, WARPS = 2, 16  # warpgroups that differentiate, and warps in all
_STATISTIC_STAGES = 2


class Sweep(NamedTuple):
    """Which gradients a pass over the query blocks makes. dQ comes with dK."""

    dk: bool
    dv: bool


class Tiles(NamedTuple):
    """One thing for each operand in shared memory. A name with `_t` is read transposed.

    A lone CTA reads one buffer both ways. A pair splits a B operand along N, so each way needs its own.
    """

    k: Any
    v: Any
    k_t: Any
    q: Any
    d_out: Any
    d_out_t: Any
    q_t: Any


class Shapes(Record):
    """With a spec of the forward's kind, the kernel is *mirrored*: it holds queries and visits keys.

    Then k and v stand for Q and dO, q and d_out for K and V, and dk for dQ.
    """

    def __init__(self, spec: KernelSpec) -> None:
        self.spec, self.mirrored = spec, spec.kind == "forward"
        tile_q, tile_k, stages, ctas = other_tile(spec), own_tile(spec), spec.config.stages, spec.config.ctas
        self.paired, self.queries = ctas > 1, tile_q // GROUPS
        self.one_at_a_time = spec.dq_apart or self.mirrored  # each sweep makes one gradient
        self.exchanges = self.paired and not self.one_at_a_time
        k, v = (TileShape(LANES, dim, 64) for dim in (spec.qk_dim, spec.v_dim))
        q, d_out = (TileShape(tile_q // ctas, dim, 64) for dim in (spec.qk_dim, spec.v_dim))
        k_t, q_t = (TileShape(rows, spec.qk_dim // ctas, 64) for rows in (tile_k, tile_q))
        self.tiles = Tiles(k, v, k_t, q, d_out, TileShape(tile_q, spec.v_dim // ctas, 64), q_t)
        self.d_scores = TileShape(tile_k, tile_q // ctas, 64)
        self.share_columns = CHUNK // ctas
        self.share_stages = 1 if spec.precise and spec.qk_dim + spec.v_dim >= 256 else 2  # for its statistics
        rest = k.size + v.size + self.d_scores.size + 2 * self.share_stages * tile_q * CHUNK
        d_out_stages = stages if tuning.fits(rest + stages * (q.size + d_out.size)) else 1
        self.stages = Tiles(1, 1, 1, stages, d_out_stages, d_out_stages, stages)

        room = tuning.TENSOR_COLUMNS - 2 * tile_q
        together = spec.qk_dim + spec.v_dim + (64 if tile_q < LANES else 0) <= room
        self.sweeps = [Sweep(True, True)] if together else [Sweep(True, False), Sweep(False, True)]
        room -= spec.qk_dim + spec.v_dim if together else max(spec.qk_dim, spec.v_dim)
        self.dq_over_dp = tile_q == LANES and room < spec.qk_dim
        self.dq_width = 128 if spec.qk_dim % 128 == 0 and (self.dq_over_dp or room >= 128) else 64
        self.dp_column, self.dq_column = tile_q, tile_q if self.dq_over_dp else 2 * tile_q
        self.dk_column = 2 * tile_q + (0 if self.dq_over_dp else self.dq_width)
        self.dv_column = self.dk_column + spec.qk_dim * together
        # Each warpgroup writes P over its own S: at the start, or in a pair at the outer end.
        self.between_weights = self.queries * 3 // 2 if self.paired else self.queries
        if self.exchanges:
            self.dq_column = self.queries // 2
        if self.one_at_a_time:
            self.sweeps, self.dk_column, self.dv_column = (
                self.sweeps[: 2 - self.mirrored],
                2 * tile_q,
                2 * tile_q,
            )

    def has_buffer(self, name: str) -> bool:
        if self.one_at_a_time:  # d_out_t takes the buffer of q_t, in a sweep of its own
            return name not in ("k_t", "d_out_t")
        return self.paired or not name.endswith("_t")

    @property
    def registers(self) -> tuple[int, int, int]:
        """Of the warps that serve, collect and differentiate. A collector holds its columns of dQ at once."""
        return (48, 144, 160) if self.dq_width // self.spec.config.ctas > 64 else (56, 104, 176)

    def statistics_layout(self) -> cute.Layout:
        """(row, statistic)."""
        return cute.make_layout((other_tile(self.spec), self.spec.statistics))

    def sums_layout(self) -> cute.Layout:
        """(row, column). A thread has a row, so with this order a warp stores 512 adjacent bytes at once."""
        rows, vectors = self.spec.config.tile_q, self.spec.qk_dim // 4
        if not self.paired:
            return cute.make_layout((rows, (4, vectors)), stride=(4, (1, 4 * rows)))
        # Each CTA has half of the rows, and its upper lanes have the upper half of the columns.
        shape = (rows // 2, 2), (4, vectors // 2, 2)
        return cute.make_layout(shape, stride=((4, 2 * rows * vectors), (1, 4 * rows, 2 * rows)))


class Tensors(NamedTuple):
    sources: Tiles  # each is Mapped, or None if it is not loaded that way
    dk: cute.Tensor
    dv: cute.Tensor

    @staticmethod
    def of(shapes: Shapes, call: Call, gradients: Gradients) -> "Tensors":
        seen_queries, seen_keys = seen_rows(shapes.spec, call)
        keys = (call.k, seen_keys), (call.v, seen_keys)
        queries = (call.q, seen_queries), (gradients.d_out, seen_queries)
        (k, v), (q, d_out) = (queries, keys) if shapes.mirrored else (keys, queries)
        sources = [
            Mapped.of_rows(tensor, shape, rows)
            if shapes.has_buffer(name) or (name == "d_out_t" and shapes.spec.dq_apart)
            else None
            for name, (tensor, rows), shape in zip(
                Tiles._fields, (k, v, k, q, d_out, d_out, q), shapes.tiles, strict=True
            )
        ]
        return Tensors(Tiles(*sources), gradients.dq if shapes.mirrored else gradients.dk, gradients.dv)


class Exchange(Channel):
    """In a pair, each CTA makes dQ for half of the queries, and so needs their dS for the other's keys too.

    The warpgroup that has the other's queries writes after the end of the buffer, and sends that by TMA.
    """

    def __init__(self, smem: Any, buffer: cute.Pointer, shape: TileShape, cluster: Cluster) -> None:
        super().__init__(smem, 1, consumer_warps=1, producer_warps=GROUPS * tmem.WARPS)
        self._buffer, self._shape, self._rank = buffer, shape, cluster.rank
        cluster.expect_relay(self)

    def first_row(self, group: Int32) -> Int32:
        return select(group == self._rank, self._rank * LANES, self._shape.rows)

    @cute.jit
    def send(self, group: Int32) -> None:
        """For each warp, once its lanes have fenced their stores and met."""
        if group == self._rank:
            self.arrive(self.full)
        else:
            self._send_rows((warp_index() & tmem.WARPS - 1) * WARP_SIZE)
        self.advance()

    def _send_rows(self, row: Int32) -> None:
        width, size = self._shape.columns, WARP_SIZE * self._shape.columns * self._shape.itemsize
        source = (self._buffer + (self._shape.rows + row) * width).toint()
        target, full = (
            in_cta(x, 1 - self._rank) for x in (self._buffer + (self._rank * LANES + row) * width, self.full)
        )
        with cute.arch.elect_one():
            cute.arch.inline_ptx(
                f"mbarrier.arrive.expect_tx.relaxed.cluster.shared::cluster.b64 _, [{{$r0}}], {size};",
                read_only_args=[full],
            )
            cute.arch.inline_ptx(
                "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes "
                f"[{{$r0}}], [{{$r1}}], {size}, [{{$r2}}];",
                read_only_args=[target, source, full],
            )


class Pipeline(Record):
    """What the roles share."""

    def __init__(
        self, shapes: Shapes, tensors: Tensors, scratch: Scratch, options: Options, work: Work
    ) -> None:
        self.spec, self.shapes, self.tensors = shapes.spec, shapes, tensors
        self.scratch, self.options = scratch, options
        smem, spec, dtype = SmemAllocator(), shapes.spec, element_type(shapes.spec)
        self.cluster = cluster = Cluster(spec)
        self.first_key, warps = cluster.rank * LANES, GROUPS * tmem.WARPS
        buffers = {
            name: tma.allocate(smem, dtype, stages * shape.size)
            for name, shape, stages in zip(Tiles._fields, shapes.tiles, shapes.stages, strict=True)
            if shapes.has_buffer(name)
        }
        self.channels: list[Any] = []
        if not shapes.one_at_a_time:
            self._prepare_for_dq(smem, warps)
        layout = cute.make_layout((spec.statistics * other_tile(spec), _STATISTIC_STAGES))
        self.row_statistics = smem.allocate_tensor(Float32, layout, byte_alignment=16)
        self._make_streams(smem, buffers)
        self.statistics = Riders(smem, _STATISTIC_STAGES, warps)
        # S is released once P is in its place, and dP once dS is.
        self.scores, self.d_scores, self.results = (cluster.from_mmas(smem, 1, warps) for _ in range(3))
        self.drained = cluster.from_mmas(smem, 1, consumer_warps=0)
        idle = (tmem.WARPS + 1) * shapes.one_at_a_time  # the warps that would collect dQ and add it up
        self.tiles = cluster.scheduler(smem, work, WARPS - 1 - idle)
        self.memory = tmem.Allocation(smem, cluster)
        self.channels += [self.statistics, self.scores, self.d_scores, self.results, self.drained, self.tiles]

    def _prepare_for_dq(self, smem: Any, warps: int) -> None:
        spec, shapes, cluster = self.spec, self.shapes, self.cluster
        outgoing = LANES * shapes.d_scores.columns * shapes.exchanges
        self.staged_d_scores = tma.allocate(smem, element_type(spec), shapes.d_scores.size + outgoing)
        self.shares = Shares(smem, spec, spec.qk_dim // CHUNK, shapes.share_stages, tmem.WARPS, cluster.rank)
        self.dq = cluster.from_mmas(smem, 1, tmem.WARPS)
        self.row_sums = make_row_sums(spec, smem, self.staged_d_scores, shapes.d_scores, 1, warps)
        self.channels += [self.shares, self.dq, self.row_sums]
        if shapes.exchanges:
            self.exchange = Exchange(smem, self.staged_d_scores, shapes.d_scores, cluster)
            self.scores_read = cluster.to_mmas(smem, 1, warps)
            self.channels += [self.exchange, self.scores_read]

    def _make_streams(self, smem: Any, buffers: dict[str, cute.Pointer]) -> None:
        shapes, streams = self.shapes, {}
        for name, buffer in buffers.items():
            source, shape, stages = (
                getattr(x, name) for x in (self.tensors.sources, shapes.tiles, shapes.stages)
            )
            stream = Stream(smem, source, shape, buffer, stages, consumer_warps=1, zero_tail=self.spec.ragged)
            part = {"columns": shape.columns} if name.endswith("_t") else {"rows": shape.rows}
            streams[name] = self.cluster.share(stream, **part)
        self.k, self.v, self.k_t, self.q, self.d_out, self.d_out_t, self.q_t = (
            streams.get(name, streams[name.removesuffix("_t")]) for name in Tiles._fields
        )
        self.channels += streams.values()
        self.held = tuple(stream for name, stream in streams.items() if name[0] in "kv")
        self.sweeps = [tuple(each for each in streams.values() if each not in self.held)] * len(shapes.sweeps)
        if self.spec.dq_apart:
            self.d_out_t = copy.copy(self.q_t)  # the same ring and cursor
            self.d_out_t.source = self.tensors.sources.d_out_t
            self.sweeps[1] = self.q, self.d_out_t

    def steps(self, tile: Tile) -> Int32:
        return other_blocks(self.spec, self.options, tile).count * self.tiles.work.other_heads(self.spec)
