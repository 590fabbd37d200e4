"""Units are powers of two that keep sums in range, and tests for when one is needed."""

import math

import numpy as np

from ..expr.elementary import power_of_two_below, reciprocal_of_power
from ..expr.values import Value, fold, where


def is_tame(x: Value) -> bool:
    """Whether x was widened from a type too narrow for its squares and cubes to leave range."""
    return is_tame(x.args[1]) if x.op == "select" else x.op == "cast"


def bound(like: Value, reach: float) -> float:
    """The power of two that lies a share `reach` of the way through a dtype's exponents."""
    return 2.0 ** int(np.finfo(like.dtype).maxexp * reach)


def is_far(size: Value, reach: float) -> Value:
    return (size > bound(size, reach)) | ((size < bound(size, -reach)) & (size > 0))


def may_have_left_range(powers: Value, nonzero: Value) -> Value:
    """Whether a sum of powers is too large to merge, or so small that its terms lost digits."""
    return (powers > bound(powers, 0.7)) | ((powers < bound(powers, -0.7)) & nonzero)


def unit_for(peak: Value, needed: Value) -> Value:
    """A power of two that brings `peak` near 1, or else 1."""
    return where(needed, power_of_two_below(peak), 1)


def common_unit(unit: Value, blank: Value) -> tuple[Value, Value]:
    """The unit for a merge, and the factor that takes each part to it.

    A `blank` part is all zeros, so its unit must not make the other parts underflow.
    """
    largest = fold("max", where(blank, 0, unit))
    common = where(largest > 0, largest, 1)
    return common, where(blank, 0, unit * reciprocal_of_power(common))


def is_extreme(weighted: Value, nonzero: Value) -> Value:
    """Whether a weighted sum leaves too little room, as a merge scales it by two units."""
    limit = min(bound(weighted, 0.7), 2.0**200)
    return ~(abs(weighted) < limit) | ((abs(weighted) < 1 / limit) & nonzero)


def rescaled(term: Value, doubt: Value) -> tuple[Value, Value]:
    """A unit, and `term` in float64 and in that unit. Both are garbage unless in `doubt`."""
    wide = term.astype("float64")
    if term.dtype != wide.dtype:  # Products of three such terms still fit.
        return wide.like(1), wide
    unit = power_of_two_below(fold("max", abs(term), when=doubt))
    return unit, term * reciprocal_of_power(unit)


def in_both_units(value: Value, first: Value, second: Value) -> Value:
    """Either unit alone could take the value out of range."""
    both = first * second
    fits = (both < math.inf) & (both > float(np.finfo(both.dtype).tiny))
    # Where their product does not fit, both units lie on one side of 1.
    return where(fits, value * both, value * first * second)
