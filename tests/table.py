"""Every op beside its exact definition."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import exact
import numpy as np
from exact import (
    all_but,
    axes_of,
    channel_of,
    class_axis,
    group_count,
    own_size,
    per_channel_count,
    skipping_nan,
    standardized,
    variance,
)
from expectation import FLOATS, Expectation, assert_close
from values import sample

import tvm_reduce as tr

__all__ = ["FLOATS", "TABLE", "assert_close", "check", "sample", "standardized", "variance"]

LOWEST = {"weight": -2, "scale": -2, "bias": -15 / 16, "running_mean": -47 / 32, "running_var": 0.5}
"""Where each parameter's values start. They differ, so that a swap shows even in one channel."""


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
    keywords: tuple[str, ...] = ()  # which of where, weights, initial and dtype it takes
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


def parameter(name, shape):
    """Exact in every float type, and without a period that could hide a wrong offset."""
    eighths = np.random.default_rng(list(LOWEST).index(name)).integers(0, 32, shape)
    return np.asarray(LOWEST[name] + eighths / 8, "float32")


def on_channels(function):
    return lambda x, axis, **options: function(x, channel_axis=channel_of(x, axis), **options)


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


def training(x, axis, running_mean, running_var, **options):
    channel = channel_of(x, axis)
    if per_channel_count(x, axis) == 1:  # Refused, like PyTorch; with n = 1 it is the bias.
        result = as_one_sample(x, x.shape[channel], channel, **options)
    else:
        result = tr.batch_norm(
            x, running_mean, running_var, training=True, channel_axis=channel, **options
        )
    return result, running_mean, running_var


def targets(x, axis):
    last = class_axis(x, axis)
    shape = x.shape[:last] + x.shape[last + 1 :]
    return (np.arange(math.prod(shape)) * 7919 % x.shape[last]).reshape(shape)


def cross_entropy(x, axis, target, reduction="none", **options):
    return tr.cross_entropy(x, target, axis=class_axis(x, axis), reduction=reduction, **options)


def layer_norm(x, axis, **options):
    return tr.layer_norm(x, axis=axis, **options)


def normalized(function, definition, *operands, spans=axes_of, **rest):
    return Entry(
        function,
        definition,
        exact.normalized_size,
        maps=True,
        operands=operands,
        spans=spans,
        **rest,
    )


def of_order(function, p):
    return lambda x, axis, **options: function(x, p, axis, **options)


def nan_position(choose):
    """-1 stands for a slice with nothing but NaN left, which is refused."""
    return skipping_nan(partial(exact.position, choose, missing=-1))


def end_of_range(end, choose):
    return selective(
        lambda x, axis, **options: getattr(tr.minmax(x, axis, **options), end),
        partial(exact.extreme, choose),
        slack=0,
        takes_out=False,
    )


SELECTIVE = ("where", "dtype")
selective = partial(Entry, keywords=SELECTIVE)
weighted = partial(Entry, keywords=(*SELECTIVE, "weights"))
extreme = partial(Entry, keywords=(*SELECTIVE, "initial"), slack=0)
per_channel = partial(normalized, spans=lambda x, axis: (channel_of(x, axis),))
BATCH_NORM_OPERANDS = ("running_mean", "running_var", "weight", "bias")

TABLE = {
    "sum": weighted(tr.sum, exact.total, exact.total_size),
    "mean": weighted(tr.mean, exact.mean, exact.mean_size),
    "nansum": weighted(tr.nansum, skipping_nan(exact.total), skipping_nan(exact.total_size)),
    "nanmean": weighted(tr.nanmean, skipping_nan(exact.mean), skipping_nan(exact.mean_size)),
    "max": extreme(tr.max, partial(exact.extreme, np.maximum)),
    "min": extreme(tr.min, partial(exact.extreme, np.minimum)),
    "nanmax": extreme(tr.nanmax, partial(exact.extreme, np.fmax)),
    "nanmin": extreme(tr.nanmin, partial(exact.extreme, np.fmin)),
    "argmax": Entry(tr.argmax, partial(exact.position, np.maximum), slack=0),
    "argmin": Entry(tr.argmin, partial(exact.position, np.minimum), slack=0),
    "nanargmax": Entry(tr.nanargmax, nan_position(np.maximum), slack=0),
    "nanargmin": Entry(tr.nanargmin, nan_position(np.minimum), slack=0),
    "nancount": selective(tr.nancount, skipping_nan(exact.count), slack=0),
    "prod": selective(tr.prod, exact.product),
    "minmax": end_of_range("max", np.maximum),
    "minmax.min": end_of_range("min", np.minimum),
    "var": weighted(tr.var, variance),
    "std": weighted(tr.std, exact.deviation),
    "nanvar": weighted(tr.nanvar, skipping_nan(variance)),
    "nanstd": weighted(tr.nanstd, skipping_nan(exact.deviation)),
    "mean_var": weighted(
        tr.mean_var, exact.mean, exact.mean_size, takes_out=False, others=((variance, own_size),)
    ),
    "logsumexp": weighted(tr.logsumexp, exact.logsumexp, exact.logsumexp_size),
    **{
        f"norm {p}": selective(of_order(tr.vector_norm, p), partial(exact.norm, p))
        for p in (0, 1, 2, 3, math.inf, -math.inf, 1.5, -2, 0.3)
    },
    **{
        f"normalize {p}": normalized(of_order(tr.normalize, p), partial(exact.normalize, p))
        for p in (1, 2, math.inf, 2.5)
    },
    "log_softmax": normalized(tr.log_softmax, exact.log_softmax, keywords=SELECTIVE),
    "softmax": selective(tr.softmax, exact.softmax, slack=2, maps=True),
    "cross_entropy": Entry(
        cross_entropy,
        exact.cross_entropy,
        slack=2,
        keywords=("dtype",),
        operands=("target",),
        spans=lambda x, axis: all_but(x, class_axis(x, axis)),
    ),
    "layer_norm": normalized(layer_norm, exact.layer_norm, "weight", "bias"),
    "layer_norm plain": normalized(layer_norm, exact.layer_norm),
    "rms_norm": normalized(
        lambda x, axis, **options: tr.rms_norm(x, axis=axis, **options), exact.rms_norm, "weight"
    ),
    "group_norm": per_channel(group_norm, exact.group_norm, "weight", "bias"),
    "batch_norm_stats": Entry(
        lambda x, axis: on_channels(tr.batch_norm_stats)(x, axis)[::-1],
        exact.channel_var_sum,
        takes_out=False,
        others=((exact.channel_mean, exact.channel_mean_size),),
    ),
    "affine_channel": per_channel(
        on_channels(tr.affine_channel),
        lambda x, axis, scale, bias: x * scale + bias,
        "scale",
        "bias",
    ),
    "batch_norm": per_channel(on_channels(tr.batch_norm), exact.batch_norm, *BATCH_NORM_OPERANDS),
    "batch_norm training": per_channel(
        training,
        lambda x, axis, **operands: exact.layer_norm(x, exact.within_channels(x, axis), **operands),
        *BATCH_NORM_OPERANDS,
        others=(
            (exact.new_running_mean, exact.running_mean_size),
            (exact.new_running_var, own_size),
        ),
    ),
}
TAKING_MASKS = [
    name
    for name, entry in TABLE.items()
    if "where" in entry.keywords or "arg" in name or name.startswith("normalize")
]


def check(name, x, axis, **options):
    """`options` may replace operands, leave them out with None, or give keywords and `out`."""
    entry, others = TABLE[name], {key: value for key, value in options.items() if key != "out"}
    if "out" in options:
        others["dtype"] = options["out"].dtype.name
    expectation = Expectation(name, entry, x, axis, **others)
    if expectation.is_refused:
        return expectation.refusal(lambda: entry.results(x, axis, **options))
    results = entry.results(x, axis, **options)
    expectation.judge(results)
    return results[0]
