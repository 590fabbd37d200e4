"""Describe ops to the compiled call path, and load the kernels that its plans name."""

import ctypes
import hashlib
import os
import threading
from functools import cache
from pathlib import Path
from typing import Any

from ..dtypes import CODES, NAMES
from ..kernel import Copy, Decisions, Kernel, identifier
from ..ops.declare import Op
from ..ops.stages import Stage
from ..store import ffi, settings
from ..store.libraries import CannotBuild, library_path
from ..store.names import digest, kernel_symbol, library_name
from ..store.settings import Settings
from . import compiled, threads
from .descriptions import Description, Prebuilt

UNAVAILABLE = 1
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


def copy_variant(copy: Copy) -> int:
    """Its place in the planner's table."""
    return (CODES[copy.source] + len(NAMES) * copy.swaps) * len(NAMES) + CODES[copy.target]


def routine_symbol(stage: Stage, call: str) -> str:
    """In an exported library."""
    words = ("tvm_reduce_routine", stage.op.name, stage.part, stage.dtype, call and digest(call))
    return identifier(words)


@cache
def _open_exported(path: Path, checksum: int) -> ctypes.CDLL:
    # The loader knows a file by its name first, so one that was built again needs a new spelling.
    spelling = "./" * _open_exported.cache_info().currsize
    symbols = ffi.load(f"{path.parent}/{spelling}{path.name}")
    # It then follows this process's thread settings, rather than its own.
    count = ctypes.c_void_p.in_dll(symbols, "tvm_reduce_thread_count")
    count.value = _address(threads.launcher().tvm_reduce_threads)
    return symbols


def _prebuilt(own: Settings | None, stage: Stage, call: str, comes_first: bool) -> Prebuilt | None:
    if not (own and own.bundle and own.bundle.library):
        return None
    with _loading:
        symbols = _open_exported(own.bundle.library, own.bundle.checksum)
    routine = getattr(symbols, routine_symbol(stage, call), None)
    if routine is None:
        return _prebuilt(own, stage, "", comes_first) if call else None
    return Prebuilt(_address(symbols.tvm_reduce_run), _address(routine), comes_first)


def call_name(description: Description, layout: tuple[Any, ...]) -> str:
    """Names a call in tuning logs. It covers all that a compiled-in shape depends on."""
    (shape, axes, strides, has_out), (op, dtype, _) = layout, description.stage
    details = repr((axes, list(strides), has_out, description.settings.limits.cores))
    digest = hashlib.sha256(details.encode()).hexdigest()[:8]
    return f"{op.name} {dtype} {'x'.join(map(str, shape)) or 'scalar'} {digest}"


class Loader:
    def __init__(self, own: Settings) -> None:
        self.settings = own
        self._prebuilt = own if own.bundle else own.installed

    def describe(self, op: Op, dtype: int) -> tuple[Description, frozenset[tuple[int, ...]]]:
        return self.describe_stage(Stage(op.on(NAMES[dtype]), NAMES[dtype]), "")

    def describe_stage(
        self, stage: Stage, call: str
    ) -> tuple[Description, frozenset[tuple[int, ...]]]:
        """With the shapes of its tuned calls. The user's own tuned kernels come first."""
        is_own = not self.settings.bundle and self.settings.user_has_tuned(stage, call)
        prebuilt = _prebuilt(self._prebuilt, stage, call, comes_first=not is_own)
        decider = self._prebuilt if prebuilt and self._prebuilt and not is_own else self.settings
        calls = () if call else self._tuned_calls(stage)
        sizes = (each.split()[2].split("x") for each in calls)
        shapes = frozenset(tuple(int(size) for size in each if size.isdecimal()) for each in sizes)
        return Description(stage, decider, call, prebuilt), shapes

    def _tuned_calls(self, stage: Stage) -> list[str]:
        sources = filter(None, (self.settings, self._prebuilt))
        return [call for source in sources for call in source.tuned_calls(stage)]

    def tuned_call(self, description: Description, layout: tuple[Any, ...]) -> str:
        name = call_name(description, layout)
        return name if name in self._tuned_calls(description.stage) else ""

    def launcher(self) -> tuple[int, int]:
        symbols = threads.launcher()
        return _address(symbols.tvm_reduce_want_threads), _address(symbols.tvm_reduce_launch)

    def load(self, description: Description, number: int | None, variant: int, fixed: bytes) -> int:
        """The kernel's address, from the store; built first if that lacks it."""
        kernel, decisions = kernel_named(description, number, variant, fixed)
        key = (self.settings.cpu.name, library_name(kernel, decisions))
        # Loading a file again would reset its launch slot under a running call.
        with _loading:
            if key not in _loaded:
                try:
                    path = library_path(kernel, decisions, self.settings)
                except CannotBuild, OSError:
                    if description.prebuilt:
                        return UNAVAILABLE
                    raise
                if key not in _loaded:  # A signal handler may have loaded it during the build.
                    symbols = ffi.load(path)
                    slot = ctypes.c_void_p.in_dll(symbols, "__TVMBackendParallelLaunch")
                    slot.value = self.launcher()[1]
                    _loaded[key] = _address(
                        symbols[f"__tvm_ffi_{kernel_symbol(kernel, decisions)}"]
                    )
            return _loaded[key]


compiled.load_with(lambda: Loader(settings.current()))
settings.on_change.append(lambda: compiled.use(None))
