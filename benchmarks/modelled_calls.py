"""Each library's launches for a call. They are worked out in a child process, which a failure cannot pass."""

import importlib.util
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Self, TypeVar

from warploom.harness.child import Child, Failure
from warploom.harness.workload import Workload
from warploom.kernels.spec import Pass
from warploom.timing.call import Stage
from warploom.timing.chips import Assumed, Chip

OURS, PEER, EARLY_PEER = "warploom", "FlashAttention-4", "FlashAttention-4, to 4.0.0b35"
T = TypeVar("T")
_TIMEOUT = 1800  # seconds, for a call whose kernels are yet to be compiled and traced


class Unmodelled(Exception):
    """The library refuses the call, or the emulator its kernel."""


class Libraries(ExitStack):
    def __enter__(self) -> Self:
        self._children: dict[str, Child] = {}
        return self

    def stages(
        self, library: str, call: Workload, kind: Pass, chip: Chip, scenarios: Sequence[Assumed] = ()
    ) -> list[Stage]:
        return self.call(
            library, chip, partial(_stages, library, call, kind, chip, scenarios or [chip.assumed])
        )

    def call(self, library: str, chip: Chip, function: Callable[[], T]) -> T:
        """In that library's process."""
        if library != OURS and importlib.util.find_spec("flash_attn") is None:
            raise SystemExit("FlashAttention-4 is missing: pip install '.[peers]'")
        name = OURS if library == OURS else chip.arch  # the peer reads its architecture as it is imported
        if name not in self._children:
            self._children[name] = self.enter_context(Child(_TIMEOUT))
        try:
            return self._children[name].call(function)
        except Failure as failure:
            raise Unmodelled(failure.message) from None


def _stages(library: str, *request: Any) -> list[Stage]:
    try:
        if library == OURS:
            from warploom.harness import modelled

            return modelled.stages(*request)
        import fa4_model

        return fa4_model.stages(*request, early=library == EARLY_PEER)
    except (AssertionError, NotImplementedError, ValueError) as error:  # the child is still sound
        raise Failure("refused", f"{library} does not take it: {error}") from error
