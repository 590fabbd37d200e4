"""One task's trials, and the rule by which a candidate replaces the incumbent."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from ..kernel import PLANNER, Decisions, Task
from ..runtime.arrays import Array
from ..schedules.space import NEAR, Space, defaults, fingerprint, space
from ..store import records
from ..store.records import Record
from ..store.settings import Settings, is_current
from .cases import Case
from .features import traits_of
from .model import Model, badness, timings_of

GAIN = 0.98
"""A candidate must take less than this share of the incumbent's time."""
NOISE = 1.04
"""On any one case, a ratio to the default of up to this counts as no slower."""

Race = Callable[[Task, str, Sequence[Case], Sequence[Decisions], int, Sequence[int]], Array | None]
"""As `trials.race`; None if an entrant was wrong, crashed or hung."""


def _ratios(seconds: Array, entrant: int, other: int = 0) -> Array:
    """For each case, one entrant's time over another's."""
    return np.median(seconds[:, entrant] / seconds[:, other], axis=1)


def _mean(ratios: Array) -> float:
    return statistics.geometric_mean(ratios) if len(ratios) else 1


@dataclass(eq=False)
class Contest:
    task: Task
    cases: list[Case]
    guards: list[Case]  # These must not get slower.
    settings: Settings
    race: Race
    model: Model
    call: str = ""  # the signature of a workload's call
    weight: float = 1
    seed: int = 0
    trials: dict[tuple[int, ...], float | None] = field(default_factory=dict)
    """Each candidate's `badness`, or None if it failed."""
    batches: int = 0
    spent: float = 0
    last_gain: float = 0
    exhausted: bool = False
    default_seconds: float = math.nan
    tuned_seconds: float = math.nan

    def __post_init__(self) -> None:
        may_fix = self.call and self.task.pattern != PLANNER
        self.space: Space = space(self.task) | ({"fixed": (0, 1)} if may_fix else {})
        self.default = self.complete(defaults(self.task))
        self.incumbent = self.complete(self.settings.choice(self.task, self.call).decisions)
        self.traits = traits_of(self.cases[0], self.settings.cpu)
        self.batch = 8 if self.task.pattern == PLANNER else 4  # The planner needs few new kernels.
        winners = (
            record for _, record in self.settings.winners.get((str(self.task), self.call), ())
        )
        self.stale = [
            self.complete(each.decisions) for each in winners if not is_current(each, self.task)
        ]

    def __str__(self) -> str:
        return f"{self.cases[0]} ({self.task.pattern})" if self.call else str(self.task)

    def complete(self, decisions: Decisions) -> Decisions:
        """Every decision of the space. Those with no effect, or no valid value, are the default."""
        own = {
            name: decisions[name] if decisions.get(name) in candidates else candidates[0]
            for name, candidates in self.space.items()
        }
        idle = ["distance"] * (own.get("prefetch", NEAR) != NEAR) + ["claim"] * own.get("stream", 0)
        idle += ["claim"] * own.get("pipeline", 0)
        return own | {name: self.space[name][0] for name in idle}

    def _record(self, kind: str, decisions: Decisions, ratio: float | None, **more: Any) -> Record:
        default = None if math.isnan(self.default_seconds) else float(f"{self.default_seconds:.4g}")
        seconds = ratio and default and float(f"{ratio * default:.4g}")
        known = (str(self.task), self.call, fingerprint(self.task, self.call))
        return Record(kind, *known, decisions, seconds, default, **more)

    def resume(self, trials: Sequence[Record]) -> None:
        """From this machine's earlier trials of the task."""
        for trial in trials:
            if trial.call == self.call and is_current(trial, self.task):
                ratios = [each[-1] for each in timings_of(trial)]
                self.trials[tuple(self.complete(trial.decisions).values())] = (
                    badness(ratios) if ratios else None
                )

    def rank(self, candidates: Sequence[Decisions]) -> list[float]:
        complete = [self.complete(each) for each in candidates]
        return self.model.predict(
            self.task, self.traits, [each.sizes for each in self.cases], complete
        )

    @cached_property
    def search(self) -> Any:
        from .search import Search  # It imports TVM.

        search = Search(
            self.space, self.cases[0], self.rank, self.batch, self.seed + len(self.trials)
        )
        search.note(self.default, 1)
        search.note(self.incumbent, self.rank([self.incumbent])[0])
        for key, measured in self.trials.items():
            if measured:
                search.note(dict(zip(self.space, key)), measured)
        return search

    @property
    def promise(self) -> float:
        """The gain that another batch may bring, per second spent on it."""
        if not self.batches:
            return math.inf
        best = min([1, *filter(None, self.trials.values())])
        hope = self.last_gain / 2 + (0.03 + (1 - best) / 2) / (1 + len(self.trials) / self.batch)
        return self.weight * hope / (self.spent / self.batches) ** 0.5

    def fresh_candidates(self) -> list[Decisions]:
        """Winners that turned stale come first, and then what the search proposes."""
        fresh: dict[tuple[int, ...], Decisions] = {}
        for attempt in range(12):
            for each in map(self.complete, self.search.propose() if attempt else self.stale[:2]):
                if (
                    each not in (self.default, self.incumbent)
                    and tuple(each.values()) not in self.trials
                ):
                    fresh[tuple(each.values())] = each
            if len(fresh) >= self.batch - 1:
                break
        return list(fresh.values())

    def measure(self, candidates: Sequence[Decisions]) -> list[Array | None]:
        """Each one's time over the default's, by case, and the incumbent's last. It logs them."""
        entrants = [self.default, *candidates, self.incumbent]
        rounds, checked = 3 if len(self.cases) > 1 else 7, range(1, len(entrants) - 1)
        seconds = self.race(self.task, self.call, self.cases, entrants, rounds, checked)
        if seconds is None and len(candidates) > 1:  # Find out which is to blame.
            singly = [self.measure([each]) for each in candidates]
            return [*(own for own, _ in singly), singly[-1][1]]
        found: list[Array | None] = [None] * (len(entrants) - 1)
        if seconds is not None:
            found = [_ratios(seconds, entrant) for entrant in range(1, len(entrants))]
            self.default_seconds = _mean(np.median(seconds[:, 0], axis=1))
            self.tuned_seconds = self.default_seconds * _mean(_ratios(seconds, -1))
        trials = [self._note(*pair) for pair in zip(candidates, found)]
        records.append(self.settings.cpu, trials)
        self.model.learn(trials)
        return found

    def _note(self, decisions: Decisions, ratios: Array | None) -> Record:
        self.trials[tuple(decisions.values())] = None if ratios is None else badness(ratios)
        if ratios is None:
            return self._record("trial", decisions, None)
        self.search.note(decisions, badness(ratios))
        timings = [
            [*case.sizes, max(0.001, round(ratio, 3))]
            for case, ratio in zip(self.cases, ratios.tolist())
        ]
        return self._record("trial", decisions, _mean(ratios), traits=self.traits, timings=timings)

    def run_batch(self, deadline: float) -> Record | None:
        """Returns the record of a new winner."""
        start, fresh, winner = time.monotonic(), self.fresh_candidates(), None
        *measured, own = self.measure(fresh)
        self.exhausted, self.last_gain = not fresh, 0
        if own is not None:
            # Shipped records may suit another machine better, so the default competes too.
            rivals = [
                (badness(each), place) for place, each in enumerate(measured) if each is not None
            ]
            for score, place in sorted([*rivals, (1, len(fresh))])[:2]:
                if score < GAIN * badness(own) and not winner and time.monotonic() < deadline:
                    winner = self.challenge([*fresh, self.default][place])
        self.batches, self.spent = self.batches + 1, self.spent + time.monotonic() - start
        return winner

    def _wins_on(self, cases: list[Case], candidate: Decisions, share: float) -> Array | None:
        """The timings, if it takes that share of the incumbent's time, and loses nowhere."""
        entrants = [self.default, self.incumbent, candidate]
        seconds = self.race(self.task, self.call, cases, entrants, 7 if len(cases) > 1 else 15, [2])
        if seconds is None or _mean(_ratios(seconds, 2, 1)) > share:
            return None
        # A loss may be noise, so it gets more rounds.
        if losers := [case for case, ratio in zip(cases, _ratios(seconds, 2)) if ratio > NOISE]:
            again = self.race(self.task, self.call, losers, entrants[::2], 15, [])
            if again is None or _ratios(again, 1).max() > NOISE:
                return None
        return seconds

    def challenge(self, candidate: Decisions) -> Record | None:
        """Let `candidate` take over if it wins again, and is behind the default on no case."""
        seconds = self._wins_on(self.cases, candidate, GAIN)
        if seconds is None or (self.guards and self._wins_on(self.guards, candidate, 1.01) is None):
            return None
        ratio = _mean(_ratios(seconds, 2))
        self.incumbent, self.last_gain = candidate, 1 - _mean(_ratios(seconds, 2, 1))
        self.tuned_seconds = self.default_seconds * ratio
        records.append(self.settings.cpu, [winner := self._record("winner", candidate, ratio)])
        return winner
