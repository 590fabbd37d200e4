"""A quick run of the seeded properties. `scripts/fuzz` goes on where it stops."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from cases import IN_TURNS, QUICK_SEEDS, WITH_BACKWARD_KERNELS, draw
from properties import case_of, check_case, check_seed
from table import TABLE
from values import WEIGHTS
from variants import PLAIN_SEEDS

SEEDS = range(1500)
KEYWORD_SEEDS = [seed for seed in range(PLAIN_SEEDS, PLAIN_SEEDS + 2000) if case_of(seed).keywords]


@pytest.mark.core
@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("seed", "name"), [(seed, case_of(seed).name) for seed in (*SEEDS, *KEYWORD_SEEDS)]
)
def test_seed(seed, name):
    check_seed(seed)


@pytest.mark.parametrize("seed", [56094787, 948816205])
def test_a_seed_whose_merges_once_went_on_for_ever(seed):
    check_case(draw(seed))


def test_the_seeds_reach_every_entry_and_kind_of_call():
    cases = [draw(seed) for seed in SEEDS]
    assert {case.name for case in cases if not case.gradient} == set(IN_TURNS)
    assert {case.name for case in cases if case.gradient} == set(WITH_BACKWARD_KERNELS)
    assert {case.options.get("reduction") for case in cases} == {None, "none", "sum", "mean"}
    assert {case.out.view for case in cases if case.out} >= {"in place", "overlapping"}
    assert {case.cores for case in cases} >= {1, 256}
    assert {step for case in cases for step in case.x.view.steps} >= {-1, 0, 2, 3, 4, 5}


def test_the_keyword_seeds_reach_every_kind_of_operand():
    cases = [case_of(seed) for seed in KEYWORD_SEEDS]
    weights = [(case, case.keywords["weights"]) for case in cases if "weights" in case.keywords]
    assert {each.data for _, each in weights} == set(WEIGHTS)
    assert {len(case.shape) - len(each.shape) for case, each in weights} >= {0, 1, 2}
    assert {step for _, each in weights for step in each.view.steps} >= {-1, 0, 2}
    assert {name for case in cases for name in case.keywords} == {"where", "weights", "mask of x"}
    assert any(case.gradient for case in cases)


def test_the_fuzzer_reaches_every_entry_with_each_of_its_keywords():
    cases = [case_of(seed) for seed in range(QUICK_SEEDS, QUICK_SEEDS + 10_000)]
    reached = {(case.name, key) for case in cases for key in (*case.keywords, *case.options)}
    assert reached >= {(name, key) for name, entry in TABLE.items() for key in entry.keywords}
    assert {case.name for case in cases} == set(TABLE)
    assert {key for _, key in reached} >= {"mask of x", "mask of where", "mask of weights"}


def test_a_failure_says_how_to_repeat_it(monkeypatch):
    name = draw(0).name
    monkeypatch.setitem(TABLE, name, replace(TABLE[name], exact=lambda *_: np.arange(2.0)))
    with pytest.raises(AssertionError, match=r"(?s)shape: .*--seed 0 "):
        check_seed(0)


def fuzz(*arguments):
    return subprocess.run(
        [Path(__file__).parents[1] / "scripts/fuzz", "--minutes=0", *arguments],
        env=os.environ | {"PYTHON": sys.executable},
        capture_output=True,
        text=True,
    )


def test_the_fuzzer_repeats_one_seed():
    done = fuzz("--seed=0")
    assert done.returncode == 0 and "Seeds checked: 1." in done.stdout, done.stdout + done.stderr


def test_the_fuzzer_names_a_seed_that_gives_no_answer():
    done = fuzz("--seed=5", "--patience=0")
    assert done.returncode == 1 and "Seed 5 failed.\nNo answer" in done.stdout
