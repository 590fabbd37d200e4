"""Calls without their data: what is tuned, and what a workload file lists."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..dtypes import ITEMSIZE, numpy_dtype
from ..expr.program import Program, Role
from ..kernel import Task
from ..ops.declare import OPS, Form, Op
from ..ops.stages import Stage
from ..runtime.arrays import Array
from ..runtime.dispatch import Site
from ..runtime.plans import Plan, bind, phantom, plan_of
from ..schedules.space import ANY_SIZE, FAMILIES, SIZES
from ..store.settings import current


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
        }
        return tuple(typical.get(name, 0) for name in self.op.scalars)

    def arrays(self, with_data: bool = True) -> list[Array]:
        """x and the op's parameters."""
        shapes = bind(self.op, self.form, self.shape, self.axis, self.groups).shapes
        made: list[Array] = []
        for name, role, dtype in self.program.inputs:
            role = Role.ELEMENT if self.op.arguments[name].broadcasts else role
            layout = phantom(shapes[role], self.strides if role is Role.ELEMENT else None, dtype)
            made.append(_filled(layout, dtype, role, seed=len(made)) if with_data else layout)
        return made

    def site(self, arrays: Sequence[Array], out: Array | None = None) -> Site:
        x, *parameters = arrays
        return Site(
            self.op, x, self.axis, self.groups, out, self.scalars, tuple(parameters), self.form
        )

    def plan(self) -> Plan:
        return plan_of(self.site(self.arrays(with_data=False)), into_out=self.out)


def _filled(layout: Array, dtype: str, role: Role, seed: int) -> Array:
    """Data that is positive, so that sums do not cancel, and near 1, so that products fit."""
    low, high = np.lib.array_utils.byte_bounds(layout)
    rng = np.random.default_rng(seed)
    noise = np.exp(rng.uniform(-1, 1, 50_001).repeat(2) * np.tile([1, -1], 50_001))
    values: Any = noise if "float" in dtype else noise > 1 if role is Role.ELEMENT else noise * 0
    space = np.resize(values.astype(numpy_dtype(dtype)), (high - low) // layout.itemsize)
    return np.ndarray(layout.shape, layout.dtype, space, layout.ctypes.data - low, layout.strides)


_ELEMENTS = {
    "cache": (1_200_000, 200_000, 2_500_000),
    "memory": (30_000_000, 24_000_000, 24_000_000),
}
_LENGTHS = {
    "rows": (900, 330, 1536),
    "long_rows": (30_000, 2500, 8192),
    "columns": (240, 2048, 700),
    "medium_rows": (100, 12, 200),
    "short_rows": (3, 2, 6),
    "narrow_columns": (16, 80, 32),
}
_RELATIVES = {
    "fold": ("sum", "nanmean"),
    "moments": ("batch_norm_stats", "nanvar"),
    "search": ("argmin", "argmax"),
    "exp": ("norm_p", "cross_entropy"),
    "softmax": ("softmax", "log_softmax"),
    "norm": ("rms_norm", "layer_norm"),
    "map": ("batch_norm", "affine_channel"),
}


def general_tasks() -> Iterator[Task]:
    """The most used first, which is where a short run starts."""
    for size, pattern, family in itertools.product(SIZES, _LENGTHS, FAMILIES):
        if size == "cache" or pattern not in ANY_SIZE:
            yield Task(family, pattern, size)


def _lengths(pattern: str) -> tuple[int, ...]:
    """Two patterns end at a number of vectors, which is fewer elements if vectors are narrow."""
    lengths = _LENGTHS[pattern]
    if pattern in ("medium_rows", "narrow_columns") and current().cpu.vector_bytes < 32:
        return (lengths[0] // 2, *lengths[1:])
    return lengths


def typical_cases(task: Task) -> list[Case]:
    """The case on which `task` is tuned, then nearby ones that must not get slower."""
    cases, down = [], task.pattern.endswith("columns")
    ops = (FAMILIES[task.family], *_RELATIVES[task.family])
    for name, elements, length in zip(ops, _ELEMENTS[task.size], _lengths(task.pattern)):
        op = OPS[name]
        program = Stage(op, "float32").program
        shape: tuple[int, ...] = (elements // length, length)
        if down and (len(program.sweeps) > 1 or (program.maps and program.passes)):
            height = 21 if length > 1000 else 150
            shape = (
                max(1, elements // length // height),
                height,
                length,
            )  # Short enough to be fused.
        axis, form = (len(shape) - 1 - down, Form.ALONG) if program.passes else (int(down), op.form)
        out = program.maps and task.size == "memory"
        cases.append(Case(op, "float32", shape, axis, form, out=out))
    return [*cases, replace(cases[0], dtype="bfloat16")] if task.size == "cache" else cases
