"""The frozen description of a kernel: all that a calling process and a compiling one share."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from .expr.program import Program
from .ops.stages import Stage, trace_copy

OUTER_AXES = 3
KEPT, PLANES, LENGTH = range(OUTER_AXES, OUTER_AXES + 3)
RANK = OUTER_AXES + 3
"""A kernel sees every array as [outer, outer, outer, kept, planes, length], and reduces the
last two axes."""
TILE_CAPACITY = 1024
"""The most outputs in one tile. Their partial results live on the stack."""
REVISION = 4
"""Raise this when a schedule or the geometry changes. Older records and bundles turn stale."""
POSITION = "position"
"""The name under which flat indices are given strides, as if they were an array."""


class Geometry(NamedTuple):
    """A kernel's first argument is the address of these numbers, as int64, flattened in order."""

    shape: tuple[int, ...]
    tile: int  # outputs per tile
    size: int  # elements per output in the whole call
    ahead: int  # elements between a load and its prefetch
    origin: int  # the flat index of the first element
    strides: tuple[tuple[int, ...], ...]  # in elements: each array in turn, then POSITION


class Task(NamedTuple):
    """Kernels that share one set of decisions; with the pattern PLANNER, calls that do."""

    family: str
    pattern: str
    size: str  # "cache" or "memory"

    def __str__(self) -> str:
        return "/".join(self)


PLANNER = "planner"
Decisions = Mapping[str, int]


def planner_task(family: str) -> Task:
    return Task(family, PLANNER, "any")


def identifier(words: Iterable[str]) -> str:
    """A variant's name has brackets and commas, which a symbol cannot."""
    return "_".join(re.findall(r"\w+", " ".join(words)))


class Kernel(NamedTuple):
    stage: Stage
    pattern: str
    size: str = "cache"
    length: int = 0  # short rows have theirs compiled in
    spread: bool = False  # whether parameters are constant along a vector
    fixed: tuple[int, ...] = ()  # a compiled-in geometry

    @property
    def program(self) -> Program:
        return self.stage.program

    @property
    def task(self) -> Task:
        return Task(self.stage.family, self.pattern, self.size)

    @property
    def name(self) -> str:
        """The exported function, and the start of its library's file name."""
        op, dtype, part = self.stage
        pattern = f"{self.pattern}{self.length or ''}"
        words = (op.name, part * (part != "whole"), dtype, pattern, "spread" * self.spread)
        return identifier(words)


class Copy(NamedTuple):
    """The kernel that moves elements between any two layouts."""

    source: str
    target: str
    swaps: bool = False  # whether it reverses each element's bytes

    @property
    def program(self) -> Program:
        return trace_copy(*self)

    @property
    def name(self) -> str:
        return f"{'swap' if self.swaps else 'copy'}_{self.source}_to_{self.target}"
