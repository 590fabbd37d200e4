"""What reductions give over no elements."""

import math

from ..maths.norms import NORMS

_RESULTS: dict[str, tuple[float, ...]] = {
    **dict.fromkeys(("sum", "nansum", "exact_sum", "total_loss"), (0,)),
    **dict.fromkeys(
        ("mean", "nanmean", "var", "nanvar", "std", "nanstd", "mean_loss"), (math.nan,)
    ),
    **{f"norm_{order}": (0,) for order in NORMS if order != "neginf"},
    "prod": (1,),
    "logsumexp": (-math.inf,),
    "mean_var": (math.nan, math.nan),
    "batch_norm_stats": (math.nan, 0),
}
_PUBLIC_NAMES = {"norm_neginf": "a norm of order -inf", "marked_losses": "cross_entropy"}


def results_of_nothing(op: str, scalars: tuple[float, ...]) -> tuple[float, ...]:
    if op not in _RESULTS:
        name = _PUBLIC_NAMES.get(op, op)
        raise ValueError(f"x has no elements along the reduced axes, and {name} has no identity")
    return (math.inf,) if op.startswith("norm_") and scalars[0] < 0 else _RESULTS[op]
