"""What each op should give, and what its error is relative to, for arrays in extended precision."""

import math
from functools import reduce

import numpy as np

EPS = 1e-5
MOMENTUM = 0.1


def axes_of(x, axis):
    return (
        tuple(range(x.ndim))
        if axis is None
        else tuple(sorted(int(each) % x.ndim for each in np.atleast_1d(axis)))
    )


def kept(function, x, axis):
    return function(x, axis=axis, keepdims=True)


def filled(x, where, value):
    return x if where is True else np.where(where, x, value)


def used(where=True, weights=None, **_):
    """The elements that take part."""
    return where if weights is None else where & (weights != 0)


def skipping_nan(definition):
    def skipping(x, axis, *arguments, where=True, **options):
        return definition(x, axis, *arguments, where=where & ~np.isnan(x), **options)

    return skipping


def total(x, axis, where=True, weights=None, keepdims=False):
    terms = x if weights is None else x * weights
    return filled(terms, used(where, weights), 0).sum(axis, keepdims=keepdims)


def count(x, axis, where=True, weights=None, keepdims=False):
    """The number of elements, or the sum of their weights."""
    return total(np.broadcast_to(1, x.shape), axis, where, weights, keepdims)


def mean(x, axis, **options):
    size = count(x, axis, **options)
    return total(x, axis, **options) / np.where(size == 0, np.nan, size.astype(x.dtype))


def product(x, axis, where=True):
    return filled(x, where, 1).prod(axis)


def nan_if_negative(result, x, axis, where, weights):
    if weights is None:
        return result
    return np.where(count(x, axis, where & (weights < 0)) > 0, np.nan, result)


def centred(x, axis, where=True, weights=None):
    if weights is not None:
        # The heaviest element must come out as exactly 0, or its rounding outweighs the others.
        sizes = np.broadcast_to(filled(weights, where, 0), x.shape)
        x = x - kept(np.max, filled(x, sizes == kept(np.max, sizes, axis), -np.inf), axis)
    for _ in range(2):
        x = x - mean(x, axis, where=where, weights=weights, keepdims=True)
    return x


def variance(x, axis, where=True, weights=None, correction=0):
    squares = total(centred(x, axis, where, weights) ** 2, axis, where, weights)
    freedom = count(x, axis, where, weights) - correction
    result = squares / np.where(freedom > 0, freedom, np.nan)
    return nan_if_negative(result, x, axis, where, weights)


def deviation(x, axis, **options):
    return np.sqrt(variance(x, axis, **options))


def limits(dtype):
    """The lowest and the largest value."""
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype.kind == "b" else (-np.inf, np.inf)


def extreme(choose, x, axis, where=True, initial=None):
    """`choose` is np.maximum or np.minimum, or np.fmax or np.fmin to skip NaN."""
    if initial is None and choose in (np.fmax, np.fmin) and x.dtype.kind == "f":
        initial = np.nan
    elif initial is None:
        initial = limits(x.dtype)[choose in (np.minimum, np.fmin)]
    return choose.reduce(x, axis, where=where, initial=initial)


def position(choose, x, axis, where=True, missing=0):
    """Of the first NaN, or else the first extreme, among the reduced axes in C order."""
    axes = axes_of(x, axis)
    best = np.expand_dims(extreme(choose, x, axis, where), axes)
    hits = np.moveaxis(((x == best) | np.isnan(x)) & where, axes, range(-len(axes), 0))
    rows = hits.reshape(*hits.shape[: x.ndim - len(axes)], -1)
    return np.where(rows.any(-1), rows.argmax(-1), missing)


def norm(p, x, axis, keepdims=False, where=True):
    x = filled(x, where, np.inf if p < 0 else 0)
    size, options = np.abs(x), {"axis": axis, "keepdims": keepdims}
    if p == 0:
        return (x != 0).sum(**options).astype(x.dtype)
    anchor = (np.max if p > 0 else np.min)(size, **options)
    if math.isinf(p):
        return anchor
    unit = kept(np.max if p > 0 else np.min, size, axis)
    root = anchor * ((size / unit) ** p).sum(**options) ** (1 / x.dtype.type(p))
    return np.where((anchor > 0) & np.isfinite(anchor), root, anchor)


def logsumexp(x, axis, where=True, weights=None):
    x = filled(x, used(where, weights), -np.inf)
    top = kept(np.max, x, axis)
    at_top = count(x, axis, where & (x == top), weights)
    rest = total(np.where(x == top, 0, np.exp(x - top)), axis, where, weights)
    whole = at_top + rest
    logarithm = np.where(whole > 0.5, np.log1p(rest + (at_top - 1)), np.log(whole))
    return nan_if_negative(np.max(x, axis) + logarithm, x, axis, where, weights)


def log_softmax(x, axis, where=True):
    x = filled(x, where, -np.inf)
    shifted = x - kept(np.max, x, axis)
    return filled(shifted - np.log(kept(np.sum, np.exp(shifted), axis)), where, -np.inf)


def softmax(x, axis, where=True):
    return np.exp(log_softmax(x, axis, where))


def normalize(p, x, axis, where=True):
    return x / np.maximum(norm(p, x, axis, True, where), 1e-12)


def rms_norm(x, axis, weight=1):
    return x / np.sqrt(kept(np.mean, x * x, axis) + EPS) * weight


def standardized(x, axis):
    x = centred(x, axis)
    return x / np.sqrt(kept(np.mean, x**2, axis) + EPS)


def layer_norm(x, axis, weight=1, bias=0, **_):
    return standardized(x, axis) * weight + bias


def channel_of(x, axis):
    """For ops that keep one axis: the last one that `axis` leaves, or else the last."""
    return max(set(range(x.ndim)) - set(axes_of(x, axis)), default=x.ndim - 1)


def all_but(x, axis):
    return tuple(i for i in range(x.ndim) if i != axis)


def within_channels(x, axis):
    return all_but(x, channel_of(x, axis))


def group_count(channels):
    return next(groups for groups in (4, 3, 2, 1) if channels % groups == 0)


def in_groups(x, axis, batched=False):
    """x with its channels split into groups, and the axes within a group."""
    channel = channel_of(x, axis)
    groups = group_count(x.shape[channel])
    split = x.reshape(*x.shape[:channel], groups, -1, *x.shape[channel + 1 :])
    return split, all_but(split, channel)[bool(batched and channel) :]


def group_norm(x, axis, weight=1, bias=0, batched=False):
    return standardized(*in_groups(x, axis, batched)).reshape(x.shape) * weight + bias


def batch_norm(x, axis, running_mean, running_var, weight=1, bias=0):
    return (x - running_mean) / np.sqrt(running_var + EPS) * weight + bias


def per_channel_count(x, axis):
    return math.prod(x.shape[i] for i in within_channels(x, axis))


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


def new_running_var(x, axis, running_var=0, **_):
    return moved(running_var, x, axis, channel_var_sum(x, axis) / (per_channel_count(x, axis) - 1))


def class_axis(x, axis):
    return axes_of(x, axis)[-1]


def cross_entropy(x, axis, target, reduction="none", ignore_index=-100):
    last, used = class_axis(x, axis), target != ignore_index
    top = kept(np.max, x, last)
    picked = np.take_along_axis(x, np.where(used, target, 0).astype(int), last)
    losses = (top - picked).squeeze(last) + logsumexp(x - top, last)
    losses = np.where(used.squeeze(last), losses, 0)
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / used.sum()}[reduction]


def own_size(x, axis, result, **_):
    return np.abs(result)


def normalized_size(x, axis, result, weight=1, bias=0, scale=1, **_):
    return reduce(np.maximum, map(np.abs, (1, result, weight, bias, scale)))


def running_mean_size(x, axis, result, running_mean=0, **_):
    return new_running_mean(np.abs(x), axis, np.abs(running_mean))


def total_size(x, axis, result, where=True, weights=None, **_):
    return total(np.abs(x), axis, where, None if weights is None else np.abs(weights))


def mean_size(x, axis, result, where=True, weights=None, **_):
    """The mean of |x|. Weights of both signs magnify every error as far as their sum cancels."""
    return total_size(x, axis, result, where, weights) / np.abs(count(x, axis, where, weights))


def channel_mean_size(x, axis, result, **_):
    return channel_mean(np.abs(x), axis)


def logsumexp_size(x, axis, result, where=True, weights=None, in_float64=False):
    """With weights, float64 has no wider type for a result whose terms cancel."""
    if weights is None or not in_float64:
        return np.abs(result)
    top = extreme(np.maximum, x, axis, used(where, weights))
    terms = (1, result, top, np.log(count(x, axis, where, weights)))
    return reduce(np.maximum, map(np.abs, terms))
