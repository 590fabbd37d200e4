"""One task's trials, and the rule by which a candidate replaces the incumbent."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ..kernel import Decisions, Task
from ..schedules.space import NEAR, Space, defaults, fingerprint, space
from ..store import records
from ..store.records import Record
from ..store.settings import Settings
from .cases import Case

BATCH = 4
GAIN = 0.97
"""A candidate must take less than this share of the incumbent's time."""
NOISE = 1.03
"""On nearby shapes, a ratio up to this counts as no slower."""

Race = Callable[[Task, Case, Sequence[Decisions], int, bool], list[list[float]] | None]
"""Times entrants in alternating rounds; None if one was wrong, crashed or hung."""


def _ratios(times: list[list[float]]) -> list[float]:
    return [last / first for first, last in zip(times[0], times[-1])]


@dataclass
class Contest:
    task: Task
    cases: list[Case]  # the first is tuned; the others must not get slower
    settings: Settings
    race: Race
    call: str = ""  # the signature of a workload's call
    weight: float = 1
    trials: dict[tuple[int, ...], float | None] = field(default_factory=dict)
    batches: int = 0
    spent: float = 0
    last_gain: float = 0
    exhausted: bool = False
    default_seconds: float = math.nan
    tuned_seconds: float = math.nan

    def __post_init__(self) -> None:
        self.space: Space = space(self.task) | ({"fixed": (0, 1)} if self.call else {})
        self.default = self._complete(defaults(self.task))
        self.incumbent = self._complete(self.settings.choice(self.task, self.call).decisions)

    def __str__(self) -> str:
        return f"{self.cases[0]} ({self.task.pattern})" if self.call else str(self.task)

    def _complete(self, decisions: Decisions) -> Decisions:
        """Every decision of the space, with those that have no effect at their defaults."""
        own = {name: decisions.get(name, candidates[0]) for name, candidates in self.space.items()}
        idle = ["distance"] * (own["prefetch"] != NEAR) + ["claim"] * own["stream"]
        return own | {name: self.space[name][0] for name in idle}

    def _record(self, kind: str, decisions: Decisions, seconds: float | None) -> Record:
        default = None if math.isnan(self.default_seconds) else self.default_seconds
        return Record(
            kind,
            str(self.task),
            self.call,
            fingerprint(self.task, self.call),
            decisions,
            seconds,
            default,
        )

    def resume(self, trials: Sequence[Record]) -> None:
        for trial in trials:
            own = (trial.task, trial.call, trial.fingerprint) == (
                str(self.task),
                self.call,
                fingerprint(self.task, self.call),
            )
            if own and all(trial.decisions.get(name) in each for name, each in self.space.items()):
                # Times are only comparable within a run, so they are kept relative to the default.
                relative = (
                    trial.seconds
                    and trial.default_seconds
                    and trial.seconds / trial.default_seconds
                )
                self.trials[tuple(self._complete(trial.decisions).values())] = relative

    @cached_property
    def search(self) -> Any:
        from .search import Search

        search = Search(self.space, seed=len(self.trials))
        search.learn(
            [(dict(zip(self.space, key)), seconds) for key, seconds in self.trials.items()]
        )
        return search

    @property
    def promise(self) -> float:
        """The gain that another batch may bring, per second spent on it."""
        if not self.batches:
            return math.inf
        spread = statistics.pstdev([min(1.2, each) for each in self.trials.values() if each] or [0])
        hope = self.last_gain / 2 + (0.02 + spread) / (1 + len(self.trials) / BATCH)
        return self.weight * hope / (self.spent / self.batches) ** 0.5

    def measure_incumbent(self) -> None:
        times = self.race(self.task, self.cases[0], [self.default, self.incumbent], 5, False)
        if times is None:
            self.exhausted = True
            return
        self.default_seconds = statistics.median(times[0])
        self.tuned_seconds = self.default_seconds * (
            statistics.median(_ratios(times)) if self.incumbent != self.default else 1
        )

    def run_batch(self, deadline: float) -> None:
        start = time.monotonic()
        if math.isnan(self.default_seconds):
            self.measure_incumbent()
        fresh = self._fresh_candidates()
        self.exhausted = self.exhausted or not fresh
        measured: list[tuple[Decisions, float | None]] = []
        for decisions in fresh:
            if self.exhausted or time.monotonic() > deadline:
                break
            times = self.race(self.task, self.cases[0], [self.incumbent, decisions], 3, True)
            seconds = (times and statistics.median(_ratios(times)) * self.tuned_seconds) or None
            records.append(self.settings.cpu, [self._record("trial", decisions, seconds)])
            relative = seconds and seconds / self.default_seconds
            self.trials[tuple(decisions.values())] = relative
            measured.append((decisions, relative))
        self.search.learn(measured)
        before = self.tuned_seconds
        best, relative = min(measured, key=lambda pair: pair[1] or math.inf, default=({}, None))
        if relative and relative * self.default_seconds < GAIN * before:
            self.challenge(best, deadline)
        self.last_gain = 0 if self.exhausted else 1 - self.tuned_seconds / before
        self.batches += 1
        self.spent += time.monotonic() - start

    def _fresh_candidates(self) -> list[Decisions]:
        proposed = [self._complete(each) for each in self.search.propose(4 * BATCH)]
        # What a CPU wants prefetched shows best when nothing else changes.
        proposed[:0] = [
            self._complete({**self.incumbent, name: other})
            for name in ("claim", "prefetch")
            for other in self.space[name]
        ]
        if self.call:  # The likeliest gain: today's decisions, with the shape compiled in.
            proposed.insert(0, {**self.incumbent, "fixed": 1})
        proposed.insert(0, self.default)  # Shipped records may suit another machine better.
        unseen = {tuple(each.values()): each for each in proposed if each != self.incumbent}
        return [each for key, each in unseen.items() if key not in self.trials][:BATCH]

    def _holds_on(self, case: Case, candidate: Decisions, deadline: float) -> bool:
        """Whether `candidate` is no slower. A loss may be noise, so it gets more rounds."""
        ratios: list[float] = []
        for rounds in (5, 10):
            times = time.monotonic() < deadline and self.race(
                self.task, case, [self.incumbent, candidate], rounds, not ratios
            )
            if not times:
                return False
            ratios += _ratios(times)
            if statistics.median(ratios) <= NOISE:
                return True
        return False

    def challenge(self, candidate: Decisions, deadline: float) -> None:
        """Let `candidate` take over if it wins again, and loses on no nearby shape."""
        times = self.race(self.task, self.cases[0], [self.incumbent, candidate], 9, False)
        if times is None:
            return
        ratios = sorted(_ratios(times))
        if statistics.median(ratios) > GAIN or ratios[-3] > 1:
            return
        if not all(self._holds_on(case, candidate, deadline) for case in self.cases[1:]):
            return
        self.incumbent = candidate
        self.tuned_seconds *= statistics.median(ratios)
        records.append(self.settings.cpu, [self._record("winner", candidate, self.tuned_seconds)])
