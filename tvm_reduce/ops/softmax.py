"""The softmax family. Exponentials are always taken after subtracting the largest element."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..dtypes import FLOATS
from ..expr.elementary import exp, log1p, real
from ..expr.values import Value, fold, total, unless, where
from .declare import Element, Gradient, Op, op, statistic
from .extremes import max_
from .gradients import Backward, Tensor, from_slopes, the_results
from .sums import Plain, add_fields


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


def merge_excess(parts: Excess) -> Excess:
    top = fold("max", parts.top)
    return Excess(top, _rest(parts.rest.like(parts.top), parts.rest, top))


def excess(x: Element) -> Excess:
    x = real(x)
    top = fold("max", x)
    return Excess(top, _rest(x, None, top))


def _careful_excess(x: Element) -> Excess:
    x = real(x)
    top, rest = excess(x)
    if x.dtype == "float32":
        # top + log(sum) may cancel, as it does for log-probabilities. Then float32 will not do.
        doubt = (top < 0) & (top > -45) & (top + log1p(rest) < 0.25)
        rest = where(doubt, _rest(x.astype("float64"), None, top, doubt), rest)
    return Excess(top, rest)


EXCESS = statistic("excess", excess, merge_excess, "exp")
CAREFUL_EXCESS = statistic("careful_excess", _careful_excess, merge_excess, "exp")


def _times(weight: Value, grad: Value) -> Value:
    """The softmax of a fully masked row is NaN, which must not spread if nothing uses the row."""
    return where(grad.equals(0), 0, weight * grad)


def _weighted_sum(x: Element, grad: Element) -> Plain:
    return Plain(total(_times(x, grad)))


def _gradient_sum(x: Element, grad: Element) -> Plain:
    return Plain(total(grad))


@op(statistic("weighted_sum", _weighted_sum, add_fields), family="norm", serves=(), dtypes=FLOATS)
def softmax_backward(state: Plain, x: Element, grad: Element) -> Value:
    """Here and below, `x` is the forward pass's result."""
    return _times(x, grad - state.value)


@op(statistic("gradient_sum", _gradient_sum, add_fields), family="norm", serves=(), dtypes=FLOATS)
def log_softmax_backward(state: Plain, x: Element, grad: Element) -> Value:
    return grad - _times(exp(x), state.value)


def _by_kernel(backward: Op) -> Gradient:
    def of_inputs(call: Backward, grad: Tensor) -> Sequence[Tensor]:
        return [call.alike(backward, call.saved[0], grad)]

    return Gradient(of_inputs, the_results, (backward.name,))


@op(EXPONENTIALS, family="softmax", gradient=_by_kernel(softmax_backward))
def softmax(state: Exponentials, x: Element) -> Value:
    return exp_below(state.top, real(x)) * (1 / state.total)


@op(EXCESS, family="softmax", gradient=_by_kernel(log_softmax_backward))
def log_softmax(state: Excess, x: Element) -> Value:
    return (real(x) - state.top) - where(state.top < math.inf, log1p(state.rest), math.nan)


def _weights(call: Backward) -> Tensor:
    x = call.x
    masked = call.along(max_, x.detach()) == -math.inf if x.numel() else x == 0
    return call.along(softmax, x.masked_fill(masked, 0)).masked_fill(masked, 0)


@op(CAREFUL_EXCESS, empty=(-math.inf,), gradient=from_slopes(_weights, uses=("max", "softmax")))
def logsumexp(state: Excess) -> Value:
    return state.top.like(log1p(state.rest) + state.top)
