"""The state of `Moments`, which takes in a batch's statistic in place.

Each running sum keeps what rounding cut off, so a long stream does not drift.
"""

import math
from typing import Annotated, Any, NamedTuple

from ..expr.elementary import reciprocal_of_power
from ..expr.program import Role
from ..expr.values import Value, isfinite, isnan, where, where_each
from .declare import Argument, Element, Group, Op, Scalar, Statistic, op, statistic
from .moments import MOMENTS, PRESENT_MOMENTS, Spread, merge_moments
from .units import is_far, unit_for

Field = Annotated[Value, Argument(Role.OUTPUT, "float64")]
OwnSize = Annotated[Value | None, Argument(Role.OUTPUT, "float64", is_optional=True)]
OWN_SIZES = ("size", "size_rest")
"""Only a state whose outputs may differ in their counts has these."""


class Running(NamedTuple):
    """As `Spread`. Here `size` has no unit, and `m2` counts in `weight_unit_of(size)`."""

    unit: Value
    pivot: Value
    offset: Value
    m2: Value
    m2_rest: Value
    size: Value
    size_rest: Value | None


def _running(
    unit: Field,
    pivot: Field,
    offset: Field,
    m2: Field,
    m2_rest: Field,
    size: OwnSize,
    size_rest: OwnSize,
    seen: Scalar,
) -> Running:
    return Running(unit, pivot, offset, m2, m2_rest, size or seen, size_rest)


def weight_unit_of(size: Value) -> Value:
    return unit_for(size, is_far(size, 0.125))


def _exact_sum(first: Value, second: Value) -> tuple[Value, Value]:
    """The rounded sum, and what it lacks."""
    rounded = first + second
    taken = rounded - first
    rest = (first - (rounded - taken)) + (second - taken)
    return rounded, where(isfinite(rounded), rest, 0)


def _common_unit(*states: Running | Spread) -> tuple[Value, list[Value]]:
    """With the factor that takes each state to it. One that is all zeros must not set the unit."""
    units = [
        where(each.pivot.equals(0) & each.offset.equals(0) & each.m2.equals(0), 0, each.unit)
        for each in states
    ]
    largest = units[0].at_least(units[1])
    common = where(largest > 0, largest, 1)
    return common, [unit * reciprocal_of_power(common) for unit in units]


def _add(state: Spread, old: Annotated[Running, Group(_running)]) -> tuple[Value, ...]:
    """Chan's formula, as a step from the mean of the heavier side."""
    new = Spread(*(each and each.astype("float64") for each in state))  # type: ignore[arg-type]
    if new.total:
        mean = new.total / new.size
        precise = where_each(abs(new.pivot) > abs(mean) * 8, (mean, mean.like(0)), new[2:4])
        new = new._replace(pivot=precise[0], offset=precise[1])
    unit, (old_factor, new_factor) = _common_unit(old, new)
    new_weight_unit = new.weight_unit or unit.like(1)
    added = new.size * new_weight_unit
    size, size_rest = _exact_sum(old.size, added + (old.size_rest or 0))
    old_share, new_share = (where(size > 0, each / size, 0) for each in (old.size, added))

    pivots = (old.pivot * old_factor, new.pivot * new_factor)
    offsets = (old.offset * old_factor, new.offset * new_factor)
    gap, is_new_heavier = (pivots[1] - pivots[0]) + (offsets[1] - offsets[0]), added > old.size
    base = where(is_new_heavier, *pivots[::-1])
    step = where(is_new_heavier, offsets[1] - gap * old_share, offsets[0] + gap * new_share)
    pivot, offset = _exact_sum(base, where(isfinite(gap), step, 0))
    offset = where(isfinite(gap), offset, offsets[0] + offsets[1])
    offset = where(isnan(new.m2) & isfinite(offset), math.nan, offset)  # A weight was negative.

    per_weight = reciprocal_of_power(weight_unit_of(size))
    kept = weight_unit_of(old.size) * per_weight
    between = gap * gap * (old.size.at_most(added) * per_weight * old_share.at_least(new_share))
    within = new.m2 * (new_weight_unit * per_weight) * new_factor * new_factor
    m2, m2_rest = (each * kept * old_factor * old_factor for each in (old.m2, old.m2_rest))
    fields = (unit, pivot, offset, *_exact_sum(m2, within + between + m2_rest))
    return (*fields, size, size_rest) if old.size_rest else fields


def _stored(
    x: Element, own_size: Element, own_unit: Element, own_offset: Element, own_m2: Element
) -> Spread:
    """x holds the pivots of a running state."""
    weight_unit = weight_unit_of(own_size)
    size = own_size * reciprocal_of_power(weight_unit)
    total = size * (x + own_offset)
    return merge_moments(Spread(size, own_unit, x, own_offset, own_m2, weight_unit, total))


_IN_FLOAT64: dict[str, Any] = {"dtypes": ("float64",), "is_rare": True}
_STORED = statistic("stored_moments", _stored, merge_moments, "moments", **_IN_FLOAT64)


@op(_STORED, serves=(), **_IN_FLOAT64)
def read_state(state: Spread, correction: Scalar, which: Scalar) -> Value:
    """The mean, variance or deviation, for `which` 0, 1 or 2."""
    spread = where(which < 2, state.variance(correction), state.deviation(correction))
    return where(which < 1, state.mean(), spread)


def _adding(name: str, of: Statistic, **facts: Any) -> Op:
    return op(of, name=name, serves=(), wide=True, updates=Running._fields, **facts)(_add)


add_state = _adding("add_state", _STORED, **_IN_FLOAT64)
_COMPANIONS = (read_state.name, add_state.name, add_state.given(*OWN_SIZES).name)
add_batch = _adding("add_batch", MOMENTS, companions=_COMPANIONS)
add_present = _adding("add_present", PRESENT_MOMENTS, on_integers=add_batch, companions=_COMPANIONS)
