"""Plans and bindings as data, for `explain`, `record`, the tuner and the adapters."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ..dtypes import CODES, ITEMSIZE, NAMES, numpy_dtype
from ..expr.program import Role
from ..kernel import RANK, Copy, Decisions, Kernel
from ..ops.declare import Form, Op
from ..ops.stages import Stage
from ..store.settings import Settings
from . import compiled
from .arrays import Array
from .descriptions import Description
from .dispatch import Site
from .loading import call_name, kernel_named


class Launch(NamedTuple):
    kernel: Kernel | Copy
    decisions: Decisions
    elements: int  # in all turns of the loops around it
    geometry: bytes
    threads: int  # the most that would pay, for it or for such a loop


class Plan(NamedTuple):
    stage: Stage
    settings: Settings
    """Whose decisions it has."""
    name: str
    """Of the call, in tuning logs."""
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """Of x, in elements."""
    launches: tuple[Launch, ...]
    scratch_bytes: int

    @property
    def main(self) -> Kernel | None:
        """The kernel that sees the most elements, copies aside. None if x is empty."""
        own = (each for each in self.launches if isinstance(each.kernel, Kernel))
        launch = max(own, key=lambda each: each.elements, default=None)
        return launch.kernel if launch and isinstance(launch.kernel, Kernel) else None


def _launches(
    description: Description, steps: list[dict[str, Any]], turns: int = 1, threads: int = 1
) -> Iterator[Launch]:
    for step in steps:
        most = max(threads, step["threads"])
        if "body" in step:
            yield from _launches(description, step["body"], turns * step["turns"], most)
            continue
        fixed = step["geometry"] if step["fixed"] and not description.settings.bundle else b""
        kernel = kernel_named(description, step["stage"], step["variant"], fixed)
        extents = np.frombuffer(step["geometry"], "int64", RANK)
        yield Launch(*kernel, turns * int(extents.prod()), step["geometry"], most)


def plan_of(site: Site, into_out: bool = False) -> Plan:
    """With `into_out`, as if the call had an `out` that is laid out like its result."""
    found = compiled.plan_of(site, into_out)
    description, (code, shape, strides) = found["description"], found["x"]
    dtype = NAMES[code % len(NAMES)]
    return Plan(
        description.stage,
        description.settings,
        call_name(description, found["layout"]),
        dtype,
        shape,
        tuple(stride // ITEMSIZE[dtype] for stride in strides),
        tuple(_launches(description, found["steps"])),
        found["scratch_bytes"],
    )


def stage_of(op: Op, dtype: str) -> tuple[Stage, list[str]]:
    """The stage that a call on x of `dtype` runs, and the dtypes of the call's results."""
    stage: Stage = compiled.stage_of(op, CODES[dtype])
    return stage, [op.result_dtype or each.dtype for each in stage.results]


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> list[int]:
    """In elements, with the axes in `order` from outermost to innermost."""
    strides, stride = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], stride = stride, stride * max(1, shape[axis])
    return strides


def phantom(shape: Sequence[int], strides: Sequence[int] | None, dtype: str) -> Array:
    """An array with a layout, C order by default, and no memory behind it."""
    own = strides or dense_strides(shape, range(len(shape)))
    in_bytes = [stride * ITEMSIZE[dtype] for stride in own]
    return as_strided(np.empty(1, f"i{ITEMSIZE[dtype]}"), shape, in_bytes).view(numpy_dtype(dtype))


class Binding(NamedTuple):
    axes: tuple[int, ...]
    """The reduced ones."""
    shapes: dict[Role, tuple[int, ...]]
    """In which users see the arrays of each role."""


def bind(op: Op, form: Form | None, shape: Sequence[int], axis: Any, option: Any) -> Binding:
    """The sizes may be symbolic."""
    own = op.form if form is None else form
    axes, channel, *mappings = compiled.line_up(int(own), op.across, len(shape), axis, option)
    sizes, shapes = list(shape), {Role.ELEMENT: tuple(shape)}
    if channel >= 0:
        sizes[channel : channel + 1] = option, shape[channel] // option
    for role, (ndim, dims) in zip((Role.OUTPUT, Role.PARAMETER), mappings):
        seen = [1] * ndim
        for size, dim in zip(sizes, dims):
            if dim >= 0:
                seen[dim] *= size
        shapes[role] = tuple(seen)
    return Binding(axes, shapes)
