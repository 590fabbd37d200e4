"""One call of the accessor: which variables the kernels reduce, and which xarray does."""

import math
from collections.abc import Hashable, Iterable, Sequence
from types import EllipsisType
from typing import Any

import xarray as xr

from .operands import Operands, aligned, labelled, lined_up, spanning, with_coords
from .unlabelled import ON_ARRAYS, is_readable, keeping_gaps

Dims = Hashable | Iterable[Hashable] | EllipsisType | None


def _listed(dim: Dims, known: list[Hashable]) -> list[Hashable]:
    if dim is None or dim is ...:
        return known
    dims = list(dim) if isinstance(dim, Iterable) and not isinstance(dim, str) else [dim]
    if unknown := [each for each in dims if each not in known]:
        raise ValueError(f"dimensions {unknown} do not exist; expected some of {known}")
    return dims


class Reduction:
    """`options` are named as xarray's own method names them."""

    def __init__(self, name: str, data: Any, dim: Dims, keep_attrs: bool | None, **options: Any):
        self.name, self.dim, self.keep_attrs = name, dim, keep_attrs
        given = {key: options.pop(key, None) for key in ("where", "weights")}
        operands = {
            key: labelled(each, key, data) for key, each in given.items() if each is not None
        }
        self.data, self.operands = aligned(data, operands) if operands else (data, operands)
        self.options = {key: each for key, each in options.items() if each is not None}
        known = {dim: None for each in (data, *operands.values()) for dim in each.dims}
        self.dims = _listed(dim, list(known))
        self.is_in_xarray = hasattr(xr.DataArray, name)

    def run(self) -> Any:
        data = self.data
        if isinstance(data, xr.Dataset):
            result = self._of_dataset()
        elif self._is_ours(data):
            result = self._of_array(data)
        else:
            return self._by_xarray(self._masked(data, self.operands))
        for operand in self.operands.values():
            result = with_coords(result, operand, data)
        return result

    def _dims_of(self, data: Any) -> list[Hashable]:
        return [dim for dim in data.dims if dim in self.dims]

    def _is_ours(self, array: Any) -> bool:
        has_work = self.operands or self._dims_of(array) or not self.is_in_xarray
        return bool(has_work) and is_readable(array)

    def _of_array(self, array: Any) -> Any:
        array = spanning(array, self.operands)
        arrays = {name: lined_up(each, array.dims) for name, each in self.operands.items()}
        dims, reduce = self._dims_of(array), ON_ARRAYS[self.name]
        if not dims and self.name != "count" and "weights" not in arrays:
            reduce = keeping_gaps(reduce)
        return array.reduce(reduce, dims, keep_attrs=self.keep_attrs, **arrays, **self.options)

    def _of_dataset(self) -> Any:
        """xarray's own method reduces all else, and so decides on coordinates and attributes."""
        rest, variables = self.data, self.data.variables
        names = list(rest.data_vars)
        ours = [name for name in names if self._is_ours(variables[name])]
        for name in (name for name in names if name not in ours):
            rest = self._prepared(rest, name)
        # As coordinates, they are not reduced, but their dimensions still exist.
        rest = rest.set_coords(ours)
        rest = self._by_xarray(rest) if self.is_in_xarray else self._unreduced(rest)
        results = {name: rest.variables[name] for name in rest.data_vars}
        results |= {name: self._of_array(xr.DataArray(variables[name])).variable for name in ours}
        ordered = {name: results[name] for name in names if name in results}
        return rest.drop_vars(names, errors="ignore").assign(ordered)

    def _prepared(self, dataset: Any, name: Hashable) -> Any:
        """With the operands applied to a variable that the kernels cannot read."""
        variable, operands = dataset.variables[name], self.operands
        if variable.dtype.kind not in "biufc":
            # Time bounds do not spread over a map, just because the mask or the weights are one.
            dims = set(variable.dims) if self._dims_of(variable) else None
            operands = {
                key: each for key, each in operands.items() if dims and {*each.dims} <= dims
            }
            if dims and ("weights" in operands or not self.is_in_xarray):
                return dataset.drop_vars([name])
        elif not self.is_in_xarray:
            raise self._refusal()
        return (
            dataset.assign({name: self._masked(dataset[name], operands)}) if operands else dataset
        )

    def _masked(self, array: Any, operands: Operands) -> Any:
        if "weights" in operands or not self.is_in_xarray:
            raise self._refusal()
        return array.where(operands["where"]) if operands else array

    def _refusal(self) -> TypeError:
        call = f"a weighted {self.name}" if "weights" in self.operands else self.name
        return TypeError(f"{call} needs real numbers without units, in NumPy or Dask arrays")

    def _unreduced(self, dataset: Any) -> Any:
        dims = self._dims_of(dataset)
        return dataset.reduce(lambda x, **_: x, dims, keep_attrs=self.keep_attrs)

    def _by_xarray(self, data: Any) -> Any:
        dim = self._dims_of(data) if self.operands else self.dim
        return getattr(data, self.name)(dim, keep_attrs=self.keep_attrs, **self.options)


def indices(name: str, data: Any, dim: Dims, keep_attrs: bool | None, skipna: bool | None) -> Any:
    """For several dimensions, a DataArray gives one index along each."""
    is_several = dim is ... or (isinstance(dim, Sequence) and not isinstance(dim, str))
    if not (is_several and isinstance(data, xr.DataArray) and is_readable(data)):
        return Reduction(name, data, dim, keep_attrs, skipna=skipna).run()
    dims = _listed(dim, list(data.dims))
    # Of equal elements, the first in the order of `dims` wins.
    flat = Reduction(name, data.transpose(..., *dims), dims, keep_attrs, skipna=skipna).run()
    sizes = [data.sizes[each] for each in dims]
    return {
        each: flat.copy(deep=False, data=flat.data // math.prod(sizes[i + 1 :]) % sizes[i])
        for i, each in enumerate(dims)
    }
