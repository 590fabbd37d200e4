"""How well the cost model ranks trials that it has not seen."""

import random
from collections.abc import Sequence

import numpy as np

from tvm_reduce.kernel import Task
from tvm_reduce.store.records import Record
from tvm_reduce.tuning.model import Model, badness


def _rank_correlation(pairs: Sequence[tuple[float, float]]) -> float:
    ranks = np.array(pairs).argsort(axis=0).argsort(axis=0)
    return float(np.corrcoef(ranks.T)[0, 1])


def held_out_correlations(trials: Sequence[Record], seed: int = 0) -> tuple[float, float]:
    """Spearman's, over all of a held-out fifth, and within each task and CPU as a weighted mean."""
    shuffled = random.Random(seed).sample(list(trials), len(trials))
    model = Model(shuffled[len(trials) // 5 :])
    groups: dict[tuple[object, ...], list[tuple[float, float]]] = {}
    for trial in shuffled[: len(trials) // 5]:
        if trial.timings and trial.traits:
            sizes, ratios = zip(*((each[:-1], each[-1]) for each in trial.timings))
            (guess,) = model.predict(
                Task(*trial.task.split("/")), trial.traits, sizes, [trial.decisions]
            )
            key = (trial.task, trial.call, *trial.traits.values())
            groups.setdefault(key, []).append((guess, badness(ratios)))
    large = [pairs for pairs in groups.values() if len(pairs) >= 4]
    within = np.average(list(map(_rank_correlation, large)), weights=list(map(len, large)))
    return _rank_correlation([pair for pairs in groups.values() for pair in pairs]), float(within)
