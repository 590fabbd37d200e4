"""Turn what users pass into arrays that the call path reads, or refuse it."""

from typing import Any

import numpy as np

from ..dtypes import ITEMSIZE
from .adapters import adapter_for
from .meaning import bare_array

Array = np.ndarray[Any, Any]
_DLPACK_CPU = 1


def _is_elsewhere(value: Any) -> bool:
    foreign = not isinstance(value, np.ndarray) and hasattr(value, "__dlpack_device__")
    return foreign and value.__dlpack_device__()[0] != _DLPACK_CPU


def dtype_name(dtype: Any) -> str:
    """Of a tensor's dtype, or of anything that NumPy takes as one."""
    if type(dtype).__module__ == "torch":
        return str(dtype).rpartition(".")[2]
    return dtype if isinstance(dtype, str) and dtype in ITEMSIZE else np.dtype(dtype).name


def dtype_of(array: Any) -> str:
    return dtype_name(array.dtype)


def plain(value: Any, name: str, is_written: bool = False) -> Any:
    """`value` as a NumPy array or a tensor, sharing its memory if it can, or if it `is_written`."""
    adapter = adapter_for(value)
    if adapter is not None:
        value = adapter.plain(value, name, is_written)
    elif is_written and not isinstance(value, np.ndarray):
        raise TypeError(f"{name} must be a NumPy array or a tensor, not {type(value).__name__}")
    elif _is_elsewhere(value):
        raise ValueError(f"{name} is not in CPU memory")
    elif hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
        value = np.from_dlpack(value)
    else:
        value = bare_array(value, name)
        if is_written and not value.flags.writeable:
            raise ValueError(f"{name} is read-only")
    if (dtype := dtype_of(value)) not in ITEMSIZE:
        raise TypeError(f"{name} has dtype {dtype}; it must be real floats, integers or bool")
    return value
