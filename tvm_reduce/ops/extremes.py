"""Largest and smallest elements, and where they are."""

import math
from collections.abc import Callable
from typing import Annotated, NamedTuple

from ..dtypes import FLOATS
from ..expr.program import Role
from ..expr.values import ORIGIN, POSITION, Value, fold, identity, isnan, total, where
from .declare import OPS, Argument, Element, Group, Op, PerOutput, Statistic, op, statistic
from .gradients import Backward, Tensor, from_slopes
from .selection import Chosen, Selection
from .sums import Plain

INITIAL = ("initial_high", "initial_low")
"""The halves of the bits of `initial`, as int64 or float64. A scalar holds only 53 bits."""
Half = Annotated[Value | None, Argument(Role.SCALAR, "int64", is_optional=True)]


def _joined(initial_high: Half, initial_low: Half) -> Value | None:
    return initial_high and initial_low and (initial_high << 32) + initial_low


InitialBits = Annotated[Value | None, Group(_joined)]


def magnitude(kind: str, x: Value) -> Value:
    """The "max" or "min" of |x|, compared as integers: NaN then lies above infinity."""
    return fold(kind, abs(x).bits).view(x.dtype)


def extreme(kind: str, x: Value) -> Value:
    """The "max" or "min" of x; NaN if any element is."""
    best = fold(kind, x)
    return where(isnan(magnitude("max", x)), math.nan, best) if x.is_float else best


def _losing(kind: str, x: Value, chosen: Selection) -> Value:
    """x, where no element that is left out can win."""
    is_bool = x.op == "min"
    return chosen.filled(x, int(kind == "min") if is_bool else identity(kind, x.dtype))


def _extreme(kind: str) -> Statistic:
    def of(x: Element, chosen: Chosen) -> Plain:
        return Plain(extreme(kind, _losing(kind, x, chosen)))

    return statistic(f"{kind}imum", of, lambda parts: of(parts.value, Selection()))


def _extreme_present(kind: str) -> Statistic:
    def of(x: Element, chosen: Chosen) -> Plain:
        x = chosen.filled(x, math.nan)
        return Plain(where(isnan(magnitude("min", x)), math.nan, fold(kind, x)))

    return statistic(f"present_{kind}imum", of, lambda parts: of(parts.value, Selection()))


def _finish(kind: str, skips_nan: bool) -> Callable[..., Value]:
    def finish(state: Plain, bits: InitialBits) -> Value:
        value = state.value
        if bits is None:
            return value
        initial = value.like(bits.view("float64") if value.is_float else bits)
        better = initial.at_least(value) if kind == "max" else initial.at_most(value)
        if not value.is_float:
            return better
        return where(isnan(value if skips_nan else initial), initial, better)

    return finish


class Range(NamedTuple):
    low: Value
    high: Value


def _range(x: Element, chosen: Chosen) -> Range:
    return _merge_ranges(Range(_losing("min", x, chosen), _losing("max", x, chosen)))


def _merge_ranges(parts: Range) -> Range:
    return Range(extreme("min", parts.low), extreme("max", parts.high))


class Located(NamedTuple):
    value: Value
    place: Value


_NOWHERE = identity("min", "int64")
"""The place of the extreme of no elements."""


def _located(kind: str, skips_nan: bool) -> Statistic:
    def merge(parts: Located) -> Located:
        x, place = parts
        best = fold(kind, x) if skips_nan else extreme(kind, x)

        def first(hit: Value, when: Value | None = None) -> Value:
            return fold("min", where(hit, place, identity("min", place.dtype)), when=when)

        found = first(x.equals(best))
        if x.is_float and not skips_nan:
            found = where(isnan(best), first(isnan(x), when=isnan(best)), found)
        return Located(best, found)

    def of(x: Element, chosen: Chosen) -> Located:
        nowhere = identity("min", POSITION.dtype)
        best, position = merge(Located(_losing(kind, x, chosen), chosen.filled(POSITION, nowhere)))
        if skips_nan or chosen.kept:
            return Located(best, where(position < nowhere, ORIGIN + position, _NOWHERE))
        return Located(best, ORIGIN + position)

    return statistic(f"first_{'present_' * skips_nan}{kind}imum", of, merge, "search")


def _place(state: Located, chosen: Chosen) -> Value:
    """0 if all is masked, as in NumPy."""
    return where(state.place < _NOWHERE, state.place, 0) if chosen.kept else state.place


def _place_of_present(state: Located) -> Value:
    return where(state.place < _NOWHERE, state.place, -1)


def share_of_ties(call: Backward, x: Tensor, extreme: Tensor) -> Tensor:
    tied = call.if_used((x == extreme) | (x.isnan() & extreme.isnan()))
    return tied / call.count(tied).clamp(min=1)


def _slope(name: str) -> Callable[[Backward], Tensor]:
    def slope(call: Backward) -> Tensor:
        x = call.x
        return share_of_ties(call, x, x if call.is_empty else call.along(OPS[name], x.detach()))

    return slope


class Ties(NamedTuple):
    value: Value
    number: Value


def _is_tied(x: Value, best: Value) -> Value:
    """If any element is NaN, so is the extreme."""
    return x.equals(best) | isnan(x)


def _backward(kind: str) -> Op:
    """Tied extremes share the gradient."""

    def of(x: Element, chosen: Chosen) -> Ties:
        best = extreme(kind, _losing(kind, x, chosen))
        return Ties(best, chosen.only(_is_tied(x, best)).size)

    def merge(parts: Ties) -> Ties:
        best = extreme(kind, parts.value)
        return Ties(best, total(where(_is_tied(parts.value, best), parts.number, 0)))

    def finish(
        state: Ties, x: Element, grad: PerOutput, chosen: Chosen, bits: InitialBits
    ) -> Value:
        best = _finish(kind, False)(Plain(state.value), bits)
        share = where(_is_tied(state.value, best), grad / state.number, 0)
        return chosen.only(_is_tied(x, state.value)).filled(share, 0)

    ties = statistic(f"tied_{kind}ima", of, merge, "search", dtypes=FLOATS)
    return op(ties, name=f"{kind}_backward", family="norm", serves=(), dtypes=FLOATS)(finish)


def _declare(kind: str) -> tuple[Op, Op, Op, Op]:
    """The extreme and its index, each with the form that skips NaN."""
    present = f"nan{kind}"
    plain = op(
        _extreme(kind), name=kind, gradient=from_slopes(_slope(kind), kernel=_backward(kind))
    )(_finish(kind, False))
    gradient = from_slopes(_slope(present), skips_nan=True)
    skipping = op(_extreme_present(kind), name=present, on_integers=plain, gradient=gradient)
    index = op(_located(kind, False), name=f"arg{kind}")(_place)
    present_index = op(
        _located(kind, True),
        name=f"nanarg{kind}",
        refusal="x has an all-NaN slice, which has no index",
    )
    return plain, skipping(_finish(kind, True)), index, present_index(_place_of_present)


max_, nanmax, argmax, nanargmax = _declare("max")
min_, nanmin, argmin, nanargmin = _declare("min")


@op(
    statistic("range", _range, _merge_ranges),
    gradient=from_slopes(_slope("min"), _slope("max"), uses=("min", "max")),
)
def minmax(state: Range) -> tuple[Value, Value]:
    return state.low, state.high
