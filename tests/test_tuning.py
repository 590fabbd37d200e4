import dataclasses
import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest
from commands import CALL, RIGHT, command, log_of, processes_using, start, wait_until

import tvm_reduce as tr
from tvm_reduce.cpu import LEVELS, Cpu, host
from tvm_reduce.kernel import Kernel, Task
from tvm_reduce.schedules.space import defaults, fingerprint, permits
from tvm_reduce.store import records, settings
from tvm_reduce.store.settings import Settings
from tvm_reduce.store.worker import Worker, WorkerLost
from tvm_reduce.tuning import trials
from tvm_reduce.tuning.cases import general_tasks, typical_cases
from tvm_reduce.tuning.contest import Contest

TASK = Task("moments", "medium_rows", "cache")
SOURCE = """
    (use,) = tr.explain(tr.var, np.ones((12_000, 100), 'float32'), 1).kernels
    print(use.source, use.stale, use.decisions['rows'])
"""


def write_winner(store, **changes):
    record = records.Record(
        "winner", str(TASK), "", fingerprint(TASK), {**defaults(TASK), "rows": 16}, 1.0
    )
    store.mkdir(mode=0o700, exist_ok=True)
    log_of(store).parent.mkdir(mode=0o700, exist_ok=True)
    with log_of(store).open("a") as log:
        log.write(dataclasses.replace(record, **changes).line())


def test_a_real_tune_is_used_by_the_next_call(python, store, tmp_path):
    """The incumbent is a poor choice for this call, so that the search is sure to beat it."""
    task = Task("softmax", "medium_rows", "cache")
    poor = {**defaults(task), "rows": 4, "unroll": 2, "tile": 4, "prefetch": 2}
    write_winner(store, task=str(task), fingerprint=fingerprint(task), decisions=poor)
    write_winner(store, task=records.THREADS, decisions={"work": 2**40})
    setup = "x = np.zeros((3000, 16), 'float32')\n"
    python(f"{setup}with tr.record('work load.json'): tr.softmax(x)", TVM_REDUCE_CACHE=store)
    for _ in range(5):  # On a busy machine, one short run may not get far enough.
        output = command(store, "tune", "--minutes", 0.3, "--workload", tmp_path / "work load.json")
        if (winner := list(records.read(log_of(store), "winner"))[-1]).call:
            break
    assert "softmax float32 3000x16" in output and "default (us)" in output
    assert winner.call.startswith("softmax float32 3000x16")
    show = """(use,) = tr.explain(tr.softmax, x).kernels
print(dict(use.decisions), tr.softmax(x)[-1, -1] == 1 / 16)"""
    # With no compiler on PATH, only an exported library can answer.
    assert python(setup + show, TVM_REDUCE_CACHE=store, PATH="") == f"{winner.decisions} True"
    assert python(setup + "x = x[1:]\n" + show, TVM_REDUCE_CACHE=store) == f"{poor} True"


@pytest.mark.parametrize("level", LEVELS)
def test_each_typical_case_reaches_its_task(level):
    before = settings.current()
    settings.use(Settings(Cpu(level, frozenset(LEVELS[level]))))  # Planning needs no such host.
    try:
        for task in general_tasks():
            case = typical_cases(task)[0]
            reached = {
                each.task[1:] for each, *_ in case.plan().launches if isinstance(each, Kernel)
            }
            assert task[1:] in reached, (task, case)
    finally:
        settings.use(before)


def test_shipped_records_are_current():
    shipped = [
        record
        for log in records.SHIPPED.glob("*/records.jsonl")
        for record in records.read(log, "winner")
    ]
    assert shipped
    for record in shipped:
        if record.task != records.THREADS:
            task = Task(*record.task.split("/"))
            assert record.fingerprint == fingerprint(task) and permits(task, record.decisions), (
                record
            )


def test_own_records_come_first_and_stale_ones_are_listed(python, store):
    write_winner(store, fingerprint="0-changed")
    assert python(SOURCE, TVM_REDUCE_CACHE=store).split()[:2] in (
        ["shipped", "True"],
        ["default", "True"],
    )
    assert "stale" in command(store, "info")
    write_winner(store)
    assert python(SOURCE, TVM_REDUCE_CACHE=store) == "user False 16"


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


def challenged(store, monkeypatch, ratios):
    """Whether a candidate takes over, given its time over the incumbent's on each case."""
    monkeypatch.setenv("TVM_REDUCE_CACHE", str(store))
    cases = typical_cases(TASK)

    def race(task, case, entrants, rounds, check):
        ratio = ratios[cases.index(case)]
        return ratio and [[1.0] * rounds, np.resize(ratio, rounds).tolist()]

    contest = Contest(TASK, cases, Settings(host()), race, default_seconds=1, tuned_seconds=1)
    contest.challenge({**contest.incumbent, "rows": 16, "tile": 4}, deadline=np.inf)
    return bool(list(records.read(log_of(store), "winner")))


@pytest.mark.parametrize(
    ("ratios", "wins"),
    [
        ([0.8, 1, 1, 1], True),
        ([0.99, 1, 1, 1], False),
        ([[0.8, 1.2], 1, 1, 1], False),
        ([0.8, 1, 1.2, 1], False),
        ([0.8, 1, 1, None], False),
    ],
)
def test_a_winner_must_win_again_and_lose_nowhere(store, monkeypatch, ratios, wins):
    assert challenged(store, monkeypatch, ratios) == wins


def test_a_wrong_result_is_noticed():
    case = dataclasses.replace(typical_cases(TASK)[0], shape=(50, 100))
    right = tr.var(trials._inputs(case)[0], 1)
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


def test_tuning_goes_on_after_a_crash_and_stops_cleanly(python, store):
    tune = start(store, "tune", "--op", "var")
    wait_until(lambda: trial_count(store) >= 1)
    # A worker that dies between two candidates is replaced without a word, so try again.
    while all(trial.seconds for trial in records.read(log_of(store), "trial")):
        count = trial_count(store)
        for pid in set(processes_using(store)) - {str(tune.pid)}:
            status = Path(f"/proc/{pid}/stat").read_text()
            if status.rpartition(")")[2].split()[1] == str(tune.pid):
                os.kill(int(pid), signal.SIGKILL)
        wait_until(lambda count=count: trial_count(store) > count)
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


def test_two_tunes_at_once_take_turns(python, store):
    write_winner(store, task=records.THREADS, decisions={"work": 400_000})
    tunes = [start(store, "tune", "--minutes", 0.15, "--op", op) for op in ("var", "sum")]
    outputs = "".join(each.communicate(timeout=200)[0] for each in tunes)
    assert [each.returncode for each in tunes] == [0, 0] and "waiting for another" in outputs
    lines = [json.loads(line) for line in log_of(store).read_text().splitlines()]
    assert {"fold", "moments"} <= {line["task"].split("/")[0] for line in lines}
    assert python(CALL, TVM_REDUCE_CACHE=store) == RIGHT
