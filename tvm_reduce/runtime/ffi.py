"""Load shared libraries through TVM's runtime, leaving the process as it was."""

import ctypes
import signal
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple


class Library(NamedTuple):
    module: Any
    symbols: ctypes.CDLL


@cache
def runtime() -> Any:
    """`tvm_ffi`, imported at first use because it imports PyTorch, if that is installed."""
    sigaction, handler = ctypes.CDLL(None).sigaction, ctypes.create_string_buffer(256)
    sigaction(signal.SIGSEGV, None, handler)
    import tvm_ffi

    sigaction(signal.SIGSEGV, handler, None)  # The import installs a handler of its own.
    return tvm_ffi


def load(path: Path) -> Library:
    return Library(runtime().load_module(str(path)), ctypes.CDLL(str(path)))
