"""The ops: each finishes a statistic's state, per output or per element."""

import math
from typing import Any

import numpy as np

from .declare import Element, IndexPerOutput, Integer, Parameter, PerOutput, Scalar, op
from .elementary import log1p, power_of_two_below, real, reciprocal_of_power
from .exponentials import (
    CAREFUL_EXCESS,
    EXCESS,
    EXPONENTIALS,
    TALLY,
    TARGET,
    Excess,
    Exponentials,
    Tally,
    Target,
    exp_below,
    is_outside,
)
from .extremes import EXTREME, EXTREME_PRESENT, LOCATED, RANGE
from .moments import MOMENTS, PRESENT_MOMENTS, Moments
from .norms import NORMS, SQUARES, Norm
from .sums import INTEGER_SUM, PRESENT_SUM, PRODUCT, REAL_SUM, Plain, Present, Scaled
from .values import SIZE, Value, fma, negative_zero, sqrt, where


@op(REAL_SUM)
@op(PRESENT_SUM, name="nansum")
def sum_(state: Scaled) -> Value:
    return state.total * state.unit


@op(REAL_SUM)
def mean(state: Scaled) -> Value:
    return state.total / SIZE * state.unit


@op(PRESENT_SUM)
def nanmean(state: Present) -> Value:
    return state.total / state.size * state.unit


@op(PRODUCT)
def prod(state: Plain, x: Element) -> Value:
    return x.like(state.value) if x.is_float else state.value


op(INTEGER_SUM, name="exact_sum")(lambda state: state.value)
op(RANGE, name="minmax")(lambda state: tuple(state))
for _kind in ("max", "min"):
    op(EXTREME[_kind], name=_kind)(lambda state: state.value)
    op(EXTREME_PRESENT[_kind], name=f"nan{_kind}")(lambda state: state.value)
    op(LOCATED[_kind], name=f"arg{_kind}")(lambda state: state.place)


@op(MOMENTS)
@op(PRESENT_MOMENTS, name="nanvar")
def var(state: Moments, correction: Scalar) -> Value:
    return state.variance(correction)


@op(MOMENTS)
@op(PRESENT_MOMENTS, name="nanstd")
def std(state: Moments, correction: Scalar) -> Value:
    return state.deviation(correction)


@op(MOMENTS)
def mean_var(state: Moments, correction: Scalar) -> tuple[Value, Value]:
    return state.mean(), state.variance(correction)


@op(MOMENTS, wide=True)
def batch_norm_stats(state: Moments) -> tuple[Value, Value]:
    return state.mean(), state.m2 * state.unit * state.unit


def _floor(eps: Value, like: Value) -> Value:
    """What is left of a positive eps that underflows."""
    return where(eps > 0, like.like(float(np.finfo(like.dtype).tiny)), 0)


def _declare_norm(order: str, norm: Norm) -> None:
    @op(norm.statistic, name=f"norm_{order}")
    def vector_norm(state: Any, x: Element, p: Scalar) -> Value:
        unit, root = norm.root(state, p)
        return real(x).like(unit * root)

    @op(norm.statistic, name=f"normalize_{order}", family="norm")
    def normalize(state: Any, x: Element, p: Scalar, eps: Scalar) -> Value:
        x = real(x)
        unit, root = norm.root(state, p)
        scale = reciprocal_of_power(unit)
        if root.dtype != x.dtype:  # Bring the pair into the range of x's own type.
            scale = reciprocal_of_power(power_of_two_below(x.like(unit * root)))
            root = root * unit * scale
        floor = _floor(eps, x).at_least(x.like(eps) * scale)
        return x * scale * (1 / root.like(floor).at_least(root))


for _order, _norm in NORMS.items():
    _declare_norm(_order, _norm)


@op(CAREFUL_EXCESS)
def logsumexp(state: Excess) -> Value:
    return state.top.like(log1p(state.rest) + state.top)


@op(EXCESS, family="softmax")
def log_softmax(state: Excess, x: Element) -> Value:
    return (real(x) - state.top) - where(state.top < math.inf, log1p(state.rest), math.nan)


@op(EXPONENTIALS, family="softmax")
def softmax(state: Exponentials, x: Element) -> Value:
    return exp_below(state.top, real(x)) * (1 / state.total)


def _loss(state: Target, share: float) -> Value:
    return (state.top * share - state.picked * share) + log1p(state.rest) * share


@op(TARGET)
def cross_entropy(state: Target, target: IndexPerOutput, ignore_index: Integer) -> Value:
    return where(target.equals(ignore_index), 0, _loss(state, 1))


@op(TARGET, wide=True)
def marked_losses(state: Target, target: IndexPerOutput, ignore_index: Integer) -> Value:
    """The input of a `Tally`: halved, so that none overflows; -0 if ignored, -1 if out of range."""
    loss = where(is_outside(target, SIZE), -1, _loss(state, 0.5))
    return where(target.equals(ignore_index), negative_zero(state.top), loss)


@op(TALLY)
def total_loss(state: Tally) -> Value:
    return where(state.invalid > 0, -1, state.total * state.unit * 2)


@op(TALLY)
def mean_loss(state: Tally) -> Value:
    return where(state.invalid > 0, -1, state.total / state.used * state.unit * 2)


def inverse_spread(variance: Value, unit: Value, eps: Value) -> Value:
    """unit / sqrt(variance * unit**2 + eps), without forming what might leave the range."""
    root_eps = variance.like(sqrt(eps)) * reciprocal_of_power(unit)
    spread = variance + root_eps * root_eps
    # eps still counts where its scaled square underflows, and is all that does where it overflows.
    floor = _floor(eps, variance)
    return 1 / where(
        spread.equals(math.inf) & (variance < math.inf), root_eps, sqrt(floor.at_least(spread))
    )


def standardized(state: Moments, x: Value, eps: Value) -> Value:
    return state.centred(x) * inverse_spread(state.scaled_variance(0), state.unit, eps)


@op(MOMENTS, family="norm")
def layer_norm(
    state: Moments, x: Element, weight: Parameter, bias: Parameter, eps: Scalar
) -> Value:
    """Also group norm, which differs only in how its parameters are broadcast."""
    return fma(standardized(state, x, eps), weight, bias)


@op(SQUARES, family="norm")
def rms_norm(state: Scaled, x: Element, weight: Parameter, eps: Scalar) -> Value:
    factor = inverse_spread(state.total / SIZE, state.unit, eps)
    return real(x) * reciprocal_of_power(state.unit) * factor * weight


@op(MOMENTS, family="norm", wide=True)
def batch_norm_training(
    state: Moments,
    x: Element,
    weight: PerOutput,
    bias: PerOutput,
    running_mean: PerOutput,
    running_var: PerOutput,
    momentum: Scalar,
    eps: Scalar,
) -> tuple[Value, Value, Value]:
    def updated(running: Value, batch: Value) -> Value:
        return running * (1 - momentum) + batch * state.unit

    factor = inverse_spread(state.scaled_variance(0), state.unit, eps) * weight
    return (
        fma(state.centred(x), factor, bias),
        updated(running_mean, (state.pivot + state.offset) * momentum),
        updated(running_var, state.scaled_variance(1) * momentum * state.unit),
    )


@op(None)
def batch_norm(
    x: Element,
    weight: PerOutput,
    bias: PerOutput,
    running_mean: PerOutput,
    running_var: PerOutput,
    eps: Scalar,
) -> Value:
    # Halved, x - mean cannot overflow.
    half = fma(real(x), 0.5, running_mean * -0.5)
    return fma(half, weight / sqrt(running_var + eps) * 2, bias)


@op(None)
def affine_channel(x: Element, scale: PerOutput, bias: PerOutput) -> Value:
    return fma(real(x), scale, bias)


@op(None)
def widen(source: Parameter) -> Value:
    """The planner's own copy: it repeats or widens a small operand for another kernel."""
    return source
