"""Turn `dtype`, `where`, `weights` and `initial` into a variant of an op, and its operands."""

import struct
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np

from ..dtypes import FLOATS, HALVES, ITEMSIZE
from ..ops.declare import UNROUNDED, WIDENED, Op, number, op_named
from ..ops.extremes import INITIAL
from ..ops.temperature import HIGHEST, LOWEST
from .adapters import adapter_for
from .arrays import dtype_name, plain


def _constant_in_traces(function: Any) -> Any:
    """With this mark, torch.compile calls the function rather than tracing it."""
    function._dynamo_marked_constant = True
    return function


def _result_dtype(dtype: Any) -> str:
    name = dtype_name(dtype)
    if name not in ITEMSIZE:
        raise TypeError(f"dtype is {name}; it must be real floats, integers or bool")
    return name


_RESOLVED = SimpleNamespace()
"""Variants by name. torch.compile can follow an attribute, but not a function's returned object."""


@cache
def _resolve_name(name: str, words: tuple[str, ...], dtype: Any, x: Any, weights: Any) -> str:
    """The last three are dtypes. Float weights promote x, as in NumPy."""
    asked = () if dtype is None else (_result_dtype(dtype),)
    own, other = (None if each is None else dtype_name(each) for each in (x, weights))
    if own in ("float32", *HALVES) and "float64" in (other, *asked):
        words = (*words, WIDENED)
    elif own in HALVES and ("float32" in asked or (other in FLOATS and other != own)):
        words = (*words, UNROUNDED)
    found = op_named(name).given(*words, *asked)
    setattr(_RESOLVED, found.name, found)
    return found.name


@_constant_in_traces
def _name_of_variant(*arguments: Any) -> str:
    return _resolve_name(*arguments)


def variant(op: Op, words: tuple[str, ...], dtype: Any, x: Any = None, weights: Any = None) -> Op:
    return getattr(_RESOLVED, _name_of_variant(op.name, words, dtype, x, weights))


@_constant_in_traces
def _bits_of_initial(initial: Any, x: Any, *results: Any) -> int:
    """As int64 or float64. The dtypes of x and of the result say whether it is a float."""
    if np.ndim(initial) or np.asarray(initial).dtype.kind in "cSUmM":
        raise TypeError(f"initial must be a real number, not {initial!r}")
    if any(dtype_name(each) in FLOATS for each in (x, *results) if each is not None):
        (bits,) = struct.unpack("q", struct.pack("d", float(initial)))
    else:
        try:
            bits = int(np.array(np.asarray(initial).item(), dtype_name(x)))
        except (OverflowError, ValueError) as error:
            raise type(error)(f"initial does not fit x: {error}") from None
    return bits - 2**64 * (bits >= 2**63)


def with_dtype(value: Any, name: str) -> Any:
    return value if type(value) is np.ndarray or adapter_for(value) else plain(value, name)


def temperatures(temperature: Any) -> tuple[float, ...]:
    """The scalar that a variant adds, or none for 1."""
    value = number(temperature, "temperature")
    if not LOWEST <= value <= HIGHEST:
        raise ValueError(f"temperature must be from {LOWEST} to {HIGHEST}, but is {value}")
    return () if value == 1 else (value,)


def resolve(
    op: Op,
    x: Any,
    out: Any,
    dtype: Any,
    where: Any,
    weights: Any,
    initial: Any = None,
    temperature: Any = 1,
) -> tuple[Op, Any, tuple[Any, ...], tuple[float, ...]]:
    """The variant, x, and the arrays and scalars that the variant adds."""
    scalars = () if type(temperature) is int and temperature == 1 else temperatures(temperature)
    words: tuple[str, ...] = ("temperature",) if scalars else ()
    arrays: tuple[Any, ...] = ()
    if where is not None and where is not True:
        if initial is None and INITIAL[0] in op.optional:
            raise ValueError(f"{op.name} has no identity, so where needs initial beside it")
        words, arrays = (*words, "where"), (where,)
    x = with_dtype(x, "x")
    if initial is not None:
        bits = _bits_of_initial(initial, x.dtype, dtype, getattr(out, "dtype", None))
        words, scalars = (*words, *INITIAL), (bits >> 32, bits & 0xFFFF_FFFF)
    if weights is None:
        return variant(op, words, dtype, x.dtype), x, arrays, scalars
    if type(weights) is float and dtype is None and dtype_name(x.dtype) in FLOATS:
        dtype = x.dtype  # As in NumPy, a Python number does not promote.
    weights = with_dtype(weights, "weights")
    own = variant(op, (*words, "weights"), dtype, x.dtype, weights.dtype)
    return own, x, (*arrays, weights), scalars
