"""The kernels that this process has loaded."""

import ctypes
from collections.abc import Callable
from pathlib import Path

from ..kernel import Decisions, Kernel
from . import ffi, store, threads
from .names import library_name
from .settings import Settings

_loaded: dict[tuple[str, str], Callable[..., None]] = {}


def _open(path: Path, name: str, launcher: ffi.Library) -> Callable[..., None]:
    library = ffi.load(path)
    slot = ctypes.c_void_p.in_dll(library.symbols, "__TVMBackendParallelLaunch")
    slot.value = ctypes.cast(launcher.symbols.tvm_reduce_launch, ctypes.c_void_p).value
    return library.module[name]


def kernel(kernel: Kernel, decisions: Decisions, settings: Settings) -> Callable[..., None]:
    """The kernel's function, from the bundle or the store; built first if neither has it."""
    key = (settings.cpu.name, library_name(kernel, decisions))
    # Loading a file again would reset its launch slot under a running call.
    with store.loading:
        if key not in _loaded:
            path = store.library_path(kernel, decisions, settings)
            launcher = threads.launcher(settings)
            # A signal handler may have loaded it during those builds.
            _loaded[key] = _loaded.get(key) or _open(path, kernel.name, launcher)
        return _loaded[key]
