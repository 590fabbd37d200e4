"""The reductions on bare arrays, with xarray's rules for gaps and for slices with nothing left."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..api import functions as tr
from ..dtypes import FLOATS, ITEMSIZE


def is_readable(array: Any) -> bool:
    """Whether it has real numbers in NumPy or Dask arrays, and so no units, for one."""
    if array.dtype.name not in ITEMSIZE or not isinstance(array.dtype, np.dtype):
        return False
    return type(getattr(array.data, "_meta", array.data)) is np.ndarray


def is_lazy(array: Any) -> bool:
    return hasattr(array, "__dask_graph__")


def _is_float(array: Any) -> bool:
    return array.dtype.name in FLOATS


def per_block(function: Callable[..., Any], first: Any, *others: Any, dtype: Any) -> Any:
    if is_lazy(first):
        return first.map_blocks(function, *others, dtype=dtype)
    return function(first, *others)


def _skips(x: Any, skipna: bool | None) -> bool:
    return (skipna is None or bool(skipna)) and _is_float(x)


def _choosing(plain: Callable[..., Any], skipping: Callable[..., Any]) -> Callable[..., Any]:
    def reduce(x: Any, axis: Any, skipna: bool | None = None, **options: Any) -> Any:
        return (skipping if _skips(x, skipna) else plain)(x, axis=axis, **options)

    return reduce


def _masking_nan(plain: Callable[..., Any]) -> Callable[..., Any]:
    """For a reduction without a `nan*` form. Only data that may have gaps pays for a mask."""

    def skipping(x: Any, where: Any = None, **options: Any) -> Any:
        if is_lazy(x) or tr.nancount(x) < x.size:
            where = x == x if where is None else (x == x) & where
        return plain(x, where=where, **options)

    return _choosing(plain, skipping)


def _nan_below(result: Any, count: Any, fewest: int) -> Any:
    """Integers become floats, of the size that xarray gives them."""
    dtype = result.dtype if _is_float(result) else np.result_type(result.dtype, np.float32)

    def blank(values: Any, counts: Any) -> Any:
        return np.where(counts < fewest, dtype.type(math.nan), values)

    return per_block(blank, result, count, dtype=dtype)


def keeping_gaps(reduce: Callable[..., Any]) -> Callable[..., Any]:
    """Give NaN where nothing is left, in place of the value over no elements."""

    def keeping(x: Any, axis: Any, **options: Any) -> Any:
        count = tr.nancount(x, axis, where=options.get("where"))
        return _nan_below(reduce(x, axis, **options), count, 1)

    return keeping


def _with_min_count(total: Callable[..., Any]) -> Callable[..., Any]:
    def reduce(
        x: Any, axis: Any, skipna: bool | None = None, min_count: int | None = None, **options: Any
    ) -> Any:
        result, where = total(x, axis, skipna, **options), options.get("where")
        # As in xarray, it applies only where something can be skipped.
        if min_count is None or not (skipna or _skips(x, skipna) or where is not None):
            return result
        return _nan_below(result, tr.nancount(x, axis, where=where), min_count)

    return reduce


def _extreme(
    plain: Callable[..., Any], skipping: Callable[..., Any], is_max: bool
) -> Callable[..., Any]:
    def reduce(x: Any, axis: Any, skipna: bool | None = None, where: Any = None) -> Any:
        if where is None:
            return _choosing(plain, skipping)(x, axis, skipna)
        if _skips(x, skipna):
            return skipping(x, axis, where=where, initial=math.nan)
        lowest, largest = _limits(x)
        return keeping_gaps(plain)(x, axis, where=where, initial=lowest if is_max else largest)

    return reduce


def _limits(x: Any) -> tuple[Any, Any]:
    if x.dtype.kind in "iu":
        return np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
    return (-math.inf, math.inf) if _is_float(x) else (False, True)


ON_ARRAYS: dict[str, Callable[..., Any]] = {
    "sum": _with_min_count(_choosing(tr.sum, tr.nansum)),
    "prod": _with_min_count(_masking_nan(tr.prod)),
    "mean": _choosing(tr.mean, tr.nanmean),
    "var": _choosing(tr.var, tr.nanvar),
    "std": _choosing(tr.std, tr.nanstd),
    "max": _extreme(tr.max, tr.nanmax, is_max=True),
    "min": _extreme(tr.min, tr.nanmin, is_max=False),
    "argmax": _choosing(tr.argmax, tr.nanargmax),
    "argmin": _choosing(tr.argmin, tr.nanargmin),
    "count": tr.nancount,
    "logsumexp": _masking_nan(tr.logsumexp),
    "vector_norm": _masking_nan(tr.vector_norm),
}
