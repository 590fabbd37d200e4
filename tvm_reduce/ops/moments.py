"""Count, mean and sum of squared deviations, in one trip through memory.

Deviations are taken from a pivot near the mean, so a large offset costs no digits. The pivot
is guessed from a sample; the sums show whether it was close enough, and only if it was not
is the data read again.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from ..dtypes import ITEMSIZE
from ..expr.elementary import real, reciprocal_of_power
from ..expr.values import (
    EXTENT,
    SAMPLED,
    Value,
    any_nonzero,
    count,
    fma,
    fold,
    isfinite,
    isnan,
    sqrt,
    total,
    where,
)
from .declare import Element, Form, Op, Scalar, op, statistic
from .gradients import Backward, Tensor, from_slopes, ratio
from .sums import (
    bound,
    common_unit,
    integer_total,
    is_far,
    is_tame,
    may_have_left_range,
    mean,
    mean_slope,
    nanmean,
    unit_for,
)


class Spread(NamedTuple):
    """The mean is (pivot + offset) * unit, and the sum of squared deviations m2 * unit**2."""

    size: Value
    unit: Value
    pivot: Value
    offset: Value
    m2: Value

    def mean(self) -> Value:
        return where(self.size > 0, (self.pivot + self.offset) * self.unit, math.nan)

    def scaled_variance(self, correction: Value | float) -> Value:
        freedom = self.m2.like(self.size) - correction
        return where((freedom > 0) & (self.size > 0), self.m2 / freedom, math.nan)

    def variance(self, correction: Value | float) -> Value:
        return self.scaled_variance(correction) * self.unit * self.unit

    def deviation(self, correction: Value) -> Value:
        return sqrt(self.scaled_variance(correction)) * self.unit

    def centred(self, x: Value) -> Value:
        """(x - mean) / unit."""
        return fma(real(x), reciprocal_of_power(self.unit), -self.pivot) - self.offset


def _from_sums(size: Value, unit: Value, pivot: Value, first: Value, second: Value) -> Spread:
    offset = first / size.at_least(1)
    return Spread(size, unit, pivot, offset, first.like(0).at_least(second - first * offset))


def _finite_or_zero(x: Value) -> Value:
    return where(isfinite(x), x, 0)


def _moments(x: Value, skip_nan: bool) -> Spread:
    def present(term: Value) -> Value:
        return where(isnan(x), 0, term) if skip_nan else term

    def sums(deviation: Value, when: Value | None = None) -> tuple[Value, Value]:
        deviation = present(deviation)
        return total(deviation, when), total(deviation * deviation, when)

    sampled = fold("add", present(x.like(1)), sample=True) if skip_nan else x.like(SAMPLED)
    shrink = 2.0**-10  # A sample has fewer elements than this divides by, so it cannot overflow.
    guess = fold("add", present(x * shrink), sample=True) * (1 / shrink / sampled)
    # Zero is as good a pivot for data around zero, and keeps the mean of sparse data exact.
    pivot = _finite_or_zero(where(abs(guess) * 6 > fold("max", abs(x), sample=True), guess, 0))
    first, second = sums(x - pivot)
    size = count(~isnan(x)) if skip_nan else EXTENT
    share = 1 / x.like(size.at_least(1))
    doubt = first * share * first > second * (2 / 3)

    unit, base, drift, scaled = x.like(1), pivot, first, x
    if not is_tame(x):
        varies = any_nonzero(present(x - pivot)) | is_far(abs(pivot), 0.25)
        odd = may_have_left_range(second, varies) | (abs(pivot) > bound(x, 0.25))
        odd = odd | (doubt & (second < bound(x, -0.25)))  # A better pivot leaves less still.
        peak = fold("max", abs(x), when=odd)
        far = odd & is_far(peak, 0.25)
        unit = unit_for(peak, far)
        base, scaled = pivot * reciprocal_of_power(unit), x * reciprocal_of_power(unit)
        drift = where(far, total(present(scaled - base), when=far), first)
        doubt = doubt | far
    better = _finite_or_zero(base + drift * share)
    again = sums(scaled - better, when=doubt)
    chosen = (where(doubt, *pair) for pair in zip((better, *again), (pivot, first, second)))
    return _from_sums(size, unit, *chosen)


def merge_moments(parts: Spread) -> Spread:
    """Chan's formula, for any number of parts at once."""
    blank = parts.pivot.equals(0) & parts.offset.equals(0) & parts.m2.equals(0)
    unit, factor = common_unit(parts.unit, blank)
    size, weight = total(parts.size), parts.m2.like(parts.size)

    def from_pivot(pivot: Value) -> Value:
        return (parts.pivot * factor - pivot) + parts.offset * factor

    pivot = unit.like(0)
    for _ in range(2):  # The second round lands within a unit in the last place of the mean.
        pivot = _finite_or_zero(pivot + total(weight * from_pivot(pivot)) / size.at_least(1))
    gap = from_pivot(pivot)
    second = total(weight * gap * gap + parts.m2 * factor * factor)
    return _from_sums(size, unit, pivot, total(weight * gap), second)


def _of_bytes(x: Value) -> Spread:
    """Exact, so the pivot can be taken out afterwards."""
    wide = x.astype("int32")
    first, second = integer_total(wide), integer_total(wide * wide)
    pivot = (real(first) / EXTENT + 256.5).astype("int64") - 256  # The nearest integer.
    drift = first - pivot * EXTENT
    sums = map(real, (pivot, drift, second - pivot * (first + drift)))
    return _from_sums(EXTENT, real(x).like(1), *sums)


def _all(x: Element) -> Spread:
    return _of_bytes(x) if ITEMSIZE[x.dtype] == 1 else _moments(real(x), skip_nan=False)


def _present(x: Element) -> Spread:
    return _moments(x, skip_nan=True)


MOMENTS = statistic("moments", _all, merge_moments, "moments")
PRESENT_MOMENTS = statistic("present_moments", _present, merge_moments, "moments")


def _half_deviation(call: Backward, centre: Op) -> Tensor:
    """Halved, no deviation overflows."""
    half = call.x / 2
    for _ in range(2):  # Twice, as the mean is rounded and x may be far from zero.
        half = half - call.along(centre, half)
    return half


def _slope(call: Backward, skips_nan: bool, is_root: bool) -> Tensor:
    """Of a variance, or of its root."""
    x, (correction,) = call.x, call.scalars
    half = _half_deviation(call, nanmean if skips_nan else mean)
    half = half.masked_fill(x.isnan(), 0) if skips_nan else half
    freedom = half.new_ones(()) * (
        (call.count(~x.isnan()) if skips_nan else call.size) - correction
    )
    slope = (
        ratio(half, call.along(call.op, x, correction)) / freedom * 2
        if is_root
        else half / freedom * 4
    )
    return slope.masked_fill(x.isnan(), 0) if skips_nan else slope


def _variance(state: Spread, correction: Scalar) -> Value:
    return state.variance(correction)


def _deviation(state: Spread, correction: Scalar) -> Value:
    return state.deviation(correction)


def _declare(name: str, finish: Callable[..., Value], plain: Op | None = None) -> Op:
    """Given the `plain` op, its form that skips NaN."""
    slope = partial(_slope, skips_nan=bool(plain), is_root=finish is _deviation)
    return op(
        PRESENT_MOMENTS if plain else MOMENTS,
        name=name,
        on_integers=plain,
        empty=(math.nan,),
        gradient=from_slopes(slope, uses=("nanmean" if plain else "mean",)),
    )(finish)


var, std = _declare("var", _variance), _declare("std", _deviation)
nanvar, nanstd = _declare("nanvar", _variance, var), _declare("nanstd", _deviation, std)


@op(
    MOMENTS,
    empty=(math.nan, math.nan),
    gradient=from_slopes(mean_slope, lambda call: _slope(call, False, False), uses=("mean",)),
)
def mean_var(state: Spread, correction: Scalar) -> tuple[Value, Value]:
    return state.mean(), state.variance(correction)


@op(
    MOMENTS,
    form=Form.CHANNELS,
    wide=True,
    empty=(math.nan, 0),
    gradient=from_slopes(mean_slope, lambda call: _half_deviation(call, mean) * 4, uses=("mean",)),
)
def batch_norm_stats(state: Spread) -> tuple[Value, Value]:
    return state.mean(), state.m2 * state.unit * state.unit
