"""Turn one op on one box into kernel launches."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ..cpu import Cpu
from ..dtypes import ITEMSIZE
from ..kernel import OUTER_AXES, POSITION, Decisions, Geometry, Kernel, Task
from ..maths.declare import OPS, Role
from ..maths.program import Program, trace
from ..schedules.space import ANY_SIZE, PATTERN_NAMES, lanes_of
from .boxes import SCRATCH, Box, Cut, Start
from .cuts import Sizing
from .frames import Frame, Indirect, fit, named, round_up

CACHE_BYTES = 32 << 20
"""Calls that touch more than this get the decisions for size "memory"."""


class Launch(NamedTuple):
    kernel: Kernel
    decisions: Decisions
    geometry: Geometry
    arrays: tuple[Start, ...]
    threads: int  # the most that would pay


class Step(NamedTuple):
    op: str
    dtype: str
    stage: str

    @property
    def program(self) -> Program:
        return trace(*self)

    @property
    def partial(self) -> "Step":
        """The step that reduces the same input to a state."""
        statistic = OPS[self.op].statistic
        assert statistic is not None
        return self._replace(op=statistic.name)

    @property
    def is_minor(self) -> bool:
        """Whether the step only ever sees small arrays."""
        return self.stage == "finish" or self.op == "widen"

    @property
    def patterns(self) -> tuple[str, ...]:
        """The patterns worth a kernel of their own. Others stand in for the rest."""
        if self.is_minor:
            return ("rows", "long_rows", "narrow_columns")
        unused = {"short_rows"} if OPS[self.op].for_training else set()
        if self.stage == "apply":
            unused = {"short_rows", "medium_rows", "narrow_columns"}
        elif OPS[self.op].statistic and self.partial == self:
            unused = {"short_rows", "medium_rows"}
        return tuple(name for name in PATTERN_NAMES if name not in unused)

    def size_class(self, of_call: str, pattern: str) -> str:
        return "cache" if self.is_minor or pattern in ANY_SIZE else of_call


@dataclass
class Planner:
    cpu: Cpu
    decide: Callable[[Task], Decisions]
    offers: Callable[[Kernel, Decisions], bool]  # whether an optional kernel can be had
    thread_work: int  # the work at which a second thread starts to pay
    size: int  # elements per output in the whole call
    budget: int  # bytes of scratch space
    size_class: str
    may_stream: bool
    launches: list[Launch] = field(default_factory=list)
    scratch: int = 0

    def plan(self, step: Step, box: Box) -> None:
        program = step.program
        box = self._tidy(step, box)
        sizing = self._sizing(step, box)
        if not program.passes:
            self._map(step, sizing)
            return
        if sizing.is_split_by_parameters(self.budget - self.scratch):
            parameters = named(program, Role.PARAMETER)
            self.plan(step, self._repeated(step, box, parameters, len(box.axes) - 1))
            return
        state_bytes = sum(ITEMSIZE[each.dtype] for each in step.partial.program.results)
        outputs = math.prod(axis.size for axis in box.axes if not axis.reduced)
        most_slots = (self.budget - self.scratch) // 2 // (state_bytes * outputs)
        if sizing.lifts_inner() and most_slots >= (2 + 2 * program.maps) * box.axes[-1].size:
            inner = len(box.axes) - 1
            self._reduce_in_parts(step, box, [inner], None)
        elif parts := sizing.cut(most_slots):
            self._reduce_in_parts(step, box, *parts)
        else:
            self._launch(step, box)

    def _tidy(self, step: Step, box: Box) -> Box:
        """Only the arrays that `step` uses, on as few axes as they allow."""
        program = step.program
        names = [each.name for each in program.arrays] + [POSITION] * program.indexed
        own = box.renamed({name: name for name in names if name in box.starts})
        return own.simplified(named(program, Role.ELEMENT)[0])

    def _threads(self, program: Program, box: Box) -> int:
        return max(1, int(2 * box.size * program.cost // self.thread_work))

    def _kernel(self, step: Step, frame: Frame) -> Kernel:
        short = frame.pattern == "short_rows"
        size = step.size_class(self.size_class, frame.pattern)
        return Kernel(*step, frame.pattern, size, frame.length.size * short, frame.spread)

    def _sizing(self, step: Step, box: Box) -> Sizing:
        program = step.program
        lanes = lanes_of(program, self.cpu)
        frame = fit(box, program, lanes, step.patterns)
        decisions = self.decide(self._kernel(step, frame).task)
        if frame.pattern == "short_rows" and not self.offers(self._kernel(step, frame), decisions):
            frame = fit(box, program, lanes, step.patterns[1:])
            decisions = self.decide(self._kernel(step, frame).task)
        run = frame.kept.size if frame.is_columns else frame.length.size
        if not (self.may_stream and program.maps and run >= 4 * lanes):
            decisions = {**decisions, "stream": 0}
        return Sizing(box, frame, program, decisions, lanes, self._threads(program, box) > 1)

    def _allocate(self, dtype: str, count: int) -> Start:
        start = Start(SCRATCH, self.scratch // ITEMSIZE[dtype], dtype)
        self.scratch += round_up(count * ITEMSIZE[dtype], 64)
        if self.scratch > self.budget:
            raise Indirect
        return start

    def _with_states(self, step: Step, box: Box, sizes: list[int]) -> tuple[Box, list[str]]:
        """`box` with scratch arrays for partial states, and their names."""
        fields = step.partial.program.results
        count = math.prod(sizes)
        starts = {f"part{i}": self._allocate(each.dtype, count) for i, each in enumerate(fields)}
        return box.with_dense(starts, sizes), list(starts)

    def _reduce_in_parts(self, step: Step, box: Box, lifted: list[int], cut: Cut | None) -> None:
        """Reduce each part to a state, merge the states, and finish or apply them."""
        partial = step.partial
        sizes = [1 if axis.reduced else axis.size for axis in box.kept(lifted).axes]
        if cut:
            sizes[cut.axis] = cut.slots(box.axes[cut.axis].size)
        with_parts, parts = self._with_states(step, box, sizes)
        inputs = {name: name for name in box.starts if not name.startswith("result")}
        producing = with_parts.kept(lifted).renamed(inputs | _as("result", parts))
        if cut is None:
            inner = len(box.axes) - 1
            small = named(partial.program, Role.OUTPUT) * (inner in lifted)
            self.plan(partial, self._repeated(partial, producing, small, inner))
        else:
            self._launch_parts(partial, producing, cut, list(_as("result", parts).values()))

        axes = tuple(axis._replace(size=size) for axis, size in zip(with_parts.axes, sizes))
        others = {name: name for name in box.starts if not name.startswith("state")}
        merging = Box(axes, with_parts.starts).renamed(others | _as("state", parts))
        if step.program.maps:
            kept = [1 if axis.reduced else axis.size for axis in box.axes]
            merged, totals = self._with_states(step, merging, kept)
            states = {name: name for name in _as("state", parts).values()}
            self.plan(
                partial._replace(stage="finish"), merged.renamed(states | _as("result", totals))
            )
            applying = box.with_dense({name: merged.starts[name] for name in totals}, kept)
            applying = applying.renamed(others | _as("state", totals))
            self.plan(step._replace(stage="apply"), applying)
            axes = tuple(axis._replace(size=size) for axis, size in zip(applying.axes, kept))
            merging = Box(axes, applying.starts)
        if step._replace(stage="finish").program.results:
            self.plan(step._replace(stage="finish"), merging)

    def _map(self, step: Step, sizing: Sizing) -> None:
        box = sizing.box
        small = named(step.program, Role.OUTPUT)
        if small and sizing.lifts_inner():
            inner = len(box.axes) - 1
            copies = box.size // box.axes[-3].size * 8 * len(step.program.inputs)
            if self.scratch + copies <= self.budget:
                self.plan(step, self._repeated(step, box.kept([inner]), small, inner))
                return
        parts = sizing.cut(2**62)
        cut = parts and parts[1]
        if not cut:
            self._launch(step, box)
            return
        self._launch_parts(step, box, cut, [])

    def _launch_parts(self, step: Step, box: Box, cut: Cut, states: list[str]) -> None:
        even, *rest = cut.apply(box, states)
        if cut.fold > 1 and len(even.axes) > len(box.axes):
            even = self._repeated(step, even, named(step.program, Role.OUTPUT), cut.axis + 2)
        for part in (even, *rest):
            self._launch(step, self._tidy(step, part))

    def _repeated(self, step: Step, box: Box, names: list[str], along: int | None) -> Box:
        """`box` with these inputs copied to scratch: dense, widened, repeated `along` an axis."""
        for name, _, dtype in step.program.inputs:
            if name in names:
                sizes = [
                    axis.size if axis.stride(name) or i == along else 1
                    for i, axis in enumerate(box.axes)
                ]
                copied = box.with_dense({"copy": self._allocate(dtype, math.prod(sizes))}, sizes)
                axes = tuple(
                    axis._replace(size=size, reduced=True) for axis, size in zip(copied.axes, sizes)
                )
                copy = Step("widen", box.starts[name].dtype, "whole")
                moving = Box(axes, copied.starts).renamed({name: "source", "copy": "result0"})
                self._launch(copy, self._tidy(copy, moving))
                box = copied.renamed(
                    {own: own for own in box.starts if own != name} | {"copy": name}
                )
        return box

    def _launch(self, step: Step, box: Box) -> None:
        program = step.program
        narrow = [each.name for each in program.inputs if each.dtype != box.starts[each.name].dtype]
        sizing = self._sizing(step, self._repeated(step, box, narrow, None))
        kept = sizing.frame.kept
        if kept.size > 1:
            gapped = [name for name in named(program, Role.OUTPUT) if kept.stride(name) != 1]
            if gapped:
                along = next(i for i, axis in enumerate(sizing.box.axes) if axis is kept)
                sizing = self._sizing(step, self._repeated(step, sizing.box, gapped, along))
        box, frame = sizing.box, sizing.frame
        per_output = named(program, Role.OUTPUT) * (frame.kept.size > 1)
        if not sizing.span_fits() or any(frame.kept.stride(name) != 1 for name in per_output):
            raise Indirect
        names = [each.name for each in program.arrays]
        kernel = self._kernel(step, frame)
        shape = tuple(axis.size for axis in frame.axes)
        strides = tuple(
            tuple(axis.stride(name) for axis in frame.axes) for name in (*names, POSITION)
        )
        looped = frame.outer[:-OUTER_AXES]
        threads = min(self._threads(program, box), sizing.most_threads())
        threads //= math.prod(axis.size for axis in looped)
        for corner in itertools.product(*(range(axis.size) for axis in looped)):
            part = box
            for axis, steps in zip(looped, corner):
                part = part.moved(axis, steps)
            origin = part.starts[POSITION].offset if program.indexed else 0
            geometry = Geometry(shape, sizing.tile(), self.size, sizing.ahead(), origin, strides)
            exact = (
                replace(kernel, fixed=geometry.flat()) if sizing.decisions.get("fixed") else kernel
            )
            arrays = tuple(part.starts[name] for name in names)
            self.launches.append(Launch(exact, sizing.decisions, geometry, arrays, threads))


def _as(prefix: str, names: list[str]) -> dict[str, str]:
    return {name: f"{prefix}{i}" for i, name in enumerate(names)}
