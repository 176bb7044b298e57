"""What one of the kernels multiplies, and the rings in shared memory that its operands pass through."""

import math
from typing import NamedTuple

from warploom.kernels.common.tile import Tiling
from warploom.kernels.common.tma import TileShape
from warploom.kernels.common.tracing import Record
from warploom.kernels.large.budget import PIECE, ROWS
from warploom.kernels.spec import PIECE_COLUMNS, KernelSpec

PANEL = 64  # columns
_MOST_STAGES = 12


class Products(NamedTuple):
    """Operands go by their names in the call."""

    scored: tuple[tuple[str, str], ...]  # each is one of the tile's own, and one of a block's
    summed: str
    are_apart: bool = False  # or else the scored products add up in one accumulator

    @staticmethod
    def of_forward(spec: KernelSpec) -> "Products":
        if spec.qv:  # FP8 keys and values each have a descale
            return Products((("q", "k"), ("qv", "v")), "v", are_apart=spec.fp8_cache)
        return Products((("q", "v" if spec.tied else "k"),), "v")


GRADIENTS = {
    "dk": Products((("k", "q"), ("v", "d_out")), "q", are_apart=True),
    "dv": Products((("k", "q"),), "d_out"),
    "dq": Products((("q", "k"), ("d_out", "v")), "k", are_apart=True),
}


class RingShape(NamedTuple):
    piece: TileShape
    stages: int


def piece_of(columns: int, pack: int = 1) -> TileShape:
    return TileShape(ROWS, columns, PANEL, pack=pack)


class Shapes(Record):
    def __init__(self, tiling: Tiling, products: Products) -> None:
        self.spec, self.tiling, self.products = (spec := tiling.spec), tiling, products
        self.ctas, (self.own, self.scored) = spec.config.ctas, zip(*products.scored, strict=True)
        self.names = tuple(dict.fromkeys((*self.own, *self.scored, products.summed)))
        self.accumulators = len(self.own) if products.are_apart else 1
        # Whether a block of V stays from its scores to its sum. A pair needs it cut another way for each.
        self.keeps = spec.kind == "forward" and products.summed in self.scored and self.ctas == 1
        self.rings = {name: RingShape(self.piece(name), self.pieces(name)) for name in self.own}
        self.rings |= self._streamed()

    def dim(self, name: str) -> int:
        return self.spec.qk_dim if name in ("q", "k") else self.spec.v_dim

    def piece(self, name: str) -> TileShape:
        pack = self.spec.pack if name in self.own and not self.spec.serving else 1
        return piece_of(math.gcd(self.dim(name), PIECE_COLUMNS), pack)

    def pieces(self, name: str) -> int:
        return self.dim(name) // self.piece(name).columns

    def is_kept(self, name: str) -> bool:
        return self.keeps and name == self.products.summed

    @property
    def holds_a_block(self) -> bool:
        """Whether the rings have room for all that a step scores."""
        passing = sum(self.pieces(name) for name in self.scored if not self.is_kept(name))
        return passing <= self.rings.get("scored", self.rings["summed"]).stages

    def _streamed(self) -> dict[str, RingShape]:
        """The MMAs of a pair take all pieces in one order, so those share a ring."""
        taken = ROWS * (sum(map(self.dim, self.own)) + self.tiling.block_rows)  # with P or dS
        room, whole = self.spec.chip.tile_bytes // 2 - taken, piece_of(PIECE_COLUMNS)
        count, passing = room // PIECE, [name for name in self.scored if not self.is_kept(name)]
        if self.ctas > 1 or not passing:
            return {"summed": RingShape(whole, min(count, _MOST_STAGES))}
        summed = 2 * self.pieces(self.products.summed) if self.keeps else count // 2
        piece = self.piece(passing[0])
        scored = RingShape(piece, min((room - summed * PIECE) // piece.size, _MOST_STAGES))
        return {"scored": scored, "summed": RingShape(whole, summed)}
