"""Backward passes, and the forward passes that save what those need.

In a backward op, `x` is whichever full-size array the forward pass kept.
"""

from typing import Any, NamedTuple

from .declare import Element, IndexPerOutput, Integer, Parameter, PerOutput, Scalar, op, statistic
from .elementary import exp, reciprocal_of_power
from .exponentials import EXPONENTIALS, Exponentials, exp_below, is_target
from .moments import MOMENTS, Moments
from .norms import SQUARES
from .ops import batch_norm_training, inverse_spread, layer_norm, rms_norm
from .sums import Plain, Scaled
from .values import SIZE, Value, fma, total, where


def _weighted_sum(x: Element, grad: Element) -> Plain:
    return Plain(total(x * grad))


def _gradient_sum(x: Element, grad: Element) -> Plain:
    return Plain(total(grad))


def _add_parts(parts: Any) -> Any:
    return type(parts)(*map(total, parts))


@op(statistic("weighted_sum", _weighted_sum, _add_parts), family="norm")
def softmax_backward(state: Plain, x: Element, grad: Element) -> Value:
    return x * (grad - state.value)


@op(statistic("gradient_sum", _gradient_sum, _add_parts), family="norm")
def log_softmax_backward(state: Plain, x: Element, grad: Element) -> Value:
    return grad - exp(x) * state.value


@op(EXPONENTIALS, family="softmax")
def cross_entropy_backward(
    state: Exponentials, x: Element, target: IndexPerOutput, grad: PerOutput, ignore_index: Integer
) -> Value:
    # An ignored row may hold anything, and must still get zeros.
    used_bits = where(target.equals(ignore_index), 0, x.bits.like(-1))
    spread = exp_below(state.top, x) * (grad / state.total)
    return (where(is_target(target), spread - grad, spread).bits & used_bits).view(x.dtype)


class Standardizer(NamedTuple):
    """x is standardised as ((x * scale - pivot) - offset) * factor."""

    scale: Value
    pivot: Value
    offset: Value
    factor: Value

    def centred(self, x: Value) -> Value:
        return fma(x, self.scale, -self.pivot) - self.offset


def _standardizer(state: Moments, eps: Value) -> Standardizer:
    factor = inverse_spread(state.scaled_variance(0), state.unit, eps)
    return Standardizer(reciprocal_of_power(state.unit), state.pivot, state.offset, factor)


@op(MOMENTS, family="norm", wide=True)
def layer_norm_saving(
    state: Moments, x: Element, weight: Parameter, bias: Parameter, eps: Scalar
) -> tuple[Value, ...]:
    return layer_norm(state, x, weight, bias, eps), *_standardizer(state, eps)


@op(SQUARES, family="norm", wide=True)
def rms_norm_saving(state: Scaled, x: Element, weight: Parameter, eps: Scalar) -> tuple[Value, ...]:
    factor = inverse_spread(state.total / SIZE, state.unit, eps)
    return rms_norm(state, x, weight, eps), reciprocal_of_power(state.unit), factor


@op(MOMENTS, family="norm", wide=True)
def batch_norm_training_saving(
    state: Moments,
    x: Element,
    weight: PerOutput,
    bias: PerOutput,
    running_mean: PerOutput,
    running_var: PerOutput,
    momentum: Scalar,
    eps: Scalar,
) -> tuple[Value, ...]:
    results = batch_norm_training(state, x, weight, bias, running_mean, running_var, momentum, eps)
    return *results, *_standardizer(state, eps)


class Projections(NamedTuple):
    """The sums of the gradient times the standardised input, and of the gradient."""

    along_x: Value
    along_ones: Value

    def remove(self, grad: Value, x: Value, by: Standardizer, centred: Value | float) -> Value:
        level, slope = self.along_ones / SIZE * -centred, self.along_x / SIZE * -by.factor
        return fma(by.centred(x), slope, grad + level)


def _project(grad: Value, x: Value, by: Standardizer) -> Projections:
    return Projections(total(grad * (by.centred(x) * by.factor)), total(grad))


def _per_output(
    x: Element,
    grad: Element,
    scale: PerOutput,
    pivot: PerOutput,
    offset: PerOutput,
    factor: PerOutput,
) -> Projections:
    return _project(grad, x, Standardizer(scale, pivot, offset, factor))


def _weighted(
    x: Element,
    grad: Element,
    scale: PerOutput,
    pivot: PerOutput,
    offset: PerOutput,
    factor: PerOutput,
    weight: Parameter,
) -> Projections:
    return _project(grad * weight, x, Standardizer(scale, pivot, offset, factor))


def _per_parameter(
    x: Element,
    grad: Element,
    scale: Parameter,
    pivot: Parameter,
    offset: Parameter,
    factor: Parameter,
) -> Projections:
    return _project(grad, x, Standardizer(scale, pivot, offset, factor))


statistic("parameter_gradients", _per_parameter, _add_parts, "moments")


@op(statistic("weighted_projections", _weighted, _add_parts, "moments"), family="norm")
def norm_backward(
    state: Projections,
    x: Element,
    grad: Element,
    scale: PerOutput,
    pivot: PerOutput,
    offset: PerOutput,
    factor: PerOutput,
    weight: Parameter,
    centred: Scalar,
) -> Value:
    """For layer and group norm with `centred` 1, and for RMS norm with 0."""
    return state.remove(grad * weight, x, Standardizer(scale, pivot, offset, factor), centred) * (
        factor * scale
    )


@op(statistic("projections", _per_output, _add_parts, "moments"), family="norm", wide=True)
def batch_norm_backward(
    state: Projections,
    x: Element,
    grad: Element,
    scale: PerOutput,
    pivot: PerOutput,
    offset: PerOutput,
    factor: PerOutput,
    weight: PerOutput,
) -> tuple[Value, ...]:
    return state.remove(grad, x, Standardizer(scale, pivot, offset, factor), 1) * (
        factor * scale * weight
    ), *state
