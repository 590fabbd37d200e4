"""Eager calls that need gradients. `autograd.Function` is three times as quick as an operator."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..calls import dispatch
from ..calls.arrays import Layout
from ..calls.forms import Form
from ..calls.repeats import Repeat
from ..calls.tensors import is_watched
from ..losses import LOSS, cross_entropy
from .backward import KERNEL_RULES, Derivative, saving


def compute(
    op: str, form: Form, x: Tensor, scalars: Sequence[float], parameters: Sequence[Any] = ()
) -> Any:
    """`dispatch.run`, for the ops and scalars that autograd passes around."""
    if op.endswith(LOSS):
        reduction, ignored = op.removesuffix(LOSS), int(scalars[0])
        return cross_entropy(
            x, parameters[0], axis=form[1], ignore_index=ignored, reduction=reduction
        )
    own = (int(scalars[0]),) if op == "cross_entropy_backward" else tuple(scalars)
    return dispatch.run(op, form, x, own, None, parameters)


class _Once(Derivative):
    """A derivative, and what runs the ops of its two passes."""

    forward: Callable[..., Any] = staticmethod(compute)

    def backward(self, grad: Any, saved: Sequence[Any]) -> Callable[..., Any]:
        return compute


class _Repeated(_Once):
    """Is kept for one layout of the inputs, so that its ops need no lookup."""

    def __init__(self, op: str, form: Form, x: Tensor) -> None:
        super().__init__(op, form, x)
        self.forward = dispatch.repeater()
        self._backward: dict[Layout, Callable[..., Any]] = {}

    def backward(self, grad: Any, saved: Sequence[Any]) -> Callable[..., Any]:
        # Hooks, or an assignment to `data`, may have changed the saved tensors' layouts.
        key = self.op in KERNEL_RULES and not is_watched() and dispatch.layouts_of(grad, *saved)
        if not key:
            return compute
        return self._backward.get(key) or self._backward.setdefault(key, dispatch.repeater())


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: _Once, scalars: Sequence[float], *inputs: Any) -> Any:
        results = step.forward(step.op, step.form, inputs[0], scalars, inputs[1:])
        shown, statistics = step.split(results if type(results) is tuple else (results,))
        # Nothing else can reach the statistics, so autograd need not watch them.
        ctx.call = (step, scalars, statistics)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*step.save(inputs, shown))
        if len(shown) == 1:
            return shown[0]
        ctx.mark_non_differentiable(*shown[1:] if statistics else ())
        return shown

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        (step, scalars, statistics), saved = ctx.call, ctx.saved_tensors
        wanted, run = ctx.needs_input_grad[2:], step.backward(upstream[0], saved)
        return None, None, *step.gradients(upstream, scalars, saved, statistics, wanted, run)


def record(
    op: str, form: Form, x: Tensor, scalars: Sequence[float], parameters: Sequence[Any]
) -> Any:
    return _Eager.apply(_Once(saving(op), form, x), scalars, x, *parameters)


def repeat_of(op: str, form: Form, x: Tensor, parameters: Sequence[Any]) -> Repeat | None:
    """`record`, for any plain tensors of these layouts. None if they need converting first."""
    if not x.is_floating_point() or not all(isinstance(p, Tensor | None) for p in parameters):
        return None
    step = _Repeated(saving(op), form, x)
    # Skips the search for `torch.func`'s wrappers, which takes as long as a small kernel.
    direct = super(torch.autograd.Function, _Eager).apply

    def call(x: Tensor, parameters: Sequence[Any], scalars: Sequence[float], _: None) -> Any:
        apply = _Eager.apply if torch._C._are_functorch_transforms_active() else direct
        return apply(step, scalars, x, *parameters)

    return call
