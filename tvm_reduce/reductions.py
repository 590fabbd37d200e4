"""Reductions. Names and defaults follow NumPy 2 and the array API standard."""

import math
from typing import Any, NamedTuple

from .calls.dispatch import run
from .maths.norms import order_name

_named = tuple.__new__  # A named tuple's own constructor is a Python function.
Axis = int | tuple[int, ...] | None
_EUCLIDEAN = {prefix: (f"{prefix}_2", 2.0) for prefix in ("norm", "normalize")}


def number(value: Any, name: str) -> float:
    try:
        if isinstance(value, str | bytes):
            raise TypeError
        converted = float(value)
    except TypeError:
        raise TypeError(f"{name} must be a real number, not {value!r}") from None
    if math.isnan(converted):
        raise ValueError(f"{name} must not be NaN")
    return converted


def norm_op(prefix: str, ord: float) -> tuple[str, float]:
    if type(ord) is int and ord == 2:  # The rest takes a third of a small call.
        return _EUCLIDEAN[prefix]
    order = number(ord, "ord")
    return f"{prefix}_{order_name(order)}", order


def _correction(correction: float, ddof: float | None) -> tuple[float]:
    if ddof is None:
        return (float(correction) if type(correction) is int else number(correction, "correction"),)
    if correction:
        raise ValueError("ddof and correction cannot both be given")
    return (number(ddof, "ddof"),)


def vector_norm(
    x: Any, ord: float = 2, axis: Axis = None, *, keepdims: bool = False, out: Any = None
) -> Any:
    """`sum(abs(x)**ord)**(1/ord)` for any real order. 0 counts nonzeros; +-inf give extremes."""
    op, order = norm_op("norm", ord)
    return run(op, ("along", axis, keepdims, type(axis)), x, (order,), out)


def var(
    x: Any,
    axis: Axis = None,
    *,
    correction: float = 0,
    ddof: float | None = None,
    keepdims: bool = False,
    out: Any = None,
) -> Any:
    """The variance, `sum((x - mean)**2) / (n - correction)`. `ddof` is another name for that."""
    return run("var", ("along", axis, keepdims, type(axis)), x, _correction(correction, ddof), out)


def std(
    x: Any,
    axis: Axis = None,
    *,
    correction: float = 0,
    ddof: float | None = None,
    keepdims: bool = False,
    out: Any = None,
) -> Any:
    """The square root of `var`."""
    return run("std", ("along", axis, keepdims, type(axis)), x, _correction(correction, ddof), out)


def nanvar(
    x: Any,
    axis: Axis = None,
    *,
    correction: float = 0,
    ddof: float | None = None,
    keepdims: bool = False,
    out: Any = None,
) -> Any:
    """`var` of the elements that are not NaN."""
    return run(
        "nanvar", ("along", axis, keepdims, type(axis)), x, _correction(correction, ddof), out
    )


def nanstd(
    x: Any,
    axis: Axis = None,
    *,
    correction: float = 0,
    ddof: float | None = None,
    keepdims: bool = False,
    out: Any = None,
) -> Any:
    """`std` of the elements that are not NaN."""
    return run(
        "nanstd", ("along", axis, keepdims, type(axis)), x, _correction(correction, ddof), out
    )


def sum(x: Any, axis: Axis = None, *, keepdims: bool = False, out: Any = None) -> Any:
    """The sum. Integers and bool add up exactly, in 64 bits."""
    return run("sum", ("along", axis, keepdims, type(axis)), x, (), out)


def prod(x: Any, axis: Axis = None, *, keepdims: bool = False, out: Any = None) -> Any:
    """The product, accumulated in float64 or 64-bit integers."""
    return run("prod", ("along", axis, keepdims, type(axis)), x, (), out)


def mean(x: Any, axis: Axis = None, *, keepdims: bool = False, out: Any = None) -> Any:
    """The arithmetic mean; NaN over no elements."""
    return run("mean", ("along", axis, keepdims, type(axis)), x, (), out)


def max(x: Any, axis: Axis = None, *, keepdims: bool = False, out: Any = None) -> Any:
    """The largest element; NaN if any is NaN."""
    return run("max", ("along", axis, keepdims, type(axis)), x, (), out)


def min(x: Any, axis: Axis = None, *, keepdims: bool = False, out: Any = None) -> Any:
    """The smallest element; NaN if any is NaN."""
    return run("min", ("along", axis, keepdims, type(axis)), x, (), out)


def argmax(x: Any, axis: Axis = None, *, keepdims: bool = False, out: Any = None) -> Any:
    """The flat index, within `axis`, of the first NaN or else the first maximum."""
    return run("argmax", ("along", axis, keepdims, type(axis)), x, (), out)


def argmin(x: Any, axis: Axis = None, *, keepdims: bool = False, out: Any = None) -> Any:
    """The flat index, within `axis`, of the first NaN or else the first minimum."""
    return run("argmin", ("along", axis, keepdims, type(axis)), x, (), out)


def logsumexp(x: Any, axis: Axis = None, *, keepdims: bool = False, out: Any = None) -> Any:
    """`log(sum(exp(x)))`, without overflow and without losing tiny terms."""
    return run("logsumexp", ("along", axis, keepdims, type(axis)), x, (), out)


def nansum(x: Any, axis: Axis = None, *, keepdims: bool = False, out: Any = None) -> Any:
    """The sum of the elements that are not NaN."""
    return run("nansum", ("along", axis, keepdims, type(axis)), x, (), out)


def nanmean(x: Any, axis: Axis = None, *, keepdims: bool = False, out: Any = None) -> Any:
    """The mean of the elements that are not NaN; NaN if there are none."""
    return run("nanmean", ("along", axis, keepdims, type(axis)), x, (), out)


def nanmax(x: Any, axis: Axis = None, *, keepdims: bool = False, out: Any = None) -> Any:
    """The largest element that is not NaN; NaN if there is none."""
    return run("nanmax", ("along", axis, keepdims, type(axis)), x, (), out)


def nanmin(x: Any, axis: Axis = None, *, keepdims: bool = False, out: Any = None) -> Any:
    """The smallest element that is not NaN; NaN if there is none."""
    return run("nanmin", ("along", axis, keepdims, type(axis)), x, (), out)


class MinMax(NamedTuple):
    min: Any
    max: Any


class MeanVar(NamedTuple):
    mean: Any
    var: Any


class BatchNormStats(NamedTuple):
    mean: Any
    var_sum: Any


def minmax(x: Any, axis: Axis = None, *, keepdims: bool = False) -> MinMax:
    """`min` and `max` in one trip through memory."""
    return _named(MinMax, run("minmax", ("along", axis, keepdims, type(axis)), x))


def mean_var(
    x: Any,
    axis: Axis = None,
    *,
    correction: float = 0,
    ddof: float | None = None,
    keepdims: bool = False,
) -> MeanVar:
    """`mean` and `var` in one trip through memory."""
    form = ("along", axis, keepdims, type(axis))
    return _named(MeanVar, run("mean_var", form, x, _correction(correction, ddof)))


def batch_norm_stats(x: Any, *, channel_axis: int = 1) -> BatchNormStats:
    """Each channel's mean and `sum((x - mean)**2)`; float32 for half input."""
    return _named(
        BatchNormStats,
        run("batch_norm_stats", ("channels", channel_axis, 0, type(channel_axis)), x),
    )
