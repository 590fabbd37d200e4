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
LONGEST_MEDIUM_ROW = 4 * CHAIN - 1
"""In vectors. One more would be a power of two, and the rows in flight would share cache sets."""
BATCHES = 64
"""How many times larger a tile is in a pipeline, whose first and last steps are half empty."""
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

_WITH_EXP = ("exp", "softmax")

Space = dict[str, tuple[int, ...]]

# The first candidate is the default.
#   rows      rows in flight             vectors   accumulator vectors per row in flight
#   block     rows folded in registers   tile      KiB of input per tile: cache tile and grain
#   unroll    vectors per step of a map  stream    whether stores bypass the cache
#   claim     whether a result's cache lines are prefetched before the map writes them
#   prefetch  none, NEAR or FAR          distance  bytes ahead, for NEAR
#   pipeline  whether passes over different rows share a loop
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
    "medium_vectors": (LONGEST_MEDIUM_ROW, 0, 8, CHAIN // 2, CHAIN),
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


def _preferring(choices: Space, **defaults: int) -> Space:
    """The same candidates, with other defaults."""
    return choices | {
        name: (first, *(each for each in choices[name] if each != first))
        for name, first in defaults.items()
    }


def _out_of_cache(task: Task, program: Program, choices: Space) -> Space:
    if task.family in _WITH_EXP or program.maps:
        # Arithmetic or stores leave the input's stream idle long enough for a far prefetch.
        choices = _preferring(choices, prefetch=FAR)
        return choices | {"stream": (1, 0)} if program.maps else choices
    choices = _preferring(choices, prefetch=NEAR, distance=4096)
    if task.pattern == "long_rows":  # Some CPUs read several streams faster than one.
        return choices | {"rows": (1, 4), "vectors": (4, 1, 2, 8)}
    return _preferring(choices, rows=1, vectors=4) if task.pattern == "rows" else choices


def _for_long_rows(task: Task, choices: Space) -> Space:
    if task.family == "exp":
        return _preferring(choices, prefetch=FAR) | {"pipeline": (0, 1)}
    if task.family == "norm":
        return choices | {"pipeline": (0, 1)}
    if task.family in ("fold", "moments") and (task.pattern, task.size) == ("long_rows", "cache"):
        return _preferring(choices, prefetch=NEAR, distance=2048)  # It is only one stream.
    if task.family != "softmax":
        return choices
    # Its one loop is bound by arithmetic, so it needs neither more rows nor streaming stores.
    prefetch = NEAR if task.size == "memory" else NONE
    choices = _preferring(choices, rows=1, vectors=2, stream=0, prefetch=prefetch)
    return choices | {"pipeline": (1, 0)}


@cache
def space(task: Task) -> Space:
    if task.pattern == PLANNER:
        is_exp = task.family in _WITH_EXP  # Its constants leave registers for one row at a time.
        return _PLANNER | ({"medium_vectors": (CHAIN // 2, 0, 8, CHAIN)} if is_exp else {})
    choices = _SHARED | {"unroll": (1,), "stream": (0,)} | _SPACES[task.pattern]
    program = Stage(OPS[FAMILIES[task.family]], "float32").program
    if task.size == "memory":
        choices = _out_of_cache(task, program, choices)
    if task.pattern.endswith("columns") and program.passes:
        choices["claim"] = (0, 1)  # The lines at a strip's edge are another thread's too.
        # Tuning sees warm data, but the hardware cannot follow columns that are not in cache.
        if task.size == "cache":
            choices["prefetch"] = (NEAR, FAR)
    if task.pattern in ("rows", "long_rows"):
        choices = _for_long_rows(task, choices)
    if task.family == "gradient" or (task.family, task.size) == ("norm", "cache"):
        choices["claim"] = (0, 1)  # Their inputs need all of the first cache.
    if task.family in ("moments", "gradient") and task.pattern == "medium_rows":
        choices["rows"] = (4, 8)  # Each takes several registers.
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


def is_pipelined(stage: Stage, decisions: Decisions) -> bool:
    """It takes two loops over the data, and stack arrays that outlast a batch of rows."""
    program = stage.program
    is_wide = any(term.dtype == "float64" for sweep in program.sweeps for term in sweep.terms)
    has_room = not (is_wide and program.maps and program.usual[1])
    return bool(decisions.get("pipeline")) and len(program.sweeps) + program.maps > 1 and has_room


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


def medium_vectors_of(stage: Stage, decisions: Decisions, cpu: Cpu) -> int:
    """The most in a medium row. More than one chain takes a second copy of each loop.

    That pays where vectors are narrow, so that a block of `rows` is mostly its setting up.
    """
    suits = cpu.has_few_registers and decisions["rows"] <= 4 and stage.family not in _WITH_EXP
    # A lane's product of more factors could overflow where the whole product does not.
    multiplies = any("mul" in each.kinds for each in stage.program.passes)
    return LONGEST_MEDIUM_ROW if suits and stage.program.sweeps and not multiplies else CHAIN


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
