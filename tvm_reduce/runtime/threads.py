"""How many threads a call may use."""

import ctypes
import operator
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from . import ffi, store
from .settings import Settings, current

_FORKED_WITHOUT_EXEC = 0x40
_launcher: ffi.Library | None = None
_chosen: int | None = None


def _from_environment() -> int:
    text = os.environ.get("TVM_REDUCE_NUM_THREADS", "").strip()
    if text and not (text.isdecimal() and 0 < int(text) <= MOST_THREADS):
        raise ValueError(f"TVM_REDUCE_NUM_THREADS must be from 1 to {MOST_THREADS}, not {text!r}")
    return int(text or 0)


MOST_THREADS = 1024


def _set(library: ffi.Library, name: str, value: int) -> None:
    ctypes.c_int.in_dll(library.symbols, f"tvm_reduce_{name}").value = value


def _open(path: Path) -> ffi.Library:
    chosen = _chosen or _from_environment()
    library = ffi.load(path)
    # The fork may have come before this package was imported, so ask the kernel.
    flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    _set(library, "forked", flags & _FORKED_WITHOUT_EXEC)
    _set(library, "chosen", chosen)
    os.register_at_fork(
        before=library.symbols.tvm_reduce_before_fork,
        after_in_child=lambda: _set(library, "forked", 1),
    )
    return library


def launcher(settings: Settings) -> ffi.Library:
    global _launcher
    with store.loading:
        if _launcher is None:
            path = store.library_path(None, {}, settings)
            _launcher = _launcher or _open(path)  # A signal handler may have loaded it meanwhile.
    return _launcher


def runner(settings: Settings) -> Callable[..., None]:
    return launcher(settings).module["run"]


def set_num_threads(n: int) -> None:
    """Use up to `n` threads from now on, in every thread of this process."""
    global _chosen
    if not 0 < operator.index(n) <= MOST_THREADS:
        raise ValueError(f"n must be from 1 to {MOST_THREADS}, not {n}")
    _chosen = operator.index(n)
    if _launcher:
        _set(_launcher, "chosen", _chosen)


def get_num_threads() -> int:
    """The threads that a large call from this thread would use."""
    return int(launcher(current()).symbols.tvm_reduce_threads())


@contextmanager
def alone() -> Iterator[None]:
    """Keep this thread's calls on this thread, as a pool that already fills the cores needs."""
    work_alone = launcher(current()).symbols.tvm_reduce_work_alone
    work_alone(1)
    try:
        yield
    finally:
        work_alone(0)
