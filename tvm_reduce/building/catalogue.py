"""Every kernel that a public function can come to need."""

from collections.abc import Iterable, Iterator

from ..dtypes import FLOATS, ITEMSIZE, real_type
from ..expr.program import Role
from ..kernel import Copy, Decisions, Kernel
from ..ops.declare import FUNCTIONS, OPS, Op
from ..ops.stages import Stage
from ..runtime.descriptions import Description
from ..schedules.space import patterns_of, sizes_of
from ..store.settings import Settings

_USUAL_SHORT_ROWS = (2, 3, 4)
"""Other lengths get a kernel of their own on demand, or run as medium rows from a bundle."""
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


def _casts(stage: Stage) -> Iterator[Copy]:
    """For parameters of any dtype, an `out` of any float dtype, and the results of no elements."""
    small = {each.dtype for each in stage.program.inputs if each.role is not Role.ELEMENT}
    pairs = {(source, target) for source in ITEMSIZE for target in small}
    for _, _, dtype in stage.program.results:
        pairs |= {("float64", dtype), (real_type(dtype), dtype), *((dtype, out) for out in FLOATS)}
    for source, target in sorted(pairs):
        if source != target and target != "bool":
            yield Copy(source, target)


def _variants(stage: Stage) -> Iterator[Kernel]:
    has_parameters = any(each.role is Role.PARAMETER for each in stage.program.inputs)
    for pattern in patterns_of(stage):
        if pattern == "short_rows":
            yield from (
                Kernel(stage, pattern, length=n, spread=has_parameters) for n in _USUAL_SHORT_ROWS
            )
        else:
            for size in sizes_of(stage, pattern):
                yield from (
                    Kernel(stage, pattern, size, spread=each) for each in {False, has_parameters}
                )


def general_kernels(
    ops: Iterable[tuple[Op, str]], settings: Settings
) -> Iterator[tuple[Kernel | Copy, Decisions]]:
    """For these (op, dtype) pairs, on any shape."""
    yield from ((move, {}) for move in _MOVES)
    for first in dict.fromkeys(stage for op, dtype in ops for stage in calls_of(op, dtype)):
        description = Description(first, settings)
        yield from ((cast, {}) for cast in _casts(first))
        for kernel in (kernel for stage in description.stages for kernel in _variants(stage)):
            yield kernel, description.decisions(kernel, streams=False)
            if kernel.program.maps:
                yield kernel, description.decisions(kernel)
