"""Run an op on any NumPy views. What no kernel can read in place is copied in bounded pieces."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ..dtypes import ITEMSIZE, numpy_dtype
from ..maths.declare import OPS, Role
from ..runtime.addresses import array_address
from ..runtime.settings import Settings, current
from .frames import Indirect
from .planner import Step
from .plans import Layout, Plan, Problem, make_plan

Array = np.ndarray[Any, Any]
PIECE_BYTES = 256 << 10
MOST_OUTPUTS = 512
"""With more outputs than this, states are not kept while the reduced axes are halved."""


def memory_order(x: Any, strides: Sequence[int] | None = None) -> list[int]:
    """x's axes from outermost to innermost. Broadcast axes keep their places."""
    steps = x.strides if strides is None else strides
    real = [axis for axis in range(x.ndim) if steps[axis] != 0 and x.shape[axis] > 1]
    ordered = iter(sorted(real, key=lambda axis: -abs(steps[axis])))
    return [next(ordered) if axis in real else axis for axis in range(x.ndim)]


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> list[int]:
    strides, stride = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], stride = stride, stride * max(1, shape[axis])
    return strides


def empty_in_order(shape: Sequence[int], dtype: str, order: list[int]) -> Array:
    return np.empty([shape[axis] for axis in order], numpy_dtype(dtype)).transpose(
        np.argsort(order)
    )


@lru_cache(maxsize=256)
def plan_or_none(problem: Problem, settings: Settings, unbounded: bool = False) -> Plan | None:
    try:
        return make_plan(problem, settings, unbounded)
    except Indirect:
        return None


class Job(NamedTuple):
    """A step on arrays of equal rank that broadcast against the first."""

    step: Step
    arrays: Mapping[str, Array]
    axes: tuple[int, ...]
    scalars: Mapping[str, float]
    size: int
    positions: tuple[int, ...]
    origin: int = 0

    @staticmethod
    def whole(
        step: Step,
        arrays: Mapping[str, Array],
        axes: tuple[int, ...],
        scalars: Mapping[str, float],
        shape: Sequence[int] | None = None,
    ) -> Job:
        """`shape` is that of the whole input, if the arrays are one block of it."""
        shape = next(iter(arrays.values())).shape if shape is None else shape
        sizes = [size if axis in axes else 1 for axis, size in enumerate(shape)]
        positions = tuple(
            math.prod(sizes[axis + 1 :]) * (axis in axes) for axis in range(len(shape))
        )
        return Job(step, arrays, axes, scalars, math.prod(sizes), positions)

    @property
    def lead(self) -> Array:
        return next(iter(self.arrays.values()))

    @property
    def output_shape(self) -> list[int]:
        return [1 if axis in self.axes else size for axis, size in enumerate(self.lead.shape)]

    def problem(self, may_stream: bool = False) -> Problem | None:
        """None if an array's bytes are not whole elements in this machine's order."""
        layouts = []
        wanted = {each.name: each for each in self.step.program.arrays}
        for name, array in self.arrays.items():
            strides = [stride * (size > 1) for stride, size in zip(array.strides, array.shape)]
            if not array.dtype.isnative or any(stride % array.itemsize for stride in strides):
                return None
            dtype = array.dtype.name
            if name in wanted and dtype != wanted[name].dtype and not _widens(wanted[name], dtype):
                return None
            layouts.append(
                Layout(name, dtype, tuple(stride // array.itemsize for stride in strides))
            )
        indexed = self.step.program.indexed
        return Problem(
            self.step,
            self.lead.shape,
            self.axes,
            tuple(layouts),
            self.size,
            self.positions,
            self.origin * indexed,
            may_stream,
        )

    def _ran(self, unbounded: bool = False) -> bool:
        problem = self.problem()
        plan = problem and plan_or_none(problem, current(), unbounded)
        if plan:
            scalars = [self.scalars[name] for name in OPS[self.step.op].scalars]
            plan.run(map(array_address, self.arrays.values()), scalars)
        return bool(plan)

    def run(self) -> None:
        if self._ran():
            return
        lead, program = self.lead, self.step.program
        full = sum(ITEMSIZE[each.dtype] for each in program.arrays if each.role is not Role.OUTPUT)
        small = sum(ITEMSIZE[each.dtype] for each in program.arrays if each.role is Role.OUTPUT)
        outputs = math.prod(self.output_shape)
        if lead.size * full + outputs * small <= PIECE_BYTES:
            self._run_on_copies()
            return
        long = [axis for axis in memory_order(lead) if lead.shape[axis] > 1]
        if program.passes and outputs > (
            1 if program.maps and self.size * full <= PIECE_BYTES else MOST_OUTPUTS
        ):
            long = [axis for axis in long if axis not in self.axes]
        if not program.passes or long[0] not in self.axes:
            for half in self._halves(long[0]):
                half.run()
        elif program.maps:
            self._reduce_then_apply()
        else:
            self._merge_halves(long[0])

    def _run_on_copies(self) -> None:
        program, order = self.step.program, memory_order(self.lead)
        copies = {}
        for name, role, dtype in program.arrays:
            shape = self.output_shape if role is Role.OUTPUT else self.lead.shape
            copies[name] = empty_in_order(shape, dtype, order)
        for name, _, _ in program.inputs:
            np.copyto(copies[name], self.arrays[name], casting="unsafe")
        if not self._replace(arrays=_lead_first(self.step, copies))._ran(unbounded=True):
            # Only flat indices that lie 2**31 apart get here.
            assert program.indexed and not program.maps
            self._merge_halves(
                max(self.axes, key=lambda axis: self.positions[axis] * (self.lead.shape[axis] > 1))
            )
            return
        for name, _, _ in program.results:
            np.copyto(self.arrays[name], copies[name], casting="unsafe")

    def _halves(self, axis: int) -> list[Job]:
        middle, halves = self.lead.shape[axis] // 2, []
        for start, stop in ((0, middle), (middle, None)):
            cut = (*[slice(None)] * axis, slice(start, stop))
            arrays = {name: a[cut] if a.shape[axis] > 1 else a for name, a in self.arrays.items()}
            halves.append(
                self._replace(arrays=arrays, origin=self.origin + start * self.positions[axis])
            )
        return halves

    def _empty_states(self, parts: int) -> list[Array]:
        """One array per field of the state, with a first axis for the parts."""
        order = [0, *(axis + 1 for axis in memory_order(self.lead))]
        fields = self.step.partial.program.results
        return [empty_in_order([parts, *self.output_shape], each.dtype, order) for each in fields]

    def derived(
        self, step: Step, new: Mapping[str, Array], view: Callable[[Array], Array] = lambda a: a
    ) -> Job:
        names = [each.name for each in step.program.arrays]
        arrays = {name: new[name] if name in new else view(self.arrays[name]) for name in names}
        return self._replace(step=step, arrays=_lead_first(step, arrays))

    def _reduce_into(self, states: Sequence[Array]) -> None:
        self.derived(self.step.partial, numbered("result", states)).run()

    def _merge_halves(self, axis: int) -> None:
        states = self._empty_states(2)
        for part, half in enumerate(self._halves(axis)):
            half._reduce_into([field[part, ...] for field in states])
        self._finish(states)

    def _finish(self, states: Sequence[Array]) -> None:
        job = self.derived(
            self.step._replace(stage="finish"), numbered("state", states), lambda a: a[None]
        )
        job._replace(axes=(0,), positions=(0,) * job.lead.ndim).run()

    def _reduce_then_apply(self) -> None:
        states = self._empty_states(1)
        merged = [field[0, ...] for field in states]
        self._reduce_into(merged)
        if self.step._replace(stage="finish").program.results:
            self._finish(states)
        self.derived(self.step._replace(stage="apply"), numbered("state", merged)).run()


def numbered(prefix: str, arrays: Sequence[Array]) -> dict[str, Array]:
    return {f"{prefix}{i}": array for i, array in enumerate(arrays)}


def _lead_first(step: Step, arrays: dict[str, Array]) -> dict[str, Array]:
    lead = next(each.name for each in step.program.arrays if each.role is Role.ELEMENT)
    return {lead: arrays[lead], **arrays}


def _widens(operand: Any, dtype: str) -> bool:
    """Whether the planner can bring a small input of `dtype` to the type that a kernel reads."""
    small_input = operand.role is not Role.ELEMENT and not operand.name.startswith("result")
    return small_input and operand.dtype == "float32" and dtype in ("float16", "bfloat16")
