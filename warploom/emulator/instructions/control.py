"""Branches and exits, register reallocation, and the order between grids."""

from warploom.emulator.decode import Instruction, aligned, decodes
from warploom.emulator.errors import Hazard, IllegalInstruction, LaunchError, Unsupported
from warploom.emulator.ptx import Symbol
from warploom.emulator.values import LANES, U32
from warploom.emulator.warp import YIELD, Branch, Operation, Signal, Wait, Warp

_WARPGROUP = 4


@decodes("bra")
def branch(instruction: Instruction) -> Operation:
    promised_uniform = instruction.take("uni")
    label = instruction.operands[0]
    if not isinstance(label, Symbol) or label.name not in instruction.statement.labels:
        raise Unsupported("the branch's target is not a label in scope")
    target = instruction.statement.labels[label.name]

    def run(warp: Warp) -> Signal:
        if not warp.guarded or warp.mask is None:
            return target
        if promised_uniform:
            raise IllegalInstruction("the lanes disagree at a bra.uni")
        return Branch(warp.mask, target)

    return run


@decodes("ret", "exit")
def leave(_: Instruction) -> Operation:
    return lambda warp: Branch(LANES >= 0 if warp.mask is None else warp.mask, None)


@decodes("trap")
def trap(_: Instruction) -> Operation:
    def run(_: Warp) -> None:
        raise IllegalInstruction("the kernel trapped")

    return run


@decodes("nanosleep")
def sleep(instruction: Instruction) -> Operation:
    instruction.need("u32")
    return lambda _: None  # a sleep of no time is allowed


class _Reallocations(list[int]):
    """The register counts that a warp has asked for."""


@decodes("setmaxnreg")
def reallocate_registers(instruction: Instruction) -> Operation:
    grows = instruction.need("inc", "dec") == "inc"
    instruction.need("u32")
    slot = instruction.slot(0, U32)

    def run(warp: Warp) -> Signal:
        count, cta = warp.uniform(slot, U32), warp.cta
        extra = count - warp.register_limit
        if count % 8 or not 24 <= count <= 256 or (extra < 0 if grows else extra > 0):
            raise IllegalInstruction(
                f"a warp with {warp.register_limit} registers cannot go this way to {count}"
            )
        history = warp.units.setdefault(_Reallocations, _Reallocations())
        agreed = cta.register_requests.setdefault((warp.index // _WARPGROUP, len(history)), count)
        if agreed != count:
            message = f"warps of one warpgroup ask for {agreed} and {count} registers"
            warp.grid.report(Hazard("setmaxnreg", message, warning=True))
        if extra > cta.spare_registers:
            _check_total(warp, count)
            subject = f"{extra} more registers a thread: the setmaxnreg totals pass the CTA's allocation"
            return Wait(subject, lambda: extra <= cta.spare_registers)
        history.append(count)
        cta.spare_registers -= extra
        warp.register_limit = count
        return YIELD

    return aligned(instruction, run)


def _check_total(warp: Warp, count: int) -> None:
    warps, each = warp.grid.launch.warps, warp.grid.registers
    if count * _WARPGROUP + 24 * (warps - _WARPGROUP) > each * warps:
        raise LaunchError(
            f"setmaxnreg asks for {count} registers, which {warps} warps of {each} can never free"
        )


@decodes("griddepcontrol")
def order_grids(instruction: Instruction) -> Operation:
    if instruction.need("wait", "launch_dependents") == "launch_dependents":
        return lambda _: None  # a dependent grid is always checked as if it had started at once
    return lambda warp: warp.order.observe(warp.grid.agents.previous_grid, 1, warp.alone)
