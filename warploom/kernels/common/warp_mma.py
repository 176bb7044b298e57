"""One warp's own MMA, `mma.sync`, whose operands lie in registers. Every architecture has it."""

from collections.abc import Iterable
from typing import Any

from cutlass import BFloat16, Float16, Float32, Int32, cute

from warploom.kernels.common.fragment import Fragment
from warploom.kernels.common.tracing import assembly, read_words, variables

DEPTH = 16  # along K. It is also the height along M, and N is 8.
TYPE_NAMES = {Float16: "f16", BFloat16: "bf16"}
_ONES = {Float16: 0x3C003C00, BFloat16: 0x3F803F80}


def load_matrices(address: Int32, transposed: bool = False, offset: int = 0) -> list[Int32]:
    """Four of 8 x 8. Each eight lanes give the addresses of one's rows."""
    return read_words(f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16", address, offset)


def multiply(target: Fragment, index: int, a: list[Int32], b: list[Int32], dtype: Any) -> None:
    """Add to the target's `index`th four registers."""
    name, sums = TYPE_NAMES[dtype], "{$0, $1, $2, $3}"
    opcode = f"mma.sync.aligned.m16n8k16.row.col.f32.{name}.{name}.f32"
    code = f"{opcode} {sums}, {{$4, $5, $6, $7}}, {{$8, $9}}, {sums};"
    assembly(code, cute.local_tile(target.values, (4,), (index,)), [*a, *b])


def sum_rows(matrices: Iterable[list[Int32]], dtype: Any) -> tuple[Float32, Float32]:
    """Of A operands that lie side by side: a thread's two rows, each times a column of ones."""
    total = Fragment(variables(Float32, 4, 0.0), cute.make_layout((2, 2), stride=(2, 1)), 0, 0, (0, 8))
    for words in matrices:
        multiply(total, 0, words, [Int32(_ONES[dtype])] * 2, dtype)
    return total[0, 0], total[1, 0]
