"""A call that has been checked and laid out once, and can be repeated on arrays of that layout."""

import operator
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided

from ..dtypes import FLOATS, INTEGERS, ITEMSIZE, numpy_dtype
from ..maths.declare import OPS, Role
from ..maths.program import Operand
from ..planning.pieces import PIECE_BYTES, Array, Job, dense_strides, memory_order, plan_or_none
from ..planning.planner import Step
from ..planning.plans import Plan
from ..runtime.addresses import FIRST_FIELDS, array_address
from ..runtime.settings import current
from .arrays import KINDS, NUMPY, dtype_of, view_of
from .empty import results_of_nothing
from .forms import Form, bind

_WITHOUT_NAN = {"sum": "exact_sum", "nansum": "exact_sum"} | {
    f"nan{name}": name for name in ("mean", "var", "std", "max", "min")
}
_empty = np.empty
_ONES = ("weight", "scale", "running_var")


def step_for(op: str, dtype: str) -> Step:
    return Step(op if dtype in FLOATS else _WITHOUT_NAN.get(op, op), dtype, "whole")


def phantom(shape: Sequence[int], strides: Sequence[int] | None, dtype: str) -> Array:
    """An array with a layout, C order by default, and no memory behind it."""
    in_bytes = [
        stride * ITEMSIZE[dtype] for stride in strides or dense_strides(shape, range(len(shape)))
    ]
    return as_strided(np.empty(1, f"i{ITEMSIZE[dtype]}"), shape, in_bytes).view(numpy_dtype(dtype))


def _address_of_default(default: Array, _: None) -> int:
    return array_address(default)


class Prepared:
    def __init__(self, op: str, form: Form, x: Any, parameters: Sequence[Any]) -> None:
        self.kind, view = KINDS[type(x)], view_of(x)
        self.step = step_for(op, dtype_of(x))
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
        self.allocators = [self.kind.allocator(each, each.dtype.name) for each in self.templates]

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

    def _inputs(self, x: Any, parameters: Sequence[Any]) -> list[Array]:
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
                program.arrays, (*self._inputs(x, parameters), *results)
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
        results: Sequence[Array],
        scalars: tuple[float, ...],
    ) -> None:
        """The way that works for any arrays."""
        job = self.job(x, parameters, results, scalars)
        if job.lead.size:
            job.run()
        elif OPS[self.step.op].for_training:
            for result in results:
                result[...] = 0
        elif not job.size and not self.step.program.maps:
            for result, value in zip(results, results_of_nothing(self.step.op, scalars)):
                result[...] = value

    def _addresses(self, parameters: Sequence[Any]) -> Callable[[Sequence[Any]], Iterable[int]]:
        readers = [
            KINDS[type(given)].address if default is None else partial(_address_of_default, default)
            for given, default in zip(parameters, self.defaults)
        ]
        if len(set(readers)) == 1:
            return partial(map, readers[0])
        return partial(map, operator.call, readers)

    def allocating(self, x: Any, parameters: Sequence[Any]) -> Callable[..., Any]:
        """The call for when there is no `out`. Small calls spend most of their time in here."""
        plan, address, addresses = (
            self.plan(x, parameters),
            self.kind.address,
            self._addresses(parameters),
        )
        allocators, first = self.allocators, self.templates[0]
        unwrap = self.kind is NUMPY and not first.ndim

        def in_pieces(
            x: Any, parameters: Sequence[Any], scalars: tuple[float, ...], _: None
        ) -> Any:
            results = [allocate(x) for allocate in allocators]
            self.fill(x, parameters, [view_of(result) for result in results], scalars)
            results = [result[()] for result in results] if unwrap else results
            return results if len(results) > 1 else results[0]

        if not plan:
            return in_pieces
        launch, allocate, shape, dtype = plan.run, allocators[0], first.shape, first.dtype

        def several(x: Any, parameters: Sequence[Any], scalars: tuple[float, ...], _: None) -> Any:
            results = [allocate(x) for allocate in allocators]
            launch(address(x), *addresses(parameters), *map(address, results), *scalars)
            return [result[()] for result in results] if unwrap else results

        def single(x: Any, parameters: Sequence[Any], scalars: tuple[float, ...], _: None) -> Any:
            result = allocate(x)
            if parameters:
                launch(address(x), *addresses(parameters), address(result), *scalars)
            else:
                launch(address(x), address(result), *scalars)
            return result[()] if unwrap else result

        def inlined(x: Any, _parameters: Sequence[Any], scalars: tuple[float, ...], _: None) -> Any:
            result = _empty(shape, dtype)
            launch(FIRST_FIELDS[id(x) >> 3], FIRST_FIELDS[id(result) >> 3], *scalars)
            return result[()] if unwrap else result

        if len(allocators) > 1:
            return several
        return (
            inlined
            if self.kind is NUMPY and first.flags.c_contiguous and not parameters
            else single
        )

    def _accept(self, out: Array) -> None:
        wanted = self.templates[0]
        if out.shape != wanted.shape:
            raise ValueError(f"out must have shape {wanted.shape}, not {out.shape}")
        if wanted.dtype.name in FLOATS and out.dtype.name in FLOATS:
            if out.itemsize > wanted.itemsize:  # As in NumPy, the work is then done that wide.
                self.step = self.step._replace(dtype=out.dtype.name)
        elif not np.can_cast(
            wanted.dtype, out.dtype, "equiv" if self.step.program.indexed else "same_kind"
        ):
            raise TypeError(f"out has dtype {out.dtype}, which cannot hold a {wanted.dtype} result")

    def writing(self, x: Any, parameters: Sequence[Any], out: Any) -> Callable[..., Any]:
        """The call that fills `out`."""
        view, kind, inputs = view_of(out), KINDS[type(out)], self._inputs(x, parameters)
        self._accept(view)
        plan = self.plan(x, parameters, view)
        launch = plan.run if plan else None
        address, addresses = self.kind.address, self._addresses(parameters)
        bounds = [
            [end - array_address(each) for end in byte_bounds(each)] for each in (view, *inputs)
        ]
        (low, high), alignment = bounds[0], view.itemsize
        # An element is always read before its own result is written.
        alike = inputs[0].strides == view.strides and inputs[0].itemsize == alignment
        in_place = self.step.program.maps and alike

        def write(x: Any, parameters: Sequence[Any], scalars: tuple[float, ...], out: Any) -> Any:
            kind.before_writing(out, "out")
            target, sources = kind.address(out), [address(x), *addresses(parameters)]
            overlaps = [
                source + first < target + high and target + low < source + last
                for source, (first, last) in zip(sources, bounds[1:])
            ]
            others = [allocate(x) for allocate in self.allocators[1:]]
            if True in overlaps[in_place and sources[0] == target :]:
                result = np.empty_like(view_of(out))
                self.fill(x, parameters, [view_of(each) for each in (result, *others)], scalars)
                np.copyto(view_of(out), result)
            elif launch and not target % alignment:
                launch(*sources, target, *map(address, others), *scalars)
            else:
                self.fill(x, parameters, [view_of(each) for each in (out, *others)], scalars)
            return (out, *others) if others else out

        return write
