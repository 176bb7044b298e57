"""Matrices in shared memory, as both architectures' MMAs name them."""

from typing import Any, NamedTuple

from cutlass import Int32, cute

from warploom.kernels.common.tma import TileShape

_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}  # by the bytes in a row of a panel


class Operand(NamedTuple):
    """A matrix in shared memory as an MMA reads it: `rows` rows of M or N, by the whole of K.

    A tile whose columns are K is K-major. Its transpose is MN-major.
    """

    start: Int32  # the low half of its matrix descriptor
    shape: TileShape
    dtype: Any
    is_transposed: bool
    rows: int

    @staticmethod
    def of(buffer: cute.Pointer, shape: TileShape, is_transposed: bool = False) -> "Operand":
        start = shape.descriptor_start(buffer, is_transposed)
        return Operand(
            start, shape, buffer.dtype, is_transposed, shape.columns if is_transposed else shape.rows
        )

    def part(self, rows: int, index: Int32) -> "Operand":
        step = self.shape.offset(0, rows) if self.is_transposed else self.shape.offset(rows, 0)
        return self._replace(start=self.start + index * (step // self.shape.vector), rows=rows)

    def along_k(self, depth: int, index: int) -> "Operand":
        """A part of a transposed operand's K. Take it after any stage or part."""
        start = self.start + index * (self.shape.offset(depth, 0) // self.shape.vector)
        return self._replace(start=start, shape=self.shape._replace(rows=depth))

    def stage(self, index: Int32) -> "Operand":
        return self._replace(start=self.start + index * (self.shape.size // self.shape.vector))

    def hoisted(self) -> "Operand":
        """Hide where the descriptor came from, or ptxas would work it out again in each step of a loop."""
        return self._replace(start=cute.arch.make_warp_uniform(self.start))

    def descriptors(self, name: str, start: str, version: int = 0, depth: int = 0) -> list[str]:
        """For each MMA along K, or each `depth` of it, PTX that leaves its descriptor in the register `name`.

        Stepping the low half in place is the one form that ptxas turns into a single instruction. It needs
        the registers `low` and `high`.
        """
        shape = self.shape
        high = (
            shape.offset(8, 0) // shape.vector
            | _SWIZZLE_MODES[shape.panel * shape.itemsize] << 30
            | version << 14
        )
        return [f"mov.b64 {name}, {{{start}, {high}}};"] + [
            f"mov.b64 {{low, high}}, {name}; add.s32 low, low, {step}; mov.b64 {name}, {{low, high}};"
            for step in shape.descriptor_steps(self.is_transposed, depth or shape.depth)
        ]
