"""Cross entropy on class indices."""

import operator
from typing import Any

import numpy as np

from ..ops.declare import exact_choices
from ..ops.losses import REDUCTIONS
from ..runtime.adapters import adapter_for
from ..runtime.dispatch import run
from ..runtime.keywords import variant
from .types import gives_same_kind

_LOSSES = exact_choices("cross_entropy")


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
) -> Any:
    """`-log_softmax(logits, axis)` at each class index in `target`.

    `reduction` is "mean" (over the targets that are not `ignore_index`), "sum" or "none".
    """
    if reduction not in REDUCTIONS:
        raise ValueError(f'reduction must be "mean", "sum" or "none", not {reduction!r}')
    ignore_index = operator.index(ignore_index)
    if not -(2**53) <= ignore_index <= 2**53:
        raise OverflowError(f"ignore_index is too large: {ignore_index}")
    adapter = None if type(logits) is np.ndarray else adapter_for(logits)
    if adapter is not None:
        logits = adapter.for_loss(logits)
    op = _LOSSES[REDUCTIONS.index(reduction)]
    op = op if dtype is None else variant(op, (), dtype)
    return run(op, logits, axis, False, out, (ignore_index,), (target,))
