"""Sums of exponentials, always taken after subtracting the largest element."""

import math
from typing import NamedTuple

from .declare import Element, IndexPerOutput, Integer, statistic
from .elementary import exp, log1p, real
from .sums import Plain, Scaled, merge_scaled, scaled_sum
from .values import ORIGIN, POSITION, Value, count, fold, negative_zero, total, unless, where


class Exponentials(NamedTuple):
    """The sum of exp(x - top)."""

    top: Value
    total: Value


def exp_below(top: Value, x: Value) -> Value:
    """exp(x - top). A masked stretch must count as 0 in a merge, not as exp(-inf + inf)."""
    return exp(x - where(top > -math.inf, top, 0))


def _exponentials(x: Value, weight: Value | None) -> Exponentials:
    top = fold("max", x)
    term = exp_below(top, x)
    return Exponentials(top, total(term if weight is None else term * weight))


def _of_elements(x: Element) -> Exponentials:
    return _exponentials(real(x), None)


EXPONENTIALS = statistic("exponentials", _of_elements, lambda parts: _exponentials(*parts), "exp")


class Excess(NamedTuple):
    """The sum of exp(x - top), less the 1 of the largest element, which would drown tiny terms."""

    top: Value
    rest: Value


def _rest(x: Value, extra: Value | None, top: Value, when: Value | None = None) -> Value:
    tied, term = x.equals(top), exp(x - top)
    others = unless(tied, term) if extra is None else where(tied, extra, term * (1 + extra))
    return total(others, when) + (total(where(tied, x.bits.like(1), 0), when) - 1)


def _merge_excess(parts: Excess) -> Excess:
    top = fold("max", parts.top)
    return Excess(top, _rest(parts.rest.like(parts.top), parts.rest, top))


def _excess(x: Element) -> Excess:
    x = real(x)
    top = fold("max", x)
    return Excess(top, _rest(x, None, top))


def _careful_excess(x: Element) -> Excess:
    x = real(x)
    top, rest = _excess(x)
    if x.dtype == "float32":
        # top + log(sum) may cancel, as it does for log-probabilities. Then float32 will not do.
        doubt = (top < 0) & (top > -45) & (top + log1p(rest) < 0.25)
        rest = where(doubt, _rest(x.astype("float64"), None, top, doubt), rest)
    return Excess(top, rest)


EXCESS = statistic("excess", _excess, _merge_excess, "exp")
CAREFUL_EXCESS = statistic("careful_excess", _careful_excess, _merge_excess, "exp")


class Target(NamedTuple):
    """`Excess`, and the logit of the target class."""

    top: Value
    rest: Value
    picked: Value


def is_target(target: Value) -> Value:
    """Picking by comparison reads nothing by index, whatever the target holds."""
    return POSITION.equals((target - ORIGIN).at_least(-(2**31)).at_most(2**31 - 1))


def _target(x: Element, target: IndexPerOutput) -> Target:
    x = real(x)
    return Target(*_excess(x), fold("max", where(is_target(target), x, -math.inf)))


def _merge_targets(parts: Target) -> Target:
    return Target(*_merge_excess(Excess(parts.top, parts.rest)), fold("max", parts.picked))


TARGET = statistic("target", _target, _merge_targets, "exp")


def is_outside(target: Value, classes: Value) -> Value:
    return (target < 0) | ~(target < classes)


def _invalid_targets(x: Element, ignore_index: Integer, classes: Integer) -> Plain:
    x = real(x)  # Exact for any class, and wraps nothing.
    return Plain(count(is_outside(x, classes) & ~x.equals(ignore_index)))


statistic("invalid_targets", _invalid_targets, lambda parts: Plain(total(parts.value)))


class Tally(NamedTuple):
    """The scaled sum of marked losses, and how many were used and out of range."""

    unit: Value
    total: Value
    used: Value
    invalid: Value


def _tally(x: Element) -> Tally:
    ignored = x.bits.equals(negative_zero(x).bits)
    return Tally(*scaled_sum(x, tame=False), count(~ignored), count(x < 0))


def _merge_tallies(parts: Tally) -> Tally:
    return Tally(*merge_scaled(Scaled(*parts[:2])), total(parts.used), total(parts.invalid))


TALLY = statistic("tally", _tally, _merge_tallies)
