"""Columns: a kept axis is innermost, so each lane is an output of its own.

A tile is a panel of columns. It is read in blocks of rows, left to right, and each group of
columns folds its block in registers. `rfactor` over the rows of a block gives narrow panels
enough independent additions. The planner widens very narrow ones by taking several rows as one.
"""

from contextlib import AbstractContextManager, nullcontext

from tvm import te, tirx

from ..codegen.expressions import Expr, anywhere, index
from ..codegen.nest import cursor
from ..codegen.stages import factored, merge_lanes, schedule_of, shuffle, span, vectorize
from ..expr.program import Pass
from .grid import ceil_div
from .tile import ALWAYS, Place, Tile, flag_of, fold_types, reduced_folds

SAMPLED_ROWS = 16


class Columns(Tile):
    across_outputs = True

    def fold(self, sweep: Pass) -> None:
        let, height = self.nest.let, self.decisions["block"]
        if sweep.sample:
            self.sampled = let("sampled", tirx.min(self.length, SAMPLED_ROWS))
            # An even step from the first row would keep meeting the borders of images.
            step = let("step", (tirx.truncdiv(self.length, self.sampled) - 1) | index(1))
            top = let("top", tirx.truncdiv(self.length - 1 - (self.sampled - 1) * step, 2))
            self.fold_block(sweep, index(0), top, self.sampled, step, ALWAYS, ALWAYS)
            return
        if sweep.when is not None:
            self.prepare([flag_of(sweep.when)])
            self.fill_with_ones(sweep)
        with (
            self.nest.loop("plane", self.planes) as plane,
            self.nest.loop("block", ceil_div(self.length, height)) as block,
        ):
            rows = let("rows", tirx.min(height, self.length - block * height))
            last = tirx.all(self.planes <= plane + 1, self.length <= (block + 1) * height)
            self.fold_block(sweep, plane, block * height, rows, 1, plane + block < 1, last)

    def fold_block(
        self, sweep: Pass, plane: Expr, top: Expr, rows: Expr, step: Expr, first: Expr, last: Expr
    ) -> None:
        width, ways = self.lanes * self.decisions["vectors"], self.decisions["rows"]
        if self.is_crowded(sweep):
            width, ways = self.lanes, 1
        elif self.cpu.has_few_registers and len(sweep.folds) * ways * width > 12 * self.lanes:
            width = max(self.lanes, width // 2)  # Else the partial results would spill.
        start, types = cursor(), fold_types(sweep)
        row = te.reduce_axis((index(0), rows), "row")

        def folded(lane: Expr) -> Expr:
            at = Place(start, plane, top + row.var * step, lane)
            return self.reduce(sweep, [self.term(fold, at) for fold in reduced_folds(sweep)], [row])

        sch = schedule_of(te.compute((index(width),), folded, "fold"))
        _, way = sch.split(sch.get_loops(sch.get_sblock("fold"))[-1], [None, ways])
        partial = sch.rfactor(way, factor_axis=0)
        lane_loop, row_loop, way_loop = sch.get_loops(partial)
        sch.reorder(row_loop, way_loop, lane_loop)
        sch.unroll(way_loop)
        if self.kernel.length:
            sch.unroll(row_loop)
        vectorize(sch, lane_loop, self.lanes)
        sch.decompose_reduction(partial, row_loop)
        homes = [self.nest.registers("partial", dtype, ways * width) for _, dtype in types]
        stage = factored(sch, homes)

        def group(valid: Expr | None) -> None:
            self.nest.add(self.memory.access(stage, valid, self.prefetch_in(sweep)))
            results = [
                merge_lanes(
                    kind,
                    shuffle(
                        [home[span(way * width, width)] for way in range(ways)], range(ways * width)
                    ),
                    [range(column, ways * width, width) for column in range(width)],
                )
                for (kind, _), home in zip(types, homes)
            ]
            self.accumulate(sweep, results, span(start, width), first, last)

        def group_if_needed(valid: Expr | None) -> None:
            with self._if_needed(sweep, span(start, width)):
                group(valid)

        self.across(width, start, group_if_needed)

    def _if_needed(self, sweep: Pass, columns: Expr) -> AbstractContextManager[None]:
        """Among many columns, there is often one in doubt. Only its group is read again."""
        if sweep.when is None or self.kernel.length:
            return nullcontext()
        flags = self.stored[flag_of(sweep.when)][columns]
        return self.nest.when(
            anywhere(flags > tirx.Broadcast(tirx.const(0, "int32"), columns.lanes))
        )
