"""The gradients of cross entropy."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..dtypes import FLOATS
from ..expr.values import Value, fold, is_at, total, unless, where
from .declare import Element, Form, Gradient, IndexPerOutput, Integer, PerOutput, op, statistic
from .gradients import Backward, Tensor, first_two_inputs, widened
from .softmax import log_softmax, softmax
from .targets import Adjusted, Probabilities
from .temperature import Temperature, Tempered

_BACKWARD: dict[str, Any] = {
    "family": "softmax",
    "serves": (),
    "form": Form.CLASSES,
    "dtypes": FLOATS,
}


class Rivals(NamedTuple):
    """The sum of exp(x - top) over all classes, and over all but the target."""

    top: Value
    total: Value
    others: Value
    other_shares: Value | None = None  # in the loss, if it is adjusted
    own_share: Value | None = None


def _rivals(x: Element, target: IndexPerOutput, adjusted: Adjusted, heat: Tempered) -> Rivals:
    top = fold("max", x)
    term = heat.exp_below(top, x)
    state = Rivals(top, total(term), total(unless(is_at(target), term)))
    if not any(adjusted):
        return state
    share = adjusted.share_by_index(target, x)
    shares = (total(unless(is_at(target), share)), total(where(is_at(target), share, 0)))
    return Rivals(*state[:3], *shares)


def _rivals_of_probabilities(
    x: Element, target: Probabilities, adjusted: Adjusted, heat: Tempered
) -> Rivals:
    """No class is the target, so all are others."""
    top = fold("max", x)
    whole = total(heat.exp_below(top, x))
    return Rivals(top, whole, whole, total(adjusted.share(target)))


def _merge_rivals(parts: Rivals, heat: Tempered) -> Rivals:
    top = fold("max", parts.top)
    factor = heat.exp_below(top, parts.top)
    sums = (total(factor * parts.total), total(factor * parts.others))
    return Rivals(top, *sums, *(each and total(each) for each in parts[3:]))


def _scaled(term: Value, state: Rivals, grad: Value, is_unused: Value, heat: Temperature) -> Value:
    """A row that is ignored or unused may hold anything, and must still get zeros."""
    used_bits = where(is_unused, 0, term.bits.like(-1))
    return ((term * heat.divide(grad / state.total)).bits & used_bits).view(term.dtype)


@op(statistic("rivals", _rivals, _merge_rivals, "exp"), **_BACKWARD)
def cross_entropy_backward(
    state: Rivals,
    x: Element,
    target: IndexPerOutput,
    grad: PerOutput,
    ignore_index: Integer,
    adjusted: Adjusted,
    heat: Tempered,
) -> Value:
    # The target's probability less 1 would cancel where the prediction is confident.
    own, other = -state.others, heat.exp_below(state.top, x)
    if state.other_shares and state.own_share:
        own = other * state.other_shares - state.own_share * state.others
        share = adjusted.share_by_index(target, x)
        other = other * (state.other_shares + state.own_share) - share * state.total
    is_unused = target.equals(ignore_index) | grad.equals(0)
    return _scaled(where(is_at(target), own, other), state, grad, is_unused, heat)


@op(statistic("soft_rivals", _rivals_of_probabilities, _merge_rivals, "exp"), **_BACKWARD)
def soft_cross_entropy_backward(
    state: Rivals,
    x: Element,
    target: Probabilities,
    grad: PerOutput,
    adjusted: Adjusted,
    heat: Tempered,
) -> Value:
    term = heat.exp_below(state.top, x) * state.other_shares - adjusted.share(target) * state.total
    return _scaled(term, state, grad, grad.equals(0), heat)


def _per_row(call: Backward, grad: Tensor, reduction: str) -> Tensor:
    """The gradient of each row's loss."""
    target, grad = call.saved[1], widened(grad)
    shape = list(call.shape)
    del shape[call.axis]
    if reduction == "mean" and target.is_floating_point():
        grad = grad / math.prod(shape)
    elif reduction == "mean":
        used = target.long() != int(call.scalars[0])
        if "weight" in call.given:
            used = widened(call.given["weight"])[target.long() * used] * used
        grad = grad / used.sum()
    return grad.expand(shape)


def _composed(call: Backward, per_row: Tensor) -> Sequence[Tensor]:
    (x, target, *_), axis, grad = call.saved, call.axes[0], call.per_output(per_row)
    x, classes, is_soft = widened(x), call.shape[axis], target.is_floating_point()
    along = [-1 if each == axis else 1 for each in range(x.ndim)]
    if not is_soft:
        if any(call.wanted[1:]):
            raise RuntimeError("with class indices, cross_entropy has no gradient for weight")
        target = target.long().unsqueeze(axis)
        is_ignored, indices = target == int(call.scalars[0]), target.new_ones(classes).cumsum(0) - 1
        x, grad = x.masked_fill(is_ignored, 0), grad.masked_fill(is_ignored, 0)
        target = target == indices.reshape(along)
    smoothing = call.scalar("label_smoothing", 0)
    smoothed = target.to(x.dtype) * (1 - smoothing) + smoothing / classes
    weight = call.given["weight"].reshape(along) if "weight" in call.given else 1
    shares = smoothed * weight
    found = [(call.along(softmax, x) * call.count(shares) - shares) * grad / call.temperature]
    if any(call.wanted[1:]):
        logs = call.along(log_softmax, x)
        found.append(logs * grad * weight * (smoothing - 1))
        terms = logs.masked_fill(smoothed == 0, 0) * grad * -smoothed
        found.append(terms.movedim(axis, 0).reshape(classes, -1).sum(1))
    return found


def of_losses(reduction: str, is_soft: bool) -> Gradient:
    kernel = soft_cross_entropy_backward if is_soft else cross_entropy_backward

    def composed(call: Backward, grad: Tensor) -> Sequence[Tensor]:
        return _composed(call, _per_row(call, grad, reduction))

    def fused(call: Backward, grad: Tensor) -> Sequence[Tensor] | None:
        if any(call.wanted[1:]):
            return None
        (x, target, *_), scalars = call.saved, call.scalars[: len(kernel.scalars)]
        return [call.alike(kernel, x, target, _per_row(call, grad, reduction), scalars=scalars)]

    return Gradient(composed, first_two_inputs, (softmax.name,), fused, (kernel.name,))
