"""Stands in for `tvm_reduce` with an exported library, where the package cannot be imported."""

import sys
import types
from collections import namedtuple

import numpy as np
import tvm_ffi

MinMax = namedtuple("MinMax", "min max")


def _result(x, axis, dtype=None):
    """NumPy lays it out in x's memory order, as the package does."""
    return np.array(np.zeros_like(x, "bool").any(axis), dtype or x.dtype, order="K")


def install(path):
    library, own = tvm_ffi.load_module(path), types.ModuleType("tvm_reduce")

    def call(name, *arguments, results):
        library[name](*arguments, *results)
        return results[0] if len(results) == 1 else tuple(results)

    def reduction(name, *scalars, dtype=None, count=1):
        return lambda x, axis: call(
            name, x, axis, *scalars, results=[_result(x, axis, dtype) for _ in range(count)]
        )

    def index(name):
        """An export gives -1 where the package raises."""

        def find(x, axis):
            if (found := reduction(name, dtype="int64")(x, axis)).min() < 0:
                raise ValueError("x has an all-NaN slice")
            return found

        return find

    def mapping(name, x, *arguments):
        return call(name, x, *arguments, results=[np.empty_like(x)])

    plain = "sum prod mean max min logsumexp nansum nanmean nanmax nanmin"
    functions = {
        **{name: reduction(name) for name in plain.split()},
        **{name: reduction(name, 0.0) for name in ("var", "std", "nanvar", "nanstd")},
        **{name: index(name) for name in ("argmax", "argmin", "nanargmax", "nanargmin")},
        "nancount": reduction("nancount", dtype="int64"),
        **{
            name: lambda x, axis, name=name: mapping(name, x, axis)
            for name in ("softmax", "log_softmax")
        },
        "minmax": lambda x, axis: MinMax(*reduction("minmax", count=2)(x, axis)),
        "mean_var": reduction("mean_var", 0, count=2),
    }

    def vector_norm(x, ord, axis, out=None):
        return call("vector_norm", x, ord, axis, results=[_result(x, axis)])

    def normalize(x, ord, axis, out=None):
        return mapping("normalize", x, ord, axis, 1e-12)

    def batch_norm_stats(x, channel_axis):
        results = [np.empty(x.shape[channel_axis], x.dtype) for _ in range(2)]
        return call("batch_norm_stats", x, channel_axis, results=results)

    def affine_channel(x, scale, bias, channel_axis, out=None):
        return mapping("affine_channel", x, scale, bias, channel_axis)

    def layer_norm(x, weight=None, bias=None, *, axis, out=None):
        return mapping("layer_norm", x, weight, bias, axis, 1e-5)

    def rms_norm(x, weight=None, *, axis, out=None):
        return mapping("rms_norm", x, weight, axis, 1e-5)

    def group_norm(x, num_groups, weight=None, bias=None, *, channel_axis, out=None):
        return mapping("group_norm", x, num_groups, weight, bias, channel_axis, 1e-5)

    def batch_norm(
        x,
        running_mean=None,
        running_var=None,
        weight=None,
        bias=None,
        *,
        training=False,
        momentum=0.1,
        channel_axis,
        out=None,
    ):
        parameters = (running_mean, running_var, weight, bias)
        return mapping("batch_norm", x, *parameters, training, momentum, 1e-5, channel_axis)

    def cross_entropy(logits, target, *, axis, ignore_index=-100, reduction="mean", out=None):
        out = _result(logits, axis if reduction == "none" else None)
        return call("cross_entropy", logits, target, axis, ignore_index, reduction, results=[out])

    others = (vector_norm, normalize, batch_norm_stats, affine_channel, layer_norm, rms_norm)
    functions |= {each.__name__: each for each in (*others, group_norm, batch_norm, cross_entropy)}
    vars(own).update(functions)
    sys.modules["tvm_reduce"] = own
