"""Copies: the gather that brings a view into a dense buffer, and the scatter that goes back.

Strides are in bytes, and may be anything. Into a dense target, the common steps load whole vectors
and shuffle them; other steps fill a vector one element at a time. A last vector overlaps the one
before it, so no mask is needed. Short rows and strided targets go element by element.
"""

from collections.abc import Callable
from contextlib import ExitStack

from tvm import tirx

from ..codegen.expressions import Expr, express, index
from ..codegen.memory import Prefetch
from ..codegen.nest import Buffer, address_of
from ..codegen.stages import elementwise, shuffle, span
from ..cpu import Cpu
from ..dtypes import ITEMSIZE, stored_as
from ..kernel import KEPT, LENGTH, Copy
from .grid import Grid, ceil_div

STEPS = (1, 0, -1, 2, 3, 4)
"""In elements. A cast has only the first two, as there are many pairs of dtypes."""
MOST_GATHERED = 16


class Copies(Grid):
    strides_in_bytes = True

    def __init__(self, kernel: Copy, cpu: Cpu) -> None:
        super().__init__(kernel, cpu)
        self.dtypes = {name: dtype for name, _, dtype in self.program.arrays}
        self.lanes = cpu.vector_bytes // max(map(ITEMSIZE.__getitem__, self.dtypes.values()))
        self.steps = STEPS if kernel.source == kernel.target else STEPS[:2]
        (self.value,) = self.program.results.values()

    def run(self) -> None:
        def has_step(name: str, step: int) -> Expr:
            return tirx.EQ(self.strides[name][LENGTH], index(step * ITEMSIZE[self.dtypes[name]]))

        with ExitStack() as others:
            for step in (*self.steps, None):
                lanes = min(self.lanes, MOST_GATHERED) if step is None else self.lanes
                suits = [has_step("target", 1), self.length > lanes]
                suits += [] if step is None else [has_step("source", step)]
                with self.nest.when(tirx.all(*suits)), self.nest.loop("row", self.outputs) as row:
                    self._copy_vectors(row, step, lanes)
                others.enter_context(self.nest.otherwise())
            with (
                self.nest.loop("row", self.outputs) as row,
                self.nest.loop("at", self.length) as at,
            ):
                self._copy_element(row, at)

    def _at(self, name: str, row: Expr, position: Expr) -> Buffer:
        strides = self.strides[name]
        start = address_of(self.memory.arrays[name], index(0)) + row * strides[KEPT]
        address = start + position * strides[LENGTH]
        return self.nest.at_address(name, stored_as(self.dtypes[name]), address)

    def _converted(self, element: Expr) -> Expr:
        return express(self.value, lambda value: element if value.op == "operand" else None)

    def _copy_element(self, row: Expr, at: Expr) -> None:
        value = self._converted(self._at("source", row, at)[index(0)])
        self.nest.add(tirx.BufferStore(self._at("target", row, at), value, [index(0)]))

    def _copy_vectors(self, row: Expr, step: int | None, lanes: int) -> None:
        # A load with gaps ends after its last element, so it must not hold the row's last.
        spares_last = step is not None and step > 1
        count = self.length - int(spares_last)
        with self.nest.loop("group", ceil_div(count, lanes)) as group:
            start = self.nest.let("start", tirx.min(group * lanes, count - lanes))
            loaded = self.nest.registers("loaded", stored_as(self.dtypes["source"]), lanes)
            self._load(loaded, lambda lane: self._at("source", row, start + lane), step, lanes)
            target = (self._at("target", row, start), index(0))
            if step == 1:
                self._prefetch_next_row(row, start)
            self.nest.add(
                elementwise(1, lanes, lambda lane: [self._converted(loaded[lane])], [target])
            )
        if spares_last:
            self._copy_element(row, count)

    def _prefetch_next_row(self, row: Expr, position: Expr) -> None:
        """The hardware takes too long to find each short row by itself."""
        for name, dtype in self.dtypes.items():
            ahead = tirx.truncdiv((row + 1) * self.strides[name][KEPT], ITEMSIZE[dtype])
            self.nest.add(tirx.Evaluate(self.memory.touch(Prefetch(name, ahead, 3), position)))

    def _load(
        self, loaded: Buffer, source_at: Callable[[int], Buffer], step: int | None, lanes: int
    ) -> None:
        if step is None:
            for lane in range(lanes):
                self.nest.add(tirx.BufferStore(loaded, source_at(lane)[index(0)], [index(lane)]))
            return
        source = source_at(lanes - 1 if step < 0 else 0)
        if step:
            vectors = [source[span(part * lanes, lanes)] for part in range(abs(step))]
            vector = shuffle(vectors, range(abs(step) * lanes)[::step])
        else:
            vector = tirx.Broadcast(source[index(0)], lanes)
        self.nest.add(tirx.BufferStore(loaded, vector, [span(0, lanes)]))
