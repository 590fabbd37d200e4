"""Sums, means and counts that cannot overflow on the way."""

import math
from typing import Any, NamedTuple

import numpy as np

from ..dtypes import INTEGERS, ITEMSIZE
from ..expr.elementary import real
from ..expr.values import SIZE, Value, any_nonzero, fold, negative_zero, total, where, where_each
from .declare import Element, Gradient, Scalar, op, statistic
from .gradients import Backward, Tensor, from_slopes, nothing, ratio
from .selection import Chosen, Selection, Weighed
from .units import common_unit, in_both_units, is_extreme, is_tame, rescaled


class Scaled(NamedTuple):
    """A sum of (term / unit)**p, where unit is a power of two."""

    unit: Value
    total: Value


def scaled_sum(term: Value, tame: bool) -> Scaled:
    """Run the plain sum, and again in larger units where it came out huge or not finite."""
    plain = total(term)
    if tame:
        return Scaled(term.like(1), plain)
    headroom = 2.0**64
    doubt = ~(abs(plain) < float(np.finfo(term.dtype).max) / headroom)
    careful = total(term * (1 / headroom), when=doubt)
    return Scaled(where(doubt, term.like(headroom), 1), where(doubt, careful, plain))


def merge_scaled(parts: Scaled, power: int = 1) -> Scaled:
    unit, factor = common_unit(parts.unit, parts.total.equals(0))
    term = parts.total
    for _ in range(power):
        term = term * factor
    return Scaled(unit, total(term))


def integer_total(term: Value) -> Value:
    """The exact sum of 16-bit numbers. A block of them fits 32 bits, which have twice the lanes."""
    return fold("add", term.astype("int32"), "int64")


class Sum(NamedTuple):
    """The sum is total * unit * weight_unit. Its weights add up to size * weight_unit."""

    unit: Value
    total: Value
    size: Value | None = None  # None if every element counts
    weight_unit: Value | None = None  # None without weights

    def value(self) -> Value:
        if self.weight_unit is None:
            return self.total * self.unit
        return in_both_units(self.total, self.unit, self.weight_unit)

    def mean(self) -> Value:
        mean = self.total / (self.size or SIZE) * self.unit
        return (
            where(self.size.equals(0), math.nan, mean) if self.size and self.weight_unit else mean
        )


def _weighted_sum(x: Value, weight: Value) -> Sum:
    """Both are 0 where an element is left out."""
    plain, size = total(weight * x), total(weight)
    doubt = is_extreme(plain, any_nonzero(x)) | is_extreme(size, ~size.equals(0))
    (unit, x), (weight_unit, weight) = rescaled(x, doubt), rescaled(weight, doubt)
    careful = (unit, total(weight * x, doubt), total(weight, doubt), weight_unit)
    return Sum(*where_each(doubt, careful, (1, plain, size, 1)))


def _sum(x: Value, chosen: Selection) -> Sum:
    if chosen.weight:
        return _weighted_sum(chosen.filled(real(x), 0), chosen.filled(chosen.weight, 0))
    size = chosen.kept and chosen.size
    if ITEMSIZE[x.dtype] <= 2:
        return Sum(real(x).like(1), real(integer_total(chosen.filled(x, 0))), size)
    term = chosen.filled(real(x), negative_zero(real(x)))  # With -0, that is a masked add.
    return Sum(*scaled_sum(term, is_tame(term)), size)


def _merge_sums(parts: Sum) -> Sum:
    if parts.size is None or parts.weight_unit is None:
        return Sum(*merge_scaled(Scaled(parts.unit, parts.total)), parts.size and total(parts.size))
    blank = parts.size.equals(0) & parts.total.equals(0)
    weight_unit, factor = common_unit(parts.weight_unit, blank)
    merged = merge_scaled(Scaled(parts.unit, parts.total * factor))
    return Sum(*merged, total(parts.size * factor), weight_unit)


def _real_sum(x: Element, chosen: Weighed) -> Sum:
    return _sum(x, chosen)


def _present_sum(x: Element, chosen: Weighed) -> Sum:
    return _sum(x, chosen.without_nan(x))


REAL_SUM = statistic("real_sum", _real_sum, _merge_sums)
PRESENT_SUM = statistic("present_sum", _present_sum, _merge_sums)


class Plain(NamedTuple):
    """A state that is its own result."""

    value: Value


def add_fields(parts: Any) -> Any:
    """Merges a state whose fields are all plain sums."""
    return type(parts)(*map(total, parts))


def exact_type(x: Value) -> str:
    """NumPy's type for sums and products of integers; bool is decoded by a `min`."""
    return "uint64" if x.dtype.startswith("u") and x.op != "min" else "int64"


def _integer_sum(x: Element, chosen: Chosen) -> Plain:
    result, x = exact_type(x), chosen.filled(x, 0)
    return Plain(
        (integer_total(x) if ITEMSIZE[x.dtype] <= 2 else total(x.astype(result))).astype(result)
    )


INTEGER_SUM = statistic("integer_sum", _integer_sum, add_fields)


@op(INTEGER_SUM, serves=(), dtypes=INTEGERS, empty=(0,))
def exact_sum(state: Plain) -> Value:
    return state.value


def _of_sum(**facts: Any) -> Gradient:
    return from_slopes(
        lambda call: call.weight, by_weight=[lambda call: call.if_used(call.x)], **facts
    )


@op(REAL_SUM, on_integers=exact_sum, empty=(0,), gradient=_of_sum(saves=nothing))
def sum_(state: Sum) -> Value:
    return state.value()


nansum = op(
    PRESENT_SUM, name="nansum", on_integers=exact_sum, empty=(0,), gradient=_of_sum(skips_nan=True)
)(sum_.finish)


def half_deviation(call: Backward) -> Tensor:
    """From the mean. Halved, no deviation overflows."""
    half = call.x / 2
    for _ in range(2):  # Twice, as the mean is rounded and x may be far from zero.
        half = half - call.if_any(call.along(nanmean if call.skips_nan else mean, half), 0)
    return call.if_used(half)


def mean_slope(call: Backward) -> Tensor:
    return call.weight / call.if_any(call.total_weight, 1)


def mean_slope_by_weight(call: Backward) -> Tensor:
    return ratio(half_deviation(call), call.total_weight) * 2


def _of_mean(**facts: Any) -> Gradient:
    return from_slopes(mean_slope, by_weight=[mean_slope_by_weight], **facts)


@op(REAL_SUM, empty=(math.nan,), gradient=_of_mean(saves=nothing))
def mean(state: Sum) -> Value:
    return state.mean()


nanmean = op(
    PRESENT_SUM,
    name="nanmean",
    on_integers=mean,
    empty=(math.nan,),
    gradient=_of_mean(skips_nan=True),
)(mean.finish)


def _present_count(x: Element, chosen: Chosen) -> Plain:
    return Plain(chosen.without_nan(real(x)).size)


@op(statistic("present_count", _present_count, add_fields), empty=(0,))
def nancount(state: Plain) -> Value:
    return state.value


def _used_count(x: Element, chosen: Weighed) -> Plain:
    return Plain(chosen.only(x.equals(x)).size)


@op(
    statistic("used_count", _used_count, add_fields, dtypes=("bool",)),
    serves=(),
    dtypes=("bool",),
    empty=(1,),
)
def has_too_few(state: Plain, x: Element, correction: Scalar) -> Value:
    """The mask of a result. x gives only the shape."""
    return where(correction < state.value, x.like(0), 1)
