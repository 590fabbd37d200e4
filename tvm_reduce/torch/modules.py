"""Put tvm_reduce's kernels under a PyTorch model's normalisation layers."""

from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..api import compiled as functions

Model = TypeVar("Model", bound=nn.Module)
_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


def _takes(x: Any) -> bool:
    """A model may be moved or traced after it was accelerated. Then the stock code runs."""
    dense = isinstance(x, Tensor) and x.layout == torch.strided and not x.is_nested
    return dense and x.is_cpu and x.is_floating_point()


def _stock_format(x: Tensor) -> Tensor:
    """Channels last if x is, and else contiguous: what the stock batch and group norms return."""
    if x.is_contiguous():
        return x
    last = x.ndim in _FORMATS and x.stride(1) == 1
    return x.contiguous(memory_format=_FORMATS[x.ndim] if last else torch.contiguous_format)


class _BatchNorm(nn.modules.batchnorm._BatchNorm):
    def forward(self, input: Tensor) -> Any:
        if not _takes(input):
            return super().forward(input)
        self._check_input_dim(input)
        momentum, running = self.momentum or 0.0, (self.running_mean, self.running_var)
        if self.training and not self.track_running_stats:
            running = (None, None)
        elif self.training and self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
            if self.momentum is None:
                momentum = 1 / float(self.num_batches_tracked)
        return functions.batch_norm(
            _stock_format(input),
            *running,
            self.weight,
            self.bias,
            training=self.training or running[0] is None,
            momentum=momentum,
            eps=self.eps,
        )


class _InstanceNorm(nn.modules.instancenorm._InstanceNorm):
    def _apply_instance_norm(self, input: Tensor) -> Any:
        # The stock code refuses a single value per channel, and has the message for it.
        if not _takes(input) or input.shape[2:].numel() == 1:
            return super()._apply_instance_norm(input)
        return functions.group_norm(
            input.contiguous(), input.shape[1], self.weight, self.bias, eps=self.eps
        )


class BatchNorm1d(_BatchNorm, nn.BatchNorm1d): ...


class BatchNorm2d(_BatchNorm, nn.BatchNorm2d): ...


class BatchNorm3d(_BatchNorm, nn.BatchNorm3d): ...


class InstanceNorm1d(_InstanceNorm, nn.InstanceNorm1d): ...


class InstanceNorm2d(_InstanceNorm, nn.InstanceNorm2d): ...


class InstanceNorm3d(_InstanceNorm, nn.InstanceNorm3d): ...


def _trailing_axes(x: Any, shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """None if the stock code should run, or raise."""
    return tuple(range(-len(shape), 0)) if _takes(x) and x.shape[-len(shape) :] == shape else None


class LayerNorm(nn.LayerNorm):
    def forward(self, input: Tensor) -> Any:
        if not (axes := _trailing_axes(input, self.normalized_shape)):
            return super().forward(input)
        return functions.layer_norm(
            input.contiguous(), self.weight, self.bias, axis=axes, eps=self.eps
        )


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Any:
        if not (axes := _trailing_axes(x, self.normalized_shape)):
            return super().forward(x)
        eps = (
            torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
            if self.eps is None
            else self.eps
        )
        return functions.rms_norm(_stock_format(x), self.weight, axis=axes, eps=eps)


class GroupNorm(nn.GroupNorm):
    def forward(self, input: Tensor) -> Any:
        if not _takes(input):
            return super().forward(input)
        return functions.group_norm(
            _stock_format(input), self.num_groups, self.weight, self.bias, eps=self.eps
        )


class Softmax(nn.Softmax):
    def forward(self, input: Tensor) -> Any:
        return (
            functions.softmax(input.contiguous(), self.dim)
            if _takes(input)
            else super().forward(input)
        )


class LogSoftmax(nn.LogSoftmax):
    def forward(self, input: Tensor) -> Any:
        return (
            functions.log_softmax(input.contiguous(), self.dim)
            if _takes(input)
            else super().forward(input)
        )


class CrossEntropyLoss(nn.CrossEntropyLoss):
    def forward(self, input: Tensor, target: Tensor) -> Any:
        if (
            not _takes(input)
            or target.is_floating_point()
            or target.ndim != input.ndim - 1
            or _obstacle(self)
        ):
            return super().forward(input, target)
        options = {"ignore_index": self.ignore_index, "reduction": self.reduction}
        return functions.cross_entropy(input, target, axis=min(1, input.ndim - 1), **options)


_OURS = (
    *(BatchNorm1d, BatchNorm2d, BatchNorm3d, InstanceNorm1d, InstanceNorm2d, InstanceNorm3d),
    *(LayerNorm, RMSNorm, GroupNorm, Softmax, LogSoftmax, CrossEntropyLoss),
)
for _own in _OURS:  # So that pickles do not depend on this file's name.
    _own.__module__ = __package__ or ""
_REPLACEMENTS = {getattr(nn, own.__name__): own for own in _OURS}


def _obstacle(module: nn.Module) -> str | None:
    if type(module) not in _REPLACEMENTS and type(module) not in _OURS:
        return f"{type(module).__name__} is a subclass, which may compute something else"
    if "forward" in vars(module):
        return "its forward method has been replaced"
    if isinstance(module, nn.CrossEntropyLoss) and (
        module.weight is not None or module.label_smoothing
    ):
        return "class weights and label smoothing are not supported"
    if isinstance(module, nn.modules.instancenorm._InstanceNorm) and module.track_running_stats:
        return "instance norm with running statistics is not supported"
    if isinstance(module, nn.Softmax | nn.LogSoftmax) and module.dim is None:
        return "dim is not given"
    return None


def accelerate(model: Model) -> Model:
    """Swap the stock normalisation, softmax and loss modules in place, and return `model`.

    Only each module's class changes, so its parameters, buffers and hooks stay as they are.
    """
    for module in model.modules():
        if type(module) in _REPLACEMENTS and not _obstacle(module):
            module.__class__ = _REPLACEMENTS[type(module)]
    return model


def left_alone(model: nn.Module) -> dict[str, str]:
    """The modules of those kinds that `accelerate` does not swap, by name, with the reason."""
    candidates = (
        (name, each)
        for name, each in model.named_modules()
        if isinstance(each, tuple(_REPLACEMENTS))
    )
    return {name: reason for name, module in candidates if (reason := _obstacle(module))}
