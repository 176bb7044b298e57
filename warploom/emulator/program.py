"""A kernel decoded for execution: one closure for each statement, and the layout of a warp's registers."""

from collections.abc import Callable
from functools import cached_property, lru_cache

import numpy as np

import warploom.emulator.instructions  # noqa: F401  (registers the decoders)
from warploom.emulator import ptx
from warploom.emulator.decode import DECODERS, SINK, Instruction
from warploom.emulator.errors import Unsupported
from warploom.emulator.flow import Flow
from warploom.emulator.memory import RANK_SHIFT, SHARED_START
from warploom.emulator.ptx import Immediate, Kernel, Negated, Operand, Register, Statement, Symbol
from warploom.emulator.values import (
    ALL_LANES,
    F32,
    LANES,
    NO_LANES,
    PRED,
    U32,
    WARP_SIZE,
    Array,
    DType,
    poison,
    splat,
)
from warploom.emulator.warp import Operation, Signal, Warp

_Special = Callable[[Warp], int | Array]


def _thread_index(warp: Warp) -> tuple[Array, ...]:
    thread = warp.index * WARP_SIZE + LANES
    width, height, _ = warp.grid.launch.block
    return thread % width, thread // width % height, thread // (width * height)


_VECTORS: dict[str, Callable[[Warp], tuple[int | Array, ...]]] = {
    "%tid": _thread_index,
    "%ntid": lambda warp: warp.grid.launch.block,
    "%ctaid": lambda warp: warp.cta.index,
    "%nctaid": lambda warp: warp.grid.launch.grid,
    "%clusterid": lambda warp: warp.cta.cluster.index,
    "%nclusterid": lambda warp: warp.grid.clusters,
    "%cluster_ctaid": lambda warp: warp.cta.index_in_cluster,
    "%cluster_nctaid": lambda warp: warp.grid.launch.cluster,
}
_SCALARS: dict[str, _Special] = {
    "%laneid": lambda _: LANES,
    "%lanemask_lt": lambda _: (1 << LANES) - 1,
    "%cluster_ctarank": lambda warp: warp.cta.rank,
    "%cluster_nctarank": lambda warp: warp.grid.cluster_size,
    "%dynamic_smem_size": lambda warp: warp.grid.launch.dynamic_shared_bytes,
}


class Program:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.statements = kernel, kernel.statements
        # Constants and special registers get slots too, so that an instruction reads all operands alike.
        self._slots: dict[str, int] = {}
        self._initial: list[Array] = []
        self._specials: list[tuple[int, _Special, DType]] = []
        self._poison = {bits: poison(bits) for bits in (1, 8, 16, 32, 64, 128)}
        self.operations = [self._decode(statement) for statement in self.statements]

    @cached_property
    def tcgen05_modifiers(self) -> set[str]:
        return {
            modifier for each in self.statements if each.opcode == "tcgen05" for modifier in each.modifiers
        }

    @cached_property
    def traced_operations(self) -> list[Operation]:
        def traced(index: int, operation: Operation) -> Operation:
            def run(warp: Warp) -> Signal:
                warp.log(index)
                return operation(warp)

            return run

        return list(map(traced, range(len(self.operations)), self.operations))

    @cached_property
    def flow(self) -> Flow:
        return Flow(self.statements)

    def new_registers(self, warp: Warp) -> list[Array]:
        registers = list(self._initial)
        for slot, special, dtype in self._specials:
            registers[slot] = np.full(WARP_SIZE, special(warp)).astype(dtype)
        return registers

    def slot(self, operand: Operand, dtype: DType) -> int:
        key = operand.name if isinstance(operand, Register) else f"{operand!r} as {dtype.char}"
        if key not in self._slots:
            self._initial.append(self._first_value(operand, dtype))
            self._slots[key] = len(self._initial) - 1
        return self._slots[key]

    def writers(self, slot: int) -> list[Statement]:
        """The statements that have this register among their destinations."""
        return [
            statement
            for statement in self.statements
            for first in statement.operands[:1]
            for item in (first.items if isinstance(first, ptx.Vector) else [first])
            if isinstance(item, Register) and self._slots.get(item.name) == slot
        ]

    def _first_value(self, operand: Operand, dtype: DType) -> Array:
        if isinstance(operand, Register):
            return self._poison[operand.bits]
        if isinstance(operand, Immediate):
            if not operand.raw:
                return splat(operand.value, dtype)
            bits = splat(operand.value, U32)
            return bits.view(dtype) if dtype.itemsize == 4 else bits.view(F32).astype(dtype)
        if not isinstance(operand, Symbol):
            raise Unsupported("this form of operand is not modelled here")
        if operand.name in self.kernel.parameters:
            return splat(self.kernel.parameters[operand.name].offset, dtype)
        if operand != SINK:
            self._specials.append((len(self._initial), self._special(operand.name), dtype))
        return splat(0, dtype)

    def _special(self, name: str) -> _Special:
        stem, _, axis = name.partition(".")
        if stem in _VECTORS and axis in ("x", "y", "z"):
            return lambda warp: _VECTORS[stem](warp)["xyz".index(axis)]
        if name in self.kernel.shared:
            return lambda warp: warp.cta.rank << RANK_SHIFT | SHARED_START + self.kernel.shared[name].offset
        if name not in _SCALARS:
            raise Unsupported(f"the symbol {name} is not modelled")
        return _SCALARS[name]

    def _decode(self, statement: Statement) -> Operation:
        spelling = (statement.opcode, *statement.modifiers)
        try:
            length = next((n for n in range(len(spelling), 0, -1) if spelling[:n] in DECODERS), None)
            if length is None:
                raise Unsupported(f"the instruction {'.'.join(spelling)} is not modelled")
            instruction = Instruction(statement, self, length - 1)
            operation = DECODERS[spelling[:length]](instruction)
            if instruction.modifiers:
                raise Unsupported(f"the modifier .{instruction.modifiers[0]} is not modelled here")
        except Unsupported as error:
            error.where = str(statement)
            raise
        return operation if statement.guard is None else self._guarded(operation, statement.guard)

    def _guarded(self, operation: Operation, guard: Operand) -> Operation:
        negated = isinstance(guard, Negated)
        slot = self.slot(guard.register if isinstance(guard, Negated) else guard, PRED)
        every, none = (NO_LANES, ALL_LANES) if negated else (ALL_LANES, NO_LANES)

        def run(warp: Warp) -> Signal:
            predicate, outer = warp.registers[slot], warp.mask
            if (lanes := predicate.tobytes()) == none:
                return None
            if lanes == every:
                return operation(warp)
            mask = ~predicate if negated else predicate
            if outer is not None:
                mask = mask & outer
                if (lanes := mask.tobytes()) == NO_LANES:
                    return None
                if lanes == outer.tobytes():
                    return operation(warp)
            warp.mask, warp.guarded = mask, True
            signal = operation(warp)
            warp.mask, warp.guarded = outer, False
            return signal

        return run


@lru_cache(maxsize=16)
def load(text: str) -> dict[str, Program]:
    return {name: Program(kernel) for name, kernel in ptx.parse(text).items()}
