"""Describe ops to the compiled call path, and load the kernels that its plans name."""

import ctypes
import hashlib
import os
import threading
from functools import lru_cache
from typing import Any

from ..dtypes import NAMES
from ..kernel import Copy, Decisions, Kernel
from ..ops.declare import Op
from ..ops.stages import Stage
from ..store import ffi, settings
from ..store.libraries import library_path
from ..store.names import library_name
from ..store.settings import Settings
from . import compiled, threads
from .descriptions import Description

_loaded: dict[tuple[str, str], int] = {}
_loading = threading.RLock()
# A fork waits for a load. The child would get its locks and pipes, but not its thread.
os.register_at_fork(
    before=_loading.acquire, after_in_parent=_loading.release, after_in_child=_loading.release
)


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def kernel_named(
    description: Description, number: int | None, variant: int, fixed: bytes
) -> tuple[Kernel | Copy, Decisions]:
    """The kernel of a launch. Without a stage's number, it is a copy."""
    if number is not None:
        return description.kernel(number, variant, memoryview(fixed).cast("q").tolist())
    source, target = divmod(variant, len(NAMES))
    return Copy(NAMES[source % len(NAMES)], NAMES[target], source >= len(NAMES)), {}


def call_name(description: Description, layout: tuple[Any, ...]) -> str:
    """Names a call in tuning logs. It covers all that a compiled-in shape depends on."""
    (shape, axes, strides, has_out), (op, dtype, _) = layout, description.stage
    details = repr((axes, list(strides), has_out, description.settings.limits.cores))
    digest = hashlib.sha256(details.encode()).hexdigest()[:8]
    return f"{op.name} {dtype} {'x'.join(map(str, shape)) or 'scalar'} {digest}"


class Loader:
    def __init__(self, own: Settings) -> None:
        self.settings = own
        self.tuned_call = lru_cache(maxsize=1024)(self._tuned_call)

    def describe(self, op: Op, dtype: int) -> Description:
        return self.describe_stage(Stage(op.on(NAMES[dtype]), NAMES[dtype]), "")

    def describe_stage(self, stage: Stage, call: str) -> Description:
        return Description(stage, self.settings, call)

    def _tuned_call(self, description: Description, layout: tuple[Any, ...]) -> str:
        name = call_name(description, layout)
        return name if self.settings.has_tuned(name) else ""

    def launcher(self) -> tuple[int, int]:
        symbols = threads.launcher()
        return _address(symbols.tvm_reduce_want_threads), _address(symbols.tvm_reduce_launch)

    def load(self, description: Description, number: int | None, variant: int, fixed: bytes) -> int:
        """The kernel's address, from the bundle or the store; built first if neither has it."""
        kernel, decisions = kernel_named(description, number, variant, fixed)
        key = (self.settings.cpu.name, library_name(kernel, decisions))
        # Loading a file again would reset its launch slot under a running call.
        with _loading:
            if key not in _loaded:
                path = library_path(kernel, decisions, self.settings)
                if key not in _loaded:  # A signal handler may have loaded it during the build.
                    symbols = ffi.load(path)
                    slot = ctypes.c_void_p.in_dll(symbols, "__TVMBackendParallelLaunch")
                    slot.value = self.launcher()[1]
                    _loaded[key] = _address(symbols[f"__tvm_ffi_{kernel.name}"])
            return _loaded[key]


compiled.load_with(lambda: Loader(settings.current()))
settings.on_change.append(lambda: compiled.use(None))
