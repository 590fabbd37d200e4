"""Reductions. Names and defaults follow NumPy 2 and the array API standard."""

from typing import Any

from ..ops.declare import choose, exact_choices
from ..ops.extremes import (
    argmax as ARGMAX,
    argmin as ARGMIN,
    max_ as MAX,
    min_ as MIN,
    minmax as MINMAX,
    nanargmax as NANARGMAX,
    nanargmin as NANARGMIN,
    nanmax as NANMAX,
    nanmin as NANMIN,
)
from ..ops.moments import (
    batch_norm_stats as BATCH_NORM_STATS,
    mean_var as MEAN_VAR,
    nanstd as NANSTD,
    nanvar as NANVAR,
    std as STD,
    var as VAR,
)
from ..ops.products import prod as PROD
from ..ops.softmax import logsumexp as LOGSUMEXP
from ..ops.sums import (
    mean as MEAN,
    nancount as NANCOUNT,
    nanmean as NANMEAN,
    nansum as NANSUM,
    sum_ as SUM,
)
from ..runtime.dispatch import run, run_keywords
from .types import (
    Axis,
    BatchNormStats,
    MeanVar,
    MinMax,
    gives_mean_var,
    gives_min_max,
    gives_same_kind,
    gives_statistics,
)

_NORMS = exact_choices("vector_norm")
_named = tuple.__new__  # A named tuple's own constructor is a Python function.


def _either(correction: float, ddof: float) -> float:
    if correction:
        raise ValueError("ddof and correction cannot both be given")
    return ddof


@gives_same_kind
def vector_norm(
    x: Any,
    ord: float = 2,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    out: Any = None,
    dtype: Any = None,
    where: Any = None,
) -> Any:
    """`sum(abs(x)**ord)**(1/ord)` for any real order. 0 counts nonzeros; +-inf give extremes."""
    op = (type(ord) in (int, float) and _NORMS.get(ord)) or choose("vector_norm", ord)
    return run_keywords(op, x, axis, keepdims, out, (ord,), dtype, where)


@gives_same_kind
def var(
    x: Any,
    axis: Axis = None,
    *,
    correction: float = 0,
    ddof: float | None = None,
    keepdims: bool = False,
    out: Any = None,
    dtype: Any = None,
    where: Any = None,
    weights: Any = None,
) -> Any:
    """The variance, `sum((x - mean)**2) / (n - correction)`. `ddof` is another name for that."""
    scalars = (correction if ddof is None else _either(correction, ddof),)
    return run_keywords(VAR, x, axis, keepdims, out, scalars, dtype, where, weights)


@gives_same_kind
def std(
    x: Any,
    axis: Axis = None,
    *,
    correction: float = 0,
    ddof: float | None = None,
    keepdims: bool = False,
    out: Any = None,
    dtype: Any = None,
    where: Any = None,
    weights: Any = None,
) -> Any:
    """The square root of `var`."""
    scalars = (correction if ddof is None else _either(correction, ddof),)
    return run_keywords(STD, x, axis, keepdims, out, scalars, dtype, where, weights)


@gives_same_kind
def nanvar(
    x: Any,
    axis: Axis = None,
    *,
    correction: float = 0,
    ddof: float | None = None,
    keepdims: bool = False,
    out: Any = None,
    dtype: Any = None,
    where: Any = None,
    weights: Any = None,
) -> Any:
    """`var` of the elements that are not NaN."""
    scalars = (correction if ddof is None else _either(correction, ddof),)
    return run_keywords(NANVAR, x, axis, keepdims, out, scalars, dtype, where, weights)


@gives_same_kind
def nanstd(
    x: Any,
    axis: Axis = None,
    *,
    correction: float = 0,
    ddof: float | None = None,
    keepdims: bool = False,
    out: Any = None,
    dtype: Any = None,
    where: Any = None,
    weights: Any = None,
) -> Any:
    """`std` of the elements that are not NaN."""
    scalars = (correction if ddof is None else _either(correction, ddof),)
    return run_keywords(NANSTD, x, axis, keepdims, out, scalars, dtype, where, weights)


@gives_same_kind
def sum(
    x: Any,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    out: Any = None,
    dtype: Any = None,
    where: Any = None,
    weights: Any = None,
) -> Any:
    """The sum. Integers and bool add up exactly, in 64 bits."""
    return run_keywords(SUM, x, axis, keepdims, out, (), dtype, where, weights)


@gives_same_kind
def prod(
    x: Any,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    out: Any = None,
    dtype: Any = None,
    where: Any = None,
) -> Any:
    """The product, accumulated in float64 or 64-bit integers."""
    return run_keywords(PROD, x, axis, keepdims, out, (), dtype, where)


@gives_same_kind
def mean(
    x: Any,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    out: Any = None,
    dtype: Any = None,
    where: Any = None,
    weights: Any = None,
) -> Any:
    """The arithmetic mean; NaN over no elements."""
    return run_keywords(MEAN, x, axis, keepdims, out, (), dtype, where, weights)


@gives_same_kind
def max(
    x: Any,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    out: Any = None,
    dtype: Any = None,
    where: Any = None,
    initial: float | None = None,
) -> Any:
    """The largest element; NaN if any is NaN."""
    return run_keywords(MAX, x, axis, keepdims, out, (), dtype, where, None, initial)


@gives_same_kind
def min(
    x: Any,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    out: Any = None,
    dtype: Any = None,
    where: Any = None,
    initial: float | None = None,
) -> Any:
    """The smallest element; NaN if any is NaN."""
    return run_keywords(MIN, x, axis, keepdims, out, (), dtype, where, None, initial)


@gives_same_kind
def argmax(x: Any, axis: Axis = None, *, keepdims: bool = False, out: Any = None) -> Any:
    """The flat index, within `axis`, of the first NaN or else the first maximum."""
    return run(ARGMAX, x, axis, keepdims, out)


@gives_same_kind
def argmin(x: Any, axis: Axis = None, *, keepdims: bool = False, out: Any = None) -> Any:
    """The flat index, within `axis`, of the first NaN or else the first minimum."""
    return run(ARGMIN, x, axis, keepdims, out)


@gives_same_kind
def logsumexp(
    x: Any,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    out: Any = None,
    dtype: Any = None,
    where: Any = None,
    weights: Any = None,
    temperature: float = 1,
) -> Any:
    """`log(sum(exp(x)))`, without overflow and without losing tiny terms."""
    return run_keywords(
        LOGSUMEXP, x, axis, keepdims, out, (), dtype, where, weights, None, temperature
    )


@gives_same_kind
def nansum(
    x: Any,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    out: Any = None,
    dtype: Any = None,
    where: Any = None,
    weights: Any = None,
) -> Any:
    """The sum of the elements that are not NaN."""
    return run_keywords(NANSUM, x, axis, keepdims, out, (), dtype, where, weights)


@gives_same_kind
def nanmean(
    x: Any,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    out: Any = None,
    dtype: Any = None,
    where: Any = None,
    weights: Any = None,
) -> Any:
    """The mean of the elements that are not NaN; NaN if there are none."""
    return run_keywords(NANMEAN, x, axis, keepdims, out, (), dtype, where, weights)


@gives_same_kind
def nanmax(
    x: Any,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    out: Any = None,
    dtype: Any = None,
    where: Any = None,
    initial: float | None = None,
) -> Any:
    """The largest element that is not NaN; NaN if there is none."""
    return run_keywords(NANMAX, x, axis, keepdims, out, (), dtype, where, None, initial)


@gives_same_kind
def nanmin(
    x: Any,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    out: Any = None,
    dtype: Any = None,
    where: Any = None,
    initial: float | None = None,
) -> Any:
    """The smallest element that is not NaN; NaN if there is none."""
    return run_keywords(NANMIN, x, axis, keepdims, out, (), dtype, where, None, initial)


def _index_of_present(op: Any, x: Any, axis: Axis, keepdims: bool, out: Any) -> Any:
    """An all-NaN slice shows only in the result, and must raise before `out` is written."""
    found = run(op, x, axis, keepdims)
    return found if out is None else run(MAX, found, (), False, out)


@gives_same_kind
def nanargmax(x: Any, axis: Axis = None, *, keepdims: bool = False, out: Any = None) -> Any:
    """`argmax` of the elements that are not NaN; a ValueError if there are none."""
    return _index_of_present(NANARGMAX, x, axis, keepdims, out)


@gives_same_kind
def nanargmin(x: Any, axis: Axis = None, *, keepdims: bool = False, out: Any = None) -> Any:
    """`argmin` of the elements that are not NaN; a ValueError if there are none."""
    return _index_of_present(NANARGMIN, x, axis, keepdims, out)


@gives_same_kind
def nancount(
    x: Any,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    out: Any = None,
    dtype: Any = None,
    where: Any = None,
) -> Any:
    """How many elements are not NaN."""
    return run_keywords(NANCOUNT, x, axis, keepdims, out, (), dtype, where)


@gives_min_max
def minmax(
    x: Any, axis: Axis = None, *, keepdims: bool = False, dtype: Any = None, where: Any = None
) -> MinMax[Any]:
    """`min` and `max` in one trip through memory."""
    return _named(MinMax, run_keywords(MINMAX, x, axis, keepdims, None, (), dtype, where))


@gives_mean_var
def mean_var(
    x: Any,
    axis: Axis = None,
    *,
    correction: float = 0,
    ddof: float | None = None,
    keepdims: bool = False,
    dtype: Any = None,
    where: Any = None,
    weights: Any = None,
) -> MeanVar[Any]:
    """`mean` and `var` in one trip through memory."""
    scalars = (correction if ddof is None else _either(correction, ddof),)
    return _named(
        MeanVar, run_keywords(MEAN_VAR, x, axis, keepdims, None, scalars, dtype, where, weights)
    )


@gives_statistics
def batch_norm_stats(x: Any, *, channel_axis: int = 1) -> BatchNormStats[Any]:
    """Each channel's mean and `sum((x - mean)**2)`; float32 for half input."""
    return _named(BatchNormStats, run(BATCH_NORM_STATS, x, channel_axis))
