"""The decisions that each schedule leaves open: MetaSchedule's search space, and the defaults.

The planner needs them too, so this module does not import TVM.
"""

from collections.abc import Iterable
from functools import cache

from ..cpu import Cpu
from ..dtypes import FLOATS, ITEMSIZE
from ..expr.program import Program, Role
from ..expr.values import Level, Value
from ..kernel import PLANNER, REVISION, TILE_CAPACITY, Decisions, Task
from ..ops.declare import OPS, op_named
from ..ops.stages import Stage

CHAIN = 32
"""The most terms that one lane adds up before its sum moves to a wider type."""
LONGEST_SHORT_ROW = 12
NONE, NEAR, FAR = range(3)

FAMILIES = {
    "fold": "norm_2",
    "moments": "var",
    "search": "argmax",
    "exp": "logsumexp",
    "softmax": "log_softmax",
    "norm": "layer_norm",
    "map": "affine_channel",
    "gradient": "norm_backward",
}
"""The op on which each family is tuned."""

Space = dict[str, tuple[int, ...]]

# The first candidate is the default.
#   rows      rows in flight             vectors   accumulator vectors per row in flight
#   block     rows folded in registers   tile      KiB of input per tile: cache tile and grain
#   unroll    vectors per step of a map  stream    whether stores bypass the cache
#   claim     whether a result's cache lines are prefetched before the map writes them
#   prefetch  none, NEAR or FAR          distance  bytes ahead, for NEAR
_SHARED: Space = {
    "claim": (1, 0),
    "prefetch": (NONE, NEAR, FAR),
    "distance": (1024, 2048, 4096),
}
_SPACES: dict[str, Space] = {
    "medium_rows": {
        "rows": (8, 4),
        "vectors": (1,),
        "tile": (16, 4, 8, 32),
        "unroll": (1, 2),
    },
    "rows": {
        "rows": (4, 1, 2, 8),
        "vectors": (1, 2, 4),
        "tile": (32, 4, 8, 16, 64),
        "unroll": (1, 2),
    },
    "long_rows": {
        "rows": (1,),
        "vectors": (4, 2, 8),
        "tile": (32, 16, 64, 128),
        "unroll": (2, 1, 4),
    },
    "short_rows": {
        "rows": (1,),
        "vectors": (1,),
        "block": (CHAIN,),
        "tile": (32,),
        "claim": (0,),
        "prefetch": (NEAR,),
        "distance": (2048, 1024, 4096),
    },
    "columns": {
        "rows": (1, 2),
        "vectors": (4, 2),
        "block": (16, 4, 8, CHAIN),
        "tile": (256, 32, 64, 128, 512),
        "unroll": (2, 1, 4),
    },
    "narrow_columns": {
        "rows": (2, 1, 4),
        "vectors": (1,),
        "block": (CHAIN, 16),
        "tile": (64, 16, 32),
        "distance": (1024,),
        "unroll": (1,),
    },
}

# How a call is planned. runtime/planner/structs.pxd says what each limit means.
_PLANNER: Space = {
    # In percent of the limits that follow from the CPU:
    "thread_work": (100, 25, 50, 70, 200, 400),
    "cache_bytes": (100, 25, 50, 200),
    "second_pass_bytes": (100, 50, 400),
    "part_bytes": (100, 25, 400),
    "most_striped_bytes": (100, 0, 400),
    # Where one pattern gives way to the next:
    "short_row": (LONGEST_SHORT_ROW, 0),
    "medium_vectors": (CHAIN // 2, 0, 8, CHAIN),
    "long_row": (2048, 0, 1024, 1 << 20),
    "wide_vectors": (8, 1, 32),
    "plane_vectors": (16, 0, 64),
    "folded_columns": (128, 0, 32),
}
IN_PERCENT = tuple(_PLANNER)[:5]

PATTERN_NAMES = ("short_rows", "medium_rows", "rows", "long_rows", "columns", "narrow_columns")
SIZES = ("cache", "memory")
ANY_SIZE = ("short_rows", "narrow_columns")
"""Patterns that gain nothing from separate decisions for size "memory"."""


@cache
def space(task: Task) -> Space:
    if task.pattern == PLANNER:
        return _PLANNER
    choices = _SHARED | {"unroll": (1,)} | _SPACES[task.pattern]
    program = Stage(OPS[FAMILIES[task.family]], "float32").program
    choices["stream"] = (1, 0) if program.maps and task.size == "memory" else (0,)
    if task.pattern.endswith("columns") and program.passes:
        # Tuning sees warm data, but the hardware cannot follow columns that are not in cache.
        choices["prefetch"] = (FAR, NEAR, NONE) if task.size == "memory" else (NEAR, FAR)
        choices["claim"] = (0, 1)  # The lines at a strip's edge are another thread's too.
    elif task.size == "memory":
        choices["prefetch"] = (FAR, NEAR, NONE)
    if task.family == "gradient":  # Two inputs leave fewer registers, and less of the first cache.
        choices["claim"] = (0, 1)
        choices |= {"rows": (4, 8)} if task.pattern == "medium_rows" else {}
    idle = ["unroll", "claim"] * (not program.maps) + ["rows", "vectors"] * (not program.passes)
    return choices | {name: choices[name][:1] for name in idle}


def permits(task: Task, decisions: Decisions) -> bool:
    return all(decisions.get(name) in candidates for name, candidates in space(task).items())


def fingerprint(task: Task, call: str = "") -> str:
    """Identifies the kernel that a record was measured on: its schedule and its mathematics."""
    op, dtype = call.split()[:2] if call else (FAMILIES[task.family], "float32")
    try:
        return f"{REVISION}-{Stage(op_named(op), dtype).program.digest}"
    except KeyError:  # The record is of an op that this release does not have.
        return ""


@cache
def defaults(task: Task) -> Decisions:
    return {name: candidates[0] for name, candidates in space(task).items()}


def _is_for_training(stage: Stage) -> bool:
    return stage.op.dtypes == FLOATS


def _is_rare(stage: Stage) -> bool:
    """CPUs seldom train in float16, or normalise integers."""
    if stage.op.is_rare or (stage.dtype == "float16" and _is_for_training(stage)):
        return True
    return stage.dtype not in FLOATS and stage.program.maps


def short_lengths_of(stage: Stage) -> tuple[int, ...]:
    """The lengths of short rows that get a kernel each. Others run as medium rows."""
    if "short_rows" not in patterns_of(stage):
        return ()
    if stage.dtype not in ("float32", "float64"):
        return (2, 3, 4, 6, 8, 10, LONGEST_SHORT_ROW)
    program = stage.program
    parameters = (each.name for each in program.inputs if each.role is Role.PARAMETER)
    has_parameters = any(name not in stage.broadcasting for name in parameters)
    can_be_single = program.sweeps and not has_parameters and stage.op.fewest == 1
    return tuple(range(1 if can_be_single else 2, LONGEST_SHORT_ROW + 1))


def patterns_of(stage: Stage) -> tuple[str, ...]:
    """The patterns that are worth a kernel of their own. Others stand in for the rest."""
    if stage.part == "finish":  # It only ever sees small arrays.
        return ("long_rows", "narrow_columns")
    unused = set()
    if _is_for_training(stage):
        unused |= {"short_rows"}
    if stage.part == "apply" or (stage.op.statistic and stage.partial == stage):
        unused |= {"short_rows", "medium_rows"}
    if stage.part == "apply":
        unused |= {"narrow_columns"}
    if _is_rare(stage):
        unused |= {"short_rows", "rows", "narrow_columns"}
    return tuple(name for name in PATTERN_NAMES if name not in unused)


def sizes_of(stage: Stage, pattern: str) -> tuple[str, ...]:
    has_one = stage.part == "finish" or pattern in ANY_SIZE or _is_rare(stage)
    return SIZES[:1] if has_one else SIZES


def capacity_of(stage: Stage) -> int:
    """The most outputs in a tile. Their partial results share the stack, and a mask adds some."""
    is_crowded = stage.broadcasting and stage.program.maps and stage.dtype == "float64"
    return TILE_CAPACITY // (2 if is_crowded or "weights" in stage.op.words else 1)


def lanes_for(terms: Iterable[Value], cpu: Cpu) -> int:
    """How many of the widest of these fill a vector."""
    return cpu.vector_bytes // max(ITEMSIZE[term.dtype] for term in terms)


def lanes_of(program: Program, cpu: Cpu) -> int:
    terms = [term for sweep in program.sweeps for term in sweep.terms]
    return lanes_for(terms or (v for v in program.values if v.level is Level.ELEMENT), cpu)
