"""Largest and smallest elements, and where they are."""

import math
from typing import NamedTuple

from .declare import Element, Statistic, statistic
from .sums import Plain
from .values import ORIGIN, POSITION, Value, fold, identity, isnan, where


def magnitude(kind: str, x: Value) -> Value:
    """The "max" or "min" of |x|, compared as integers: NaN then lies above infinity."""
    return fold(kind, abs(x).bits).view(x.dtype)


def extreme(kind: str, x: Value) -> Value:
    """The "max" or "min" of x; NaN if any element is."""
    best = fold(kind, x)
    return where(isnan(magnitude("max", x)), math.nan, best) if x.is_float else best


def _extreme(kind: str) -> Statistic:
    def of(x: Element) -> Plain:
        return Plain(extreme(kind, x))

    return statistic(f"{kind}imum", of, lambda parts: of(parts.value))


def _extreme_present(kind: str) -> Statistic:
    def of(x: Element) -> Plain:
        return Plain(where(isnan(magnitude("min", x)), math.nan, fold(kind, x)))

    return statistic(f"present_{kind}imum", of, lambda parts: of(parts.value))


class Range(NamedTuple):
    low: Value
    high: Value


def _range(x: Element) -> Range:
    return _merge_ranges(Range(x, x))


def _merge_ranges(parts: Range) -> Range:
    return Range(extreme("min", parts.low), extreme("max", parts.high))


class Located(NamedTuple):
    value: Value
    place: Value


def _located(kind: str) -> Statistic:
    def merge(parts: Located) -> Located:
        x, place = parts
        best = extreme(kind, x)

        def first(hit: Value, when: Value | None = None) -> Value:
            return fold("min", where(hit, place, identity("min", place.dtype)), when=when)

        found = first(x.equals(best))
        if x.is_float:
            found = where(isnan(best), first(isnan(x), when=isnan(best)), found)
        return Located(best, found)

    def of(x: Element) -> Located:
        best, position = merge(Located(x, POSITION))
        return Located(best, ORIGIN + position)

    return statistic(f"first_{kind}imum", of, merge, "search")


EXTREME = {kind: _extreme(kind) for kind in ("max", "min")}
EXTREME_PRESENT = {kind: _extreme_present(kind) for kind in ("max", "min")}
LOCATED = {kind: _located(kind) for kind in ("max", "min")}
RANGE = statistic("range", _range, _merge_ranges)
