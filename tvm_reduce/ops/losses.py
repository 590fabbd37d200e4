"""Cross entropy: each row's loss, and their total."""

import math
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

from ..dtypes import FLOATS
from ..expr.elementary import log1p, real
from ..expr.program import Role
from ..expr.values import Value, count, fma, fold, is_at, negative_zero, total, unless, where
from .declare import (
    OPS,
    Argument,
    Element,
    Form,
    IndexPerOutput,
    Integer,
    Op,
    Statistic,
    When,
    op,
    statistic,
)
from .exponentials import Excess, excess, merge_excess
from .loss_gradients import of_losses
from .sums import Scaled, merge_scaled, scaled_sum
from .targets import INVALID_TARGETS, Adjusted, Probabilities
from .temperature import Temperature, Tempered, finite_top

REDUCTIONS = ("none", "mean", "sum")
"""Numbered as PyTorch numbers them."""


class Target(NamedTuple):
    """`Excess`, and the logit of the target class."""

    top: Value
    rest: Value
    picked: Value

    def loss(self, share: float, heat: Temperature) -> Value:
        return heat.divide(self.top * share - self.picked * share) + log1p(self.rest) * share


class Mixture(NamedTuple):
    """`Excess`, the sum of the classes' shares, and that of each share times (top - x) / 2."""

    top: Value
    rest: Value
    shares: Value
    gap: Value
    weight: Value | None = None  # of the target class

    def loss(self, share: float, heat: Temperature) -> Value:
        loss = heat.divide(self.gap) * (2 * share) + self.shares * log1p(self.rest) * share
        return where(self.top > -math.inf, loss, math.nan)


def _gaps(top: Value, x: Value, share: Value) -> Value:
    """A class without a share adds nothing, even at a logit of -inf."""
    return unless(share.equals(0), share * fma(x, -0.5, finite_top(top) * 0.5))


def _mixture(x: Value, share: Value, heat: Temperature) -> Mixture:
    top, rest = excess(x, heat)
    return Mixture(top, rest, total(share), total(_gaps(top, x, share)))


def _target(
    x: Element, target: IndexPerOutput, adjusted: Adjusted, heat: Tempered
) -> Target | Mixture:
    x = real(x)
    if not any(adjusted):
        return Target(*excess(x, heat), fold("max", where(is_at(target), x, -math.inf)))
    weight = adjusted.weight and total(where(is_at(target), adjusted.weight, 0))
    return _mixture(x, adjusted.share_by_index(target, x), heat)._replace(weight=weight)


def _soft_target(x: Element, target: Probabilities, adjusted: Adjusted, heat: Tempered) -> Mixture:
    return _mixture(real(x), adjusted.share(target), heat)


def _merge_targets(parts: Target | Mixture, heat: Tempered) -> Target | Mixture:
    top, rest = merge_excess(Excess(parts.top, parts.rest), heat)
    if isinstance(parts, Target):
        return Target(top, rest, fold("max", parts.picked))
    gap = total(parts.gap + _gaps(top, finite_top(parts.top), parts.shares))
    return Mixture(top, rest, total(parts.shares), gap, parts.weight and total(parts.weight))


TARGET = statistic("target", _target, _merge_targets, "exp")
SOFT_TARGET = statistic("soft_target", _soft_target, _merge_targets, "exp")


class Tally(NamedTuple):
    """The scaled sum of marked losses, and the number or weight of those that were not ignored."""

    unit: Value
    total: Value
    used: Value


def _tally(
    x: Element, weight: Annotated[Value | None, Argument(Role.ELEMENT, is_optional=True)]
) -> Tally:
    used = total(weight) if weight else count(~x.bits.equals(negative_zero(x).bits))
    return Tally(*scaled_sum(x, tame=False), used)


def _merge_tallies(parts: Tally) -> Tally:
    return Tally(*merge_scaled(Scaled(parts.unit, parts.total)), total(parts.used))


TALLY = statistic("tally", _tally, _merge_tallies, dtypes=FLOATS)


@op(TALLY, serves=(), dtypes=FLOATS)
def mean_loss(state: Tally) -> Value:
    return state.total / state.used * state.unit * 2


@op(TALLY, serves=(), dtypes=FLOATS)
def total_loss(state: Tally) -> Value:
    return state.total * state.unit * 2


def _loss(
    state: Target | Mixture, target: IndexPerOutput, ignore_index: Integer, heat: Tempered
) -> Value:
    return where(target.equals(ignore_index), 0, state.loss(1, heat))


def _soft_loss(state: Mixture, heat: Tempered) -> Value:
    return state.loss(1, heat)


@op(TARGET, serves=(), form=Form.CLASSES, wide=True)
def marked_losses(
    state: Target | Mixture, target: IndexPerOutput, ignore_index: Integer, heat: Tempered
) -> tuple[Value, ...]:
    """The input of a `Tally`: halved, so that none overflows, and -0 where ignored."""
    is_ignored = target.equals(ignore_index)
    loss = where(is_ignored, negative_zero(state.top), state.loss(0.5, heat))
    if isinstance(state, Mixture) and state.weight:
        return loss, where(is_ignored, 0, state.weight)
    return (loss,)


@op(SOFT_TARGET, serves=(), form=Form.CLASSES, wide=True)
def halved_soft_losses(state: Mixture, heat: Tempered) -> Value:
    return state.loss(0.5, heat)


def _declare(of: Statistic, finish: Callable[..., Value], terms: Op, *names: str) -> list[Op]:
    """An op for each reduction."""
    is_soft = of is SOFT_TARGET
    by_reduction: list[dict[str, Any]] = [
        {"formerly": "" if is_soft else "none_of_losses"},
        {"totals": (terms, mean_loss), "empty": (math.nan,)},
        {"totals": (terms, total_loss), "empty": (0,)},
    ]
    return [
        op(
            of,
            name=name,
            serves=() if is_soft else ("cross_entropy",),
            when=When("reduction", number, number, reduction),
            form=Form.CLASSES,
            guard=None if is_soft else OPS[INVALID_TARGETS.name],
            gradient=of_losses(reduction, is_soft),
            **facts,
        )(finish)
        for number, (name, reduction, facts) in enumerate(zip(names, REDUCTIONS, by_reduction))
    ]


BY_INDEX = _declare(
    TARGET, _loss, marked_losses, "cross_entropy", "mean_of_losses", "sum_of_losses"
)
BY_PROBABILITY = _declare(
    SOFT_TARGET,
    _soft_loss,
    halved_soft_losses,
    "soft_cross_entropy",
    "mean_of_soft_losses",
    "sum_of_soft_losses",
)
