"""Helpers for writing against the DSL's tracer."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self, TypeVar, cast

import cutlass
from cutlass import Float32, Int32, Uint32, cute
from cutlass._mlir import ir
from cutlass._mlir.dialects import llvm
from cutlass._mlir_helpers.op import _apply_loc_transforms, loc_transform

Function = TypeVar("Function", bound=Callable[..., Any])

WARP_SIZE = 32


class Record:
    """An object that the DSL's loops and branches leave alone.

    The DSL loses changes to an object's fields in a run-time loop. So a record's fields never change
    once it is built, and what must change lives in a register tensor.
    """

    def __extract_mlir_values__(self) -> list[Any]:
        return []

    def __new_from_mlir_values__(self, values: list[Any]) -> Self:
        return self


def at_caller(function: Function) -> Function:
    """Give a helper's instructions the line of its caller, which is what a sanitizer's report should name."""

    @functools.wraps(function)
    def traced(*args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1)
        with loc_transform(lambda _: ir.Location.file(caller.f_code.co_filename, caller.f_lineno, 0)):
            return function(*args, **kwargs)

    return cast(Function, traced)


def variables(dtype: Any, count: int | tuple[int, ...], value: Any) -> cute.Tensor:
    """Registers that a run-time loop may change."""
    tensor = cute.make_rmem_tensor(count, dtype)
    tensor.fill(value)
    return tensor


def elements(tensor: cute.Tensor) -> list[Any]:
    return [tensor[index] for index in range(cute.size(tensor.shape))]


def in_registers(values: Sequence[Any]) -> cute.Tensor:
    tensor = cute.make_rmem_tensor(len(values), type(values[0]))
    for index, value in enumerate(values):
        tensor[index] = value
    return tensor


def load_ints(source: cute.Tensor) -> list[Int32]:
    values = cute.make_rmem_tensor(cute.size(source), Int32)
    cute.autovec_copy(source, values)
    return elements(values)


def store_ints(ints: Sequence[Any], target: cute.Tensor) -> None:
    """The rest of the target becomes 0."""
    values = variables(Int32, cute.size(target), 0)
    for index, value in enumerate(ints):
        values[index] = Int32(value)
    cute.autovec_copy(values, target)


def _four(first: int, kind: str) -> str:
    return "{ " + ", ".join(f"{{${kind}{first + index}}}" for index in range(4)) + " }"


def read_words(opcode: str, address: Int32, offset: int = 0) -> list[Int32]:
    """Four, from shared memory."""
    code = f"{opcode} {_four(0, 'w')}, [{{$r0}}+{offset}];"
    return list(cute.arch.inline_ptx(code, write_only_types=[Int32] * 4, read_only_args=[address]))


def write_words(opcode: str, address: Int32, words: list[Int32]) -> None:
    cute.arch.inline_ptx(f"{opcode} [{{$r0}}], {_four(1, 'r')};", read_only_args=[address, *words])


def assembly(code: str, outputs: cute.Tensor, inputs: Sequence[Any] = (), reads_outputs: bool = True) -> None:
    """PTX that writes a tensor of fp32 registers. These are its first operands, and the inputs follow."""
    count = cute.size(outputs)
    kinds = [_constraint(type(x)) for x in inputs]
    tied = elements(outputs) if reads_outputs else []
    constraints = ",".join(
        ["=f"] * count + kinds + [str(index) for index in range(len(tied))] + ["~{memory}"]
    )
    location = _apply_loc_transforms(None)
    result_type = llvm.StructType.get_literal([Float32.mlir_type] * count)
    operands = [x.ir_value() for x in (*inputs, *tied)]
    results = llvm.inline_asm(result_type, operands, code, constraints, has_side_effects=True, loc=location)
    for index in range(count):
        outputs[index] = Float32(llvm.extractvalue(Float32.mlir_type, results, [index]))


def compute(code: str, inputs: Sequence[Any], *types: Any) -> Any:
    """PTX that only works out results of these types, which are its first operands. The inputs follow.

    The compiler may merge, move or drop it, unlike `cute.arch.inline_ptx` in DSL 4.8.
    """
    constraints = ",".join([f"={_constraint(x)}" for x in types] + [_constraint(type(x)) for x in inputs])
    fields = [each.mlir_type for each in types]
    result_type = llvm.StructType.get_literal(fields) if len(types) > 1 else fields[0]
    operands = [x.ir_value() for x in inputs]
    result = llvm.inline_asm(result_type, operands, code, constraints, loc=_apply_loc_transforms(None))
    if len(types) == 1:
        return types[0](result)
    return tuple(each(llvm.extractvalue(each.mlir_type, result, [n])) for n, each in enumerate(types))


def _constraint(dtype: Any) -> str:
    return "f" if dtype is Float32 else "l" if dtype.width == 64 else "r"


def pin(values: cute.Tensor) -> None:
    """Keep the compiler from moving what computes these values below here, or what uses them above."""
    assembly("", values)


def hoist(value: Int32) -> Int32:
    """Keep a thread's value in a register. ptxas would work it out again in each step of a loop."""
    return cute.arch.shuffle_sync(value, cute.arch.lane_idx())


def hoist_shared(pointer: cute.Pointer, align: int) -> cute.Pointer:
    return cute.make_ptr(
        pointer.dtype, hoist(Int32(pointer.toint())), cutlass.AddressSpace.smem, assumed_align=align
    )


def select(condition: Any, chosen: Any, otherwise: Any) -> Any:
    """`chosen if condition else otherwise`, without a branch, for traced values and plain ones."""
    if isinstance(condition, bool):
        return chosen if condition else otherwise
    dtype = next((type(x) for x in (chosen, otherwise) if not isinstance(x, int | float)), Int32)
    return dtype(cutlass.select_(condition, dtype(chosen), dtype(otherwise)))


def least(a: Any, b: Any) -> Any:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else cutlass.min(Int32(a), Int32(b))


def greatest(a: Any, b: Any) -> Any:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else cutlass.max(Int32(a), Int32(b))


def quotient(a: Any, b: Any) -> Any:
    """`a // b` where neither is negative. Traced values take no `//` or `%`.

    A signed division would pay to round downwards, and the DSL's signed `%` follows C and not Python.
    """
    return a // b if isinstance(a, int) and isinstance(b, int) else Int32(Uint32(a) // Uint32(b))


def ceil_quotient(a: Any, b: Any) -> Any:
    return quotient(a + (b - 1), b)


class Divisor(NamedTuple):
    """A run-time divisor with its reciprocal, which turns each division by it into a multiplication."""

    value: Int32
    reciprocal: Uint32

    @staticmethod
    def of(value: Int32) -> "Divisor":
        return Divisor(Int32(value), Uint32(2**32 - 1) // Uint32(value))

    def divide(self, dividend: Int32) -> tuple[Int32, Int32]:
        """The quotient and the remainder, of a dividend that is not negative."""
        estimate = compute("mul.hi.u32 $0, $1, $2;", [Int32(dividend), self.reciprocal], Int32)
        left = dividend - estimate * self.value  # the estimate may be 1 too low
        return estimate + select(left >= self.value, 1, 0), left - select(left >= self.value, self.value, 0)

    def floor(self, dividend: Int32) -> Int32:
        return self.divide(dividend)[0]

    def ceil(self, dividend: Int32) -> Int32:
        return self.floor(dividend + (self.value - 1))


def from_lowest(lanes: Int32, values: Sequence[Int32]) -> list[Int32]:
    """The values of the first of these lanes, which are the bits of a ballot."""
    source = Int32(cute.arch.popc(~lanes & lanes - 1))
    return [cute.arch.shuffle_sync(each, source) for each in values]


def trade(low: Sequence[Any], high: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Between two adjacent lanes. The even one is left with both `low`s, and the odd one with both `high`s.

    Returns what was the even lane's, and what was the odd lane's.
    """
    is_odd, evens, odds = cute.arch.lane_idx() & 1 == 1, [], []
    for own_low, own_high in zip(low, high, strict=True):
        other = cute.arch.shuffle_sync_bfly(select(is_odd, own_low, own_high), offset=1)
        evens.append(select(is_odd, other, own_low))
        odds.append(select(is_odd, own_high, other))
    return evens, odds


def set_registers(count: int, at_launch: int) -> None:
    """For a whole warpgroup."""
    if count > at_launch:
        cute.arch.setmaxregister_increase(count)
    elif count < at_launch:
        cute.arch.setmaxregister_decrease(count)


def thread_index() -> Int32:
    return cute.arch.thread_idx()[0]


def warp_index() -> Int32:
    """The same in all lanes, and known to be: ptxas then keeps what follows from it in uniform registers."""
    return cute.arch.make_warp_uniform(quotient(thread_index(), WARP_SIZE))
