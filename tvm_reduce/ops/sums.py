"""Sums and products that cannot overflow on the way, and the scaling that they share."""

import math
from typing import Any, NamedTuple

import numpy as np

from ..dtypes import INTEGERS, ITEMSIZE
from ..expr.elementary import power_of_two_below, real, reciprocal_of_power
from ..expr.values import SIZE, Value, count, fold, isnan, total, unless, where
from .declare import Element, op, statistic
from .gradients import Backward, Tensor, from_slopes, nothing


def is_tame(x: Value) -> bool:
    """Whether x was widened from a type too narrow for its squares and cubes to leave range."""
    return x.op == "cast"


def bound(like: Value, reach: float) -> float:
    """The power of two that lies a share `reach` of the way through a dtype's exponents."""
    return 2.0 ** int(np.finfo(like.dtype).maxexp * reach)


def is_far(size: Value, reach: float) -> Value:
    return (size > bound(size, reach)) | ((size < bound(size, -reach)) & (size > 0))


def may_have_left_range(powers: Value, nonzero: Value) -> Value:
    """Whether a sum of powers is too large to merge, or so small that its terms lost digits."""
    return (powers > bound(powers, 0.7)) | ((powers < bound(powers, -0.7)) & nonzero)


def unit_for(peak: Value, needed: Value) -> Value:
    """A power of two that brings `peak` near 1, or else 1."""
    return where(needed, power_of_two_below(peak), 1)


def common_unit(unit: Value, blank: Value) -> tuple[Value, Value]:
    """The unit for a merge, and the factor that takes each part to it.

    A `blank` part is all zeros, so its unit must not make the other parts underflow.
    """
    largest = fold("max", where(blank, 0, unit))
    common = where(largest > 0, largest, 1)
    return common, where(blank, 0, unit * reciprocal_of_power(common))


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


def _real_sum(x: Element) -> Scaled:
    if ITEMSIZE[x.dtype] <= 2:
        return Scaled(real(x).like(1), real(integer_total(x)))
    return scaled_sum(real(x), is_tame(real(x)))


REAL_SUM = statistic("real_sum", _real_sum, merge_scaled)


class Present(NamedTuple):
    """The scaled sum and the number of the elements that are not NaN."""

    unit: Value
    total: Value
    size: Value


def _present_sum(x: Element) -> Present:
    return Present(*scaled_sum(unless(isnan(x), x), is_tame(x)), count(~isnan(x)))


def _merge_present(parts: Present) -> Present:
    return Present(*merge_scaled(Scaled(parts.unit, parts.total)), total(parts.size))


PRESENT_SUM = statistic("present_sum", _present_sum, _merge_present)


class Plain(NamedTuple):
    """A state that is its own result."""

    value: Value


def add_fields(parts: Any) -> Any:
    """Merges a state whose fields are all plain sums."""
    return type(parts)(*map(total, parts))


def _exact_type(x: Value) -> str:
    """NumPy's type for sums and products of integers; bool is decoded by a `min`."""
    return "uint64" if x.dtype.startswith("u") and x.op != "min" else "int64"


def _integer_sum(x: Element) -> Plain:
    result = _exact_type(x)
    return Plain(
        (integer_total(x) if ITEMSIZE[x.dtype] <= 2 else total(x.astype(result))).astype(result)
    )


INTEGER_SUM = statistic("integer_sum", _integer_sum, add_fields)


def _product(x: Element) -> Plain:
    return Plain(fold("mul", x.astype("float64" if x.is_float else _exact_type(x))))


PRODUCT = statistic("product", _product, lambda parts: Plain(fold("mul", parts.value)))


@op(INTEGER_SUM, serves=(), dtypes=INTEGERS, empty=(0,))
def exact_sum(state: Plain) -> Value:
    return state.value


@op(REAL_SUM, on_integers=exact_sum, empty=(0,), gradient=from_slopes(lambda _: 1, saves=nothing))
def sum_(state: Scaled) -> Value:
    return state.total * state.unit


nansum = op(
    PRESENT_SUM,
    name="nansum",
    on_integers=exact_sum,
    empty=(0,),
    gradient=from_slopes(lambda call: ~call.x.isnan()),
)(sum_.finish)


def mean_slope(call: Backward) -> float:
    return 1 / max(1, call.size)


@op(REAL_SUM, empty=(math.nan,), gradient=from_slopes(mean_slope, saves=nothing))
def mean(state: Scaled) -> Value:
    return state.total / SIZE * state.unit


def _nanmean_slope(call: Backward) -> Tensor:
    present = ~call.x.isnan()
    return present / call.count(present).clamp(min=1)


@op(PRESENT_SUM, on_integers=mean, empty=(math.nan,), gradient=from_slopes(_nanmean_slope))
def nanmean(state: Present) -> Value:
    return state.total / state.size * state.unit


def _product_of_others(call: Backward) -> Tensor:
    """Without dividing, as elements may be zero."""
    x, axes = call.x, call.axes
    last = tuple(range(x.ndim - len(axes), x.ndim))
    moved = x.movedim(axes, last).double()
    rows = moved.reshape(*moved.shape[: x.ndim - len(axes)], call.size)

    def before(values: Tensor) -> Tensor:
        return values.new_ones(values.shape).slice_scatter(values[..., :-1], -1, 1).cumprod(-1)

    return (before(rows) * before(rows.flip(-1)).flip(-1)).reshape(moved.shape).movedim(last, axes)


@op(PRODUCT, empty=(1,), gradient=from_slopes(_product_of_others))
def prod(state: Plain, x: Element) -> Value:
    return x.like(state.value) if x.is_float else state.value
