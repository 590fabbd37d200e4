"""Layer, RMS, group and batch norm, forward and backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...ops import layer_gradients, layers, stock_layers
from ...ops.declare import Form
from ..stock_rules import HALVES, NEVER, last_axes, parameter_dtype, rms_eps
from .replacements import replaces
from .results import Strides, contiguous, run, standard_strides, strides_of, with_strides

Results = tuple[Tensor | None, ...] | None
LEAST_IN_INFERENCE = 1 << 18
"""For batch norm in a half type. In the others, PyTorch's kernel is as quick."""


def _as(dtype: torch.dtype, result: Tensor) -> Tensor:
    return contiguous(result if result.dtype is dtype else result.to(dtype))


def _is_like(grad: Tensor, x: Tensor) -> bool:
    return grad.dtype is x.dtype and grad.shape == x.shape


def _wanted(
    gradients: Sequence[Tensor], mask: list[bool], strides: Strides, dtype: torch.dtype
) -> Results:
    """The gradient of x with these strides, and those of the parameters in this dtype."""
    of_parameters = [
        _as(dtype, each) if own else None for each, own in zip(gradients[1:], mask[1:])
    ]
    return with_strides(gradients[0], strides) if mask[0] else None, *of_parameters


def _gradients(
    x: Tensor,
    axis: Any,
    option: Any,
    form: Form,
    mask: list[bool],
    grad: Tensor,
    mean: Tensor | None,
    rstd: Tensor,
    weight: Tensor | None,
) -> Any:
    """Of layer and group norm, and without a mean of RMS norm."""
    scalars, operands = (float(mean is not None),), (grad, None, mean, None, rstd, weight)
    if any(mask[1:]):
        return run(layer_gradients.norm_backward_all, x, axis, option, scalars, operands, form)
    return run(layer_gradients.norm_backward, x, axis, option, scalars, operands, form), None, None


@replaces("native_layer_norm", least=1 << 16)
def _layer_norm(
    x: Tensor, shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> Results:
    axes, dtype = last_axes(x, shape), parameter_dtype(x, tuple(shape), weight, bias)
    op = stock_layers.stock_layer_norm
    result, mean, rstd = run(op, x.contiguous(), axes, True, (eps,), (weight, bias))
    return contiguous(result), _as(dtype, mean), _as(dtype, rstd)


@replaces("native_layer_norm_backward", least=NEVER, halves=1 << 15)
def _layer_norm_backward(
    grad: Tensor,
    x: Tensor,
    shape: list[int],
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mask: list[bool],
) -> Results:
    if not _is_like(grad, x) or (mask[1] and weight is None) or (mask[2] and bias is None):
        return None
    axes, dtype = last_axes(x, shape), parameter_dtype(x, tuple(shape), weight, bias)
    found = _gradients(x.contiguous(), axes, True, Form.ALONG, mask, grad, mean, rstd, weight)
    return _wanted(found, mask, strides_of(x.shape), dtype)


@replaces("_fused_rms_norm", least=1)
def _rms_norm(x: Tensor, shape: list[int], weight: Tensor | None, eps: float | None) -> Results:
    axes, strides = last_axes(x, shape), strides_of(x.shape)
    if parameter_dtype(x, tuple(shape), weight) is not x.dtype or x.stride() != strides:
        return None
    eps = rms_eps(x, eps)
    result, rstd = run(stock_layers.stock_rms_norm, x, axes, True, (eps,), (weight,))
    return with_strides(result, strides), contiguous(rstd)


@replaces("_fused_rms_norm_backward", least=1)
def _rms_norm_backward(
    grad: Tensor, x: Tensor, shape: list[int], rstd: Tensor, weight: Tensor | None, mask: list[bool]
) -> Results:
    if not _is_like(grad, x):
        return None
    axes, dtype = last_axes(x, shape), parameter_dtype(x, tuple(shape), weight)
    found = _gradients(x, axes, True, Form.ALONG, mask, grad, None, rstd, weight)
    return _wanted(found, mask, found[0].stride(), dtype)


def _has_sizes(x: Tensor, batch: int, channels: int, area: int) -> bool:
    return x.shape[:2] == (batch, channels) and x.numel() == batch * channels * area


@replaces("native_group_norm", least=1 << 17)
def _group_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    eps: float,
) -> Results:
    if not (x.is_contiguous() or x.dtype in HALVES):  # There PyTorch's kernel is as quick.
        return None
    strides, dtype = standard_strides(x), parameter_dtype(x, (channels,), weight, bias)
    if strides is None or not _has_sizes(x, batch, channels, area):
        return None
    op = stock_layers.stock_layer_norm
    result, *statistics = run(op, x, 1, groups, (eps,), (weight, bias), Form.GROUPS)
    mean, rstd = (_as(dtype, each).as_strided_((batch, groups), (groups, 1)) for each in statistics)
    return with_strides(result, strides), mean, rstd


@replaces("native_group_norm_backward", least=NEVER, halves=1 << 18)
def _group_norm_backward(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    mask: list[bool],
) -> Results:
    strides, dtype = standard_strides(x), parameter_dtype(x, (channels,), weight)
    if strides is None or not (_is_like(grad, x) and _has_sizes(x, batch, channels, area)):
        return None
    if not (mean.dtype is dtype and mean.shape == rstd.shape == (batch, groups)):
        return None
    if weight is None and any(mask[1:]):
        return None
    mean, rstd = (each.view(batch, groups, *[1] * (x.ndim - 1)) for each in (mean, rstd))
    found = _gradients(x, 1, groups, Form.GROUPS, mask, grad, mean, rstd, weight)
    return _wanted(found, mask, strides, dtype)


@replaces("native_batch_norm", least=2048)
def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Results:
    if not (training or (x.numel() >= LEAST_IN_INFERENCE and x.dtype in HALVES)):
        return None
    parameters = (weight, bias, running_mean, running_var)
    strides, dtype = standard_strides(x), parameter_dtype(x, x.shape[1:2], *parameters)
    if strides is None or (running_mean is None) != (running_var is None):
        return None
    if not training:
        result = run(layers.batch_norm, x, 1, False, (eps,), parameters)
        return with_strides(result, strides), *(x.new_empty(0, dtype=dtype) for _ in range(2))
    op = stock_layers.stock_batch_norm
    result, new_mean, new_var, mean, rstd = run(op, x, 1, False, (momentum, eps), parameters)
    if running_mean is not None and running_var is not None:
        # Autograd has saved these, and would refuse them if their version changed.
        running_mean.data.copy_(new_mean)
        running_var.data.copy_(new_var)
    return with_strides(result, strides), _as(dtype, mean), _as(dtype, rstd)


@replaces("native_batch_norm_backward", least=1 << 20, halves=1 << 17)
def _batch_norm_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    mean: Tensor | None,
    rstd: Tensor | None,
    training: bool,
    eps: float,
    mask: list[bool],
) -> Results:
    centre, spread = (mean, rstd) if training else (running_mean, running_var)
    strides, dtype = standard_strides(x), parameter_dtype(x, x.shape[1:2], weight, centre, spread)
    if strides is None or centre is None or spread is None or not _is_like(grad, x):
        return None
    if training:
        operands = (grad, None, centre, None, spread, weight)
        found = run(layer_gradients.batch_norm_backward, x, 1, False, (), operands)
    else:
        found = run(
            layers.channel_map_backward, x, 1, False, (eps,), (grad, weight, centre, spread)
        )
    return _wanted(found, mask, strides, dtype)
