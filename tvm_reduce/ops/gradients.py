"""What gradients are written with. They use only tensors' methods, so PyTorch is not imported."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from operator import or_
from typing import Any

from .declare import WIDENED, Form, Gradient, Op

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
    given: Mapping[str, Tensor]
    """The call's optional arrays, such as `where` and `weights`."""
    skips_nan: bool = False

    @cached_property
    def axes(self) -> tuple[int, ...]:
        return self.bind(self.op, self.form, self.shape, self.axis, self.option).axes

    @cached_property
    def unused(self) -> Tensor | None:
        """The elements that have no gradient, and whose weights have none either."""
        flags = [~self.given["where"]] if "where" in self.given else []
        if self.skips_nan:
            flags.append(self.saved[0].isnan())
        if "weights" in self.given:
            flags.append((self.given["weights"] == 0) & ~self.saved[0].isfinite())
        return reduce(or_, flags) if flags else None

    def if_used(self, tensor: Tensor, other: float = 0) -> Tensor:
        return tensor if self.unused is None else tensor.masked_fill(self.unused, other)

    @cached_property
    def x(self) -> Tensor:
        """In the dtype of the work. What is left out is 1, unless the op skips it as NaN."""
        x = self.saved[0].double() if WIDENED in self.op.words else widened(self.saved[0])
        return self.if_used(x, math.nan if self.skips_nan else 1)

    @cached_property
    def weight(self) -> Any:
        """How much each element counts. It broadcasts against x."""
        if "weights" in self.given:
            return self.if_used(self.given["weights"].to(self.x.dtype))
        return 1 if self.unused is None else ~self.unused

    @property
    def is_empty(self) -> bool:
        """Known to be. In a trace, a size that depends on the data cannot be tested."""
        return any(type(size) is int and not size for size in self.shape)

    @property
    def size(self) -> int:
        """Elements per output."""
        return math.prod([self.shape[axis] for axis in self.axes])

    @cached_property
    def total_weight(self) -> Any:
        return self.size if self.unused is None else self.count(self.weight.expand(self.shape))

    def if_any(self, per_output: Any, other: float) -> Any:
        """With `other` for the outputs that have nothing left."""
        if self.unused is None:
            return other if self.is_empty else per_output
        return per_output.masked_fill(self.total_weight == 0, other)

    def per_output(self, tensor: Tensor) -> Tensor:
        """Widened, and in the shape that broadcasts against x."""
        shape = [1 if axis in self.axes else size for axis, size in enumerate(self.shape)]
        return widened(tensor).reshape(shape)

    def scalar(self, name: str, default: float) -> float:
        return self.scalars[self.op.scalars.index(name)] if name in self.op.scalars else default

    @property
    def temperature(self) -> float:
        return self.scalar("temperature", 1)

    def count(self, weights: Tensor) -> Tensor:
        """Their sum for each output, as a float."""
        own = weights.sum(self.axes, keepdim=True) if self.axes else weights
        if own.is_floating_point():
            return own
        return own.double() if self.dtype.itemsize > 4 else own.float()

    def _variant(self, op: Op) -> tuple[Op, list[Tensor], list[float]]:
        """The one of `op` with the same optional arguments, and their arrays and scalars."""
        given = dict(self.given)
        if "weights" in given and "weights" not in op.optional:
            given["where"] = self.weight != 0
        arrays = [name for name in op.optional if name in given]
        scalars = [name for name in op.optional if name in self.op.scalars]
        values = [self.scalar(name, 0) for name in scalars]
        return op.given(*arrays, *scalars), [given[name] for name in arrays], values

    def along(self, op: Op, tensor: Tensor, *scalars: float) -> Tensor:
        """Another op on the same elements, whose outputs keep the reduced axes."""
        op, arrays, more = self._variant(op)
        return self.run(
            op, tensor, self.axes, True, None, (*scalars, *more), tuple(arrays), Form.ALONG
        )

    def alike(self, op: Op, x: Tensor, *parameters: Tensor, scalars: tuple[float, ...] = ()) -> Any:
        """Another op with the same axis arguments."""
        if self.op.words:
            op, arrays, more = self._variant(op)
            parameters, scalars = (*parameters, *arrays), (*scalars, *more)
        return self.run(op, x, self.axis, self.option, None, scalars, parameters, self.form)


def all_inputs(inputs: Sequence[Tensor], _: Sequence[Tensor]) -> Sequence[Tensor]:
    return inputs


def first_two_inputs(inputs: Sequence[Tensor], _: Sequence[Tensor]) -> Sequence[Tensor]:
    return inputs[:2]


def the_results(_: Sequence[Tensor], results: Sequence[Tensor]) -> Sequence[Tensor]:
    return results


def nothing(*_: Sequence[Tensor]) -> Sequence[Tensor]:
    return ()


Slope = Callable[[Backward], Any]


def from_slopes(
    *slopes: Slope,
    by_weight: Sequence[Slope] = (),
    skips_nan: bool = False,
    uses: tuple[str, ...] = (),
    saves: Callable[..., Sequence[Tensor]] = all_inputs,
    kernel: Op | None = None,
) -> Gradient:
    """The gradient of a reduction, given how each result changes with each element, and weight.

    `kernel` does the same for calls without weights, from x, the gradient and the op's scalars.
    """

    def chained(call: Backward, own: Sequence[Slope], upstream: Sequence[Tensor]) -> Tensor:
        terms = [
            call.per_output(grad) * slope(call)
            for slope, grad in zip(own, upstream)
            if grad is not None
        ]
        return call.if_used(sum(terms[1:], terms[0]))

    def of_inputs(call: Backward, *upstream: Tensor) -> Sequence[Tensor]:
        call = replace(call, skips_nan=True) if skips_nan else call
        found = [None] * len(call.op.arrays)
        if call.wanted[0]:
            found[0] = chained(call, slopes, upstream).to(call.dtype).expand(call.shape)
        if "weights" in call.given and call.wanted[place := call.op.arrays.index("weights")]:
            each = chained(call, by_weight, upstream).expand(call.shape)
            found[place] = each.sum_to_size(call.given["weights"].shape)
        return found

    if kernel is None:
        return Gradient(of_inputs, saves, uses)

    def fused(call: Backward, grad: Tensor) -> Sequence[Tensor] | None:
        if "weights" in call.given:
            return None
        return [
            call.alike(kernel, call.saved[0], grad, scalars=call.scalars[: len(kernel.scalars)])
        ]

    return Gradient(of_inputs, saves, uses, fused, (kernel.name,))
