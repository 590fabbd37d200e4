"""MetaSchedule's evolutionary search over one task's decisions, ranked by the cost model.

Tile sizes shape the tensor expressions themselves here, so they cannot be sampled halfway
through scheduling a finished function. A trace therefore samples all decisions first, and the
kernel is generated from them.
"""

import logging
import random
import signal
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import tvm
from tvm import s_tir, te
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

from ..kernel import Decisions
from ..schedules.space import Space
from .cases import Case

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


Ranking = Callable[[Sequence[Decisions]], Sequence[float]]
"""Each candidate's expected time, in any unit."""


@derived_object
class _CostModel(ms.cost_model.PyCostModel):
    def __init__(self, rank: Ranking) -> None:
        super().__init__()
        self.rank = rank

    def predict(self, context: Any, candidates: Sequence[Any]) -> Any:
        # Parents are drawn in proportion to their scores, so small differences must show.
        return np.array(self.rank([_decisions(each.sch) for each in candidates])) ** -20.0


@derived_object
class _Mutator(ms.mutator.PyMutator):
    """Changes one decision."""

    def __init__(self, sizes: Sequence[int], rng: random.Random) -> None:
        super().__init__()
        self.sizes, self.rng = sizes, rng

    def _initialize_with_tune_context(self, context: Any) -> None:
        pass

    def clone(self) -> Any:
        return _Mutator(self.sizes, self.rng)

    def apply(self, trace: Any, _: Any) -> Any:
        steps = [step for step in trace.insts if step.kind.name == "SampleCategorical"]
        step, size = self.rng.choice([pair for pair in zip(steps, self.sizes) if pair[1] > 1])
        other = (int(trace.get_decision(step)) + self.rng.randrange(1, size)) % size
        return trace.with_decision(step, other, remove_postproc=True)


def _workload(case: Case) -> tvm.IRModule:
    """The case's loops, by which MetaSchedule knows its records."""
    *_, per_output, elements = case.sizes
    shape = [tvm.tirx.const(size, "int64") for size in (elements // per_output, per_output)]
    x, along = te.placeholder(shape, "float32"), te.reduce_axis((0, shape[1]))
    folded = te.compute(shape[:1], lambda output: te.sum(x[output, along], along))
    return tvm.IRModule({"main": te.create_prim_func([x, folded])})


class Search:
    @_uninterrupted()
    def __init__(self, space: Space, case: Case, rank: Ranking, batch: int, seed: int) -> None:
        self._space, self._module = space, _workload(case)
        self._database = ms.database.MemoryDatabase()
        self._workload = self._database.commit_workload(self._module)
        mutator = _Mutator([len(each) for each in space.values()], random.Random(seed))
        self._context = ms.TuneContext(
            self._module,
            target=_TARGET,
            space_generator=ms.space_generator.ScheduleFn(
                self._sample, sch_rules=[], postprocs=[], mutator_probs={mutator: 1.0}
            ),
            search_strategy=ms.search_strategy.EvolutionarySearch(
                population_size=32,
                init_measured_ratio=0.25,
                init_min_unmeasured=16,
                genetic_num_iters=3,
                genetic_mutate_prob=0.9,
                eps_greedy=0.25,
            ),
            num_threads=1,
            rand_state=seed + 1,
        )
        self._model = _CostModel(rank)
        self._context.pre_tuning(2**30, batch, database=self._database, cost_model=self._model)

    def _sample(self, sch: s_tir.Schedule, chosen: Decisions | None = None) -> None:
        root = sch.get_sblock("root")
        for name, candidates in self._space.items():
            decision = None if chosen is None else candidates.index(chosen[name])
            odds = [1 / len(candidates)] * len(candidates)
            sch.annotate(root, name, sch.sample_categorical(candidates, odds, decision))

    @_uninterrupted()
    def propose(self) -> list[Decisions]:
        """A batch that was not proposed before: the best by the model, and a quarter at random."""
        return [_decisions(each.sch) for each in self._context.generate_measure_candidates() or []]

    @_uninterrupted()
    def note(self, decisions: Decisions, time: float) -> None:
        """The best of these are the parents of later candidates."""
        sch = s_tir.Schedule(self._module)
        self._sample(sch, decisions)
        record = ms.database.TuningRecord(sch.trace, self._workload, [time], _TARGET, [])
        self._database.commit_tuning_record(record)
