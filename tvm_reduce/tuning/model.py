"""One XGBoost model for all tasks and runs. It predicts a case's time over the default's."""

import math
import os
import time
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import xgboost

from ..cpu import Cpu
from ..kernel import Decisions, Task
from ..runtime.arrays import Array
from ..store import records
from ..store.records import Record
from .features import UNKNOWN_SIZES, Traits, features

_PARAMETERS = {
    "max_depth": 9,
    "eta": 0.12,
    "min_child_weight": 4,
    "colsample_bytree": 0.8,
    "max_bin": 64,
    "base_score": 0,
    "nthread": min(8, len(os.sched_getaffinity(0))),
}
_FARTHEST = 0.7
"""Of a logarithm. How bad a very bad candidate is does not matter."""


def badness(ratios: Sequence[float] | Array) -> float:
    """What the search lowers: the geometric mean, raised by what the worst case loses."""
    logs = np.log(ratios)
    return math.exp(logs.mean() + max(0, logs.max() - 0.02) / 2 * (len(logs) > 1))


def stored_trials(cpu: Cpu) -> list[Record]:
    """Those shipped for every CPU, and the user's own, stale or not."""
    logs = [*sorted(records.SHIPPED.glob(f"*/{records.TRIALS_NAME}")), records.user_log(cpu)]
    return [trial for log in logs for trial in records.read(log, "trial")]


def timings_of(trial: Record) -> list[list[float]]:
    """An older trial has one time, for a shape that it does not name."""
    if trial.timings or not (trial.seconds and trial.default_seconds):
        return trial.timings or []
    return [[*UNKNOWN_SIZES, trial.seconds / trial.default_seconds]]


def _examples(trials: Iterable[Record]) -> list[Array]:
    """For each trial, rows of features with the label last."""
    found = []
    for trial in trials:
        try:
            timings = np.array(timings_of(trial), float)
            task = Task(*trial.task.split("/"))
            rows = features(task, trial.traits or {}, timings[:, :-1].tolist(), trial.decisions)
        except ValueError, TypeError, KeyError, IndexError, AttributeError:
            continue  # It failed, is damaged, or is of a task that no longer exists.
        found.append(np.column_stack([rows, np.log(timings[:, -1]).clip(-_FARTHEST, _FARTHEST)]))
    return [each for each in found if not np.isinf(each).any() and np.isfinite(each[:, -1]).all()]


class Model:
    """Trees for the stored trials, and further ones for what this run's trials add to them."""

    def __init__(self, trials: Iterable[Record]) -> None:
        stored = _examples(trials)
        self.size = len(stored)
        """How many trials it has learnt from."""
        self._stored = self._trained(stored, 250, None)
        self._trees, self._next_training = self._stored, 0.0
        self._new: list[Array] = []

    @staticmethod
    def _trained(examples: list[Array], rounds: int, start: Any) -> Any:
        if not examples:
            return start
        rows = np.concatenate(examples)
        data = xgboost.DMatrix(rows[:, :-1], rows[:, -1])
        return xgboost.train(_PARAMETERS, data, rounds, xgb_model=start)

    def learn(self, trials: Iterable[Record]) -> None:
        """Training waits until it has had less than a tenth of the time."""
        new = _examples(trials)
        self._new, self.size = self._new + new, self.size + len(new)
        if new and (start := time.monotonic()) >= self._next_training:
            self._trees = self._trained(self._new, 25, self._stored)
            self._next_training = start + 10 * (time.monotonic() - start)

    def predict(
        self,
        task: Task,
        traits: Traits,
        sizes: Sequence[Sequence[float]],
        candidates: Sequence[Decisions],
    ) -> list[float]:
        """Each candidate's `badness` on cases of these sizes."""
        if self._trees is None:
            return [1.0] * len(candidates)
        rows = np.concatenate([features(task, traits, sizes, each) for each in candidates])
        logs = self._trees.inplace_predict(rows).reshape(len(candidates), -1)
        return [badness(np.exp(each)) for each in logs]
