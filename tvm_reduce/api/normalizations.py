"""Functions with a full-size result: a reduction and a map, fused while the data is in cache."""

from typing import Any

from ..ops.declare import Form, choose, exact_choices
from ..ops.layers import (
    affine_channel as AFFINE_CHANNEL,
    batch_norm as BATCH_NORM,
    batch_norm_training as BATCH_NORM_TRAINING,
    layer_norm as LAYER_NORM,
    rms_norm as RMS_NORM,
)
from ..ops.softmax import log_softmax as LOG_SOFTMAX, softmax as SOFTMAX
from ..runtime.dispatch import run, run_keywords
from .types import Axis, gives_same_kind

_NORMALIZERS = exact_choices("normalize")
_GROUPS = Form.GROUPS  # Looking up a member takes a tenth of a small call.


@gives_same_kind
def log_softmax(
    x: Any,
    axis: Axis = -1,
    *,
    out: Any = None,
    dtype: Any = None,
    where: Any = None,
    temperature: float = 1,
) -> Any:
    """`(x - max) - log(sum(exp(x - max)))`. Logits of -inf are masks."""
    return run_keywords(LOG_SOFTMAX, x, axis, False, out, (), dtype, where, None, None, temperature)


@gives_same_kind
def softmax(
    x: Any,
    axis: Axis = -1,
    *,
    out: Any = None,
    dtype: Any = None,
    where: Any = None,
    temperature: float = 1,
) -> Any:
    """`exp(x - max) / sum(exp(x - max))`. Logits of -inf are masks."""
    return run_keywords(SOFTMAX, x, axis, False, out, (), dtype, where, None, None, temperature)


@gives_same_kind
def normalize(
    x: Any, ord: float = 2, axis: Axis = -1, *, eps: float = 1e-12, out: Any = None
) -> Any:
    """`x / max(vector_norm(x, ord, axis), eps)`."""
    op = (type(ord) in (int, float) and _NORMALIZERS.get(ord)) or choose("normalize", ord)
    return run(op, x, axis, False, out, (ord, eps))


@gives_same_kind
def affine_channel(x: Any, scale: Any, bias: Any, *, channel_axis: int = 1, out: Any = None) -> Any:
    """`x * scale[c] + bias[c]`, rounded once. Pass `out=x` to work in place."""
    return run(AFFINE_CHANNEL, x, channel_axis, False, out, (), (scale, bias))


@gives_same_kind
def layer_norm(
    x: Any,
    weight: Any = None,
    bias: Any = None,
    *,
    axis: Axis = -1,
    eps: float = 1e-5,
    out: Any = None,
) -> Any:
    """`(x - mean) / sqrt(var + eps) * weight + bias`. The parameters have the shape of `axis`."""
    return run(LAYER_NORM, x, axis, False, out, (eps,), (weight, bias))


@gives_same_kind
def rms_norm(
    x: Any, weight: Any = None, *, axis: Axis = -1, eps: float = 1e-5, out: Any = None
) -> Any:
    """`x / sqrt(mean(x**2) + eps) * weight`."""
    return run(RMS_NORM, x, axis, False, out, (eps,), (weight,))


@gives_same_kind
def group_norm(
    x: Any,
    num_groups: int,
    weight: Any = None,
    bias: Any = None,
    *,
    channel_axis: int = 1,
    eps: float = 1e-5,
    out: Any = None,
) -> Any:
    """`layer_norm` over each sample's groups of channels, with one weight and bias per channel."""
    return run(LAYER_NORM, x, channel_axis, num_groups, out, (eps,), (weight, bias), _GROUPS)


@gives_same_kind
def batch_norm(
    x: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    *,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    channel_axis: int = 1,
    out: Any = None,
) -> Any:
    """Normalise each channel by its running statistics, or in training by those of the batch.

    Training also moves the running statistics, in place, `momentum` of the way to the batch's
    mean and unbiased variance.
    """
    parameters = (weight, bias, running_mean, running_var)
    if (running_mean is None) != (running_var is None) or (running_mean is None and not training):
        raise ValueError("running_mean and running_var are both needed, or in training neither")
    if training:
        scalars = (momentum, eps)
        return run(BATCH_NORM_TRAINING, x, channel_axis, False, out, scalars, parameters)
    return run(BATCH_NORM, x, channel_axis, False, out, (eps,), parameters)
