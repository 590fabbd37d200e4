"""Loops over a run of consecutive elements: whole vectors, and masked ones at the ends."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tvm import tirx

from ..compiler.expressions import Expr
from ..compiler.memory import Memory, Prefetch
from ..compiler.nest import CACHE_LINE, Nest, Stmt, address_of
from ..dtypes import ITEMSIZE


class Run(NamedTuple):
    """`stage` writes `width` elements from `start` on, and `length` are to be written."""

    stage: Stmt
    start: Expr
    width: int
    length: Expr
    prefetches: Sequence[Prefetch]


def stride_over(
    nest: Nest, count: Expr, width: int, start: Expr, step: Callable[[Expr | None], None]
) -> None:
    """Whole vectors, then what is left; `step` is told how many lanes of that are valid."""
    whole = nest.let("whole", tirx.truncdiv(count, width))
    with nest.loop("group", whole) as group:
        nest.add(tirx.Bind(start, group * width))
        step(None)
    with nest.when(whole * width < count):
        nest.add(tirx.Bind(start, whole * width))
        step(nest.let("valid", count - start))


def store_run(nest: Nest, memory: Memory, run: Run) -> None:
    stage, start, width, count, prefetches = run
    stride_over(
        nest, count, width, start, lambda valid: nest.add(memory.access(stage, valid, prefetches))
    )


def stream_run(nest: Nest, memory: Memory, run: Run, name: str, offset: Expr, pitch: Expr) -> None:
    """Bypass the cache. Such stores must be aligned, so both ends are stored with a mask."""
    stage, start, width, count, prefetches = run
    result = memory.arrays[name]
    itemsize = ITEMSIZE[str(result.ty.dtype)]
    to_boundary = -address_of(result, offset) & (min(CACHE_LINE, width * itemsize) - 1)
    head = nest.let("head", tirx.min(count, tirx.truncdiv(to_boundary, itemsize)))
    whole = nest.let("whole", tirx.truncdiv(count - head, width))
    tail = nest.let("tail", head + whole * width)
    for end in (0, count - 1):  # A masked store waits for its line, and holds up the stream.
        nest.add(tirx.Evaluate(memory.touch(Prefetch(name, end + 2 * pitch, 3, True), offset)))
    with nest.loop("group", whole) as group:
        nest.add(tirx.Bind(start, head + group * width))
        nest.add(memory.access(stage, None, prefetches, stream=True))
    with nest.loop("end", 2) as end:
        nest.add(tirx.Bind(start, end * tail))
        valid = nest.let("valid", tirx.Select(end > 0, count - tail, head))
        with nest.when(valid > 0):
            nest.add(memory.access(stage, valid))
