"""Judges a call's results: their dtype, their mask and their distance from the exact values."""

import warnings
from functools import reduce

import ml_dtypes
import numpy as np
from exact import count, used

FLOATS = ("float32", "float64", "float16", "bfloat16")
INTEGERS = ("bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))


def assert_close(result, exact, scale, slack=1):
    """Within the promise for result's dtype: halves may add one rounding."""
    result = np.asarray(result)
    assert result.shape == np.shape(exact)
    if result.dtype.kind in "iub":
        np.testing.assert_array_equal(result, exact)
        return
    info = ml_dtypes.finfo(result.dtype)
    with np.errstate(all="ignore"):
        allowed = (1e-13 if info.bits == 64 else 5e-6 * slack) * scale * bool(slack)
        allowed = allowed + (info.bits == 16) * float(info.eps) / 2 * np.abs(exact)
        # Exponentials below the smallest normal number of the work may count as 0.
        flushed = np.finfo("float64" if info.bits == 64 else "float32").tiny * (slack > 1)
        allowed = allowed + max(float(flushed), float(info.smallest_subnormal))
        wide = result.astype("float64").astype(np.longdouble)
        rounded = np.asarray(exact).astype("float64").astype(result.dtype).astype("float64")
        same = (wide == rounded) | (np.isnan(wide) & np.isnan(exact))
        good = same | ((np.abs(wide - exact) <= allowed) & np.isfinite(exact))
    assert good.all(), (
        f"{(~good).sum()} wrong; first: {wide[~good][0]} for {np.asarray(exact)[~good][0]}"
    )


def result_dtype(name, dtype, weights=None):
    """`weights` is their dtype."""
    op = name.removeprefix("nan").split(".")[0]
    if op.startswith("arg") or op == "count":
        return "int64"
    if weights and dtype in INTEGERS:
        return "float64"
    if weights in FLOATS and weights != dtype:
        return "float64" if "float64" in (dtype, weights) else "float32"
    if dtype in FLOATS:
        return "float32" if op == "batch_norm_stats" and "16" in dtype else dtype
    if op in ("sum", "prod"):
        return "uint64" if dtype.startswith("u") else "int64"
    return dtype if op in ("max", "min", "minmax") else "float64"


def extended(array):
    return array.astype("float64").astype(np.longdouble)


def _masks(x, options):
    arrays = (x, options.get("where"), options.get("weights"))
    return [np.ma.getmaskarray(each) for each in arrays if np.ma.isMA(each)]


def without_masks(x, options):
    """The same call on plain arrays, with all their masks in `where`."""
    plain = {key: each.data if np.ma.isMA(each) else each for key, each in options.items()}
    for mask in _masks(x, options):
        plain["where"] = plain.get("where", True) & ~mask
    return np.ma.getdata(x), plain


class Expectation:
    """A call's exact results. Make it before the call, which may overwrite its arguments."""

    def __init__(self, name, entry, x, axis, dtype=None, **options):
        """`dtype` is that of `out`, or the keyword."""
        self.entry = entry
        weights = options["weights"].dtype.name if "weights" in options else None
        self.dtype = dtype or result_dtype(name, x.dtype.name, weights)
        self.in_float64 = "float64" in (self.dtype, result_dtype("var", x.dtype.name, weights))
        masks = _masks(x, options)
        x, options = without_masks(x, options)
        if weights:
            options["weights"] = extended(options["weights"])
        given = {
            key: entry.lined_up(x, axis, extended(value)) if key in entry.operands else value
            for key, value in (entry.usual_operands(x, axis) | options).items()
            if value is not None
        }
        self.results = []
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            # Integer results are NumPy's own, which wrap around.
            wide = x if x.dtype.name in INTEGERS and self.dtype in INTEGERS else extended(x)
            for definition, scale in ((entry.exact, entry.scale), *entry.others):
                exact = definition(wide, axis, **given)
                size = scale(wide, axis, exact, in_float64=self.in_float64, **given)
                self.results.append((exact, size))
        self.is_refused = name.startswith("nanarg") and np.any(self.results[0][0] < 0)
        self.mask = self._mask(name, masks, x, axis, **given)

    def _mask(self, name, masks, x, axis, initial=None, **options):
        if not masks or "arg" in name:
            return None
        if self.entry.maps:  # What only `where` leaves out has a value.
            return reduce(np.logical_or, masks, np.zeros(x.shape, bool))
        has_value_for_nothing = name == "nancount" or initial is not None
        return (count(x, axis, used(**options)) == 0) & (not has_value_for_nothing)

    @property
    def shape(self):
        return np.shape(self.results[0][0])

    def refusal(self, call):
        """Make a call that `is_refused`. It has no results."""
        with np.testing.assert_raises_regex(ValueError, "NaN"):
            call()
        return ()

    def judge(self, results):
        if self.is_refused:
            return
        assert results[0] is np.ma.masked or results[0].dtype.name == self.dtype
        for found, (exact, scale) in zip(results, self.results, strict=True):
            if found is None:  # A running statistic that was left out.
                continue
            if self.mask is None:
                assert not np.ma.isMA(found)
            else:
                assert np.ma.isMA(found) or not self.shape
                np.testing.assert_array_equal(np.ma.getmaskarray(found), self.mask, strict=True)
                shown = (np.broadcast_to(each, self.shape) for each in (found, exact, scale))
                found, exact, scale = (each[~self.mask] for each in shown)
            if found.dtype.name in INTEGERS:
                exact = np.asarray(exact).astype(found.dtype)
            elif found.dtype.name == "float64" and not self.in_float64:
                found = found.astype("float32")  # Parameters are read in the type of the work.
            assert_close(found.astype(found.dtype.name), exact, scale, self.entry.slack)
