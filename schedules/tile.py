"""What all patterns share: the passes over one tile of outputs.

A tile runs the op's passes one after another while its data is in cache. Between passes,
whatever is needed once per output is computed for the whole tile, vectorised across outputs.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import reduce
from operator import or_
from typing import NamedTuple

from tvm import tirx

from ..codegen.expressions import Expr, anywhere, combine, copied_to, express, index, reducer
from ..codegen.memory import Prefetch, lane_mask
from ..codegen.nest import Buffer, Stmt, cursor
from ..codegen.stages import elementwise, span
from ..cpu import Cpu
from ..expr.program import Pass, Program, Role
from ..expr.values import Level, Value, const, walk, where, with_plain_zero
from ..kernel import (
    KEPT,
    LENGTH,
    POSITION,
    Decisions,
    Kernel,
)
from .grid import Grid, ceil_div
from .runs import Run, store_run, stream_run, stride_over
from .space import FAR, NEAR, NONE, capacity_of, lanes_of

ALWAYS = tirx.const(True, "bool")


class Place(NamedTuple):
    """One element of a tile. `lane` is added along the axis that is vectorised."""

    output: Expr
    plane: Expr = 0
    position: Expr = 0
    lane: Expr = 0
    held: Expr = 0  # which of the outputs whose values are held in registers


def reduced_folds(sweep: Pass) -> tuple[Value, ...]:
    """The folds that `rfactor` sees.

    It tries every pair as an argmax, and fails if the first is unsigned. Such a pair gets a third
    fold, which nothing reads and LLVM removes.
    """
    is_unsigned_pair = len(sweep.folds) == 2 and sweep.folds[0].args[0].dtype.startswith("uint")
    return (*sweep.folds, sweep.folds[0]) if is_unsigned_pair else sweep.folds


def fold_types(sweep: Pass) -> tuple[tuple[str, str], ...]:
    return tuple((fold.detail[0], fold.args[0].dtype) for fold in reduced_folds(sweep))


def flag_of(condition: Value) -> Value:
    return where(condition, const(1, "int32"), 0)


class Tile(Grid):
    kernel: Kernel
    across_outputs: bool
    """Whether a vector's lanes hold different outputs, rather than parts of one."""

    def __init__(self, kernel: Kernel, decisions: Decisions, cpu: Cpu) -> None:
        super().__init__(kernel, cpu)
        self.decisions, self.fixed, self.fixed_length = decisions, kernel.fixed, kernel.length
        self.lanes = lanes_of(self.program, cpu)
        self.stored: dict[Value, Buffer] = {}
        self.held: dict[Value, Buffer] = {}
        self.sampled: Expr = None
        self.waiting = None if decisions["stream"] else self.program.waiting
        self.result = next(iter(self.program.results)).name

    @abstractmethod
    def fold(self, sweep: Pass) -> None:
        """Run one pass over the tile, and give each block's result to `accumulate`."""

    def run(self) -> None:
        usual, doubts = self.program.usual
        for sweep in self.program.passes:
            if sweep.when is None:
                self._make_room(sweep)
                self.run_pass(sweep)
        if not doubts:
            self._finish(usual)
            return
        with self._branch(self.nest.when(self._anywhere(reduce(or_, doubts)))):
            for sweep in self.program.passes:
                if sweep.when is not None:
                    self._run_if_needed(sweep, sweep.when)
            self._finish(self.program)
        with self._branch(self.nest.otherwise()):
            self._finish(usual)

    @contextmanager
    def _branch(self, branch: AbstractContextManager[None]) -> Iterator[None]:
        """What is stored inside is not known afterwards."""
        before = dict(self.stored)
        with branch, self.nest.reusing_stack():
            yield
        self.stored = before

    def _make_room(self, sweep: Pass) -> None:
        self.stored |= {fold: self.array_for(fold) for fold in sweep.folds}

    def run_pass(self, sweep: Pass) -> None:
        self.prepare(sweep.terms)
        with self.nest.reusing_stack():
            self.carries = {
                fold: self.tile_array("float64")
                for fold in sweep.folds
                if (fold.detail, fold.dtype) == (("add", False), "float32")
            }
            self.fold(sweep)

    def _run_if_needed(self, sweep: Pass, condition: Value) -> None:
        self._make_room(sweep)
        with self._branch(self.nest.when(self._anywhere(condition))):
            self.run_pass(sweep)
        with self.nest.otherwise():
            self.fill_with_ones(sweep)

    def fill_with_ones(self, sweep: Pass) -> None:
        """A masked load from a page that was never written takes a microsecond, every time.

        Zeros would turn this loop into a call of memset.
        """
        self._per_output([(const(1, fold.dtype), self.stored[fold]) for fold in sweep.folds])

    def _finish(self, program: Program) -> None:
        results = program.results.items()
        write = self._per_output_at_once if self.kernel.stage.op.updates else self._per_output
        write(
            [
                (value, self.memory.arrays[name])
                for (name, role, _), value in results
                if role is Role.OUTPUT
            ]
        )
        for (name, role, _), value in results:
            if role is Role.ELEMENT:
                self.prepare([value])
                self.map(name, value)

    def is_crowded(self, sweep: Pass) -> bool:
        """Whether its constants, as those of `exp` do, leave registers for one accumulator only.

        LLVM would otherwise reload them in every step.
        """
        below = walk(sweep.terms, stop=lambda value: value.level < Level.ELEMENT)
        return self.cpu.has_few_registers and sum(v.level is Level.UNIFORM for v in below) >= 8

    def tile_array(self, dtype: str, spare: int = 0) -> Buffer:
        return self.nest.stack_array("per_output", dtype, capacity_of(self.kernel.stage) + spare)

    def array_for(self, value: Value) -> Buffer:
        return self.tile_array(value.dtype)

    def narrow_to(self, first: Expr, most: Expr, pitch_of: Callable[[str], Expr]) -> None:
        """Make some of the outputs, from `first` on, the whole tile."""
        self.outputs = self.nest.let("outputs", tirx.min(most, self.outputs - first))
        self.origin = self.nest.let("origin", self.origin + first * self.strides[POSITION][KEPT])
        for name, array in self.memory.arrays.items():
            self.memory.arrays[name] = self.nest.moved(array, first * pitch_of(name))

    def is_dense(self, name: str) -> bool:
        """Whether the array's lanes lie side by side, as those of x do."""
        role = self.roles.get(name)
        return role is Role.ELEMENT or (role is Role.PARAMETER and not self.kernel.spread)

    def offset(self, name: str, at: Place) -> Expr:
        """Where `at`, less its lane, lies in an array."""
        kept, planes, length = self.strides[name][KEPT:]
        if self.roles.get(name) in (Role.ELEMENT, Role.PARAMETER):
            step = int(self.is_dense(name))
            kept, length = (step, length) if self.across_outputs else (kept, step)
        return at.output * kept + at.plane * planes + at.position * length

    def element(self, name: str, at: Place) -> Expr:
        spread = self.kernel.spread and self.roles[name] is Role.PARAMETER
        return self.memory.arrays[name][self.offset(name, at) + (0 if spread else at.lane)]

    def term(self, fold: Value, at: Place) -> Expr:
        term = fold.args[0]
        if term is self.waiting:
            return copied_to(self.element(self.result, at), self.express(term, at, in_fold=True))
        if fold.detail[0] == "add" and not self.cpu.has_masks:
            term = with_plain_zero(term)
        return self.express(term, at, in_fold=True)

    def express(self, root: Value, at: Place, in_fold: bool = False) -> Expr:
        per_output = root.level < Level.ELEMENT or self.across_outputs
        output = at.output + (at.lane if per_output else 0)

        def leaf(value: Value) -> Expr | None:
            if value in self.held:
                return self.held[value][at.held]
            if value in self.stored:
                return self.stored[value][output]
            if value is self.waiting and not in_fold:
                return self.element(self.result, at)
            if value.op == "operand":
                if value.level is Level.UNIFORM:
                    return self.scalars[value.detail]
                if value.level is Level.OUTPUT:
                    return self.memory.arrays[value.detail][output]
                return self.element(value.detail, at)
            if value.op == "position":
                step = index(0) if self.across_outputs else self.strides[POSITION][-1]
                start = self.offset(POSITION, at._replace(output=0))
                return start.astype("int32") + at.lane.astype("int32") * step.astype("int32")
            if value.op == "origin":
                step = self.strides[POSITION][KEPT]  # AVX2 has no product of int64 vectors.
                return self.origin + at.output * step + (at.lane * step if per_output else 0)
            if value.op == "extent":
                return self.planes * self.length
            return {"size": self.geometry.size, "sampled": self.sampled}.get(value.op)

        return express(root, leaf)

    def per_output_inputs(self, terms: Iterable[Value]) -> list[Value]:
        below = walk(terms, stop=lambda value: value.level < Level.ELEMENT)
        return [value for value in below if value.level is Level.OUTPUT]

    @contextmanager
    def holding(self, terms: Iterable[Value], outputs: Sequence[Expr]) -> Iterator[None]:
        """Keep what `terms` need of these outputs in registers. LLVM would reload it each step."""
        for value in self.per_output_inputs(terms):
            self.held[value] = own = self.nest.registers("held", value.dtype, len(outputs))
            for slot, output in enumerate(outputs):
                self.nest.add(tirx.BufferStore(own, self.stored[value][output], [index(slot)]))
        yield
        self.held.clear()

    def prepare(self, terms: Iterable[Value]) -> None:
        """Compute, once per output, what `terms` would otherwise compute once per element."""
        needed = [value for value in self.per_output_inputs(terms) if value not in self.stored]
        arrays = {value: self.array_for(value) for value in needed}
        self._per_output(list(arrays.items()))
        self.stored |= arrays

    def _stage(
        self, start: Expr, values: Sequence[Value], places: Sequence[tuple[Buffer, Expr]]
    ) -> Stmt:
        return elementwise(
            1,
            self.lanes,
            lambda lane: [self.express(value, Place(start, lane=lane)) for value in values],
            places,
        )

    def _run_across(self, start: Expr, *stages: Stmt) -> None:
        def step(valid: Expr | None) -> None:
            for stage in stages:
                self.nest.add(self.memory.access(stage, valid))

        self.across_with_masks(self.lanes, start, step)

    def _per_output(self, targets: Sequence[tuple[Value, Buffer]]) -> None:
        if targets:
            start, (values, arrays) = cursor(), zip(*targets)
            self._run_across(start, self._stage(start, values, [(each, start) for each in arrays]))

    def _per_output_at_once(self, targets: Sequence[tuple[Value, Buffer]]) -> None:
        """Compute all before storing any, as the arrays may be those that the values read."""
        if targets:
            start, (values, arrays) = cursor(), zip(*targets)
            new = [self.nest.registers("new", value.dtype, self.lanes) for value in values]
            computing = self._stage(start, values, [(each, index(0)) for each in new])
            places = [(each, start) for each in arrays]
            storing = elementwise(1, self.lanes, lambda lane: [each[lane] for each in new], places)
            self._run_across(start, computing, storing)

    def _anywhere(self, condition: Value) -> Expr:
        """Whether `condition` holds for any output of the tile."""
        lanes, start, only = self.lanes, cursor(), [index(0)]
        flags, seen = (self.nest.registers("flags", "int32", size) for size in (lanes, 1))
        stage = self._stage(start, [flag_of(condition)], [(flags, index(0))])
        self.nest.add(tirx.BufferStore(seen, tirx.const(0, "int32"), only))

        def step(valid: Expr | None) -> None:
            self.nest.add(self.memory.access(stage, valid))
            found = flags[span(0, lanes)] > tirx.Broadcast(tirx.const(0, "int32"), lanes)
            found = found if valid is None else tirx.And(found, lane_mask(valid, lanes))
            self.nest.add(
                tirx.BufferStore(seen, seen[only] | anywhere(found).astype("int32"), only)
            )

        self.across_with_masks(lanes, start, step)
        return seen[only] > 0

    def across(self, width: int, start: Expr, step: Callable[[Expr | None], None]) -> None:
        """Step `start` over the tile's outputs; `step` is told how many lanes are valid."""
        if self.cpu.has_masks:
            self.across_with_masks(width, start, step)
        else:
            stride_over(self.nest, self.outputs, width, start, step)

    def across_with_masks(self, width: int, start: Expr, step: Callable[[Expr], None]) -> None:
        """Half the code, for steps that are too rare for their masks to cost much."""
        with self.nest.loop("group", ceil_div(self.outputs, width)) as group:
            self.nest.add(tirx.Bind(start, group * width))
            step(self.nest.let("valid", self.outputs - start))

    def reduce(self, sweep: Pass, terms: Sequence[Expr], axes: Sequence[Expr]) -> Expr:
        return reducer(fold_types(sweep))(tuple(terms), axis=axes)

    def accumulate(
        self, sweep: Pass, blocks: Sequence[Expr], at: Expr, first: Expr, last: Expr
    ) -> None:
        """Merge one block's results into the tile's. Sums of float32 are carried in float64."""
        nest = self.nest

        def typed(value: Expr, buffer: Buffer) -> Expr:
            return value.astype(buffer[at].ty)

        for fold, block in zip(sweep.folds, blocks):
            home, kind = self.stored[fold], fold.detail[0]
            carry: Buffer = self.carries.get(fold, home)
            block = nest.hold("block", block)

            with nest.when(tirx.all(first, last)):
                nest.add(tirx.BufferStore(home, typed(block, home), [at]))
            with nest.otherwise():
                merged = combine(kind, carry[at], typed(block, carry))
                merged = nest.hold("merged", tirx.Select(first, typed(block, carry), merged))
                nest.add(tirx.BufferStore(carry, merged, [at]))
                if carry is not home:
                    with nest.when(last):
                        nest.add(tirx.BufferStore(home, typed(merged, home), [at]))

    def prefetch_in(self, sweep: Pass | None) -> list[Prefetch]:
        """Near prefetches go in the first pass. Far ones go in the last, while memory is idle."""
        choice = self.decisions["prefetch"]
        sweeps: Sequence[Pass | None] = self.program.sweeps or (None,)
        # With one pass and a map, it is the map that leaves the input's stream idle.
        busy = None if self.program.maps and len(sweeps) == 1 else sweeps[-1]
        # Columns that are read again may have left the cache, and the hardware cannot follow them.
        again = self.across_outputs and sweep is not None and sweep.when is not None
        chosen = again or sweep is {NEAR: sweeps[0], FAR: busy}.get(choice, ())
        prefetches = self.input_prefetches() if chosen and choice != NONE else []
        if self.decisions["claim"] and not self.decisions["stream"] and sweep is sweeps[-1]:
            ahead = 0 if sweep and not self.waiting else self.geometry.ahead
            written = (each.name for each in self.program.results if each.role is Role.ELEMENT)
            prefetches += [Prefetch(name, ahead, 3, write=True) for name in written]
        return prefetches

    def input_prefetches(self) -> list[Prefetch]:
        locality = 3 if self.decisions["prefetch"] == NEAR else 2
        return [
            Prefetch(name, self.geometry.ahead, locality)
            for name, role, _ in self.program.inputs
            if (role is Role.ELEMENT or name in self.kernel.stage.broadcasting)
            and self.is_dense(name)
        ]

    def map(self, name: str, value: Value) -> None:
        """Write `value` for every element of the tile."""
        with self.nest.loop("plane", self.planes) as plane:
            self._map_plane(name, value, plane)

    def _map_plane(self, name: str, value: Value, plane: Expr) -> None:
        across = self.across_outputs
        count, length = (self.length, self.outputs) if across else (self.outputs, self.length)
        result, vectors = self.memory.arrays[name], self.decisions["unroll"]
        if self.decisions["stream"]:
            seam = self.nest.stack_array("seam", str(result.ty.dtype), 2 * vectors * self.lanes)
        with self.nest.loop("run", count) as number, self.holding([value] * (not across), [number]):

            def at(start: Expr, lane: Expr = 0) -> Place:
                output, position = (start, number) if across else (number, start)
                return Place(output, plane, position, lane)

            run = Run(
                result,
                self.nest.let("offset", self.offset(name, at(index(0)))),
                length,
                vectors,
                self.lanes,
                lambda start, lane: self.express(value, at(start, lane)),
                self.prefetch_in(None),
            )
            if self.decisions["stream"]:
                dense = tirx.EQ(self.strides[name][LENGTH if across else KEPT], length)
                neighbours = (tirx.all(dense, number > 0), tirx.all(dense, number < count - 1))
                stream_run(self.nest, self.memory, run, seam, *neighbours)
            else:
                store_run(self.nest, self.memory, run)
