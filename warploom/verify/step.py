"""A step of the command, which gets a process of its own, and how it ended."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from warploom.kernels.spec import KernelSpec

Section = Literal["rungs", "timings", "calibration"]
Status = Literal["passed", "wrong", "hang", "fault", "error", "absent", "skipped", "running", "not reached"]
Figures = dict[str, Any]

FAILED_CHECKS = "wrong", "hang", "fault"
_ENDINGS = "forward", "backward", "warploom", "cuDNN", "FA4"


class Step(NamedTuple):
    section: Section
    name: str
    # It compiles and makes operands, which may take minutes. What it returns does the work, which must not.
    prepare: Callable[[], Callable[[], Figures]]
    kernels: tuple[KernelSpec, ...] = ()  # ours that it runs, with the one that it judges last
    optional: bool = False  # a peer or an instrument, whose failure says nothing about warploom


@dataclass
class Outcome:
    status: Status = "not reached"
    detail: str = ""
    figures: Figures = field(default_factory=dict)
    seconds: float = 0.0


def chosen(names: Sequence[str], only: Sequence[str], strict: bool = True) -> list[str]:
    """The names that `--only` picks: those that hold one of its texts, from slash to slash."""

    def picks(text: str, name: str) -> bool:
        return f"/{text.strip('/')}/" in f"/{name}/"

    for text in only if strict else ():
        if not any(picks(text, name) for name in names):
            groups = dict.fromkeys(
                "/".join(name.split("/")[: 1 + name.startswith("time/")]) for name in names
            )
            raise ValueError(f"--only {text!r} names no step. These do: {', '.join([*groups, *_ENDINGS])}")
    return [name for name in names if not only or any(picks(text, name) for text in only)]
