"""When to cut the reduced axes into parts, and how large a tile should be.

Cuts depend on shapes and on the machine, never on the thread count, so neither do results.
"""

import math
import os
from typing import NamedTuple

from ..dtypes import ITEMSIZE
from ..kernel import POSITION, TILE_CAPACITY, Decisions
from ..maths.declare import Role
from ..maths.program import Program
from ..schedules.space import CHAIN, FAR
from .boxes import Axis, Box, Cut
from .frames import Frame, named, round_up

CORES = os.cpu_count() or 1
SECOND_PASS_BYTES = 512 << 10
"""Data that is read twice should still be in the second-level cache."""
STRIP = 256
"""The columns that are read twice together."""
NARROWEST_STRIP_BYTES = 512
MOST_STRIPED_BYTES = 7 << 20
PART_BYTES = 1 << 20
"""Small enough that a conditional pass finds the part in cache."""
SMALLEST_PART_BYTES = 8 << 10
FLOAT64_BLOCKS = 256
"""float64 has no wider type to carry its sums, so only this many blocks are added in a row."""


def _index(box: Box, axis: Axis) -> int:
    return next(i for i, own in enumerate(box.axes) if own is axis)


class Sizing(NamedTuple):
    box: Box
    frame: Frame
    program: Program
    decisions: Decisions
    lanes: int
    parallel: bool

    @property
    def itemsize(self) -> int:
        return next(
            ITEMSIZE[each.dtype] for each in self.program.arrays if each.role is Role.ELEMENT
        )

    @property
    def rereads(self) -> bool:
        return len(self.program.sweeps) + self.program.maps > 1

    @property
    def group(self) -> int:
        """Outputs that are computed together."""
        if self.frame.pattern in ("medium_rows", "rows", "long_rows"):
            return self.decisions["rows"]
        return self.lanes * self.decisions["vectors"]

    def tile(self) -> int:
        frame = self.frame
        capacity = frame.kept.size if frame.pattern == "short_rows" else TILE_CAPACITY
        resident = frame.per_output
        if frame.is_columns and not self.rereads:
            resident = min(resident, self.decisions["block"])
        fitting = (self.decisions["tile"] << 10) // (resident * self.itemsize)
        tiles = -(
            -frame.kept.size // max(self.group, min(capacity, fitting) // self.group * self.group)
        )
        if self.parallel and tiles * frame.repeats < 16 * CORES:
            tiles = round_up(tiles, CORES // math.gcd(CORES, frame.repeats))
        return round_up(-(-frame.kept.size // tiles), self.group)

    def ahead(self) -> int:
        frame, lead = self.frame, named(self.program, Role.ELEMENT)[0]
        near = self.decisions["distance"] // self.itemsize
        row = frame.length.stride(lead)
        if frame.pattern == "short_rows":
            return near
        if frame.is_columns:
            if self.decisions["prefetch"] == FAR and self.rereads:
                return self.tile() if self.tile() < frame.kept.size else row * frame.length.size
            if self.decisions["prefetch"] == FAR:
                return row * self.decisions["block"]
            if frame.kept.size > TILE_CAPACITY:
                return near // 4
            # A fold reads a block of rows at a time; a map goes through memory in order.
            return row * self.decisions["block"] if self.program.passes else near
        if self.decisions["prefetch"] == FAR and frame.kept.size > 1:
            return self.tile() * frame.kept.stride(lead)
        if frame.kept.size > 1 and (frame.length.size < near or self.group > 1):
            return round_up(-(-near // frame.length.size), self.group) * frame.kept.stride(lead)
        return near

    def _ends_in_one_run(self) -> bool:
        """Whether a kept axis goes straight on from the innermost one in memory."""
        middle, inner = self.box.axes[-2:]
        return not middle.reduced and middle.continues(inner, named(self.program, Role.ELEMENT))

    def lifts_inner(self) -> bool:
        """Whether a short inner reduced axis is better treated as more columns."""
        if self.frame.is_columns or len(self.box.axes) < 3 or self.program.indexed:
            return False
        above, _, inner = self.box.axes[-3:]
        short = inner.size < 2 * self.lanes or inner.size < min(16 * self.lanes, above.size // 4)
        return self._ends_in_one_run() and above.reduced and above.size >= 32 and short

    def is_split_by_parameters(self, spare_bytes: int) -> bool:
        """Whether columns come in groups only for their parameters, which are cheap to repeat."""
        if not (self.frame.is_columns and self.frame.spread) or len(self.box.axes) < 3:
            return False
        names = named(self.program, Role.PARAMETER)
        varying = (axis.size for axis in self.box.axes if any(map(axis.stride, names)))
        copies = math.prod(varying) * self.box.axes[-1].size * len(names)
        return self._ends_in_one_run() and copies < min(spare_bytes // 16, self.box.size // 8)

    def fold(self) -> int:
        """How many narrow rows to take as one."""
        frame, columns = self.frame, self.frame.kept.size
        varies = self.program.indexed or named(self.program, Role.PARAMETER)
        if not frame.is_columns or varies or frame.length.size * columns < 8192:
            return 1
        wasteful = columns < 0.8 * round_up(columns, self.lanes)
        if not self.program.passes:
            wasteful = wasteful or columns < (512 if self.decisions["stream"] else 16 * self.lanes)
        if not wasteful or not frame.length.continues(
            frame.kept, named(self.program, Role.ELEMENT)
        ):
            return 1
        fold = self.lanes // math.gcd(self.lanes, columns)
        while fold * columns <= (128 if self.program.passes else 512):
            fold *= 2
        fold = min(fold, TILE_CAPACITY // columns)
        return fold if frame.length.size >= 8 * fold else 1

    def _longest(self) -> float:
        """The most elements per output that one kernel can reduce correctly."""
        frame, longest = self.frame, math.inf
        folds = (fold for sweep in self.program.sweeps for fold in sweep.folds)
        if any(fold.detail[0] == "add" and fold.dtype == "float64" for fold in folds):
            across = min(frame.length.size, self.lanes) * CHAIN // 2
            longest = FLOAT64_BLOCKS * (
                min(frame.length.size, self.decisions["block"]) if frame.is_columns else across
            )
        return longest

    def span_fits(self) -> bool:
        """Kernels count positions in int32."""
        axes = (self.frame.planes, self.frame.length)
        return sum((axis.size - 1) * axis.stride(POSITION) for axis in axes) < 2**31 - 1

    @property
    def _strips(self) -> int:
        """How many threads can share a row of columns. Each write contends for the edges."""
        writes = self.program.maps + bool(self.program.kept)
        return self.frame.kept.size * self.itemsize // (NARROWEST_STRIP_BYTES << writes)

    def most_threads(self) -> int:
        if self.frame.is_columns and self.program.maps:
            return self.frame.repeats * max(1, self._strips)
        return self.box.size

    def _wants_whole_rows(self) -> bool:
        """Strips of columns need no merge, but are slow if narrow or far from the cache."""
        arrays = len(named(self.program, Role.ELEMENT))
        large = self.box.size * self.itemsize * arrays > MOST_STRIPED_BYTES
        tall = self.frame.per_output >= (512 if self.program.maps else 256)
        return tall and (self._strips < CORES or large)

    def cut(self, most_slots: int) -> tuple[list[int], Cut | None] | None:
        """The reduced axes to leave to a merge, and the cut; None if one kernel will do."""
        box, frame, fold = self.box, self.frame, self.fold()
        lifted = [_index(box, axis) for axis in frame.surplus]
        together = self.group
        if frame.is_columns and self._wants_whole_rows():
            together = TILE_CAPACITY
        units = frame.repeats * -(-frame.kept.size // together)
        width = min(frame.kept.size, min(together, STRIP) if self.rereads else together)
        unit_bytes = frame.per_output * width * self.itemsize
        starved = self.parallel and units < 4 * CORES and units % CORES != 0
        if frame.is_columns and not self.program.passes:
            starved = self.parallel
        overflows = self.rereads and unit_bytes > SECOND_PASS_BYTES * (1 if frame.is_columns else 2)
        inexact = frame.per_output > self._longest() or not self.span_fits()
        if not (starved or overflows or inexact or fold > 1):
            return (lifted, None) if lifted else None

        limit = SECOND_PASS_BYTES // 4 if self.program.sweeps[1:] else PART_BYTES
        parts = max(-(-unit_bytes // limit), -(-2 * CORES // units) if self.parallel else 1)
        parts = min(
            round_up(parts, CORES if self.parallel else 1), unit_bytes // SMALLEST_PART_BYTES
        )
        parts = min(parts, most_slots // fold - 1, frame.per_output // fold // 2)
        parts = max(1, parts, math.ceil(frame.per_output / fold / self._longest()))
        if parts == 1 and fold == 1 and not inexact:
            return (lifted, None) if lifted else None
        if fold == 1 and parts < frame.planes.size:
            return lifted, self._even(frame.planes, parts, 1, 1)
        if frame.planes.size > 1:
            lifted.append(_index(box, frame.planes))
        parts = -(-parts // frame.planes.size)
        return lifted, self._even(frame.length, parts, fold, 1 if frame.is_columns else self.lanes)

    def _even(self, axis: Axis, parts: int, fold: int, multiple: int) -> Cut:
        length = max(1, axis.size // fold // parts)
        if parts > 1 and length > multiple:
            length -= length % multiple
        return Cut(_index(self.box, axis), length, fold)
