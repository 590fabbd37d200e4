"""Whether the search earns its name: its ranking, its lead over chance, and its recovery."""

import copy
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from statistics import geometric_mean

import numpy as np
import typer
from bench.ranking import held_out_correlations
from bench.report import table

from tvm_reduce.kernel import Task
from tvm_reduce.ops.declare import OPS
from tvm_reduce.schedules.space import FAMILIES, fingerprint, permits
from tvm_reduce.store import records
from tvm_reduce.store.settings import Settings, target_cpu
from tvm_reduce.tuning.contest import Contest
from tvm_reduce.tuning.model import Model, badness, stored_trials
from tvm_reduce.tuning.tuner import tuner
from tvm_reduce.tuning.typical import general_tasks, typical_cases

app = typer.Typer(help=__doc__, add_completion=False)
TASKS = (
    "fold/columns/cache",
    "moments/medium_rows/cache",
    "softmax/rows/cache",
    "norm/planner/any",
)


@contextmanager
def new_store() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TVM_REDUCE_CACHE"] = folder
        yield


@app.command()
def ranking() -> None:
    """Rank correlations on shipped trials that the model was not trained on."""
    with new_store():
        trials = stored_trials(target_cpu())
    overall, within = np.mean([held_out_correlations(trials, seed) for seed in range(3)], axis=0)
    print(f"{len(trials)} trials: {overall:.2f} over all, {within:.2f} within a task")


def best_after(contest: Contest, budget: int, rng: random.Random | None) -> dict[str, int]:
    """With `rng`, by random sampling."""
    while len(contest.trials) < budget:
        if rng:
            drawn = (
                {name: rng.choice(own) for name, own in contest.space.items()} for _ in range(4)
            )
            fresh = [
                each
                for each in map(contest.complete, drawn)
                if tuple(each.values()) not in contest.trials
            ]
        else:
            fresh = contest.fresh_candidates()
        contest.measure(fresh[: budget - len(contest.trials)])
    return dict(
        zip(contest.space, min(contest.trials, key=lambda key: contest.trials[key] or np.inf))
    )


@app.command()
def against_chance(budget: int = 8, seeds: int = 3) -> None:
    """Each side's best candidate is timed again. The model has no stored trial of the task."""
    rows, ratios = [], []
    with new_store(), tuner(target_cpu(), print) as own:
        shipped = stored_trials(target_cpu())
        for task in (Task(*name.split("/")) for name in TASKS):
            start = own.contest(task, *typical_cases(task))
            untaught = Model(each for each in shipped if each.task != str(task))
            found = []
            for seed in range(seeds):
                for rng in (None, random.Random(seed)):
                    contest = replace(start, model=copy.copy(untaught), seed=seed, trials={})
                    contest.incumbent = contest.default
                    found.append(best_after(contest, budget, rng))
            seconds = own.race(task, "", start.cases, [start.default, *found], 9, [])
            scores = [
                badness(np.median(seconds[:, 1 + i] / seconds[:, 0], axis=1))
                for i in range(len(found))
            ]
            ratios += [chance / search for search, chance in zip(scores[::2], scores[1::2])]
            rows.append((str(task), *(f"{geometric_mean(scores[side::2]):.3f}" for side in (0, 1))))
    print(table(("Task", "Search", "Random"), rows))
    wins = sum(each > 1 for each in ratios)
    print(f"The search wins {wins} of {len(ratios)} runs, by {geometric_mean(ratios):.3f}x in all.")


@app.command()
def recovery(family: str = "moments", minutes: float = 2) -> None:
    """Start every task of a family from its worst shipped trial, tune, and time the outcome."""
    cpu = target_cpu()
    with new_store():
        best, tasks = Settings(cpu), [each for each in general_tasks() if each.family == family]
        cases = {task: typical_cases(task)[0] for task in tasks}
        shipped, poor = stored_trials(cpu), {}
        for task in tasks:
            own = (
                each
                for each in shipped
                if each.task == str(task) and not each.call and permits(task, each.decisions)
            )
            worst = max(own, key=lambda each: each.seconds / each.default_seconds)
            poor[task] = worst.decisions
            records.append(
                cpu, [records.Record("winner", str(task), "", fingerprint(task), poor[task], None)]
            )
        function = OPS[FAMILIES[family]].serves[0]
        command = ["tune", "--op", function, "--minutes", str(minutes)]
        subprocess.run(
            [sys.executable, "-m", "tvm_reduce", *command], check=True, stdout=sys.stderr
        )
        rows = []
        with tuner(cpu, print) as own:
            for task in tasks:
                entrants = [
                    best.choice(task).decisions,
                    poor[task],
                    own.settings.choice(task).decisions,
                ]
                seconds = own.race(task, "", cases[task], entrants, 9, [])
                ratios = (np.median(seconds[:, each] / seconds[:, 0], axis=1) for each in (1, 2))
                rows.append((str(task), *(f"{geometric_mean(each):.2f}" for each in ratios)))
    print(table(("Time over the best known", "Before", "After"), rows))


if __name__ == "__main__":
    app()
