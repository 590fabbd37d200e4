"""Importing this adds the accessor `tr` to DataArray and Dataset: `data.tr.mean("time")`."""

from typing import Any

import xarray as xr

from .reduction import Dims, Reduction, indices


@xr.register_dataarray_accessor("tr")
@xr.register_dataset_accessor("tr")
class Accessor:
    """Reductions with the arguments of xarray's own, and with `where` and `weights` by name."""

    def __init__(self, data: Any) -> None:
        self._data = data

    def sum(
        self,
        dim: Dims = None,
        *,
        skipna: bool | None = None,
        min_count: int | None = None,
        where: Any = None,
        weights: Any = None,
        keep_attrs: bool | None = None,
    ) -> Any:
        """The sum; NaN where fewer than `min_count` elements are left."""
        return Reduction(
            "sum",
            self._data,
            dim,
            keep_attrs,
            skipna=skipna,
            min_count=min_count,
            where=where,
            weights=weights,
        ).run()

    def prod(
        self,
        dim: Dims = None,
        *,
        skipna: bool | None = None,
        min_count: int | None = None,
        where: Any = None,
        keep_attrs: bool | None = None,
    ) -> Any:
        """The product; NaN where fewer than `min_count` elements are left."""
        return Reduction(
            "prod", self._data, dim, keep_attrs, skipna=skipna, min_count=min_count, where=where
        ).run()

    def mean(
        self,
        dim: Dims = None,
        *,
        skipna: bool | None = None,
        where: Any = None,
        weights: Any = None,
        keep_attrs: bool | None = None,
    ) -> Any:
        """The mean; NaN where nothing is left."""
        return Reduction(
            "mean", self._data, dim, keep_attrs, skipna=skipna, where=where, weights=weights
        ).run()

    def var(
        self,
        dim: Dims = None,
        *,
        skipna: bool | None = None,
        ddof: float = 0,
        where: Any = None,
        weights: Any = None,
        keep_attrs: bool | None = None,
    ) -> Any:
        """The variance. It divides by the count, or the sum of the weights, less `ddof`."""
        return Reduction(
            "var",
            self._data,
            dim,
            keep_attrs,
            skipna=skipna,
            ddof=ddof,
            where=where,
            weights=weights,
        ).run()

    def std(
        self,
        dim: Dims = None,
        *,
        skipna: bool | None = None,
        ddof: float = 0,
        where: Any = None,
        weights: Any = None,
        keep_attrs: bool | None = None,
    ) -> Any:
        """The square root of `var`."""
        return Reduction(
            "std",
            self._data,
            dim,
            keep_attrs,
            skipna=skipna,
            ddof=ddof,
            where=where,
            weights=weights,
        ).run()

    def max(
        self,
        dim: Dims = None,
        *,
        skipna: bool | None = None,
        where: Any = None,
        keep_attrs: bool | None = None,
    ) -> Any:
        """The largest element; NaN where nothing is left."""
        return Reduction("max", self._data, dim, keep_attrs, skipna=skipna, where=where).run()

    def min(
        self,
        dim: Dims = None,
        *,
        skipna: bool | None = None,
        where: Any = None,
        keep_attrs: bool | None = None,
    ) -> Any:
        """The smallest element; NaN where nothing is left."""
        return Reduction("min", self._data, dim, keep_attrs, skipna=skipna, where=where).run()

    def argmax(
        self, dim: Dims = None, *, skipna: bool | None = None, keep_attrs: bool | None = None
    ) -> Any:
        """The index of the first maximum, or a dict of indices for a list of dimensions."""
        return indices("argmax", self._data, dim, keep_attrs, skipna)

    def argmin(
        self, dim: Dims = None, *, skipna: bool | None = None, keep_attrs: bool | None = None
    ) -> Any:
        """The index of the first minimum, or a dict of indices for a list of dimensions."""
        return indices("argmin", self._data, dim, keep_attrs, skipna)

    def count(self, dim: Dims = None, *, where: Any = None, keep_attrs: bool | None = None) -> Any:
        """The number of elements that are not missing."""
        return Reduction("count", self._data, dim, keep_attrs, where=where).run()

    def logsumexp(
        self,
        dim: Dims = None,
        *,
        skipna: bool | None = None,
        where: Any = None,
        weights: Any = None,
        keep_attrs: bool | None = None,
    ) -> Any:
        """`log(sum(weights * exp(x)))`, without overflow."""
        return Reduction(
            "logsumexp", self._data, dim, keep_attrs, skipna=skipna, where=where, weights=weights
        ).run()

    def vector_norm(
        self,
        dim: Dims = None,
        *,
        ord: float = 2,
        skipna: bool | None = None,
        where: Any = None,
        keep_attrs: bool | None = None,
    ) -> Any:
        """`sum(abs(x)**ord)**(1/ord)`, for any real order."""
        return Reduction(
            "vector_norm", self._data, dim, keep_attrs, ord=ord, skipna=skipna, where=where
        ).run()
