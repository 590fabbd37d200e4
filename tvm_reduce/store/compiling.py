"""What a worker does to build a library."""

import gc
from functools import lru_cache

import tvm

from ..codegen.library import compile_function, link, object_code
from ..cpu import Cpu
from ..kernel import Copy, Decisions, Kernel
from ..schedules.patterns import scheduled
from .names import TVM_VERSION, kernel_symbol, library_name, object_name

gc.freeze()  # Else each full collection walks all of TVM's modules.


def _check_name(name: str, kernel: Kernel | Copy, decisions: Decisions) -> None:
    """Other code than the caller expects would stay in the store under the caller's name."""
    if tvm.__version__ != TVM_VERSION:
        raise RuntimeError(
            f"tvm_reduce needs apache-tvm=={TVM_VERSION}, but {tvm.__version__} is installed"
        )
    if name not in (library_name(kernel, decisions), object_name(kernel, decisions)):
        raise RuntimeError("tvm_reduce has changed on disk since it was imported; restart Python")


# A timer's signal handler may ask for the same library many times before the first is built.
@lru_cache(maxsize=16)
def build(
    name: str, kernel: Kernel | Copy, decided: tuple[tuple[str, int], ...], cpu: Cpu
) -> bytes:
    """The library or the object, as `name` says."""
    decisions = dict(decided)
    _check_name(name, kernel, decisions)
    function = scheduled(kernel, decisions, cpu)
    if name == library_name(kernel, decisions):
        return link(object_code(compile_function(function, cpu)))
    symbol = kernel_symbol(kernel, decisions)
    return object_code(compile_function(function.with_attr("global_symbol", symbol), cpu))
