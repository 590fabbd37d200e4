"""The element types that kernels read and write, by NumPy name."""

from typing import Any

import numpy as np

HALVES = ("float16", "bfloat16")
FLOATS = ("float32", "float64", *HALVES)
INTEGERS = ("bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))
ITEMSIZE = {
    name: 1 if name == "bool" else int(name.lstrip("bfloatuin")) // 8 for name in FLOATS + INTEGERS
}
NAMES = ("bool", "", "", "", *INTEGERS[5:], *INTEGERS[1:5], "bfloat16", "float16", *FLOATS[:2])
"""In the order of the planner's codes."""
CODES = {name: code for code, name in enumerate(NAMES) if name}


def stored_as(dtype: str) -> str:
    """The type that TVM sees in memory. Its own bfloat16 conversion loses NaN."""
    return {"bfloat16": "uint16", "bool": "uint8"}.get(dtype, dtype)


def real_type(dtype: str) -> str:
    """The float type in which arithmetic on `dtype` is done."""
    return "float32" if dtype == "float32" or dtype in HALVES else "float64"


def numpy_dtype(dtype: str) -> np.dtype[Any]:
    if dtype == "bfloat16":
        import ml_dtypes  # noqa: F401  (slow to import; it teaches NumPy the name)
    return np.dtype(dtype)


def largest_number(dtype: str) -> float:
    import ml_dtypes

    return float(ml_dtypes.finfo(numpy_dtype(dtype)).max)
