"""A box is a set of arrays seen through common axes. Planning reorders, merges and cuts them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

SCRATCH = -1


class Axis(NamedTuple):
    size: int
    reduced: bool
    strides: Mapping[str, int]  # in elements; an array that is not named is broadcast

    def stride(self, name: str) -> int:
        return self.strides.get(name, 0)

    def continues(self, inner: Axis, names: Iterable[str]) -> bool:
        """Whether one step of this axis goes just past the end of `inner`."""
        return all(self.stride(name) == inner.stride(name) * inner.size for name in names)


UNIT = Axis(1, False, {})


class Start(NamedTuple):
    """An array's first element: `offset` elements into a call's argument or its scratch space."""

    slot: int
    offset: int
    dtype: str


class Box(NamedTuple):
    axes: tuple[Axis, ...]  # outermost first, once simplified
    starts: Mapping[str, Start]

    @property
    def size(self) -> int:
        return math.prod(axis.size for axis in self.axes)

    def simplified(self, lead: str) -> Box:
        """Drop axes of size 1, sort by `lead`'s strides and merge neighbours."""
        axes: list[Axis] = []
        for axis in sorted(self.axes, key=lambda axis: -(abs(axis.stride(lead)) or math.inf)):
            if axis.size == 1:
                continue
            if axes and axes[-1].reduced == axis.reduced and axes[-1].continues(axis, self.starts):
                axis = axis._replace(size=axes.pop().size * axis.size)
            axes.append(axis)
        return Box(tuple(axes), self.starts)

    def renamed(self, names: Mapping[str, str]) -> Box:
        """Only the arrays in `names`, each under its new name."""
        axes = tuple(
            Axis(axis.size, axis.reduced, {new: axis.stride(old) for old, new in names.items()})
            for axis in self.axes
        )
        return Box(axes, {new: self.starts[old] for old, new in names.items()})

    def replaced(self, at: int, *axes: Axis) -> Box:
        return Box((*self.axes[:at], *axes, *self.axes[at + 1 :]), self.starts)

    def moved(self, axis: Axis, steps: int) -> Box:
        starts = {
            name: start._replace(offset=start.offset + steps * axis.stride(name))
            for name, start in self.starts.items()
        }
        return Box(self.axes, starts)

    def kept(self, indices: Iterable[int]) -> Box:
        """The same box, with these axes no longer reduced."""
        chosen = set(indices)
        axes = (
            axis._replace(reduced=False) if i in chosen else axis
            for i, axis in enumerate(self.axes)
        )
        return Box(tuple(axes), self.starts)

    def with_dense(self, starts: Mapping[str, Start], sizes: list[int]) -> Box:
        """Add or replace arrays that are dense in the order of the axes, with these `sizes`."""
        axes, stride = [], 1
        for axis, size in zip(self.axes[::-1], sizes[::-1]):
            own = dict.fromkeys(starts, stride if size > 1 else 0)
            axes.append(axis._replace(strides={**axis.strides, **own}))
            stride *= size
        return Box(tuple(axes[::-1]), {**self.starts, **starts})


class Cut(NamedTuple):
    """Cut one axis into parts of `length` steps; each step takes `fold` elements side by side."""

    axis: int
    length: int
    fold: int = 1

    def _parts_and_rest(self, size: int) -> tuple[int, int]:
        """A rest of one element would lose its axis, so it takes the last part along."""
        parts, rest = divmod(size, self.length * self.fold)
        return (parts - 1, rest + self.length * self.fold) if rest == 1 else (parts, rest)

    def slots(self, size: int) -> int:
        """How many partial states an output gets."""
        parts, rest = self._parts_and_rest(size)
        return parts * self.fold + (rest > 0)

    def apply(self, box: Box, states: Iterable[str] = ()) -> list[Box]:
        """The even parts as one box, and any rest as another.

        The strides of `states` along the axis count slots, not elements.
        """
        axis, per_slot = box.axes[self.axis], set(states)
        parts, rest = self._parts_and_rest(axis.size)

        def stepping(size: int, elements: int, slots: int, reduced: bool) -> Axis:
            steps = {name: slots if name in per_slot else elements for name in axis.strides}
            return Axis(size, reduced, {name: axis.stride(name) * steps[name] for name in steps})

        across = stepping(parts, self.length * self.fold, self.fold, False)
        along = stepping(self.length, self.fold, 0, True)
        boxes = [box.replaced(self.axis, across, along, stepping(self.fold, 1, 1, False))]
        if rest:
            boxes.append(box.replaced(self.axis, stepping(rest, 1, 0, True)).moved(across, parts))
        return boxes if parts else boxes[1:]
