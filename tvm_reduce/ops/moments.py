"""Count, mean and sum of squared deviations, in one trip through memory.

Deviations are taken from a pivot near the mean, so a large offset costs no digits. The pivot
is guessed from a sample; the sums show whether it was close enough, and only if it was not
is the data read again.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from ..dtypes import FLOATS, ITEMSIZE
from ..expr.elementary import real, reciprocal_of_power
from ..expr.values import (
    SAMPLED,
    Value,
    any_nonzero,
    fma,
    fold,
    isfinite,
    sqrt,
    total,
    where,
    where_each,
)
from .declare import Element, Form, Op, PerOutput, Scalar, op, statistic
from .gradients import Backward, Tensor, from_slopes, ratio
from .selection import Chosen, Selection, Weighed
from .sums import half_deviation, integer_total, mean_slope, mean_slope_by_weight
from .units import (
    bound,
    common_unit,
    is_extreme,
    is_far,
    is_tame,
    may_have_left_range,
    rescaled,
    unit_for,
)


class Spread(NamedTuple):
    """The mean is (pivot + offset) * unit, and the sum of squared deviations m2 * unit**2.

    With weights, `size` is their sum and `total` that of the weighted elements, which gives the
    mean even where the pivot outweighs it. These two and `m2` then count in `weight_unit` too.
    """

    size: Value
    unit: Value
    pivot: Value
    offset: Value
    m2: Value
    weight_unit: Value | None = None
    total: Value | None = None

    def mean(self) -> Value:
        if self.total is None:
            return where(self.size > 0, (self.pivot + self.offset) * self.unit, math.nan)
        return where(self.size.equals(0), math.nan, self.total / self.size * self.unit)

    def scaled_variance(self, correction: Value | float) -> Value:
        if self.weight_unit:
            correction = correction * reciprocal_of_power(self.weight_unit)
        freedom = self.m2.like(self.size) - correction
        return where((freedom > 0) & (self.size > 0), self.m2 / freedom, math.nan)

    def variance(self, correction: Value | float) -> Value:
        return self.scaled_variance(correction) * self.unit * self.unit

    def deviation(self, correction: Value) -> Value:
        return sqrt(self.scaled_variance(correction)) * self.unit

    def centred(self, x: Value) -> Value:
        """(x - mean) / unit."""
        return fma(real(x), reciprocal_of_power(self.unit), -self.pivot) - self.offset


def _divisor(size: Value) -> Value:
    return where(size.equals(0), 1, size) if size.is_float else size.at_least(1)


def _from_sums(size: Value, unit: Value, pivot: Value, first: Value, second: Value) -> Spread:
    offset = first / _divisor(size)
    return Spread(size, unit, pivot, offset, first.like(0).at_least(second - first * offset))


def _finite_or_zero(x: Value) -> Value:
    return where(isfinite(x), x, 0)


def _guess_pivot(x: Value, chosen: Selection) -> Value:
    sampled = (
        fold("add", chosen.filled(x.like(1), 0), sample=True) if chosen.kept else x.like(SAMPLED)
    )
    shrink = 2.0**-10  # A sample has fewer elements than this divides by, so it cannot overflow.
    guess = fold("add", chosen.filled(x * shrink, 0), sample=True) * (1 / shrink / sampled)
    peak = fold("max", abs(chosen.filled(x, 0)), sample=True)
    # Zero is as good a pivot for data around zero, and keeps the mean of sparse data exact.
    return _finite_or_zero(where(abs(guess) * 6 > peak, guess, 0))


def _moments(x: Value, chosen: Selection) -> Spread:
    def present(term: Value) -> Value:
        return chosen.filled(term, 0)

    def sums(deviation: Value, when: Value | None = None) -> tuple[Value, Value]:
        deviation = present(deviation)
        return total(deviation, when), total(deviation * deviation, when)

    pivot, size = _guess_pivot(x, chosen), chosen.size
    first, second = sums(x - pivot)
    share = 1 / x.like(size.at_least(1))
    # The share of the second sum that a better pivot would take away.
    doubt, is_lost = (first * share * first > second * part for part in (2 / 3, 1 - 2**-10))

    unit, base, drift, scaled = x.like(1), pivot, first, x
    if not is_tame(x):
        varies = any_nonzero(present(x - pivot)) | is_far(abs(pivot), 0.25)
        odd = may_have_left_range(second, varies) | (abs(pivot) > bound(x, 0.25))
        odd |= doubt & (second < where(is_lost, x.like(bound(x, -0.25)), bound(x, -0.7) * 2**10))
        peak = fold("max", abs(present(x)), when=odd)
        far = odd & is_far(peak, 0.25)
        unit = unit_for(peak, far)
        base, scaled = pivot * reciprocal_of_power(unit), x * reciprocal_of_power(unit)
        drift = where(far, total(present(scaled - base), when=far), first)
        doubt = doubt | far
    better = _finite_or_zero(base + drift * share)
    again = sums(scaled - better, when=doubt)
    kept = where_each(doubt, (better, *again), (pivot, first, second))
    return _from_sums(size, unit, *kept)


def _weighted_sums(deviation: Value, weight: Value, when: Value | None = None) -> list[Value]:
    terms = (weight * deviation, weight * deviation * deviation)
    return [total(term, when) for term in terms]


def _weighted_with_care(x: Value, weight: Value, when: Value) -> list[Value]:
    """The fields of `_weighted_moments`, however uneven the weights are.

    The heaviest element lies within sqrt(n) deviations of the mean, so one step from it finds a
    pivot that is close enough.
    """
    is_heaviest = weight.equals(fold("max", weight, when=when))
    (unit, x), (weight_unit, weight) = rescaled(x, when), rescaled(weight, when)
    anchor = _finite_or_zero(fold("max", where(is_heaviest, x, -math.inf), when=when))
    size, drift = total(weight, when), total(weight * (x - anchor), when)
    pivot = _finite_or_zero(anchor + drift / size)
    sums = _weighted_sums(x - pivot, weight, when)
    return [size, unit, pivot, *sums, weight_unit, total(weight * x, when)]


def _weighted_moments(x: Value, chosen: Selection, weight: Value) -> Spread:
    pivot, is_signed = _guess_pivot(x, chosen), fold("or", weight.bits) < 0
    deviation, x = chosen.filled(x - pivot, 0), chosen.filled(x, 0)
    size, first, second = total(weight), *_weighted_sums(deviation, weight)
    offset = first / _divisor(size)
    # The pivot takes the share `first * offset` of the second sum. Near all, no digit is left.
    doubt, needs_care = (first * offset > second * share for share in (2 / 3, 1 - 1e-4))
    needs_care |= (
        is_signed | is_extreme(size, size > 0) | is_extreme(second, any_nonzero(deviation))
    )
    for each in (pivot * size, pivot * abs(pivot)):
        needs_care |= is_extreme(each, ~pivot.equals(0) & (size > 0))
    better = pivot + offset
    again = (better, *_weighted_sums(chosen.filled(x - better, 0), weight, doubt))
    usual: list[Value | float] = [
        size,
        1,
        *where_each(doubt, again, (pivot, first, second)),
        1,
        total(weight * x),
    ]
    size, unit, pivot, first, second, weight_unit, weighted = where_each(
        needs_care, _weighted_with_care(x, weight, needs_care), usual
    )
    state = _from_sums(size, unit, pivot, first, where(is_signed, math.nan, second))
    return state._replace(weight_unit=weight_unit, total=weighted)


def merge_moments(parts: Spread) -> Spread:
    """Chan's formula, for any number of parts at once."""
    blank = parts.pivot.equals(0) & parts.offset.equals(0) & parts.m2.equals(0)
    unit, factor = common_unit(parts.unit, blank)
    weighted = {}
    if parts.weight_unit and parts.total:
        is_empty = parts.size.equals(0) & parts.m2.equals(0)
        weight_unit, share = common_unit(parts.weight_unit, is_empty)
        weighted = {"weight_unit": weight_unit, "total": total(parts.total * share * factor)}
        parts = parts._replace(size=parts.size * share, m2=parts.m2 * share)
    size, weight = total(parts.size), parts.m2.like(parts.size)

    def from_pivot(pivot: Value) -> Value:
        return (parts.pivot * factor - pivot) + parts.offset * factor

    pivot = unit.like(0)
    for _ in range(2):  # The second round lands within a unit in the last place of the mean.
        pivot = _finite_or_zero(pivot + total(weight * from_pivot(pivot)) / _divisor(size))
    gap = from_pivot(pivot)
    second = total(weight * gap * gap + parts.m2 * factor * factor)
    return _from_sums(size, unit, pivot, total(weight * gap), second)._replace(**weighted)


def _of_bytes(x: Value, chosen: Selection) -> Spread:
    """Exact, so the pivot can be taken out afterwards."""
    wide, size = chosen.filled(x, 0).astype("int32"), chosen.size
    first, second = integer_total(wide), integer_total(wide * wide)
    pivot = (real(first) / _divisor(size) + 256.5).astype("int64") - 256  # The nearest integer.
    drift = first - pivot * size
    sums = map(real, (pivot, drift, second - pivot * (first + drift)))
    return _from_sums(size, real(x).like(1), *sums)


def _all(x: Element, chosen: Weighed) -> Spread:
    if chosen.weight:
        return _weighted_moments(real(x), chosen, chosen.filled(chosen.weight, 0))
    return _of_bytes(x, chosen) if ITEMSIZE[x.dtype] == 1 else _moments(real(x), chosen)


def _present(x: Element, chosen: Weighed) -> Spread:
    return _all(x, chosen.without_nan(x))


MOMENTS = statistic("moments", _all, merge_moments, "moments")
PRESENT_MOMENTS = statistic("present_moments", _present, merge_moments, "moments")


def _freedom(call: Backward) -> Tensor:
    return call.if_any(call.x.new_ones(()) * (call.total_weight - call.scalars[0]), 1)


def _own_result(call: Backward, root: bool) -> Tensor:
    own = (nanstd if root else nanvar) if call.skips_nan else (std if root else var)
    return call.if_any(call.along(own, call.x, *call.scalars), 0)


def _slope(call: Backward, is_root: bool = False) -> Tensor:
    """Of a variance, or of its root."""
    half = half_deviation(call)
    term = ratio(half, _own_result(call, root=True)) if is_root else half
    return term * (call.weight / _freedom(call)) * (2 if is_root else 4)


def _slope_by_weight(call: Backward, is_root: bool = False) -> Tensor:
    deviation, result = half_deviation(call) * 2, _own_result(call, is_root)
    if is_root:
        return (deviation * ratio(deviation, result) - result) / _freedom(call) / 2
    return (deviation * deviation - result) / _freedom(call)


def _variance(state: Spread, correction: Scalar) -> Value:
    return state.variance(correction)


def _deviation(state: Spread, correction: Scalar) -> Value:
    return state.deviation(correction)


@op(MOMENTS, family="norm", serves=(), dtypes=FLOATS)
def var_backward(
    state: Spread, x: Element, grad: PerOutput, correction: Scalar, chosen: Chosen
) -> Value:
    slope = grad * 2 / (grad.like(state.size) - correction)
    return chosen.filled(state.centred(x) * slope * state.unit, 0)


@op(MOMENTS, family="norm", serves=(), dtypes=FLOATS)
def std_backward(
    state: Spread, x: Element, grad: PerOutput, correction: Scalar, chosen: Chosen
) -> Value:
    """0 where the deviation is."""
    spread = sqrt(state.scaled_variance(correction))
    slope = grad / (grad.like(state.size) - correction)
    return chosen.filled(state.centred(x) * where(spread.equals(0), 0, 1 / spread) * slope, 0)


def _declare(name: str, finish: Callable[..., Value], plain: Op | None = None, **facts: Any) -> Op:
    """Given the `plain` op, its form that skips NaN."""
    gradient = from_slopes(
        partial(_slope, is_root=finish is _deviation),
        by_weight=[partial(_slope_by_weight, is_root=finish is _deviation)],
        skips_nan=bool(plain),
        uses=("nanmean" if plain else "mean",),
        kernel=None if plain else std_backward if finish is _deviation else var_backward,
    )
    of = PRESENT_MOMENTS if plain else MOMENTS
    return op(of, name=name, on_integers=plain, empty=(math.nan,), gradient=gradient, **facts)(
        finish
    )


var = _declare("var", _variance, companions=("add_batch",))
nanvar = _declare("nanvar", _variance, var, companions=("add_present(size,size_rest)",))
std = _declare("std", _deviation)
nanstd = _declare("nanstd", _deviation, std)


@op(
    MOMENTS,
    empty=(math.nan, math.nan),
    gradient=from_slopes(
        mean_slope, _slope, by_weight=[mean_slope_by_weight, _slope_by_weight], uses=("mean",)
    ),
)
def mean_var(state: Spread, correction: Scalar) -> tuple[Value, Value]:
    return state.mean(), state.variance(correction)


@op(
    MOMENTS,
    form=Form.CHANNELS,
    wide=True,
    empty=(math.nan, 0),
    gradient=from_slopes(mean_slope, lambda call: half_deviation(call) * 4, uses=("mean",)),
)
def batch_norm_stats(state: Spread) -> tuple[Value, Value]:
    return state.mean(), state.m2 * state.unit * state.unit
