"""A named check, and how its exceptions become a verdict."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch

from warploom.emulator.errors import Deadlock, EmulatorError, MemoryFault
from warploom.harness.child import Failure, Inapplicable
from warploom.stress.subject import CallError, Subject
from warploom.stress.verdict import UNSUPPORTED, Finding, Kind, Verdict


class Case(NamedTuple):
    name: str  # group/topic[/variant...]
    check: Callable[[Subject], Verdict]
    may_refuse: bool = False  # an error is as right as the result
    process: Literal["any", "child", "starts its own"] = "any"

    def run(self, subject: Subject) -> Verdict:
        try:
            return self.check(subject)
        except Inapplicable as reason:
            return Verdict(skipped=str(reason))
        except Failure as failure:
            return Verdict([Finding(failure.kind, failure.message)])
        except CallError as error:
            finding = describe(error)
            if self.may_refuse and finding.kind == "exception":
                return Verdict(refused=finding.message)
            # The user chose the tensors, or forbade the fallback, so this is no fault of the implementation.
            is_chosen = subject.settings.inputs is not None or subject.settings.emulate is not None
            if is_chosen and isinstance(error.__cause__, NotImplementedError):
                return Verdict(skipped=f"{UNSUPPORTED}: {finding.message}")
            return Verdict([finding])


def is_out_of_memory(error: BaseException | None) -> bool:
    """torch's CPU allocator has no exception of its own."""
    words = "can't allocate memory", "bad_alloc"
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
        each in str(error) for each in words
    )


def describe(error: CallError) -> Finding:
    cause = error.__cause__
    kind: Kind = "exception"
    if isinstance(cause, Deadlock):
        kind = "hang"
    elif isinstance(cause, MemoryFault):
        kind = "out-of-bounds"
    elif isinstance(cause, EmulatorError | torch.AcceleratorError) or "CUDA error" in str(cause):
        kind = "crash"
    first_line = str(cause).strip().partition("\n")[0]
    return Finding(kind, f"{type(cause).__name__}: {first_line}")
