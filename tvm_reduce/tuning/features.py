"""What the cost model sees of a trial: the kernel, the shape, the CPU and the decisions."""

import math
import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from ..cpu import Cpu
from ..dtypes import ITEMSIZE
from ..kernel import PLANNER, Decisions, Task, planner_task
from ..runtime.arrays import Array
from ..schedules.space import FAMILIES, PATTERN_NAMES, defaults, lanes_of, space
from ..store.limits import caches_of, limits_for
from .cases import Case

Traits = Mapping[str, float]
_TRAITS = ("cost", "sweeps", "maps", "folds", "itemsize", "lanes", "second", "last", "cores", "cpu")
_PATTERNS = (*PATTERN_NAMES, PLANNER)
UNKNOWN_SIZES = [math.nan] * 5


def traits_of(case: Case, cpu: Cpu) -> dict[str, float]:
    """A trial stores these, so that it still says something once its kernel has changed."""
    program = case.program
    folds = max((len(sweep.folds) for sweep in program.sweeps), default=0)
    model = [int(part, 0) for part in re.findall(r"-(0x\w+|\d+)", cpu.name) if cpu.is_host]
    values = (
        *(round(program.cost, 1), len(program.sweeps), int(program.maps), folds),
        *(ITEMSIZE[case.dtype], lanes_of(program, cpu), *caches_of(cpu), limits_for(cpu).cores),
        1000 * model[0] + model[1] if model else 0,
    )
    return dict(zip(_TRAITS, values, strict=True))


@cache
def _decision_names() -> list[str]:
    return [
        *space(Task("norm", "columns", "cache")),
        "fixed",
        "pipeline",
        *space(planner_task("norm")),
    ]


def _crossings(traits: Traits, sizes: Array, new: Decisions, old: Decisions) -> list[Array]:
    """For each of the planner's thresholds, whether the new decisions take a case across it."""
    inner, _, _, per_output, elements = sizes.T
    size, vectors = traits["itemsize"], inner / traits["lanes"]
    moved = elements * size * (1 + traits["maps"])
    measures = {
        "thread_work": elements * traits["cost"] / 4000,
        "cache_bytes": 100 * moved / traits["last"],
        "second_pass_bytes": 200 * per_output * size / traits["second"],
        "most_striped_bytes": 450 * moved / traits["last"],
        "short_row": inner,
        "long_row": inner,
        **dict.fromkeys(("medium_vectors", "wide_vectors", "plane_vectors"), vectors),
    }
    columns = []
    for name, measure in measures.items():
        now, before = (measure > each.get(name, math.nan) for each in (new, old))
        columns += [now.astype(float) - before]
    return [*columns, np.log2(measures["thread_work"])]


def features(
    task: Task, traits: Traits, sizes: Sequence[Sequence[float]], decisions: Decisions
) -> Array:
    """A row for each of the cases' `sizes`. What an old trial does not say is NaN."""
    known = {name: traits.get(name, math.nan) for name in _TRAITS}
    own, usual = np.array(sizes, float), {"fixed": 0, **defaults(task)}
    values = np.log2(
        1
        + np.array(
            [
                [each.get(name, math.nan) for name in _decision_names()]
                for each in (decisions, usual)
            ]
        )
    )
    in_flight = decisions.get("rows", math.nan) * decisions.get("vectors", math.nan)
    shared: list[Any] = [
        list(FAMILIES).index(task.family),
        _PATTERNS.index(task.pattern),
        task.size == "memory",
        *known.values(),
        *(values[0] - values[1]),
        *(decisions.get(name, math.nan) for name in ("prefetch", "claim", "rows", "vectors")),
        in_flight * max(1, known["folds"]),
        np.count_nonzero(np.nan_to_num(values[0] - values[1])),
    ]
    inner, is_reduced, outer, per_output, elements = own.T
    step = known["lanes"] * decisions.get("vectors", math.nan)
    per_case = [
        is_reduced,
        *np.log2([inner, outer, per_output, elements * known["itemsize"] / known["second"]]),
        inner / (np.ceil(inner / step) * step),
        np.log2(decisions.get("tile", math.nan) * 1024 / (per_output * known["itemsize"])),
        *_crossings(known, own, decisions, usual),
    ]
    return np.column_stack([np.tile(shared, (len(own), 1)), *per_case]).astype("float32")
