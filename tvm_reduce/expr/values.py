"""Symbolic scalars: the notation in which ops are written.

A `Value` is one node of a tensor expression with its indices left out. The access pattern
supplies them, so one formula serves rows, columns and planes alike.
"""

import math
from collections.abc import Callable, Iterable
from enum import IntEnum
from typing import Any

import numpy as np

from ..dtypes import ITEMSIZE


class Level(IntEnum):
    """How often a value changes, and so in which loop it is computed."""

    UNIFORM = 0
    OUTPUT = 1
    ELEMENT = 2


_VALUES: dict[tuple[Any, ...], Value] = {}


def _operator(op: str, dtype: str | None = None, swap: bool = False) -> Callable[..., Value]:
    def method(self: Value, other: Value | float) -> Value:
        args = (self, self.like(other))
        return Value(op, dtype or self.dtype, args[::-1] if swap else args)

    return method


class Value:
    """`op` applied to `args`. Equal formulas are one object, and so are computed once."""

    __slots__ = ("args", "detail", "dtype", "level", "op")
    op: str
    dtype: str
    args: tuple[Value, ...]
    detail: Any
    level: Level

    def __new__(
        cls,
        op: str,
        dtype: str,
        args: tuple[Value, ...] = (),
        detail: Any = None,
        level: Level | None = None,
    ) -> Value:
        self = super().__new__(cls)
        self.op, self.dtype, self.args, self.detail = op, dtype, args, detail
        inherited = max((arg.level for arg in args), default=Level.UNIFORM)
        self.level = inherited if level is None else level
        return _VALUES.setdefault((op, dtype, args, repr(detail), self.level), self)

    __add__, __radd__ = _operator("add"), _operator("add", swap=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swap=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swap=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swap=True)
    __and__, __or__ = _operator("and"), _operator("or")
    __lshift__, __rshift__ = _operator("shl"), _operator("shr")
    __lt__, __gt__ = _operator("lt", "bool"), _operator("lt", "bool", swap=True)
    equals = _operator("eq", "bool")
    # Where either side is NaN, these two give the argument.
    at_least, at_most = _operator("max"), _operator("min")

    def __invert__(self) -> Value:
        return Value("not", self.dtype, (self,))

    def __neg__(self) -> Value:
        return self * -1

    def __abs__(self) -> Value:
        return Value("abs", self.dtype, (self,))

    def like(self, other: Value | float) -> Value:
        """`other` in this value's dtype."""
        return other.astype(self.dtype) if isinstance(other, Value) else const(other, self.dtype)

    def astype(self, dtype: str) -> Value:
        return self if dtype == self.dtype else Value("cast", dtype, (self,))

    def view(self, dtype: str) -> Value:
        return Value("view", dtype, (self,))

    @property
    def bits(self) -> Value:
        """The same bits as a signed integer."""
        return self.view(f"int{8 * ITEMSIZE[self.dtype]}")

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith("float")


def const(number: float, dtype: str) -> Value:
    return Value("const", dtype, detail=number)


def where(condition: Value, yes: Value | float, no: Value | float) -> Value:
    typed = yes if isinstance(yes, Value) else no
    assert isinstance(typed, Value)
    return Value("select", typed.dtype, (condition, typed.like(yes), typed.like(no)))


def where_each(condition: Value, yes: Iterable[Value], no: Iterable[Value | float]) -> list[Value]:
    return [where(condition, *pair) for pair in zip(yes, no, strict=True)]


def sqrt(x: Value) -> Value:
    return Value("sqrt", x.dtype, (x,))


def fma(a: Value, b: Value | float, c: Value | float) -> Value:
    return Value("fma", a.dtype, (a, a.like(b), a.like(c)))


def isnan(x: Value) -> Value:
    # The round trip through the bits keeps TVM from folding x == x to true.
    return ~x.equals(x.bits.view(x.dtype))


def isfinite(x: Value) -> Value:
    return abs(x) < math.inf


def identity(kind: str, dtype: str) -> float:
    """What a fold of `kind` gives over nothing."""
    if kind in ("add", "or", "mul"):
        return int(kind == "mul")
    if dtype.startswith("float"):
        return -math.inf if kind == "max" else math.inf
    return int(np.iinfo(dtype).min if kind == "max" else np.iinfo(dtype).max)


def negative_zero(like: Value) -> Value:
    """Made from its bits, as TVM drops the sign of a constant zero."""
    return like.bits.like(identity("max", like.bits.dtype)).view(like.dtype)


def unless(condition: Value, term: Value) -> Value:
    """A term of a sum that is left out where `condition` holds. With -0, that is a masked add."""
    return where(condition, negative_zero(term), term)


def with_plain_zero(term: Value) -> Value:
    """The same as a term of a sum. Without masks, clearing lanes is quicker than a blend."""
    if term.op != "select" or not term.is_float:
        return term
    condition, yes, no = term.args
    yes, no = (each.like(0) if each is negative_zero(each) else each for each in (yes, no))
    return where(condition, yes, no)


def fold(
    kind: str,
    term: Value,
    dtype: str | None = None,
    *,
    when: Value | None = None,
    sample: bool = False,
) -> Value:
    """Combine `term` over the reduced axes with "add", "mul", "or", "max" or "min".

    "max" and "min" skip NaN. Folds that do not depend on each other share one pass. A fold
    with `when` may be skipped, and is then garbage, wherever `when` is false. A `sample`
    fold sees only SAMPLED elements, spread over the data.
    """
    args = (term,) if when is None else (term, when)
    return Value("fold", dtype or term.dtype, args, (kind, sample), Level.OUTPUT)


def total(term: Value, when: Value | None = None) -> Value:
    return fold("add", term, when=when)


def count(condition: Value, when: Value | None = None) -> Value:
    return fold("add", where(condition, const(1, "int32"), 0), "int64", when=when)


def any_nonzero(x: Value) -> Value:
    """One instruction per vector, where the largest magnitude would take two."""
    return ~(fold("or", x.bits) << 1).equals(0)


SIZE = Value("size", "int64")
"""How many elements the whole call reduces into each output."""
EXTENT = Value("extent", "int64")
"""How many of them this kernel's folds see: fewer than SIZE if the work was cut."""
SAMPLED = Value("sampled", "int64")
ORIGIN = Value("origin", "int64", level=Level.OUTPUT)
POSITION = Value("position", "int32", level=Level.ELEMENT)
"""An element's flat index along the reduced axes is ORIGIN + POSITION."""


def is_at(place: Value) -> Value:
    """Whether an element has that flat index. Nothing is read by index, whatever `place` holds."""
    return POSITION.equals((place - ORIGIN).at_least(-(2**31)).at_most(2**31 - 1))


def walk(roots: Iterable[Value], stop: Callable[[Value], bool] = lambda _: False) -> list[Value]:
    """Each value under `roots` once, arguments first, looking no deeper than `stop`."""
    seen: dict[Value, None] = {}

    def visit(value: Value) -> None:
        if value not in seen:
            for arg in () if stop(value) else value.args:
                visit(arg)
            seen[value] = None

    for root in roots:
        visit(root)
    return list(seen)


NEVER = const(False, "bool")


def assuming_false(condition: Value, roots: Iterable[Value]) -> list[Value]:
    """`roots`, less all that matters only where `condition` holds."""
    roots, new = list(roots), {condition: NEVER}
    for value in walk(roots):
        args = tuple(new[arg] for arg in value.args)
        if value in new or not args:
            new.setdefault(value, value)
        elif value.op == "select" and args[0] is NEVER:
            new[value] = args[2]
        elif value.op in ("and", "or") and NEVER in args:
            new[value] = NEVER if value.op == "and" else args[args[0] is NEVER]
        else:
            level = value.level if value.op == "fold" else None
            new[value] = Value(value.op, value.dtype, args, value.detail, level)
    return [new[root] for root in roots]
