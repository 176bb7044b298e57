"""What the emulator raises when a kernel does something that a GPU would refuse or get wrong."""


class EmulatorError(RuntimeError):
    """The base of every finding. `where` names the warp, the Python line and the instruction."""

    where = ""

    def __str__(self) -> str:
        return f"{self.args[0]}\n  at {self.where}" if self.where else str(self.args[0])


class Unsupported(EmulatorError):
    """The kernel uses PTX, or a form of tensor map, that the emulator does not model."""


class LaunchError(EmulatorError):
    """The launch, or one of its tensor maps, passes a limit of the hardware."""


class MemoryFault(EmulatorError):
    """An access is out of bounds or misaligned."""


class IllegalInstruction(EmulatorError):
    """An instruction's operands, or the lanes that run it, break the ISA's rules; or the kernel trapped."""


class Deadlock(EmulatorError):
    """No warp can go on. The message lists what each one waits for."""


class Hazard(EmulatorError):
    """The sanitizer found accesses that the kernel does not order.

    An error can go wrong under some schedule. A warning breaks the letter of the ISA in a way that
    kernels in wide use also do.
    """

    def __init__(self, kind: str, message: str, warning: bool = False) -> None:
        super().__init__(f"{'warning' if warning else 'error'} [{kind}]: {message}")
        self.kind, self.warning = kind, warning
