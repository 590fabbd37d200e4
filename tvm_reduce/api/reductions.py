"""Reductions. Names and defaults follow NumPy 2 and the array API standard."""

from typing import Any

from ..ops.declare import choose, exact_choices
from ..ops.extremes import (
    argmax as ARGMAX,
    argmin as ARGMIN,
    max_ as MAX,
    min_ as MIN,
    minmax as MINMAX,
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
from ..ops.softmax import logsumexp as LOGSUMEXP
from ..ops.sums import mean as MEAN, nanmean as NANMEAN, nansum as NANSUM, prod as PROD, sum_ as SUM
from ..runtime.dispatch import run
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
    x: Any, ord: float = 2, axis: Axis = None, *, keepdims: bool = False, out: Any = None
) -> Any:
    """`sum(abs(x)**ord)**(1/ord)` for any real order. 0 counts nonzeros; +-inf give extremes."""
    op = (type(ord) in (int, float) and _NORMS.get(ord)) or choose("vector_norm", ord)
    return run(op, x, axis, keepdims, out, (ord,))


@gives_same_kind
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
    scalars = (correction if ddof is None else _either(correction, ddof),)
    return run(VAR, x, axis, keepdims, out, scalars)


@gives_same_kind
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
    scalars = (correction if ddof is None else _either(correction, ddof),)
    return run(STD, x, axis, keepdims, out, scalars)


@gives_same_kind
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
    scalars = (correction if ddof is None else _either(correction, ddof),)
    return run(NANVAR, x, axis, keepdims, out, scalars)


@gives_same_kind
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
    scalars = (correction if ddof is None else _either(correction, ddof),)
    return run(NANSTD, x, axis, keepdims, out, scalars)


@gives_same_kind
def sum(x: Any, axis: Axis = None, *, keepdims: bool = False, out: Any = None) -> Any:
    """The sum. Integers and bool add up exactly, in 64 bits."""
    return run(SUM, x, axis, keepdims, out)


@gives_same_kind
def prod(x: Any, axis: Axis = None, *, keepdims: bool = False, out: Any = None) -> Any:
    """The product, accumulated in float64 or 64-bit integers."""
    return run(PROD, x, axis, keepdims, out)


@gives_same_kind
def mean(x: Any, axis: Axis = None, *, keepdims: bool = False, out: Any = None) -> Any:
    """The arithmetic mean; NaN over no elements."""
    return run(MEAN, x, axis, keepdims, out)


@gives_same_kind
def max(x: Any, axis: Axis = None, *, keepdims: bool = False, out: Any = None) -> Any:
    """The largest element; NaN if any is NaN."""
    return run(MAX, x, axis, keepdims, out)


@gives_same_kind
def min(x: Any, axis: Axis = None, *, keepdims: bool = False, out: Any = None) -> Any:
    """The smallest element; NaN if any is NaN."""
    return run(MIN, x, axis, keepdims, out)


@gives_same_kind
def argmax(x: Any, axis: Axis = None, *, keepdims: bool = False, out: Any = None) -> Any:
    """The flat index, within `axis`, of the first NaN or else the first maximum."""
    return run(ARGMAX, x, axis, keepdims, out)


@gives_same_kind
def argmin(x: Any, axis: Axis = None, *, keepdims: bool = False, out: Any = None) -> Any:
    """The flat index, within `axis`, of the first NaN or else the first minimum."""
    return run(ARGMIN, x, axis, keepdims, out)


@gives_same_kind
def logsumexp(x: Any, axis: Axis = None, *, keepdims: bool = False, out: Any = None) -> Any:
    """`log(sum(exp(x)))`, without overflow and without losing tiny terms."""
    return run(LOGSUMEXP, x, axis, keepdims, out)


@gives_same_kind
def nansum(x: Any, axis: Axis = None, *, keepdims: bool = False, out: Any = None) -> Any:
    """The sum of the elements that are not NaN."""
    return run(NANSUM, x, axis, keepdims, out)


@gives_same_kind
def nanmean(x: Any, axis: Axis = None, *, keepdims: bool = False, out: Any = None) -> Any:
    """The mean of the elements that are not NaN; NaN if there are none."""
    return run(NANMEAN, x, axis, keepdims, out)


@gives_same_kind
def nanmax(x: Any, axis: Axis = None, *, keepdims: bool = False, out: Any = None) -> Any:
    """The largest element that is not NaN; NaN if there is none."""
    return run(NANMAX, x, axis, keepdims, out)


@gives_same_kind
def nanmin(x: Any, axis: Axis = None, *, keepdims: bool = False, out: Any = None) -> Any:
    """The smallest element that is not NaN; NaN if there is none."""
    return run(NANMIN, x, axis, keepdims, out)


@gives_min_max
def minmax(x: Any, axis: Axis = None, *, keepdims: bool = False) -> MinMax[Any]:
    """`min` and `max` in one trip through memory."""
    return _named(MinMax, run(MINMAX, x, axis, keepdims))


@gives_mean_var
def mean_var(
    x: Any,
    axis: Axis = None,
    *,
    correction: float = 0,
    ddof: float | None = None,
    keepdims: bool = False,
) -> MeanVar[Any]:
    """`mean` and `var` in one trip through memory."""
    scalars = (correction if ddof is None else _either(correction, ddof),)
    return _named(MeanVar, run(MEAN_VAR, x, axis, keepdims, None, scalars))


@gives_statistics
def batch_norm_stats(x: Any, *, channel_axis: int = 1) -> BatchNormStats[Any]:
    """Each channel's mean and `sum((x - mean)**2)`; float32 for half input."""
    return _named(BatchNormStats, run(BATCH_NORM_STATS, x, channel_axis))
