"""Trace one stage of an op, for one dtype, into the values that a kernel computes."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, NamedTuple

from ..dtypes import HALVES, real_type, stored_as
from ..expr.elementary import decode, encode
from ..expr.program import Operand, Program, Role
from ..expr.values import Level, Value, walk
from .declare import OPS, Op, arguments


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
    def partial(self) -> "Stage":
        """The stage that reduces the same input to a state."""
        assert self.op.statistic
        return self._replace(op=OPS[self.op.statistic.name])

    @property
    def finish(self) -> "Stage":
        return self._replace(part="finish")

    @property
    def apply(self) -> "Stage":
        return self._replace(part="apply")


def field_name(index: int) -> str:
    """Of a state's field, as an input of "finish" and "apply"."""
    return f"state{index}"


def _read(operand: Operand) -> Value:
    level = {Role.SCALAR: Level.UNIFORM, Role.OUTPUT: Level.OUTPUT}.get(operand.role, Level.ELEMENT)
    stored = Value("operand", stored_as(operand.dtype), detail=operand.name, level=level)
    return decode(stored, operand.dtype)


def _call(function: Callable[..., Any], given: dict[str, Value], *state: Any) -> Any:
    return function(*state, **{name: given[name] for name in arguments(function)})


def _operands(op: Op, dtype: str) -> list[Operand]:
    """The arguments of `op` in order, with the dtypes in which kernels read them."""
    return [
        Operand(name, role, fixed or (dtype if role is Role.ELEMENT else real_type(dtype)))
        for name, (role, fixed, _) in op.arguments.items()
    ]


def _results(op: Op, dtype: str, values: Iterable[Value], seen: str) -> dict[Operand, Value]:
    results = {}
    for index, value in enumerate(values):
        role = Role.ELEMENT if value.level is Level.ELEMENT else Role.OUTPUT
        stays_wide = op.wide and role is Role.OUTPUT
        if value.dtype == seen and dtype in (*HALVES, "bool") and not stays_wide:
            results[Operand(f"result{index}", role, dtype)] = encode(value, dtype)
        else:
            results[Operand(f"result{index}", role, value.dtype)] = value
    return results


@cache
def _state_of(of: Callable[..., Any], *given: Value) -> Any:
    """Ops and stages share this, the larger part of their tracing."""
    return of(*given)


@cache
def _trace(op: Op, dtype: str, part: str) -> Program:
    known = _operands(op, dtype)
    given = {operand.name: _read(operand) for operand in known}
    state, fields = [], []
    if op.statistic:
        state = [_state_of(op.statistic.of, *(given[name] for name in arguments(op.statistic.of)))]
        if part != "whole":
            role = Role.ELEMENT if part == "finish" else Role.OUTPUT
            fields = [Operand(field_name(i), role, each.dtype) for i, each in enumerate(state[0])]
            state = [type(state[0])(*map(_read, fields))]
        if part == "finish":
            state = [_call(op.statistic.merge, given, *state)]
    values = _call(op.finish, given, *state)
    values = values if isinstance(values, tuple) else (values,)
    results = _results(op, dtype, values, given[known[0].name].dtype)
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
