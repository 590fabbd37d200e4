"""Calls that PyTorch has to know of: to differentiate them, or to compile them.

One operator, `tvm_reduce::run`, stands for every op. Eager calls use the same forward and
backward functions through `autograd.Function`, which takes a third of the time to enter.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..calls import dispatch
from ..calls.arrays import Layout, dtype_of, plain
from ..calls.forms import Form, bind
from ..calls.prepared import step_for
from ..calls.repeats import Repeat
from ..calls.tensors import is_watched
from ..dtypes import FLOATS
from ..losses import cross_entropy
from ..maths.declare import Role
from ..planning.pieces import dense_strides, memory_order
from .backward import KERNEL_RULES, SAVING, Derivative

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
) -> Any:
    if op.endswith(_LOSS):
        options = {
            "axis": form[1],
            "ignore_index": int(scalars[0]),
            "reduction": op.removesuffix(_LOSS),
        }
        return cross_entropy(x, parameters[0], **options)
    return _unrecorded(op, form, x, scalars, parameters)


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
    shape = () if op.endswith(_LOSS) and op != f"none{_LOSS}" else shape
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


class _Repeated(Derivative):
    """A derivative that is kept for one layout of the inputs, with the calls that it makes."""

    def __init__(self, op: str, form: Form, x: Tensor) -> None:
        super().__init__(op, form, x)
        self.forward = dispatch.repeater()
        self._backward: dict[Layout, Callable[..., Any]] = {}

    def backward(self, grad: Any, saved: Sequence[Any]) -> Callable[..., Any]:
        # Hooks, or an assignment to `data`, may have changed the saved tensors' layouts.
        key = self.op in KERNEL_RULES and not is_watched() and dispatch.layouts_of(grad, *saved)
        if not key:
            return _unrecorded
        return self._backward.get(key) or self._backward.setdefault(key, dispatch.repeater())


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, derivative: Derivative, scalars: Sequence[float], *inputs: Any) -> Any:
        through = derivative.forward if type(derivative) is _Repeated else _compute
        results = through(derivative.op, derivative.form, inputs[0], scalars, inputs[1:])
        shown, statistics = derivative.split(results if type(results) is tuple else (results,))
        # Nothing else can reach the statistics, so autograd need not watch them.
        ctx.call = (derivative, scalars, statistics)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*derivative.save(inputs, shown))
        if len(shown) == 1:
            return shown[0]
        ctx.mark_non_differentiable(*shown[1:] if statistics else ())
        return shown

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        (derivative, scalars, statistics), saved = ctx.call, ctx.saved_tensors
        if torch.is_grad_enabled():
            through = run
        elif type(derivative) is _Repeated:
            through = derivative.backward(upstream[0], saved)
        else:
            through = _unrecorded
        wanted = ctx.needs_input_grad[2:]
        found = derivative.gradients(upstream, scalars, saved, statistics, wanted, through)
        return None, None, *found


_apply_to_plain_tensors = super(torch.autograd.Function, _Eager).apply
"""Skips the search for `torch.func`'s wrappers, which takes as long as a small kernel."""


def _saving(op: str) -> str:
    return f"{op}_saving" if op in SAVING else op


def repeat_of(op: str, form: Form, x: Tensor, parameters: Sequence[Any]) -> Repeat | None:
    """`run`, for any tensors of these layouts that need gradients. None if they need converting."""
    if not x.is_floating_point() or not all(isinstance(p, Tensor | None) for p in parameters):
        return None
    derivative = _Repeated(_saving(op), form, x)
    return lambda x, parameters, scalars, _: _apply_to_plain_tensors(
        derivative, scalars, x, *parameters
    )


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
    differentiable = torch.is_grad_enabled() and (
        x.requires_grad or any(each is not None and each.requires_grad for each in parameters)
    )
    if differentiable and not x.is_floating_point():
        x = x.double()  # The backward kernels read x and its gradient in one dtype.
    # A trace must come out the same with and without gradients.
    own = _saving(op) if differentiable or torch.jit.is_tracing() else op
    if _is_real(x):
        if differentiable:
            return _Eager.apply(Derivative(own, form, x), scalars, x, *parameters)
        return _compute(op, form, x, scalars, parameters)
    name, axis, option, _ = form
    axes = axis if axis is None else list(axis) if isinstance(axis, tuple) else [axis]
    padding = [None] * (MOST_PARAMETERS - len(parameters))
    results = operator(
        own, name, axes, int(option), [float(each) for each in scalars], x, *parameters, *padding
    )[: SAVING.get(op)]
    return tuple(results) if len(results) > 1 else results[0]
