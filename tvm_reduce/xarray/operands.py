"""`where` and `weights`, lined up with the data by name, through views."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from .unlabelled import is_lazy, per_block

Operands = Mapping[str, Any]
"""The DataArrays `where` and `weights`, as far as they are given."""


def _checked_weights(weights: Any) -> Any:
    if weights.dtype.kind not in "biu" and weights.size and np.isnan(weights.min()):
        raise ValueError("weights cannot contain missing values; weights.fillna(0) replaces them")
    return weights


def labelled(operand: Any, name: str, data: Any) -> Any:
    """As a DataArray. A bare array lines up with the last dimensions, as in NumPy."""
    if isinstance(operand, xr.Variable):
        operand = xr.DataArray(operand)
    elif not isinstance(operand, xr.DataArray):
        if isinstance(operand, xr.Dataset) or np.ndim(operand) > getattr(data, "ndim", 0):
            raise TypeError(f"{name} must be a DataArray here, to be lined up by name")
        dims = tuple(data.dims)[len(data.dims) - np.ndim(operand) :]
        operand = xr.DataArray(operand, dims=dims).squeeze()
    if name == "weights":
        checked = per_block(_checked_weights, operand.data, dtype=operand.dtype)
        return operand.copy(deep=False, data=checked)
    return operand


def _sliced_to(data: Any, operand: Any) -> Any:
    """`align` would copy the region that the operand covers. A slice of it is a view."""
    for dim in operand.xindexes.keys() & data.xindexes.keys() & set(operand.dims):
        own, other = data.get_index(dim), operand.get_index(dim)
        if not own.equals(other) and (shared := np.flatnonzero(own.isin(other))).size:
            data = data.isel({dim: slice(shared[0], shared[-1] + 1)})
    return data


def aligned(data: Any, operands: Operands) -> tuple[Any, Operands]:
    """Cut to the labels that all share."""
    join = "exact" if xr.get_options()["arithmetic_join"] == "exact" else "inner"
    for operand in operands.values():
        # A dimension of the operand takes the place of a scalar coordinate of its name.
        if stale := [dim for dim in operand.dims if dim not in data.dims and dim in data.coords]:
            data = data.drop_vars(stale)
        data = _sliced_to(data, operand) if join == "inner" else data
    data, *aligned = xr.align(data, *operands.values(), join=join, copy=False)
    return data, dict(zip(operands, aligned))


def lined_up(operand: Any, dims: tuple[Hashable, ...]) -> Any:
    """A view that broadcasts against an array with `dims`."""
    order = [operand.dims.index(dim) for dim in dims if dim in operand.dims]
    key = tuple(slice(None) if dim in operand.dims else None for dim in dims)
    return operand.data.transpose(order)[key] if order else operand.data


def spanning(array: Any, operands: Operands) -> Any:
    """A view of `array` with the operands' dimensions too. It is lazy if one of them is."""
    for operand in operands.values():
        if is_lazy(operand.data) and not is_lazy(array.data):
            chunks = {dim: operand.chunksizes.get(dim, "auto") for dim in array.dims}
            array = array.copy(deep=False, data=array.variable.chunk(chunks).data)
    sizes = {dim: size for each in operands.values() for dim, size in each.sizes.items()}
    lacking = {dim: size for dim, size in sizes.items() if dim not in array.dims}
    axes = list(range(array.ndim, array.ndim + len(lacking)))
    return array.expand_dims(lacking, axes) if lacking else array


def with_coords(result: Any, operand: Any, data: Any) -> Any:
    """Add the operand's own coordinates that still fit."""
    fitting = {
        name: each
        for name, each in operand.coords.variables.items()
        if name not in data.coords and name not in data.dims and {*each.dims} <= {*result.dims}
    }
    return result.assign_coords(fitting) if fitting else result
