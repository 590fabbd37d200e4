"""Load libraries through the C API of TVM's runtime, leaving the process as it was.

Its Python package, `tvm_ffi`, is never imported, as that would import PyTorch.
"""

import ctypes
import os
import signal
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path

_RAW_STRING = 8


class _Any(ctypes.Structure):
    _fields_ = (("kind", ctypes.c_int32), ("padding", ctypes.c_uint32), ("value", ctypes.c_char_p))


class _Bytes(ctypes.Structure):
    _fields_ = (("data", ctypes.c_char_p), ("size", ctypes.c_size_t))


def package_folder() -> Path:
    spec = PathFinder.find_spec("tvm_ffi")
    if not spec or not spec.origin:
        raise RuntimeError("TVM's runtime is missing: pip install apache-tvm-ffi")
    return Path(spec.origin).parent


@cache
def _runtime() -> ctypes.CDLL:
    sigaction, handler = ctypes.CDLL(None).sigaction, ctypes.create_string_buffer(256)
    sigaction(signal.SIGSEGV, None, handler)
    try:
        return ctypes.PyDLL(str(package_folder() / "lib" / "libtvm_ffi.so"), ctypes.RTLD_GLOBAL)
    finally:
        sigaction(signal.SIGSEGV, handler, None)  # Loading it installs a handler of its own.


def version() -> tuple[int, ...]:
    numbers = (ctypes.c_uint32 * 3)()
    _runtime().TVMFFIGetVersion(numbers)
    return tuple(numbers)


def load(path: Path | str) -> ctypes.CDLL:
    """The library's symbols. It stays loaded for good, so that no exit can pull it from a call.

    The GIL is held throughout, so no other thread forks while the loader has its lock.
    """
    runtime, name, loader = _runtime(), b"ffi.ModuleLoadFromFile", ctypes.c_void_p()
    runtime.TVMFFIFunctionGetGlobal(ctypes.byref(_Bytes(name, len(name))), ctypes.byref(loader))
    argument = _Any(_RAW_STRING, 0, os.fsencode(path))
    runtime.TVMFFIFunctionCall(loader, ctypes.byref(argument), 1, ctypes.byref(_Any()))
    return ctypes.CDLL(str(path))  # If TVM has failed, so does this, and with the cause.
