"""The kernels that this process has loaded."""

import ctypes
from collections.abc import Callable
from pathlib import Path

from ..kernel import Decisions, Kernel
from . import ffi, store, threads
from .names import library_name
from .settings import Settings

_loaded: dict[tuple[str, str], Callable[..., None]] = {}


def open_kernel(path: Path, name: str, settings: Settings) -> Callable[..., None]:
    launch = threads.launcher(settings).symbols.tvm_reduce_launch
    library = ffi.load(path)
    slot = ctypes.c_void_p.in_dll(library.symbols, "__TVMBackendParallelLaunch")
    slot.value = ctypes.cast(launch, ctypes.c_void_p).value
    return library.module[name]


def kernel(kernel: Kernel, decisions: Decisions, settings: Settings) -> Callable[..., None]:
    """The kernel's function, from the bundle or the store; built first if neither has it."""
    key = (settings.cpu.name, library_name(kernel, decisions))
    # Loading a file again would reset its launch slot under a running call.
    with store.loading:
        if key not in _loaded:
            _loaded[key] = open_kernel(
                store.library_path(kernel, decisions, settings), kernel.name, settings
            )
        return _loaded[key]
