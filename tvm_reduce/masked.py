"""`numpy.ma` arrays: their masks become operands, and results are masked where nothing is left."""

from typing import Any

import numpy as np

from .ops.extremes import INITIAL, min_
from .ops.selection import MASKS, selects
from .ops.sums import nancount
from .runtime import dispatch
from .runtime.arrays import dtype_of, plain as plain_array
from .runtime.dispatch import Site
from .runtime.meaning import bare_array
from .runtime.plans import bind, stage_of


def _is_masked(value: Any) -> bool:
    return isinstance(value, np.ma.MaskedArray)


def takes(site: Site) -> bool:
    """Where it does not, `plain` refuses the call."""
    return isinstance(site.x, np.ndarray) and selects(site.op)


def plain(value: Any, name: str, is_written: bool) -> Any:
    return bare_array(value, name)


def for_loss(value: Any) -> Any:
    return value


def _unmasked(site: Site) -> Site:
    """The same call on bare arrays, with their masks as further operands."""
    arrays = dict(zip(site.op.arrays, (site.x, *site.parameters)))
    masks = [each.mask for each in arrays.values() if np.ma.getmask(each) is not np.ma.nomask]
    arrays = {name: each.data if _is_masked(each) else each for name, each in arrays.items()}
    op, arrays = site.op.given(*MASKS[: len(masks)]), arrays | dict(zip(MASKS, masks))
    x, *parameters = (arrays[name] for name in op.arrays)
    out = site.out.data if _is_masked(site.out) else site.out
    return site._replace(op=op, x=x, parameters=tuple(parameters), out=out)


def _masks_of_outputs(site: Site, given: dict[str, Any]) -> tuple[Any, Any]:
    """Where nothing is left, and where too little is for the correction."""
    axes = bind(site.op, site.form, site.x.shape, site.axis, site.option).axes
    keepdims = bool(site.option)
    correction = dict(zip(site.op.scalars, site.scalars)).get("correction", 0)
    flags = {name: each for name, each in given.items() if name in ("where", *MASKS)}
    first = np.broadcast_to(flags[MASKS[0]], site.x.shape)
    if len(flags) == 1 and correction <= 0 and first.size:  # This reads 64 flags at a time.
        empty = dispatch.run(min_, first, axes, keepdims)
        return empty, empty.copy()
    counting = nancount.given(*flags)
    left = dispatch.run(counting, first, axes, keepdims, None, (), tuple(flags.values()))
    return left == 0, left <= max(0, correction)


def _mask_of_elements(site: Site, given: dict[str, Any]) -> Any:
    mask = np.zeros_like(site.x, bool, subok=False)
    for name in given.keys() & MASKS:
        mask |= given[name]
    return mask


def _with_mask(result: Any, mask: Any) -> Any:
    if np.ndim(result):
        return np.ma.MaskedArray(result, mask)
    return np.ma.masked if mask else result


def run(site: Site) -> Any:
    own, out = _unmasked(site), site.out
    program = stage_of(own.op, dtype_of(plain_array(own.x, "x")))[0].program
    if program.indexed or own.op.updates:  # NumPy's indices have no mask either.
        result = dispatch.run(*own)
        return result if out is None else out
    if out is not None and not _is_masked(out):
        raise TypeError("out must be a masked array, as the result has a mask")
    given = dict(zip(own.op.arrays[1:], own.parameters))
    is_never_masked = own.op.declared is nancount or INITIAL[0] in own.op.words
    results = dispatch.run(*own)
    results = results if type(results) is tuple else (results,)
    if MASKS[0] not in given or is_never_masked:
        masks = [np.ma.nomask] * len(results)
    elif program.maps:
        masks = [_mask_of_elements(own, given)]
    else:  # Of two results, it is the second that a correction applies to.
        masks = list(_masks_of_outputs(own, given))[-len(results) :]
    if out is not None:
        out.mask = masks[0]
        return out
    masked = tuple(map(_with_mask, results, masks))
    return masked if len(masked) > 1 else masked[0]
