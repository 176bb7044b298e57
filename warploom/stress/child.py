"""A child process that runs functions under a timeout, so that a hang or a crash costs only one case."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, Self, TypeVar

import cloudpickle

from warploom.stress.verdict import Failure, Inapplicable

T = TypeVar("T")

# multiprocessing would run the user's script again, and a fork cannot use CUDA.
_START = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]);"
    "from warploom.stress.child import serve; serve(int(sys.argv[2]))"
)
_START_SECONDS = 600.0


class Child:
    """It starts at the first call, and again after a call that ended it."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None

    def __enter__(self) -> Self:
        self._log = tempfile.TemporaryFile()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self._log.close()

    def call(self, function: Callable[[], T]) -> T:
        try:
            request = cloudpickle.dumps(function)
        except Exception as error:
            raise Inapplicable(f"the implementation cannot be sent to a child process: {error}") from error
        _, connection = self._running = self._running or self._start()
        with suppress(ConnectionError):  # the reply tells how the process ended
            connection.send_bytes(request)
        self._reply(_START_SECONDS)  # imports are done, and the clock starts
        result: T = self._reply(self._timeout)
        return result

    def stop(self) -> None:
        if self._running:
            process, connection = self._running
            self._running = None
            process.kill()
            process.wait()
            connection.close()

    def _start(self) -> tuple[subprocess.Popen[bytes], Connection]:
        ours, theirs = Pipe()
        self._log.seek(0)
        self._log.truncate()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-c", _START, json.dumps(sys.path, default=str), str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
            )
        return process, ours

    def _reply(self, seconds: float) -> Any:
        assert self._running
        process, connection = self._running
        if not connection.poll(seconds):
            self.stop()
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


def serve(descriptor: int) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with Connection(descriptor) as connection, suppress(EOFError):
        while True:
            function = cloudpickle.loads(connection.recv_bytes())
            connection.send_bytes(cloudpickle.dumps(None))
            try:
                reply = function()
            except (Failure, Inapplicable) as error:
                reply = error
            connection.send_bytes(cloudpickle.dumps(reply))


def _exit_with_parent() -> None:
    """A hung kernel must not outlive a parent that was killed."""
    os.read(0, 1)
    os._exit(1)
