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
    selection: Mapping[str, Tensor]
    """`where` and `weights`, if the call had them."""
    skips_nan: bool = False

    @cached_property
    def axes(self) -> tuple[int, ...]:
        return self.bind(self.op, self.form, self.shape, self.axis, self.option).axes

    @cached_property
    def unused(self) -> Tensor | None:
        """The elements that have no gradient, and whose weights have none either."""
        flags = [~self.selection["where"]] if "where" in self.selection else []
        if self.skips_nan:
            flags.append(self.saved[0].isnan())
        if "weights" in self.selection:
            flags.append((self.selection["weights"] == 0) & ~self.saved[0].isfinite())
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
        if "weights" in self.selection:
            return self.if_used(self.selection["weights"].to(self.x.dtype))
        return 1 if self.unused is None else ~self.unused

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
            return per_output if self.size else other
        return per_output.masked_fill(self.total_weight == 0, other)

    def per_output(self, tensor: Tensor) -> Tensor:
        """Widened, and in the shape that broadcasts against x."""
        shape = [1 if axis in self.axes else size for axis, size in enumerate(self.shape)]
        return widened(tensor).reshape(shape)

    def count(self, weights: Tensor) -> Tensor:
        own = weights.sum(self.axes, keepdim=True) if self.axes else weights
        return (
            own
            if own.is_floating_point()
            else own.double()
            if self.dtype.itemsize > 4
            else own.float()
        )

    def _selecting(self, op: Op) -> tuple[Op, list[Tensor]]:
        """The variant of `op` that uses the same elements, and its further arrays."""
        given = dict(self.selection)
        if "weights" in given and "weights" not in op.optional:
            given["where"] = self.weight != 0
        names = [name for name in op.optional if name in given]
        return op.given(*names), [given[name] for name in names]

    def along(self, op: Op, tensor: Tensor, *scalars: float) -> Tensor:
        """Another op on the same elements, whose outputs keep the reduced axes."""
        op, arrays = self._selecting(op)
        return self.run(op, tensor, self.axes, True, None, scalars, tuple(arrays), Form.ALONG)

    def alike(self, op: Op, x: Tensor, *parameters: Tensor, scalars: tuple[float, ...] = ()) -> Any:
        """Another op with the same axis arguments."""
        op, arrays = self._selecting(op) if self.selection else (op, [])
        return self.run(
            op, x, self.axis, self.option, None, scalars, (*parameters, *arrays), self.form
        )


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
) -> Gradient:
    """The gradient of a reduction, given how each result changes with each element, and weight."""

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
        if "weights" in call.selection and call.wanted[place := call.op.arrays.index("weights")]:
            each = chained(call, by_weight, upstream).expand(call.shape)
            found[place] = each.sum_to_size(call.selection["weights"].shape)
        return found

    return Gradient(of_inputs, saves, uses, is_composed=True)
