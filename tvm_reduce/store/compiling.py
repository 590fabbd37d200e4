"""What a worker does to build a library."""

import gc
from functools import lru_cache
from pathlib import Path

import tvm

from ..codegen.library import compile_function, link, object_code
from ..cpu import Cpu
from ..kernel import Copy, Decisions, Kernel
from ..schedules.patterns import scheduled
from .files import is_intact, unsealed
from .names import TVM_VERSION, kernel_symbol, library_name, object_name, twins_of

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
    path: Path, kernel: Kernel | Copy, decided: tuple[tuple[str, int], ...], cpu: Cpu
) -> bytes:
    """The library or the object, as the name says. The store may have the code in another file."""
    decisions = dict(decided)
    _check_name(path.name, kernel, decisions)
    stored = path.with_name(object_name(kernel, decisions))
    if path != stored:
        if is_intact(stored):
            return link(stored.read_bytes(), cpu)
        if twin := next(filter(is_intact, twins_of(path)), None):
            return unsealed(twin.read_bytes())
    function, symbol = scheduled(kernel, decisions, cpu), kernel_symbol(kernel, decisions)
    code = object_code(compile_function(function.with_attr("global_symbol", symbol), cpu))
    return code if path == stored else link(code, cpu)
