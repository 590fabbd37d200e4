"""Trace one stage of an op, for one dtype, into the values that a kernel computes."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, NamedTuple

from ..dtypes import HALVES, ITEMSIZE, real_type, stored_as
from . import gradients, ops  # noqa: F401  (they fill OPS)
from .declare import OPS, Op, Role, arguments
from .elementary import decode, encode
from .values import Level, Value, assuming_false, walk


class Operand(NamedTuple):
    name: str
    role: Role
    dtype: str


class Pass(NamedTuple):
    """Folds that share one sweep over the data."""

    folds: tuple[Value, ...]
    when: Value | None
    sample: bool


@dataclass(frozen=True)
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
    def usual(self) -> tuple["Program", list[Value]]:
        """The program for outputs that need no conditional pass, and what rules an output out."""
        doubt = next((each.when for each in self.passes if each.when is not None), None)
        if doubt is None:
            return self, []
        results = dict(zip(self.results, assuming_false(doubt, self.results.values())))
        usual, doubts = replace(self, results=results).usual
        return usual, [doubt, *doubts]

    @cached_property
    def kept(self) -> Value | None:
        """A term of the last sweep that can wait in the result, as it is all that the map needs."""
        if not self.maps or not self.sweeps or self.usual[1]:
            return None
        (_, _, dtype), result = next(iter(self.results.items()))
        # The result may be x itself, so only the last fold to read x may write it.
        term = self.sweeps[-1].folds[-1].args[0]
        below = walk([result], stop=lambda v: v is term or v.level < Level.ELEMENT)
        read = [v for v in below if v.level is Level.ELEMENT and (v is term or v.op == "operand")]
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
        terms = [fold.args[0] for sweep in self.sweeps for fold in sweep.folds]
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


def _read(operand: Operand) -> Value:
    level = {Role.SCALAR: Level.UNIFORM, Role.OUTPUT: Level.OUTPUT}.get(operand.role, Level.ELEMENT)
    stored = Value("operand", stored_as(operand.dtype), detail=operand.name, level=level)
    return decode(stored, operand.dtype)


def _call(function: Callable[..., Any], given: dict[str, Value], *state: Any) -> Any:
    return function(*state, **{name: given[name] for name in arguments(function)})


def operands(op: Op, dtype: str) -> list[Operand]:
    """The arguments of `op` in order, with the dtypes in which kernels read them."""
    own = op.name == "widen"
    return [
        Operand(name, role, fixed or (dtype if own or role is Role.ELEMENT else real_type(dtype)))
        for name, (role, fixed) in op.arguments.items()
    ]


def _results(op: Op, dtype: str, values: Iterable[Value], seen: str) -> dict[Operand, Value]:
    results = {}
    for index, value in enumerate(values):
        role = Role.ELEMENT if value.level is Level.ELEMENT else Role.OUTPUT
        stays_wide = (op.wide and role is Role.OUTPUT) or op.name == "widen"
        if value.dtype == seen and dtype in (*HALVES, "bool") and not stays_wide:
            results[Operand(f"result{index}", role, dtype)] = encode(value, dtype)
        else:
            results[Operand(f"result{index}", role, value.dtype)] = value
    return results


@cache
def trace(op_name: str, dtype: str, stage: str = "whole") -> Program:
    """The program of one stage.

    "whole" goes from the input to the results. Where work is cut, the statistic's own op
    gives a state for each part; "finish" merges such states into the per-output results, and
    "apply" computes the full-size results from the input and one merged state per output.
    """
    op = OPS[op_name]
    known = operands(op, dtype)
    given = {operand.name: _read(operand) for operand in known}
    state = []
    if op.statistic:
        state = [_call(op.statistic.of, given)]
        if stage != "whole":
            role = Role.ELEMENT if stage == "finish" else Role.OUTPUT
            fields = [Operand(f"state{i}", role, field.dtype) for i, field in enumerate(state[0])]
            known += fields
            state = [type(state[0])(*map(_read, fields))]
        if stage == "finish":
            state = [_call(op.statistic.merge, given, *state)]
    values = _call(op.finish, given, *state)
    values = values if isinstance(values, tuple) else (values,)
    results = _results(op, dtype, values, given[known[0].name].dtype)
    unwanted = {"finish": Role.ELEMENT, "apply": Role.OUTPUT}.get(stage)
    results = {operand: value for operand, value in results.items() if operand.role is not unwanted}
    used = {value.detail for value in walk(results.values()) if value.op == "operand"}
    if stage == "finish":  # A merge may itself be cut, and its parts need the whole state.
        used |= {field.name for field in fields}
    # A whole kernel takes every argument, so that its signature is the op's own.
    known = [operand for operand in known if operand.name in used or stage == "whole"]
    return Program(
        tuple(operand for operand in known if operand.role is not Role.SCALAR),
        tuple(operand for operand in known if operand.role is Role.SCALAR),
        results,
    )
