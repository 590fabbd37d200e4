"""Running an op below autograd, and giving its results the strides that PyTorch's would have."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ...ops.declare import Form, Op
from ...runtime import compiled
from ..stock_rules import CHANNELS_LAST

Strides = tuple[int, ...]


@dataclass(slots=True)
class Call:
    """As `Site`, but quicker to make and to read."""

    op: Op
    x: Tensor
    axis: Any
    option: Any = False
    scalars: tuple[Any, ...] = ()
    parameters: tuple[Tensor | None, ...] = ()
    form: Form | None = None
    out: None = None


def run(*arguments: Any) -> Any:
    """Takes the fields of a `Call`. Its tensors may still say that they need a gradient."""
    return compiled.run_plain(Call(*arguments))


@lru_cache(maxsize=4096)
def strides_of(shape: Sequence[int], order: Any = torch.contiguous_format) -> Strides:
    strides, step = [0] * len(shape), 1
    axes = range(len(shape)) if order is torch.contiguous_format else (0, *range(2, len(shape)), 1)
    for axis in reversed(axes):
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)


def standard_strides(x: Tensor) -> Strides | None:
    """Those of x, if they leave no doubt that it is contiguous or that it is channels-last."""
    shape, strides = x.shape, x.stride()
    if x.is_contiguous():
        return strides if strides == strides_of(shape) else None
    order = CHANNELS_LAST.get(len(shape))
    return strides if order is not None and strides == strides_of(shape, order) else None


def with_strides(result: Tensor, strides: Strides) -> Tensor:
    own = result.stride()
    if own == strides:
        return result
    shape = result.shape
    if all(size == 1 or ours == theirs for size, ours, theirs in zip(shape, own, strides)):
        return result.as_strided_(shape, strides)
    return result.new_empty_strided(shape, strides).copy_(result)


def contiguous(result: Tensor) -> Tensor:
    """Also along axes of size 1."""
    if result.stride() in ((), (1,)):
        return result
    return with_strides(result, strides_of(result.shape))
