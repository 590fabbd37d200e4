"""Masks and units, which `np.asarray` would drop without a word."""

from inspect import getattr_static
from typing import Any

import numpy as np

_BARE = {bool, int, float, np.ndarray}
_MOST_DIMENSIONS = 64


def _attribute(value: Any, name: str) -> Any:
    """Not through `__getattr__`, by which tables offer their columns and files their labels."""
    return None if getattr_static(value, name, None) is None else getattr(value, name, None)


def _refuse_masked(name: str) -> TypeError:
    return TypeError(
        f"{name} is masked, and this call would lose the mask; give a reduction a numpy.ma array, "
        "or a nan* function the array's filled(nan)"
    )


def _check(value: Any, name: str, depth: int = 0) -> None:
    if isinstance(value, list | tuple):
        kinds = set(map(type, value)) - _BARE
        if depth < _MOST_DIMENSIONS and not all(issubclass(kind, np.generic) for kind in kinds):
            for item in value:
                _check(item, name, depth + 1)
        return
    if isinstance(_attribute(value, "mask"), np.ndarray | np.bool_):
        raise _refuse_masked(name)
    for unit in (_attribute(value, "unit"), _attribute(value, "units")):
        if unit is not None:
            raise TypeError(
                f"{name} has the unit {unit}, which would be lost; pass the bare numbers, "
                "such as its value or magnitude"
            )
    if _attribute(value, "dims") is not None:  # xarray wraps any kind of array.
        _check(_attribute(value, "data"), name, depth + 1)


def bare_array(value: Any, name: str) -> np.ndarray[Any, Any]:
    """`np.asarray(value)`, or a TypeError if that would lose a mask or a unit."""
    if type(value) not in _BARE:
        _check(value, name)
    array = np.asanyarray(value)
    # A netCDF variable turns into a masked array whether or not it has fill values.
    if type(array) is not np.ndarray and np.any(_attribute(array, "mask")):
        raise _refuse_masked(f"{name}[...]")
    return np.asarray(array)
