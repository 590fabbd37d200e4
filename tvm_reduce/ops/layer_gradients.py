"""The gradients of layer, group, RMS and batch norm."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

from ..dtypes import FLOATS
from ..expr.values import EXTENT, SIZE, Value, fma, fold, total, where, where_each
from .declare import (
    OPS,
    Element,
    Form,
    Gradient,
    Group,
    Parameter,
    PerOutput,
    Scalar,
    op,
    statistic,
)
from .gradients import Backward, Tensor, first_two_inputs
from .sums import add_fields

_UNLESS_GIVEN = {"weight": 1, "scale": 1, "pivot": 0, "offset": 0}


class Standardizer(NamedTuple):
    """x is standardised as ((x * scale - pivot) - offset) * factor."""

    scale: Value
    pivot: Value
    offset: Value
    factor: Value

    def centred(self, x: Value) -> Value:
        return fma(x, self.scale, -self.pivot) - self.offset


def _of_outputs(
    scale: PerOutput, pivot: PerOutput, offset: PerOutput, factor: PerOutput
) -> Standardizer:
    return Standardizer(scale, pivot, offset, factor)


def _of_parameters(
    scale: Parameter, pivot: Parameter, offset: Parameter, factor: Parameter
) -> Standardizer:
    return Standardizer(scale, pivot, offset, factor)


Saved = Annotated[Standardizer, Group(_of_outputs)]
SavedAcross = Annotated[Standardizer, Group(_of_parameters)]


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
    pivot = total(plain) / EXTENT
    # Whether the gradient's deviation is under a seventh of its mean.
    is_level = pivot * total(plain) * centred > total(plain * plain) * 0.98
    rest = fma(grad, weight, -pivot)
    careful = (pivot, *(total(t, is_level) for t in (rest, rest * standardized, standardized)))
    usual = (x.like(0), total(plain), total(plain * standardized), x.like(0))
    return Projections(EXTENT, *where_each(is_level, careful, usual))


def _merge_projections(parts: Projections) -> Projections:
    pivot = where(fold("min", abs(parts.pivot)) > 0, fold("max", parts.pivot), 0)
    gap = parts.pivot - pivot
    along_ones = total(parts.along_ones + gap * parts.size)
    along_x = total(parts.along_x + gap * parts.of_x)
    return Projections(total(parts.size), pivot, along_ones, along_x, total(parts.of_x))


def _per_output(x: Element, grad: Element, by: Saved) -> Projections:
    return _project(grad, 1, x, by, 1)


def _weighted(
    x: Element, grad: Element, by: Saved, weight: Parameter, centred: Scalar
) -> Projections:
    return _project(grad, weight, x, by, centred)


class ParameterGradients(NamedTuple):
    weight: Value
    bias: Value


def _per_parameter(x: Element, grad: Element, by: SavedAcross) -> ParameterGradients:
    standardized = by.centred(x) * by.factor
    return ParameterGradients(total(grad * standardized), total(grad))


_PER_PARAMETER = statistic(
    "parameter_gradients",
    _per_parameter,
    add_fields,
    "moments",
    across=True,
    dtypes=FLOATS,
    defaults=_UNLESS_GIVEN,
    empty=(0, 0),
)


@op(
    statistic("weighted_projections", _weighted, _merge_projections, "moments"),
    family="gradient",
    serves=(),
    dtypes=FLOATS,
    defaults=_UNLESS_GIVEN,
)
def norm_backward(
    state: Projections, x: Element, grad: Element, by: Saved, weight: Parameter, centred: Scalar
) -> Value:
    """For layer and group norm with `centred` 1, and for RMS norm with 0."""
    return state.remove(grad, weight, x, by, centred) * (by.factor * by.scale)


norm_backward_all = op(
    norm_backward.statistic,
    name="norm_backward_all",
    family="gradient",
    serves=(),
    dtypes=FLOATS,
    defaults=_UNLESS_GIVEN,
    rider=(norm_backward, OPS[_PER_PARAMETER.name]),
    empty=(0, 0, 0),
)(norm_backward.finish)


@op(
    statistic("projections", _per_output, _merge_projections, "moments"),
    family="gradient",
    serves=(),
    form=Form.CHANNELS,
    dtypes=FLOATS,
    wide=True,
    defaults=_UNLESS_GIVEN,
)
def batch_norm_backward(
    state: Projections, x: Element, grad: Element, by: Saved, weight: PerOutput
) -> tuple[Value, ...]:
    of_input = state.remove(grad, 1, x, by, 1) * (by.factor * by.scale * weight)
    return of_input, state.along_x, state.along_ones + state.pivot * SIZE


def _composed(call: Backward, grad: Tensor, centred: bool) -> Sequence[Tensor]:
    """In float64, where the squares of any narrower type fit."""
    (x, weight), grad, shape = call.saved, grad.double(), call.shape
    form, split, spanned = call.op.form if call.form is None else call.form, list(shape), call.axes
    if form is not Form.ALONG:
        spanned = (channel := call.axis % len(shape),)
        if form is Form.GROUPS:
            split[channel : channel + 1] = call.option, shape[channel] // call.option
    of_parameter = [size if axis in spanned else 1 for axis, size in enumerate(shape)]

    def mean(terms: Tensor) -> Tensor:
        own = terms.reshape(split)
        return (
            (own.mean(call.axes, keepdim=True) if call.axes else own).expand(split).reshape(shape)
        )

    deviation = x.double()
    for _ in range(2 * centred):  # Twice, as the mean is rounded and x may be far from zero.
        deviation = deviation - mean(deviation)
    factor = (mean(deviation * deviation) + call.scalar("eps", 0)).rsqrt()
    standardized = deviation * factor
    weighted = grad if weight is None else grad * weight.reshape(of_parameter)
    rest = weighted - standardized * mean(weighted * standardized)
    of_parameters = (each.sum_to_size(of_parameter) for each in (grad * standardized, grad))
    own_shape = [shape[axis] for axis in spanned]
    return [
        (rest - mean(weighted) if centred else rest) * factor,
        *(each.reshape(own_shape) for each in of_parameters),
    ]


def _statistics(call: Backward) -> Sequence[Tensor]:
    """A program that was traced without gradients has not saved them."""
    if call.statistics:
        return call.statistics
    assert call.op.saving
    absent = [None] * (len(call.op.arrays) - 1)
    results = call.alike(call.op.saving, call.saved[0].detach(), *absent, scalars=call.scalars)
    return results[1:]


def _of_layer(centred: bool) -> Gradient:
    scalars, of_parameters = (float(centred),), OPS[_PER_PARAMETER.name]

    def fused(call: Backward, grad: Tensor) -> Sequence[Tensor]:
        (x, weight), saved = call.saved, _statistics(call)
        operands = (grad, *saved) if centred else (grad, saved[0], None, None, saved[1])
        if not call.wanted[0]:
            return None, *call.alike(of_parameters, x, *operands)
        if any(call.wanted[1:]):
            return call.alike(norm_backward_all, x, *operands, weight, scalars=scalars)
        return [call.alike(norm_backward, x, *operands, weight, scalars=scalars)]

    kernels = (norm_backward.name, of_parameters.name, norm_backward_all.name)
    return Gradient(
        lambda call, grad: _composed(call, grad, centred), first_two_inputs, (), fused, kernels
    )


def _of_batch(call: Backward, grad: Tensor, *_: Tensor) -> Sequence[Tensor]:
    x, weight = call.saved
    return call.alike(batch_norm_backward, x, grad, *call.statistics, weight)


OF_LAYER_NORM, OF_RMS_NORM = _of_layer(centred=True), _of_layer(centred=False)
OF_BATCH_NORM = Gradient(
    lambda call, grad, *_: _composed(call, grad, True),
    first_two_inputs,
    (),
    _of_batch,
    (batch_norm_backward.name,),
)
