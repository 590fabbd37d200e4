"""exp, log and dtype conversions in plain arithmetic. TVM's own call libm once per lane."""

import math
from collections.abc import Sequence

import numpy as np

from ..dtypes import HALVES, real_type
from .values import Value, fma, isnan, where

LN2 = math.log(2)

# 2**f - 1 over f, for |f| <= 1/2, lowest power first. The float32 set is a minimax fit with
# relative error 1e-7; the Taylor series is short enough for float64.
_EXP2 = {
    "float32": (0.693146978, 0.240222421, 0.0555073379, 0.00967151438, 0.0013264714),
    "float64": tuple(LN2**power / math.factorial(power) for power in range(1, 13)),
}
# log((1 + s) / (1 - s)) / s as a series in s**2, for |s| < 0.172.
_LOG_TERMS = {"float32": 5, "float64": 10}


def _layout(x: Value) -> tuple[int, int]:
    """The mantissa's width and the exponent's bias."""
    info = np.finfo(x.dtype)
    return info.nmant, info.maxexp - 1


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result


def exp2(x: Value, factor: Value | float = 1.0, factor_rest: Value | None = None) -> Value:
    """2**(x * factor): exactly 1 at 0, and 0 below the normal range. It must not overflow.

    `factor_rest` is what rounding took from the factor.
    """
    mantissa, bias = _layout(x)
    x = x.like(-bias / factor).at_least(x)
    # Adding this rounds to an integer, and leaves that integer's exponent field in the low bits.
    magic = 1.5 * 2**mantissa + bias
    rounded = fma(x, factor, magic)
    fraction = fma(x, factor, magic - rounded)
    fraction = fma(x, factor_rest, fraction) if factor_rest else fraction
    return _polynomial(fraction, (1.0, *_EXP2[x.dtype])) * (rounded.bits << mantissa).view(x.dtype)


def exp(x: Value) -> Value:
    return exp2(x, 1 / LN2)


def split_log(x: Value) -> tuple[Value, Value]:
    """(e, r) with log(x) = e * ln 2 + r and |r| <= ln(2) / 2, for a positive normal x."""
    mantissa, _ = _layout(x)
    exponent = (x.bits - x.like(math.sqrt(0.5)).bits) >> mantissa
    near_one = (x.bits - (exponent << mantissa)).view(x.dtype)
    s = (near_one - 1) / (near_one + 1)
    series = [2 / (2 * term + 1) for term in range(_LOG_TERMS[x.dtype])]
    return exponent.astype("int32").astype(x.dtype), s * _polynomial(s * s, series)


def log(x: Value) -> Value:
    """The logarithm of a positive normal number; NaN for 0 and NaN."""
    exponent, rest = split_log(x)
    return where(x > 0, fma(exponent, LN2, rest), math.nan)


def log1p(x: Value) -> Value:
    rounded = x + 1
    return log(rounded) + (x - (rounded - 1)) / rounded


def power_of_two_below(x: Value) -> Value:
    """Round x >= 0 down to a power of two whose reciprocal is normal too."""
    mantissa, bias = _layout(x)
    exponent = (x.bits >> mantissa).at_least(1).at_most(2 * bias - 1)
    return (exponent << mantissa).view(x.dtype)


def reciprocal_of_power(x: Value) -> Value:
    if x.op == "const":
        return x.like(1 / x.detail)
    mantissa, bias = _layout(x)
    return ((2 * bias << mantissa) - x.bits).view(x.dtype)


def real(x: Value) -> Value:
    return x.astype(real_type(x.dtype))


def decode(stored: Value, dtype: str) -> Value:
    """An element as loaded, in the type that ops see: halves become float32."""
    if dtype == "bfloat16":
        return (stored.astype("uint32") << 16).view("float32")
    if dtype == "bool":
        return stored.at_most(1)
    return stored.astype("float32") if dtype in HALVES else stored


def encode(value: Value, dtype: str) -> Value:
    """Undo `decode`, rounding to nearest even."""
    if dtype == "bfloat16":
        bits = value.view("uint32")
        rounded = bits + ((bits >> 16) & 1) + 0x7FFF
        narrow = (where(isnan(value), bits | 0x400000, rounded) >> 16).astype("uint16")
        return Value("rounded", "uint16", (bits, narrow))  # Some CPUs have a quicker way.
    return value if dtype == "bool" else value.astype(dtype)
