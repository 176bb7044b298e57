"""The rings of pieces, and the producer that fills them in the order of the MMAs."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, cute

from warploom.kernels.common import tma
from warploom.kernels.common.call import weight_type
from warploom.kernels.common.fp8 import Descales
from warploom.kernels.common.operand import Operand
from warploom.kernels.common.schedule import Scheduler
from warploom.kernels.common.tma import Stream
from warploom.kernels.common.tracing import Record
from warploom.kernels.large.budget import ROWS
from warploom.kernels.large.feeds import Cut, Feed, TmaFeed
from warploom.kernels.large.gather import Converter, GatheredRing, KeyGather, QueryGather
from warploom.kernels.large.shapes import Shapes, piece_of
from warploom.kernels.spec import PIECE_COLUMNS

Ring = Stream | GatheredRing


class Sources(NamedTuple):
    operands: tuple[Any, ...]  # in the order of `Shapes.names`: tensor maps, or for serving the tensors
    page_table: cute.Tensor | None = None
    descales: Descales | None = None


class Producers(NamedTuple):
    """How many warps load, and how many convert FP8."""

    loaders: int = 1
    converters: int = 0


def operand(ring: Ring, stage: Int32, columns: int = PIECE_COLUMNS, is_transposed: bool = False) -> Operand:
    """A piece may be narrower than its stage."""
    whole = Operand.of(ring.buffer, piece_of(ring.shape.columns), is_transposed).stage(stage)
    return whole if is_transposed else whole._replace(shape=piece_of(columns))


class Rings(Record):
    """A ring holds each of the tile's own operands whole. A block's pieces pass through theirs."""

    def __init__(
        self, smem: Any, shapes: Shapes, sources: Sources, producers: Producers, readers: tuple[int, int]
    ) -> None:
        """`readers` are the warps that release what is scored, and those that release what is summed."""
        self.shapes, self.sources, self.producers, spec = shapes, sources, producers, shapes.spec
        self._operands = dict(zip(shapes.names, sources.operands, strict=True))
        # All tiles come before any barrier, which would push the next to a new multiple of its alignment.
        buffers = [tma.allocate(smem, weight_type(spec), n * x.size) for x, n in shapes.rings.values()]
        self.weights = tma.allocate(smem, weight_type(spec), ROWS * shapes.tiling.block_rows)  # P or dS
        self._rings: dict[str, Any] = {}
        for (name, (piece, stages)), buffer in zip(shapes.rings.items(), buffers, strict=True):
            source = self._operands[name if name in shapes.own else shapes.products.summed]
            arguments = piece, buffer, stages, readers[name == "summed"]
            if spec.serving:
                converters = producers.converters * (source.element_type.width == 8)
                self._rings[name] = GatheredRing(smem, *arguments, producers.loaders, converters)
            else:
                # Spare rows of a forward's Q and K reach only scores that a select drops.
                zero_tail = spec.ragged and (spec.kind == "backward" or name == "summed")
                self._rings[name] = Stream(smem, source, *arguments, zero_tail)
        self.channels, self.own = list(self._rings.values()), [self._rings[name] for name in shapes.own]
        self.summed = self._rings["summed"]
        passing = self._rings.get("scored", self.summed)
        self.scored = [self.summed if shapes.is_kept(name) else passing for name in shapes.scored]

    def feeds(self, rank: Int32, make: Callable[[Any, str, Cut], Feed]) -> "Feeds":
        """Each CTA of a pair has half of the scored rows, and half of the summed columns."""
        shapes, summed = self.shapes, self.shapes.products.summed

        def by_rows(ring: Ring, name: str) -> Feed:
            return make(ring, name, Cut(rank * ROWS, 0, shapes.piece(name).columns, shapes.pieces(name)))

        cuts = (
            Cut(
                half * ROWS,
                rank * PIECE_COLUMNS,
                PIECE_COLUMNS,
                shapes.pieces(summed) // shapes.ctas,
                shapes.ctas,
            )
            for half in range(0 if shapes.keeps else shapes.ctas)
        )
        return Feeds(
            list(map(by_rows, self.own, shapes.own)),
            list(map(by_rows, self.scored, shapes.scored)),
            [make(self.summed, summed, cut) for cut in cuts],
            shapes.holds_a_block,
        )

    @cute.jit
    def produce(self, tiles: Scheduler, rank: Int32, warp: Int32) -> None:
        """The role of the loaders, and of the converters after them."""
        loaders, converters = self.producers
        if warp < loaders:
            self.feeds(rank, _Loads(self, warp).make).run(tiles)
            if cutlass.const_expr(self.shapes.spec.serving):
                GatheredRing.finish()
        elif cutlass.const_expr(converters > 0):
            self.feeds(rank, _Loads(self, warp - loaders).convert).run(tiles)

    def source(self, name: str) -> Any:
        return self._operands[name]


class _Loads(Record):
    """Makes one warp's feeds."""

    def __init__(self, rings: Rings, warp: Int32) -> None:
        self._rings, self._warp = rings, warp

    def make(self, ring: Any, name: str, cut: Cut) -> Feed:
        rings, source = self._rings, self._rings.source(name)
        is_own = name in rings.shapes.own
        if not rings.shapes.spec.serving:
            stream = copy.copy(ring)  # with the same barriers and cursor
            stream.source = source
            return TmaFeed(stream, cut, is_own)
        if is_own:
            return QueryGather(ring, source, cut, self._warp)
        return KeyGather(ring, source, cut, self._warp, rings.sources.page_table)

    def convert(self, ring: Any, name: str, cut: Cut) -> Feed:
        return Converter(ring, cut, self._warp)


class Feeds(Record):
    def __init__(
        self, own: Sequence[Feed], scored: Sequence[Feed], summed: Sequence[Feed], block_first: bool
    ) -> None:
        """With `block_first`, a tile's first block loads while the last tile still uses its own operands."""
        self._scored, self._summed = scored, summed
        self._before, self._after = () if block_first else own, own if block_first else ()

    @cute.jit
    def run(self, tiles: Scheduler) -> None:
        """What is summed runs one block behind what is scored, as the MMAs do."""
        tile = tiles.next(keep=True)
        while tile.exists:
            walk = tiles.walk(tile)
            tiles.progress(0, walk.count)
            self._begin(walk)
            for step in cutlass.range(walk.count + 1, unroll=1):
                if step < walk.count:
                    _load_each(self._scored, walk, step)
                    tiles.progress(step + 1, walk.count)
                if step > 0:
                    _load_each(self._summed, walk, step - 1)
                else:
                    _load_each(self._after, walk, 0)
            tile = tiles.next(keep=True)

    def _begin(self, walk: Any) -> None:
        for feed in (*self._scored, *self._summed):
            feed.begin(walk)
        _load_each(self._before, walk, 0)


def _load_each(feeds: Sequence[Feed], walk: Any, step: Int32) -> None:
    for feed in feeds:
        feed.load(walk, step)
