"""Cross-entropy on class indices: one kernel for the losses, and one to add them up."""

import math
import operator
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from .calls.arrays import destination, dtype_of, is_recorded, is_tensor, plain, view_of
from .calls.dispatch import run
from .calls.forms import Form, bind
from .dtypes import numpy_dtype, real_type
from .maths.declare import Role

MOST_LOSSES = 1 << 16
"""A sum or mean holds no more losses at a time than this, or than 1 in 512 of the logits."""
LOSS = "_of_losses"
"""After "mean", "sum" or "none", this names a whole call of `cross_entropy`."""
_WHOLE: Form = ("along", None, False, type(None))
_TOTALS = {"mean": "mean_loss", "sum": "total_loss"}


def cross_entropy(
    logits: Any,
    target: Any,
    *,
    axis: int = -1,
    ignore_index: int = -100,
    reduction: str = "mean",
    out: Any = None,
) -> Any:
    """`-log_softmax(logits, axis)` at each class index in `target`.

    `reduction` is "mean" (over the targets that are not `ignore_index`), "sum" or "none".
    """
    if reduction != "none" and reduction not in _TOTALS:
        raise ValueError(f'reduction must be "mean", "sum" or "none", not {reduction!r}')
    ignore_index = operator.index(ignore_index)
    if not -(2**53) <= ignore_index <= 2**53:
        raise OverflowError(f"ignore_index is too large: {ignore_index}")
    form, scalars = ("classes", axis, 0, type(axis)), (ignore_index,)
    if is_tensor(logits):
        if logits.dtype.itemsize == 2 and sys.modules["torch"].is_autocast_enabled("cpu"):
            logits = logits.float()  # As PyTorch's own losses do.
        if out is None and is_recorded(logits):
            from .integrations import autograd

            return autograd.run(reduction + LOSS, form, logits, scalars, (target,))
    elif type(logits) is not np.ndarray:
        logits = plain(logits, "logits")
    if type(target) is not np.ndarray and not is_tensor(target):
        target = plain(target, "target")
    if reduction == "none":
        _check_targets(form, logits, target, ignore_index)
        return run("cross_entropy", form, logits, scalars, out, (target,))
    wide = out is not None and dtype_of(destination(out, "out")) == "float64"
    if math.prod(target.shape) <= MOST_LOSSES:
        result = run(_TOTALS[reduction], _WHOLE, _losses(form, logits, target, scalars, wide))
        invalid = int(float(result) < 0)
    else:
        halves, used, invalid = _tally_in_pieces(form, logits, target, scalars, wide)
        divisor = 1 if reduction == "sum" else used or math.nan
        result = np.float64(sum(half / divisor * unit * 2 for unit, half in halves))
    if invalid:
        raise _index_error(logits.shape[axis], target, ignore_index)
    if out is not None:
        return run("max", ("along", (), False, tuple), result, (), out)
    return result if result.dtype == logits.dtype else _scalar_like(logits, result.item())


def _losses(form: Form, logits: Any, target: Any, scalars: tuple[int], wide: bool) -> Any:
    out = np.empty(bind(form, logits.shape).result_shape) if wide else None
    return run("marked_losses", form, logits, scalars, out, (target,))


def _check_targets(form: Form, logits: Any, target: Any, ignore_index: int) -> None:
    """Before anything is written."""
    classes = logits.shape[bind(form, logits.shape).axes[0]]
    if "int" not in dtype_of(target) or not math.prod(target.shape):
        return
    if run("invalid_targets", _WHOLE, target, (ignore_index, classes)):
        raise _index_error(classes, target, ignore_index)


def _scalar_like(logits: Any, value: float) -> Any:
    dtype = dtype_of(plain(logits, "logits"))
    if is_tensor(logits):
        return (logits if logits.is_floating_point() else logits.new_empty(0).double()).new_full(
            (), value
        )
    with np.errstate(over="ignore"):
        return numpy_dtype(dtype if "float" in dtype else real_type(dtype)).type(value)


def _pieces(logits: Any, target: Any, most: int) -> Iterator[tuple[Any, Any]]:
    """Cut logits, whose last axis holds the classes, along with their targets."""
    if target.size <= most:
        yield logits, target
        return
    axis = next(axis for axis, size in enumerate(target.shape) if size > 1)
    for halves in zip(np.array_split(logits, 2, axis), np.array_split(target, 2, axis)):
        yield from _pieces(*halves, most)


def _tally_in_pieces(
    form: Form, logits: Any, target: Any, scalars: tuple[int], wide: bool
) -> tuple[list[tuple[float, float]], int, int]:
    """Each piece's scaled sum of halved losses, and the counts of used and invalid targets."""
    logits, target = view_of(plain(logits, "logits")), view_of(plain(target, "target"))
    binding = bind(form, logits.shape)
    binding.check("target", Role.OUTPUT, target.shape)
    most, last = max(MOST_LOSSES, logits.size // 512), ("classes", -1, 0, int)
    tallies = [
        run("tally", _WHOLE, _losses(last, piece, targets, scalars, wide))
        for piece, targets in _pieces(np.moveaxis(logits, binding.axes[0], -1), target, most)
    ]
    units, totals, used, invalid = ([each.item() for each in field] for field in zip(*tallies))
    return list(zip(units, totals)), sum(used), sum(invalid)


def _index_error(classes: int, target: Any, ignore_index: int) -> IndexError:
    indices = view_of(plain(target, "target"))
    wrong = indices[(indices != ignore_index) & ((indices < 0) | (indices >= classes))]
    return IndexError(f"target {wrong[0]} is out of range for {classes} classes")
