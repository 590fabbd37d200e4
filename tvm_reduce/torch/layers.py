"""What PyTorch's own layers compute, on our kernels. Each gives None to run the stock code."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..api import functions
from .fallback import pays
from .stock_rules import CHANNELS_LAST, HALVES, last_axes, parameter_dtype, rms_eps
from .tensors import needs_gradient


def _stock_format(x: Tensor) -> Tensor:
    """Channels last if x is, and else contiguous: what the stock batch and group norms return."""
    if x.is_contiguous():
        return x
    last = x.ndim in CHANNELS_LAST and x.stride(1) == 1
    return x.contiguous(memory_format=CHANNELS_LAST[x.ndim] if last else torch.contiguous_format)


def _pays(kind: str, x: Tensor, shape: Sequence[int], *parameters: Tensor | None) -> bool:
    """Raises for parameters that the stock norms refuse."""
    return pays(kind, x, *parameters) and bool(parameter_dtype(x, shape, *parameters))


def safe_to_save(x: Tensor, weight: Tensor | None) -> Tensor:
    """Stock RMS norms save a float32 copy of a half, so a model may overwrite x before backward."""
    return x.clone() if x.dtype in HALVES and (needs_gradient(x) or needs_gradient(weight)) else x


def batch_norm(module: Any, x: Tensor) -> Any:
    if not module.training and module.track_running_stats:
        kind = "batch_norm, inference"
    else:
        kind = "batch_norm" if x.ndim > 2 and x.is_contiguous() else "batch_norm, channels last"
    if not pays(kind, x):  # Before the parameters, which are slow to look up.
        return None
    mean, var = module.running_mean, module.running_var
    operands: tuple[Any, ...] = (mean, var, module.weight, module.bias)
    if not (_pays(kind, x, x.shape[1:2], *operands) and module.eps > 0):
        return None
    if needs_gradient(mean) or needs_gradient(var):
        return None
    module._check_input_dim(x)
    momentum, count = module.momentum or 0.0, None
    if module.training and module.track_running_stats:
        count = module.num_batches_tracked
        if module.momentum is None and count is not None:
            momentum = 1 / (float(count) + 1)
        # The stock update is hidden from autograd, so a loss may hold on to these statistics.
        operands = (*(each if each is None else each.data for each in (mean, var)), *operands[2:])
    elif module.training:
        operands = (None, None, *operands[2:])
    training = module.training or mean is None
    result = functions.batch_norm(
        _stock_format(x), *operands, training=training, momentum=momentum, eps=module.eps
    )
    if count is not None:
        count.add_(1)
    return result


def instance_norm(module: Any, x: Tensor) -> Any:
    if module.track_running_stats or module.running_mean is not None:
        return None
    weight, bias = module.weight, module.bias
    if not _pays("instance_norm", x, (module.num_features,), weight, bias):
        return None
    module._check_input_dim(x)
    is_batch = x.ndim != module._get_no_batch_dim()
    batch = x if is_batch else x[None]
    if batch.shape[1] != module.num_features or batch.shape[2:].numel() == 1:
        return None
    result = functions.group_norm(batch.contiguous(), batch.shape[1], weight, bias, eps=module.eps)
    return result if is_batch else result[0]


def layer_norm(module: Any, x: Tensor) -> Any:
    if not pays("layer_norm", x):
        return None
    weight, bias, axes = module.weight, module.bias, last_axes(x, module.normalized_shape)
    if not _pays("layer_norm", x, module.normalized_shape, weight, bias):
        return None
    return functions.layer_norm(x.contiguous(), weight, bias, axis=axes, eps=module.eps)


def rms_norm(module: Any, x: Tensor) -> Any:
    weight, eps, axes = module.weight, rms_eps(x, module.eps), last_axes(x, module.normalized_shape)
    if not (pays("rms_norm", x, weight) and (weight is None or weight.dtype == x.dtype)):
        return None
    return functions.rms_norm(safe_to_save(_stock_format(x), weight), weight, axis=axes, eps=eps)


def group_norm(module: Any, x: Tensor) -> Any:
    kind = "group_norm" if x.is_contiguous() else "group_norm, channels last"
    if not pays(kind, x) or x.numel() == module.num_groups:
        return None
    weight, bias = module.weight, module.bias
    if not _pays(kind, x, x.shape[1:2], weight, bias):
        return None
    return functions.group_norm(_stock_format(x), module.num_groups, weight, bias, eps=module.eps)


def _along_dim(function: Any, module: Any, x: Tensor) -> Any:
    suits = pays("softmax", x) and type(module.dim) is int
    return function(x.contiguous(), module.dim) if suits else None


def softmax(module: Any, x: Tensor) -> Any:
    return _along_dim(functions.softmax, module, x)


def log_softmax(module: Any, x: Tensor) -> Any:
    return _along_dim(functions.log_softmax, module, x)


def cross_entropy(module: Any, x: Tensor, target: Tensor) -> Any:
    names = ("weight", "ignore_index", "reduction", "label_smoothing")
    if not pays("cross_entropy", x):
        return None
    return loss_in(None, x, target, **{name: getattr(module, name) for name in names})


def loss_in(dtype: torch.dtype | None, x: Tensor, target: Tensor, **options: Any) -> Any:
    """`F.cross_entropy` of x, as if it had been converted to `dtype`."""
    weight = options["weight"]
    if target is None or not pays("cross_entropy", x, target, weight):
        return None
    if needs_gradient(target) or needs_gradient(weight):
        return None
    if x.dtype in HALVES and torch.is_autocast_enabled("cpu"):
        dtype = torch.float32
    is_soft, own = target.ndim == x.ndim, dtype or x.dtype
    if target.dtype != (own if is_soft else torch.int64):
        return None
    if (is_soft and options["ignore_index"] >= 0) or (weight is not None and weight.dtype != own):
        return None
    wider = None if own == x.dtype else own
    loss: Any = functions.cross_entropy(x, target, axis=min(1, x.ndim - 1), dtype=wider, **options)
    return loss.contiguous()
