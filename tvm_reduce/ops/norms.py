"""Vector norms of every order. Each ends as (unit, root), whose product is the norm."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from operator import mul
from typing import Any, NamedTuple

import numpy as np

from ..dtypes import largest_number
from ..expr.elementary import (
    LN2,
    exp,
    exp2,
    log,
    power_of_two_below,
    real,
    reciprocal_of_power,
    split_log,
)
from ..expr.values import Value, any_nonzero, fold, isfinite, isnan, sqrt, total, where
from .declare import (
    OPS,
    Element,
    Gradient,
    NotNegative,
    Scalar,
    Statistic,
    When,
    choose,
    op,
    statistic,
)
from .extremes import magnitude, share_of_ties
from .gradients import Backward, Tensor, all_inputs, from_slopes, widened
from .selection import Chosen, Selection
from .sums import Plain, Scaled, add_fields, merge_scaled, scaled_sum
from .units import is_far, is_tame, may_have_left_range, unit_for

Root = tuple[Value, Value]


def power_sum(x: Value, power: int) -> Scaled:
    """Run the plain sum of |x|**power, and again in other units where x is huge or tiny."""

    def term(y: Value) -> Value:
        return reduce(mul, [y if power == 2 else abs(y)] * power)

    plain = total(term(x))
    if is_tame(x):
        return Scaled(x.like(1), plain)
    far = may_have_left_range(plain, any_nonzero(x))
    unit = unit_for(fold("max", abs(x), when=far), far)
    return Scaled(unit, where(far, total(term(x * reciprocal_of_power(unit)), when=far), plain))


def _power_sum(power: int) -> Statistic:
    def of(x: Element, chosen: Chosen) -> Scaled:
        x = chosen.filled(real(x), 0)
        return scaled_sum(abs(x), is_tame(x)) if power == 1 else power_sum(x, power)

    return statistic(f"power_sum{power}", of, lambda parts: merge_scaled(parts, power))


def _cube_root(x: Value) -> Value:
    rough = exp(log(x) * (1 / 3))
    newton = rough + (x / (rough * rough) - rough) * (1 / 3)
    return where((x > 0) & isfinite(x), newton, x)


def _nonzero(x: Element, chosen: Chosen) -> Plain:
    return Plain(chosen.only(~x.equals(0)).size)


def _largest(x: Element, chosen: Chosen) -> Plain:
    return Plain(magnitude("max", chosen.filled(real(x), 0)))


def _least(x: Element, chosen: Chosen) -> Plain:
    x = chosen.filled(real(x), math.inf)
    return Plain(where(isnan(magnitude("max", x)), math.nan, magnitude("min", x)))


def _as_root(state: Plain) -> Root:
    unit = unit_for(state.value, is_far(state.value, 0.5))
    return unit, state.value * reciprocal_of_power(unit)


class Powers(NamedTuple):
    """The sum of (|x| / anchor)**p, where anchor is the |x| that contributes most."""

    anchor: Value
    total: Value


def _split_log_of_any(x: Value) -> tuple[Value, Value]:
    info = np.finfo(x.dtype)
    subnormal = x < float(info.tiny)
    exponent, rest = split_log(where(subnormal, x * 2.0**info.nmant, x))
    return where(subnormal, exponent - info.nmant, exponent), rest


def _powers(x: Value, weight: Value | None, p: Value) -> Powers:
    largest = magnitude("max", x)
    anchor = where(isnan(largest) | (p > 0), largest, magnitude("min", x))
    # The ratio itself could underflow where its p-th power does not, so subtract logarithms.
    exponent, rest = _split_log_of_any(abs(x))
    anchor_exponent, anchor_rest = _split_log_of_any(anchor)
    log2_ratio = (exponent - anchor_exponent) + (rest - anchor_rest) * (1 / LN2)
    term = exp2((log2_ratio * p.at_least(-1e30).at_most(1e30)).at_most(0))
    term = term if weight is None else term * weight
    return Powers(anchor, total(where((abs(x) > 0) & isfinite(x), term, 0)).at_least(1))


def _general(name: str, wide: bool) -> Statistic:
    def of(x: Element, ord: Scalar, chosen: Chosen) -> Powers:
        x = x.astype("float64") if wide else real(x)
        return _powers(chosen.filled(x, where(ord > 0, x.like(0), math.inf)), None, ord)

    def merge(parts: Powers, ord: Scalar) -> Powers:
        return _powers(parts.anchor, parts.total, ord)

    return statistic(name, of, merge, "exp", is_rare=wide)


def _general_root(state: Powers, p: Value) -> Root:
    # In float64, as the exponent may be large; in thirds, as the whole power may not fit.
    anchor = state.anchor.astype("float64")
    third = exp((log(state.total.astype("float64")) / (3 * p)).at_most(700))
    unit = power_of_two_below(anchor * third * third * third)
    scale = reciprocal_of_power(unit)
    # Scaled first, the anchor could underflow; scaled last, its product could overflow.
    start = where(isfinite(anchor * third), anchor * third * scale, anchor * scale * third)
    root = start * third * third
    return unit, where((anchor > 0) & isfinite(anchor), root, anchor)


def floor_for(eps: Value, like: Value) -> Value:
    """What is left of a positive eps that underflows."""
    return where(eps > 0, like.like(float(np.finfo(like.dtype).tiny)), 0)


def _slope(call: Backward) -> Tensor:
    x, order = call.x, call.scalars[0]
    if order == 0 or call.is_empty:
        return x.new_zeros(x.shape)
    if order == 1:
        return x.sign()
    norm = call.along(choose("vector_norm", order), x, order)
    if math.isinf(order):
        return x.sign() * share_of_ties(call, x.abs(), norm)
    # The kernel gives x / norm even where the norm itself overflows.
    ratio = call.along(choose("normalize", order), x, order, math.ulp(0)).masked_fill(norm == 0, 0)
    if order == 2:
        return ratio
    return ratio.sign() * ratio.masked_fill(ratio == 0, 1).abs() ** (order - 1)


def _normalize_gradient(call: Backward, grad: Tensor) -> Sequence[Tensor]:
    grad, (order, eps) = call.if_used(widened(grad)), call.scalars
    norm = call.along(choose("vector_norm", order), call.x, order)
    divisor = norm.clamp(min=eps)
    along = call.count(grad * (call.x / divisor)) * (norm >= eps)
    found = (grad - along * _slope(call)) / divisor
    largest = largest_number(str(call.dtype).removeprefix("torch."))
    # At a zero norm, 1 / eps may not fit.
    return [call.if_used(found.clamp(-largest, largest).where(norm < eps, found))]


def _declare(
    name: str, orders: tuple[float, float], of: Statistic, root_of: Callable[[Any, Value], Root]
) -> None:
    """The norm, and the division by it, for a range of orders."""
    when, names = When("ord", *orders), (f"norm_{name}", f"normalize_{name}")
    has_identity, is_rare = orders[1] > -math.inf, OPS[of.name].is_rare

    @op(
        of,
        name=names[0],
        serves=("vector_norm",),
        when=when,
        is_rare=is_rare,
        empty=(0,) if has_identity else None,
        empty_if_negative=(math.inf,),
        gradient=from_slopes(_slope, uses=names),
    )
    def vector_norm(state: Any, x: Element, ord: Scalar) -> Value:
        unit, root = root_of(state, ord)
        return real(x).like(unit * root)

    @op(
        of,
        name=names[1],
        family="norm",
        serves=("normalize",),
        is_rare=orders[0] not in (1, 2),
        when=when,
        gradient=Gradient(_normalize_gradient, all_inputs, names),
    )
    def normalize(state: Any, x: Element, ord: Scalar, eps: NotNegative, chosen: Chosen) -> Value:
        x = real(x)
        unit, root = root_of(state, ord)
        scale = reciprocal_of_power(unit)
        if root.dtype != x.dtype:  # Bring the pair into the range of x's own type.
            scale = reciprocal_of_power(power_of_two_below(x.like(unit * root)))
            root = root * unit * scale
        floor = floor_for(eps, x).at_least(x.like(eps) * scale)
        return chosen.filled(x * scale * (1 / root.like(floor).at_least(root)), 0)


SQUARES = _power_sum(2)
_NONZERO = statistic("nonzero", _nonzero, add_fields)
_LARGEST = statistic("largest", _largest, lambda parts: _largest(parts.value, Selection()))
_LEAST = statistic("least", _least, lambda parts: _least(parts.value, Selection()), is_rare=True)
_BELOW_HALF = math.nextafter(0.5, 0)

_declare("2", (2, 2), SQUARES, lambda state, _: (state.unit, sqrt(state.total)))
_declare("1", (1, 1), _power_sum(1), lambda state, _: (state.unit, state.total))
_declare("0", (0, 0), _NONZERO, lambda state, order: (order.like(1), order.like(state.value)))
_declare("3", (3, 3), _power_sum(3), lambda state, _: (state.unit, _cube_root(state.total)))
_declare("inf", (math.inf, math.inf), _LARGEST, lambda state, _: _as_root(state))
_declare("neginf", (-math.inf, -math.inf), _LEAST, lambda state, _: _as_root(state))
# The root multiplies every error by 1 / p, so a small p needs float64 throughout.
_declare("small_p", (-_BELOW_HALF, _BELOW_HALF), _general("wide_powers", wide=True), _general_root)
_declare("p", (-math.inf, math.inf), _general("powers", wide=False), _general_root)
