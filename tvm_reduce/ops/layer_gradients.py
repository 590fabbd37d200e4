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

_UNLESS_GIVEN = {"weight": 1, "pivot": 0, "offset": 0}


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
    family="norm",
    serves=(),
    dtypes=FLOATS,
    defaults=_UNLESS_GIVEN,
)
def norm_backward(
    state: Projections, x: Element, grad: Element, by: Saved, weight: Parameter, centred: Scalar
) -> Value:
    """For layer and group norm with `centred` 1, and for RMS norm with 0."""
    return state.remove(grad, weight, x, by, centred) * (by.factor * by.scale)


@op(
    statistic("projections", _per_output, _merge_projections, "moments"),
    family="norm",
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


def _of_layer(centred: bool) -> Gradient:
    def of_inputs(call: Backward, grad: Tensor) -> Sequence[Tensor]:
        (x, weight), saved = call.saved, call.statistics
        operands = (grad, *saved) if centred else (grad, saved[0], None, None, saved[1])
        found = [None]
        if call.wanted[0]:
            found = [call.alike(norm_backward, x, *operands, weight, scalars=(float(centred),))]
        if any(call.wanted[1:]):
            found += call.alike(OPS[_PER_PARAMETER.name], x, *operands)
        return found

    return Gradient(of_inputs, first_two_inputs, (norm_backward.name, _PER_PARAMETER.name))


def _of_batch(call: Backward, grad: Tensor, *_: Tensor) -> Sequence[Tensor]:
    x, weight = call.saved
    return call.alike(batch_norm_backward, x, grad, *call.statistics, weight)


OF_LAYER_NORM, OF_RMS_NORM = _of_layer(centred=True), _of_layer(centred=False)
OF_BATCH_NORM = Gradient(_of_batch, first_two_inputs, (batch_norm_backward.name,))
