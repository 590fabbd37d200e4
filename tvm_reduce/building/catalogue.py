"""Every routine and kernel that a public function can come to need."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import product

from ..dtypes import FLOATS, INTEGERS, ITEMSIZE, real_type
from ..expr.program import Role
from ..kernel import Copy, Decisions, Kernel
from ..ops.declare import FUNCTIONS, OPS, Op
from ..ops.stages import Stage
from ..runtime.descriptions import Description
from ..store.settings import Settings

USUAL_DTYPES = (*FLOATS, "uint8")
Pair = tuple[Op, str]
"""An op, and the dtype of its x."""
_MOVES = [
    Copy(f"uint{bits}", f"uint{bits}", swaps)
    for bits in (8, 16, 32, 64)
    for swaps in (False, True)[: bits // 8]
]


def ops_of(functions: Iterable[str]) -> list[Op]:
    for name in functions:
        if name not in FUNCTIONS:
            raise ValueError(f"op {name!r} is unknown; the ops are {', '.join(FUNCTIONS)}")
    return [op for name in functions for op in FUNCTIONS[name]]


def calls_of(op: Op, dtype: str) -> Iterator[Stage]:
    """The calls that `op` and its gradient make."""
    yield Stage(op.on(dtype), dtype)
    if dtype in FLOATS and op.saving:
        yield from calls_of(op.saving, dtype)
    if dtype in FLOATS and op.gradient:
        own = real_type(dtype) if op.gradient.is_composed else dtype
        used = [OPS[name] for name in op.gradient.uses] + [op] * op.gradient.is_composed
        yield from (Stage(each, own) for each in used)


def routines_for(pairs: Iterable[Pair], settings: Settings) -> list[Description]:
    """Those of the calls, of their tuned shapes, and of the stages that Dask and `Moments` run."""
    calls = dict.fromkeys(stage for pair in pairs for stage in calls_of(*pair))
    of_x_alone = (first for first in calls if len(first.program.inputs) == 1)
    stages = calls | dict.fromkeys(
        stage for first in of_x_alone for stage in Description(first, settings).stages
    )
    tuned = [(first, call) for first in calls for call in settings.tuned_calls(first)]
    return [
        Description(stage, settings, call)
        for stage, call in [*((each, "") for each in stages), *tuned]
    ]


def _casts(stage: Stage) -> Iterator[tuple[str, str]]:
    """For parameters and `out` of any dtype, and the results of no elements."""
    for _, role, dtype in stage.program.inputs:
        if role is not Role.ELEMENT:
            yield from ((source, dtype) for source in (INTEGERS if dtype == "int64" else ITEMSIZE))
        elif dtype == real_type(dtype):  # A wider `out` has x read in this type.
            yield from ((source, dtype) for source in ITEMSIZE)
    for _, _, dtype in stage.program.results:
        outs = FLOATS if dtype in FLOATS else INTEGERS
        yield from product((dtype, real_type(dtype), "float64"), outs)


def copies_for(routines: Sequence[Description]) -> list[Copy]:
    pairs = {pair for each in routines if each.stage.part == "whole" for pair in _casts(each.stage)}
    casts = (Copy(*pair) for pair in sorted(pairs) if pair[0] != pair[1] and pair[1] != "bool")
    return [*_MOVES, *casts]


def kernels_for(routines: Sequence[Description]) -> Iterator[tuple[Kernel | Copy, Decisions]]:
    """For any shape."""
    yield from ((copy, {}) for copy in copies_for(routines))
    for routine in routines:
        for number, stage in enumerate(routine.stages):
            yield from (routine.kernel(number, variant) for variant in routine.variants(stage))
