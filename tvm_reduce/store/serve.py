"""The inside of a worker process."""

import importlib
import os
import pickle
import queue
import signal
import socket
import sys
import threading
from contextlib import suppress
from typing import Any

IDLE_SECONDS = 120
LONGEST_REQUEST = 1 << 20


def _listen(calls: queue.Queue[tuple[bytes, socket.socket]]) -> None:
    try:
        requests = socket.socket(fileno=0)
        requests.setblocking(True)  # The parent's default timeout comes along with a socket.
        while True:
            request, (descriptor,), *_ = socket.recv_fds(requests, LONGEST_REQUEST, 1)
            caller = socket.socket(fileno=descriptor)
            caller.setblocking(True)
            calls.put((request, caller))
    finally:  # The parent is gone: take any linker along.
        os.killpg(0, signal.SIGKILL)


def _run(target: str, arguments: tuple[Any, ...]) -> tuple[bool, Any]:
    """Whether the call succeeded, and its result or error."""
    module, _, function = target.partition(":")
    try:
        return True, getattr(importlib.import_module(f"tvm_reduce.{module}"), function)(*arguments)
    except Exception as error:
        # TVM's own exception classes would load the compiler in the parent.
        plain = type(error) in (ValueError, OSError, RuntimeError)
        return False, type(error)(*error.args) if plain else RuntimeError(f"{target}: {error!r}")


def _answer(caller: socket.socket, answer: bytes) -> None:
    with caller, suppress(ConnectionError):  # The caller may have been interrupted.
        caller.sendall(answer, socket.MSG_NOSIGNAL)
        caller.shutdown(socket.SHUT_WR)  # A child that the parent forked may hold this end too.


def serve() -> None:
    # tvm_ffi would spend seconds importing PyTorch.
    sys.modules["torch"] = None  # type: ignore[assignment]
    calls: queue.Queue[tuple[bytes, socket.socket]] = queue.Queue()
    threading.Thread(target=_listen, args=(calls,), daemon=True).start()
    while True:
        try:
            request, caller = calls.get(timeout=IDLE_SECONDS)
        except queue.Empty:
            os._exit(0)
        with suppress(ConnectionError):
            caller.sendall(b".", socket.MSG_NOSIGNAL)  # From here on, a crash is this call's.
            answer = pickle.dumps(_run(*pickle.loads(request)))
            # The caller may not read until a later call, from its signal handler, is answered.
            threading.Thread(target=_answer, args=(caller, answer), daemon=True).start()
