"""The operator `tvm_reduce::run`, which stands for every op in a trace.

Exported programs store its arguments, so these keep their meaning.
"""

from collections.abc import Sequence
from functools import cmp_to_key
from typing import Any

import torch
from torch import Tensor

from ..expr.program import Role
from ..ops.declare import Form, Op, op_named
from ..runtime import dispatch
from ..runtime.arrays import dtype_of
from ..runtime.dispatch import Site
from ..runtime.plans import bind, stage_of
from .derivatives import Forward

MOST_PARAMETERS = 6
_FORM_NAMES = {form: form.name.lower() for form in Form}


def _forward(op: str, form: str, axis: Any, option: int, scalars: Any, x: Tensor) -> Forward:
    own = axis if axis is None else axis[0] if len(axis) == 1 else tuple(axis)
    # Older programs have "across_" before the form of an op that now declares that itself.
    known = Form[form.removeprefix("across_").upper()]
    return Forward(op_named(op), known, own, option, tuple(scalars), x.shape, x.dtype)


def _results(op: Op, x: Tensor) -> list[tuple[Role, str]]:
    stage, dtypes = stage_of(op, dtype_of(x))
    return [(each.role, dtype) for each, dtype in zip(stage.results, dtypes)]


def _memory_order(x: Tensor) -> list[int]:
    """As the planner orders a result's axes, but on sizes that may be symbolic."""
    # This imports SymPy, which takes half a second, and which a trace has loaded already.
    from torch.fx.experimental.symbolic_shapes import guard_or_false, guard_or_true

    steps = x.stride()
    real = [
        axis
        for axis in range(x.ndim)
        if guard_or_true(steps[axis] != 0) and guard_or_true(x.shape[axis] > 1)
    ]
    # Where sizes depend on the data, the order of the axes is the best guess.
    is_outer = cmp_to_key(lambda first, second: -guard_or_false(steps[first] > steps[second]))
    ordered = iter(sorted(real, key=is_outer))
    return [next(ordered) if axis in real else axis for axis in range(x.ndim)]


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
    call = _forward(op, form, axis, option, scalars, x)
    own = tuple(
        each if each is None else each.detach() for each in parameters[: len(call.op.arrays) - 1]
    )
    # An operator may not write to its inputs. The op that saves gives their new values instead.
    running = call.op.saving if call.op.updates else call.op
    results = dispatch.run(
        running, x.detach(), call.axis, option, None, call.scalars, own, call.form
    )
    results = results if type(results) is tuple else (results,)
    return [
        each if role is Role.ELEMENT else each.contiguous()
        for each, (role, _) in zip(results, _results(call.op, x))
    ]


@operator.register_fake
def _shapes(
    op: str, form: str, axis: Any, option: int, scalars: Any, x: Tensor, *parameters: Any
) -> list[Tensor]:
    call = _forward(op, form, axis, option, scalars, x)
    shapes = bind(call.op, call.form, x.shape, call.axis, option).shapes
    return [
        torch.empty_permuted(
            x.shape, _memory_order(x), dtype=getattr(torch, dtype), device=x.device
        )
        if role is Role.ELEMENT
        else x.new_empty(() if call.op.totals else shapes[role], dtype=getattr(torch, dtype))
        for role, dtype in _results(call.op, x)
    ]


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.call = call = _forward(*inputs[:6])
    shown, statistics = call.split(output)
    saved = call.to_save(inputs[5 : 5 + len(call.op.arrays)], shown)
    ctx.counts = len(shown), len(saved)
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*output[1:] if statistics else ())
    ctx.save_for_backward(*saved, *statistics)
    ctx.unused = [
        [None] * len(each) if isinstance(each, list) and not each else None for each in inputs[:5]
    ]


def _backward(ctx: Any, upstream: Sequence[Any]) -> tuple[Any, ...]:
    (shown, count), saved, wanted = ctx.counts, ctx.saved_tensors, ctx.needs_input_grad[5:]
    known = (saved[:count], saved[count:], wanted)
    found = ctx.call.gradients(upstream[:shown], *known, _trace_step, not torch.is_grad_enabled())
    return *ctx.unused, *found


operator.register_autograd(_backward, setup_context=_save)


def _trace_step(
    op: Op, x: Tensor, axis: Any, option: Any, _: None, scalars: Any, parameters: Any, form: Any
) -> Any:
    """`dispatch.run`, as the operator."""
    axes = axis if axis is None else list(axis) if isinstance(axis, tuple) else [axis]
    name = _FORM_NAMES[op.form if form is None else form]
    padding = [None] * (MOST_PARAMETERS - len(parameters))
    results = operator(op.name, name, axes, int(option), list(scalars), x, *parameters, *padding)
    return tuple(results) if len(results) > 1 else results[0]


def trace(site: Site) -> Any:
    """Run a call of tensors as the operator. Results that are only saved are left out."""
    results, saved = _trace_step(*site), site.op.saved_results
    if not saved:
        return results
    return results[:-saved] if len(results) > saved + 1 else results[0]
