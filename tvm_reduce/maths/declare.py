"""How statistics and ops are declared. Annotations say how each argument is laid out."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Annotated, Any, TypeVar, get_args

from .values import Value


class Role(Enum):
    ELEMENT = "as large as the input, and of its dtype"
    OUTPUT = "one number per output"
    PARAMETER = "broadcast against the input in any way"
    SCALAR = "one number per call"


Element = Annotated[Value, Role.ELEMENT, None]
PerOutput = Annotated[Value, Role.OUTPUT, None]
IndexPerOutput = Annotated[Value, Role.OUTPUT, "int64"]
Parameter = Annotated[Value, Role.PARAMETER, None]
Scalar = Annotated[Value, Role.SCALAR, "float64"]
Integer = Annotated[Value, Role.SCALAR, "int64"]

Function = TypeVar("Function", bound=Callable[..., Any])


def arguments(function: Callable[..., Any]) -> dict[str, tuple[Role, str | None]]:
    """The role, and any fixed dtype, of each argument that is annotated with one."""
    hints = {
        name: get_args(parameter.annotation)[1:]
        for name, parameter in inspect.signature(function).parameters.items()
    }
    return {name: hint for name, hint in hints.items() if hint and isinstance(hint[0], Role)}


@dataclass(frozen=True, eq=False)
class Statistic:
    """`of` reduces elements to a state, a named tuple; `merge` reduces states to a state."""

    name: str
    of: Callable[..., Any]
    merge: Callable[..., Any]
    family: str


@dataclass(frozen=True, eq=False)
class Op:
    """`finish` turns the statistic's state into results: per output, per element, or both.

    Ops of one `family` cost alike and share tuned decisions. Results of a `wide` op stay
    float32 for half input.
    """

    name: str
    statistic: Statistic | None
    finish: Callable[..., Any]
    family: str
    wide: bool

    @property
    def for_training(self) -> bool:
        return self.name.endswith(("_saving", "_backward", "_gradients"))

    @cached_property
    def arguments(self) -> dict[str, tuple[Role, str | None]]:
        return (arguments(self.statistic.of) if self.statistic else {}) | arguments(self.finish)

    @cached_property
    def scalars(self) -> list[str]:
        return [name for name, (role, _) in self.arguments.items() if role is Role.SCALAR]


OPS: dict[str, Op] = {}


def statistic(
    name: str, of: Callable[..., Any], merge: Callable[..., Any], family: str = "fold"
) -> Statistic:
    """Declare a statistic, with an op of the same name whose results are its state."""
    declared = Statistic(name, of, merge, family)
    op(declared, name=name, wide=True)(lambda state: tuple(state))
    return declared


def op(
    of: Statistic | None, *, name: str = "", family: str = "", wide: bool = False
) -> Callable[[Function], Function]:
    """Declare the decorated function as the finish of an op over the statistic `of`."""

    def register(finish: Function) -> Function:
        key = name or finish.__name__.rstrip("_")
        OPS[key] = Op(key, of, finish, family or (of.family if of else "map"), wide)
        return finish

    return register
