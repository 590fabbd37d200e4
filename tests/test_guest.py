"""The library leaves its host process as it found it."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from shapes import LAYOUTS
from table import TABLE, sample

import tvm_reduce as tr

BIG = "x = np.ones((2000, 1000), 'float32')\n"
needs_two_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="one core")


def test_import_loads_nothing_heavy(python):
    assert (
        python("import sys; print({'tvm', 'tvm_ffi', 'torch', 'dask', 'typer'} & set(sys.modules))")
        == "set()"
    )


def test_import_leaves_out_what_only_building_and_saving_need():
    code = """
import sys, numpy
before = set(sys.modules)
import tvm_reduce
print(*set(sys.modules) - before)"""
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    slow = {"filelock", "pickle", "secrets", "socket", "subprocess", "zipfile"}
    assert not (slow | {"importlib.metadata"}) & set(imported)


def test_process_state_is_untouched_even_by_a_build(python, store):
    code = """
        import ctypes, os, sys
        def state():
            handlers = []
            for number in range(1, 32):
                action = ctypes.create_string_buffer(256)
                ctypes.CDLL(None).sigaction(number, None, action)
                handlers.append(action.raw[:8])
            subnormals = np.float32(1e-45) * 2 > 0
            return os.sched_getaffinity(0), sys.excepthook, dict(os.environ), handlers, subnormals
        before = state()
        tr.var(np.ones((2000, 1000), 'float32'))
        assert state() == before
        assert not {'tvm', 'xgboost'} & set(sys.modules)
        print('libtvm_compiler' in open('/proc/self/maps').read())
    """
    assert python(code, TVM_REDUCE_CACHE=store) == "False"


def test_flush_to_zero_is_neither_obeyed_nor_changed():
    x = np.full((1000, 1000), 1e-42, "float32")
    expected = tr.sum(x, 1)
    torch.set_flush_denormal(True)
    try:
        result = tr.sum(x, 1)
        assert (x[0] * np.float32(2)).view("int32")[0] == 0
    finally:
        torch.set_flush_denormal(False)
    assert result.tobytes() == expected.tobytes() and result.all()


def test_threads_sleep_when_idle(python):
    code = """import time
tr.var(x)
time.sleep(0.5)
start = time.process_time()
time.sleep(0.5)
print(time.process_time() - start)"""
    assert float(python(BIG + code)) < 0.05


COUNT_NEW_THREADS = (
    BIG
    + """import os
tr.var(x[:1, :5])
before = len(os.listdir('/proc/self/task'))
{}
tr.var(x)
print(tr.get_num_threads(), len(os.listdir('/proc/self/task')) - before)"""
)


@needs_two_cores
@pytest.mark.parametrize(
    ("setup", "variables", "threads"),
    [
        ("", {"OMP_NUM_THREADS": 2}, 2),
        ("", {"OMP_NUM_THREADS": 1}, 1),
        ("", {"TVM_REDUCE_NUM_THREADS": 3}, 3),
        ("tr.set_num_threads(1)", {}, 1),
        ("os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])", {}, 1),
        ("import threadpoolctl; threadpoolctl.threadpool_limits(1)", {}, 1),
    ],
)
def test_thread_limits_are_respected(python, setup, variables, threads):
    assert python(COUNT_NEW_THREADS.format(setup), **variables) == f"{threads} {threads - 1}"


IN_NEW_THREAD = """
from concurrent.futures import ThreadPoolExecutor
in_new_thread = lambda function: ThreadPoolExecutor(1).submit(function).result()
"""


@needs_two_cores
def test_the_thread_limit_of_pytorch_holds_in_a_new_thread(python):
    code = """import torch
torch.set_num_threads(1)
print(in_new_thread(tr.get_num_threads))"""
    assert python(IN_NEW_THREAD + code) == "1"


@needs_two_cores
def test_binding_openmp_threads_does_not_pin_the_caller(python):
    code = """import os
before = os.sched_getaffinity(0)
def is_as_free(): return tr.sum(x) == x.size and os.sched_getaffinity(0) == before
print(is_as_free(), in_new_thread(is_as_free), tr.get_num_threads() > 1)"""
    assert python(BIG + IN_NEW_THREAD + code, OMP_PROC_BIND="true") == "True True True"


V1 = {"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "20000 100000"}, 1),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "400000 50000"}, 8),
        ("0::/a/b", {"a/b/cpu.max": "500000 100000", "a/cpu.max": "900000 100000"}, 5),
        ("5:memory:/other\n4:cpu,cpuacct:/docker/hidden\n0::/", V1, 3),
        ("4:cpu,cpuacct:/", V1 | {"cpu/cpu.cfs_quota_us": "-1"}, 2**31 - 1),
        ("", {}, 2**31 - 1),
    ],
)
def test_the_quota_of_a_container_is_read(tmp_path, groups, files, cores):
    own = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (own | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    source, library = Path(tr.__file__).parent / "runtime/launch.c", tmp_path / "launch.so"
    root = f'-DSYSTEM_ROOT="{tmp_path}"'
    subprocess.run(["cc", "-shared", "-fPIC", root, "-Dstatic=", source, "-o", library], check=True)
    code = "import ctypes, sys; own = ctypes.CDLL(sys.argv[1]); "
    code += "print(own.cores_in_quota(), own.tvm_reduce_threads())"
    found = subprocess.check_output([sys.executable, "-c", code, library], text=True)
    assert found.split() == [str(cores), str(min(cores, len(os.sched_getaffinity(0))))]


def test_the_compiler_in_cc_is_used(python, store, tmp_path):
    compiler = tmp_path / "my compiler"
    compiler.write_text(f'#!/bin/sh\ntouch "{tmp_path}/$1"\nshift\nexec cc "$@"\n')
    compiler.chmod(0o700)
    code = "print(tr.sum(np.ones(3)))"
    assert python(code, TVM_REDUCE_CACHE=store, CC=f"'{compiler}' used") == "3.0"
    assert (tmp_path / "used").exists()


def test_calls_release_the_gil():
    x, interval = np.zeros(200_000_000, "float32"), sys.getswitchinterval()
    tr.logsumexp(x)
    events, go = [], threading.Event()
    other = threading.Thread(target=lambda: (go.wait(), events.append("other")))
    other.start()
    sys.setswitchinterval(100)  # Now only a release lets the other thread run.
    try:
        go.set()
        tr.logsumexp(x)
        events.append("call")
    finally:
        sys.setswitchinterval(interval)
    other.join()
    assert events == ["other", "call"]


def test_many_threads_at_once():
    arrays = [sample(shape, seed=seed) for seed, (shape, _) in enumerate(LAYOUTS.values())] * 8
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda x: tr.log_softmax(x, 0).tobytes(), arrays))
    assert results == [tr.log_softmax(x, 0).tobytes() for x in arrays]


def test_many_threads_on_an_empty_store(python, store):
    code = """
        from concurrent.futures import ThreadPoolExecutor
        total = lambda n: tr.sum(np.ones((n, 50)), n % 2).sum()
        print(*ThreadPoolExecutor(8).map(total, range(1, 9)))
    """
    assert python(code, TVM_REDUCE_CACHE=store).split() == [f"{50.0 * n}" for n in range(1, 9)]


def test_a_call_while_another_thread_is_importing_pytorch(python):
    code = """
        import sys, types
        tr.sum([1.0])
        sys.modules["torch"] = types.ModuleType("torch")
        print(tr.sum([1.0, 2.0]))
    """
    assert python(code) == "3.0"


def test_a_forked_child_can_call_and_build(python, store):
    code = """
import os
tr.var(x)
if not (child := os.fork()):
    os._exit(int(tr.var(x) != 0 or tr.max(x) != 1))
print(os.waitpid(child, 0)[1], tr.min(x))"""
    assert python(BIG + code, TVM_REDUCE_CACHE=store) == "0 1.0"


def test_pytorch_works_in_a_child_forked_after_a_threaded_call(python):
    code = """
import os, signal, torch
torch.set_num_threads(2), tr.set_num_threads(2)
def works():
    return tr.sum(x) == torch.from_numpy(x).sum() == x.size
tr.var(x)
if not (child := os.fork()):
    signal.alarm(30)
    os._exit(not works() or tr.get_num_threads() != 1)
print(os.waitpid(child, 0)[1], bool(works()), tr.get_num_threads(), torch.get_num_threads())"""
    assert python(BIG + code) == "0 True 2 2"


def test_first_import_in_a_child_of_a_parent_that_used_openmp():
    code = """
import os, signal, torch
torch.ones(4000, 1000).exp().sum()
if not (child := os.fork()):
    import numpy as np, tvm_reduce as tr
    signal.alarm(100)
    tr.sum(np.ones(4_000_000))
    if not (grandchild := os.fork()):  # This must not wait for the threads of the dead pool.
        os._exit(int(tr.sum(np.ones(4_000_000)) != 4_000_000))
    os._exit(os.waitpid(grandchild, 0)[1] != 0)
raise SystemExit(os.waitpid(child, 0)[1] != 0)"""
    assert subprocess.run([sys.executable, "-c", code], timeout=120).returncode == 0


@pytest.mark.parametrize(
    "name", ["sum", "var", "norm 1.5", "logsumexp", "softmax", "group_norm", "prod"]
)
def test_equal_bits_at_any_thread_count_and_alignment(name, restore_threads):
    for shape, axis in [*LAYOUTS.values(), ((700, 900), 0), ((700, 900), 1)]:
        x, results = sample(shape, name=name), set()
        for threads, offset in [(1, 0), (2, 4), (3, 33)]:
            moved = (
                np.empty(x.nbytes + 64, "uint8")[offset : offset + x.nbytes]
                .view(x.dtype)
                .reshape(shape)
            )
            moved[...] = x
            tr.set_num_threads(threads)
            results.add(TABLE[name].call(moved, axis).tobytes())
        assert len(results) == 1
