"""How many threads a call may use."""

import ctypes
import operator
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

_launcher: ctypes.CDLL | None = None
_chosen: int | None = None


def _from_environment() -> int:
    text = os.environ.get("TVM_REDUCE_NUM_THREADS", "").strip()
    if text and not (text.isdecimal() and 0 < int(text) <= MOST_THREADS):
        raise ValueError(f"TVM_REDUCE_NUM_THREADS must be from 1 to {MOST_THREADS}, not {text!r}")
    return int(text or 0)


MOST_THREADS = 1024


def _choose(library: ctypes.CDLL, threads: int) -> None:
    ctypes.c_int.in_dll(library, "tvm_reduce_chosen").value = threads


def launcher() -> ctypes.CDLL:
    """Loaded at the first call, not on import, since it brings OpenMP along."""
    global _launcher
    if _launcher is None:
        chosen = _chosen or _from_environment()
        library = ctypes.CDLL(str(Path(__file__).with_name(f"launch{EXTENSION_SUFFIXES[0]}")))
        _choose(library, chosen)
        _launcher = library
    return _launcher


def set_num_threads(n: int) -> None:
    """Use up to `n` threads from now on, in every thread of this process."""
    global _chosen
    if not 0 < operator.index(n) <= MOST_THREADS:
        raise ValueError(f"n must be from 1 to {MOST_THREADS}, not {n}")
    _chosen = operator.index(n)
    if _launcher:
        _choose(_launcher, _chosen)


def get_num_threads() -> int:
    """The threads that a large call from this thread would use."""
    return int(launcher().tvm_reduce_threads())


@contextmanager
def alone() -> Iterator[None]:
    """Keep this thread's calls on this thread, as a pool that already fills the cores needs."""
    work_alone = launcher().tvm_reduce_work_alone
    work_alone(1)
    try:
        yield
    finally:
        work_alone(0)
