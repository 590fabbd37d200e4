"""Sums of exponentials, which are always taken after subtracting the largest element."""

import math
from typing import NamedTuple

from ..expr.elementary import log, log1p, real, reciprocal_of_power
from ..expr.values import Value, fold, isfinite, isnan, total, unless, where, where_each
from .declare import Element, statistic
from .selection import Chosen, Selection, Weighed
from .temperature import Temperature, Tempered
from .units import common_unit, is_far, unit_for


class Exponentials(NamedTuple):
    """The sum of exp(x - top)."""

    top: Value
    total: Value


def _exponentials(x: Value, weight: Value | None, heat: Temperature) -> Exponentials:
    top = fold("max", x)
    term = heat.exp_below(top, x)
    return Exponentials(top, total(term if weight is None else term * weight))


def logits_of(x: Value, chosen: Selection) -> Value:
    return chosen.filled(real(x), -math.inf)


def _of_elements(x: Element, chosen: Chosen, heat: Tempered) -> Exponentials:
    return _exponentials(logits_of(x, chosen), None, heat)


def _merge_exponentials(parts: Exponentials, heat: Tempered) -> Exponentials:
    return _exponentials(*parts, heat)


EXPONENTIALS = statistic("exponentials", _of_elements, _merge_exponentials, "exp")


class Excess(NamedTuple):
    """The sum of exp(x - top), less the 1 of the largest element, which would drown tiny terms."""

    top: Value
    rest: Value


def _rest(
    x: Value, extra: Value | None, top: Value, heat: Temperature, when: Value | None = None
) -> Value:
    tied, term = x.equals(top), heat.exp(x, top)
    others = unless(tied, term) if extra is None else where(tied, extra, term * (1 + extra))
    return total(others, when) + (total(where(tied, x.bits.like(1), 0), when) - 1)


def merge_excess(parts: Excess, heat: Tempered) -> Excess:
    top = fold("max", parts.top)
    return Excess(top, _rest(parts.rest.like(parts.top), parts.rest, top, heat))


def excess(x: Value, heat: Temperature) -> Excess:
    top = fold("max", x)
    return Excess(top, _rest(x, None, top, heat))


def _excess_of_elements(x: Element, chosen: Chosen, heat: Tempered) -> Excess:
    return excess(logits_of(x, chosen), heat)


class WeightedExcess(NamedTuple):
    """The weighted sum of exp(x - top), in `unit`: `head` from the largest elements, and `rest`."""

    top: Value
    rest: Value
    head: Value
    unit: Value

    def logsumexp(self, heat: Temperature) -> Value:
        whole = self.head + self.rest
        near_one = (whole > 0.5) & (whole < 2)
        own = where(near_one, log1p((self.head - 1) + self.rest), log(whole))
        beyond = where(isnan(whole), math.nan, self.top)
        return where(isfinite(self.top), own + (log(self.unit) + heat.divide(self.top)), beyond)


def _head_and_rest(
    x: Value, top: Value, weight: Value, heat: Temperature, when: Value | None = None
) -> list[Value]:
    tied = x.equals(top)
    terms = (where(tied, weight, 0), unless(tied, weight * heat.exp(x, top)))
    return [total(term, when).astype("float64") for term in terms]


def _weighted_excess(x: Value, weight: Value, heat: Temperature) -> WeightedExcess:
    top, heaviest = fold("max", x), fold("max", weight)
    unit = unit_for(heaviest, is_far(heaviest, 0.25))
    head, rest = _head_and_rest(x, top, weight * reciprocal_of_power(unit), heat)
    state = WeightedExcess(top.astype("float64"), rest, head, unit.astype("float64"))
    if x.dtype == "float32":
        # The sum may rest on heavy elements far below the top, or its logarithm cancel the top.
        result = state.logsumexp(heat)
        doubt = ((head + rest) * unit * 1024 < heaviest) | ((result < 0.25) & (result > -45))
        scaled = weight.astype("float64") * reciprocal_of_power(state.unit)
        careful = _head_and_rest(x.astype("float64"), state.top, scaled, heat, doubt)
        head, rest = where_each(doubt, careful, (head, rest))
    return state._replace(head=where(fold("min", weight) < 0, math.nan, head), rest=rest)


def _careful_excess(x: Element, chosen: Weighed, heat: Tempered) -> Excess | WeightedExcess:
    x = logits_of(x, chosen)
    if chosen.weight:
        return _weighted_excess(x, chosen.filled(chosen.weight, 0), heat)
    top, rest = excess(x, heat)
    if x.dtype == "float32":
        # top + log(sum) may cancel, as it does for log-probabilities. Then float32 will not do.
        level = heat.divide(top)
        doubt = (level < 0) & (level > -45) & (level + log1p(rest) < 0.25)
        rest = where(doubt, _rest(x.astype("float64"), None, top, heat, doubt), rest)
    return Excess(top, rest)


def _merge_careful(parts: Excess | WeightedExcess, heat: Tempered) -> Excess | WeightedExcess:
    if isinstance(parts, Excess):
        return merge_excess(parts, heat)
    top = fold("max", parts.top)
    unit, factor = common_unit(parts.unit, (parts.head + parts.rest).equals(0))
    head, others = _head_and_rest(parts.top, top, parts.head * factor, heat)
    share = where(parts.top.equals(top), 1, heat.exp(parts.top, top))
    return WeightedExcess(top, others + total(parts.rest * factor * share), head, unit)


EXCESS = statistic("excess", _excess_of_elements, merge_excess, "exp")
CAREFUL_EXCESS = statistic("careful_excess", _careful_excess, _merge_careful, "exp")
