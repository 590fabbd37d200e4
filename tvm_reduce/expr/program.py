"""A program: the values that one kernel computes, and the passes that they need."""

import hashlib
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

from ..dtypes import ITEMSIZE
from .values import POSITION, Level, Value, assuming_false, const, identity, walk


class Role(IntEnum):
    ELEMENT = 0  # as large as the input, and of its dtype
    OUTPUT = 1  # one number per output
    PARAMETER = 2  # broadcast against the input in any way
    SCALAR = 3  # one number per call


class Operand(NamedTuple):
    name: str
    role: Role
    dtype: str


def _is_own_position(term: Value) -> bool:
    """Or else beyond every position."""
    if term.op == "select":
        return all(map(_is_own_position, term.args[1:]))
    return term in (POSITION, const(identity("min", POSITION.dtype), POSITION.dtype))


class Pass(NamedTuple):
    """Folds that share one sweep over the data."""

    folds: tuple[Value, ...]
    when: Value | None
    sample: bool

    @property
    def terms(self) -> list[Value]:
        return [fold.args[0] for fold in self.folds]

    @property
    def kinds(self) -> set[str]:
        return {fold.detail[0] for fold in self.folds}

    @property
    def finds_first(self) -> bool:
        """Whether all that it finds is the lowest position of some elements."""
        return [(f.detail[0], _is_own_position(f.args[0])) for f in self.folds] == [("min", True)]


@dataclass(frozen=True, eq=False)
class Program:
    inputs: tuple[Operand, ...]
    scalars: tuple[Operand, ...]
    results: dict[Operand, Value]

    @property
    def arrays(self) -> tuple[Operand, ...]:
        return (*self.inputs, *self.results)

    @cached_property
    def values(self) -> list[Value]:
        return walk(self.results.values())

    @cached_property
    def passes(self) -> list[Pass]:
        """Sweeps in the order in which they run. The sample is first, and holds nothing up."""
        rank: dict[Value, int] = {}
        groups: dict[tuple[int, Value | None], list[Value]] = {}
        for value in self.values:
            rank[value] = max((rank[arg] for arg in value.args), default=0)
            if value.op == "fold":
                rank[value] += not value.detail[1]
                when = value.args[1] if len(value.args) > 1 else None
                groups.setdefault((rank[value], when), []).append(value)
        ordered = sorted(groups.items(), key=lambda group: group[0][0])
        return [Pass(tuple(folds), when, not order) for (order, when), folds in ordered]

    @cached_property
    def sweeps(self) -> list[Pass]:
        """The passes that always read everything."""
        return [each for each in self.passes if each.when is None and not each.sample]

    @cached_property
    def usual(self) -> tuple[Program, list[Value]]:
        """The program for outputs that need no conditional pass, and what rules an output out."""
        doubt = next((each.when for each in self.passes if each.when is not None), None)
        if doubt is None:
            return self, []
        results = dict(zip(self.results, assuming_false(doubt, self.results.values())))
        usual, doubts = replace(self, results=results).usual
        return usual, [doubt, *doubts]

    @cached_property
    def waiting(self) -> Value | None:
        """A term of the last sweep that can wait in the result, as it is all that the map needs."""
        if not self.maps or not self.sweeps or self.usual[1]:
            return None
        (_, _, dtype), result = next(iter(self.results.items()))
        # The result may be x itself, so only the last fold to read x may write it.
        term = self.sweeps[-1].folds[-1].args[0]
        below = walk([result], stop=lambda v: v is term or v.level < Level.ELEMENT)
        full_size = [each.name for each in self.inputs if each.role is Role.ELEMENT]
        read = [v for v in below if v is term or (v.op == "operand" and v.detail in full_size)]
        return term if read == [term] and term.args and term.dtype == dtype else None

    @cached_property
    def maps(self) -> bool:
        return any(result.role is Role.ELEMENT for result in self.results)

    @cached_property
    def indexed(self) -> bool:
        return any(value.op == "position" for value in self.values)

    @cached_property
    def cost(self) -> float:
        """The time per element, roughly, in the time that it takes to add up one byte."""
        terms = [term for sweep in self.sweeps for term in sweep.terms]
        roots = [*terms, *self.usual[0].results.values()]
        below = walk(roots, stop=lambda value: value.level < Level.ELEMENT)
        steps = sum(
            ITEMSIZE.get(v.dtype, 1) for v in below if v.level is Level.ELEMENT and v.op != "view"
        )
        moved = sum(ITEMSIZE[each.dtype] for each in self.arrays if each.role is Role.ELEMENT)
        return moved + steps / 5

    @cached_property
    def digest(self) -> str:
        """Changes when, and only when, the mathematics does."""
        number = {value: index for index, value in enumerate(self.values)}
        text = [(v.op, v.dtype, v.detail, [number[arg] for arg in v.args]) for v in self.values]
        return hashlib.sha256(repr(text).encode()).hexdigest()[:12]
