"""Turn an op's values into TVM expressions and reducers."""

import ctypes
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import tvm
import tvm_ffi
from tvm import te, tirx

from ..expr.values import Value, identity, walk

Expr = Any
"""TVM's expression classes carry no type information."""
STEP, EFFECT = "step", "effect"
"""The names of variables that are used once, and never."""
COPY, ROUNDED = "copy", "rounded"
"""The names of variables that mark an expression for a rewrite once it is vectorised."""
STAND_IN_FOR_OR = tirx.Mod
"""`rfactor` cannot match a bitwise reducer. No stage has any other use for this operator."""


def index(number: int) -> Expr:
    """TVM's default is int32, which would truncate large extents."""
    return tirx.const(number, "int64")


def _order(kind: str) -> Callable[[Expr, Expr], Expr]:
    # Select, as the simplifier would swap the sides of a Max and so change where NaN goes.
    return lambda a, b: tirx.Select(b < a if kind == "max" else a < b, a, b)


def _logical(boolean: Any, bitwise: Any) -> Callable[..., Expr]:
    return lambda *args: (boolean if args[0].ty.dtype == "bool" else bitwise)(*args)


def _intrinsic(name: str) -> Callable[..., Expr]:
    return lambda *args: tirx.call_llvm_pure_intrin(args[0].ty, f"llvm.{name}", *args)


_BUILDERS: dict[str, Callable[..., Expr]] = {
    "add": tirx.Add,
    "sub": tirx.Sub,
    "mul": tirx.Mul,
    "div": tirx.Div,
    "max": _order("max"),
    "min": _order("min"),
    "lt": tirx.LT,
    "eq": tirx.EQ,
    "and": _logical(tirx.And, tirx.BitwiseAnd),
    "or": _logical(tirx.Or, tirx.BitwiseOr),
    "not": tirx.Not,
    "shl": tirx.LShift,
    "shr": tirx.RShift,
    "select": tirx.Select,
    "rounded": lambda bits, narrow: tirx.Let(
        tirx.Var(ROUNDED, "int32"), bits.astype("int32"), narrow
    ),
    "swapped": _intrinsic("bswap"),
    "sqrt": _intrinsic("sqrt"),
    "abs": _intrinsic("fabs"),
    "fma": _intrinsic("fmuladd"),
}


def _build(value: Value, args: list[Expr]) -> Expr:
    if value.op == "cast":
        return tirx.Cast(value.dtype, *args)
    if value.op == "view":
        return tirx.reinterpret(value.dtype, *args)
    return _BUILDERS[value.op](*args)


def express(root: Value, leaf: Callable[[Value], Expr | None]) -> Expr:
    """`root` as an expression; `leaf` gives the values that are read rather than computed.

    Every step gets a variable of its own. That keeps shared steps from being copied, and
    hides them from TVM's simplifier, which treats floats as reals.
    """
    leaf = cache(leaf)
    names: dict[Value, Expr] = {}
    steps = []
    values = walk([root], stop=lambda value: leaf(value) is not None)
    uses = Counter(arg for value in values for arg in value.args)
    for value in values:
        if value.op == "const":
            names[value] = tirx.const(value.detail, value.dtype)
            continue
        known = leaf(value)
        step = _build(value, [names[arg] for arg in value.args]) if known is None else known
        names[value] = tirx.Var("shared" if uses[value] > 1 else STEP, value.dtype)
        steps.append((names[value], step))
    body = names[root]
    for name, step in reversed(steps):
        body = tirx.Let(name, step, body)
    return body


def copied_to(element: Expr, value: Expr) -> Expr:
    """`value`, marked so that `Memory.access` also stores it. A fold has no place for a store."""
    return tirx.Let(tirx.Var(COPY, element.ty), element, value)


def followed_by(value: Expr, effect_of: Callable[[Expr], Expr]) -> Expr:
    """`value`, computed first: after a store, LLVM would load all its inputs again."""
    name = tirx.Var("shared", value.ty)
    effect = effect_of(name)
    return tirx.Let(name, value, tirx.Let(tirx.Var(EFFECT, effect.ty), effect, name))


def anywhere(conditions: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin("bool", "llvm.vector.reduce.or", conditions)


def combine(kind: str, partial: Expr, term: Expr) -> Expr:
    """One step of a fold. In this order, "max" and "min" skip a NaN term."""
    return {"max": tirx.Max, "min": tirx.Min}.get(kind, _BUILDERS[kind])(term, partial)


def neutral(kind: str, dtype: str) -> Expr:
    return tirx.const(identity(kind, dtype), dtype)


@cache
def reducer(folds: tuple[tuple[str, str], ...]) -> Callable[..., Expr]:
    """A reducer over (kind, dtype) folds side by side, made known to `rfactor`."""

    def merge(partials: Sequence[Expr], terms: Sequence[Expr]) -> list[Expr]:
        return [
            STAND_IN_FOR_OR(*pair) if kind == "or" else combine(kind, *pair)
            for (kind, _), *pair in zip(folds, partials, terms)
        ]

    def start(*_: Any) -> list[Expr]:
        return [neutral(*fold) for fold in folds]

    def typed(function: Callable[..., list[Expr]]) -> Callable[..., list[Expr]]:
        # rfactor tries every reducer of the right arity, whatever its types.
        def checked(first: Sequence[Expr], *rest: Sequence[Expr]) -> list[Expr]:
            fits = [each.ty.dtype for each in first] == [dtype for _, dtype in folds]
            return function(first, *rest) if fits else [tirx.const(7, v.ty.dtype) for v in first]

        return checked

    callbacks = [tvm_ffi.convert(typed(merge)), tvm_ffi.convert(typed(start))]
    for callback in callbacks:  # TVM releases them after Python has shut down, and crashes.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(callback))
    tvm.get_global_func("s_tir.schedule.RegisterReducer")(len(folds), *callbacks)
    return te.comm_reducer(merge, start)
