"""The classes that take the place of PyTorch's own."""

from torch import nn

from . import layers
from .fallback import Swapped, with_fallback


class BatchNorm1d(Swapped, nn.BatchNorm1d):
    forward = with_fallback(nn.BatchNorm1d, layers.batch_norm)


class BatchNorm2d(Swapped, nn.BatchNorm2d):
    forward = with_fallback(nn.BatchNorm2d, layers.batch_norm)


class BatchNorm3d(Swapped, nn.BatchNorm3d):
    forward = with_fallback(nn.BatchNorm3d, layers.batch_norm)


class InstanceNorm1d(Swapped, nn.InstanceNorm1d):
    forward = with_fallback(nn.InstanceNorm1d, layers.instance_norm)


class InstanceNorm2d(Swapped, nn.InstanceNorm2d):
    forward = with_fallback(nn.InstanceNorm2d, layers.instance_norm)


class InstanceNorm3d(Swapped, nn.InstanceNorm3d):
    forward = with_fallback(nn.InstanceNorm3d, layers.instance_norm)


class LayerNorm(Swapped, nn.LayerNorm):
    forward = with_fallback(nn.LayerNorm, layers.layer_norm)


class RMSNorm(Swapped, nn.RMSNorm):
    forward = with_fallback(nn.RMSNorm, layers.rms_norm)


class GroupNorm(Swapped, nn.GroupNorm):
    forward = with_fallback(nn.GroupNorm, layers.group_norm)


class Softmax(Swapped, nn.Softmax):
    forward = with_fallback(nn.Softmax, layers.softmax)


class LogSoftmax(Swapped, nn.LogSoftmax):
    forward = with_fallback(nn.LogSoftmax, layers.log_softmax)


class CrossEntropyLoss(Swapped, nn.CrossEntropyLoss):
    forward = with_fallback(nn.CrossEntropyLoss, layers.cross_entropy)


REPLACEMENTS: dict[type, type] = {own.__bases__[1]: own for own in Swapped.__subclasses__()}
for _own in REPLACEMENTS.values():  # So that pickles do not depend on this file's name.
    _own.__module__ = __package__ or ""
