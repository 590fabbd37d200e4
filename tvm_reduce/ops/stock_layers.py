"""Ops whose results have the form of PyTorch's own operators, so that they can stand in."""

from collections.abc import Callable
from typing import Any

from ..dtypes import FLOATS
from ..expr.elementary import exp, reciprocal_of_power
from ..expr.values import Value, total
from .declare import Element, NotNegative, Op, Parameter, PerOutput, Scalar, op, statistic
from .extremes import Located, argmax, argmin
from .layers import (
    batch_norm_training,
    inverse_spread,
    layer_norm,
    rms_norm,
    rms_norm_saving,
)
from .moments import Spread, mean_var
from .softmax import log_softmax_backward
from .sums import Plain, Scaled, add_fields


def _like(model: Op, name: str = "", **facts: Any) -> Callable[[Callable[..., Any]], Op]:
    """Declares another finish for the statistic and the operands of `model`."""
    shared: dict[str, Any] = {
        "family": model.family,
        "form": model.form,
        "defaults": model.defaults,
    }
    return op(model.statistic, name=name, serves=(), dtypes=FLOATS, **shared, **facts)


def _mean_and_rstd(state: Spread, eps: Value) -> tuple[Value, Value]:
    factor = inverse_spread(state.scaled_variance(0), state.unit, eps)
    return state.mean(), factor * reciprocal_of_power(state.unit)


@_like(layer_norm, wide=True)
def stock_layer_norm(
    state: Spread, x: Element, weight: Parameter, bias: Parameter, eps: NotNegative
) -> tuple[Value, ...]:
    return layer_norm.finish(state, x, weight, bias, eps), *_mean_and_rstd(state, eps)


@_like(rms_norm, wide=True)
def stock_rms_norm(
    state: Scaled, x: Element, weight: Parameter, eps: NotNegative
) -> tuple[Value, Value]:
    result, scale, factor = rms_norm_saving.finish(state, x, weight, eps)
    return result, factor * scale


@_like(batch_norm_training, wide=True, fewest=batch_norm_training.fewest)
def stock_batch_norm(
    state: Spread,
    x: Element,
    weight: PerOutput,
    bias: PerOutput,
    running_mean: PerOutput,
    running_var: PerOutput,
    momentum: Scalar,
    eps: NotNegative,
) -> tuple[Value, ...]:
    """The result, the new running statistics, and the batch's own."""
    operands = (x, weight, bias, running_mean, running_var, momentum, eps)
    return *batch_norm_training.finish(state, *operands), *_mean_and_rstd(state, eps)


@_like(mean_var)
def stock_mean_std(state: Spread, correction: Scalar) -> tuple[Value, Value]:
    return state.mean(), state.deviation(correction)


def _value_and_place(state: Located) -> tuple[Value, Value]:
    return state.value, state.place


stock_max = _like(argmax, "stock_max")(_value_and_place)
stock_min = _like(argmin, "stock_min")(_value_and_place)


def _dot_product(x: Element, grad: Element) -> Plain:
    return Plain(total(x * grad))


@op(
    statistic("dot_product", _dot_product, add_fields, dtypes=FLOATS),
    family="gradient",
    serves=(),
    dtypes=FLOATS,
)
def stock_softmax_backward(state: Plain, x: Element, grad: Element) -> Value:
    """Here and in the next, the NaN of a fully masked row spreads even if its gradient is 0."""
    return x * (grad - state.value)


@_like(log_softmax_backward)
def stock_log_softmax_backward(state: Plain, x: Element, grad: Element) -> Value:
    return grad - exp(x) * state.value
