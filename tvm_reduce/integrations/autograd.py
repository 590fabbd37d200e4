"""Calls that PyTorch has to know of: to differentiate them, or to compile them.

One operator, `tvm_reduce::run`, stands for every op in a trace. Other calls go on to `eager`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..calls.arrays import dtype_of, is_traced, plain
from ..calls.forms import Form, bind
from ..calls.prepared import step_for
from ..dtypes import FLOATS
from ..losses import LOSS
from ..maths.declare import Role
from ..planning.pieces import dense_strides, memory_order
from .backward import SAVING, Derivative, saving
from .eager import compute, record

MOST_PARAMETERS = 6


def _form(name: str, axis: Sequence[int] | None, option: int) -> Form:
    own = axis if axis is None else axis[0] if len(axis) == 1 else tuple(axis)
    return name, own, option, type(own)


def _operands(op: str, x: Tensor) -> Any:
    return step_for(
        "cross_entropy" if op.endswith(LOSS) else op, str(x.dtype).removeprefix("torch.")
    ).program


@torch.library.custom_op(
    "tvm_reduce::run",
    mutates_args=(),
    device_types="cpu",
    schema="(str op, str form, int[]? axis, int option, float[] scalars, Tensor x, "
    + ", ".join(f"Tensor? p{i}" for i in range(MOST_PARAMETERS))
    + ") -> Tensor[]",
)
def operator(
    op: str, form: str, axis: Any, option: int, scalars: Any, x: Tensor, *parameters: Any
) -> list[Tensor]:
    program = _operands(op, x)
    own = [
        each if each is None else each.detach() for each in parameters[: len(program.inputs) - 1]
    ]
    with torch.autocast("cpu", enabled=False):
        results = compute(op, _form(form, axis, option), x.detach(), scalars, own)
    results = results if type(results) is tuple else (results,)
    return [
        each if role is Role.ELEMENT else each.contiguous()
        for each, (_, role, _) in zip(results, program.results)
    ]


@operator.register_fake
def _shapes(
    op: str, form: str, axis: Any, option: int, scalars: Any, x: Tensor, *parameters: Any
) -> list[Tensor]:
    shape = bind(_form(form, axis, option), x.shape).result_shape
    shape = () if op.endswith(LOSS) and op != f"none{LOSS}" else shape
    strides = dense_strides(x.shape, memory_order(x, x.stride()))
    return [
        x.new_empty_strided(x.shape, strides, dtype=getattr(torch, dtype))
        if role is Role.ELEMENT
        else x.new_empty(shape, dtype=getattr(torch, dtype))
        for _, role, dtype in _operands(op, x).results
    ]


def _save_for_operator(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    op, form, axis, option, scalars, *tensors = inputs
    ctx.derivative = derivative = Derivative(op, _form(form, axis, option), tensors[0])
    shown, statistics = derivative.split(output)
    saved = derivative.save(tensors[: len(_operands(op, tensors[0]).inputs)], shown)
    ctx.scalars, ctx.counts = tuple(scalars), (len(shown), len(saved))
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*output[1:] if statistics else ())
    ctx.save_for_backward(*saved, *statistics)
    ctx.unused = [
        [None] * len(each) if isinstance(each, list) and not each else None for each in inputs[:5]
    ]


def _operator_backward(ctx: Any, upstream: Sequence[Any]) -> tuple[Any, ...]:
    (shown, count), saved, wanted = ctx.counts, ctx.saved_tensors, ctx.needs_input_grad[5:]
    return *ctx.unused, *ctx.derivative.gradients(
        upstream[:shown], ctx.scalars, saved[:count], saved[count:], wanted, run
    )


operator.register_autograd(_operator_backward, setup_context=_save_for_operator)


def _as_tensor(parameter: Any) -> Tensor:
    array = plain(parameter, "a parameter")
    return torch.from_numpy(array.astype("float64" if dtype_of(array) in FLOATS else "int64"))


def _is_real(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and not is_traced(torch)


def run(
    op: str, form: Form, x: Tensor, scalars: Sequence[float], parameters: Sequence[Any] = ()
) -> Any:
    """`dispatch.run`, for tensors that may need gradients or be traced."""
    parameters = [
        each if each is None or isinstance(each, Tensor) else _as_tensor(each)
        for each in parameters
    ]
    differentiable = torch.is_grad_enabled() and (
        x.requires_grad or any(each is not None and each.requires_grad for each in parameters)
    )
    if differentiable and not x.is_floating_point():
        x = x.double()  # The backward kernels read x and its gradient in one dtype.
    if _is_real(x):
        return (record if differentiable else compute)(op, form, x, scalars, parameters)
    # A trace must come out the same with and without gradients.
    own = saving(op) if differentiable or torch.jit.is_tracing() else op
    name, axis, option, _ = form
    axes = axis if axis is None else list(axis) if isinstance(axis, tuple) else [axis]
    padding = [None] * (MOST_PARAMETERS - len(parameters))
    results = operator(
        own, name, axes, int(option), [float(each) for each in scalars], x, *parameters, *padding
    )[: SAVING.get(op)]
    return tuple(results) if len(results) > 1 else results[0]
