"""Each library's ordinary forms of a call with a mask or weights. Its fastest one is timed."""

import math
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from .cases import NAN_SKIPPING, Case
from .keyword_cases import KeywordCase, Operands, operands
from .libraries import REFERENCE, Timed, float64_reference, numpy_scipy, our_function

Form = Callable[[Any, Any, Any], Any]
"""Takes x, the mask and the weights."""


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _options(case: KeywordCase, where: Any) -> dict[str, Any]:
    initial = -math.inf if case.op == "max" and where is not None else None
    return _given(where=where, initial=initial, dtype=case.result_dtype)


def ours(case: KeywordCase, arrays: list[np.ndarray]) -> Timed:
    x, where, weights = operands(case, *arrays)
    if case.is_masked_array:
        x, where = np.ma.array(x, mask=~where), None
    return partial(our_function(case), x, **_options(case, where), **_given(weights=weights))


def ours_plain(case: KeywordCase, arrays: list[np.ndarray]) -> Timed:
    return partial(our_function(case), *arrays, **_options(case, None))


def _by_sums(case: KeywordCase, xp: Any, weighted_sum: Callable[[Any, Any], Any]) -> Form:
    """A sum, mean or variance, from sums of arrays with 0 in place of what is left out."""
    axes = case.axes

    def form(x: Any, where: Any, weights: Any) -> Any:
        if case.op in NAN_SKIPPING:
            where = ~xp.isnan(x) if where is None else where & ~xp.isnan(x)

        def total(values: Any) -> Any:
            values = values if where is None else xp.where(where, values, 0)
            if weights is None:
                return values.sum(axes, dtype=case.result_dtype)
            return weighted_sum(values, weights)

        if case.op == "sum":
            return total(x)
        # The count comes from the small operands, without broadcasting them.
        each = weights if where is None else where if weights is None else where * weights
        each = each.reshape((1,) * (x.ndim - each.ndim) + each.shape)
        repeats = math.prod(x.shape[axis] // each.shape[axis] for axis in axes)
        count = each.sum(axes, dtype=x.dtype) * repeats
        mean = total(x) / count
        if case.op.endswith("mean"):
            return mean
        return total(xp.square(x - xp.expand_dims(mean, axes))) / count

    return form


def _einsum(case: KeywordCase, xp: Any, values: Any, weights: Any) -> Any:
    """With `optimize`, NumPy calls BLAS where it can."""
    every = range(values.ndim)
    own = [axis for axis, n in zip(every[-weights.ndim :], weights.shape) if n > 1]
    kept = [axis for axis in every if axis not in case.axes]
    return xp.einsum(values, list(every), weights.squeeze(), own, kept, optimize=True)


def array_forms(case: KeywordCase, xp: Any, special: Any) -> Iterator[Form]:
    """In NumPy's notation, for NumPy and for JAX."""
    function = partial(getattr(xp, case.op, None) or getattr(special, case.op), axis=case.axis)
    is_special = hasattr(special, case.op)
    if case.op in ("max", "logsumexp", "softmax"):
        yield lambda x, where, weights: function(
            x if where is None else xp.where(where, x, -math.inf), **_given(b=weights)
        )
    else:
        yield _by_sums(case, xp, lambda values, weights: (values * weights).sum(case.axes))
        if case.weights:
            yield _by_sums(case, xp, partial(_einsum, case, xp))
    if not case.weights and not (is_special and xp is np):  # SciPy has no `where`.
        yield lambda x, where, _: function(x, **_options(case, where))


def _fastest(calls: list[Callable[[], Any]]) -> Timed:
    def seconds(call: Callable[[], Any]) -> float:
        first = timeit.timeit(call, number=1)
        return min(timeit.repeat(call, number=1, repeat=5 if first < 0.02 else 1))

    return calls[0] if len(calls) == 1 else min(calls, key=seconds)


def numpy_forms(case: KeywordCase, arrays: list[np.ndarray]) -> Timed:
    import scipy.special

    given = operands(case, *arrays)
    calls = [partial(form, *given) for form in array_forms(case, np, scipy.special)]
    if case.is_masked_array:
        masked = np.ma.array(given.x, mask=~given.where)
        calls.append(partial(getattr(masked, case.op), case.axis))
    return _fastest(calls)


def float64_form(case: KeywordCase, arrays: list[np.ndarray]) -> Timed:
    import scipy.special

    x, where, weights = operands(case, *arrays)
    wide = Operands(x.astype("float64"), where, None if weights is None else weights.astype(float))
    return partial(next(array_forms(case, np, scipy.special)), *wide)


def jax_forms(case: KeywordCase, arrays: list[np.ndarray]) -> Timed:
    import jax

    jax.config.update("jax_enable_x64", "float64" in (case.dtype, case.result_dtype))
    given = jax.tree.map(jax.numpy.asarray, operands(case, *arrays))
    forms = map(jax.jit, array_forms(case, jax.numpy, jax.nn))
    return _fastest([lambda form=form: form(*given).block_until_ready() for form in forms])


def xarray_numbagg(case: KeywordCase, arrays: list[np.ndarray]) -> Timed:
    import xarray

    name, dims = case.op.removeprefix("nan"), [f"dim_{axis}" for axis in range(len(case.shape))]
    if not hasattr(xarray.DataArray, name):
        return None
    xarray.set_options(use_numbagg=True)
    x, where, weights = (
        None if each is None else xarray.DataArray(each, dims=dims[-each.ndim :]).squeeze()
        for each in operands(case, *arrays)
    )
    options = _given(
        dim=[dims[axis] for axis in case.axes],
        skipna=where is not None or case.op in NAN_SKIPPING,
        dtype=case.result_dtype,
    )

    def call() -> Any:
        # xarray's own form of a masked array is NaN in place.
        data = x if where is None or case.is_masked_array else x.where(where)
        return getattr(data if weights is None else data.weighted(weights), name)(**options)

    return call


def moments_update(case: Case, arrays: list[np.ndarray]) -> Timed:
    import tvm_reduce as tr

    return partial(tr.Moments(case.axis).update, *arrays)


PLAIN = "plain"
PEERS = {"NumPy": numpy_forms, "xarray": xarray_numbagg, "JAX": jax_forms}
LIBRARIES = {"ours": ours, PLAIN: ours_plain, **PEERS, REFERENCE: float64_form}
MOMENTS_LIBRARIES = {"ours": moments_update, "NumPy": numpy_scipy, REFERENCE: float64_reference}
