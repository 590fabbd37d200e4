"""Trace one stage of an op, for one dtype, into the values that a kernel computes."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, NamedTuple

from ..dtypes import HALVES, real_type, stored_as
from ..expr.elementary import decode, encode
from ..expr.program import Operand, Program, Role
from ..expr.values import Level, Value, walk
from .declare import OPS, WORK_DTYPES, Group, Op, annotated


class Stage(NamedTuple):
    """One part of an op's work.

    "whole" goes from the input to the results. Where work is cut, the statistic's own op gives a
    state for each part; "finish" merges such states into the per-output results, and "apply"
    computes the full-size results from the input and one merged state per output.
    """

    op: Op
    dtype: str
    part: str = "whole"

    @property
    def program(self) -> Program:
        return _trace(*self)

    @property
    def family(self) -> str:
        return {"finish": "moments", "apply": "map"}.get(self.part, self.op.family)

    @property
    def results(self) -> list[Operand]:
        """Of a call: the program's, and then those of a rider."""
        ridden = Stage(self.op.rider[1], self.dtype).program.results if self.op.rider else ()
        more = (Operand(f"ridden {name}", Role.PARAMETER, dtype) for name, _, dtype in ridden)
        return [*self.program.results, *more]

    @property
    def broadcasting(self) -> list[str]:
        """Its inputs that broadcast against x."""
        own = (each.name for each in self.program.inputs if each.name in self.op.arguments)
        return [name for name in own if self.op.arguments[name].broadcasts]

    @property
    def partial(self) -> Stage:
        """The stage that reduces the same input to a state."""
        assert self.op.statistic
        return self._replace(op=OPS[self.op.statistic.name].given(*self.op.words))

    @property
    def finish(self) -> Stage:
        return self._replace(part="finish")

    @property
    def apply(self) -> Stage:
        return self._replace(part="apply")


def field_name(index: int) -> str:
    """Of a state's field, as an input of "finish" and "apply"."""
    return f"state{index}"


def _read(operand: Operand) -> Value:
    level = {Role.SCALAR: Level.UNIFORM, Role.OUTPUT: Level.OUTPUT}.get(operand.role, Level.ELEMENT)
    stored = Value("operand", stored_as(operand.dtype), detail=operand.name, level=level)
    is_flag = operand.role is Role.PARAMETER and operand.dtype == "bool"  # It is only tested.
    return stored if is_flag else decode(stored, operand.dtype)


def _arguments(function: Callable[..., Any], given: dict[str, Value]) -> list[Any]:
    """An optional one that the op lacks is None."""
    return [
        each.make(*_arguments(each.make, given)) if isinstance(each, Group) else given.get(name)
        for name, each in annotated(function).items()
    ]


def _operands(op: Op, dtype: str, real: str) -> list[Operand]:
    """The arguments of `op` in order, with the dtypes in which kernels read them."""
    return [
        Operand(name, each.role, each.dtype or (dtype if each.role is Role.ELEMENT else real))
        for name, each in op.arguments.items()
    ]


def _results(op: Op, dtype: str, values: Iterable[Value], seen: str) -> dict[Operand, Value]:
    results = {}
    for index, value in enumerate(filter(None, values)):
        role = Role.ELEMENT if value.level is Level.ELEMENT else Role.OUTPUT
        stays_wide = op.wide and role is Role.OUTPUT
        if value.is_float and not stays_wide:
            value = value.astype(real_type(dtype))
        if value.dtype == seen and dtype in (*HALVES, "bool") and not stays_wide:
            results[Operand(f"result{index}", role, dtype)] = encode(value, dtype)
        else:
            results[Operand(f"result{index}", role, value.dtype)] = value
    return results


@cache
def _state_of(of: Callable[..., Any], *given: Any) -> Any:
    """Ops and stages share this, the larger part of their tracing."""
    return of(*given)


@cache
def _trace(op: Op, dtype: str, part: str) -> Program:
    work = next((WORK_DTYPES[word] for word in op.words if word in WORK_DTYPES), dtype)
    known = _operands(op, dtype, real_type(work))
    given = {operand.name: _read(operand) for operand in known}
    if work != dtype:
        given["x"] = given["x"].astype(work)
    state, fields = [], []
    if op.statistic:
        state = [_state_of(op.statistic.of, *_arguments(op.statistic.of, given))]
        if part != "whole":
            role = Role.ELEMENT if part == "finish" else Role.OUTPUT
            present = filter(None, state[0])  # A state's last fields may be left at None.
            fields = [Operand(field_name(i), role, each.dtype) for i, each in enumerate(present)]
            state = [type(state[0])(*map(_read, fields))]
        if part == "finish":
            state = [op.statistic.merge(*state, *_arguments(op.statistic.merge, given))]
    values = op.finish(*state, *_arguments(op.finish, given))
    values = values if isinstance(values, tuple) else (values,)
    results = _results(op, work, values, given[known[0].name].dtype)
    unwanted = {"finish": Role.ELEMENT, "apply": Role.OUTPUT}.get(part)
    results = {operand: value for operand, value in results.items() if operand.role is not unwanted}
    if part != "whole":  # A whole kernel takes every argument, so its signature is the op's own.
        used = {value.detail for value in walk(results.values()) if value.op == "operand"}
        # A merge may itself be cut, and its parts need every field.
        fields = [each for each in fields if each.name in used or part == "finish"]
        known = [each for each in known if each.name in used]
    return Program(
        (*(operand for operand in known if operand.role is not Role.SCALAR), *fields),
        tuple(operand for operand in known if operand.role is Role.SCALAR),
        results,
    )


@cache
def trace_copy(source: str, target: str, swaps: bool) -> Program:
    """The planner's own op: it casts elements, or reverses their bytes."""
    operand = Operand("source", Role.ELEMENT, source)
    value = _read(operand)
    if swaps:
        value = Value("swapped", value.dtype, (value,))
    value = (
        encode(value.astype(real_type(target)), target)
        if target in HALVES
        else value.astype(target)
    )
    return Program((operand,), (), {Operand("target", Role.ELEMENT, target): value})
