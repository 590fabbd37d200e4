"""MetaSchedule's evolutionary search and XGBoost cost model, over one task's decisions.

Tile sizes shape the tensor expressions themselves here, so they cannot be sampled halfway
through scheduling a finished function. A trace therefore samples all decisions first, and the
kernel is generated from them.
"""

import logging
import signal
import sys
import types
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import tvm
from tvm import s_tir, te
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

from ..kernel import Decisions
from ..schedules.space import Space

# TuneContext would spend half a minute importing tensor intrinsics that nothing here uses.
sys.modules.setdefault("tvm.s_tir.tensor_intrin", types.ModuleType("tensor_intrin"))
logging.getLogger("tvm").setLevel(logging.ERROR)
_TARGET = tvm.target.Target({"kind": "llvm", "num-cores": 1})


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Put off Ctrl-C: raised in a callback from TVM or XGBoost, it is lost or garbled."""
    received: list[int] = []
    previous = signal.signal(signal.SIGINT, lambda number, _: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
    if received:
        signal.raise_signal(signal.SIGINT)


def _decisions(sch: s_tir.Schedule) -> dict[str, int]:
    return {str(name): int(value) for name, value in sch.mod["main"].body.block.annotations.items()}


@derived_object
class _Features(ms.feature_extractor.PyFeatureExtractor):
    def extract_from(self, context: Any, candidates: Sequence[Any]) -> list[Any]:
        rows = ([value for _, value in sorted(_decisions(each.sch).items())] for each in candidates)
        return [tvm.runtime.tensor(np.log2(1 + np.array([row], "float64"))) for row in rows]


class Search:
    @_uninterrupted()
    def __init__(self, space: Space, seed: int) -> None:
        self._space = space
        source = te.placeholder((1,), "float32")
        self._module = tvm.IRModule(
            {"main": te.create_prim_func([source, te.compute((1,), source)])}
        )
        self._database = ms.database.MemoryDatabase()
        self._workload = self._database.commit_workload(self._module)
        self._model = ms.cost_model.XGBModel(
            extractor=_Features(),
            num_warmup_samples=6,
            num_tuning_cores=1,
            adaptive_training=False,
            early_stopping_rounds=5,
        )
        self._context = ms.TuneContext(
            self._module,
            target=_TARGET,
            space_generator=ms.space_generator.ScheduleFn(
                self._sample, sch_rules=[], postprocs=[], mutator_probs={}
            ),
            search_strategy=ms.search_strategy.EvolutionarySearch(
                population_size=48,
                init_min_unmeasured=48,
                genetic_num_iters=1,
                genetic_mutate_prob=0,
                eps_greedy=0.25,
            ),
            num_threads=1,
            rand_state=seed + 1,
        )

    def _sample(self, sch: s_tir.Schedule, chosen: Decisions | None = None) -> None:
        root = sch.get_sblock("root")
        for name, candidates in self._space.items():
            decision = None if chosen is None else candidates.index(chosen[name])
            odds = [1 / len(candidates)] * len(candidates)
            sch.annotate(root, name, sch.sample_categorical(candidates, odds, decision))

    @_uninterrupted()
    def propose(self, count: int) -> list[Decisions]:
        """The candidates that the cost model likes best, and some at random."""
        self._context.pre_tuning(count, count, database=self._database, cost_model=self._model)
        candidates = self._context.generate_measure_candidates() or []
        self._context.post_tuning()
        return [_decisions(each.sch) for each in candidates]

    @_uninterrupted()
    def learn(self, measured: Sequence[tuple[Decisions, float | None]]) -> None:
        """Train on these seconds. None, for a candidate that failed, counts as very slow."""
        candidates, results = [], []
        for decisions, seconds in measured:
            sch = s_tir.Schedule(self._module)
            self._sample(sch, decisions)
            cost = [1e3 if seconds is None else seconds]
            self._database.commit_tuning_record(
                ms.database.TuningRecord(sch.trace, self._workload, cost, _TARGET, [])
            )
            candidates.append(ms.MeasureCandidate(sch, []))
            results.append(ms.runner.RunnerResult(cost, None))
        if candidates:
            self._model.update(self._context, candidates, results)
