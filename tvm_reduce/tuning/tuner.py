"""Share a time budget among contests."""

import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from filelock import FileLock, Timeout

from ..cpu import Cpu
from ..kernel import Decisions, Task
from ..store import folders, records, settings
from ..store.libraries import require_compiler
from ..store.records import Record
from ..store.settings import Settings
from ..store.worker import Worker
from .cases import Case, general_tasks, typical_cases
from .contest import Contest

HANG_SECONDS = 20


class Tuner:
    def __init__(self, cpu: Cpu, scratch: str, report: Callable[[str], None]) -> None:
        self.settings, self.scratch, self.report = Settings(cpu), scratch, report
        self.worker = Worker()
        settings.use(self.settings)

    def _call(self, function: str, *arguments: Any, timeout: float = HANG_SECONDS) -> Any:
        return self.worker.call(
            f"tuning.trials:{function}",
            self.settings.cpu,
            self.scratch,
            *arguments,
            timeout=timeout,
        )

    def race(
        self, task: Task, case: Case, entrants: Sequence[Decisions], rounds: int, check: bool
    ) -> list[list[float]] | None:
        try:
            timeout = HANG_SECONDS * (1 + case.tuning_bytes / 1e9)
            return self._call("race", task, case, entrants, rounds, check, timeout=timeout)
        except (RuntimeError, ValueError) as error:
            self.report(f"dropped a candidate for {task}: {error}")
            return None

    def measure_threads(self) -> None:
        """Once per log: a new threshold changes where work is cut, and so every timing."""
        if any(
            source == "user" for source, _ in self.settings.winners.get((records.THREADS, ""), ())
        ):
            return
        if work := self._call("thread_work", timeout=120):
            records.append(
                self.settings.cpu, [Record("winner", records.THREADS, "", "", {"work": work}, None)]
            )
            self.settings = Settings(self.settings.cpu)
            settings.use(self.settings)
            self.worker.stop()

    def general_contests(self, families: set[str]) -> list[Contest]:
        tasks = (task for task in general_tasks() if task.family in families)
        return [Contest(task, typical_cases(task), self.settings, self.race) for task in tasks]

    def workload_contests(
        self, workload: Sequence[tuple[Case, int]], deadline: float
    ) -> list[Contest]:
        """One for the main kernel of each call, weighted by the time spent there."""
        contests: dict[str, Contest] = {}
        counts: dict[str, int] = {}
        for case, count in workload:
            plan = case.plan()
            main, call = plan.main, plan.name
            if not main:
                self.report(f"skipped {case}: it is empty")
                continue
            contests.setdefault(call, Contest(main.task, [case], self.settings, self.race, call))
            counts[call] = counts.get(call, 0) + count
        # Timing takes a while too, so start with the calls that move the most data.
        ordered = sorted(
            contests.values(), key=lambda each: -counts[each.call] * (each.cases[0].span + 20_000)
        )
        halfway = (time.monotonic() + deadline) / 2
        for contest in ordered:
            if contest is ordered[0] or time.monotonic() < halfway:
                contest.measure_incumbent()
                contest.weight = counts[contest.call] * contest.tuned_seconds
        return sorted(
            (each for each in ordered if each.tuned_seconds > 0), key=lambda each: -each.weight
        )

    def run(
        self,
        contests: Sequence[Contest],
        deadline: Callable[[], float],
        show: Callable[[Contest], None],
    ) -> None:
        trials = list(records.read(records.user_log(self.settings.cpu), "trial"))
        for contest in contests:
            contest.resume(trials)
        while time.monotonic() < deadline() and (
            waiting := [each for each in contests if not each.exhausted]
        ):
            # Among those that have had no turn yet, a short run starts where earlier runs stopped.
            contest = max(waiting, key=lambda each: (each.promise, -len(each.trials)))
            show(contest)
            contest.run_batch(deadline())


@contextmanager
def tuner(cpu: Cpu, report: Callable[[str], None]) -> Iterator[Tuner]:
    """One at a time per store: two would only spoil each other's timings."""
    require_compiler()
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
