"""The general tasks, and the shapes on which each is tuned."""

import itertools
import math
import random
from collections.abc import Iterator
from dataclasses import replace

from ..kernel import PLANNER, Task, planner_task
from ..ops.declare import Form, Op, op_named
from ..ops.stages import Stage
from ..schedules.space import ANY_SIZE, FAMILIES, SIZES, patterns_of
from .cases import Case

_INNER = {
    "rows": (65, 2047),
    "medium_rows": (13, 1000),
    "long_rows": (2048, 300_000),
    "columns": (16, 5000),
    "short_rows": (2, 12),
    "narrow_columns": (3, 127),
}
"""The sizes of the innermost axis. Which of them reach the pattern depends on the CPU."""
_ELEMENTS = {
    "cache": (30_000, 90_000, 250_000, 600_000, 1_400_000, 3_000_000),
    "memory": (14_000_000, 19_000_000),
    "any": (12_000, 35_000, 100_000, 500_000, 2_500_000),
}
_RELATIVES = {
    "fold": ("sum", "nanmean", "max", "mean(weights)"),
    "moments": ("mean_var", "nanvar", "var(where)"),
    "search": ("argmin",),
    "exp": ("norm_p", "cross_entropy"),
    "softmax": ("softmax", "softmax"),
    "norm": ("rms_norm", "normalize_2", "batch_norm_training"),
    "gradient": ("softmax_backward", "log_softmax_backward", "batch_norm_backward"),
    "map": ("batch_norm",),
}


def general_tasks() -> Iterator[Task]:
    """The most used first, which is where a short run starts."""
    yield from map(planner_task, FAMILIES)
    for size, pattern, family in itertools.product(SIZES, _INNER, FAMILIES):
        patterns = patterns_of(Stage(op_named(FAMILIES[family]), "float32"))
        is_folded = (family, pattern) == ("map", "narrow_columns")  # The planner widens those.
        if (size == "cache" or pattern not in ANY_SIZE) and not is_folded and pattern in patterns:
            yield Task(family, pattern, size)


def _between(rng: random.Random, low: float, high: float) -> int:
    return round(math.exp(rng.uniform(math.log(low), math.log(max(low, high)))))


def draw_case(rng: random.Random, op: Op, pattern: str, elements: int) -> Case:
    """A table, or a stack of them, with an innermost axis that may lead to the pattern."""
    low, high = _INNER[pattern]
    inner, is_columns = _between(rng, low, min(high, elements)), pattern.endswith("columns")
    if rng.random() < 0.4 and inner > 48:  # Models have such sizes.
        inner = round(inner / 32) * 32
    shape: tuple[int, ...] = (max(1, elements // inner), inner)
    if pattern != "short_rows" and shape[0] > 24 and rng.random() < 0.4:
        middle = _between(rng, 8, min(300, shape[0] // 2))
        shape = (shape[0] // middle, middle, inner)
    last = len(shape) - 1
    if op.form is Form.CHANNELS:
        return Case(op, "float32", shape, last if is_columns else last - 1, op.form)
    has_planes = last == 2 and not is_columns and op.family in ("fold", "moments")
    return Case(op, "float32", shape, (0, 2) if has_planes else last - is_columns, op.form)


def _reaching(rng: random.Random, task: Task, op: Op, elements: int) -> Iterator[Case]:
    """One case whose work is done by the task's kernel, if there is any."""
    out = task.size == "memory" and bool(op.serves) and Stage(op, "float32").program.maps
    for _ in range(40):
        case = replace(draw_case(rng, op, task.pattern, elements), out=out)
        if (main := case.plan().main) and main.task == task:
            yield case
            return


def typical_cases(task: Task) -> tuple[list[Case], list[Case]]:
    """Those on which `task` is tuned, and others that must not get slower."""
    rng, sizes, op = random.Random(str(task)), _ELEMENTS[task.size], op_named(FAMILIES[task.family])
    relatives = [op_named(name) for name in _RELATIVES[task.family]]
    if task.pattern == PLANNER:
        layouts = list(itertools.product(sizes, _INNER))
        tuned = [draw_case(rng, op, pattern, size) for size, pattern in layouts]
        pairs = zip(itertools.cycle([op, *relatives]), rng.sample(layouts, 20))
        return tuned, [
            draw_case(rng, own, pattern, size * 3 // 2) for own, (size, pattern) in pairs
        ]
    tuned = [case for size in sizes for case in _reaching(rng, task, op, size)]
    others = [op, *relatives] * 2 if task.size == "cache" else relatives[:2]
    guards = [case for own in others for case in _reaching(rng, task, own, rng.choice(sizes))]
    if task.size == "cache":
        guards += [
            replace(case, dtype=dtype) for case, dtype in zip(tuned[2:], ("float64", "bfloat16"))
        ]
    return tuned, guards
