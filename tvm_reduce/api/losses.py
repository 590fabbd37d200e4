"""Cross entropy on class indices or probabilities."""

import operator
from typing import Any

import numpy as np

from ..ops.declare import number
from ..ops.losses import BY_INDEX, BY_PROBABILITY, REDUCTIONS
from ..runtime.adapters import adapter_for
from ..runtime.arrays import dtype_of
from ..runtime.dispatch import run
from ..runtime.keywords import temperatures, variant, with_dtype
from .types import gives_same_kind


def _are_probabilities(target: Any, logits: Any) -> bool:
    if target.ndim != logits.ndim:
        return False
    if target.shape != logits.shape or "float" not in dtype_of(target):
        raise ValueError(
            f"target has shape {tuple(target.shape)} and dtype {dtype_of(target)}: probabilities "
            f"must be floats of shape {tuple(logits.shape)}, and class indices lack the class axis"
        )
    return True


def _smoothings(label_smoothing: Any) -> tuple[float, ...]:
    value = number(label_smoothing, "label_smoothing")
    if not 0 <= value <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, but is {value}")
    return () if value == 0 else (value,)


@gives_same_kind
def cross_entropy(
    logits: Any,
    target: Any,
    *,
    axis: int = -1,
    ignore_index: int = -100,
    reduction: str = "mean",
    out: Any = None,
    dtype: Any = None,
    weight: Any = None,
    label_smoothing: float = 0.0,
    temperature: float = 1,
) -> Any:
    """`-log_softmax(logits, axis)` at the class indices, or the probabilities, in `target`.

    `reduction` is "mean", "sum" or "none". `weight` has one number per class. As in PyTorch, a mean
    over class indices divides by the weights of those that are not `ignore_index`.
    """
    if reduction not in REDUCTIONS:
        raise ValueError(f'reduction must be "mean", "sum" or "none", not {reduction!r}')
    ignore_index = operator.index(ignore_index)
    if not -(2**53) <= ignore_index <= 2**53:
        raise OverflowError(f"ignore_index is too large: {ignore_index}")
    logits, target = with_dtype(logits, "logits"), with_dtype(target, "target")
    if dtype is None and type(logits) is not np.ndarray and (adapter := adapter_for(logits)):
        dtype = adapter.loss_dtype(logits)
    is_soft = _are_probabilities(target, logits)
    op = (BY_PROBABILITY if is_soft else BY_INDEX)[REDUCTIONS.index(reduction)]
    arrays = (target,) if weight is None else (target, weight)
    smoothings = (
        ()
        if type(label_smoothing) is float and not label_smoothing
        else _smoothings(label_smoothing)
    )
    heats = () if type(temperature) is int and temperature == 1 else temperatures(temperature)
    if smoothings or heats or weight is not None or dtype is not None:
        words = ("weight",) * (len(arrays) - 1) + ("label_smoothing",) * len(smoothings)
        op = variant(op, words + ("temperature",) * len(heats), dtype, logits.dtype)
    scalars = (() if is_soft else (ignore_index,)) + smoothings + heats
    return run(op, logits, axis, False, out, scalars, arrays)
