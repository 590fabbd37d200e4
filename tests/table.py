"""Every op beside its exact definition, computed in extended precision."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce

import ml_dtypes
import numpy as np

import tvm_reduce as tr

FLOATS = ("float32", "float64", "float16", "bfloat16")
INTEGERS = ("bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))
EPS = 1e-5
MOMENTUM = 0.1
LOWEST = {"weight": -2, "scale": -2, "bias": -15 / 16, "running_mean": -47 / 32, "running_var": 0.5}
"""Where each parameter's values start. They differ, so that a swap shows even in one channel."""


def own_size(x, axis, result, **_):
    return np.abs(result)


@dataclass(frozen=True)
class Entry:
    """`function` and `exact` take (x, axis), then operands and other options by name.

    Errors are relative to `scale(x, axis, exact result)`, which takes the options too.
    """

    function: Callable
    exact: Callable
    scale: Callable = own_size
    slack: float = 1  # softmax and cross entropy may be twice as far off, and extremes not at all
    maps: bool = False
    takes_out: bool = True
    operands: tuple[str, ...] = ()
    spans: Callable = lambda x, axis: ()  # the axes of x that give the operands their shape
    others: tuple[tuple[Callable, Callable], ...] = ()  # `exact` and `scale` of further results

    def usual_operands(self, x, axis):
        shape = [x.shape[i] for i in self.spans(x, axis)]
        return {
            name: targets(x, axis) if name == "target" else parameter(name, shape)
            for name in self.operands
        }

    def results(self, x, axis, **options):
        found = self.function(x, axis, **self.usual_operands(x, axis) | options)
        return found if self.others else (found,)

    def call(self, x, axis, **options):
        return self.results(x, axis, **options)[0]

    def lined_up(self, x, axis, operand):
        """An operand in the shape in which it broadcasts against x."""
        spans = self.spans(x, axis)
        return operand.reshape([n if i in spans else 1 for i, n in enumerate(x.shape)])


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


def parameter(name, shape):
    """Exact in every float type, and without a period that could hide a wrong offset."""
    eighths = np.random.default_rng(list(LOWEST).index(name)).integers(0, 32, shape)
    return np.asarray(LOWEST[name] + eighths / 8, "float32")


def channel_of(x, axis):
    """For ops that keep one axis: the last one that `axis` leaves, or else the last."""
    return max(set(range(x.ndim)) - set(axes_of(x, axis)), default=x.ndim - 1)


def all_but(x, axis):
    return tuple(i for i in range(x.ndim) if i != axis)


def within_channels(x, axis):
    return all_but(x, channel_of(x, axis))


def on_channels(function):
    return lambda x, axis, **options: function(x, channel_axis=channel_of(x, axis), **options)


def group_count(channels):
    return next(count for count in (4, 3, 2, 1) if channels % count == 0)


def as_one_sample(x, groups, channel, out=None, **operands):
    target = None if out is None else out[None]
    result = tr.group_norm(x[None], groups, channel_axis=channel + 1, out=target, **operands)
    return result[0] if out is None else out


def group_norm(x, axis, batched=False, **options):
    """With `batched`, axis 0 is the batch, unless it holds the channels."""
    channel = channel_of(x, axis)
    if batched and channel:
        return tr.group_norm(x, group_count(x.shape[channel]), channel_axis=channel, **options)
    return as_one_sample(x, group_count(x.shape[channel]), channel, **options)


def in_groups(x, axis, batched=False):
    """x with its channels split into groups, and the axes within a group."""
    channel = channel_of(x, axis)
    count = group_count(x.shape[channel])
    split = x.reshape(*x.shape[:channel], count, -1, *x.shape[channel + 1 :])
    return split, all_but(split, channel)[bool(batched and channel) :]


def exact_group_norm(x, axis, weight=1, bias=0, batched=False):
    return standardized(*in_groups(x, axis, batched)).reshape(x.shape) * weight + bias


def exact_batch_norm(x, axis, running_mean, running_var, weight=1, bias=0):
    return (x - running_mean) / np.sqrt(running_var + EPS) * weight + bias


def per_channel_count(x, axis):
    return math.prod(x.shape[i] for i in within_channels(x, axis))


def training(x, axis, running_mean, running_var, **options):
    channel = channel_of(x, axis)
    if per_channel_count(x, axis) == 1:  # Refused, like PyTorch; with n = 1 it is the bias.
        result = as_one_sample(x, x.shape[channel], channel, **options)
    else:
        result = tr.batch_norm(
            x, running_mean, running_var, training=True, channel_axis=channel, **options
        )
    return result, running_mean, running_var


def moved(running, x, axis, batch):
    if per_channel_count(x, axis) == 1:
        return np.ravel(running)
    return np.ravel(running) * (1 - MOMENTUM) + batch * MOMENTUM


def channel_mean(x, axis):
    return x.mean(within_channels(x, axis))


def channel_var_sum(x, axis):
    return (centred(x, within_channels(x, axis)) ** 2).sum(within_channels(x, axis))


def new_running_mean(x, axis, running_mean=0, **_):
    return moved(running_mean, x, axis, channel_mean(x, axis))


def running_mean_size(x, axis, result, running_mean=0, **_):
    return new_running_mean(np.abs(x), axis, np.abs(running_mean))


def new_running_var(x, axis, running_var=0, **_):
    return moved(running_var, x, axis, channel_var_sum(x, axis) / (per_channel_count(x, axis) - 1))


def class_axis(x, axis):
    return axes_of(x, axis)[-1]


def targets(x, axis):
    last = class_axis(x, axis)
    shape = x.shape[:last] + x.shape[last + 1 :]
    return (np.arange(math.prod(shape)) * 7919 % x.shape[last]).reshape(shape)


def cross_entropy(x, axis, target, reduction="none", **options):
    return tr.cross_entropy(x, target, axis=class_axis(x, axis), reduction=reduction, **options)


def exact_cross_entropy(x, axis, target, reduction="none", ignore_index=-100):
    last, used = class_axis(x, axis), target != ignore_index
    top = kept(np.max, x, last)
    picked = np.take_along_axis(x, np.where(used, target, 0).astype(int), last)
    losses = (top - picked).squeeze(last) + logsumexp(x - top, last)
    losses = np.where(used.squeeze(last), losses, 0)
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / used.sum()}[reduction]


def normalized_size(x, axis, result, weight=1, bias=0, scale=1, **_):
    return reduce(np.maximum, map(np.abs, (1, result, weight, bias, scale)))


def of_magnitudes(function):
    return lambda x, axis, result: function(np.abs(x), axis)


def normalized(function, exact, *operands, spans=axes_of, others=()):
    return Entry(
        function, exact, normalized_size, maps=True, operands=operands, spans=spans, others=others
    )


per_channel = partial(normalized, spans=lambda x, axis: (channel_of(x, axis),))
BATCH_NORM_OPERANDS = ("running_mean", "running_var", "weight", "bias")


def layer_norm(x, axis, **options):
    return tr.layer_norm(x, axis=axis, **options)


def exact_layer_norm(x, axis, weight=1, bias=0, **_):
    return standardized(x, axis) * weight + bias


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
    "minmax": Entry(lambda x, axis: tr.minmax(x, axis).max, np.max, slack=0, takes_out=False),
    "minmax.min": Entry(lambda x, axis: tr.minmax(x, axis).min, np.min, slack=0, takes_out=False),
    "var": Entry(tr.var, variance),
    "std": Entry(tr.std, lambda x, axis: np.sqrt(variance(x, axis))),
    "nanvar": Entry(tr.nanvar, partial(variance, mean=np.nanmean)),
    "nanstd": Entry(tr.nanstd, lambda x, axis: np.sqrt(variance(x, axis, np.nanmean))),
    "mean_var": Entry(
        tr.mean_var,
        np.mean,
        of_magnitudes(np.mean),
        takes_out=False,
        others=((variance, own_size),),
    ),
    "logsumexp": Entry(tr.logsumexp, logsumexp),
    **{
        f"norm {p}": Entry(
            lambda x, axis, p=p, out=None: tr.vector_norm(x, p, axis, out=out), partial(norm, p)
        )
        for p in (0, 1, 2, 3, math.inf, -math.inf, 1.5, -2, 0.3)
    },
    **{
        f"normalize {p}": normalized(
            lambda x, axis, p=p, out=None: tr.normalize(x, p, axis, out=out),
            lambda x, axis, p=p: x / np.maximum(norm(p, x, axis, True), 1e-12),
        )
        for p in (1, 2, math.inf, 2.5)
    },
    "log_softmax": normalized(tr.log_softmax, log_softmax),
    "softmax": Entry(tr.softmax, lambda x, axis: np.exp(log_softmax(x, axis)), slack=2, maps=True),
    "cross_entropy": Entry(
        cross_entropy,
        exact_cross_entropy,
        slack=2,
        operands=("target",),
        spans=lambda x, axis: all_but(x, class_axis(x, axis)),
    ),
    "layer_norm": normalized(layer_norm, exact_layer_norm, "weight", "bias"),
    "layer_norm plain": normalized(layer_norm, exact_layer_norm),
    "rms_norm": normalized(
        lambda x, axis, **options: tr.rms_norm(x, axis=axis, **options),
        lambda x, axis, weight=1: x / np.sqrt(kept(np.mean, x * x, axis) + EPS) * weight,
        "weight",
    ),
    "group_norm": per_channel(group_norm, exact_group_norm, "weight", "bias"),
    "batch_norm_stats": Entry(
        lambda x, axis: on_channels(tr.batch_norm_stats)(x, axis)[::-1],
        channel_var_sum,
        takes_out=False,
        others=((channel_mean, of_magnitudes(channel_mean)),),
    ),
    "affine_channel": per_channel(
        on_channels(tr.affine_channel),
        lambda x, axis, scale, bias: x * scale + bias,
        "scale",
        "bias",
    ),
    "batch_norm": per_channel(on_channels(tr.batch_norm), exact_batch_norm, *BATCH_NORM_OPERANDS),
    "batch_norm training": per_channel(
        training,
        lambda x, axis, **operands: exact_layer_norm(x, within_channels(x, axis), **operands),
        *BATCH_NORM_OPERANDS,
        others=((new_running_mean, running_mean_size), (new_running_var, own_size)),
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


def result_dtype(name, dtype):
    op = name.removeprefix("nan").split(".")[0]
    if op.startswith("arg"):
        return "int64"
    if dtype in FLOATS:
        return "float32" if op == "batch_norm_stats" and "16" in dtype else dtype
    if op in ("sum", "prod"):
        return "uint64" if dtype.startswith("u") else "int64"
    return dtype if op in ("max", "min", "minmax") else "float64"


def extended(array):
    return array.astype("float64").astype(np.longdouble)


class Expectation:
    """A call's exact results. Make it before the call, which may overwrite its arguments."""

    def __init__(self, name, x, axis, out_dtype=None, **options):
        self.entry = entry = TABLE[name]
        self.dtype = out_dtype or result_dtype(name, x.dtype.name)
        self.in_float64 = self.dtype == "float64" or result_dtype("var", x.dtype.name) == "float64"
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
                self.results.append((exact, scale(wide, axis, exact, **given)))

    @property
    def shape(self):
        return np.shape(self.results[0][0])

    def judge(self, results):
        assert results[0].dtype.name == self.dtype
        for found, (exact, scale) in zip(results, self.results, strict=True):
            if found is None:  # A running statistic that was left out.
                continue
            if found.dtype.name in INTEGERS:
                exact = np.asarray(exact).astype(found.dtype)
            elif found.dtype.name == "float64" and not self.in_float64:
                found = found.astype("float32")  # Parameters are read in the type of the work.
            assert_close(found.astype(found.dtype.name), exact, scale, self.entry.slack)


def check(name, x, axis, **options):
    """`options` may replace operands, leave them out with None, or give `out`."""
    out_dtype = options["out"].dtype.name if "out" in options else None
    others = {key: value for key, value in options.items() if key != "out"}
    expectation = Expectation(name, x, axis, out_dtype, **others)
    results = TABLE[name].results(x, axis, **options)
    expectation.judge(results)
    return results[0]
