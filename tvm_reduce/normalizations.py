"""Functions with a full-size result: a reduction and a map, fused while the data is in cache."""

from typing import Any

import numpy as np

from .calls.arrays import destination, is_tensor, view_of
from .calls.dispatch import run
from .calls.forms import bind
from .reductions import Axis, norm_op, number

_MOST_CHANNELS = 1 << 14


def _epsilon(eps: Any) -> float:
    if type(eps) is not float or not eps >= 0:
        eps = number(eps, "eps")
        if eps < 0:
            raise ValueError(f"eps must not be negative, but is {eps}")
    return eps


def log_softmax(x: Any, axis: Axis = -1, *, out: Any = None) -> Any:
    """`(x - max) - log(sum(exp(x - max)))`. Logits of -inf are masks."""
    return run("log_softmax", ("along", axis, False, type(axis)), x, (), out)


def softmax(x: Any, axis: Axis = -1, *, out: Any = None) -> Any:
    """`exp(x - max) / sum(exp(x - max))`. Logits of -inf are masks."""
    return run("softmax", ("along", axis, False, type(axis)), x, (), out)


def normalize(
    x: Any, ord: float = 2, axis: Axis = -1, *, eps: float = 1e-12, out: Any = None
) -> Any:
    """`x / max(vector_norm(x, ord, axis), eps)`."""
    op, order = norm_op("normalize", ord)
    return run(op, ("along", axis, False, type(axis)), x, (order, _epsilon(eps)), out)


def affine_channel(x: Any, scale: Any, bias: Any, *, channel_axis: int = 1, out: Any = None) -> Any:
    """`x * scale[c] + bias[c]`, rounded once. Pass `out=x` to work in place."""
    form = ("channels", channel_axis, 0, type(channel_axis))
    return run("affine_channel", form, x, (), out, (scale, bias))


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
    return run(
        "layer_norm", ("along", axis, False, type(axis)), x, (_epsilon(eps),), out, (weight, bias)
    )


def rms_norm(
    x: Any, weight: Any = None, *, axis: Axis = -1, eps: float = 1e-5, out: Any = None
) -> Any:
    """`x / sqrt(mean(x**2) + eps) * weight`."""
    return run("rms_norm", ("along", axis, False, type(axis)), x, (_epsilon(eps),), out, (weight,))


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
    form = ("groups", channel_axis, num_groups, type(channel_axis))
    return run("layer_norm", form, x, (_epsilon(eps),), out, (weight, bias))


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
    form = ("channels", channel_axis, 0, type(channel_axis))
    parameters = (weight, bias, running_mean, running_var)
    if (running_mean is None) != (running_var is None) or (running_mean is None and not training):
        raise ValueError("running_mean and running_var are both needed, or in training neither")
    if not training:
        return run("batch_norm", form, x, (_epsilon(eps),), out, parameters)
    scalars = (number(momentum, "momentum"), _epsilon(eps))
    running = (
        {} if running_mean is None else {"running_mean": running_mean, "running_var": running_var}
    )
    for name, statistic in running.items():
        _check_running(statistic, name)
    if _is_large_and_apart(x, out, channel_axis, parameters):
        for start in range(0, x.shape[channel_axis], _MOST_CHANNELS):
            own = slice(start, start + _MOST_CHANNELS)
            part = (*[slice(None)] * (channel_axis % x.ndim), own)
            small = [each if each is None else each[own] for each in parameters]
            _, *updated = run("batch_norm_training", form, x[part], scalars, out[part], small)
            for statistic, new in zip(running.values(), updated):
                _assign(statistic[own], new)
        return out
    result, *updated = run("batch_norm_training", form, x, scalars, out, parameters)
    if 0 not in result.shape:
        for statistic, new in zip(running.values(), updated):
            _assign(statistic, new)
    return result


def _is_large_and_apart(x: Any, out: Any, axis: Any, parameters: Any) -> bool:
    """Whether the channels can be taken some at a time, so that few new statistics are held."""
    given = [each for each in parameters if each is not None]
    if any(type(each) is not np.ndarray for each in (x, out, *given)) or out.shape != x.shape:
        return False
    (channels,) = bind(("channels", axis, 0, int), x.shape).result_shape
    others = given if out is x else [x, *given]
    apart = all(each.shape == (channels,) for each in given) and not any(
        np.may_share_memory(out, each) for each in others
    )
    return apart and _MOST_CHANNELS < channels < x.size


def _check_running(statistic: Any, name: str) -> None:
    if is_tensor(statistic):
        if statistic.requires_grad:
            raise RuntimeError(f"{name} is updated in place, so it cannot need a gradient")
        if statistic.stride() == (0,) and len(statistic) > 1:
            raise ValueError(f"{name} is broadcast, so its elements share memory")
        floating = statistic.is_floating_point()
    else:
        floating = "float" in destination(statistic, name).dtype.name
    if not floating:
        raise TypeError(f"{name} must hold floats, as training updates it")


def _assign(statistic: Any, new: Any) -> None:
    if is_tensor(statistic) and is_tensor(new):
        statistic.copy_(new)
    else:
        np.copyto(view_of(destination(statistic, "running")), view_of(new), casting="unsafe")
