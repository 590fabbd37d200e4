"""Largest and smallest elements, and where they are."""

import math
from collections.abc import Callable
from typing import NamedTuple

from ..expr.values import ORIGIN, POSITION, Value, fold, identity, isnan, where
from .declare import OPS, Element, Op, Statistic, op, statistic
from .gradients import Backward, Tensor, from_slopes
from .sums import Plain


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


def share_of_ties(call: Backward, x: Tensor, extreme: Tensor) -> Tensor:
    tied = (x == extreme) | (x.isnan() & extreme.isnan())
    return tied / call.count(tied)


def _slope(name: str, skips_nan: bool = False) -> Callable[[Backward], Tensor]:
    def slope(call: Backward) -> Tensor:
        x = call.x
        share = share_of_ties(call, x, call.along(OPS[name], x.detach()) if x.numel() else x)
        return share.masked_fill(x.isnan(), 0) if skips_nan else share

    return slope


def _declare(kind: str) -> tuple[Op, Op, Op]:
    """The extreme, the one that skips NaN, and its index."""
    present = f"nan{kind}"
    gradient = from_slopes(_slope(kind))
    plain = op(_extreme(kind), name=kind, gradient=gradient)(lambda state: state.value)
    gradient = from_slopes(_slope(present, skips_nan=True))
    skipping = op(_extreme_present(kind), name=present, on_integers=plain, gradient=gradient)
    index = op(_located(kind), name=f"arg{kind}")(lambda state: state.place)
    return plain, skipping(plain.finish), index


max_, nanmax, argmax = _declare("max")
min_, nanmin, argmin = _declare("min")


@op(
    statistic("range", _range, _merge_ranges),
    gradient=from_slopes(_slope("min"), _slope("max"), uses=("min", "max")),
)
def minmax(state: Range) -> tuple[Value, Value]:
    return state.low, state.high
