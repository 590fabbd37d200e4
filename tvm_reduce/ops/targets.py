"""What cross entropy aims at: class indices or probabilities, smoothed and weighted."""

from typing import Annotated, NamedTuple

from ..expr.program import Role
from ..expr.values import SIZE, Value, count, fold, identity, is_at, total, where
from .declare import Argument, Element, Group, Integer, statistic

Probabilities = Annotated[Value, Argument(Role.PARAMETER, broadcasts=True)]
"""As a parameter, they keep their own precision beside half logits."""


class Invalid(NamedTuple):
    """How many targets are out of range, and one of them."""

    number: Value
    example: Value


def _invalid(x: Element, ignore_index: Integer) -> Invalid:
    """x holds the targets. As a guard, it has the SIZE of the call: the number of classes."""
    wrong = ((x < 0) | ~(x < SIZE)) & ~x.equals(ignore_index)
    return Invalid(count(wrong), fold("max", where(wrong, x, identity("max", x.dtype))))


def _merge_invalid(parts: Invalid) -> Invalid:
    return Invalid(total(parts.number), fold("max", parts.example))


INVALID_TARGETS = statistic("invalid_targets", _invalid, _merge_invalid, dtypes=("int64",))


class Adjustments(NamedTuple):
    weight: Value | None
    smoothing: Value | None

    def share(self, probability: Value) -> Value:
        """How much a class's log-probability counts in the loss."""
        if self.smoothing:
            probability = probability * (1 - self.smoothing) + self.smoothing / SIZE
        return probability * self.weight if self.weight else probability

    def share_by_index(self, target: Value, like: Value) -> Value:
        return self.share(where(is_at(target), like.like(1), 0))


def _adjustments(
    weight: Annotated[Value | None, Argument(Role.PARAMETER, is_optional=True)],
    label_smoothing: Annotated[Value | None, Argument(Role.SCALAR, "float64", 0, is_optional=True)],
) -> Adjustments:
    return Adjustments(weight, label_smoothing)


Adjusted = Annotated[Adjustments, Group(_adjustments)]
