"""The warps of Blackwell's kernels for large heads.

    role             warps         takes                  gives
    softmax          4             products               weights: P or dS; then the output or a gradient
    mma              1             pieces, weights        products, and the sum
    schedule         1             the plan               tiles
    load (producer)  1; 4 gather   tiles                  pieces
    convert          4, for FP8    pieces as loaded       pieces in 16 bits

A pair of CTAs shares MMAs of 128 rows, as in cuDNN's kernel for dim 512 and FlashAttention-4's for MLA. If
a tile has at most 64 rows, one CTA takes it with weight-stationary MMAs, and reads a latent only once.

    tensor memory   | the sum (256) | slots for products | resident pieces (64 each) |

With 64 rows to an SM, shared memory bounds the MMAs. So the tile's own pieces are *resident* in tensor memory
as far as they fit, as in FlashMLA. To make room for them, a pair has one slot where one CTA has two.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import cutlass
from cutlass import Constexpr, Float32, Int32, cute
from cutlass.memory.smem import SmemAllocator

from warploom.kernels.blackwell import mma, tmem
from warploom.kernels.blackwell.budget import TENSOR_COLUMNS
from warploom.kernels.blackwell.cluster import Cluster, Relay
from warploom.kernels.blackwell.large.fold import Fold, score_columns, sum_columns
from warploom.kernels.blackwell.tmem import CHUNK
from warploom.kernels.common.fragment import Fragment
from warploom.kernels.common.operand import Operand
from warploom.kernels.common.order import Work
from warploom.kernels.common.tma import TileShape
from warploom.kernels.common.tracing import WARP_SIZE, Record, at_caller, variables, warp_index
from warploom.kernels.large.budget import ROWS
from warploom.kernels.large.feeds import Cut, Feed
from warploom.kernels.large.rings import Producers, Rings, Sources, operand
from warploom.kernels.large.shapes import PANEL, Shapes, piece_of
from warploom.kernels.spec import PIECE_COLUMNS, KernelSpec

_MMA_WARP, _SCHEDULE_WARP, _FIRST_PRODUCER = range(tmem.WARPS, tmem.WARPS + 3)
_FIRST_SLOT = 256


def producers_of(spec: KernelSpec) -> Producers:
    return Producers(4, 4 * spec.fp8_cache) if spec.serving else Producers()


def threads_of(spec: KernelSpec) -> int:
    return (_FIRST_PRODUCER + sum(producers_of(spec))) * WARP_SIZE


class Pipeline(Record):
    """What the roles share."""

    def __init__(self, shapes: Shapes, sources: Sources, work: Work) -> None:
        self.shapes, self.spec, self.options, smem = shapes, shapes.spec, work.options, SmemAllocator()
        self.cluster, producers = (cluster := Cluster(self.spec)), producers_of(self.spec)
        self.rings = Rings(smem, shapes, sources, producers, readers=(1, 1))
        for ring in self.rings.channels * cluster.paired:
            cluster.expect_relay(ring)
        self.products = cluster.from_mmas(smem, 1 if cluster.paired else 2, tmem.WARPS)
        self.weights = cluster.staged_for_mmas(smem, tmem.WARPS)  # once it is free again, the sum is whole
        self.drained = cluster.from_mmas(smem, 1, consumer_warps=0)
        self.tiles = cluster.scheduler(smem, shapes.tiling, work, tmem.WARPS + 1 + sum(producers))
        self.mail = smem.allocate_tensor(Float32, cute.make_layout((tmem.LANES, 2)))
        self.memory = tmem.Allocation(smem, cluster)

    def product_column(self, index: int, slot: Any = None) -> Int32:
        """By default in the current slot."""
        slot = self.products.stage if slot is None else slot
        return _FIRST_SLOT + (slot * self.shapes.accumulators + index) * score_columns(self.cluster.ctas)

    def residents(self) -> dict[tuple[int, int], mma.InTensorMemory]:
        """By the own operand's number, and then the piece's."""
        columns = range(self.product_column(0, self.products.stages), TENSOR_COLUMNS, PIECE_COLUMNS // 2)
        pieces = (
            (index, piece)
            for index, ring in enumerate(self.rings.own)
            for piece in range(ring.stages)
            if ring.shape.columns == PIECE_COLUMNS
        )
        places = (mma.InTensorMemory(column, PIECE_COLUMNS, rows=ROWS) for column in columns)
        return dict(zip(pieces, places, strict=False))

    @cute.jit
    def run(self, softmax: Constexpr) -> None:
        """`softmax` is called with a `SoftmaxWarps` and a tile."""
        warp = warp_index()
        self.cluster.meet()  # a pair allocates together, so both must have started
        if warp == _MMA_WARP:
            self.memory.allocate()
        self.cluster.initialise(*self.rings.channels, self.products, self.weights, self.drained, self.tiles)
        if warp < tmem.WARPS:
            SoftmaxWarps(self).run(softmax)
        elif warp == _MMA_WARP:
            self.cluster.lead_or_relay(partial(_issue_mmas, self), partial(_relay, self))
            self.drained.wait()  # so that no MMA or commit outlives the CTA
        elif warp == _SCHEDULE_WARP:
            self.tiles.run()
        else:
            self.rings.produce(self.tiles, self.cluster.rank, warp - _FIRST_PRODUCER)
        self.memory.free(owner=warp == _MMA_WARP)


class _RelayFeed(Feed):
    def __init__(self, ring: Any, name: str, cut: Cut) -> None:
        self._relay, self._count = Relay(ring), cut.pieces

    def load(self, walk: Any, step: Int32) -> None:
        for _ in range(self._count):
            self._relay.load()


def _relay(pipe: Pipeline) -> None:
    pipe.rings.feeds(pipe.cluster.rank, _RelayFeed).run(pipe.tiles)


def _issue_mmas(pipe: Pipeline) -> None:
    MmaWarp(pipe).run()


class MmaWarp(Record):
    """The products run one block ahead of the sum, so that each block's softmax runs under MMAs."""

    def __init__(self, pipe: Pipeline) -> None:
        self.pipe, rings = pipe, pipe.rings
        self.issuer = mma.Issuer(pipe.memory.base(), pipe.cluster.ctas, stationary=not pipe.cluster.paired)
        self._arrivals, self._residents = [ring.fork() for ring in rings.own], pipe.residents()
        self._kept = rings.summed.fork()  # the cursor of the products, where they read what is summed later

    @cute.jit
    def run(self) -> None:
        pipe = self.pipe
        tile = pipe.tiles.next()
        while tile.exists:
            count = pipe.tiles.walk(tile).count
            self.wait_for_own()
            for step in cutlass.range(-1, count, unroll=1):
                self.issuer.begin_step(step + 1)
                if step + 1 < count:
                    self.score()
                if step == cutlass.max(count - 2, -1):
                    self.release_own()
                if step >= 0:
                    self.add(first=step == 0)
            tile = pipe.tiles.next()
        mma.signal(pipe.drained)

    def wait_for_own(self) -> None:
        """Their arrival also says that the last tile's MMAs have done with the residents."""
        for index, ring in enumerate(self._arrivals):
            for piece in range(ring.stages):
                ring.wait()
                if place := self._residents.get((index, piece)):
                    tmem.after_signal()
                    self.issuer.copy(place, operand(ring, piece))
                ring.advance()

    def release_own(self) -> None:
        for ring in self.pipe.rings.own:
            for _ in range(ring.stages):
                mma.release(ring)

    def score(self) -> None:
        pipe, shapes, rings = self.pipe, self.pipe.shapes, self.pipe.rings
        mma.acquire(pipe.products)
        for index, (name, own, ring) in enumerate(zip(shapes.scored, rings.own, rings.scored, strict=True)):
            cursor, column = (
                self._kept if shapes.is_kept(name) else ring,
                pipe.product_column(index % shapes.accumulators),
            )
            for piece in range(own.stages):
                cursor.wait()
                a = self._residents.get((index, piece)) or operand(own, piece, own.shape.columns)
                b = operand(ring, cursor.stage, own.shape.columns)
                self.issuer.multiply(column, a, b, accumulate=piece > 0 or index >= shapes.accumulators)
                cursor.advance() if shapes.is_kept(name) else mma.release(ring)
        mma.publish(pipe.products)

    def add(self, first: Any) -> None:
        """A pair takes the block's rows in two halves."""
        pipe, shapes, ring = self.pipe, self.pipe.shapes, self.pipe.rings.summed
        tmem.wait(pipe.weights)
        for half in range(shapes.ctas):
            weights = Operand.of(pipe.rings.weights, piece_of(PANEL)).stage(half)
            for piece in range(shapes.pieces(shapes.products.summed) // shapes.ctas):
                if not shapes.keeps:
                    ring.wait()
                column = piece * sum_columns(shapes.ctas)
                values = operand(ring, ring.stage, is_transposed=True)
                self.issuer.multiply(column, weights, values, accumulate=True if half else ~first)
                mma.release(ring)
        mma.release(pipe.weights)


class SoftmaxWarps(Record):
    def __init__(self, pipe: Pipeline) -> None:
        self.pipe, self._lanes, shapes = pipe, pipe.memory.own_lanes(), pipe.shapes
        self.fold = Fold(pipe.cluster.rank * ROWS, shapes.ctas, pipe.mail)
        self._columns, shape = (
            shapes.dim(shapes.products.summed) // 2,
            TileShape(ROWS, shapes.tiling.block_rows, PANEL),
        )
        self._stager = mma.Stager(
            pipe.rings.weights, shape, self.fold.row - tmem.own_lane(), self.fold.half * self.fold.width
        )

    @cute.jit
    def run(self, work: Constexpr) -> None:
        tile = self.pipe.tiles.next()
        while tile.exists:
            work(self, tile)
            tile = self.pipe.tiles.next()
        tmem.before_signal()

    @at_caller
    def load(self, products: Sequence[Fragment], first: int = 0) -> None:
        """From the thread's column `first` on, after a wait for `pipe.products`."""
        for index, product in enumerate(products):
            tmem.load(self._lanes + self.pipe.product_column(index) + first, product)

    @at_caller
    def wait_for_sum(self) -> None:
        """Until the MMAs have added the last weights, and so have done with their buffer."""
        mma.acquire(self.pipe.weights)

    @at_caller
    def send(self, chunks: Sequence[cute.Tensor]) -> None:
        """Rounded weights, after `wait_for_sum`."""
        for index, chunk in enumerate(chunks):
            self._stager.write(chunk, index * cute.size(chunk))
        cute.arch.fence_view_async_shared()
        tmem.before_signal()
        self.pipe.weights.publish()

    def _scaled(self, column: Int32, factor: Float32) -> cute.Tensor:
        chunk = tmem.row(CHUNK)
        tmem.load(self._lanes + column, chunk)
        chunk.values.store(chunk.values.load() * factor)
        return chunk.values

    @cute.jit
    def scale_sum(self, factor: Float32) -> None:
        for column in cutlass.range(0, self._columns, CHUNK, unroll=1):
            tmem.store(self._lanes + column, self._scaled(column, factor))
        tmem.finish_stores()

    @cute.jit
    def store_sum(
        self, factor: Float32, exists: Any, is_used: Any, store: Constexpr[Callable[..., None]]
    ) -> None:
        """Call `store(values, first column)` for each chunk. A tile with no step has no sum that `exists`."""
        for column in cutlass.range(0, self._columns, CHUNK, unroll=1):
            values = variables(Float32, CHUNK, 0.0)
            if exists:
                chunk = self._scaled(column, factor)
                if is_used:
                    values.store(chunk.load())
            store(values, self.fold.column_of_sum(column))
            cute.arch.sync_warp()  # the next load needs all lanes
