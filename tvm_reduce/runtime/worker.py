"""Worker processes, which do whatever needs the compiler or might crash.

A worker runs pickled calls from its standard input. It ends when that closes, so it cannot
outlive its parent, or after a while without work.
"""

import atexit
import os
import pickle
import select
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from ..cpu import Cpu
from ..kernel import Decisions, Kernel
from . import folders
from .files import sealed, write_whole

_START = (
    "import sys; sys.path[:] = sys.argv[1:]; from tvm_reduce.runtime.serve import serve; serve()"
)


class WorkerLost(RuntimeError):
    """The worker crashed, or did not answer in time."""


class Worker:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def call(self, function: str, *arguments: Any, timeout: float = 600) -> Any:
        """Run `module:function` of this package in the worker, and return or raise what it does."""
        reused = self._process is not None
        try:
            succeeded, answer = self._exchange(pickle.dumps((function, arguments)), timeout)
        except (EOFError, BrokenPipeError):
            status = self.stop()
            if reused and status == 0:  # It had been idle for too long.
                return self.call(function, *arguments, timeout=timeout)
            raise WorkerLost(f"the worker process ended with status {status}") from None
        except BaseException:
            self.stop()  # Its answer would be taken for that of the next call.
            raise
        if not succeeded:
            raise answer
        return answer

    def _exchange(self, request: bytes, timeout: float) -> Any:
        if self._process is None:
            # Its own session keeps Ctrl-C for the parent to handle.
            command = [sys.executable, "-c", _START, *map(os.path.abspath, sys.path)]
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
            )
        assert self._process.stdin and self._process.stdout
        self._process.stdin.write(request)
        self._process.stdin.flush()
        answered = select.poll()
        answered.register(self._process.stdout, select.POLLIN)
        if not answered.poll(timeout * 1000):
            raise WorkerLost(f"the worker process gave no answer in {timeout:.0f} s")
        return pickle.load(self._process.stdout)

    def stop(self) -> int | None:
        process, self._process = self._process, None
        if process is None:
            return None
        process.kill()
        process.communicate()
        return process.returncode

    def disown(self) -> None:
        """In a forked child: close the parent's pipes, which would keep its worker alive."""
        process, self._process = self._process, None
        if process and process.stdin and process.stdout:
            with open(os.devnull, "r+b") as nothing:
                for pipe in (process.stdin, process.stdout):
                    os.dup2(nothing.fileno(), pipe.fileno(), inheritable=False)
            process.returncode = 0


_builder = Worker()
atexit.register(_builder.stop)
os.register_at_fork(after_in_child=_builder.disown)


def require_compiler() -> None:
    if not shutil.which("cc"):
        raise RuntimeError(
            "building a kernel needs a C compiler named cc on PATH: install gcc "
            "(`apt install gcc` or `dnf install gcc`), or load a bundle that has this kernel"
        )


def build(
    path: Path, kernel: Kernel | None, decisions: Decisions, cpu: Cpu, by: Worker = _builder
) -> None:
    """Write the library of `kernel`, or of the thread launcher if that is None, to `path`."""
    require_compiler()
    library = by.call("compiler.library:build", path.name, kernel, decisions, cpu)
    with folders.writing():
        write_whole(path, sealed(library))
