"""Asynchronous work: what a warp issues now and the hardware finishes later."""

import random
from collections import deque
from collections.abc import Callable

from warploom.emulator.errors import EmulatorError
from warploom.emulator.order import Agent
from warploom.emulator.ptx import Statement

SCHEDULES = ("random", "early", "late")


class Queue:
    """Operations that finish in order, and their commit groups. Its agent's time numbers them."""

    def __init__(self, agent: Agent, backlog: "Backlog") -> None:
        self.agent, self._backlog = agent, backlog
        self.operations: deque[tuple[int, Statement | None, Callable[[], None]]] = deque()
        self._groups: deque[int] = deque(maxlen=64)
        self.start_time = agent.time

    def push(self, finish: Callable[[], None], site: Statement | None) -> None:
        self.operations.append((self.agent.time, site, finish))
        self._backlog.add(self)

    def commit(self) -> None:
        self._groups.append(self.agent.time)

    def time_before_newest(self, groups: int) -> int:
        """The last operation of the groups that a `wait_group groups` waits for."""
        return self._groups[-1 - groups] if groups < len(self._groups) else self.start_time

    def finish_until(self, time: int) -> None:
        while self.operations and self.operations[0][0] <= time:
            self.finish_one()

    def finish_one(self) -> None:
        _, site, finish = self.operations.popleft()
        try:
            finish()
        except EmulatorError as error:
            error.where = error.where or f"the completion of {site}, issued by {self.agent.name}"
            raise


class Backlog:
    """The queues that hold unfinished work, and the schedule by which it finishes."""

    def __init__(self, schedule: str, generator: random.Random) -> None:
        self._schedule, self._random = schedule, generator
        self._queues: list[Queue] = []

    def add(self, queue: Queue) -> None:
        if self._schedule == "early":
            queue.finish_one()
        elif queue not in self._queues:
            self._queues.append(queue)

    def maybe_advance(self) -> None:
        if self._schedule == "random":
            while self._random.random() < 0.4 and self.advance():
                pass

    def advance(self) -> bool:
        """Finish one operation. False if there is none."""
        while self._queues:
            queue = self._random.choice(self._queues)
            if queue.operations:
                queue.finish_one()
                return True
            self._queues.remove(queue)
        return False
