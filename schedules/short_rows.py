"""Short rows: too short to fill a vector, so they are vectorised across rows.

The tile is transposed into a buffer on the stack, with the row length compiled into the
shuffles. From there on it is a panel of columns.
"""

from tvm import tirx

from ..compiler.expressions import Expr
from ..compiler.nest import Buffer, cursor
from ..compiler.stages import elementwise, shuffle, span
from ..dtypes import stored_as
from ..maths.declare import Role
from ..maths.values import Value
from .columns import Columns
from .runs import stride_over
from .space import SHORT_CAPACITY
from .tile import Place


class ShortRows(Columns):
    has_planes = False
    capacity = SHORT_CAPACITY

    def run(self) -> None:
        self.transposed: dict[str, Buffer] = {}
        for name, role, dtype in self.program.inputs:
            if role is Role.ELEMENT:
                size = self.kernel.length * self.capacity
                self.transposed[name] = self.nest.stack_array(name, stored_as(dtype), size)
                self._transpose_in(name)
        super().run()

    def element(self, name: str, at: Place) -> Expr:
        if name not in self.transposed:
            return super().element(name, at)
        return self.transposed[name][at.position * self.capacity + at.output + at.lane]

    def _part(self, start: Expr, valid: Expr | None, part: int) -> tuple[Expr, Expr | None]:
        """The index and valid lanes of one of the vectors that hold a group of rows."""
        length, skipped = self.kernel.length, part * self.lanes
        return span(
            start * length + skipped, self.lanes
        ), None if valid is None else valid * length - skipped

    def _transpose_in(self, name: str) -> None:
        start, length, source = cursor(), self.kernel.length, self.memory.arrays[name]

        def group(valid: Expr | None) -> None:
            parts = [
                self.nest.hold("part", self.memory.load(source, *self._part(start, valid, part)))
                for part in range(length)
            ]
            for position in range(length):
                column = shuffle(parts, range(position, length * self.lanes, length))
                at = span(start + position * self.capacity, self.lanes)
                self.nest.add(tirx.BufferStore(self.transposed[name], column, [at]))

        stride_over(self.nest, self.outputs, self.lanes, start, group)

    def map(self, name: str, value: Value) -> None:
        start, length, lanes = cursor(), self.kernel.length, self.lanes
        result = self.memory.arrays[name]
        columns = self.nest.stack_array("columns", str(result.ty.dtype), length * self.capacity)
        with self.nest.loop("position", length) as position:
            stage = elementwise(
                1,
                lanes,
                lambda lane: [self.express(value, Place(start, 0, position, lane))],
                [(columns, position * self.capacity + start)],
            )
            self.across(lanes, start, lambda _: self.nest.add(stage))

        def group(valid: Expr | None) -> None:
            parts = [
                columns[span(start + position * self.capacity, lanes)] for position in range(length)
            ]
            for part in range(length):
                flat = range(part * lanes, (part + 1) * lanes)
                rows = shuffle(parts, [at % length * lanes + at // length for at in flat])
                self.nest.add(self.memory.store(result, rows, *self._part(start, valid, part)))

        stride_over(self.nest, self.outputs, lanes, start, group)
