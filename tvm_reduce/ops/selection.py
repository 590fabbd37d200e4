"""Which elements a statistic uses, and how much each counts."""

from functools import cache
from typing import Annotated, NamedTuple

from ..expr.program import Role
from ..expr.values import EXTENT, SIZE, Value, count, isnan, where
from .declare import Argument, Group, Op, arguments
from .stages import Stage

MASKS = ("mask", "second_mask", "third_mask")
"""These are true where an element is left out. x, `where` and `weights` may each bring one."""
Flags = Annotated[Value | None, Argument(Role.PARAMETER, "bool", is_optional=True, broadcasts=True)]
Weights = Annotated[Value | None, Argument(Role.PARAMETER, is_optional=True, broadcasts=True)]


_ZERO = (SIZE >> 62).astype("uint8")
"""Unknown to LLVM. It would turn a test for 0 round, and then lose the masked instructions."""


class Selection(NamedTuple):
    kept: Value | None = None  # None for all
    weight: Value | None = None  # as given, so also where an element is left out

    def only(self, condition: Value) -> Selection:
        return self._replace(kept=condition if self.kept is None else self.kept & condition)

    def without_nan(self, x: Value) -> Selection:
        return self.only(~isnan(x))

    def filled(self, term: Value, neutral: Value | float) -> Value:
        """`term`, with `neutral` for the elements that are left out."""
        return term if self.kept is None else where(self.kept, term, neutral)

    @property
    def size(self) -> Value:
        """How many elements this kernel uses for each output."""
        return EXTENT if self.kept is None else count(self.kept)


def _by_flags(where: Flags, mask: Flags, second_mask: Flags, third_mask: Flags) -> Selection:
    selection = Selection(where and where > _ZERO)
    for each in filter(None, (mask, second_mask, third_mask)):
        selection = selection.only(each < _ZERO + 1)
    return selection


Chosen = Annotated[Selection, Group(_by_flags)]


def _by_weights(chosen: Chosen, weights: Weights) -> Selection:
    return chosen if weights is None else chosen.only(~weights.equals(0))._replace(weight=weights)


Weighed = Annotated[Selection, Group(_by_weights)]


@cache
def selects(op: Op) -> bool:
    """Whether the op can leave elements out. A full-size result must say what they get."""
    maps = Stage(op.declared, "float64").program.maps if MASKS[0] in op.optional else True
    return not maps or MASKS[0] in arguments(op.finish)
