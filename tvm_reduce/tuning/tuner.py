"""Share a time budget among contests."""

import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from filelock import FileLock, Timeout

from ..cpu import Cpu
from ..kernel import PLANNER, Decisions, Task, planner_task
from ..runtime.arrays import Array
from ..store import folders, records, settings
from ..store.libraries import require_compiler
from ..store.records import Record
from ..store.settings import Settings
from ..store.worker import Worker
from .cases import Case
from .contest import Contest
from .model import Model, stored_trials
from .typical import general_tasks, typical_cases

HANG_SECONDS = 30


class Tuner:
    def __init__(self, cpu: Cpu, scratch: str, report: Callable[[str], None]) -> None:
        self.settings, self.scratch, self.report = Settings(cpu), scratch, report
        self.worker, self.model = Worker(), Model(stored_trials(cpu))
        self.contests: list[Contest] = []
        self._earlier: dict[str, list[Record]] = {}
        for trial in records.read(records.user_log(cpu), "trial"):
            self._earlier.setdefault(trial.task, []).append(trial)
        settings.use(self.settings)

    def _call(self, function: str, *arguments: Any, timeout: float = HANG_SECONDS) -> Any:
        known = (self.settings.cpu, self.scratch)
        return self.worker.call(f"tuning.trials:{function}", *known, *arguments, timeout=timeout)

    def race(
        self,
        task: Task,
        call: str,
        cases: Sequence[Case],
        entrants: Sequence[Decisions],
        rounds: int,
        checked: Sequence[int],
    ) -> Array | None:
        timeout = HANG_SECONDS * (1 + sum(0.1 + case.tuning_bytes / 1e9 for case in cases))
        try:
            return self._call("race", task, call, cases, entrants, rounds, checked, timeout=timeout)
        except (RuntimeError, ValueError) as error:
            self.report(f"dropped a candidate for {task}: {error}")
            return None

    def contest(self, task: Task, cases: list[Case], guards: list[Case], call: str = "") -> Contest:
        contest = Contest(task, cases, guards, self.settings, self.race, self.model, call)
        contest.resume(self._earlier.get(str(task), ()))
        return contest

    def add_families(self, families: set[str]) -> None:
        """Their tasks that have no contest yet, and that some call reaches as it is planned now."""
        known = {each.task for each in self.contests}
        for task in general_tasks():
            if task.family in families and task not in known and (cases := typical_cases(task))[0]:
                self.contests.append(contest := self.contest(task, *cases))
                # The planner's limits bear on every pattern, and little is won out of cache.
                contest.weight = {"any": 3, "cache": 1, "memory": 0.5}[task.size]

    def _add_kernel_of(self, planner: Contest) -> None:
        """A contest for the kernel that does most of the call's work, as it is planned now."""
        main = planner.cases[0].plan().main
        assert main
        own = [each for each in self.contests if each.call == planner.call and each is not planner]
        for each in own:
            each.exhausted = each.task != main.task
        if all(each.exhausted for each in own):
            self.contests.append(self.contest(main.task, planner.cases, [], planner.call))
            self.contests[-1].weight = planner.weight

    def add_workload(self, workload: Sequence[tuple[Case, int]]) -> None:
        """Two contests for each call, weighted by the data that it moves."""
        planners: dict[str, Contest] = {}
        for case, count in workload:
            plan = case.plan()
            if not plan.main:
                self.report(f"skipped {case}: it is empty")
                continue
            if plan.name not in planners:
                planners[plan.name] = self.contest(
                    planner_task(plan.stage.family), [case], [], plan.name
                )
                planners[plan.name].weight = 0
            planners[plan.name].weight += count * (case.sizes[-1] + 20_000) * case.program.cost
        for planner in sorted(planners.values(), key=lambda each: -each.weight):
            self.contests.append(planner)
            self._add_kernel_of(planner)

    def run(self, deadline: Callable[[], float], show: Callable[[Contest], None]) -> None:
        while time.monotonic() < deadline() and (
            waiting := [each for each in self.contests if not each.exhausted]
        ):
            # Among those that have had no turn yet, a short run starts where earlier runs stopped.
            contest = max(waiting, key=lambda each: (each.promise, -len(each.trials)))
            show(contest)
            if winner := contest.run_batch(deadline()):
                self.settings.add_winner(winner)
                settings.use(self.settings)
                self._call("adopt", winner)
                if contest.call and contest.task.pattern == PLANNER:
                    self._add_kernel_of(contest)
                elif contest.task.pattern == PLANNER:
                    self.add_families({contest.task.family})


@contextmanager
def tuner(cpu: Cpu, report: Callable[[str], None]) -> Iterator[Tuner]:
    """One at a time per store: two would only spoil each other's timings."""
    require_compiler(cpu)
    folder = folders.private("tuning")
    lock, scratch = FileLock(folder / "tuner.lock"), folder / "candidates"
    with folders.writing():
        try:
            lock.acquire(timeout=0)
        except Timeout:
            report("waiting for another tune to finish")
            lock.acquire()
    own = Tuner(cpu, str(scratch), report)
    try:
        yield own
    finally:
        own.worker.stop()
        shutil.rmtree(scratch, ignore_errors=True)
        lock.release()
