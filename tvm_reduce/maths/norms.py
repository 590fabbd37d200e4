"""Vector norms of every order. Each ends as (unit, root), whose product is the norm."""

import math
from collections.abc import Callable
from functools import partial, reduce
from operator import mul
from typing import Any, NamedTuple

import numpy as np

from .declare import Element, Scalar, Statistic, statistic
from .elementary import (
    LN2,
    exp,
    exp2,
    log,
    power_of_two_below,
    real,
    reciprocal_of_power,
    split_log,
)
from .extremes import magnitude
from .sums import (
    Plain,
    Scaled,
    is_far,
    is_tame,
    may_have_left_range,
    merge_scaled,
    scaled_sum,
    unit_for,
)
from .values import Value, any_nonzero, count, fold, isfinite, isnan, sqrt, total, where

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
    def of(x: Element) -> Scaled:
        x = real(x)
        return scaled_sum(abs(x), is_tame(x)) if power == 1 else power_sum(x, power)

    return statistic(f"power_sum{power}", of, partial(merge_scaled, power=power))


def _cube_root(x: Value) -> Value:
    rough = exp(log(x) * (1 / 3))
    newton = rough + (x / (rough * rough) - rough) * (1 / 3)
    return where((x > 0) & isfinite(x), newton, x)


def _nonzero(x: Element) -> Plain:
    return Plain(count(~x.equals(0)))


def _largest(x: Element) -> Plain:
    return Plain(magnitude("max", real(x)))


def _least(x: Element) -> Plain:
    x = real(x)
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
    def of(x: Element, p: Scalar) -> Powers:
        return _powers(x.astype("float64") if wide else real(x), None, p)

    def merge(parts: Powers, p: Scalar) -> Powers:
        return _powers(parts.anchor, parts.total, p)

    return statistic(name, of, merge, "exp")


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


class Norm(NamedTuple):
    statistic: Statistic
    root: Callable[[Any, Value], Root]


SQUARES = _power_sum(2)
NORMS = {
    "0": Norm(
        statistic("nonzero", _nonzero, lambda parts: Plain(total(parts.value))),
        lambda state, p: (p.like(1), p.like(state.value)),
    ),
    "1": Norm(_power_sum(1), lambda state, p: (state.unit, state.total)),
    "2": Norm(SQUARES, lambda state, p: (state.unit, sqrt(state.total))),
    "3": Norm(_power_sum(3), lambda state, p: (state.unit, _cube_root(state.total))),
    "inf": Norm(
        statistic("largest", _largest, lambda parts: _largest(parts.value)),
        lambda state, p: _as_root(state),
    ),
    "neginf": Norm(
        statistic("least", _least, lambda parts: _least(parts.value)),
        lambda state, p: _as_root(state),
    ),
    "p": Norm(_general("powers", wide=False), _general_root),
    # The root multiplies every error by 1 / p, so a small p needs float64 throughout.
    "small_p": Norm(_general("wide_powers", wide=True), _general_root),
}


_OWN_PATHS = {0: "0", 1: "1", 2: "2", 3: "3", math.inf: "inf", -math.inf: "neginf"}


def order_name(p: float) -> str:
    """The key in NORMS for order p."""
    return _OWN_PATHS.get(p) or ("small_p" if abs(p) < 0.5 else "p")
