"""A call that has been checked and laid out once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ..dtypes import FLOATS, INTEGERS, ITEMSIZE, numpy_dtype, real_type
from ..maths.declare import OPS, Role
from ..maths.program import Operand
from ..planning.pieces import PIECE_BYTES, Array, Job, dense_strides, memory_order, plan_or_none
from ..planning.planner import Step
from ..planning.plans import Plan
from ..runtime.settings import current
from .arrays import KINDS, dtype_of, view_of
from .empty import results_of_nothing
from .forms import Form, bind

_WITHOUT_NAN = {"sum": "exact_sum", "nansum": "exact_sum"} | {
    f"nan{name}": name for name in ("mean", "var", "std", "max", "min")
}
_ONES = ("weight", "scale", "running_var")


def step_for(op: str, dtype: str) -> Step:
    return Step(op if dtype in FLOATS else _WITHOUT_NAN.get(op, op), dtype, "whole")


def phantom(shape: Sequence[int], strides: Sequence[int] | None, dtype: str) -> Array:
    """An array with a layout, C order by default, and no memory behind it."""
    in_bytes = [
        stride * ITEMSIZE[dtype] for stride in strides or dense_strides(shape, range(len(shape)))
    ]
    return as_strided(np.empty(1, f"i{ITEMSIZE[dtype]}"), shape, in_bytes).view(numpy_dtype(dtype))


class Prepared:
    def __init__(self, op: str, form: Form, x: Any, parameters: Sequence[Any]) -> None:
        self.kind, view = KINDS[type(x)], view_of(x)
        self.op, self.step = op, step_for(op, dtype_of(x))
        self.binding = bind(form, view.shape)
        self.operands = self.step.program.inputs[1:]
        self.defaults = [
            self._default(operand, given) for operand, given in zip(self.operands, parameters)
        ]
        if op.startswith("batch_norm_training") and 0 < view.size == self.binding.result_shape[0]:
            raise ValueError("x must have more than one value per channel in training")
        self.templates = [
            self._template(view, role, dtype) for _, role, dtype in self.step.program.results
        ]
        self.allocators = [self.kind.allocator(each) for each in self.templates]

    def _default(self, operand: Operand, given: Any) -> Array | None:
        """Check a parameter, or make the constant that stands in for one that was left out."""
        name, role, dtype = operand
        if given is None:
            spread = np.broadcast_to(np.array(name in _ONES, dtype), self.binding.shape_of(role))
            return spread.copy() if spread.nbytes <= PIECE_BYTES // 2 else spread
        self.binding.check(name, role, given.shape)
        if dtype == "int64" and role is Role.OUTPUT and dtype_of(given) not in INTEGERS[1:]:
            raise TypeError(f"{name} must hold integer class indices, not {dtype_of(given)}")
        return None

    def _template(self, x: Array, role: Role, dtype: str) -> Array:
        """The layout of a result: dense, in x's memory order."""
        if role is Role.ELEMENT:
            return phantom(x.shape, dense_strides(x.shape, memory_order(x)), dtype)
        shape, order = self.binding.view_of(role), memory_order(x.reshape(self.binding.shape))
        return phantom(shape, dense_strides(shape, order), dtype).reshape(
            self.binding.result_shape, copy=False
        )

    def inputs(self, x: Any, parameters: Sequence[Any]) -> list[Array]:
        return [
            view_of(x),
            *(
                view_of(each) if own is None else own
                for each, own in zip(parameters, self.defaults)
            ),
        ]

    def job(
        self,
        x: Any,
        parameters: Sequence[Any],
        results: Sequence[Array],
        scalars: Sequence[float] = (),
    ) -> Job:
        program, binding = self.step.program, self.binding
        arrays = {
            name: array.reshape(binding.view_of(role), copy=False)
            for (name, role, _), array in zip(
                program.arrays, (*self.inputs(x, parameters), *results)
            )
        }
        named = {each.name: value for each, value in zip(program.scalars, scalars)}
        return Job.whole(self.step, arrays, binding.axes, named)

    def plan(self, x: Any, parameters: Sequence[Any], out: Array | None = None) -> Plan | None:
        """None if the arrays cannot be used as they lie."""
        job = self.job(x, parameters, self.templates if out is None else [out, *self.templates[1:]])
        problem = job.problem(may_stream=out is not None) if job.lead.size else None
        return problem and plan_or_none(problem, current())

    def fill(
        self,
        x: Any,
        parameters: Sequence[Any],
        results: Sequence[Any],
        scalars: tuple[float, ...],
    ) -> None:
        """The way that works for any arrays."""
        results = [view_of(result) for result in results]
        job = self.job(x, parameters, results, scalars)
        if job.lead.size:
            job.run()
        elif OPS[self.step.op].for_training:
            for result in results:
                result[...] = 0
        elif not job.size and not self.step.program.maps:
            for result, value in zip(results, results_of_nothing(self.step.op, scalars)):
                result[...] = value

    def accept(self, out: Array) -> None:
        wanted = self.templates[0]
        if out.shape != wanted.shape:
            raise ValueError(f"out must have shape {wanted.shape}, not {out.shape}")
        is_index = self.step.program.indexed and wanted.dtype.name not in FLOATS
        if out.dtype.name in FLOATS and not is_index:
            if out.dtype.name != wanted.dtype.name:  # The work is as wide as either, as in NumPy.
                widest = max(real_type(self.step.dtype), real_type(out.dtype.name))
                self.step = step_for(self.op, widest)
        elif not np.can_cast(wanted.dtype, out.dtype, "equiv" if is_index else "same_kind"):
            raise TypeError(f"out has dtype {out.dtype}, which cannot hold a {wanted.dtype} result")
