"""Calls without their data: what is tuned, and what a workload file lists."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from ..dtypes import ITEMSIZE, numpy_dtype
from ..expr.program import Program, Role
from ..ops.declare import Form, Op
from ..ops.stages import Stage
from ..runtime.arrays import Array
from ..runtime.dispatch import Site
from ..runtime.plans import Plan, bind, dense_strides, phantom, plan_of


@dataclass(frozen=True)
class Case:
    op: Op
    dtype: str
    shape: tuple[int, ...]
    axis: int | tuple[int, ...] | None
    form: Form = Form.ALONG
    groups: int = 0
    strides: tuple[int, ...] | None = None  # in elements; None is C order
    out: bool = False
    operands: tuple[tuple[str, tuple[int, ...] | None], ...] = ()
    """The shapes of those that are broadcast, and None for those that are left out."""

    def __str__(self) -> str:
        return f"{self.op.name} {self.dtype} {'x'.join(map(str, self.shape))}"

    @property
    def program(self) -> Program:
        return Stage(self.op.on(self.dtype), self.dtype).program

    @property
    def span(self) -> int:
        """How many elements lie between the first and the last."""
        if self.strides is None:
            return math.prod(self.shape)
        return 1 + sum(max(0, size - 1) * abs(step) for size, step in zip(self.shape, self.strides))

    @property
    def tuning_bytes(self) -> int:
        """The input and its results, and a float64 copy of each to check against."""
        full_size = sum(each.role is Role.ELEMENT for each in self.program.arrays)
        return max(self.span, math.prod(self.shape)) * full_size * (ITEMSIZE[self.dtype] + 8)

    @property
    def scalars(self) -> tuple[float, ...]:
        is_small = self.op.when is not None and self.op.when.high < 1
        typical = {
            "ord": 0.25 if is_small else 1.5,
            "eps": 1e-5,
            "momentum": 0.1,
            "temperature": 0.7,
            "centred": 1,
        }
        return tuple(typical.get(name, 0) for name in self.op.scalars)

    def arrays(self, with_data: bool = True) -> list[Any]:
        """x and the op's parameters."""
        shapes = bind(self.op, self.form, self.shape, self.axis, self.groups).shapes
        made: list[Array | None] = []
        for name, role, dtype in self.program.inputs:
            role = Role.ELEMENT if self.op.arguments[name].broadcasts else role
            shape = dict(self.operands).get(name, shapes[role])
            if shape is None:
                made.append(None)
                continue
            is_like_x = role is Role.ELEMENT and shape == shapes[role]
            layout = phantom(shape, self.strides if is_like_x else None, dtype)
            own = _filled(layout, dtype, role, seed=len(made)) if with_data else layout
            # An op that updates its inputs must not write to data that other cases share.
            made.append(own.copy() if name in self.op.updates and with_data else own)
        return made

    @cached_property
    def sizes(self) -> list[int]:
        """What the cost model knows of the shape, with neighbouring axes of a kind as one.

        The innermost axis's size, whether it is reduced, the next one's size, the elements per
        output, and all elements.
        """
        axes = bind(self.op, self.form, self.shape, self.axis, self.groups).axes
        steps = self.strides or dense_strides(self.shape, range(len(self.shape)))
        inward = sorted(
            (abs(step), axis) for axis, step in enumerate(steps) if self.shape[axis] > 1
        )
        runs = [
            (is_reduced, math.prod(self.shape[axis] for _, axis in run))
            for is_reduced, run in itertools.groupby(inward, lambda pair: pair[1] in axes)
        ]
        (is_reduced, inner), (_, outer), *_ = [*runs, (False, 1), (False, 1)]
        per_output = math.prod(size for is_reduced, size in runs if is_reduced)
        return [inner, int(is_reduced), outer, per_output, math.prod(self.shape)]

    def site(self, arrays: Sequence[Array], out: Array | None = None) -> Site:
        x, *parameters = arrays
        return Site(
            self.op, x, self.axis, self.groups, out, self.scalars, tuple(parameters), self.form
        )

    def plan(self) -> Plan:
        return plan_of(self.site(self.arrays(with_data=False)), into_out=self.out)


_SHARED_SIZES = (1 << 16, 1 << 22, 20 << 20)
"""Cases share their data, as making it would take longer than timing them."""


@lru_cache(maxsize=12)
def _noise(dtype: str, is_zero: bool, seed: int, size: int) -> Array:
    """Positive, so that sums do not cancel, and near 1, so that products fit."""
    rng = np.random.default_rng(seed)
    noise = np.exp(rng.uniform(-1, 1, 50_001).repeat(2) * np.tile([1, -1], 50_001))
    values: Any = noise if "float" in dtype else noise * 0 if is_zero else noise > 1
    return np.resize(values.astype(numpy_dtype(dtype)), size)


def _filled(layout: Array, dtype: str, role: Role, seed: int) -> Array:
    low, high = np.lib.array_utils.byte_bounds(layout)
    needed = (high - low) // layout.itemsize
    size = next((each for each in _SHARED_SIZES if each >= needed), needed)
    space = _noise(dtype, role is not Role.ELEMENT, seed, size)
    return np.ndarray(layout.shape, layout.dtype, space, layout.ctypes.data - low, layout.strides)
