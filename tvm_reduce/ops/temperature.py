"""The number that divides the logits of the softmax family."""

import math
from typing import Annotated, NamedTuple

from ..expr.elementary import LN2, exp, exp2
from ..expr.program import Role
from ..expr.values import Value, fma, where
from .declare import Argument, Group

LOWEST, HIGHEST = 1e-30, 1e30
"""Between these, the factors below fit float32."""


def finite_top(top: Value) -> Value:
    """A masked stretch must count as 0 in a merge, not as exp(-inf + inf)."""
    return where(top > -math.inf, top, 0)


class Temperature(NamedTuple):
    value: Value | None  # None for 1

    def divide(self, x: Value) -> Value:
        return x * (1 / self.value) if self.value else x

    def difference(self, x: Value, top: Value) -> Value:
        """(x - top) / temperature. Halved first, the difference cannot overflow."""
        return fma(x, 0.5, top * -0.5) * (2 / self.value) if self.value else x - top

    def exp(self, x: Value, top: Value) -> Value:
        """Of that difference. The division joins the factor that `exp` applies anyway."""
        if not self.value:
            return exp(x - top)
        factor = x.like(2 / LN2 / self.value)
        rest = fma(self.value, -factor, 2 / LN2) / self.value
        return exp2(fma(x, 0.5, top * -0.5), factor, rest)

    def exp_below(self, top: Value, x: Value) -> Value:
        return self.exp(x, finite_top(top))


def _temperature(
    temperature: Annotated[Value | None, Argument(Role.SCALAR, "float64", is_optional=True)],
) -> Temperature:
    return Temperature(temperature)


Tempered = Annotated[Temperature, Group(_temperature)]
