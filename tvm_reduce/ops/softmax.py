"""softmax, log_softmax and logsumexp, with their gradients."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from ..dtypes import FLOATS
from ..expr.elementary import exp, log1p, real
from ..expr.values import Value, total, where
from .declare import Element, Gradient, Op, PerOutput, op, statistic
from .exponentials import (
    CAREFUL_EXCESS,
    EXCESS,
    EXPONENTIALS,
    Excess,
    Exponentials,
    WeightedExcess,
    logits_of,
)
from .extremes import max_
from .gradients import Backward, Tensor, from_slopes, the_results, widened
from .selection import Chosen
from .sums import Plain, add_fields
from .temperature import Tempered

_BACKWARD: dict[str, Any] = {"serves": (), "dtypes": FLOATS}


def _times(weight: Value, grad: Value) -> Value:
    """The softmax of a fully masked row is NaN, which must not spread if nothing uses the row."""
    return where(grad.equals(0), 0, weight * grad)


def _weighted_sum(x: Element, grad: Element, chosen: Chosen) -> Plain:
    return Plain(total(_times(x, chosen.filled(grad, 0))))


def _gradient_sum(x: Element, grad: Element, chosen: Chosen) -> Plain:
    return Plain(total(chosen.filled(grad, 0)))


@op(statistic("weighted_sum", _weighted_sum, add_fields), family="gradient", **_BACKWARD)
def softmax_backward(
    state: Plain, x: Element, grad: Element, chosen: Chosen, heat: Tempered
) -> Value:
    """Here and in the next, `x` is the forward pass's result."""
    return chosen.filled(heat.divide(_times(x, grad - state.value)), 0)


@op(statistic("gradient_sum", _gradient_sum, add_fields), family="gradient", **_BACKWARD)
def log_softmax_backward(
    state: Plain, x: Element, grad: Element, chosen: Chosen, heat: Tempered
) -> Value:
    return chosen.filled(heat.divide(grad - _times(exp(x), state.value)), 0)


@op(EXPONENTIALS, family="softmax", **_BACKWARD)
def logsumexp_backward(
    state: Exponentials, x: Element, grad: PerOutput, chosen: Chosen, heat: Tempered
) -> Value:
    factor = where(state.total.equals(0), 0, heat.divide(grad / state.total))
    return chosen.filled(heat.exp_below(state.top, logits_of(x, chosen)) * factor, 0)


def _of_softmax(call: Backward, shares: Tensor, grad: Tensor) -> Tensor:
    return shares * (grad - call.count(shares * grad))


def _of_log_softmax(call: Backward, logs: Tensor, grad: Tensor) -> Tensor:
    return grad - logs.exp() * call.count(grad)


def _from_result(backward: Op, formula: Callable[..., Tensor]) -> Gradient:
    def composed(call: Backward, grad: Tensor) -> Sequence[Tensor]:
        result, grad = widened(call.saved[0]), call.if_used(widened(grad))
        is_idle = result.isnan() & (call.count(grad != 0) == 0)  # As in `_times`.
        found = formula(call, result.masked_fill(is_idle, 0), grad)
        return [call.if_used(found) / call.temperature]

    def fused(call: Backward, grad: Tensor) -> Sequence[Tensor]:
        return [call.alike(backward, call.saved[0], grad)]

    return Gradient(composed, the_results, (), fused, (backward.name,))


@op(EXPONENTIALS, family="softmax", gradient=_from_result(softmax_backward, _of_softmax))
def softmax(state: Exponentials, x: Element, chosen: Chosen, heat: Tempered) -> Value:
    return chosen.filled(heat.exp_below(state.top, logits_of(x, chosen)) * (1 / state.total), 0)


@op(EXCESS, family="softmax", gradient=_from_result(log_softmax_backward, _of_log_softmax))
def log_softmax(state: Excess, x: Element, chosen: Chosen, heat: Tempered) -> Value:
    log_total = where(state.top < math.inf, log1p(state.rest), math.nan)
    return chosen.filled(heat.difference(real(x), state.top) - log_total, -math.inf)


def _shares_per_weight(call: Backward) -> Tensor:
    """In float64, as a weight may make up for an exponential that float32 cannot hold."""
    x = call.x.double()
    top = x if call.is_empty else call.along(max_, x.detach())
    masked = top == -math.inf
    shifted = (x - top.masked_fill(masked, 0)).masked_fill(masked, 0) / call.temperature
    log_total = call.along(logsumexp, shifted).masked_fill(masked, 0)
    return (shifted / call.temperature - log_total).clamp(max=709).exp().masked_fill(masked, 0)


def _shares(call: Backward) -> Tensor:
    if "weights" in call.given:
        return _shares_per_weight(call) * call.weight / call.temperature
    x = call.x
    masked = x == 0 if call.is_empty else call.along(max_, x.detach()) == -math.inf
    return call.along(softmax, x.masked_fill(masked, 0)).masked_fill(masked, 0) / call.temperature


@op(
    CAREFUL_EXCESS,
    empty=(-math.inf,),
    gradient=from_slopes(
        _shares, by_weight=[_shares_per_weight], uses=("max", "softmax"), kernel=logsumexp_backward
    ),
)
def logsumexp(state: Excess | WeightedExcess, heat: Tempered) -> Value:
    if isinstance(state, WeightedExcess):
        return state.logsumexp(heat)
    return log1p(state.rest) + heat.divide(state.rest.like(state.top))
