"""Calls that PyTorch has to know of: to differentiate them, or to compile them.

One operator, `tvm_reduce::run`, stands for every op. Eager calls use the same forward and
backward functions through `autograd.Function`, which takes a third of the time to enter.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..calls import dispatch
from ..calls.arrays import dtype_of, plain
from ..calls.forms import Form, bind
from ..calls.prepared import step_for
from ..dtypes import FLOATS
from ..losses import cross_entropy
from ..maths.declare import Role
from ..planning.pieces import dense_strides, memory_order
from .backward import SAVING, Call, gradients

MOST_PARAMETERS = 6
_LOSS = "_of_losses"
_is_compiling, _is_tracing = torch.compiler.is_compiling, torch._C._is_tracing


def _unrecorded(
    op: str, form: Form, x: Tensor, scalars: Sequence[float], parameters: Sequence[Any] = ()
) -> Any:
    own = (int(scalars[0]),) if op == "cross_entropy_backward" else tuple(scalars)
    return dispatch.run(op, form, x, own, None, parameters)


def _compute(
    op: str, form: Form, x: Tensor, scalars: Sequence[float], parameters: Sequence[Any]
) -> Sequence[Tensor]:
    if op.endswith(_LOSS):
        options = {
            "axis": form[1],
            "ignore_index": int(scalars[0]),
            "reduction": op.removesuffix(_LOSS),
        }
        return [cross_entropy(x, parameters[0], **options)]
    results = _unrecorded(op, form, x, scalars, parameters)
    return results if type(results) is tuple else [results]


def _form(name: str, axis: Sequence[int] | None, option: int) -> Form:
    own = axis if axis is None else axis[0] if len(axis) == 1 else tuple(axis)
    return name, own, option, type(own)


def _operands(op: str, x: Tensor) -> Any:
    return step_for(
        "cross_entropy" if op.endswith(_LOSS) else op, str(x.dtype).removeprefix("torch.")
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
        results = _compute(op, _form(form, axis, option), x.detach(), scalars, own)
    return [
        each if role is Role.ELEMENT else each.contiguous()
        for each, (_, role, _) in zip(results, program.results)
    ]


@operator.register_fake
def _shapes(
    op: str, form: str, axis: Any, option: int, scalars: Any, x: Tensor, *parameters: Any
) -> list[Tensor]:
    shape = bind(_form(form, axis, option), x.shape).result_shape
    shape = () if op.endswith(_LOSS) and op != f"none{_LOSS}" else shape
    strides = dense_strides(x.shape, memory_order(x, x.stride()))
    return [
        x.new_empty_strided(x.shape, strides, dtype=getattr(torch, dtype))
        if role is Role.ELEMENT
        else x.new_empty(shape, dtype=getattr(torch, dtype))
        for _, role, dtype in _operands(op, x).results
    ]


def _save(
    ctx: Any,
    op: str,
    form: Form,
    scalars: Sequence[float],
    inputs: Sequence[Any],
    results: Sequence[Tensor],
) -> None:
    ctx.call, ctx.count = (op, form, tuple(scalars)), len(inputs)
    ctx.shape, ctx.dtype = inputs[0].shape, inputs[0].dtype
    ctx.set_materialize_grads(False)
    # Whatever is saved may no longer be changed in place, so save only what backward reads.
    if op.endswith("_saving"):
        ctx.mark_non_differentiable(*results[1:])
        inputs, results = (*inputs[:2], *[None] * (len(inputs) - 2)), (None, *results[1:])
    elif op in ("softmax", "log_softmax"):
        inputs = (None,)
    else:
        results = ()
        if op in ("sum", "mean"):
            inputs = (None,)
        elif op == "batch_norm":  # A training call may move the running statistics meanwhile.
            inputs = (*inputs[:3], *(each.clone() for each in inputs[3:]))
    ctx.save_for_backward(*inputs, *results)


def _backward(
    ctx: Any, upstream: Sequence[Any], wanted: Sequence[bool], through: Callable[..., Any]
) -> list[Any]:
    if all(each is None for each in upstream):
        return [None] * ctx.count
    saved, (op, form, scalars) = ctx.saved_tensors, ctx.call
    call = Call(
        op,
        form,
        scalars,
        ctx.shape,
        ctx.dtype,
        saved[: ctx.count],
        saved[ctx.count :],
        wanted,
        through,
    )
    found = gradients(call, upstream)
    return [*found, *[None] * (ctx.count - len(found))]


def _save_for_operator(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    op, form, axis, option, scalars, *tensors = inputs
    _save(
        ctx,
        op,
        _form(form, axis, option),
        scalars,
        tensors[: len(_operands(op, tensors[0]).inputs)],
        output,
    )
    ctx.unused = [
        [None] * len(each) if isinstance(each, list) and not each else None for each in inputs[:5]
    ]


def _operator_backward(ctx: Any, upstream: Sequence[Any]) -> tuple[Any, ...]:
    found = _backward(ctx, upstream, ctx.needs_input_grad[5:], run)
    return *ctx.unused, *found, *[None] * (1 + MOST_PARAMETERS - len(found))


operator.register_autograd(_operator_backward, setup_context=_save_for_operator)


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: str, form: Form, scalars: Sequence[float], *inputs: Any) -> Any:
        results = _compute(op, form, inputs[0], scalars, inputs[1:])
        _save(ctx, op, form, scalars, inputs, results)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        through = run if torch.is_grad_enabled() else _unrecorded
        return None, None, None, *_backward(ctx, upstream, ctx.needs_input_grad[3:], through)


def _as_tensor(parameter: Any) -> Tensor:
    array = plain(parameter, "a parameter")
    return torch.from_numpy(array.astype("float64" if dtype_of(array) in FLOATS else "int64"))


def _is_real(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and not (_is_compiling() or _is_tracing())


def run(
    op: str, form: Form, x: Tensor, scalars: Sequence[float], parameters: Sequence[Any] = ()
) -> Any:
    """`dispatch.run`, for tensors that may need gradients or be traced."""
    parameters = [
        each if each is None or isinstance(each, Tensor) else _as_tensor(each)
        for each in parameters
    ]
    shown = None
    differentiable = torch.is_grad_enabled() and (
        x.requires_grad or any(each is not None and each.requires_grad for each in parameters)
    )
    if differentiable and not x.is_floating_point():
        x = x.double()  # The backward kernels read x and its gradient in one dtype.
    # A trace must come out the same with and without gradients.
    if op in SAVING and (differentiable or torch.jit.is_tracing()):
        op, shown = f"{op}_saving", SAVING[op]
    if not _is_real(x):
        name, axis, option, _ = form
        axes = axis if axis is None else list(axis) if isinstance(axis, tuple) else [axis]
        padding = [None] * (MOST_PARAMETERS - len(parameters))
        results = operator(
            op, name, axes, int(option), [float(each) for each in scalars], x, *parameters, *padding
        )
    elif differentiable:
        results = _Eager.apply(op, form, scalars, x, *parameters)
    else:
        results = _compute(op, form, x, scalars, parameters)
    results = results[:shown]
    return results if len(results) > 1 else results[0]
