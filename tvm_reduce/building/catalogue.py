"""Every routine and kernel that a public function can come to need."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import product

from ..dtypes import FLOATS, INTEGERS, ITEMSIZE, real_type
from ..expr.program import Role
from ..kernel import Copy, Decisions, Kernel
from ..ops.declare import FUNCTIONS, OPS, WIDENED, Op, op_named
from ..ops.extremes import INITIAL, min_
from ..ops.running import OWN_SIZES
from ..ops.selection import MASKS, selects
from ..ops.stages import Stage
from ..ops.sums import nancount
from ..runtime.descriptions import Description
from ..runtime.plans import stage_of
from ..store.settings import Settings

USUAL_DTYPES = (*FLOATS, "uint8")
KEYWORDS = {
    "where": ("where",),
    "weights": ("weights",),
    "initial": INITIAL,
    "masked": MASKS[:1],
    "dtype": (WIDENED,),
}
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


def with_keywords(ops: Iterable[Op], keywords: Iterable[str]) -> list[Op]:
    """The ops, and their variants for every combination of these keywords."""
    variants = dict.fromkeys(ops)
    for keyword in keywords:
        if keyword not in KEYWORDS:
            raise ValueError(
                f"keyword {keyword!r} is unknown; the keywords are {', '.join(KEYWORDS)}"
            )
        words = KEYWORDS[keyword]
        variants |= dict.fromkeys([op.given(*words) for op in variants if _takes(op, words[0])])
    return list(variants)


def _takes(op: Op, word: str) -> bool:
    """The layers share their statistics with ops that take keywords, but take none."""
    return word in (*op.optional, WIDENED) and selects(op)


def calls_of(op: Op, dtype: str) -> Iterator[Stage]:
    """The calls that `op` and its gradient make."""
    if WIDENED in op.words and real_type(dtype) == "float64":  # No call runs it.
        return
    stage = stage_of(op, dtype)[0]
    yield stage
    if "weights" in op.words and real_type(dtype) == "float32":
        yield Stage(stage.op.given(WIDENED), dtype)
    for companion in map(op_named, op.companions):
        words = (*op.words, *OWN_SIZES) if op.words else ()
        yield from calls_of(
            companion.given(*words), dtype if dtype in companion.dtypes else "float64"
        )
    if dtype in FLOATS and op.saving:
        yield from calls_of(op.saving, dtype)
    if dtype in FLOATS and op.gradient and not set(MASKS) & set(op.words):
        own = real_type(dtype) if op.gradient.is_composed else dtype
        own, words = "float64" if WIDENED in op.words else own, set(op.words) - {WIDENED}
        used = [OPS[name] for name in op.gradient.uses] + [op.declared] * op.gradient.is_composed
        yield from (Stage(each.given(*words).on(own), own) for each in used)
    if MASKS[0] in op.words:  # These find the outputs that have nothing left.
        yield from (Stage(each, "bool") for each in (min_, nancount.given(*op.words).on("bool")))


def routines_for(pairs: Iterable[Pair], settings: Settings) -> list[Description]:
    """Those of the calls, of their tuned shapes, and of the stages that Dask runs."""
    calls = dict.fromkeys(stage for pair in pairs for stage in calls_of(*pair))
    of_x_alone = (
        first for first in calls if len(first.program.inputs) - len(first.broadcasting) == 1
    )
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
