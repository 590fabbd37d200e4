"""The gradient of each op. The heavy ones are kernels; the rest are composed in `formulas`."""

from collections.abc import Callable, Sequence
from itertools import chain, repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..calls.forms import Form, bind
from ..losses import LOSS
from . import formulas

SAVING = {"layer_norm": 1, "rms_norm": 1, "batch_norm_training": 3}
"""Ops with a variant that also gives statistics for backward, and their own results' count."""


def saving(op: str) -> str:
    return f"{op}_saving" if op in SAVING else op


class Call(NamedTuple):
    """A forward call, as backward sees it."""

    op: str
    form: Form
    shape: tuple[int, ...]
    dtype: torch.dtype
    scalars: tuple[float, ...]
    saved: Sequence[Any]
    statistics: Sequence[Tensor]
    wanted: Sequence[bool]
    run: Callable[..., Any]


class Rule(NamedTuple):
    """Whatever is saved may no longer be changed in place, so each saves only what it reads."""

    save: Callable[[Sequence[Any], Sequence[Tensor]], Sequence[Any]]  # of inputs and results
    gradients: Callable[..., Sequence[Any]]  # of the call, and each result's gradient


def _laid_out_like(grad: Tensor, x: Tensor) -> Tensor:
    """Kernels want both arrays in one order, and the gradient of a sum comes broadcast."""
    return grad if grad.stride() == x.stride() else torch.empty_like(x).copy_(grad)


def _softmax(call: Call, grad: Tensor) -> Sequence[Any]:
    (y,) = call.saved
    return [call.run(f"{call.op}_backward", call.form, y, (), (_laid_out_like(grad, y),))]


def _cross_entropy(call: Call, grad: Tensor) -> Sequence[Any]:
    x, target = call.saved
    grad = grad.to(torch.promote_types(grad.dtype, torch.float32))
    if call.op.startswith("mean"):
        grad = grad / (target.long() != int(call.scalars[0])).count_nonzero()
    parameters = (target, grad.expand(target.shape))
    return [call.run("cross_entropy_backward", call.form, x, call.scalars, parameters)]


def _norm(call: Call, grad: Tensor) -> Sequence[Any]:
    (x, weight), statistics = call.saved, call.statistics
    form, wanted, run = call.form, call.wanted, call.run
    centred = call.op == "layer_norm_saving"
    if not centred:
        statistics = (statistics[0], None, None, statistics[1])
    operands = (_laid_out_like(grad, x), *statistics)
    found = [
        run("norm_backward", form, x, (float(centred),), (*operands, weight)) if wanted[0] else None
    ]
    if any(wanted[1:]):
        found += run("parameter_gradients", (f"across_{form[0]}", *form[1:]), x, (), operands)
    return found


def _batch_norm(call: Call, grad: Tensor, *_: Any) -> Sequence[Any]:
    x, weight = call.saved
    parameters = (_laid_out_like(grad, x), *call.statistics, weight)
    return call.run("batch_norm_backward", call.form, x, (), parameters)


def _composed(call: Call, *upstream: Any) -> Sequence[Any]:
    if call.op.endswith(("_backward", "_gradients")):
        raise RuntimeError(
            f"tvm_reduce's {call.op} has no derivative: second derivatives of it are not supported"
        )
    return formulas.gradients(call, bind(call.form, call.shape), upstream)


def _first_two(inputs: Sequence[Any], _: Sequence[Tensor]) -> Sequence[Any]:
    return inputs[:2]


def _with_running_copied(inputs: Sequence[Any], _: Sequence[Tensor]) -> Sequence[Any]:
    """A training call may move the running statistics before backward reads them."""
    return *inputs[:3], *(each.clone() for each in inputs[3:])


KERNEL_RULES = {
    **dict.fromkeys(("softmax", "log_softmax"), Rule(lambda _, results: results, _softmax)),
    **{how + LOSS: Rule(_first_two, _cross_entropy) for how in ("mean", "sum", "none")},
    "layer_norm_saving": Rule(_first_two, _norm),
    "rms_norm_saving": Rule(_first_two, _norm),
    "batch_norm_training_saving": Rule(_first_two, _batch_norm),
}
"""These run each op at most once, on layouts that follow from those of their arguments."""
_RULES = KERNEL_RULES | {
    **dict.fromkeys(("sum", "mean"), Rule(lambda *_: (None,), _composed)),
    "batch_norm": Rule(_with_running_copied, _composed),
}
_ANY_OTHER = Rule(lambda inputs, _: inputs, _composed)


class Derivative:
    """How to differentiate one op on an x of one shape."""

    def __init__(self, op: str, form: Form, x: Tensor) -> None:
        self.op, self.form = op, form
        self._known = (op, form, x.shape, x.dtype)
        self.save, self._gradients = _RULES.get(op, _ANY_OTHER)
        self.own_results = SAVING[op.removesuffix("_saving")] if op.endswith("_saving") else 0

    def split(self, results: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """The results that the caller gets, and the statistics."""
        count = self.own_results or len(results)
        return results[:count], results[count:]

    def gradients(self, upstream: Sequence[Any], *rest_of_call: Any) -> list[Any]:
        """One for each input."""
        call = Call._make(self._known + rest_of_call)
        if upstream[0] is None and all(each is None for each in upstream):
            return [None] * len(call.wanted)
        found = chain(self._gradients(call, *upstream), repeat(None))
        return [each if wanted else None for each, wanted in zip(found, call.wanted)]
