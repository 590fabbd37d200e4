"""Build, check and time candidates. This runs in a worker, which they may crash or hang."""

import os
import statistics
import timeit
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from ..cpu import Cpu
from ..dtypes import HALVES
from ..kernel import Decisions, Task
from ..ops.stages import Stage
from ..runtime import compiled
from ..runtime.arrays import Array
from ..runtime.dispatch import run
from ..runtime.loading import Loader
from ..runtime.plans import Launch
from ..schedules.space import defaults
from ..store import folders
from ..store.builders import Builders, wanted
from ..store.names import library_name
from ..store.records import Record
from ..store.settings import Choice, Settings
from .cases import Case

BURST_SECONDS = 0.0008
_builders = Builders()


class _Trying(Settings):
    """The logs' decisions for one call, except for one task. With no task, the defaults."""

    def __init__(self, base: Settings, task: Task | None, call: str, decisions: Decisions) -> None:
        vars(self).update(vars(base))
        self.task, self.call, self.decisions = task, call, decisions

    def tuned_calls(self, stage: Stage) -> list[str]:
        return []

    def choice(self, task: Task, call: str = "") -> Choice:
        if self.task in (task, None):
            return Choice(self.decisions or defaults(task), "trial", False)
        return super().choice(task, self.call)


@lru_cache(maxsize=1)
def _base(cpu: Cpu, scratch: str) -> Settings:
    base = Settings(cpu)
    os.environ[folders.VARIABLE] = scratch  # Losers' libraries stay out of the store.
    return base


def adopt(cpu: Cpu, scratch: str, winner: Record) -> None:
    _base(cpu, scratch).add_winner(winner)


def _bound(case: Case, arrays: Sequence[Array], library: compiled.Library) -> Callable[[], Any]:
    site = case.site(arrays, _destination(case) if case.out else None)

    def call() -> Any:
        compiled.use(library)
        return run(*site)

    return call


@lru_cache(maxsize=2)
def _destination(case: Case) -> Array:
    return _results(lambda: run(*case.site(case.arrays())))[0]


def _results(call: Callable[[], Any]) -> list[Array]:
    results = call()
    return [np.asarray(each) for each in (results if type(results) is tuple else [results])]


@lru_cache(maxsize=2)
def _expected(case: Case, base: Settings) -> list[Array]:
    """The default schedule's results in float64."""
    wide = [
        each.astype("float64") if each is not None and "float" in each.dtype.name else each
        for each in case.arrays()
    ]
    library = compiled.Library(Loader(_Trying(base, None, "", {})))
    return _results(_bound(replace(case, out=False), wide, library))


def _check(case: Case, call: Callable[[], Any], base: Settings) -> None:
    if case.out:
        _destination(case).fill(-1)
    tolerance = 2**-7 if case.dtype in HALVES else 1e-5 if case.dtype == "float32" else 2e-13
    for result, expected in zip(_results(call), _expected(case, base)):
        # Normalised results and gradients may be near zero.
        floor = 1 if case.op.serves else max(1, -expected.min(), expected.max())
        floor *= case.program.maps
        flags: Any = ("external_loop", "buffered", "zerosize_ok")
        for found, exact in np.nditer(
            [result, expected], flags, op_dtypes=["d", "d"], casting="unsafe"
        ):
            close = np.abs(found - exact) <= tolerance * (np.abs(exact) + floor)
            close |= np.isnan(found) & np.isnan(exact)  # A mask may leave an output nothing.
            if not close.all() and not (close | (found == exact.astype(result.dtype))).all():
                raise ValueError(f"wrong result for {case}")


def _burst(call: Callable[[], Any]) -> float:
    """The median seconds of a call, once the caches and threads are as it leaves them."""
    first = timeit.timeit(call, number=1)
    if first > BURST_SECONDS:
        return timeit.timeit(call, number=1) if first < 4 * BURST_SECONDS else first
    batch = max(1, int(BURST_SECONDS / 5 / first))
    return (
        statistics.median(timeit.repeat(call, number=batch, repeat=5 if batch > 1 else 3)) / batch
    )


def _launches(case: Case, library: compiled.Library) -> tuple[Launch, ...]:
    compiled.use(library)
    return case.plan().launches


def _identity(launches: Sequence[Launch]) -> tuple[Any, ...]:
    return tuple((library_name(*each[:2]), *each[2:]) for each in launches)


def race(
    cpu: Cpu,
    scratch: str,
    task: Task,
    call: str,
    cases: Sequence[Case],
    entrants: Sequence[Decisions],
    rounds: int,
    checked: Sequence[int],
) -> Array:
    """Seconds by case, entrant and round, timed in turns. The `checked` entrants must be right.

    Entrants that run a case alike share its timings, which saves time and adds no noise.
    """
    base = _base(cpu, scratch)
    libraries = [compiled.Library(Loader(_Trying(base, task, call, each))) for each in entrants]
    plans = [[_launches(case, library) for library in libraries] for case in cases]
    _builders.build(wanted(each[:2] for own in plans for plan in own for each in plan), cpu)
    seconds, seen = [], set()
    for case, own in zip(cases, plans):
        arrays, identities = case.arrays(), [_identity(plan) for plan in own]
        calls = {key: _bound(case, arrays, library) for key, library in zip(identities, libraries)}
        for key in (identities[entrant] for entrant in checked):
            # Each kernel once, unless this is the last look at a single candidate.
            kernels = tuple(name for name, *_ in key)
            if key != identities[0] and (len(checked) == 1 or kernels not in seen):
                _check(case, calls[key], base)
                seen.add(kernels)
        for each in calls.values():
            each()
        turns = [
            {key: _burst(each) for key, each in calls.items()}
            for _ in range(rounds if len(calls) > 1 else 1)
        ]
        seconds.append([np.resize([turn[key] for turn in turns], rounds) for key in identities])
    return np.array(seconds)
