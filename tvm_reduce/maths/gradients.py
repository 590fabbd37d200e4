"""Backward passes, and the forward passes that save what those need.

In a backward op, `x` is whichever full-size array the forward pass kept.
"""

from typing import Any, NamedTuple

from .declare import Element, IndexPerOutput, Integer, Parameter, PerOutput, Scalar, op, statistic
from .elementary import exp, reciprocal_of_power
from .exponentials import exp_below, is_target
from .moments import MOMENTS, Moments
from .norms import SQUARES
from .ops import batch_norm_training, inverse_spread, layer_norm, rms_norm
from .sums import Plain, Scaled
from .values import EXTENT, SIZE, Value, fma, fold, total, unless, where


def _times(weight: Value, grad: Value) -> Value:
    """The softmax of a fully masked row is NaN, which must not spread if nothing uses the row."""
    return where(grad.equals(0), 0, weight * grad)


def _weighted_sum(x: Element, grad: Element) -> Plain:
    return Plain(total(_times(x, grad)))


def _gradient_sum(x: Element, grad: Element) -> Plain:
    return Plain(total(grad))


def _add_parts(parts: Any) -> Any:
    return type(parts)(*map(total, parts))


@op(statistic("weighted_sum", _weighted_sum, _add_parts), family="norm")
def softmax_backward(state: Plain, x: Element, grad: Element) -> Value:
    return _times(x, grad - state.value)


@op(statistic("gradient_sum", _gradient_sum, _add_parts), family="norm")
def log_softmax_backward(state: Plain, x: Element, grad: Element) -> Value:
    return grad - _times(exp(x), state.value)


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


@op(statistic("rivals", _rivals, _merge_rivals, "exp"), family="softmax")
def cross_entropy_backward(
    state: Rivals, x: Element, target: IndexPerOutput, grad: PerOutput, ignore_index: Integer
) -> Value:
    # A row that is ignored or unused may hold anything, and must still get zeros.
    used_bits = where(target.equals(ignore_index) | grad.equals(0), 0, x.bits.like(-1))
    # The target's probability less 1 would cancel where the prediction is confident.
    term = where(is_target(target), -state.others, exp_below(state.top, x))
    return ((term * (grad / state.total)).bits & used_bits).view(x.dtype)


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
    """Sums of the gradient less a pivot, alone and times the standardised input.

    The input's gradient does not depend on a constant in the result's. The pivot takes a large
    one out before it can cancel. Without a pivot, `of_x` is not needed and is left at 0.
    """

    size: Value
    pivot: Value
    along_ones: Value
    along_x: Value
    of_x: Value  # the sum of the standardised input, which is 0 only over a whole output

    def remove(
        self, grad: Value, weight: Value | float, x: Value, by: Standardizer, centred: Value | float
    ) -> Value:
        level, slope = self.along_ones / SIZE * -centred, self.along_x / SIZE * -by.factor
        return fma(by.centred(x), slope, fma(grad, weight, -self.pivot) + level)


def _project(
    grad: Value, weight: Value | float, x: Value, by: Standardizer, centred: Value | float
) -> Projections:
    standardized, plain = by.centred(x) * by.factor, grad * weight
    one_sided = abs(total(plain)) * centred > total(abs(plain)) * 0.9
    pivot = total(plain) / EXTENT
    rest = fma(grad, weight, -pivot)
    careful = (pivot, *(total(t, one_sided) for t in (rest, rest * standardized, standardized)))
    usual = (x.like(0), total(plain), total(plain * standardized), x.like(0))
    return Projections(EXTENT, *(where(one_sided, *pair) for pair in zip(careful, usual)))


def _merge_projections(parts: Projections) -> Projections:
    pivot = where(fold("min", abs(parts.pivot)) > 0, fold("max", parts.pivot), 0)
    gap = parts.pivot - pivot
    along_ones = total(parts.along_ones + gap * parts.size)
    along_x = total(parts.along_x + gap * parts.of_x)
    return Projections(total(parts.size), pivot, along_ones, along_x, total(parts.of_x))


def _per_output(
    x: Element,
    grad: Element,
    scale: PerOutput,
    pivot: PerOutput,
    offset: PerOutput,
    factor: PerOutput,
) -> Projections:
    return _project(grad, 1, x, Standardizer(scale, pivot, offset, factor), 1)


def _weighted(
    x: Element,
    grad: Element,
    scale: PerOutput,
    pivot: PerOutput,
    offset: PerOutput,
    factor: PerOutput,
    weight: Parameter,
    centred: Scalar,
) -> Projections:
    return _project(grad, weight, x, Standardizer(scale, pivot, offset, factor), centred)


class ParameterGradients(NamedTuple):
    weight: Value
    bias: Value


def _per_parameter(
    x: Element,
    grad: Element,
    scale: Parameter,
    pivot: Parameter,
    offset: Parameter,
    factor: Parameter,
) -> ParameterGradients:
    standardized = Standardizer(scale, pivot, offset, factor).centred(x) * factor
    return ParameterGradients(total(grad * standardized), total(grad))


statistic("parameter_gradients", _per_parameter, _add_parts, "moments")


@op(statistic("weighted_projections", _weighted, _merge_projections, "moments"), family="norm")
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
    by = Standardizer(scale, pivot, offset, factor)
    return state.remove(grad, weight, x, by, centred) * (factor * scale)


@op(statistic("projections", _per_output, _merge_projections, "moments"), family="norm", wide=True)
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
    by = Standardizer(scale, pivot, offset, factor)
    of_input = state.remove(grad, 1, x, by, 1) * (factor * scale * weight)
    return of_input, state.along_x, state.along_ones + state.pivot * SIZE
