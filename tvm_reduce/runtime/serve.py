"""The inside of a worker process."""

import importlib
import os
import pickle
import queue
import signal
import sys
import threading
from typing import Any

IDLE_SECONDS = 120


def _listen(requests: "queue.Queue[Any]") -> None:
    try:
        while True:
            requests.put(pickle.load(sys.stdin.buffer))
    finally:  # The parent is gone: take any linker along.
        os.killpg(0, signal.SIGKILL)


def serve() -> None:
    # tvm_ffi would spend seconds importing PyTorch.
    sys.modules["torch"] = None  # type: ignore[assignment]
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # With nobody left to answer, end quietly.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    requests: queue.Queue[Any] = queue.Queue()
    threading.Thread(target=_listen, args=(requests,), daemon=True).start()
    while True:
        try:
            target, arguments = requests.get(timeout=IDLE_SECONDS)
        except queue.Empty:
            os._exit(0)
        module, _, function = target.partition(":")
        try:
            answer = (
                True,
                getattr(importlib.import_module(f"tvm_reduce.{module}"), function)(*arguments),
            )
        except Exception as error:
            # TVM's own exception classes would load the compiler in the parent.
            plain = type(error) in (ValueError, OSError, RuntimeError)
            answer = (
                False,
                type(error)(*error.args) if plain else RuntimeError(f"{target}: {error!r}"),
            )
        pickle.dump(answer, answers)
        answers.flush()
