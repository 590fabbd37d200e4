"""Rows and planes: the reduced axis is innermost, and is vectorised.

`rfactor` gives each lane a partial result of its own. Several rows are in flight at once:
that hides the latency of each addition, reads several streams, and lets the rows share the
shuffles that fold their lanes. Planes are rows with a second, outer reduced axis.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import tvm_ffi
from tvm import te, tirx

from ..codegen.expressions import Expr, index, neutral
from ..codegen.nest import Buffer, Stmt, sequence
from ..codegen.stages import factored, merge_lanes, schedule_of, span, substitute, vectorize
from ..dtypes import ITEMSIZE
from ..expr.program import Pass
from ..kernel import PLANES, POSITION
from .chains import in_chains
from .grid import ceil_div
from .space import CHAIN, NONE, lanes_for, medium_vectors_of
from .tile import ALWAYS, Place, Tile, fold_types, reduced_folds

LONG_CHAIN = 1024
"""Terms per lane in a block of a pass that only compares."""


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
        rows, lanes = self.decisions["rows"], self._lanes_in(sweep)
        width = lanes * (1 if sweep.sample or self.is_crowded(sweep) else self.decisions["vectors"])
        single = self._sample() if sweep.sample else self._single_block(width)
        with self.nest.loop("group", ceil_div(self.outputs, rows)) as group:
            first_row = self.nest.let("first_row", group * rows)
            own = [self._row(first_row + row) for row in range(rows)]
            with self.holding(sweep.terms, own):
                for block, first, last in (
                    [(single, ALWAYS, ALWAYS)]
                    if single
                    else self._blocks(width, self._chain_in(sweep))
                ):
                    with self._unless_found(sweep, first_row, block, first, width):
                        results = self._fold_block(sweep, first_row, width, block)
                        self.accumulate_rows(sweep, results, first_row, first, last)

    def accumulate_rows(
        self, sweep: Pass, blocks: Sequence[Expr], row: Expr, first: Expr, last: Expr
    ) -> None:
        self.accumulate(sweep, blocks, span(row, self.decisions["rows"]), first, last)

    def takes_turns(self, sweep: Pass) -> bool:
        """Whether the rows in flight share only the folding of their lanes."""
        return self.is_crowded(sweep)

    def _chain_in(self, sweep: Pass) -> int:
        """Only sums and products drift or overflow, so other passes fold their lanes seldom."""
        is_free = not (
            sweep.kinds & {"add", "mul"} or sweep.when or self._passes_over_blocks(sweep)
        )
        return LONG_CHAIN if is_free else CHAIN

    def _passes_over_blocks(self, sweep: Pass) -> bool:
        """A search of one row for a first position passes over blocks that lie after a find.

        Where the data has to be prefetched, this second pass is too small a share to matter.
        """
        is_alone_in_cache = (self.decisions["rows"], self.decisions["prefetch"]) == (1, NONE)
        return is_alone_in_cache and sweep.finds_first

    def _lanes_in(self, sweep: Pass) -> int:
        """A search for bytes counts in int32, but finds their extreme a whole vector at a time."""
        is_narrow = all(ITEMSIZE[term.dtype] < 4 for term in sweep.terms)
        return lanes_for(sweep.terms, self.cpu) if is_narrow and self.has_planes else self.lanes

    def _unless_found(
        self, sweep: Pass, first_row: Expr, block: Block, is_first: Expr, width: int
    ) -> AbstractContextManager[None]:
        if not self._passes_over_blocks(sweep):
            return nullcontext()
        plane_step, step = self.strides[POSITION][PLANES:]
        spans = ((block.planes - 1) * plane_step, (block.vectors * width + block.rest - 1) * step)
        lowest = self.offset(POSITION, Place(index(0), block.plane, block.position))
        lowest += sum(tirx.min(each, index(0)) for each in spans)
        found = self.stored[sweep.folds[0]][first_row].astype("int64")
        return self.nest.when(tirx.any(is_first, lowest < found))

    def _row(self, number: Expr) -> Expr:
        """A last, short group repeats its last row."""
        return tirx.min(number, self.outputs - 1)

    def _without_repeats(self, stage: Stmt, first_row: Expr, sweep: Pass) -> Stmt:
        """A pass that writes may be writing over x, so it must not read a row twice."""
        writes = self.waiting in sweep.terms
        if self.decisions["rows"] == 1 or not (writes or self.takes_turns(sweep)):
            return stage

        def on_loop(loop: Stmt) -> Stmt:
            if loop.loop_var.name != "row":
                return loop
            guarded = tirx.IfThenElse(first_row + loop.loop_var < self.outputs, loop.body, None)
            return tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, guarded)

        return tvm_ffi.structural_map(stage, (tirx.For, on_loop))

    def _without_drift(self, loop: Stmt, sweep: Pass, partials: Sequence[Buffer]) -> Stmt:
        """The loop over a block's vectors, which are few enough here."""
        return loop

    def _single_block(self, width: int) -> Block | None:
        """The whole row, if it is known to be one block."""
        return None

    def _blocks(self, width: int, chain: int) -> Iterator[tuple[Block, Expr, Expr]]:
        """Inside loops over the blocks: the block, whether it is the first, and the last.

        A block is as many planes, or as much of one, as gives each lane `chain` terms.
        """
        let, reach = self.nest.let, chain * width
        planes = let("planes", tirx.max(1, tirx.truncdiv(chain, ceil_div(self.length, width))))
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
        in_turn = self.takes_turns(sweep)
        if not in_turn:
            sch.reorder(plane_loop, step_loop, row_loop, lane_loop)
        sch.unroll(row_loop)
        vectorize(sch, lane_loop, self._lanes_in(sweep))
        sch.decompose_reduction(partial, row_loop if in_turn else plane_loop)

        def peel(loop: Stmt) -> Stmt:
            """Only the last step needs its mask."""
            if not loop.extent.same_as(steps):
                return loop
            full = substitute(loop.body, {valid: tirx.const(width, "int32")})
            full = self.memory.access(full, None, self.prefetch_in(sweep))
            last = substitute(
                loop.body, {valid: block.rest.astype("int32"), loop.loop_var: block.vectors}
            )
            last = self.memory.access(last, block.rest, self.prefetch_in(sweep))
            whole = tirx.For(loop.loop_var, index(0), block.vectors, loop.kind, full)
            rest = tirx.IfThenElse(block.rest > 0, last, None)
            return sequence([self._without_drift(whole, sweep, homes), rest])

        homes: list[Buffer] = [
            self.nest.registers("partial", dtype, rows * width) for _, dtype in types
        ]
        stage = self._without_repeats(factored(sch, homes), first_row, sweep)
        with self.nest.reusing_stack():
            self.nest.add(tvm_ffi.structural_map(stage, (tirx.For, peel)))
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
    """Rows that are one block, as the loops over planes and blocks would cost them dearly."""

    has_planes = False

    def is_crowded(self, sweep: Pass) -> bool:
        """One row at a time, the constants would be loaded anew for each."""
        return False

    def _without_drift(self, loop: Stmt, sweep: Pass, partials: Sequence[Buffer]) -> Stmt:
        if sweep.sample or medium_vectors_of(self.kernel.stage, self.decisions, self.cpu) <= CHAIN:
            return loop
        kinds = zip(partials, fold_types(sweep))
        sums = [own for own, (kind, dtype) in kinds if kind == "add" and dtype.startswith("float")]
        return in_chains(self.nest, loop, sums)

    def _single_block(self, width: int) -> Block:
        vectors = self.nest.let("vectors", tirx.truncdiv(self.length, width))
        rest = self.nest.let("rest", self.length - vectors * width)
        return Block(0, self.planes, 0, 0, vectors, width, rest)
