"""Eager calls that need gradients. `autograd.Function` is three times as quick as an operator."""

from typing import Any

import torch

from ..ops.declare import Op
from ..runtime.dispatch import run
from .derivatives import Forward


def _has_data(grad: Any) -> bool:
    """One that `vmap` has batched, or that only stands for zeros, has none for a kernel."""
    return type(grad) is torch.Tensor and torch._C._has_storage(grad) and not grad._is_zerotensor()


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Forward, *inputs: Any) -> Any:
        op, form, axis, option, scalars, _, _ = call
        results = run(op, inputs[0], axis, option, None, scalars, inputs[1:], form)
        shown, statistics = call.split(results if type(results) is tuple else (results,))
        # Nothing else can reach the statistics, so autograd need not watch them.
        ctx.call = (call, statistics)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*call.to_save(inputs, shown))
        if len(shown) == 1:
            return shown[0]
        ctx.mark_non_differentiable(*shown[1:] if statistics else ())
        return shown

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        (call, statistics), wanted = ctx.call, ctx.needs_input_grad[1:]
        may_fuse = not torch.is_grad_enabled() and _has_data(upstream[0])
        return None, *call.gradients(upstream, ctx.saved_tensors, statistics, wanted, run, may_fuse)


# Skips the search for `torch.func`'s wrappers, which takes as long as a small kernel.
_apply_directly = super(torch.autograd.Function, _Eager).apply


def record(
    op: Op, x: Any, axis: Any, option: Any, _: None, scalars: Any, parameters: Any, form: Any
) -> Any:
    """`run`, for an op that saves what its gradient needs, on tensors."""
    numbers = scalars and op.checked(scalars)
    apply = _Eager.apply if torch._C._are_functorch_transforms_active() else _apply_directly
    return apply(Forward(op, form, axis, option, numbers, x.shape, x.dtype), x, *parameters)
