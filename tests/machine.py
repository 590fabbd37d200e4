"""Makes the planner believe in another machine. Only this part of the properties looks inside."""

import copy
import ctypes
import random
import subprocess
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from numpy._core._multiarray_umath import _ARRAY_API
from views import MARKER

from tvm_reduce.kernel import PLANNER
from tvm_reduce.runtime import compiled
from tvm_reduce.schedules.space import defaults, space
from tvm_reduce.store import settings
from tvm_reduce.torch import tensors

_SET_HANDLER = 304  # PyDataMem_SetHandler's place in NumPy's C API.
_CAPSULE_NAME = b"mem_handler"


def _python_function(name, result, *arguments):
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


@cache
def _numpy_allocators():
    """The function that swaps NumPy's allocator for another, and the one that marks."""
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("marking.c"), f"{folder}/marking.so"
        subprocess.run(
            ["cc", "-shared", "-fPIC", f"-DMARKER={MARKER}", source, "-o", library], check=True
        )
        handler = ctypes.addressof(ctypes.c_char.in_dll(ctypes.CDLL(library), "handler"))
    address, text, anything = ctypes.c_void_p, ctypes.c_char_p, ctypes.py_object
    table = _python_function("PyCapsule_GetPointer", ctypes.POINTER(address), anything, text)(
        _ARRAY_API, None
    )
    capsule = _python_function("PyCapsule_New", anything, address, text, address)
    return ctypes.PYFUNCTYPE(anything, anything)(table[_SET_HANDLER]), capsule(
        handler, _CAPSULE_NAME, None
    )


def _marked_tensor(*layout):
    tensor = tensors.FUNCTIONS["allocate"](*layout)
    tensor.untyped_storage().fill_(MARKER)
    return tensor


def _allocate_tensors(**functions):
    own = compiled.Tensors(tensors.PLAIN_TYPES, tensors.DTYPES, **tensors.FUNCTIONS | functions)
    compiled.read_tensors_with(own)


def shrunk(limits, cores, shrink):
    own = limits._make(max(2, limit // shrink) for limit in limits)
    # Arrays are a million times smaller than the longest span, so that must shrink further.
    return own._replace(cores=cores, longest_span=max(1000, limits.longest_span // shrink**3))


def _drawn(task, seed):
    """An even seed leaves the kernels alone, since each new one takes time to build."""
    rng = random.Random(f"{task} {seed}")
    drawn = {name: rng.choice(candidates) for name, candidates in space(task).items()}
    return settings.Choice(
        drawn if seed % 2 or task.pattern == PLANNER else defaults(task), "user", False
    )


@contextmanager
def _changed_settings(**changes):
    real = settings.current()
    pretended = copy.copy(real)
    vars(pretended).update(changes)
    settings.use(pretended)
    try:
        yield
    finally:
        settings.use(real)


def planning_for(cores, shrink=1, tuned_by=None):
    """Plan for `cores` cores, with size limits divided by `shrink`, which is at most 1024.

    With the seed `tuned_by`, every decision is drawn, as any may win a tune.
    """
    drawn = {} if tuned_by is None else {"choice": lambda task, call="": _drawn(task, tuned_by)}
    return _changed_settings(limits=shrunk(settings.current().limits, cores, shrink), **drawn)


def deciding(**wanted):
    """The defaults, but for these decisions wherever a task has such a candidate."""

    def choice(task, call=""):
        own = {name: value for name, value in wanted.items() if value in space(task).get(name, ())}
        return settings.Choice({**defaults(task), **own}, "user", False)

    return _changed_settings(choice=choice)


@contextmanager
def pretending(cores, shrink, tuned_by=None):
    """`planning_for`, with results that start filled with the marker, so an unwritten one shows."""
    swap_allocator, marking = _numpy_allocators()
    usual = swap_allocator(marking)
    _allocate_tensors(allocate=_marked_tensor, allocate_large=_marked_tensor)
    try:
        with planning_for(cores, shrink, tuned_by):
            yield
    finally:
        swap_allocator(usual)
        _allocate_tensors()
