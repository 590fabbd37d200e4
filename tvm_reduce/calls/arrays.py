"""The kinds of array that users pass, and what is refused."""

import sys
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..dtypes import ITEMSIZE
from ..planning.pieces import Array
from ..runtime.addresses import ADDRESS
from .meaning import bare_array

_DLPACK_CPU = 1
Layout = tuple[Hashable, ...]
"""All about an array that a plan depends on."""
UNUSUAL: Layout = ("unusual",)
"""Stands for an array that has to be looked at again in every call."""


class Kind(NamedTuple):
    """What the call path needs from a type of array."""

    layout: Callable[[Any], Layout]
    is_watched: Callable[[], bool]  # whether calls are being traced, so that none is usual
    address: str  # an expression for a `Listing`, with a gap for the array
    view: Callable[[Any], Array]
    allocator: Callable[[Array], Callable[[], Any]]  # for results like a template
    before_writing: Callable[[Any, str], None]


def _numpy_allocator(template: Array) -> Callable[[], Array]:
    if template.flags.c_contiguous:
        return partial(np.empty, template.shape, template.dtype)
    return partial[Array](np.ndarray, template.shape, template.dtype, None, 0, template.strides)


def _check_writable(array: Array, name: str) -> None:
    if not array.flags.writeable:
        raise ValueError(f"{name} is read-only")


NUMPY = Kind(
    lambda array: (array.dtype, array.shape, array.strides),
    lambda: False,
    ADDRESS,
    lambda array: array,
    _numpy_allocator,
    _check_writable,
)
KINDS: dict[type, Kind] = {np.ndarray: NUMPY}


def _is_instance(value: Any, module: str, name: str) -> bool:
    """Without importing `module`, which another thread may be halfway through importing."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_tensor(value: Any) -> bool:
    return _is_instance(value, "torch", "Tensor")


def is_traced(torch: Any) -> bool:
    """Whether `torch.compile`, `torch.jit.trace` or `make_fx` is building a graph."""
    if torch.compiler.is_compiling() or torch._C._is_tracing():
        return True
    return torch._C._len_torch_dispatch_stack() and bool(
        torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
    )


def is_recorded(array: Any) -> bool:
    """Whether PyTorch has to know of a call on `array`: for a gradient, or to compile it."""
    if not is_tensor(array):
        return False
    torch = sys.modules["torch"]
    return is_traced(torch) or (array.requires_grad and torch.is_grad_enabled())


def is_lazy(value: Any) -> bool:
    return _is_instance(value, "dask.array", "Array")


def _is_elsewhere(value: Any) -> bool:
    foreign = not isinstance(value, np.ndarray) and hasattr(value, "__dlpack_device__")
    return foreign and value.__dlpack_device__()[0] != _DLPACK_CPU


def plain(value: Any, name: str) -> Any:
    """`value` as a NumPy array or a tensor whose type is in KINDS, sharing its memory if it can."""
    if is_tensor(value):
        from .tensors import plain_tensor

        value = plain_tensor(value, name)
    elif is_lazy(value):
        raise TypeError(f"{name} is a Dask array, which this call would have to compute whole")
    elif _is_elsewhere(value):
        raise ValueError(f"{name} is not in CPU memory")
    elif hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
        value = np.from_dlpack(value)
    else:
        value = bare_array(value, name)
    if (dtype := dtype_of(value)) not in ITEMSIZE:
        raise TypeError(f"{name} has dtype {dtype}; it must be real floats, integers or bool")
    return value


def dtype_of(array: Any) -> str:
    return (
        array.dtype.name
        if isinstance(array, np.ndarray)
        else str(array.dtype).removeprefix("torch.")
    )


def view_of(array: Any) -> Array:
    return KINDS[type(array)].view(array)


def destination(value: Any, name: str) -> Any:
    """`plain`, for an array that will be written: no copy may stand in for it."""
    if not isinstance(value, np.ndarray) and not is_tensor(value):
        raise TypeError(f"{name} must be a NumPy array or a tensor, not {type(value).__name__}")
    array = plain(value, name)
    if is_tensor(value) and value.is_neg():
        raise ValueError(f"{name} is a lazily negated tensor, and cannot be written")
    view = view_of(array)
    if view.size and any(size > 1 and not stride for size, stride in zip(view.shape, view.strides)):
        raise ValueError(f"{name} is broadcast, so its elements share memory")
    KINDS[type(array)].before_writing(array, name)
    return array
