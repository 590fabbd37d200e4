"""Loops over a run of consecutive elements: whole vectors, and masked ones at the ends."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tvm import tirx

from ..codegen.expressions import Expr, index
from ..codegen.memory import Memory, Prefetch
from ..codegen.nest import Buffer, Nest, Stmt, address_of, cursor
from ..codegen.stages import elementwise, span
from ..dtypes import ITEMSIZE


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


class Run(NamedTuple):
    """`length` elements of `result` from `offset` on, written some vectors at a time."""

    result: Buffer
    offset: Expr
    length: Expr
    vectors: int
    lanes: int
    value: Callable[[Expr, Expr], Expr]  # of where a step starts, and the lane
    prefetches: Sequence[Prefetch]

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    def stage(self, start: Expr, place: tuple[Buffer, Expr] | None = None) -> Stmt:
        place = place or (self.result, self.offset + start)
        return elementwise(
            self.vectors, self.lanes, lambda lane: [self.value(start, lane)], [place]
        )


def store_run(nest: Nest, memory: Memory, run: Run) -> None:
    start = cursor()
    stage = run.stage(start)
    stride_over(
        nest,
        run.length,
        run.width,
        start,
        lambda valid: nest.add(memory.access(stage, valid, run.prefetches)),
    )


def stream_run(
    nest: Nest, memory: Memory, run: Run, seam: Buffer, follows: Expr, is_followed: Expr
) -> None:
    """Bypass the cache, which takes aligned stores of whole vectors.

    A masked store waits for its cache line and holds up the stream. So where one run follows
    another directly, the tail of the first waits in `seam` for the head of the second.
    """
    start, width, itemsize = cursor(), run.width, ITEMSIZE[str(run.result.ty.dtype)]
    to_boundary = -address_of(run.result, run.offset) & (width * itemsize - 1)
    head = nest.let("head", tirx.min(run.length, tirx.truncdiv(to_boundary, itemsize)))
    whole = nest.let("whole", tirx.truncdiv(run.length - head, width))
    tail = nest.let("tail", head + whole * width)
    with nest.loop("group", whole) as group:
        nest.add(tirx.Bind(start, head + group * width))
        nest.add(memory.access(run.stage(start), None, run.prefetches, stream=True))
    with nest.loop("end", 2) as end:
        nest.add(tirx.Bind(start, end * tail))
        valid = nest.let("valid", tirx.Select(end > 0, run.length - tail, head))
        at = nest.let("in_seam", tirx.Select(end > 0, index(0), width - head))
        joined = tirx.all(run.length >= width, tirx.Select(end > 0, is_followed, follows))
        with nest.when(valid > 0):
            nest.add(memory.access(run.stage(start, (seam, at)), valid, run.prefetches))
            for first in range(0, width, run.lanes):
                with nest.when(tirx.Not(joined)):
                    to = span(run.offset + start + first, run.lanes)
                    part = seam[span(at + first, run.lanes)]
                    nest.add(memory.store(run.result, part, to, valid - first))
                with nest.when(tirx.all(joined, end < 1)):
                    to = span(run.offset + head - width + first, run.lanes)
                    nest.add(memory.stream(run.result, seam[span(first, run.lanes)], to))
