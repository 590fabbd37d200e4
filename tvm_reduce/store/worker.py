"""Worker processes, which do whatever needs the compiler or might crash.

A worker's standard input is a socket on which it takes pickled calls. It ends when that closes,
so it cannot outlive its parent, or after a while without work.

Each call is one message, and brings along a socket of its own for the answer. So answers cannot
be mixed up, even if a signal handler makes a call in the middle of another.
"""

import array
import atexit
import os
import pickle
import select
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from ..cpu import Cpu
from ..kernel import Copy, Decisions, Kernel
from . import folders
from .files import add_library

SLOW_SECONDS = 1
Notice = Callable[[], None] | None
_START = "import sys; sys.path[:] = sys.argv[1:]; from tvm_reduce.store.serve import serve; serve()"


class WorkerLost(RuntimeError):
    """The worker crashed, or did not answer in time."""


class _Process:
    def __init__(self) -> None:
        self._requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._popen = subprocess.Popen(
                [sys.executable, "-c", _START, *map(os.path.abspath, sys.path)],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                start_new_session=True,  # This keeps Ctrl-C for the parent to handle.
            )

    def exchange(self, request: bytes, timeout: float, if_slow: Notice) -> bytes:
        """All that the worker sends back: one byte when it starts on the call, then the answer."""
        ours, theirs = socket.socketpair()
        with ours:
            # If the worker has ended, nobody gets its end, and ours reads as empty.
            with theirs, suppress(ConnectionError):
                passed = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [theirs.fileno()]))
                self._requests.sendmsg([request], [passed], socket.MSG_NOSIGNAL)
            readable, received = select.poll(), b""
            readable.register(ours, select.POLLIN)
            slow_from = time.monotonic() + SLOW_SECONDS
            while True:
                if if_slow and not readable.poll(max(0, slow_from - time.monotonic()) * 1000):
                    if_slow()
                    if_slow = None
                if not readable.poll(timeout * 1000):
                    break
                if not (part := ours.recv(1 << 16)):
                    return received
                received += part
        self.stop()
        raise WorkerLost(f"the worker process gave no answer in {timeout:.0f} s")

    def stop(self) -> int:
        self._popen.kill()
        self._requests.close()
        return self._popen.wait()

    def disown(self) -> None:
        self._requests.close()
        self._popen.returncode = 0

    @property
    def stopped(self) -> bool:
        return self._popen.returncode is not None


class Worker:
    """Starts its process at the first call, and again after that has ended."""

    def __init__(self) -> None:
        self._process: _Process | None = None

    def call(
        self, function: str, *arguments: Any, timeout: float = 600, if_slow: Notice = None
    ) -> Any:
        """Run `module:function` of this package in the worker, and return or raise what it does."""
        process, reused = self._process, True
        if process is None or process.stopped:
            process = self._process = _Process()
            reused = False
        received = process.exchange(pickle.dumps((function, arguments)), timeout, if_slow)
        try:
            succeeded, answer = pickle.loads(received[1:])
        except EOFError, pickle.UnpicklingError:
            status = process.stop()
            if reused and not received:  # It ended before this call, which is not to blame.
                return self.call(function, *arguments, timeout=timeout, if_slow=if_slow)
            raise WorkerLost(f"the worker process ended with status {status}") from None
        if not succeeded:
            raise answer
        return answer

    def stop(self) -> None:
        if self._process:
            self._process.stop()

    def disown(self) -> None:
        """In a forked child: close the parent's socket, which would keep its worker alive."""
        if self._process:
            self._process.disown()


_builder = Worker()
atexit.register(_builder.stop)
os.register_at_fork(after_in_child=_builder.disown)


def _announce(kernel: Kernel | Copy) -> None:
    if sys.stderr and sys.stderr.isatty():
        print(f"tvm_reduce: building {kernel.name}, which later runs will reuse", file=sys.stderr)


def build(
    path: Path, kernel: Kernel | Copy, decisions: Decisions, cpu: Cpu, by: Worker | None = None
) -> None:
    """Write the kernel's library or object. Whoever brings a worker shows the progress, too."""
    arguments = (path, kernel, tuple(decisions.items()), cpu)
    if_slow = None if by else partial(_announce, kernel)
    library = (by or _builder).call("store.compiling:build", *arguments, if_slow=if_slow)
    with folders.writing():
        add_library(path, library)
