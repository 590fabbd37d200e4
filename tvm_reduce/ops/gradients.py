"""What gradients are written with. They use only tensors' methods, so PyTorch is not imported."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from .declare import Form, Gradient, Op

Tensor = Any


def widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype.itemsize < 4 else tensor


def ratio(top: Tensor, bottom: Tensor) -> Tensor:
    """0 where `bottom` is, with no division by it that a second derivative would trip over."""
    return (top / bottom.masked_fill(bottom == 0, 1)).masked_fill(bottom == 0, 0)


@dataclass
class Backward:
    """A forward call, as its gradient sees it."""

    op: Op
    form: Form | None
    axis: Any
    option: int
    scalars: tuple[float, ...]
    shape: tuple[int, ...]
    dtype: Any
    saved: Sequence[Tensor]
    statistics: Sequence[Tensor]
    """The results that the op saved."""
    wanted: Sequence[bool]
    run: Callable[..., Any]
    bind: Callable[..., Any]

    @cached_property
    def axes(self) -> tuple[int, ...]:
        return self.bind(self.op, self.form, self.shape, self.axis, self.option).axes

    @cached_property
    def x(self) -> Tensor:
        return widened(self.saved[0])

    @property
    def size(self) -> int:
        """Elements per output."""
        size = 1
        for axis in self.axes:
            size *= self.shape[axis]
        return size

    def per_output(self, tensor: Tensor) -> Tensor:
        """Widened, and in the shape that broadcasts against x."""
        shape = [1 if axis in self.axes else size for axis, size in enumerate(self.shape)]
        return widened(tensor).reshape(shape)

    def count(self, mask: Tensor) -> Tensor:
        return (mask.sum(self.axes, keepdim=True) if self.axes else mask).to(self.x.dtype)

    def along(self, op: Op, tensor: Tensor, *scalars: float) -> Tensor:
        """Another op along the same axes, which its outputs keep."""
        return self.run(op, tensor, self.axes, True, None, scalars, (), Form.ALONG)

    def alike(self, op: Op, x: Tensor, *parameters: Tensor, scalars: tuple[float, ...] = ()) -> Any:
        """Another op with the same axis arguments."""
        return self.run(op, x, self.axis, self.option, None, scalars, parameters, self.form)


def all_inputs(inputs: Sequence[Tensor], _: Sequence[Tensor]) -> Sequence[Tensor]:
    return inputs


def first_two_inputs(inputs: Sequence[Tensor], _: Sequence[Tensor]) -> Sequence[Tensor]:
    return inputs[:2]


def the_results(_: Sequence[Tensor], results: Sequence[Tensor]) -> Sequence[Tensor]:
    return results


def nothing(*_: Sequence[Tensor]) -> Sequence[Tensor]:
    return ()


def from_slopes(
    *slopes: Callable[[Backward], Any],
    uses: tuple[str, ...] = (),
    saves: Callable[..., Sequence[Tensor]] = all_inputs,
) -> Gradient:
    """The gradient of a reduction, given how each result changes with each element of x."""

    def of_inputs(call: Backward, *upstream: Tensor) -> Sequence[Tensor]:
        pairs = zip(slopes, upstream)
        terms = [call.per_output(grad) * slope(call) for slope, grad in pairs if grad is not None]
        return [sum(terms[1:], terms[0]).to(call.dtype).expand(call.shape)]

    return Gradient(of_inputs, saves, uses, is_composed=True)
