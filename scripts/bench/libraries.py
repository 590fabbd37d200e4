"""Each library's best ordinary form of every case. None means that it has no such function."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .cases import GROUPS, MAPS, NAN_SKIPPING, PER_CHANNEL, Case

Timed = Callable[[], Any] | None
Library = Callable[[Any, list[np.ndarray]], Timed]
"""Makes the call to time from a case and its inputs."""
EPS = 1e-5


def _cast(case: Case, arrays: list[np.ndarray], dtype: Any) -> list[np.ndarray]:
    return [each.astype(dtype, copy=False) if each.dtype.kind == "f" else each for each in arrays]


def as_numpy(case: Case, arrays: list[np.ndarray]) -> list[np.ndarray]:
    import ml_dtypes  # noqa: F401  (teaches NumPy the name bfloat16)

    return _cast(case, arrays, case.dtype)


def as_tensors(case: Case, arrays: list[np.ndarray]) -> list[Any]:
    import torch

    tensors = [torch.tensor(each) for each in arrays]
    return [t.to(getattr(torch, case.dtype)) if t.is_floating_point() else t for t in tensors]


def our_function(case: Case) -> Callable[..., Any]:
    import tvm_reduce as tr

    axis = {"channel_axis" if case.op in PER_CHANNEL else "axis": case.axis}
    if case.op == "vector_norm":
        return partial(tr.vector_norm, ord=case.ord, **axis)
    if case.op == "group_norm":
        return lambda x, *rest, **out: tr.group_norm(x, GROUPS, *rest, **axis, **out)
    if case.op == "batch_norm_training":
        return lambda x, *rest, **out: tr.batch_norm(
            x, None, None, *rest, training=True, **axis, **out
        )
    return partial(getattr(tr, case.op), **axis)


def _with_backward(case: Case, function: Callable[..., Any], tensors: list[Any]) -> Timed:
    if not case.backward:
        return partial(function, *tensors)
    import torch

    leaves = [each.requires_grad_() for each in tensors if each.is_floating_point()]
    upstream = function(*tensors).detach().cos()
    return lambda: torch.autograd.grad(function(*tensors), leaves, upstream)[0]


def ours_on_numpy(case: Case, arrays: list[np.ndarray]) -> Timed:
    return None if case.backward else partial(our_function(case), *as_numpy(case, arrays))


def ours_on_tensors(case: Case, arrays: list[np.ndarray]) -> Timed:
    return _with_backward(case, our_function(case), as_tensors(case, arrays))


def ours_with_out(case: Case, arrays: list[np.ndarray]) -> Timed:
    if case.op not in MAPS or case.size_class != "memory":
        return None
    arrays = as_numpy(case, arrays)
    return partial(our_function(case), *arrays, out=np.empty_like(arrays[0]))


def array_formula(case: Case, xp: Any, special: Any) -> Callable[..., Any]:
    """The case in NumPy's notation, for NumPy and for JAX."""
    axis = case.axis
    rank = len(case.shape)

    def per_channel(v: Any) -> Any:
        return v.reshape([-1 if i == axis % rank else 1 for i in range(rank)])

    def standardized(x: Any, axes: Any) -> Any:
        return (x - x.mean(axes, keepdims=True)) / xp.sqrt(x.var(axes, keepdims=True) + EPS)

    def affine(x: Any, scale: Any, bias: Any) -> Any:
        return x * per_channel(scale) + per_channel(bias)

    def group_norm(x: Any, *parameters: Any) -> Any:
        at = axis % rank
        split = x.reshape(*x.shape[:at], GROUPS, -1, *x.shape[at + 1 :])
        axes = tuple(i for i in range(1, rank + 1) if i != at)
        return affine(standardized(split, axes).reshape(x.shape), *parameters)

    def batch_norm(x: Any, mean: Any, var: Any, weight: Any, bias: Any) -> Any:
        scale = weight / xp.sqrt(var + EPS)
        return affine(x, scale, bias - mean * scale)

    def statistics(x: Any) -> Any:
        return x.mean(case.other_axes), x.var(case.other_axes) * (x.size // x.shape[axis])

    def cross_entropy(x: Any, target: Any) -> Any:
        picked = xp.take_along_axis(x, xp.expand_dims(target, axis), axis).squeeze(axis)
        return (special.logsumexp(x, axis=axis) - picked).mean()

    formulas = {
        "vector_norm": lambda x: xp.linalg.vector_norm(x, ord=case.ord, axis=axis),
        "normalize": lambda x: (
            x / xp.maximum(xp.linalg.vector_norm(x, axis=axis, keepdims=True), 1e-12)
        ),
        "minmax": lambda x: (x.min(axis), x.max(axis)),
        "mean_var": lambda x: (x.mean(axis), x.var(axis)),
        "batch_norm_stats": statistics,
        "affine_channel": affine,
        "layer_norm": lambda x, *p: affine(standardized(x, axis), *p),
        "rms_norm": lambda x, w: x / xp.sqrt((x * x).mean(axis, keepdims=True) + EPS) * w,
        "group_norm": group_norm,
        "batch_norm": batch_norm,
        "batch_norm_training": lambda x, *p: affine(standardized(x, case.other_axes), *p),
        "cross_entropy": cross_entropy,
    }
    if case.op in formulas:
        return formulas[case.op]
    return partial(getattr(special if hasattr(special, case.op) else xp, case.op), axis=axis)


def numpy_scipy(case: Case, arrays: list[np.ndarray]) -> Timed:
    import scipy.special

    if case.dtype == "bfloat16" or case.backward:
        return None
    return partial(array_formula(case, np, scipy.special), *as_numpy(case, arrays))


def float64_reference(case: Case, arrays: list[np.ndarray]) -> Timed:
    import scipy.special

    if case.backward:
        tensors = [t.double() if t.is_floating_point() else t for t in as_tensors(case, arrays)]
        return _with_backward(case, torch_formula(case), tensors)
    stored = as_numpy(case, arrays)
    wide = [
        each.astype("float64") if own.dtype.kind == "f" else each
        for each, own in zip(stored, arrays)
    ]
    return partial(array_formula(case, np, scipy.special), *wide)


def jax_jit(case: Case, arrays: list[np.ndarray]) -> Timed:
    import jax

    if case.backward:
        return None
    jax.config.update("jax_enable_x64", case.dtype == "float64")
    function = jax.jit(array_formula(case, jax.numpy, jax.nn))
    own = [jax.numpy.asarray(each) for each in as_numpy(case, arrays)]
    if isinstance(function(*own), tuple):
        return lambda: jax.block_until_ready(function(*own))
    return lambda: function(*own).block_until_ready()


def torch_formula(case: Case) -> Any:
    import torch
    from torch.nn import functional

    axis = case.axis

    def channels_first(function: Callable[..., Any]) -> Callable[..., Any]:
        if axis == 1:
            return function
        return lambda x, *rest: function(x.movedim(axis, 1), *rest).movedim(1, axis)

    def statistics(x: Any) -> Any:
        # The statistics half of PyTorch's own batch norm, and much faster than var_mean.
        mean, var = torch.batch_norm_update_stats(
            x if axis == 1 else x.movedim(axis, 1), None, None, 0.1
        )
        return mean, var.float() * (x.numel() // x.shape[axis])

    def real(x: Any) -> Any:
        return x if x.is_floating_point() else x.float()

    def nanvar(x: Any) -> Any:
        return (x - x.nanmean(axis, keepdim=True)).square().nanmean(axis)

    shape = (
        [-1 if i == axis % len(case.shape) else 1 for i in range(len(case.shape))]
        if case.op in PER_CHANNEL
        else []
    )
    formulas = {
        "vector_norm": lambda x: torch.linalg.vector_norm(x, case.ord, axis),
        "var": lambda x: torch.var(x, axis, correction=0),
        "std": lambda x: torch.std(real(x), axis, correction=0),
        "mean": lambda x: torch.mean(real(x), axis),
        "mean_var": lambda x: torch.var_mean(x, axis, correction=0)[::-1],
        "max": lambda x: torch.amax(x, axis),
        "min": lambda x: torch.amin(x, axis),
        "minmax": lambda x: (torch.amin(x, axis), torch.amax(x, axis)),
        "nanvar": nanvar,
        "nanstd": lambda x: nanvar(x).sqrt(),
        "nanmax": lambda x: x.nan_to_num(-torch.inf).amax(axis),
        "nanmin": lambda x: x.nan_to_num(torch.inf).amin(axis),
        "normalize": lambda x: functional.normalize(x, dim=axis),
        "batch_norm_stats": statistics,
        "affine_channel": lambda x, s, b: torch.addcmul(b.view(shape), x, s.view(shape)),
        "layer_norm": lambda x, w, b: functional.layer_norm(x, w.shape, w, b),
        "rms_norm": lambda x, w: functional.rms_norm(x, w.shape, w, EPS),
        "group_norm": channels_first(lambda x, *p: functional.group_norm(x, GROUPS, *p)),
        "batch_norm": channels_first(functional.batch_norm),
        "batch_norm_training": channels_first(
            lambda x, *p: functional.batch_norm(x, None, None, *p, True)
        ),
        "cross_entropy": functional.cross_entropy,
    }
    return formulas.get(case.op) or partial(getattr(torch, case.op), dim=axis)


def torch_eager(case: Case, arrays: list[np.ndarray]) -> Timed:
    return _with_backward(case, torch_formula(case), as_tensors(case, arrays))


def torch_compile(case: Case, arrays: list[np.ndarray]) -> Timed:
    import torch

    if (
        case.size_class == "tiny" or case.backward
    ):  # Its guards alone take longer than an eager call.
        return None
    torch.compiler.reset()
    formula = torch_formula(case)
    if case.op == "batch_norm_stats":
        count = len(arrays[0].flat) // case.shape[case.axis]

        def formula(x: Any) -> Any:
            var, mean = torch.var_mean(x.float(), case.other_axes, correction=0)
            return mean, var * count

    return partial(
        torch.compile(lambda *all: formula(*all), dynamic=False), *as_tensors(case, arrays)
    )


def _nan_skipping(module: Any, case: Case, arrays: list[np.ndarray]) -> Timed:
    """On data without NaN, these functions also stand in for the plain ones."""
    name = case.op if case.op in NAN_SKIPPING else f"nan{case.op}"
    if not hasattr(module, name) or case.dtype not in ("float32", "float64"):
        return None
    options = {"ddof": 0} if name in ("nanvar", "nanstd") else {}
    return partial(getattr(module, name), arrays[0], axis=case.axis, **options)


def numbagg(case: Case, arrays: list[np.ndarray]) -> Timed:
    import numbagg

    return _nan_skipping(numbagg, case, arrays)


def bottleneck(case: Case, arrays: list[np.ndarray]) -> Timed:
    import bottleneck

    return None if isinstance(case.axis, tuple) else _nan_skipping(bottleneck, case, arrays)


def onnx_runtime(case: Case, arrays: list[np.ndarray]) -> Timed:
    import onnxruntime

    from .onnx_graphs import model_of

    if not (found := model_of(case, arrays)):
        return None
    onnxruntime.set_default_logger_severity(3)
    session = onnxruntime.InferenceSession(found[0])
    return partial(session.run, [each.name for each in session.get_outputs()], {"x": found[1]})


def openvino(case: Case, arrays: list[np.ndarray]) -> Timed:
    """It has no float64. Each result overwrites the one before, as its users let it."""
    import openvino

    from .onnx_graphs import model_of

    if case.dtype == "float64" or not (found := model_of(case, arrays)):
        return None
    core, options = openvino.Core(), {"INFERENCE_PRECISION_HINT": "f32"}
    request = core.compile_model(core.read_model(found[0]), "CPU", options).create_infer_request()
    return lambda: request.infer(found[1], share_inputs=True, share_outputs=True).to_tuple()


def numkong(case: Case, arrays: list[np.ndarray]) -> Timed:
    import numkong

    name = "norm" if (case.op, case.ord) == ("vector_norm", 2) else case.op
    if name not in ("norm", "sum", "max", "min", "argmax", "argmin") or case.dtype == "bfloat16":
        return None
    return partial(getattr(numkong, name), numkong.Tensor(*as_numpy(case, arrays)), axis=case.axis)


def _plain_bytes(case: Case) -> np.ndarray | None:
    return (
        None
        if case.size_class == "tiny" or case.backward
        else np.ones((1, case.nbytes // 4), "float32")
    )


def our_limit(case: Case, _: list[np.ndarray]) -> Timed:
    """One plain read of as many bytes, or one copy of them into memory that is already there."""
    import tvm_reduce as tr

    if (x := _plain_bytes(case)) is None:
        return None
    if case.op in MAPS:
        return partial(tr.affine_channel, x, x[0, :1], x[0, :1], channel_axis=0, out=x.copy())
    return partial(tr.sum, x)


def torch_limit(case: Case, _: list[np.ndarray]) -> Timed:
    import torch

    if (x := _plain_bytes(case)) is None:
        return None
    tensor = torch.tensor(x)
    return partial(tensor.clone().copy_, tensor) if case.op in MAPS else tensor.sum


OURS = {"ours": ours_on_numpy, "ours (tensors)": ours_on_tensors, "ours (out=)": ours_with_out}
PEERS = {
    "NumPy": numpy_scipy,
    "PyTorch": torch_eager,
    "numbagg": numbagg,
    "bottleneck": bottleneck,
    "ONNX Runtime": onnx_runtime,
    "OpenVINO": openvino,
    "NumKong": numkong,
    "JAX": jax_jit,
    "torch.compile": torch_compile,
}
LIMITS = {"limit": our_limit, "limit (PyTorch)": torch_limit}
REFERENCE = "float64"
LIBRARIES = OURS | PEERS | LIMITS | {REFERENCE: float64_reference}
