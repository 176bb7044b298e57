"""The record of one kernel launch, and the hardware's limits on it."""

import math
from dataclasses import dataclass, field

from warploom.emulator.errors import Hazard, LaunchError
from warploom.emulator.memory import SHARED_START
from warploom.emulator.ptx import Kernel
from warploom.emulator.trace import WarpTrace
from warploom.emulator.values import WARP_SIZE

Dim3 = tuple[int, ...]

# Hopper and Blackwell agree on all of these.
SHARED_BYTES_PER_CTA = 232448
REGISTERS_PER_SM = 65536
_SHARED_BYTES_PER_SM = SHARED_BYTES_PER_CTA + SHARED_START
_THREADS_PER_SM = 2048
_MAX_GRID = (2**31 - 1, 65535, 65535)
_MAX_BLOCK = (1024, 1024, 64)
_MAX_THREADS = 1024
_MAX_CLUSTER = 8
_MAX_PARAMETER_BYTES = 32764
_DEFAULT_SHARED_LIMIT = 48 * 1024


@dataclass
class Launch:
    """What was launched, and what the emulator counted while it ran."""

    name: str
    ptx: str = field(repr=False)
    cubin: bytes = field(repr=False)
    grid: Dim3
    block: Dim3
    cluster: Dim3 = (1, 1, 1)
    registers: int = 32  # for each thread, at the start
    dynamic_shared_bytes: int = 0
    shared_opt_in: int = 0  # the limit that the host code asked for
    overlaps_previous: bool = False  # a programmatic dependent launch
    mma_flops: int = 0
    instructions: int = 0  # each counted once for a warp
    global_bytes_read: int = 0
    global_bytes_written: int = 0
    unordered_reductions: int = 0  # floating-point sums whose order the schedule decides
    warnings: list[Hazard] = field(default_factory=list)
    trace: list[WarpTrace] = field(default_factory=list, repr=False)  # only if it is asked for
    # An entry for each CTA of the grid, with x running fastest.
    mma_flops_by_cta: list[int] = field(default_factory=list, repr=False)
    bytes_read_by_cta: list[int] = field(default_factory=list, repr=False)

    @property
    def threads(self) -> int:
        return math.prod(self.block)

    @property
    def warps(self) -> int:
        return -(-self.threads // WARP_SIZE)

    @property
    def allocated_registers(self) -> int:
        """For each thread: the hardware rounds up."""
        return self.registers + -self.registers % 8


def check_limits(launch: Launch, kernel: Kernel) -> None:
    def require(holds: bool, message: str) -> None:
        if not holds:
            raise LaunchError(f"{launch.name[:80]}: {message}")

    for what, shape, limits in ("grid", launch.grid, _MAX_GRID), ("block", launch.block, _MAX_BLOCK):
        fits = all(1 <= side <= limit for side, limit in zip(shape, limits, strict=True))
        require(fits, f"the {what} {shape} is not between (1, 1, 1) and {limits}")
    most = math.prod(kernel.directives.get("maxntid", (_MAX_THREADS,)))
    require(launch.threads <= most, f"{launch.threads} threads are more than {most}")
    for directive, shape in ("reqntid", launch.block), ("reqnctapercluster", launch.cluster):
        required = (*kernel.directives.get(directive, shape), 1, 1)[:3]
        require(required == shape, f"the kernel has .{directive} {required}, but the launch has {shape}")
    require(1 <= math.prod(launch.cluster) <= _MAX_CLUSTER, f"the cluster {launch.cluster} is too large")
    whole = all(side % part == 0 for side, part in zip(launch.grid, launch.cluster, strict=True))
    require(whole, f"the grid {launch.grid} is not made of whole clusters of {launch.cluster}")

    shared = kernel.dynamic_shared_offset + launch.dynamic_shared_bytes
    require(shared <= SHARED_BYTES_PER_CTA, f"{shared} bytes of shared memory pass {SHARED_BYTES_PER_CTA}")
    allowed = max(launch.shared_opt_in, _DEFAULT_SHARED_LIMIT)
    require(launch.dynamic_shared_bytes <= allowed, f"the host allows only {allowed} bytes of shared memory")
    # Each of an SM's four quarters has its own share of the registers.
    registers = launch.allocated_registers * WARP_SIZE * (launch.warps + -launch.warps % 4)
    require(registers <= REGISTERS_PER_SM, f"{registers} registers are more than an SM's {REGISTERS_PER_SM}")
    size = kernel.parameter_bytes
    require(size <= _MAX_PARAMETER_BYTES, f"{size} bytes of parameters pass {_MAX_PARAMETER_BYTES}")


def ctas_per_sm(launch: Launch, kernel: Kernel) -> int:
    threads = launch.warps * WARP_SIZE
    shared = SHARED_START + kernel.dynamic_shared_offset + launch.dynamic_shared_bytes
    by_registers = REGISTERS_PER_SM // (threads * launch.allocated_registers)
    return min(_THREADS_PER_SM // threads, _SHARED_BYTES_PER_SM // shared, by_registers)
