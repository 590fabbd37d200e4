"""Build, check and time candidates. This runs in a worker, which they may crash or hang."""

import os
import time
import timeit
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from ..cpu import Cpu
from ..dtypes import HALVES
from ..kernel import Decisions, Task
from ..ops.moments import var
from ..ops.stages import Stage
from ..runtime import compiled, threads
from ..runtime.arrays import Array
from ..runtime.dispatch import run
from ..runtime.loading import Loader
from ..schedules.space import defaults
from ..store import folders
from ..store.settings import Choice, Settings
from .cases import Case

BURST_SECONDS = 0.003


class _Trying(Settings):
    """The logs' decisions, except for one task."""

    def __init__(self, base: Settings, task: Task | None, decisions: Decisions) -> None:
        vars(self).update(vars(base))
        self.task, self.decisions = task, decisions

    def tuned_calls(self, stage: Stage) -> list[str]:
        return []

    def choice(self, task: Task, call: str = "") -> Choice:
        if self.task in (task, None):
            return Choice(self.decisions or defaults(task), "trial", False)
        return super().choice(task)


@lru_cache(maxsize=1)
def _base(cpu: Cpu, scratch: str) -> Settings:
    base = Settings(cpu)
    os.environ[folders.VARIABLE] = scratch  # Losers' libraries stay out of the store.
    return base


def _bound(case: Case, arrays: Sequence[Array], own: Settings) -> Callable[[], Any]:
    library = compiled.Library(Loader(own))
    site = case.site(arrays, _destination(case) if case.out else None)

    def call() -> Any:
        compiled.use(library)
        return run(*site)

    return call


@lru_cache(maxsize=4)
def _inputs(case: Case) -> list[Array]:
    return case.arrays()


@lru_cache(maxsize=4)
def _destination(case: Case) -> Array:
    return _results(lambda: run(*case.site(_inputs(case))))[0]


def _results(call: Callable[[], Any]) -> list[Array]:
    results = call()
    return [np.asarray(each) for each in (results if type(results) is tuple else [results])]


@lru_cache(maxsize=4)
def _expected(case: Case, base: Settings) -> list[Array]:
    """The default schedule's results in float64."""
    wide = [
        each.astype("float64") if "float" in each.dtype.name else each for each in _inputs(case)
    ]
    return _results(_bound(replace(case, out=False), wide, _Trying(base, None, {})))


def _check(case: Case, call: Callable[[], Any], base: Settings) -> None:
    if case.out:
        _destination(case).fill(-1)
    tolerance = 2**-7 if case.dtype in HALVES else 1e-5 if case.dtype == "float32" else 2e-13
    floor = case.program.maps  # Normalised results may be near zero.
    for result, expected in zip(_results(call), _expected(case, base)):
        flags: Any = ("external_loop", "buffered", "zerosize_ok")
        for found, exact in np.nditer(
            [result, expected], flags, op_dtypes=["d", "d"], casting="unsafe"
        ):
            close = np.abs(found - exact) <= tolerance * (np.abs(exact) + floor)
            if not close.all() and not (close | (found == exact.astype(result.dtype))).all():
                raise ValueError(f"wrong result for {case}")


def _burst(call: Callable[[], Any]) -> float:
    """The median seconds of a call, over a few milliseconds."""
    batch = max(1, int(1e-4 / timeit.timeit(call, number=1)))
    times: list[float] = []
    end = time.perf_counter() + BURST_SECONDS
    while len(times) < 2 or time.perf_counter() < end:
        times.append(timeit.timeit(call, number=batch) / batch)
    return float(np.median(times))


def race(
    cpu: Cpu,
    scratch: str,
    task: Task,
    case: Case,
    entrants: Sequence[Decisions],
    rounds: int,
    check: bool,
) -> list[list[float]]:
    """Each entrant's seconds in alternating rounds. With `check`, the last must be right."""
    base = _base(cpu, scratch)
    calls = [_bound(case, _inputs(case), _Trying(base, task, decisions)) for decisions in entrants]
    if check:
        _check(case, calls[-1], base)
    for call in calls:
        call()
    times = [[_burst(call) for call in calls] for _ in range(rounds)]
    return [list(own) for own in zip(*times)]


def thread_work(cpu: Cpu, scratch: str) -> int | None:
    """The work from which two threads beat one by a tenth; None if they never do."""
    own = _Trying(_base(cpu, scratch), None, {})
    paying, before = None, threads.get_num_threads()
    for rows in np.geomspace(4096, 16, 17).astype(int).tolist() if before > 1 else ():
        case, calls = Case(var, "float32", (rows, 512), 1), []
        for work in (2**62, 1):
            own = _Trying(own, None, {})
            own.limits = own.limits._replace(thread_work=work)
            calls.append(_bound(case, _inputs(case), own))
        threads.set_num_threads(2)
        alone, together = np.median([[_burst(call) for call in calls] for _ in range(15)], axis=0)
        threads.set_num_threads(before)
        if together < 0.9 * alone:
            paying = int(rows * 512 * case.program.cost)
        elif paying:
            break
    return paying
