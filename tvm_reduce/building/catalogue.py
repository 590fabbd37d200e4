"""Every routine and kernel that a public function can come to need."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import product

from ..dtypes import FLOATS, HALVES, INTEGERS, ITEMSIZE, real_type
from ..expr.program import Role
from ..kernel import Copy, Decisions, Kernel
from ..ops.declare import (
    FUNCTIONS,
    OPS,
    UNROUNDED,
    WIDENED,
    WORK_DTYPES,
    Form,
    Gradient,
    Op,
    op_named,
)
from ..ops.extremes import INITIAL, min_, minmax
from ..ops.running import OWN_SIZES
from ..ops.selection import MASKS, selects
from ..ops.stages import Stage
from ..ops.sums import has_too_few
from ..runtime.descriptions import Description
from ..runtime.plans import stage_of
from ..store.settings import Settings

USUAL_DTYPES = (*FLOATS, "uint8")
KEYWORDS: dict[str, list[tuple[str, ...]]] = {
    **{
        name: [(name,)] for name in ("where", "weights", "temperature", "weight", "label_smoothing")
    },
    "initial": [INITIAL],
    "masked": [MASKS[:1]],
    "dtype": [(word,) for word in WORK_DTYPES],
}
"""For each, the words of the variants that it adds."""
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
        pairs = list(product(variants, KEYWORDS[keyword]))
        variants |= dict.fromkeys(op.given(*words) for op, words in pairs if _takes(op, words[0]))
    return list(variants)


def _takes(op: Op, word: str) -> bool:
    """The layers share their statistics with ops that take keywords, but take none."""
    return word in (*op.optional, *WORK_DTYPES) and (selects(op) or op.form is Form.CLASSES)


def _has_use(op: Op, dtype: str) -> bool:
    """No call widens a type to itself."""
    narrower = {WIDENED: ("float32", *HALVES), UNROUNDED: HALVES}
    widenings = [word for word in op.words if word in narrower]
    return len(widenings) <= 1 and all(dtype in narrower[word] for word in widenings)


def _calls_of_gradient(op: Op, gradient: Gradient, dtype: str) -> Iterator[Stage]:
    words = set(op.words) - set(WORK_DTYPES)
    work = next((WORK_DTYPES[word] for word in op.words if word in WORK_DTYPES), dtype)
    for name in () if "weights" in words else gradient.kernels:
        yield from (Stage(OPS[name].given(*words).on(each), each) for each in {dtype, work})
    real, selecting = real_type(work), ("where",) * ("weights" in words)
    has_slopes = op.form is not Form.CLASSES and not stage_of(op, dtype)[0].program.maps
    for each in [OPS[name] for name in gradient.uses] + [op.declared] * has_slopes:
        more = () if "weights" in each.optional else selecting
        yield Stage(each.given(*words, *more).on(real), real)


def calls_of(op: Op, dtype: str) -> Iterator[Stage]:
    """The calls that `op` and its gradient make."""
    if not _has_use(op, dtype):
        return
    yield stage_of(op, dtype)[0]
    # Float64 weights widen the work, and autocast leaves a loss in float32.
    for word, applies in ((WIDENED, "weights" in op.words), (UNROUNDED, op.form is Form.CLASSES)):
        if applies and word not in op.words:
            yield from calls_of(op.given(word), dtype)
    for companion in map(op_named, op.companions):
        words = (*op.words, *OWN_SIZES) if op.words else ()
        yield from calls_of(
            companion.given(*words), dtype if dtype in companion.dtypes else "float64"
        )
    if dtype in FLOATS and op.saving:
        yield from calls_of(op.saving, dtype)
    if MASKS[0] in op.words:  # These find the outputs that have nothing left.
        flags = set(op.words) & set(has_too_few.optional)
        yield from (Stage(each, "bool") for each in (min_, has_too_few.given(*flags)))
        yield from (Stage(minmax, each) for each in {dtype, "float64"})
    elif dtype in FLOATS and op.gradient:
        yield from _calls_of_gradient(op, op.gradient, dtype)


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
