"""The state of mbarriers and of hardware barriers, and the checks on their phases."""

from collections.abc import Callable

from warploom.emulator.errors import Hazard, IllegalInstruction
from warploom.emulator.order import CAUSAL, Agent, Agents, join
from warploom.emulator.ptx import Statement
from warploom.emulator.values import WARP_SIZE, Array

_MAX_COUNT = 2**20 - 1


class MBarrier:
    """Its agent's time numbers the open phase, and stamps the copies that complete on it."""

    def __init__(
        self,
        agent: Agent,
        count: int,
        made: tuple[Agent, int],
        agents: Agents,
        report: Callable[[Hazard], None],
    ) -> None:
        if not 1 <= count <= _MAX_COUNT:
            raise IllegalInstruction(f"an mbarrier's count must be in [1, {_MAX_COUNT}], not {count}")
        self.agent, self._agents, self._report = agent, agents, report
        self.expected = self.pending = count
        self.phase = self.bytes = 0
        self.made = made
        self.init_fenced = False
        self.completed = agents.new_clock()  # what a wait acquires
        self._gathered = agents.new_clock()
        self._copies_in_flight = 0
        self._waiters: dict[Agent, int] = {}  # on the last completed phase
        agent.tick(None)

    def __str__(self) -> str:
        return (
            f"{self.agent.name} (phase {self.phase}: {self.pending} of {self.expected} arrivals "
            f"and {self.bytes} bytes outstanding)"
        )

    def check_use(self, clock: Array, from_afar: bool = False) -> None:
        """`from_afar` is a use by another CTA or by the asynchronous proxy."""
        maker, time = self.made
        if clock[CAUSAL, maker.index] < time:
            self._report(Hazard("race", f"this use is not ordered after the init by {maker.describe(time)}"))
        if from_afar and not self.init_fenced:
            message = f"no fence.mbarrier_init follows the init by {maker.describe(time)}"
            self._report(Hazard("init-fence", message, warning=True))

    def arrive(self, count: int, clock: Array, expect_bytes: int = 0) -> None:
        if self.phase and clock[CAUSAL, self.agent.index] < self.agent.time - 1:
            message = f"this arrival on {self} is not ordered after a wait for phase {self.phase - 1}"
            self._report(Hazard("phase-overrun", message + ", and could count towards it", warning=True))
        if count > self.pending:
            self._report(Hazard("arrival-count", f"{count} arrivals are too many for {self}"))
        self.pending -= count
        join(self._gathered, clock)
        self.expect(expect_bytes)

    def expect(self, size: int) -> None:
        self.bytes += size
        if abs(self.bytes) > _MAX_COUNT:
            self._report(Hazard("byte-count", f"the byte count of {self} is out of range"))
        if self.pending == 0 and self.bytes == 0:
            self._flip()

    def begin_copy(self, site: Statement) -> int:
        self._copies_in_flight += 1
        self.agent.sites[-1] = site
        return self.agent.time

    def finish_copy(self, size: int, issued: Array) -> None:
        """A copy publishes only its own data, not what the thread that issued it wrote."""
        self._copies_in_flight -= 1
        join(self._gathered[CAUSAL], issued)
        self.expect(-size)

    def check_stuck(self) -> None:
        """For a barrier that is waited for when nothing can go on."""
        if self.pending == 0:
            copy = self.agent.sites[-1]
            cause = f"the last copy on it is {copy}" if copy else "no copy completes on it"
            self._report(Hazard("byte-count", f"{self} expects the wrong number of bytes: {cause}"))

    @property
    def signal(self) -> tuple["MBarrier", int]:
        """The end of the open phase, for a trace."""
        return self, self.phase

    def passes(self, parity: int) -> bool:
        return self.phase % 2 != parity

    def note_wait(self, waiter: Agent, time: int, clock: Array) -> None:
        if self.phase > 1 and clock[CAUSAL, self.agent.index] < self.agent.time - 2:
            message = f"this wait on {self} could run two phases early, and pass on the same parity"
            self._report(Hazard("phase-overrun", message))
        self._waiters[waiter] = time

    def _flip(self) -> None:
        if self._copies_in_flight:
            message = f"{self} completes while the copy at {self.agent.sites[-1]} is in flight"
            self._report(Hazard("byte-count", message + ": it expects too few bytes"))
        for waiter, time in self._waiters.items():
            if self._gathered[CAUSAL, waiter.index] < time:
                message = f"{self} can complete before {waiter.describe(time)} has seen the phase before"
                self._report(Hazard("phase-overrun", message))
        self._waiters.clear()
        self._gathered[:, self.agent.index] = self.agent.time
        self.completed = self._gathered.copy()
        self.agent.tick(None)
        self.phase += 1
        self.pending = self.expected


class Generation:
    """One use of a hardware barrier."""

    def __init__(self, clock: Array) -> None:
        self.clock = clock
        self.threads: int | None = None  # None is every thread that has not exited
        self.warps: list[object] = []
        self.complete = False


class HardwareBarrier:
    """One of a CTA's 16 named barriers, or a cluster's barrier. It counts whole warps."""

    def __init__(
        self, agent: Agent, live_warps: Callable[[], int], agents: Agents, report: Callable[[Hazard], None]
    ) -> None:
        self.agent, self._live_warps, self._agents, self._report = agent, live_warps, agents, report
        self._open = Generation(agents.new_clock())
        self._last_time = 0

    def __str__(self) -> str:
        return f"{self.agent.name} ({len(self._open.warps) * WARP_SIZE} of {self._threads()} threads)"

    def arrive(self, warp: object, threads: int | None, clock: Array) -> Generation:
        generation = self._open
        if threads is not None and (threads <= 0 or threads % WARP_SIZE):
            raise IllegalInstruction(f"a barrier's thread count must be a multiple of 32, not {threads}")
        if warp in generation.warps:
            self._report(Hazard("phase-overrun", f"this warp arrives twice on {self}", warning=True))
        if generation.warps and threads != generation.threads:
            self._report(Hazard("arrival-count", f"this warp counts {threads} threads on {self}"))
        if clock[CAUSAL, self.agent.index] < self._last_time:
            message = f"this arrival on {self} is not ordered after the barrier's last completion"
            self._report(Hazard("phase-overrun", message, warning=True))
        generation.threads = threads
        generation.warps.append(warp)
        join(generation.clock, clock)
        self.settle()
        return generation

    def settle(self) -> None:
        generation = self._open
        if generation.warps and len(generation.warps) * WARP_SIZE >= self._threads():
            self._last_time = generation.clock[CAUSAL, self.agent.index] = self.agent.tick(None)
            generation.complete = True
            self._open = Generation(self._agents.new_clock())

    def _threads(self) -> int:
        return self._open.threads or self._live_warps() * WARP_SIZE
