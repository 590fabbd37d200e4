"""The cases as ONNX graphs, fused operators where ONNX has them."""

import numpy as np
import onnx

from .cases import GROUPS, PER_CHANNEL, Case

_REDUCERS = {
    "sum": "Sum",
    "prod": "Prod",
    "mean": "Mean",
    "max": "Max",
    "min": "Min",
    "logsumexp": "LogSumExp",
}


def _body(case: Case) -> str | None:
    """Nodes in ONNX's text form, from inputs x, a, b, c and d to outputs y and maybe z."""
    axis, first = case.axis, case.axis == 1

    def reduce(kind: str, source: str = "x", keep: int = 0) -> str:
        return f"Reduce{kind}<keepdims={keep}>({source}, axes)"

    centred = f"m = {reduce('Mean', keep=1)}\n d = Sub(x, m)\n"
    variance = f"{centred} s = Mul(d, d)\n v = {reduce('Mean', 's')}\n"
    norms = {
        1: f"y = {reduce('L1')}",
        2: f"y = {reduce('L2')}",
        np.inf: f"m = Abs(x)\n y = {reduce('Max', 'm')}",
    }
    bodies = {
        **{op: f"y = {reduce(kind)}" for op, kind in _REDUCERS.items()},
        "vector_norm": norms.get(case.ord),
        "var": f"{variance} y = Identity(v)",
        "std": f"{variance} y = Sqrt(v)",
        "mean_var": f"{variance} y = Squeeze(m, axes)\n z = Identity(v)",
        "batch_norm_stats": f"{centred} y = Squeeze(m, axes)\n z = {reduce('SumSquare', 'd')}",
        "minmax": f"y = {reduce('Min')}\n z = {reduce('Max')}",
        "argmax": f"y = ArgMax<axis={axis}, keepdims=0>(x)",
        "argmin": f"y = ArgMin<axis={axis}, keepdims=0>(x)",
        "softmax": f"y = Softmax<axis={axis}>(x)",
        "log_softmax": f"y = LogSoftmax<axis={axis}>(x)",
        "normalize": f"y = LpNormalization<axis={axis}>(x)",
        "layer_norm": "y = LayerNormalization(x, a, b)",
        "rms_norm": "y = RMSNormalization(x, a)",
        "group_norm": f"y = GroupNormalization<num_groups={GROUPS}>(x, a, b)" if first else None,
        "batch_norm": "y = BatchNormalization(x, c, d, a, b)",
        "affine_channel": "y = BatchNormalization<epsilon=0.0>(x, a, b, zeros, ones)"
        if first
        else "m = Mul(x, a)\n y = Add(m, b)",
        "cross_entropy": "y = SoftmaxCrossEntropyLoss(x, a)",
    }
    return bodies.get(case.op)


def model_of(case: Case, arrays: list[np.ndarray]) -> tuple[bytes, np.ndarray] | None:
    """With its one input."""
    body = _body(case)
    if not body or case.backward or case.dtype in ("bfloat16", "uint8"):
        return None
    x, *rest = (
        each.astype(case.dtype, copy=False) if each.dtype.kind == "f" else each for each in arrays
    )
    axes = (
        case.other_axes
        if case.op in PER_CHANNEL
        else range(x.ndim)
        if case.axis is None
        else case.axis
    )
    constants = dict(zip("abcd", rest)) | {"axes": np.array(axes, "int64", ndmin=1)}
    if case.op == "affine_channel":
        constants |= {"zeros": np.zeros_like(rest[0]), "ones": np.ones_like(rest[0])}
    outputs = ["y", "z"] if " z = " in body else ["y"]
    graph = onnx.helper.make_graph(
        [onnx.parser.parse_node(line) for line in body.splitlines()],
        "case",
        [
            onnx.helper.make_tensor_value_info(
                "x", onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape
            )
        ],
        [onnx.helper.make_empty_tensor_value_info(name) for name in outputs],
        [onnx.numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    model = onnx.helper.make_model(
        graph, opset_imports=[onnx.helper.make_opsetid("", 23)], ir_version=11
    )
    return model.SerializeToString(), x
