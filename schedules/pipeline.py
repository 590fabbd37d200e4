"""Pipelined rows: the last pass over a row shares its loop with work on two other rows.

One after another, the passes leave first the arithmetic and then the memory idle. Here a tile is
cut into batches of rows. The last pass over a batch carries the first pass over the next batch,
and the map of the one before. Rows in doubt, and those at a tile's ends, are finished as usual.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from tvm import tirx

from ..codegen.expressions import Expr, copied_to, followed_by, index
from ..codegen.memory import Prefetch
from ..codegen.nest import Buffer
from ..dtypes import ITEMSIZE
from ..expr.program import Pass, Role
from ..expr.values import Value, walk
from ..kernel import KEPT
from .grid import ceil_div
from .rows import Rows
from .space import FAR, NONE
from .tile import Place

BATCH_BYTES = 16 << 10
"""Enough rows to share the steps that are taken once per output."""


class PipelinedRows(Rows):
    carrier: Pass  # the last
    leader: Pass | None  # the one that runs a batch ahead
    joint: Pass  # the folds of both
    deferred: list[Value]  # the map, if it can run a batch behind
    behind: list[Value]  # that, in the copy of the loop that does carry it
    lasting: dict[Value, Buffer]  # what one batch leaves for another

    def run(self) -> None:
        *earlier, self.carrier = self.program.sweeps
        self.leader = next((each for each in earlier if _needs_no_fold(each)), None)
        self.ahead = self.leader.folds if self.leader else ()
        self.joint = self.carrier._replace(folds=(*self.ahead, *self.carrier.folds))
        results = self.program.usual[0].results.items()
        maps = [value for (_, role, _), value in results if role is Role.ELEMENT]
        # Streaming stores must be aligned, which those of another row's loop are not.
        self.deferred = maps if len(maps) == 1 and not self.decisions["stream"] else []
        self.behind = []

        lasting = (*self.ahead, *self.per_output_inputs(self.deferred))
        self.lasting = {value: self.tile_array(value.dtype, self.lanes) for value in lasting}
        self.prepare(self.leader.terms if self.leader else [])
        self.pending = self.nest.registers("pending", "int32", 1)
        self._set_pending(0)
        self.batch = self._rows_in_batch()
        with self.nest.loop("batch", ceil_div(self.outputs, self.batch)) as self.number:
            first = self.nest.let("first", self.number * self.batch)
            self.remaining = self.nest.let("remaining", self.outputs - first)
            self.narrow_to(first, self.batch, lambda name: self.offset(name, Place(index(1))))
            for arrays in (self.stored, self.lasting):
                arrays |= {value: self.nest.moved(own, first) for value, own in arrays.items()}
            super().run()

    def _rows_in_batch(self) -> Expr:
        rows, itemsize = self.decisions["rows"], ITEMSIZE[self.program.arrays[0].dtype]
        in_group = self.planes * self.length * (rows * itemsize)
        groups = tirx.truncdiv(index(BATCH_BYTES), in_group)
        return self.nest.let("batch", tirx.max(groups, 1) * rows)

    def _set_pending(self, flag: int) -> None:
        """Whether the batch before still waits for its map."""
        self.nest.add(tirx.BufferStore(self.pending, tirx.const(flag, "int32"), [index(0)]))

    def _next(self, row: Expr) -> Expr:
        """The same row of the next batch. Past the tile's end, its last row stands in."""
        return tirx.min(row + self.batch, self.remaining - 1)

    def array_for(self, value: Value) -> Buffer:
        return self.lasting[value] if value in self.lasting else super().array_for(value)

    def run_pass(self, sweep: Pass) -> None:
        if sweep is self.leader:
            with self.nest.when(self.number < 1):
                super().run_pass(sweep)
        elif sweep is not self.carrier:
            super().run_pass(sweep)
        elif not self.deferred:
            super().run_pass(self.joint)
        else:
            self.prepare(sweep.terms)
            with self.nest.when(self.pending[index(0)] > 0):
                self.behind = self.deferred
                super().run_pass(self.joint)
                self.behind = []
            with self.nest.otherwise():
                super().run_pass(self.joint)
            self._set_pending(0)

    def map(self, name: str, value: Value) -> None:
        if value not in self.deferred:
            super().map(name, value)
            return
        with self.nest.when(self.remaining < 2 * self.batch):  # No whole batch follows to carry it.
            super().map(name, value)
        with self.nest.otherwise():
            self._set_pending(1)

    def takes_turns(self, sweep: Pass) -> bool:
        """Three rows' worth of work leaves no registers for more."""
        return sweep is self.joint or super().takes_turns(sweep)

    @contextmanager
    def holding(self, terms: Iterable[Value], outputs: Sequence[Expr]) -> Iterator[None]:
        """This batch's rows, then those of the next, and those of the one before."""
        before = self.stored
        self.stored = before | self.lasting
        others = [*map(self._next, outputs), *(row - self.batch for row in outputs)]
        with super().holding([*terms, *self.behind], [*outputs, *others]):
            yield
        self.stored = before

    def term(self, fold: Value, at: Place) -> Expr:
        rows = self.decisions["rows"]
        if fold in self.ahead and self.sweep is self.joint:
            return super().term(
                fold, at._replace(output=self._next(at.output), held=at.held + rows)
            )
        term = super().term(fold, at)
        if self.behind and fold is self.joint.folds[-1]:
            at = at._replace(output=at.output - self.batch, held=at.held + 2 * rows)
            name = next(each.name for each in self.program.results if each.role is Role.ELEMENT)
            store = copied_to(self.element(name, at), self.express(self.behind[0], at))
            return followed_by(term, lambda _: store)
        return term

    def fold(self, sweep: Pass) -> None:
        self.sweep = sweep
        super().fold(sweep)

    def accumulate_rows(
        self, sweep: Pass, blocks: Sequence[Expr], row: Expr, first: Expr, last: Expr
    ) -> None:
        if sweep is self.joint and self.leader:
            with self.nest.when(row + self.batch < self.remaining):
                super().accumulate_rows(self.leader, blocks, row + self.batch, first, last)
            sweep, blocks = self.carrier, blocks[len(self.ahead) :]
        super().accumulate_rows(sweep, blocks, row, first, last)

    def prefetch_in(self, sweep: Pass | None) -> list[Prefetch]:
        """Ahead of the row that is read first."""
        choice = self.decisions["prefetch"]
        if sweep is not self.joint or choice == NONE:
            return []
        pitch = self.strides[self.memory.lead][KEPT]
        ahead = self.batch * pitch if choice == FAR else self.geometry.ahead
        return [each._replace(ahead=ahead) for each in self.input_prefetches()]


def _needs_no_fold(sweep: Pass) -> bool:
    return all(value.op != "fold" for value in walk(sweep.terms))
