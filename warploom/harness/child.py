"""A child process that runs functions under a timeout, so that a hang or a crash costs only one case."""

import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, Pipe
from typing import Any, Self, TypeVar

import cloudpickle

T = TypeVar("T")

# multiprocessing would run the user's script again, and a fork cannot use CUDA.
_START = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]);"
    "from warploom.harness.child import serve; serve(*json.loads(sys.argv[2]))"
)
_START_SECONDS = 600.0


class Failure(Exception):
    """Ends a check that cannot go on. A child's own kinds are "hang" and "crash"."""

    def __init__(self, kind: Any, message: str) -> None:
        super().__init__(kind, message)
        self.kind, self.message = kind, message


class Inapplicable(Exception):
    """The check cannot be put to this implementation."""


class Child:
    """It starts at the first call, and again after a call that ended it.

    With `fresh`, each call gets a process of its own. That is a fork of the child, which spares importing
    torch again, unless something touches CUDA as Python starts: then no fork could use it.
    """

    def __init__(self, timeout: float, fresh: bool = False) -> None:
        self.timeout, self._fresh, self._forks = timeout, fresh, False
        self.patience = _START_SECONDS  # with a call's preparation
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None

    def __enter__(self) -> Self:
        self._log = tempfile.TemporaryFile()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self._log.close()

    def call(self, function: Callable[[], T]) -> T:
        return self.call_in_two_stages(partial(_unchanged, function))

    def call_in_two_stages(self, prepare: Callable[[], Callable[[], T]], deadline: float = math.inf) -> T:
        """Call what `prepare` returns. The timeout starts between the two.

        If the deadline of `time.monotonic` comes first, the call is stopped with a TimeoutError.
        """
        self._send(prepare)
        self._reply(self.patience, deadline)
        result: T = self._reply(self.timeout, deadline)
        return result

    def begin(self, function: Callable[[], None]) -> None:
        """Leave the child to work on its own, until it is stopped."""
        self._send(partial(_unchanged, function))

    def stop(self) -> None:
        if self._running:
            process, connection = self._running
            self._running = None
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            connection.close()

    def _send(self, prepare: Callable[[], object]) -> None:
        try:
            request = cloudpickle.dumps(prepare)
        except Exception as error:
            raise Inapplicable(f"the implementation cannot be sent to a child process: {error}") from error
        if self._fresh and not self._forks:
            self.stop()
        if self._running is None:
            self._running = self._start()
            self._forks = self._fresh and self._reply(_START_SECONDS, math.inf)
        _, connection = self._running
        with suppress(ConnectionError):  # the reply tells how the process ended
            connection.send_bytes(request)

    def _start(self) -> tuple[subprocess.Popen[bytes], Connection]:
        ours, theirs = Pipe()
        self._log.seek(0)
        self._log.truncate()
        with theirs:
            arguments = json.dumps(sys.path, default=str), json.dumps([theirs.fileno(), self._fresh])
            process = subprocess.Popen(
                [sys.executable, "-c", _START, *arguments],
                process_group=0,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
            )
        return process, ours

    def _reply(self, seconds: float, deadline: float) -> Any:
        assert self._running
        process, connection = self._running
        left = deadline - time.monotonic()
        if not connection.poll(max(min(seconds, left), 0)):
            self.stop()
            if left < seconds:
                raise TimeoutError
            raise Failure("hang", f"there was no answer in {seconds:g} s")
        try:
            reply = cloudpickle.loads(connection.recv_bytes())
        except (EOFError, ConnectionError):
            with suppress(subprocess.TimeoutExpired):
                process.wait(seconds)
            self.stop()
            raise Failure("crash", f"the process ended with {self._ending(process.returncode)}") from None
        if isinstance(reply, Exception):
            raise reply
        return reply

    def _ending(self, status: int) -> str:
        self._log.seek(0)
        last_words = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        return ": ".join([f"status {status}" if status >= 0 else str(signal.strsignal(-status)), *last_words])


def serve(descriptor: int, fresh: bool) -> None:
    with Connection(descriptor) as connection, suppress(EOFError):
        forks = fresh and _forks_can_use_cuda()
        if fresh:
            connection.send_bytes(cloudpickle.dumps(forks))
        if not forks:  # or else each fork watches, since a process with threads cannot fork safely
            _watch_the_parent()
        while True:
            answer = partial(_answer, connection.recv_bytes(), connection)
            _in_a_fork(answer) if forks else answer()


def _forks_can_use_cuda() -> bool:
    import torch._dynamo  # takes seconds, and each fork would load it for its first dispatch mode

    if not (fork := os.fork()):
        os._exit(torch.cuda._is_in_bad_fork())
    return os.waitpid(fork, 0)[1] == 0


def _unchanged(function: T) -> T:
    return function


def _answer(request: bytes, connection: Connection) -> None:
    function = cloudpickle.loads(request)()  # in the fork, since importing tvm-ffi touches CUDA
    connection.send_bytes(cloudpickle.dumps(None))
    try:
        reply = function()
    except (Failure, Inapplicable) as error:
        reply = error
    connection.send_bytes(cloudpickle.dumps(reply))


def _in_a_fork(action: Callable[[], None]) -> None:
    """If the fork fails, this process ends in the same way, which is what the parent sees."""
    if not (fork := os.fork()):
        try:
            _watch_the_parent()
            action()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    if (status := os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1])) < 0:
        signal.raise_signal(-status)
    if status:
        os._exit(status)


def _watch_the_parent() -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """A hung kernel must not outlive a parent that was killed."""
    os.read(0, 1)
    os._exit(1)
