"""Short rows: too short to fill a vector, so they are vectorised across rows.

One vector's worth of rows at a time is transposed, with the row length compiled into the
shuffles. From there on it is a panel of columns that never leaves the registers.
"""

from collections.abc import Callable, Sequence

from tvm import tirx

from ..codegen.expressions import Expr, index
from ..codegen.memory import Prefetch
from ..codegen.nest import CACHE_LINE, Buffer
from ..codegen.stages import elementwise, shuffle, span
from ..dtypes import ITEMSIZE, stored_as
from ..expr.program import Pass, Role
from ..expr.values import Value
from .columns import Columns
from .grid import ceil_div
from .tile import ALWAYS, Place


class ShortRows(Columns):
    has_planes = False

    def run(self) -> None:
        self.waiting = None
        with self.nest.loop("group", ceil_div(self.outputs, self.lanes)) as group:
            self.narrow_to(self.nest.let("first", group * self.lanes), self.lanes, self._pitch_of)
            self.transposed = {
                name: self._read(name, stored_as(dtype))
                for name, _, dtype in self.program.inputs
                if self.is_dense(name)
            }
            super().run()

    def _pitch_of(self, name: str) -> int:
        return self.kernel.length if self.is_dense(name) else int(self.roles[name] is Role.OUTPUT)

    def tile_array(self, dtype: str, spare: int = 0) -> Buffer:
        return self.nest.registers("per_output", dtype, self.lanes)

    def element(self, name: str, at: Place) -> Expr:
        if name not in self.transposed:
            return super().element(name, at)
        return self.transposed[name][at.position * self.lanes + at.output + at.lane]

    def _whole_or_masked(self, step: Callable[[Expr | None], None]) -> None:
        with self.nest.when(self.outputs < self.lanes):
            step(self.outputs)
        with self.nest.otherwise():
            step(None)

    def across(self, width: int, start: Expr, step: Callable[[Expr | None], None]) -> None:
        self.nest.add(tirx.Bind(start, index(0)))
        step(self.outputs)

    across_with_masks = across

    def fold(self, sweep: Pass) -> None:
        self.sampled = self.length
        self.fold_block(sweep, index(0), index(0), self.length, 1, ALWAYS, ALWAYS)

    def prefetch_in(self, sweep: Pass | None) -> list[Prefetch]:
        return []

    def _vectors(self, valid: Expr | None) -> list[tuple[Expr, Expr | None]]:
        """The index and the valid lanes of each vector that holds a share of `valid` rows."""
        length = self.kernel.length
        return [
            (span(start, self.lanes), None if valid is None else valid * length - start)
            for start in range(0, length * self.lanes, self.lanes)
        ]

    def _read(self, name: str, dtype: str) -> Buffer:
        size, source = self.kernel.length * self.lanes, self.memory.arrays[name]
        panel, places = self.nest.registers(name, dtype, size), self._vectors(None)

        def load(valid: Expr | None) -> None:
            for at, left in self._vectors(valid):
                self.nest.add(tirx.BufferStore(panel, self.memory.load(source, at, left), [at]))

        for line in range(0, size, CACHE_LINE // ITEMSIZE[dtype]):
            ahead = Prefetch(name, self.geometry.ahead, 3)
            self.nest.add(tirx.Evaluate(self.memory.touch(ahead, index(line))))
        self._whole_or_masked(load)
        columns = self._unzipped([panel[at] for at, _ in places])
        for column, (at, _) in zip(columns, places):
            self.nest.add(tirx.BufferStore(panel, column, [at]))
        return panel

    def _picked(self, vectors: Sequence[Expr], lanes: Sequence[int]) -> list[Expr]:
        """These lanes of `vectors`, as vectors again."""
        return [
            self.nest.hold("picked", shuffle(vectors, lanes[start : start + self.lanes]))
            for start in range(0, len(lanes), self.lanes)
        ]

    def _unzipped(self, rows: list[Expr]) -> list[Expr]:
        """Columns from rows. Halving an even length first saves most of the shuffles."""
        length, flat = len(rows), range(len(rows) * self.lanes)
        if length % 2:
            return [self._picked(rows, flat[position::length])[0] for position in range(length)]
        even, odd = (self._unzipped(self._picked(rows, flat[side::2])) for side in (0, 1))
        return [column for pair in zip(even, odd) for column in pair]

    def _zipped(self, columns: list[Expr]) -> list[Expr]:
        ways, size = len(columns), len(columns) * self.lanes
        if ways % 2 == 0:
            ways, columns = 2, [*self._zipped(columns[::2]), *self._zipped(columns[1::2])]
        return self._picked(
            columns, [at % ways * (size // ways) + at // ways for at in range(size)]
        )

    def map(self, name: str, value: Value) -> None:
        length, lanes, result = self.kernel.length, self.lanes, self.memory.arrays[name]
        panel = self.nest.registers("columns", str(result.ty.dtype), length * lanes)
        with self.nest.loop("position", length, unrolled=True) as position:
            self.nest.add(
                elementwise(
                    1,
                    lanes,
                    lambda lane: [self.express(value, Place(index(0), 0, position, lane))],
                    [(panel, position * lanes)],
                )
            )
        rows = self._zipped([panel[at] for at, _ in self._vectors(None)])

        def store(valid: Expr | None) -> None:
            for vector, place in zip(rows, self._vectors(valid)):
                self.nest.add(self.memory.store(result, vector, *place))

        self._whole_or_masked(store)
