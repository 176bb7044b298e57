"""The warps of Hopper's kernels for large heads.

    role                  warps          takes                    gives
    schedule              1              the plan                 tiles
    load (producer)       1; 2 gather    tiles                    pieces
    convert               2, for FP8     pieces as loaded         pieces in 16 bits
    score (consumer)      4              own and scored pieces    weights: P or dS
    sum (consumer)        8              weights, summed pieces   the output or a gradient

One warpgroup scores a block and takes its softmax, while two more add up the block before. Each of those has
half of the columns, as in FlashMLA. All three have the same rows, so a thread hands its weights to its twins.
"""

from collections.abc import Callable, Sequence
from typing import Any

from cutlass import Constexpr, Float32, Int32, cute
from cutlass.memory.smem import SmemAllocator

from warploom.kernels.common.call import VECTOR
from warploom.kernels.common.channel import Channel, initialise_together
from warploom.kernels.common.fragment import Fragment
from warploom.kernels.common.order import Work
from warploom.kernels.common.schedule import Scheduler
from warploom.kernels.common.tracing import (
    Record,
    at_caller,
    quotient,
    set_registers,
    thread_index,
    variables,
    warp_index,
)
from warploom.kernels.hopper import mma
from warploom.kernels.large.rings import Producers, Rings, Sources, operand
from warploom.kernels.large.shapes import PANEL, Shapes
from warploom.kernels.spec import PIECE_COLUMNS

THREADS = 4 * mma.THREADS
_SUM_WARPS = 2 * mma.WARPS
_LAUNCH_REGISTERS = 2**16 // THREADS
_SCHEDULE_WARP = mma.WARPS - 1
# Of the producers' warpgroup, of score, and of each sum. With fewer for a sum, ptxas serialises its MMAs.
_REGISTERS, _GATHERING_REGISTERS = (32, 128, 176), (56, 104, 176)


class Handover(Channel):
    """Brings a thread's weights, and a factor for each of its two rows, to the threads that sum."""

    def __init__(self, smem: Any, buffer: cute.Pointer, columns: int) -> None:
        super().__init__(smem, 1, _SUM_WARPS, mma.WARPS)
        thread = thread_index() & mma.THREADS - 1
        vectors = cute.make_tensor(buffer, cute.make_layout((VECTOR, mma.THREADS, columns // 2 // VECTOR)))
        self._weights = vectors[None, thread, None]
        self._factors = smem.allocate_tensor(Float32, cute.make_layout((2, mma.THREADS)), 8)[None, thread]

    @at_caller
    def send(self, weights: Fragment | None, factors: Sequence[Float32] = ()) -> None:
        rounded = weights and weights.rounded(self._weights.element_type)
        self.acquire()
        if rounded is not None:
            cute.autovec_copy(
                cute.make_tensor(rounded.iterator, cute.make_layout(self._weights.shape)), self._weights
            )
        for row, factor in enumerate(factors):
            self._factors[row] = factor
        self.publish()

    @at_caller
    def receive(
        self, has_weights: bool = True, has_factors: bool = True
    ) -> tuple[cute.Tensor, list[Float32]]:
        weights = cute.make_rmem_tensor(self._weights.shape, self._weights.element_type)
        self.wait()
        if has_weights:
            cute.autovec_copy(self._weights, weights)
        factors = [self._factors[row] for row in range(2 * has_factors)]
        self.release(after_loads=True)
        return weights, factors


class Pipeline(Record):
    """What the roles share."""

    def __init__(self, shapes: Shapes, sources: Sources, work: Work) -> None:
        self.shapes, self.spec, self.options, smem = shapes, shapes.spec, work.options, SmemAllocator()
        producers = Producers(1, 2) if self.spec.fp8_cache else Producers(2 if self.spec.serving else 1)
        self.rings = Rings(smem, shapes, sources, producers, readers=(mma.WARPS, _SUM_WARPS))
        self.handover = Handover(smem, self.rings.weights, shapes.tiling.block_rows)
        self.tiles = Scheduler(smem, shapes.tiling, work, sum(producers) + mma.WARPS + _SUM_WARPS)

    @cute.jit
    def run(self, score: Constexpr, add_up: Constexpr) -> None:
        """Each of the two is called with a `Scorer` or a `Sums`, and a tile."""
        initialise_together(*self.rings.channels, self.handover, self.tiles)
        warp, registers = warp_index(), _GATHERING_REGISTERS if self.spec.serving else _REGISTERS
        if warp < mma.WARPS:
            set_registers(registers[0], _LAUNCH_REGISTERS)
            if warp == _SCHEDULE_WARP:
                self.tiles.run()
            elif warp < sum(self.rings.producers):
                self.rings.produce(self.tiles, 0, warp)
        elif warp < 2 * mma.WARPS:
            set_registers(registers[1], _LAUNCH_REGISTERS)
            self._for_each_tile(score, Scorer(self))
        else:
            set_registers(registers[2], _LAUNCH_REGISTERS)
            self._for_each_tile(add_up, Sums(self, quotient(warp, mma.WARPS) - 2))

    @cute.jit
    def _for_each_tile(self, work: Constexpr, role: Record) -> None:
        tile = self.tiles.next()
        while tile.exists:
            work(role, tile)
            tile = self.tiles.next()


def _nothing() -> None: ...


class Scorer(Record):
    def __init__(self, pipe: Pipeline) -> None:
        self._shapes, self._rings = pipe.shapes, pipe.rings
        self._arrivals = [ring.fork() for ring in pipe.rings.own]
        self._steps_left = variables(Int32, 1, 0)

    def fragment(self) -> Fragment:
        return mma.accumulator(self._shapes.tiling.block_rows).pack_gqa(self._shapes.spec.pack)

    def begin(self, steps: Int32) -> list[Int32]:
        """Wait for the tile's own operands, which its last product releases.

        Shared memory bounds MMAs of 64 columns. So it returns a piece to hold in registers, if there is room.
        """
        for ring in self._arrivals:
            for _ in range(ring.stages):
                ring.wait()
                ring.advance()
        last, held = self._rings.own[-1], []
        if self._shapes.spec.kind == "forward" and self._shapes.accumulators == 1:
            held = mma.Stager(last.buffer, last.shape, 0).read(last.shape.columns)
            cute.arch.sync_warp()
        self._steps_left[0] = steps
        self._release_if_done()
        return held

    @cute.jit
    def _release_if_done(self) -> None:
        if self._steps_left[0] == 0:
            self._release_own()

    def _release_own(self) -> None:
        for ring in self._rings.own:
            for _ in range(ring.stages):
                ring.release()

    def score(self, held: Sequence[Int32] = ()) -> list[Fragment]:
        """The next block's products. A piece is released while the MMA for the next one runs."""
        shapes, rings = self._shapes, self._rings
        products = [self.fragment() for _ in range(shapes.accumulators)]
        release: Callable[[], None] = _nothing
        for index, (name, own, ring) in enumerate(zip(shapes.scored, rings.own, rings.scored, strict=True)):
            for piece in range(own.stages):
                ring.wait()
                a, b = operand(own, piece, own.shape.columns), operand(ring, ring.stage, own.shape.columns)
                mma.multiply(
                    products[index % len(products)],
                    a,
                    b,
                    accumulate=piece > 0 or index >= len(products),
                    held=held if own is rings.own[-1] and piece == 0 else (),
                )
                if release is not _nothing:
                    mma.wait(pending=1)
                    release()
                stage = ring.hold()
                release = _nothing if shapes.is_kept(name) else stage.release
        mma.wait(*products)
        release()
        self._steps_left[0] -= 1
        self._release_if_done()
        return products


class Sums(Record):
    """One warpgroup's half of the columns: a panel of each piece."""

    def __init__(self, pipe: Pipeline, group: Int32) -> None:
        self._ring, self._group, shapes = pipe.rings.summed, group, pipe.shapes
        self._keeps = shapes.keeps
        self.panels = [
            mma.accumulator(PANEL, 0, first + group * PANEL).pack_gqa(shapes.spec.pack)
            for first in range(0, shapes.dim(shapes.products.summed), PIECE_COLUMNS)
        ]

    def clear(self) -> None:
        for panel in self.panels:
            panel.values.fill(0.0)

    def scale(self, factors: Sequence[Float32]) -> None:
        for panel in self.panels:
            for index, factor in enumerate(factors):
                panel.row(index).store(panel.row(index).load() * factor)

    def add(self, weights: cute.Tensor) -> None:
        ring, held = self._ring, None
        for panel in self.panels:
            if not self._keeps:  # or else the scorer has waited for it, before it sent the weights
                ring.wait()
            values = operand(ring, ring.stage, is_transposed=True).part(PANEL, self._group)
            mma.multiply(panel, weights, values, accumulate=True)
            if held:
                mma.wait(pending=1)
                held.release()
            held = ring.hold()
        mma.wait(*self.panels)
        held.release()
