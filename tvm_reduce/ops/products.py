"""Products, which accumulate in float64 or in 64-bit integers."""

from typing import NamedTuple

from ..dtypes import FLOATS
from ..expr.values import ORIGIN, POSITION, Value, fold, identity, is_at, where
from .declare import Element, PerOutput, op, statistic
from .gradients import Backward, Tensor, from_slopes
from .selection import Chosen
from .sums import Plain, exact_type


def _product(x: Element, chosen: Chosen) -> Plain:
    return Plain(
        fold("mul", chosen.filled(x, 1).astype("float64" if x.is_float else exact_type(x)))
    )


PRODUCT = statistic("product", _product, lambda parts: Plain(fold("mul", parts.value)))


class Factors(NamedTuple):
    """The factor nearest to 0, its place, and the product of all others."""

    least: Value
    place: Value
    others: Value


def _set_apart(x: Value, place: Value, rest: Value | None) -> Factors:
    # As integers, magnitudes have an order even if they are NaN.
    is_least = abs(x).bits.equals(fold("min", abs(x).bits))
    first = fold("min", where(is_least, place, identity("min", place.dtype)))
    least, others = (fold("mul", where(place.equals(first), *pair)) for pair in ((x, 1), (1, x)))
    return Factors(least, first, others * fold("mul", rest) if rest else others)


def _factors(x: Element, chosen: Chosen) -> Factors:
    least, position, others = _set_apart(chosen.filled(x, 1).astype("float64"), POSITION, None)
    return Factors(least, ORIGIN + position, others)


@op(
    statistic(
        "factors", _factors, lambda parts: _set_apart(*parts), "search", dtypes=FLOATS, is_rare=True
    ),
    family="norm",
    serves=(),
    dtypes=FLOATS,
    is_rare=True,
)
def prod_backward(state: Factors, x: Element, grad: PerOutput, chosen: Chosen) -> Value:
    """Only a factor that is no smaller than `least` is divided by, so zeros need no other way."""
    ratio = where(is_at(state.place), 1, where(x.equals(0), 0, state.least / x))
    return chosen.filled(ratio * (state.others * grad), 0)


def _product_of_others(call: Backward) -> Tensor:
    """Without dividing, so that a second derivative is right at zeros too."""
    x, axes = call.x, call.axes
    last = tuple(range(x.ndim - len(axes), x.ndim))
    moved = x.movedim(axes, last).double()
    rows = moved.reshape(*moved.shape[: x.ndim - len(axes)], call.size)

    def before(values: Tensor) -> Tensor:
        return values.new_ones(values.shape).slice_scatter(values[..., :-1], -1, 1).cumprod(-1)

    return (before(rows) * before(rows.flip(-1)).flip(-1)).reshape(moved.shape).movedim(last, axes)


@op(PRODUCT, empty=(1,), gradient=from_slopes(_product_of_others, kernel=prod_backward))
def prod(state: Plain, x: Element) -> Value:
    return x.like(state.value) if x.is_float else state.value
