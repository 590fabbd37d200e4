"""PyTorch: tensors, gradients, tracing, `accelerate` and `enable`."""

from . import adapter  # noqa: F401  (registers the operator before any tracing)
from .aten import disable, enable

# Pickled models name these classes as members of this package.
from .modules import (
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    CrossEntropyLoss,
    GroupNorm,
    InstanceNorm1d,
    InstanceNorm2d,
    InstanceNorm3d,
    LayerNorm,
    LogSoftmax,
    RMSNorm,
    Softmax,
)
from .swapping import accelerate, left_alone

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "CrossEntropyLoss",
    "GroupNorm",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "LayerNorm",
    "LogSoftmax",
    "RMSNorm",
    "Softmax",
    "accelerate",
    "disable",
    "enable",
    "left_alone",
]
