"""Apply the gradient that an op declares."""

from collections.abc import Callable, Sequence
from itertools import chain, repeat
from typing import Any, NamedTuple

from torch import Tensor

from ..ops.declare import Form, Op
from ..ops.gradients import Backward
from ..runtime.plans import bind


class Forward(NamedTuple):
    """A call without its tensors."""

    op: Op
    form: Form | None
    axis: Any
    option: Any
    scalars: tuple[float, ...]
    shape: tuple[int, ...]
    dtype: Any

    def split(self, results: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """The results that the caller gets, and those that are only saved."""
        count = len(results) - self.op.saved_results
        return results[:count], results[count:]

    def to_save(self, inputs: Sequence[Any], shown: Sequence[Tensor]) -> Sequence[Any]:
        """What the op declares, and then the arrays of its variant."""
        op = self.op
        if not op.gradient:
            return ()
        if not op.words:
            return op.gradient.saves(inputs, shown)
        own = inputs[:1] if "weights" in op.words else op.gradient.saves(inputs, shown)
        return *own, *inputs[len(op.declared.arrays) :]

    def gradients(
        self,
        upstream: Sequence[Any],
        saved: Sequence[Any],
        statistics: Sequence[Tensor],
        wanted: Sequence[bool],
        run: Callable[..., Any],
        may_fuse: bool,
    ) -> list[Any]:
        """One for each input."""
        if upstream[0] is None and all(each is None for each in upstream):
            return [None] * len(wanted)
        op, gradient = self.op, self.op.gradient
        if not gradient:
            raise RuntimeError(f"tvm_reduce's {op.name} has no gradient")
        names = op.arrays[len(op.declared.arrays) :] if op.words else ()
        given = dict(zip(names, saved[-len(names) :])) if names else {}
        call = Backward(*self, saved, statistics, wanted, run, bind, given)
        found = gradient.fused(call, *upstream) if may_fuse and gradient.fused else None
        found = found or gradient.of_inputs(call, *upstream)
        return [each if own else None for each, own in zip(chain(found, repeat(None)), wanted)]
