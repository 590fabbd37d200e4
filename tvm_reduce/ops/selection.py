"""Which elements a statistic uses, and how much each counts."""

from typing import Annotated, NamedTuple

from ..expr.program import Role
from ..expr.values import EXTENT, Value, count, isnan, where
from .declare import Argument, Group, Op, arguments
from .stages import Stage

MASKS = ("mask", "second_mask", "third_mask")
"""These are true where an element is left out. x, `where` and `weights` may each bring one."""
Flags = Annotated[Value | None, Argument(Role.PARAMETER, "bool", is_optional=True, broadcasts=True)]
Weights = Annotated[Value | None, Argument(Role.PARAMETER, is_optional=True, broadcasts=True)]


class Selection(NamedTuple):
    left_out: Value | None = None
    weight: Value | None = None  # as given, so also where an element is left out

    def without(self, condition: Value) -> "Selection":
        return self._replace(
            left_out=condition if self.left_out is None else self.left_out | condition
        )

    def without_nan(self, x: Value) -> "Selection":
        return self.without(isnan(x))

    def filled(self, term: Value, neutral: Value | float) -> Value:
        """`term`, with `neutral` for the elements that are left out."""
        return term if self.left_out is None else where(self.left_out, neutral, term)

    @property
    def size(self) -> Value:
        """How many elements this kernel uses for each output."""
        return EXTENT if self.left_out is None else count(~self.left_out)


def _by_flags(where: Flags, mask: Flags, second_mask: Flags, third_mask: Flags) -> Selection:
    selection = Selection(None if where is None else where.equals(0))
    for each in filter(None, (mask, second_mask, third_mask)):
        selection = selection.without(~each.equals(0))
    return selection


Chosen = Annotated[Selection, Group(_by_flags)]


def _by_weights(chosen: Chosen, weights: Weights) -> Selection:
    return chosen if weights is None else chosen.without(weights.equals(0))._replace(weight=weights)


Weighed = Annotated[Selection, Group(_by_weights)]


def selects(op: Op) -> bool:
    """Whether the op can leave elements out. A full-size result must say what they get."""
    maps = Stage(op.declared, "float64").program.maps if MASKS[0] in op.optional else True
    return not maps or MASKS[0] in arguments(op.finish)
