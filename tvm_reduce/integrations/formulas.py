"""Gradients that are composed of PyTorch's ops and ours, so they can be differentiated again."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..calls.forms import Binding
from ..maths.declare import Role

if TYPE_CHECKING:
    from .backward import Call


def _wide(tensor: Any, shape: Sequence[int] | None = None) -> Any:
    if tensor is None:
        return None
    tensor = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
    return tensor if shape is None else tensor.reshape(shape)


def _ratio(top: Tensor, bottom: Tensor) -> Tensor:
    """0 where `bottom` is, with no division by it that a second derivative would trip over."""
    return torch.where(bottom == 0, 0, top / torch.where(bottom == 0, 1, bottom))


class _Slopes:
    """How each result changes with each element of x."""

    def __init__(self, call: Call, binding: Binding) -> None:
        self.call, self.binding, self.x = call, binding, _wide(call.saved[0])
        self.size = math.prod(call.shape[axis] for axis in binding.axes)

    def reduced(self, op: str, of: Tensor, *scalars: float) -> Tensor:
        return self.call.run(op, ("along", self.binding.axes, True, tuple), of, scalars)

    def count(self, mask: Tensor) -> Tensor:
        return self.reduced("sum", mask).to(self.x.dtype)

    def of(self, op: str) -> Any:
        x, skips = self.x, op.startswith("nan")
        name = op.removeprefix("nan")
        size: Any = self.count(~x.isnan()) if skips else self.size
        if name in ("sum", "mean"):
            slope = 1 if name == "sum" else 1 / (size.clamp(min=1) if skips else max(1, size))
        elif name in ("max", "min"):
            slope = self.share_of_ties(x, self.reduced(op, x.detach()) if x.numel() else x)
        elif name in ("var", "std", "var_sum"):
            slope = self.of_spread(op, size)
        elif name == "logsumexp":
            masked = self.reduced("max", x.detach()) == -math.inf if x.numel() else x == 0
            weights = self.call.run(
                "softmax", ("along", self.binding.axes, False, tuple), torch.where(masked, 0, x), ()
            )
            slope = torch.where(masked, 0, weights)
        elif name == "prod":
            slope = self.product_of_others()
        else:
            slope = self.of_norm(op, self.call.scalars[0])
        return torch.where(x.isnan(), 0, slope) if skips else slope

    def of_spread(self, op: str, size: Any) -> Tensor:
        skips, half = op.startswith("nan"), self.x / 2  # Halved, no deviation overflows.
        for _ in range(2):  # Twice, as the mean is rounded and x may be far from zero.
            half = half - self.reduced("nan" * skips + "mean", half)
        half = torch.where(self.x.isnan(), 0, half) if skips else half
        freedom = half.new_ones(()) * (1 if op == "var_sum" else size - self.call.scalars[0])
        if op.endswith("std"):
            return _ratio(half, self.reduced(op, self.x, *self.call.scalars)) / freedom * 2
        return half / freedom * 4

    def share_of_ties(self, x: Tensor, extreme: Tensor) -> Tensor:
        tied = (x == extreme) | (x.isnan() & extreme.isnan())
        return tied / self.count(tied)

    def product_of_others(self) -> Tensor:
        """Without dividing, as elements may be zero."""
        axes = self.binding.axes
        last = tuple(range(self.x.ndim - len(axes), self.x.ndim))
        moved = self.x.movedim(axes, last).double()
        rows = moved.reshape(*moved.shape[: moved.ndim - len(axes)], self.size)

        def before(values: Tensor) -> Tensor:
            return torch.cat([torch.ones_like(values[..., :1]), values[..., :-1]], -1).cumprod(-1)

        return (
            (before(rows) * before(rows.flip(-1)).flip(-1)).reshape(moved.shape).movedim(last, axes)
        )

    def of_norm(self, op: str, p: float) -> Tensor:
        x = self.x
        if p == 0 or not x.numel():
            return torch.zeros_like(x)
        if p == 1:
            return x.sign()
        norm = self.reduced(op, x, p)
        if math.isinf(p):
            return x.sign() * self.share_of_ties(x.abs(), norm)
        # The kernel gives x / norm even where the norm itself overflows.
        ratio = self.reduced(op.replace("norm", "normalize"), x, p, math.ulp(0))
        ratio = torch.where(norm == 0, 0, ratio)
        if p == 2:
            return ratio
        return ratio.sign() * torch.where(ratio == 0, 1, ratio).abs() ** (p - 1)


def _normalize(slopes: _Slopes, grad: Tensor) -> Sequence[Any]:
    op, (p, eps) = slopes.call.op.replace("normalize", "norm"), slopes.call.scalars
    norm = slopes.reduced(op, slopes.x, p)
    divisor = norm.clamp(min=eps)
    along = slopes.reduced("sum", grad * (slopes.x / divisor)) * (norm >= eps)
    found = (grad - along * slopes.of_norm(op, p)) / divisor
    largest = torch.finfo(slopes.call.dtype).max  # At a zero norm, 1 / eps may not fit.
    return [torch.where(norm < eps, found.clamp(-largest, largest), found)]


def _per_channel(slopes: _Slopes, grad: Tensor) -> Sequence[Any]:
    """`affine_channel`, and `batch_norm` on running statistics."""
    view, wanted = slopes.binding.view_of(Role.OUTPUT), slopes.call.wanted
    weight, _, *running = (_wide(each, view) for each in slopes.call.saved[1:])
    if any(wanted[3:5]):
        raise RuntimeError("batch_norm has no gradient for its running statistics")
    factor: Any = (running[1] + slopes.call.scalars[0]).rsqrt() if running else 1
    found: Sequence[Callable[[], Tensor]] = (
        lambda: grad * (factor * (1 if weight is None else weight)),
        lambda: (
            slopes.reduced("sum", grad * (slopes.x - running[0] if running else slopes.x)) * factor
        ).flatten(),
        lambda: slopes.reduced("sum", grad).flatten(),
    )
    return [find() if own else None for find, own in zip(found, wanted)]


_PARTS = {
    "minmax": ("min", "max"),
    "mean_var": ("mean", "var"),
    "batch_norm_stats": ("mean", "var_sum"),
}


def gradients(call: Call, binding: Binding, upstream: Sequence[Any]) -> Sequence[Any]:
    slopes = _Slopes(call, binding)
    if call.op.startswith("normalize"):
        return _normalize(slopes, _wide(upstream[0]))
    if call.op in ("affine_channel", "batch_norm"):
        return _per_channel(slopes, _wide(upstream[0]))
    terms = [
        _wide(grad, binding.view_of(Role.OUTPUT)) * slopes.of(part)
        for part, grad in zip(_PARTS.get(call.op, (call.op,)), upstream)
        if grad is not None
    ]
    return [sum(terms[1:], terms[0]).to(call.dtype).expand(call.shape)]
