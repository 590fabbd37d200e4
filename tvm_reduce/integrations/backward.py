"""The gradient of each op. The heavy ones are kernels; the rest are composed in `formulas`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..calls.forms import Form, bind
from . import formulas

SAVING = {"layer_norm": 1, "rms_norm": 1, "batch_norm_training": 3}
"""Ops with a variant that also gives what backward needs, and how many results are their own."""


class Call(NamedTuple):
    """A forward call. Inputs and results that backward has no use for are None or absent."""

    op: str
    form: Form
    scalars: tuple[float, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype
    inputs: Sequence[Any]
    results: Sequence[Any]
    wanted: Sequence[bool]
    run: Callable[..., Any]


def _laid_out_like(grad: Tensor, x: Tensor) -> Tensor:
    """Kernels want both arrays in one order, and the gradient of a sum comes broadcast."""
    return grad if grad.stride() == x.stride() else torch.empty_like(x).copy_(grad)


def _softmax(call: Call, grad: Tensor) -> Sequence[Any]:
    (y,) = call.results
    return [call.run(f"{call.op}_backward", call.form, y, (), (_laid_out_like(grad, y),))]


def _cross_entropy(call: Call, grad: Tensor) -> Sequence[Any]:
    x, target = call.inputs
    grad = grad.to(torch.promote_types(grad.dtype, torch.float32))
    if call.op.startswith("mean"):
        grad = grad / (target.long() != int(call.scalars[0])).sum()
    return [
        call.run(
            "cross_entropy_backward",
            call.form,
            x,
            call.scalars,
            (target, grad.expand(target.shape)),
        )
    ]


def _norm(call: Call, grad: Tensor) -> Sequence[Any]:
    (x, weight, *_), (_, *saved) = call.inputs, call.results
    centred = call.op == "layer_norm_saving"
    operands = (_laid_out_like(grad, x), *(saved if centred else (saved[0], None, None, saved[1])))
    found = [
        call.run("norm_backward", call.form, x, (float(centred),), (*operands, weight))
        if call.wanted[0]
        else None
    ]
    if any(call.wanted[1:]):
        found += call.run(
            "parameter_gradients", (f"across_{call.form[0]}", *call.form[1:]), x, (), operands
        )
    return found


def _batch_norm(call: Call, grad: Tensor) -> Sequence[Any]:
    x, weight, *_ = call.inputs
    return call.run(
        "batch_norm_backward",
        call.form,
        x,
        (),
        (_laid_out_like(grad, x), *call.results[3:], weight),
    )


_KERNELS = {
    "softmax": _softmax,
    "log_softmax": _softmax,
    **{f"{reduction}_of_losses": _cross_entropy for reduction in ("mean", "sum", "none")},
    "layer_norm_saving": _norm,
    "rms_norm_saving": _norm,
    "batch_norm_training_saving": _batch_norm,
}


def gradients(call: Call, upstream: Sequence[Any]) -> list[Any]:
    """One for each input, as far as any is wanted."""
    if call.op in _KERNELS:
        found = _KERNELS[call.op](call, upstream[0])
    elif call.op.endswith(("_backward", "_gradients")):
        raise RuntimeError(
            f"tvm_reduce's {call.op} has no derivative: second derivatives of it are not supported"
        )
    else:
        found = formulas.gradients(call, bind(call.form, call.shape), upstream)
    return [
        each if wanted else None for each, wanted in zip(found[: len(call.inputs)], call.wanted)
    ]
