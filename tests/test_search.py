"""The cost model, the search and the rule for winners, on stored and made-up timings."""

import math
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tvm_reduce.cpu import host
from tvm_reduce.kernel import Task
from tvm_reduce.ops.moments import var
from tvm_reduce.schedules.space import defaults, fingerprint
from tvm_reduce.store import records
from tvm_reduce.store.settings import Settings
from tvm_reduce.tuning.cases import Case
from tvm_reduce.tuning.contest import Contest
from tvm_reduce.tuning.model import Model, stored_trials

sys.path.append(str(Path(__file__).parents[1] / "scripts"))
from bench.ranking import held_out_correlations

TASK = Task("moments", "columns", "cache")
CASES = [Case(var, "float32", (rows, 300), 0) for rows in (100, 200, 300, 400)]


@pytest.fixture(autouse=True)
def own_store(store, monkeypatch):
    monkeypatch.setenv("TVM_REDUCE_CACHE", str(store))


def contest_with(seconds_of, model=None, **options):
    """`seconds_of(case, decisions)` gives a time, or times that the rounds take in turn."""

    def race(task, call, cases, entrants, rounds, checked):
        times = [[seconds_of(case, each) for each in entrants] for case in cases]
        if any(each is None for own in times for each in own):
            return None
        return np.array([[np.resize(each, rounds) for each in own] for own in times], float)

    own = Settings(host())
    own.winners = {
        key: [each for each in ranked if each[0] == "user"] for key, ranked in own.winners.items()
    }
    return Contest(TASK, CASES[:2], CASES[2:], own, race, model or Model([]), **options)


def test_the_model_ranks_stored_trials_that_it_has_not_seen():
    overall, within = held_out_correlations(stored_trials(host()))
    assert overall >= 0.7 and within >= 0.6


def test_old_and_damaged_trials_do_no_harm():
    (old,) = records.read(Path(__file__).parent / "stored" / "records-1.jsonl", "trial")
    damaged = [
        {"task": "gone/rows/cache"},
        {"task": "threads"},
        {"timings": [[1]]},
        {"seconds": None},
        {"decisions": {"rows": "x"}},
    ]
    assert Model([old, *(replace(old, **each) for each in damaged)]).size == 1


@pytest.mark.parametrize(
    ("ratios", "wins"),
    [
        ([0.8, 1, 1, 1], True),
        ([0.99, 0.99, 1, 1], False),
        ([[0.8, 1.2, 1.2], 1, 1, 1], False),
        ([0.5, 1.1, 1, 1], False),
        ([0.8, 1, 1.1, 0.8], False),
        ([0.8, 1, 1, None], False),
    ],
)
def test_a_winner_must_win_again_and_lose_nowhere(ratios, wins):
    contest = contest_with(
        lambda case, each: ratios[CASES.index(case)] if each["tile"] == 32 else 1
    )
    contest.measure([])
    assert bool(contest.challenge({**contest.default, "tile": 32})) == wins
    assert bool(list(records.read(records.user_log(host()), "winner"))) == wins


def test_the_search_finds_what_chance_would_not():
    """Few candidates are the best, and each right decision gains a little."""
    best = {"rows": 2, "vectors": 2, "block": 8, "tile": 64, "prefetch": 1, "distance": 2048}

    def seconds(case, decisions):
        return math.prod(0.9 for name, value in best.items() if decisions[name] == value)

    contest = contest_with(seconds)
    for _ in range(12):
        contest.model._next_training = 0
        contest.run_batch(math.inf)
    assert best.items() <= contest.incumbent.items() and len(contest.trials) < 80


def test_a_stale_winner_is_raced_first_and_applied_only_if_it_wins():
    for ratio in (1.5, 0.5):
        old = {**defaults(TASK), "block": 4, "tile": 32}
        records.append(host(), [records.Record("winner", str(TASK), "", "0-changed", old, 1.0)])
        contest = contest_with(lambda _, each, old=old, ratio=ratio: ratio if each == old else 1)
        assert contest.incumbent == contest.default and contest.fresh_candidates()[0] == old
        winner = contest.run_batch(math.inf)
        assert (winner and (winner.decisions, winner.fingerprint)) == (
            None if ratio > 1 else (old, fingerprint(TASK))
        )


def test_a_poor_incumbent_gives_way_to_the_default():
    poor = {**defaults(TASK), "block": 4}
    records.append(host(), [records.Record("winner", str(TASK), "", fingerprint(TASK), poor, 1.0)])
    contest = contest_with(lambda _, each: 1 if each == defaults(TASK) else 2)
    assert contest.incumbent == poor
    assert contest.run_batch(math.inf).decisions == defaults(TASK)
