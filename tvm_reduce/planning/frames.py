"""Fit a box to the axes that a kernel has, and so choose its access pattern."""

import math
from typing import NamedTuple

from ..kernel import OUTER_AXES
from ..maths.declare import Role
from ..maths.program import Program
from ..schedules.space import CHAIN, LONGEST_SHORT_ROW, MOST_ROWS
from .boxes import UNIT, Axis, Box

LONG_ROW = 2048
"""From this length on, one row alone keeps the vector units busy."""


class Indirect(Exception):
    """No kernel can run on these arrays as they lie, within the memory promise."""


class Frame(NamedTuple):
    pattern: str
    kept: Axis
    planes: Axis
    length: Axis
    outer: list[Axis]  # largest last
    surplus: list[Axis]  # reduced axes that the kernel has no place for
    spread: bool

    @property
    def is_columns(self) -> bool:
        return self.pattern.endswith("columns")

    @property
    def per_output(self) -> int:
        return self.planes.size * self.length.size

    @property
    def repeats(self) -> int:
        return math.prod(axis.size for axis in self.outer)

    @property
    def axes(self) -> list[Axis]:
        outer = ([UNIT] * OUTER_AXES + self.outer)[-OUTER_AXES:]
        return [*outer, self.kept, self.planes, self.length]


def named(program: Program, role: Role) -> list[str]:
    return [operand.name for operand in program.arrays if operand.role is role]


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def fit(box: Box, program: Program, lanes: int, patterns: tuple[str, ...]) -> Frame:
    """`box` must be simplified."""
    elements, parameters = named(program, Role.ELEMENT), named(program, Role.PARAMETER)
    written = [result.name for result in program.results if result.role is Role.OUTPUT]
    inner = box.axes[-1] if box.axes else UNIT._replace(reduced=True)
    steps = {inner.stride(name) for name in parameters}
    contiguous = elements if inner.reduced else elements + written
    if box.axes and (
        any(inner.stride(name) != 1 for name in contiguous) or steps not in (set(), {0}, {1})
    ):
        raise Indirect

    reduced = [axis for axis in box.axes if axis.reduced]
    length = reduced.pop() if reduced else UNIT
    planes = reduced.pop() if reduced and program.passes else UNIT
    free = [
        axis for axis in box.axes if not axis.reduced or (not program.passes and axis is not length)
    ]
    kept = next((axis for axis in free[::-1] if all(axis.stride(n) == 1 for n in written)), UNIT)
    outer = sorted((axis for axis in free if axis is not kept), key=lambda axis: axis.size)
    if len(outer) <= OUTER_AXES:  # With room for all, go through memory in order.
        outer = [axis for axis in free if axis is not kept]

    spread = steps == {0}
    single = length is UNIT and bool(program.passes) and not parameters  # Rows of one element.
    if (
        "short_rows" in patterns
        and (inner.reduced or single)
        and length.size <= LONGEST_SHORT_ROW
        and planes is UNIT
        and kept.size >= 2 * lanes
        and (single or kept.continues(length, elements))
        and not any(kept.stride(name) for name in parameters)
    ):
        pattern, spread = "short_rows", bool(parameters)
    elif not inner.reduced:
        wide = kept.size >= min(8 * lanes, 0.75 * round_up(kept.size, 4 * lanes))
        suited = ("columns", "narrow_columns") if wide else ("narrow_columns", "columns")
        pattern = next(name for name in suited if name in patterns)
    elif (
        "medium_rows" in patterns
        and planes is UNIT
        and kept.size >= MOST_ROWS
        and length.size <= CHAIN // 2 * lanes
    ):
        pattern = "medium_rows"
    else:
        pattern = "rows" if kept.size >= MOST_ROWS // 2 and length.size < LONG_ROW else "long_rows"
    return Frame(pattern, kept, planes, length, outer, reduced if program.passes else [], spread)
