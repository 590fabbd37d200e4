"""Every op beside its exact definition, computed in extended precision."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import ml_dtypes
import numpy as np

import tvm_reduce as tr

FLOATS = ("float32", "float64", "float16", "bfloat16")
EPS = 1e-5


@dataclass(frozen=True)
class Entry:
    """`call` and `exact` take (x, axis). Errors are relative to `scale(x, axis, exact result)`."""

    call: Callable
    exact: Callable
    scale: Callable = lambda x, axis, result: np.abs(result)
    slack: float = 1  # softmax may be twice as far off, and extremes not at all
    maps: bool = False


def axes_of(x, axis):
    return (
        tuple(range(x.ndim))
        if axis is None
        else tuple(sorted(np.atleast_1d(axis).astype(int) % x.ndim))
    )


def kept(function, x, axis):
    return function(x, axis=axis, keepdims=True)


def centred(x, axis, mean=np.mean):
    rough = x - kept(mean, x, axis)
    return rough - kept(mean, rough, axis)


def variance(x, axis, mean=np.mean):
    return mean(centred(x, axis, mean) ** 2, axis=axis)


def norm(p, x, axis, keepdims=False):
    size, options = np.abs(x), {"axis": axis, "keepdims": keepdims}
    if p == 0:
        return (x != 0).sum(**options).astype(x.dtype)
    anchor = (np.max if p > 0 else np.min)(size, **options)
    if math.isinf(p):
        return anchor
    unit = kept(np.max if p > 0 else np.min, size, axis)
    root = anchor * ((size / unit) ** p).sum(**options) ** (1 / x.dtype.type(p))
    return np.where((anchor > 0) & np.isfinite(anchor), root, anchor)


def logsumexp(x, axis):
    top = kept(np.max, x, axis)
    rest = np.where(x == top, 0, np.exp(x - top)).sum(axis) + ((x == top).sum(axis) - 1)
    return np.max(x, axis) + np.log1p(rest)


def log_softmax(x, axis):
    shifted = x - kept(np.max, x, axis)
    return shifted - np.log(kept(np.sum, np.exp(shifted), axis))


def standardized(x, axis):
    deviation = centred(x, axis)
    return deviation / np.sqrt(kept(np.mean, deviation**2, axis) + EPS)


def arg(function, x, axis):
    axes = axes_of(x, axis)
    last = np.moveaxis(x, axes, range(-len(axes), 0))
    return function(last.reshape(*last.shape[: x.ndim - len(axes)], -1), axis=-1)


def parameter(shape, low=-2.0):
    """Exact in every float type."""
    return (low + np.arange(math.prod(shape)) * 7 % 32 / 8).astype("float32").reshape(shape)


def over_axes(x, axis, broadcast=False):
    axes = axes_of(x, axis)
    own = parameter([x.shape[i] for i in axes])
    return own.reshape([n if i in axes else 1 for i, n in enumerate(x.shape)]) if broadcast else own


def channel_of(x, axis):
    """For ops that keep one axis: the last one that `axis` leaves, or else the last."""
    return max(set(range(x.ndim)) - set(axes_of(x, axis)), default=x.ndim - 1)


def per_channel(function, low=-2.0):
    """A call on (x, a parameter per channel, channel axis)."""
    return lambda x, axis: function(
        x, parameter([x.shape[channel_of(x, axis)]], low), channel_of(x, axis)
    )


def exact_per_channel(function, low=-2.0):
    """A definition on (x, that parameter broadcast, the other axes)."""

    def exact(x, axis):
        channel = channel_of(x, axis)
        others = tuple(i for i in range(x.ndim) if i != channel)
        return function(
            x, np.expand_dims(parameter([x.shape[channel]], low), others).astype(x.dtype), others
        )

    return exact


def group_count(channels):
    return next(count for count in (4, 3, 2, 1) if channels % count == 0)


def group_norm(x, axis):
    x, channel = x[None], channel_of(x, axis) + 1
    weight = parameter([x.shape[channel]])
    return tr.group_norm(x, group_count(weight.size), weight, weight, channel_axis=channel)[0]


def exact_group_norm(x, weight, others):
    channel = next(i for i in range(x.ndim) if i not in others)
    split = x.reshape(*x.shape[:channel], group_count(weight.size), -1, *x.shape[channel + 1 :])
    axes = tuple(i for i in range(split.ndim) if i != channel)
    return standardized(split, axes).reshape(x.shape) * weight + weight


def training(x, weight, channel):
    if math.prod(x.shape) == len(weight):  # Refused, like PyTorch; with n = 1 it is the bias.
        return tr.group_norm(x[None], len(weight), weight, weight, channel_axis=channel + 1)[0]
    return tr.batch_norm(x, None, None, weight, weight, training=True, channel_axis=channel)


def targets(x, axis):
    last = axes_of(x, axis)[-1]
    shape = x.shape[:last] + x.shape[last + 1 :]
    return (np.arange(math.prod(shape)) * 7919 % x.shape[last]).reshape(shape), last


def cross_entropy(x, axis):
    target, last = targets(x, axis)
    return tr.cross_entropy(x, target, axis=last, reduction="none")


def exact_cross_entropy(x, axis):
    target, last = targets(x, axis)
    top, picked = kept(np.max, x, last), np.take_along_axis(x, np.expand_dims(target, last), last)
    return (top - picked).squeeze(last) + logsumexp(x - top, last)


def at_least_one(x, axis, result):
    return np.maximum(1, np.abs(result))


def of_magnitudes(function):
    return lambda x, axis, result: function(np.abs(x), axis)


def normalized(call, exact):
    return Entry(call, exact, at_least_one, maps=True)


def exact_statistics(x, _, others):
    return (centred(x, others) ** 2).sum(others)


TABLE = {
    **{
        name: Entry(getattr(tr, name), getattr(np, name), of_magnitudes(getattr(np, name)))
        for name in ("sum", "mean", "nansum", "nanmean")
    },
    **{
        name: Entry(getattr(tr, name), getattr(np, name), slack=0)
        for name in ("max", "min", "nanmax", "nanmin")
    },
    **{
        name: Entry(getattr(tr, name), partial(arg, getattr(np, name)), slack=0)
        for name in ("argmax", "argmin")
    },
    "prod": Entry(tr.prod, np.prod),
    "minmax": Entry(lambda x, axis: tr.minmax(x, axis).max, np.max, slack=0),
    "minmax.min": Entry(lambda x, axis: tr.minmax(x, axis).min, np.min, slack=0),
    "var": Entry(tr.var, variance),
    "std": Entry(tr.std, lambda x, axis: np.sqrt(variance(x, axis))),
    "nanvar": Entry(tr.nanvar, partial(variance, mean=np.nanmean)),
    "nanstd": Entry(tr.nanstd, lambda x, axis: np.sqrt(variance(x, axis, np.nanmean))),
    "mean_var": Entry(lambda x, axis: tr.mean_var(x, axis).mean, np.mean, of_magnitudes(np.mean)),
    "logsumexp": Entry(tr.logsumexp, logsumexp),
    **{
        f"norm {p}": Entry(lambda x, axis, p=p: tr.vector_norm(x, p, axis), partial(norm, p))
        for p in (0, 1, 2, 3, math.inf, -math.inf, 1.5, -2, 0.3)
    },
    **{
        f"normalize {p}": normalized(
            lambda x, axis, p=p: tr.normalize(x, p, axis),
            lambda x, axis, p=p: x / np.maximum(norm(p, x, axis, True), 1e-12),
        )
        for p in (1, 2, math.inf, 2.5)
    },
    "log_softmax": normalized(tr.log_softmax, log_softmax),
    "softmax": Entry(tr.softmax, lambda x, axis: np.exp(log_softmax(x, axis)), slack=2, maps=True),
    "cross_entropy": Entry(cross_entropy, exact_cross_entropy),
    "layer_norm": normalized(
        lambda x, axis: tr.layer_norm(x, over_axes(x, axis), over_axes(x, axis), axis=axis),
        lambda x, axis: (standardized(x, axis) + 1) * over_axes(x, axis, True),
    ),
    "layer_norm plain": normalized(lambda x, axis: tr.layer_norm(x, axis=axis), standardized),
    "rms_norm": normalized(
        lambda x, axis: tr.rms_norm(x, over_axes(x, axis), axis=axis),
        lambda x, axis: x / np.sqrt(kept(np.mean, x * x, axis) + EPS) * over_axes(x, axis, True),
    ),
    "group_norm": normalized(group_norm, exact_per_channel(exact_group_norm)),
    "batch_norm_stats": Entry(
        per_channel(lambda x, _, c: tr.batch_norm_stats(x, channel_axis=c).var_sum),
        exact_per_channel(exact_statistics),
    ),
    "affine_channel": normalized(
        per_channel(lambda x, w, c: tr.affine_channel(x, w, w, channel_axis=c)),
        exact_per_channel(lambda x, w, _: x * w + w),
    ),
    "batch_norm": normalized(
        per_channel(lambda x, w, c: tr.batch_norm(x, w, w, w, channel_axis=c), 0.5),
        exact_per_channel(lambda x, w, _: (x - w) / np.sqrt(w + EPS) * w, 0.5),
    ),
    "batch_norm training": normalized(
        per_channel(training),
        exact_per_channel(lambda x, w, others: standardized(x, others) * w + w),
    ),
}


def sample(shape, dtype="float32", name="", seed=0, offset=0.0):
    x = np.random.default_rng(seed).standard_normal(shape)
    if name == "prod":
        return np.asarray(np.exp(x / 2 / x.size**0.5) * np.sign(x)).astype(dtype)
    if name.startswith("nan"):
        x = np.where(x > 1, np.nan, x)
    # A float64 result near zero cannot be relatively exact where max and log(sum) cancel.
    return np.asarray(
        np.abs(x) if (name, dtype) == ("logsumexp", "float64") else x * 2 + offset
    ).astype(dtype)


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
        allowed = allowed + float(
            info.tiny if slack > 1 and info.bits > 16 else info.smallest_subnormal
        )
        wide = result.astype("float64").astype(np.longdouble)
        rounded = np.asarray(exact).astype("float64").astype(result.dtype).astype("float64")
        same = (wide == rounded) | (np.isnan(wide) & np.isnan(exact))
        good = same | ((np.abs(wide - exact) <= allowed) & np.isfinite(exact))
    assert good.all(), (
        f"{(~good).sum()} wrong; first: {wide[~good][0]} for {np.asarray(exact)[~good][0]}"
    )


def check(name, x, axis):
    entry = TABLE[name]
    result = entry.call(x, axis)
    wide = x.astype("float64").astype(np.longdouble)
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        exact = entry.exact(wide, axis)
        assert_close(result, exact, entry.scale(wide, axis, exact), entry.slack)
    return result
