"""`numpy.ma` arrays: their masks become operands, and results are masked where nothing is left."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from .expr.program import Program
from .ops.declare import Op
from .ops.extremes import INITIAL, min_, minmax
from .ops.selection import MASKS, selects
from .ops.stages import Stage
from .ops.sums import has_too_few, nancount
from .runtime import dispatch
from .runtime.dispatch import Site
from .runtime.meaning import bare_array
from .runtime.plans import bind


def _is_masked(value: Any) -> bool:
    return isinstance(value, np.ma.MaskedArray)


def takes(site: Site) -> bool:
    """Where it does not, `plain` refuses the call."""
    is_lazy = any(hasattr(each, "__dask_graph__") for each in site.parameters)
    return isinstance(site.x, np.ndarray) and selects(site.op) and not is_lazy


def plain(value: Any, name: str, is_written: bool) -> Any:
    return bare_array(value, name)


def loss_dtype(logits: Any) -> None:
    return None


def _bare(value: Any) -> Any:
    """`data` would take ten times as long, and keep a subclass, whose meaning `run` checks."""
    if not _is_masked(value):
        return value
    return np.asarray(value) if value.baseclass is np.ndarray else value.data


@cache
def _with_masks(op: Op, count: int) -> Op:
    return op.given(*MASKS[:count])


def _unmasked(site: Site) -> Site:
    """The same call on bare arrays, with their masks as further operands."""
    op, x, axis, option, out, scalars, parameters, form = site
    masks = [mask for mask in map(np.ma.getmask, (x, *parameters)) if mask is not np.ma.nomask]
    arrays = dict(zip((*op.arrays[1:], *MASKS), (*map(_bare, parameters), *masks)))
    op = _with_masks(op, len(masks))
    parameters = tuple([arrays[name] for name in op.arrays[1:]])
    return Site(op, _bare(x), axis, option, _bare(out), scalars, parameters, form)


def _may_have_empty_outputs(op: Op, results: Sequence[Any]) -> bool:
    """A float output with nothing left is NaN, infinite or the op's identity."""
    if any(each.dtype.kind != "f" for each in results) or not results[-1].size:
        return True
    low, high = dispatch.run(minmax, results[-1])
    identity = op.empty[-1] if op.empty else math.nan
    return not -math.inf < low <= high < math.inf or (
        low <= identity <= high and identity in np.asarray(results[-1])
    )


def _mask_of_outputs(site: Site, given: dict[str, Any], correction: float) -> Any:
    axes = bind(site.op, site.form, site.x.shape, site.axis, site.option).axes
    first, keepdims = np.broadcast_to(given[MASKS[0]], site.x.shape), bool(site.option)
    if len(given) == 1 and not correction and first.size:  # This reads 64 flags at a time.
        return dispatch.run(min_, first, axes, keepdims)
    counting = has_too_few.given(*given)
    return dispatch.run(counting, first, axes, keepdims, None, (correction,), tuple(given.values()))


def _mask_of_elements(site: Site, given: dict[str, Any]) -> Any:
    mask = np.zeros_like(site.x, bool, subok=False)
    for name in given.keys() & MASKS:
        mask |= given[name]
    return mask


def is_never_masked(op: Op) -> bool:
    """As in NumPy, counts and indices have no mask."""
    return op.declared is nancount or INITIAL[0] in op.words or _program(op).indexed


def corrections_of(site: Site, results: int) -> tuple[float, ...]:
    """For each result, the most elements that are too few. Of two, the second is corrected."""
    correction = dict(zip(site.op.scalars, site.op.checked(site.scalars))).get("correction", 0)
    return (0, 0 if "weights" in site.op.words else max(0, correction))[-results:]


def _masks_of_results(site: Site, results: Sequence[Any]) -> Sequence[Any]:
    op, given = site.op, dict(zip(site.op.arrays[1:], site.parameters))
    if MASKS[0] in given and not is_never_masked(op):
        if _program(op).maps:
            return [_mask_of_elements(site, given)]
        if _may_have_empty_outputs(op, results):
            return [
                _mask_of_outputs(site, given, each) for each in corrections_of(site, len(results))
            ]
    return [np.zeros(each.shape, bool) for each in results]


def _program(op: Op) -> Program:
    return Stage(op.declared, "float64").program


def _with_mask(result: Any, mask: Any) -> Any:
    if result.ndim:
        return np.ma.MaskedArray(result, mask)
    return np.ma.masked if mask else result


def run(site: Site) -> Any:
    own, out = _unmasked(site), site.out
    if own.op.updates or _program(own.op).indexed:
        result = dispatch.run(*own)
        return result if out is None else out
    if out is not None and not _is_masked(out):
        raise TypeError("out must be a masked array, as the result has a mask")
    results = dispatch.run(*own)
    results = results if type(results) is tuple else (results,)
    masks = _masks_of_results(own, results)
    if out is not None:
        out.mask = masks[0]
        return out
    masked = tuple(map(_with_mask, results, masks))
    return masked if len(masked) > 1 else masked[0]
