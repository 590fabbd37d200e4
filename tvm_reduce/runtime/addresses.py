"""Where a NumPy array's data starts."""

import ctypes
from typing import Any

_DATA_FIELD = object.__basicsize__
_pointer_at = ctypes.c_int64.from_address


def array_address(array: Any) -> int:
    """`PyArray_DATA`: the first field of an ndarray, and part of NumPy's stable ABI.

    `array.ctypes.data` and DLPack each cost more than a whole call on a small array, and
    DLPack refuses bfloat16.
    """
    return _pointer_at(id(array) + _DATA_FIELD).value
