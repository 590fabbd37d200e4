"""Registering the replacements with PyTorch's dispatcher, and taking them out again."""

import os
import threading
import warnings
from collections import deque
from functools import partial
from typing import Any

import torch
from torch.library import Library, get_kernel

from . import rms_routing
from .replacements import REPLACEMENTS, Kernel, choosing

_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_library: Library | None = None
# Another thread may have entered a kernel, and wait for the GIL, when that kernel is taken out.
# PyTorch would free it under that thread, unless there is another handle to it.
_recent_kernels: deque[list[Any]] = deque(maxlen=256)
_switching = threading.RLock()
os.register_at_fork(
    before=_switching.acquire, after_in_parent=_switching.release, after_in_child=_switching.release
)


def _register() -> Library:
    library, kernels = Library("aten", "IMPL"), []

    def replace(name: str, kernel: Kernel, key: str, with_keyset: bool = False) -> None:
        library.impl(name, kernel, key, with_keyset=with_keyset)
        kernels.append(get_kernel(f"aten::{name}", key))

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        rms_routing.register_backward()
        for name in REPLACEMENTS.keys() - {rms_routing.FORWARD, rms_routing.BACKWARD}:
            stock = partial(get_kernel(f"aten::{name}", "CPU").call_boxed, _CPU)
            replace(name, choosing(REPLACEMENTS[name], stock), "CPU")
        for key, kernel in rms_routing.forward_kernels().items():
            replace(rms_routing.FORWARD, kernel, key, with_keyset=True)
    _recent_kernels.append(kernels)
    return library


def _forget_routes() -> None:
    """The dispatcher that tracers use remembers under which key it found each kernel."""
    for name in REPLACEMENTS:
        packet, _, overload = name.partition(".")
        getattr(getattr(torch.ops.aten, packet), overload or "default")._dispatch_cache.clear()


class Switch:
    """Sets the state at once. As a context manager, it restores the one before on leaving."""

    def __init__(self, is_on: bool) -> None:
        global _library
        with _switching:
            self._was_on = _library is not None
            if is_on == self._was_on:
                return
            if _library is None:
                _library = _register()
            else:
                _library._destroy()
                _library = None
            _forget_routes()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        Switch(self._was_on)


def enable() -> Switch:
    """Run PyTorch's own CPU reductions, softmaxes and norms on our kernels, in every thread.

    A call that these do not take, or would not speed up, still runs PyTorch's kernel.
    `with enable():` restores the state before when its block ends.
    """
    return Switch(True)


def disable() -> Switch:
    """Undo `enable`. `with disable():` does so only for its block."""
    return Switch(False)
