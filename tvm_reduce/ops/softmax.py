"""The softmax family. Exponentials are always taken after subtracting the largest element."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..dtypes import FLOATS
from ..expr.elementary import exp, log, log1p, real, reciprocal_of_power
from ..expr.values import Value, fold, isfinite, isnan, total, unless, where, where_each
from .declare import Element, Gradient, Op, op, statistic
from .extremes import max_
from .gradients import Backward, Tensor, from_slopes, the_results
from .selection import Chosen, Selection, Weighed
from .sums import Plain, add_fields
from .units import common_unit, is_far, unit_for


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


def _logits(x: Value, chosen: Selection) -> Value:
    return chosen.filled(real(x), -math.inf)


def _of_elements(x: Element, chosen: Chosen) -> Exponentials:
    return _exponentials(_logits(x, chosen), None)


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


def excess(x: Value) -> Excess:
    top = fold("max", x)
    return Excess(top, _rest(x, None, top))


def _excess_of_elements(x: Element, chosen: Chosen) -> Excess:
    return excess(_logits(x, chosen))


class WeightedExcess(NamedTuple):
    """The weighted sum of exp(x - top), in `unit`: `head` from the largest elements, and `rest`."""

    top: Value
    rest: Value
    head: Value
    unit: Value

    def logsumexp(self) -> Value:
        whole = self.head + self.rest
        near_one = (whole > 0.5) & (whole < 2)
        own = where(near_one, log1p((self.head - 1) + self.rest), log(whole))
        beyond = where(isnan(whole), math.nan, self.top)
        return where(isfinite(self.top), own + (log(self.unit) + self.top), beyond)


def _head_and_rest(x: Value, top: Value, weight: Value, when: Value | None = None) -> list[Value]:
    tied = x.equals(top)
    terms = (where(tied, weight, 0), unless(tied, weight * exp(x - top)))
    return [total(term, when).astype("float64") for term in terms]


def _weighted_excess(x: Value, weight: Value) -> WeightedExcess:
    top, heaviest = fold("max", x), fold("max", weight)
    unit = unit_for(heaviest, is_far(heaviest, 0.25))
    head, rest = _head_and_rest(x, top, weight * reciprocal_of_power(unit))
    state = WeightedExcess(top.astype("float64"), rest, head, unit.astype("float64"))
    if x.dtype == "float32":
        # The sum may rest on heavy elements far below the top, or its logarithm cancel the top.
        result = state.logsumexp()
        doubt = ((head + rest) * unit * 1024 < heaviest) | ((result < 0.25) & (result > -45))
        scaled = weight.astype("float64") * reciprocal_of_power(state.unit)
        careful = _head_and_rest(x.astype("float64"), state.top, scaled, doubt)
        head, rest = where_each(doubt, careful, (head, rest))
    return state._replace(head=where(fold("min", weight) < 0, math.nan, head), rest=rest)


def _careful_excess(x: Element, chosen: Weighed) -> Excess | WeightedExcess:
    x = _logits(x, chosen)
    if chosen.weight:
        return _weighted_excess(x, chosen.filled(chosen.weight, 0))
    top, rest = excess(x)
    if x.dtype == "float32":
        # top + log(sum) may cancel, as it does for log-probabilities. Then float32 will not do.
        doubt = (top < 0) & (top > -45) & (top + log1p(rest) < 0.25)
        rest = where(doubt, _rest(x.astype("float64"), None, top, doubt), rest)
    return Excess(top, rest)


def _merge_careful(parts: Excess | WeightedExcess) -> Excess | WeightedExcess:
    if isinstance(parts, Excess):
        return merge_excess(parts)
    top, (unit, factor) = (
        fold("max", parts.top),
        common_unit(parts.unit, (parts.head + parts.rest).equals(0)),
    )
    head, others = _head_and_rest(parts.top, top, parts.head * factor)
    share = where(parts.top.equals(top), 1, exp(parts.top - top))
    return WeightedExcess(top, others + total(parts.rest * factor * share), head, unit)


EXCESS = statistic("excess", _excess_of_elements, merge_excess, "exp")
CAREFUL_EXCESS = statistic("careful_excess", _careful_excess, _merge_careful, "exp")


def _times(weight: Value, grad: Value) -> Value:
    """The softmax of a fully masked row is NaN, which must not spread if nothing uses the row."""
    return where(grad.equals(0), 0, weight * grad)


def _weighted_sum(x: Element, grad: Element, chosen: Chosen) -> Plain:
    return Plain(total(_times(x, chosen.filled(grad, 0))))


def _gradient_sum(x: Element, grad: Element, chosen: Chosen) -> Plain:
    return Plain(total(chosen.filled(grad, 0)))


@op(statistic("weighted_sum", _weighted_sum, add_fields), family="norm", serves=(), dtypes=FLOATS)
def softmax_backward(state: Plain, x: Element, grad: Element, chosen: Chosen) -> Value:
    """Here and below, `x` is the forward pass's result."""
    return chosen.filled(_times(x, grad - state.value), 0)


@op(statistic("gradient_sum", _gradient_sum, add_fields), family="norm", serves=(), dtypes=FLOATS)
def log_softmax_backward(state: Plain, x: Element, grad: Element, chosen: Chosen) -> Value:
    return chosen.filled(grad - _times(exp(x), state.value), 0)


def _by_kernel(backward: Op) -> Gradient:
    def of_inputs(call: Backward, grad: Tensor) -> Sequence[Tensor]:
        return [call.alike(backward, call.saved[0], grad)]

    return Gradient(of_inputs, the_results, (backward.name,))


@op(EXPONENTIALS, family="softmax", gradient=_by_kernel(softmax_backward))
def softmax(state: Exponentials, x: Element, chosen: Chosen) -> Value:
    return chosen.filled(exp_below(state.top, _logits(x, chosen)) * (1 / state.total), 0)


@op(EXCESS, family="softmax", gradient=_by_kernel(log_softmax_backward))
def log_softmax(state: Excess, x: Element, chosen: Chosen) -> Value:
    log_total = where(state.top < math.inf, log1p(state.rest), math.nan)
    return chosen.filled((real(x) - state.top) - log_total, -math.inf)


def _shares_per_weight(call: Backward) -> Tensor:
    """In float64, as a weight may make up for an exponential that float32 cannot hold."""
    x = call.x.double()
    top = call.along(max_, x.detach()) if x.numel() else x
    masked = top == -math.inf
    shifted = (x - top.masked_fill(masked, 0)).masked_fill(masked, 0)
    log_total = call.along(logsumexp, shifted).masked_fill(masked, 0)
    return (shifted - log_total).clamp(max=709).exp().masked_fill(masked, 0)


def _shares(call: Backward) -> Tensor:
    if "weights" in call.selection:
        return _shares_per_weight(call) * call.weight
    x = call.x
    masked = call.along(max_, x.detach()) == -math.inf if x.numel() else x == 0
    return call.along(softmax, x.masked_fill(masked, 0)).masked_fill(masked, 0)


@op(
    CAREFUL_EXCESS,
    empty=(-math.inf,),
    gradient=from_slopes(_shares, by_weight=[_shares_per_weight], uses=("max", "softmax")),
)
def logsumexp(state: Excess | WeightedExcess) -> Value:
    return log1p(state.rest) + state.top if isinstance(state, Excess) else state.logsumexp()
