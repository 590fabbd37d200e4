import dataclasses
import json
import os
import re
import signal
import time
from ast import literal_eval
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from commands import CALL, RIGHT, command, log_of, processes_using, start, wait_until

import tvm_reduce as tr
from tvm_reduce.cpu import LEVELS, Cpu, host
from tvm_reduce.kernel import PLANNER, Task, planner_task
from tvm_reduce.schedules.space import defaults, fingerprint
from tvm_reduce.store import limits, records, settings
from tvm_reduce.store.settings import Settings, is_current
from tvm_reduce.store.worker import Worker, WorkerLost
from tvm_reduce.tuning import trials
from tvm_reduce.tuning.typical import general_tasks, typical_cases

TASK = Task("moments", "medium_rows", "cache")
SOURCE = """
    (use,) = tr.explain(tr.var, np.ones((12_000, 100), 'float32'), 1).kernels
    print(use.source, use.stale, use.decisions['rows'])
"""


def write_winner(store, **changes):
    record = records.Record(
        "winner", str(TASK), "", fingerprint(TASK), {**defaults(TASK), "rows": 4}, 1.0
    )
    store.mkdir(mode=0o700, exist_ok=True)
    log_of(store).parent.mkdir(mode=0o700, exist_ok=True)
    with log_of(store).open("a") as log:
        log.write(dataclasses.replace(record, **changes).line())


def test_a_short_tune_measures_candidates(python, store):
    for _ in range(3):  # On a slow machine, starting may take all of a short run.
        output = command(store, "tune", "--minutes", 0.25, "--op", "sum")
        if trials := list(records.read(log_of(store), "trial")):
            break
    assert "The cost model knew" in output and "dropped" not in output
    assert trials and all(each.seconds for each in trials)
    assert (
        python("print(tr.sum(np.ones((70, 300), 'float32')))", TVM_REDUCE_CACHE=store) == "21000.0"
    )


@pytest.mark.full
def test_a_real_tune_is_used_by_the_next_call(python, store, tmp_path):
    """The incumbent is a poor choice for this call, so that the search is sure to beat it."""
    task = Task("softmax", "medium_rows", "cache")
    poor = {**defaults(task), "rows": 4, "unroll": 2, "tile": 4, "prefetch": 2}
    write_winner(store, task=str(task), fingerprint=fingerprint(task), decisions=poor)
    setup = "x = np.zeros((3000, 16), 'float32')\n"
    python(f"{setup}with tr.record('work load.json'): tr.softmax(x)", TVM_REDUCE_CACHE=store)
    for _ in range(5):  # On a busy machine, one short run may not get far enough.
        output = command(store, "tune", "--minutes", 0.3, "--workload", tmp_path / "work load.json")
        own = (each for each in records.read(log_of(store), "winner") if each.call)
        if winners := list(own):
            break
    (faster,) = re.findall(r"(\d+) of \d+ tasks beat their defaults", output)
    assert output.count("softmax float32 3000x16") == int(faster)
    assert "The cost model knew" in output and len(output.splitlines()) < 16
    assert winners[-1].call.startswith("softmax float32 3000x16")
    show = """(use,) = tr.explain(tr.softmax, x).kernels
print((use.pattern, dict(use.decisions), bool(tr.softmax(x)[-1, -1] == 1 / 16)))"""
    # With no compiler on PATH, only an exported library can answer.
    pattern, decisions, is_right = literal_eval(
        python(setup + show, TVM_REDUCE_CACHE=store, PATH="")
    )
    expected = [each.decisions for each in winners if each.task == f"softmax/{pattern}/cache"]
    assert is_right and (
        decisions == expected[-1] if expected else winners[-1].task.endswith("any")
    )
    other = python(setup + "x = x[1:]\n" + show, TVM_REDUCE_CACHE=store)
    assert literal_eval(other) == ("medium_rows", poor, True)


@pytest.mark.parametrize("level", LEVELS)
def test_each_task_has_cases_that_reach_it(level):
    before, default = settings.current(), Settings(Cpu(level, frozenset(LEVELS[level])))
    default.winners = {}
    settings.use(default)  # Planning needs no such host.
    try:
        for task in general_tasks():
            cases, _ = typical_cases(task)
            assert cases, task
            assert task.pattern == PLANNER or {each.plan().main.task for each in cases} == {task}
    finally:
        settings.use(before)


CURRENT = ["authenticamd-23-1", "authenticamd-25-1", "authenticamd-26-2", "genuineintel-6-85"]


@pytest.mark.parametrize("name", ["x86-64-v3", "x86-64-v4", *CURRENT])
def test_shipped_records_are_current(name):
    shipped = list(records.read(records.SHIPPED / name / records.FILE_NAME, "winner"))
    assert shipped
    for record in shipped:
        assert is_current(record, Task(*record.task.split("/"))), record


def test_stale_records_of_a_cpu_give_way_to_those_of_its_level():
    zen4 = Settings(Cpu("authenticamd-25-17", frozenset(LEVELS["x86-64-v4"])))
    generic = Settings(Cpu("x86-64-v4", frozenset(LEVELS["x86-64-v4"])))
    choices = [(zen4.choice(task), generic.choice(task)) for task in general_tasks()]
    assert any(own.stale for own, _ in choices)
    assert all(own.decisions == other.decisions for own, other in choices if own.stale)


def test_the_planner_s_limits_follow_the_caches(monkeypatch):
    monkeypatch.setattr(limits, "cache_bytes", lambda: {1: 32 << 10, 2: 512 << 10, 3: 8 << 20})
    own = limits.limits_for(host())
    assert (own.second_pass_bytes, own.piece_bytes, own.cache_bytes) == (
        256 << 10,
        64 << 10,
        8 << 20,
    )
    monkeypatch.setattr(limits, "cache_bytes", dict)
    assert limits.limits_for(host()) == limits.limits_for(Cpu("x86-64-v3", frozenset()))


def test_a_record_of_the_planner_changes_the_pattern(python, store):
    task = planner_task("moments")
    decisions = {**defaults(task), "medium_vectors": 0}
    write_winner(store, task=str(task), fingerprint=fingerprint(task), decisions=decisions)
    code = "print(tr.explain(tr.var, np.ones((12_000, 50), 'float32'), 1).pattern)"
    assert python(code, TVM_REDUCE_CACHE=store) == "rows"


def test_own_records_come_first_and_stale_ones_are_listed(python, store):
    write_winner(store, fingerprint="0-changed")
    assert python(SOURCE, TVM_REDUCE_CACHE=store).split()[:2] in (
        ["shipped", "True"],
        ["default", "True"],
    )
    assert "stale" in command(store, "info")
    write_winner(store)
    assert python(SOURCE, TVM_REDUCE_CACHE=store) == "user False 4"


def test_a_half_written_line_loses_nothing(store, monkeypatch):
    write_winner(store)
    with log_of(store).open("ab") as log:
        log.write(b'\xff\x00\n{"format": 9, "kind": "winner"}\n{"format": 1, "kind": "winner", "ta')
    monkeypatch.setenv("TVM_REDUCE_CACHE", str(store))
    (first,) = records.read(log_of(store), "winner")
    records.append(host(), [first])
    assert list(records.read(log_of(store), "winner")) == [first, first]


def test_log_format_1_still_opens():
    path = Path(__file__).parent / "stored" / "records-1.jsonl"
    assert [
        record.decisions["rows"]
        for kind in ("trial", "winner")
        for record in records.read(path, kind)
    ] == [4, 16]


def test_a_wrong_result_is_noticed():
    case = dataclasses.replace(typical_cases(TASK)[0][0], shape=(50, 100), axis=1)
    right = tr.var(case.arrays()[0], 1)
    try:
        trials._check(case, lambda: right, Settings(host()))
        for wrong in (right * np.float32(1.0001), np.where(np.arange(50) == 49, np.nan, right)):
            with pytest.raises(ValueError, match="wrong result"):
                trials._check(case, lambda wrong=wrong: wrong, Settings(host()))
    finally:
        settings.use(None)


def test_a_worker_that_hangs_is_replaced():
    worker = Worker()
    with pytest.raises(WorkerLost, match="no answer"):
        worker.call("codegen.library:describe", "x86-64-v3", timeout=0.01)
    assert "avx2" in worker.call("codegen.library:describe", "x86-64-v3").flags
    worker.stop()


def trial_count(store):
    return len(list(records.read(log_of(store), "trial")))


@pytest.mark.full
def test_tuning_goes_on_after_a_crash_and_stops_cleanly(python, store):
    tune = start(store, "tune", "--op", "var")
    wait_until(lambda: trial_count(store) >= 1)
    # A worker that dies between two candidates is replaced without a word, so try again.
    while all(trial.seconds for trial in records.read(log_of(store), "trial")):
        for pid in set(processes_using(store)) - {str(tune.pid)}:
            with suppress(OSError):  # It has ended.
                status = Path(f"/proc/{pid}/stat").read_text()
                if status.rpartition(")")[2].split()[1] == str(tune.pid):
                    os.kill(int(pid), signal.SIGKILL)
        assert tune.poll() is None
        time.sleep(0.2)
    count = trial_count(store)
    wait_until(lambda: trial_count(store) >= count + 3)
    before = log_of(store).read_bytes()
    tune.send_signal(signal.SIGINT)
    output = tune.communicate(timeout=60)[0]
    assert tune.returncode == 130 and "dropped a candidate" in output, output
    assert "Traceback" not in output
    wait_until(lambda: not processes_using(store), 10)
    assert log_of(store).read_bytes().startswith(before)
    assert python(CALL, TVM_REDUCE_CACHE=store) == RIGHT


@pytest.mark.full
def test_sigkill_at_several_points_loses_nothing(python, store):
    before = b""
    points = [
        lambda: any(store.rglob("*.so")),
        *(lambda n=n: trial_count(store) >= n for n in (1, 6)),
    ]
    for reached in points:
        tune = start(store, "tune", "--op", "var")
        wait_until(reached)
        tune.kill()
        tune.communicate()
        wait_until(lambda: not processes_using(store), 10)
        after = log_of(store).read_bytes() if log_of(store).exists() else b""
        assert after.startswith(before)
        before = after
        assert python(CALL, TVM_REDUCE_CACHE=store) == RIGHT
    measured = [
        (each.task, *each.decisions.values()) for each in records.read(log_of(store), "trial")
    ]
    assert len(set(measured)) == len(measured), "a resumed run measured a candidate again"


@pytest.mark.full
def test_two_tunes_at_once_take_turns(python, store):
    tunes = [start(store, "tune", "--minutes", 0.15, "--op", op) for op in ("var", "sum")]
    outputs = "".join(each.communicate(timeout=200)[0] for each in tunes)
    assert [each.returncode for each in tunes] == [0, 0] and "waiting for another" in outputs
    lines = [json.loads(line) for line in log_of(store).read_text().splitlines()]
    assert {"fold", "moments"} <= {line["task"].split("/")[0] for line in lines}
    assert python(CALL, TVM_REDUCE_CACHE=store) == RIGHT
