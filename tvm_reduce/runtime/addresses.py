"""Where a NumPy array's data starts.

This is `PyArray_DATA`: the first field of an ndarray, and part of NumPy's stable ABI.
`array.ctypes.data` and DLPack each cost more than a whole call on a small array, and DLPack
refuses bfloat16.
"""

import ctypes
from typing import Any

_WORD = ctypes.c_int64 * 2**54
FIRST_FIELDS = memoryview(_WORD.from_address(object.__basicsize__)).cast("B").cast("q").toreadonly()
"""Entry `id(obj) >> 3` is the word that follows the header of `obj`."""
ADDRESS = "FIRST_FIELDS[id({}) >> 3]"
"""`array_address`, for a `Listing`."""


def array_address(array: Any) -> int:
    return FIRST_FIELDS[id(array) >> 3]
