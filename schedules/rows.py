"""Rows and planes: the reduced axis is innermost, and is vectorised.

`rfactor` gives each lane a partial result of its own. Several rows are in flight at once:
that hides the latency of each addition, reads several streams, and lets the rows share the
shuffles that fold their lanes. Planes are rows with a second, outer reduced axis.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import tvm_ffi
from tvm import te, tirx

from ..codegen.expressions import Expr, index, neutral
from ..codegen.nest import Buffer, Stmt, sequence
from ..codegen.stages import factored, merge_lanes, schedule_of, span, substitute, vectorize
from ..expr.program import Pass
from .grid import ceil_div
from .space import CHAIN
from .tile import ALWAYS, Place, Tile, fold_types, reduced_folds


class Block(NamedTuple):
    """Elements that are folded in registers: in each plane, whole vectors and then a rest."""

    plane: Expr
    planes: Expr
    plane_step: Expr
    position: Expr
    vectors: Expr
    vector_step: Expr
    rest: Expr


class Rows(Tile):
    across_outputs = False

    def fold(self, sweep: Pass) -> None:
        rows = self.decisions["rows"]
        width = self.lanes * (1 if sweep.sample else self.decisions["vectors"])
        single = self._sample() if sweep.sample else self._single_block(width)
        with self.nest.loop("group", ceil_div(self.outputs, rows)) as group:
            first_row = self.nest.let("first_row", group * rows)
            own = [self._row(first_row + row) for row in range(rows)]
            with self.holding([fold.args[0] for fold in sweep.folds], own):
                for block, first, last in (
                    [(single, ALWAYS, ALWAYS)] if single else self._blocks(width)
                ):
                    results = self._fold_block(sweep, first_row, width, block)
                    self.accumulate(sweep, results, span(first_row, rows), first, last)

    def _row(self, number: Expr) -> Expr:
        """A last, short group repeats its last row."""
        return tirx.min(number, self.outputs - 1)

    def _without_repeats(self, rows: Stmt, first_row: Expr, sweep: Pass) -> Stmt:
        """A pass that writes may be writing over x, so it must not read a row twice."""
        if self.decisions["rows"] == 1 or all(f.args[0] is not self.waiting for f in sweep.folds):
            return rows
        guarded = tirx.IfThenElse(first_row + rows.loop_var < self.outputs, rows.body, None)
        return tirx.For(rows.loop_var, rows.min, rows.extent, rows.kind, guarded)

    def _single_block(self, width: int) -> Block | None:
        """The whole row, if it is known to be one block."""
        return None

    def _blocks(self, width: int) -> Iterator[tuple[Block, Expr, Expr]]:
        """Inside loops over the blocks: the block, whether it is the first, and the last.

        A block is as many planes, or as much of one, as a lane can add without drift.
        """
        let, reach = self.nest.let, CHAIN * width
        planes = let("planes", tirx.max(1, tirx.truncdiv(CHAIN, ceil_div(self.length, width))))
        with (
            self.nest.loop("stack", ceil_div(self.planes, planes)) as stack,
            self.nest.loop("stretch", ceil_div(self.length, reach)) as stretch,
        ):
            count = let("count", tirx.min(reach, self.length - stretch * reach))
            block = Block(
                plane=stack * planes,
                planes=let("stacked", tirx.min(planes, self.planes - stack * planes)),
                plane_step=1,
                position=stretch * reach,
                vectors=let("vectors", tirx.truncdiv(count, width)),
                vector_step=width,
                rest=let("rest", tirx.truncmod(count, width)),
            )
            last = tirx.all(
                self.planes <= (stack + 1) * planes, self.length <= (stretch + 1) * reach
            )
            yield block, stack + stretch < 1, last

    def _sample(self) -> Block:
        """Up to four vectors from each of up to four planes."""
        let, available = self.nest.let, tirx.truncdiv(self.length, self.lanes)
        planes = let("planes", tirx.min(self.planes, 4))
        wanted = let("wanted", tirx.min(tirx.truncdiv(available, 16) + 1, 4))
        vectors = let("vectors", tirx.min(wanted, available))
        rest = let("rest", tirx.Select(available > 0, index(0), self.length))
        self.sampled = let("sampled", planes * (vectors * self.lanes + rest))
        plane_step = let("plane_step", tirx.truncdiv(self.planes, planes))
        vector_step = let("vector_step", tirx.truncdiv(available, wanted) * self.lanes)
        return Block(0, planes, plane_step, 0, vectors, vector_step, rest)

    def _fold_block(self, sweep: Pass, first_row: Expr, width: int, block: Block) -> Sequence[Expr]:
        rows, types = self.decisions["rows"], fold_types(sweep)
        valid, steps = tirx.Var("valid", "int32"), tirx.Var("steps", "int64")
        plane = te.reduce_axis((index(0), block.planes), "plane")
        step = te.reduce_axis((index(0), steps), "step")
        lane = te.reduce_axis((index(0), index(width)), "lane")

        def folded(row: Expr) -> Expr:
            at = Place(
                self._row(first_row + row),
                block.plane + plane.var * block.plane_step,
                block.position + step.var * block.vector_step,
                lane.var,
                held=row,
            )
            terms = [
                tirx.Select(
                    lane.var.astype("int32") < valid,
                    self.term(fold, at),
                    neutral(*typed),
                )
                for fold, typed in zip(reduced_folds(sweep), types)
            ]
            return self.reduce(sweep, terms, [plane, step, lane])

        sch = schedule_of(te.compute((index(rows),), folded, "fold"))
        partial = sch.rfactor(sch.get_loops(sch.get_sblock("fold"))[-1], factor_axis=1)
        row_loop, plane_loop, step_loop, lane_loop = sch.get_loops(partial)
        sch.reorder(plane_loop, step_loop, row_loop, lane_loop)
        sch.unroll(row_loop)
        vectorize(sch, lane_loop, self.lanes)
        sch.decompose_reduction(partial, plane_loop)

        def peel(loop: Stmt) -> Stmt:
            """Only the last step needs its mask."""
            if not loop.extent.same_as(steps):
                return loop
            body = self._without_repeats(loop.body, first_row, sweep)
            full = substitute(body, {valid: tirx.const(width, "int32")})
            full = self.memory.access(full, None, self.prefetch_in(sweep))
            last = substitute(
                body, {valid: block.rest.astype("int32"), loop.loop_var: block.vectors}
            )
            last = self.memory.access(last, block.rest, self.prefetch_in(sweep))
            return sequence(
                [
                    tirx.For(loop.loop_var, index(0), block.vectors, loop.kind, full),
                    tirx.IfThenElse(block.rest > 0, last, None),
                ]
            )

        homes: list[Buffer] = [
            self.nest.registers("partial", dtype, rows * width) for _, dtype in types
        ]
        self.nest.add(tvm_ffi.structural_map(factored(sch, homes), (tirx.For, peel)))
        starts = range(0, rows * width, width)
        return [
            merge_lanes(
                kind,
                tirx.Shuffle(
                    [home[span(start, width)] for start in starts], list(range(rows * width))
                ),
                [range(start, start + width) for start in starts],
            )
            for (kind, _), home in zip(types, homes)
        ]


class MediumRows(Rows):
    """Rows of a few vectors, for which the loops over blocks would cost more than the data."""

    has_planes = False

    def _single_block(self, width: int) -> Block:
        vectors = self.nest.let("vectors", tirx.truncdiv(self.length, width))
        rest = self.nest.let("rest", self.length - vectors * width)
        return Block(0, self.planes, 0, 0, vectors, width, rest)
