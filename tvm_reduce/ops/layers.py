"""The normalisation layers, and the affine map per channel."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from ..dtypes import FLOATS
from ..expr.elementary import real, reciprocal_of_power
from ..expr.values import SIZE, Value, fma, sqrt, total, where
from .declare import (
    Element,
    Form,
    Gradient,
    NotNegative,
    Parameter,
    PerOutput,
    Scalar,
    When,
    op,
    statistic,
)
from .gradients import Backward, Tensor, all_inputs, widened
from .layer_gradients import (
    OF_BATCH_NORM,
    OF_LAYER_NORM,
    OF_RMS_NORM,
    ParameterGradients,
    Standardizer,
)
from .moments import MOMENTS, Spread
from .norms import SQUARES, floor_for
from .sums import Scaled, add_fields

_NEUTRAL = {"weight": 1, "scale": 1, "bias": 0}
_UNIT_STATISTICS = {"running_mean": 0, "running_var": 1}
_LAYER: dict[str, Any] = {"family": "norm", "defaults": _NEUTRAL}
_SAVING: dict[str, Any] = {"serves": (), "dtypes": FLOATS, "wide": True}


def inverse_spread(variance: Value, unit: Value, eps: Value) -> Value:
    """unit / sqrt(variance * unit**2 + eps), without forming what might leave the range."""
    root_eps = variance.like(sqrt(eps)) * reciprocal_of_power(unit)
    spread = variance + root_eps * root_eps
    # eps still counts where its scaled square underflows, and is all that does where it overflows.
    floor = floor_for(eps, variance)
    return 1 / where(
        spread.equals(math.inf) & (variance < math.inf), root_eps, sqrt(floor.at_least(spread))
    )


def _factor(state: Spread, eps: Value) -> Value:
    return inverse_spread(state.scaled_variance(0), state.unit, eps)


def _standardizer(state: Spread, eps: Value) -> Standardizer:
    scale = reciprocal_of_power(state.unit)
    return Standardizer(scale, state.pivot, state.offset, _factor(state, eps))


@op(MOMENTS, saved_results=4, gradient=OF_LAYER_NORM, **_LAYER, **_SAVING)
def layer_norm_saving(
    state: Spread, x: Element, weight: Parameter, bias: Parameter, eps: NotNegative
) -> tuple[Value, ...]:
    return layer_norm.finish(state, x, weight, bias, eps), *_standardizer(state, eps)


@op(
    MOMENTS,
    serves=("layer_norm", "group_norm"),
    saving=layer_norm_saving,
    gradient=OF_LAYER_NORM,
    **_LAYER,
)
def layer_norm(
    state: Spread, x: Element, weight: Parameter, bias: Parameter, eps: NotNegative
) -> Value:
    """Group norm differs only in how its parameters are broadcast."""
    return fma(state.centred(x) * _factor(state, eps), weight, bias)


@op(SQUARES, saved_results=2, gradient=OF_RMS_NORM, **_LAYER, **_SAVING)
def rms_norm_saving(
    state: Scaled, x: Element, weight: Parameter, eps: NotNegative
) -> tuple[Value, ...]:
    factor = inverse_spread(state.total / SIZE, state.unit, eps)
    return rms_norm.finish(state, x, weight, eps), reciprocal_of_power(state.unit), factor


@op(SQUARES, saving=rms_norm_saving, gradient=OF_RMS_NORM, **_LAYER)
def rms_norm(state: Scaled, x: Element, weight: Parameter, eps: NotNegative) -> Value:
    factor = inverse_spread(state.total / SIZE, state.unit, eps)
    return real(x) * reciprocal_of_power(state.unit) * factor * weight


_TRAINING: dict[str, Any] = {
    "family": "norm",
    "form": Form.CHANNELS,
    "defaults": _NEUTRAL | _UNIT_STATISTICS,
    "fewest": 2,
}


@op(MOMENTS, saved_results=4, gradient=OF_BATCH_NORM, **_TRAINING, **_SAVING)
def batch_norm_training_saving(
    state: Spread,
    x: Element,
    weight: PerOutput,
    bias: PerOutput,
    running_mean: PerOutput,
    running_var: PerOutput,
    momentum: Scalar,
    eps: NotNegative,
) -> tuple[Value, ...]:
    operands = (x, weight, bias, running_mean, running_var, momentum, eps)
    return *batch_norm_training.finish(state, *operands), *_standardizer(state, eps)


@op(
    MOMENTS,
    serves=("batch_norm",),
    when=When("training", 1, 1),
    wide=True,
    updates=("running_mean", "running_var"),
    saving=batch_norm_training_saving,
    **_TRAINING,
)
def batch_norm_training(
    state: Spread,
    x: Element,
    weight: PerOutput,
    bias: PerOutput,
    running_mean: PerOutput,
    running_var: PerOutput,
    momentum: Scalar,
    eps: NotNegative,
) -> tuple[Value, Value, Value]:
    def updated(running: Value, batch: Value) -> Value:
        return running * (1 - momentum) + batch * state.unit

    return (
        fma(state.centred(x), _factor(state, eps) * weight, bias),
        updated(running_mean, (state.pivot + state.offset) * momentum),
        updated(running_var, state.scaled_variance(1) * momentum * state.unit),
    )


def _halved(x: Value, mean: Value) -> Value:
    """(x - mean) / 2, which cannot overflow."""
    return fma(real(x), 0.5, mean * -0.5)


def _channel_sums(
    x: Element, grad: Element, weight: PerOutput, running_mean: PerOutput
) -> ParameterGradients:
    return ParameterGradients(total(grad * _halved(x, running_mean)), total(grad))


@op(
    statistic("channel_sums", _channel_sums, add_fields, "moments", dtypes=FLOATS),
    family="gradient",
    serves=(),
    form=Form.CHANNELS,
    dtypes=FLOATS,
    wide=True,
    defaults=_NEUTRAL | _UNIT_STATISTICS,
)
def channel_map_backward(
    state: ParameterGradients,
    grad: Element,
    weight: PerOutput,
    running_var: PerOutput,
    eps: NotNegative,
) -> tuple[Value, ...]:
    """Of `batch_norm` on running statistics, and without them of `affine_channel`."""
    factor = 1 / sqrt(running_var + eps)
    return grad * (weight * factor), state.weight * factor * 2, state.bias


def _fused_channel_map(call: Backward, grad: Tensor) -> Sequence[Tensor] | None:
    x, weight, _, *running = call.saved
    if any(call.wanted[3:]):
        return None
    operands = (grad, weight, *(running or (None, None)))
    return call.alike(channel_map_backward, x, *operands, scalars=call.scalars or (0.0,))


def _of_affine(call: Backward, grad: Tensor) -> Sequence[Tensor]:
    """Also of `batch_norm` on running statistics."""
    grad, wanted = widened(grad), call.wanted
    small: Sequence[Tensor] = tuple(
        each if each is None else call.per_output(each) for each in call.saved[1:]
    )
    weight, _, *running = small
    if any(wanted[3:5]):
        raise RuntimeError("batch_norm has no gradient for its running statistics")
    factor: Any = (running[1] + call.scalars[0]).rsqrt() if running else 1
    found: Sequence[Callable[[], Tensor]] = (
        lambda: grad * (factor * (1 if weight is None else weight)),
        lambda: (call.count(grad * (call.x - running[0] if running else call.x)) * factor).reshape(
            -1
        ),
        lambda: call.count(grad).reshape(-1),
    )
    return [find() if own else None for find, own in zip(found, wanted)]


def _with_running_copied(inputs: Sequence[Tensor], _: Sequence[Tensor]) -> Sequence[Tensor]:
    """A training call may move the running statistics before backward reads them."""
    return *inputs[:3], *(each.clone() for each in inputs[3:])


@op(
    None,
    when=When("training", 0, 0),
    form=Form.CHANNELS,
    defaults=_NEUTRAL,
    gradient=Gradient(
        _of_affine, _with_running_copied, (), _fused_channel_map, (channel_map_backward.name,)
    ),
)
def batch_norm(
    x: Element,
    weight: PerOutput,
    bias: PerOutput,
    running_mean: PerOutput,
    running_var: PerOutput,
    eps: NotNegative,
) -> Value:
    return fma(_halved(x, running_mean), weight / sqrt(running_var + eps) * 2, bias)


@op(
    None,
    form=Form.CHANNELS,
    defaults=_NEUTRAL,
    gradient=Gradient(_of_affine, all_inputs, (), _fused_channel_map, (channel_map_backward.name,)),
)
def affine_channel(x: Element, scale: PerOutput, bias: PerOutput) -> Value:
    return fma(real(x), scale, bias)
