"""ONNX's node tests and PyTorch's OpInfo samples, read from their installed packages."""

import warnings
from collections import Counter

import numpy as np
import onnx
import torch

import tvm_reduce as tr

REDUCERS = {
    "ReduceSum": tr.sum,
    "ReduceProd": tr.prod,
    "ReduceMean": tr.mean,
    "ReduceMax": tr.max,
    "ReduceMin": tr.min,
    "ReduceLogSumExp": tr.logsumexp,
    "ReduceL1": lambda x, **options: tr.vector_norm(x, 1, **options),
    "ReduceL2": lambda x, **options: tr.vector_norm(x, 2, **options),
}


class LeftOut(Exception):
    """A case that asks for something that this library does differently on purpose."""


def onnx_reduce(operator, x, axes=None, keepdims=1, noop_with_empty_axes=0):
    axis = (
        tuple(map(int, axes))
        if axes is not None and len(axes)
        else ()
        if noop_with_empty_axes
        else None
    )
    if operator in ("ReduceMax", "ReduceMin") and not x.size:
        raise LeftOut("max of nothing raises, as in NumPy")
    return [REDUCERS[operator](x, axis=axis, keepdims=bool(keepdims))]


def onnx_arg(function, x, axis=0, keepdims=1, select_last_index=0):
    if select_last_index:
        return [x.shape[axis] - 1 - function(np.flip(x, axis), axis, keepdims=bool(keepdims))]
    return [function(x, axis, keepdims=bool(keepdims))]


def trailing(x, axis):
    return tuple(range(axis % x.ndim, x.ndim))


def onnx_standardize(x, axes, epsilon):
    """ONNX adds this epsilon to the deviation, not to the variance."""
    deviation = tr.std(x, axes, keepdims=True)
    return tr.layer_norm(x, axis=axes, eps=1e-30) * (deviation / (deviation + epsilon))


def onnx_batch_norm(x, weight, bias, mean, var, epsilon=1e-5, training_mode=0):
    # ONNX's running variance is the biased one, so only the result and the mean compare.
    mean = mean.copy()
    return [
        tr.batch_norm(x, mean, var.copy(), weight, bias, training=bool(training_mode), eps=epsilon),
        mean,
    ]


ONNX = {
    **{
        name: lambda *inputs, name=name, **options: onnx_reduce(name, *inputs, **options)
        for name in REDUCERS
    },
    "ArgMax": lambda x, **options: onnx_arg(tr.argmax, x, **options),
    "ArgMin": lambda x, **options: onnx_arg(tr.argmin, x, **options),
    "Softmax": lambda x, axis=-1: [tr.softmax(x, axis)],
    "LogSoftmax": lambda x, axis=-1: [tr.log_softmax(x, axis)],
    "LpNormalization": lambda x, axis=-1, p=2: [tr.normalize(x, p, axis)],
    "LayerNormalization": lambda x, *p, axis=-1, epsilon=1e-5: [
        tr.layer_norm(x, *p, axis=trailing(x, axis), eps=epsilon),
        tr.mean(x, trailing(x, axis), keepdims=True),
    ],
    "RMSNormalization": lambda x, w, axis=-1, epsilon=1e-5: [
        tr.rms_norm(x, w, axis=trailing(x, axis), eps=epsilon)
    ],
    "GroupNormalization": lambda x, *p, num_groups, epsilon=1e-5: [
        tr.group_norm(x, num_groups, *p, eps=epsilon)
    ],
    "InstanceNormalization": lambda x, *p, epsilon=1e-5: [
        tr.group_norm(x, x.shape[1], *p, eps=epsilon)
    ],
    "MeanVarianceNormalization": lambda x, axes=(0, 2, 3), epsilon=1e-9: [
        onnx_standardize(x, tuple(axes), epsilon)
    ],
    "BatchNormalization": onnx_batch_norm,
}


def test_onnx_node_cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    counts = Counter()
    for case in cases:
        nodes = case.model.graph.node if case.model else []
        if len(nodes) != 1 or nodes[0].op_type not in ONNX or "expanded" in case.name:
            continue
        options = {each.name: onnx.helper.get_attribute_value(each) for each in nodes[0].attribute}
        ((inputs, outputs),) = case.data_sets
        try:
            results = ONNX[nodes[0].op_type](*inputs, **options)
        except LeftOut as reason:
            counts[str(reason)] += 1
            continue
        for result, expected in zip(results, outputs):
            assert np.shape(result) == expected.shape, case.name
            np.testing.assert_allclose(result, expected, case.rtol, case.atol, err_msg=case.name)
        counts["passed"] += 1
    assert counts == {"passed": 191, "max of nothing raises, as in NumPy": 3}


def axis_of(x, dim):
    """PyTorch takes lists, reads an empty one as every axis, and gives scalars an axis."""
    if not x.ndim:
        return None
    return tuple(dim) or None if isinstance(dim, list | tuple) else dim


def reduction(function):
    def call(x, dim=None, keepdim=False):
        return function(x, axis_of(x, dim), keepdims=keepdim)

    return call


def spread(function):
    def call(x, dim=None, unbiased=None, keepdim=False, correction=None):
        if isinstance(dim, bool):
            dim, unbiased = None, dim
        correction = int(unbiased is not False) if correction is None else correction
        return function(x, axis_of(x, dim), correction=correction, keepdims=keepdim)

    return call


def last(shape):
    return tuple(range(-len(shape), 0))


def torch_cross_entropy(x, target, weight=None, ignore_index=-100, reduction="mean"):
    if weight is not None or target.is_floating_point():
        raise LeftOut("class weights or probabilities")
    return tr.cross_entropy(
        x, target, axis=min(1, x.ndim - 1), ignore_index=ignore_index, reduction=reduction
    )


def torch_instance_norm(
    x,
    running_mean=None,
    running_var=None,
    weight=None,
    bias=None,
    use_input_stats=True,
    momentum=0.1,
    eps=1e-5,
):
    if use_input_stats:
        return tr.group_norm(x, x.shape[1], weight, bias, eps=eps)
    return tr.batch_norm(x, running_mean, running_var, weight, bias, eps=eps)


def torch_batch_norm(x, *arguments, **options):
    if x.ndim < 2:
        raise LeftOut("no channel axis")
    return tr.batch_norm(x, *arguments, **options)


TORCH = {
    **{
        name: reduction(getattr(tr, name))
        for name in ("sum", "prod", "mean", "argmax", "argmin", "nansum", "nanmean", "logsumexp")
    },
    "amax": reduction(tr.max),
    "amin": reduction(tr.min),
    "aminmax": reduction(tr.minmax),
    "var": spread(tr.var),
    "std": spread(tr.std),
    "var_mean": lambda *args, **options: spread(tr.mean_var)(*args, **options)[::-1],
    "linalg.vector_norm": lambda x, ord=2, dim=None, keepdim=False: tr.vector_norm(
        x, ord, axis_of(x, dim), keepdims=keepdim
    ),
    "softmax": tr.softmax,
    "log_softmax": tr.log_softmax,
    "nn.functional.normalize": lambda x, p=2, dim=1, eps=1e-12: tr.normalize(x, p, dim, eps=eps),
    "nn.functional.layer_norm": lambda x, shape, *p, **options: tr.layer_norm(
        x, *p, axis=last(shape), **options
    ),
    "nn.functional.rms_norm": lambda x, shape, *p, eps=2**-52: tr.rms_norm(
        x, *p, axis=last(shape), eps=eps
    ),
    "nn.functional.group_norm": tr.group_norm,
    "nn.functional.instance_norm": torch_instance_norm,
    "nn.functional.batch_norm": torch_batch_norm,
    "nn.functional.cross_entropy": torch_cross_entropy,
}


def test_pytorch_sample_inputs():
    from torch.testing._internal.common_methods_invocations import op_db

    counts = Counter()
    for info in op_db:
        if info.name not in TORCH or info.variant_test_name not in ("", "unbiased"):
            continue
        for case in info.sample_inputs("cpu", torch.float64):
            try:
                if case.kwargs.get("dtype") or any(
                    isinstance(each, torch.dtype) for each in case.args
                ):
                    raise LeftOut("a dtype argument")
                if case.kwargs.get("eps", 0) < 0:
                    raise LeftOut("negative eps")
                arguments = torch.utils._pytree.tree_map_only(
                    torch.Tensor, torch.clone, (case.input, *case.args)
                )
                result = TORCH[info.name](*arguments, **case.kwargs)
            except LeftOut as reason:
                counts[str(reason)] += 1
                continue
            with warnings.catch_warnings(action="ignore"):
                expected = info.op(case.input, *case.args, **case.kwargs)
            torch.testing.assert_close(
                result,
                expected,
                rtol=1e-11,
                atol=1e-11,
                equal_nan=True,
                msg=lambda text, c=case, i=info: f"{i.name} {c}: {text}",
            )
            counts["passed"] += 1
    assert counts == {
        "passed": 558,
        "class weights or probabilities": 13,
        "negative eps": 6,
        "a dtype argument": 2,
        "no channel axis": 2,
    }
