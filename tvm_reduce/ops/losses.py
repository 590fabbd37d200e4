"""Cross entropy on class indices: each row's loss, their total, and their gradient."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..dtypes import FLOATS
from ..expr.elementary import log1p, real
from ..expr.values import (
    ORIGIN,
    POSITION,
    SIZE,
    Value,
    count,
    fold,
    identity,
    negative_zero,
    total,
    unless,
    where,
)
from .declare import (
    OPS,
    Element,
    Form,
    Gradient,
    IndexPerOutput,
    Integer,
    PerOutput,
    When,
    op,
    statistic,
)
from .gradients import Backward, Tensor, first_two_inputs, widened
from .softmax import Excess, excess, exp_below, merge_excess
from .sums import Scaled, merge_scaled, scaled_sum

REDUCTIONS = ("none", "mean", "sum")
"""Numbered as PyTorch numbers them."""


class Invalid(NamedTuple):
    """How many targets are out of range, and one of them."""

    number: Value
    example: Value


def _invalid(x: Element, ignore_index: Integer) -> Invalid:
    """x holds the targets. As a guard, it has the SIZE of the call: the number of classes."""
    wrong = ((x < 0) | ~(x < SIZE)) & ~x.equals(ignore_index)
    return Invalid(count(wrong), fold("max", where(wrong, x, identity("max", x.dtype))))


def _merge_invalid(parts: Invalid) -> Invalid:
    return Invalid(total(parts.number), fold("max", parts.example))


INVALID_TARGETS = statistic("invalid_targets", _invalid, _merge_invalid, dtypes=("int64",))


class Target(NamedTuple):
    """`Excess`, and the logit of the target class."""

    top: Value
    rest: Value
    picked: Value


def is_target(target: Value) -> Value:
    """Picking by comparison reads nothing by index, whatever the target holds."""
    return POSITION.equals((target - ORIGIN).at_least(-(2**31)).at_most(2**31 - 1))


def _target(x: Element, target: IndexPerOutput) -> Target:
    x = real(x)
    return Target(*excess(x), fold("max", where(is_target(target), x, -math.inf)))


def _merge_targets(parts: Target) -> Target:
    return Target(*merge_excess(Excess(parts.top, parts.rest)), fold("max", parts.picked))


TARGET = statistic("target", _target, _merge_targets, "exp")


class Tally(NamedTuple):
    """The scaled sum of marked losses, and how many of them were not ignored."""

    unit: Value
    total: Value
    used: Value


def _tally(x: Element) -> Tally:
    return Tally(*scaled_sum(x, tame=False), count(~x.bits.equals(negative_zero(x).bits)))


def _merge_tallies(parts: Tally) -> Tally:
    return Tally(*merge_scaled(Scaled(parts.unit, parts.total)), total(parts.used))


TALLY = statistic("tally", _tally, _merge_tallies, dtypes=FLOATS)


class Rivals(NamedTuple):
    """The sum of exp(x - top) over all classes, and over all but the target."""

    top: Value
    total: Value
    others: Value


def _rivals(x: Element, target: IndexPerOutput) -> Rivals:
    top = fold("max", x)
    term = exp_below(top, x)
    return Rivals(top, total(term), total(unless(is_target(target), term)))


def _merge_rivals(parts: Rivals) -> Rivals:
    top = fold("max", parts.top)
    share = exp_below(top, parts.top)
    return Rivals(top, total(share * parts.total), total(share * parts.others))


@op(
    statistic("rivals", _rivals, _merge_rivals, "exp"),
    family="softmax",
    serves=(),
    form=Form.CLASSES,
    dtypes=FLOATS,
)
def cross_entropy_backward(
    state: Rivals, x: Element, target: IndexPerOutput, grad: PerOutput, ignore_index: Integer
) -> Value:
    # A row that is ignored or unused may hold anything, and must still get zeros.
    used_bits = where(target.equals(ignore_index) | grad.equals(0), 0, x.bits.like(-1))
    # The target's probability less 1 would cancel where the prediction is confident.
    term = where(is_target(target), -state.others, exp_below(state.top, x))
    return ((term * (grad / state.total)).bits & used_bits).view(x.dtype)


def _public(reduction: str) -> dict[str, Any]:
    """What the ops of the three reductions declare alike."""

    def of_inputs(call: Backward, grad: Tensor) -> Sequence[Tensor]:
        (x, target), grad = call.saved, widened(grad)
        if reduction == "mean":
            grad = grad / (target.long() != int(call.scalars[0])).count_nonzero()
        per_row = grad.expand(target.shape)
        return [call.alike(cross_entropy_backward, x, target, per_row, scalars=call.scalars)]

    number = REDUCTIONS.index(reduction)
    return {
        "serves": ("cross_entropy",),
        "when": When("reduction", number, number, reduction),
        "form": Form.CLASSES,
        "guard": OPS[INVALID_TARGETS.name],
        "gradient": Gradient(of_inputs, first_two_inputs, (cross_entropy_backward.name,)),
    }


def _loss(state: Target, share: float) -> Value:
    return (state.top * share - state.picked * share) + log1p(state.rest) * share


@op(TARGET, formerly="none_of_losses", **_public("none"))
def cross_entropy(state: Target, target: IndexPerOutput, ignore_index: Integer) -> Value:
    return where(target.equals(ignore_index), 0, _loss(state, 1))


@op(TARGET, serves=(), form=Form.CLASSES, wide=True)
def marked_losses(state: Target, target: IndexPerOutput, ignore_index: Integer) -> Value:
    """The input of a `Tally`: halved, so that none overflows, and -0 where ignored."""
    return where(target.equals(ignore_index), negative_zero(state.top), _loss(state, 0.5))


@op(TALLY, serves=(), dtypes=FLOATS)
def mean_loss(state: Tally) -> Value:
    return state.total / state.used * state.unit * 2


@op(TALLY, serves=(), dtypes=FLOATS)
def total_loss(state: Tally) -> Value:
    return state.total * state.unit * 2


mean_of_losses = op(
    TARGET,
    name="mean_of_losses",
    totals=(marked_losses, mean_loss),
    empty=(math.nan,),
    **_public("mean"),
)(cross_entropy.finish)
sum_of_losses = op(
    TARGET, name="sum_of_losses", totals=(marked_losses, total_loss), empty=(0,), **_public("sum")
)(cross_entropy.finish)
