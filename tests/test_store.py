import os
import signal
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
from commands import CALL, RIGHT, command, processes_using, start, wait_until

FAILING = f"try: {CALL}\nexcept (OSError, RuntimeError) as error: print(error)"


def test_eight_processes_on_an_empty_store(python, store):
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda _: python(CALL, TVM_REDUCE_CACHE=store), range(8)))
    assert results == [RIGHT] * 8
    assert not processes_using(store)
    assert {stat.S_IMODE(each.stat().st_mode) for each in (store, *store.iterdir())} == {0o700}


def test_a_damaged_library_is_rebuilt(python, store):
    python(CALL, TVM_REDUCE_CACHE=store)
    kernel, launcher = next(store.rglob("var*.so")), next(store.rglob("launcher.so"))
    kernel.write_bytes(kernel.read_bytes()[:5000])
    launcher.write_bytes(b"")
    assert python(CALL, TVM_REDUCE_CACHE=store) == RIGHT


def test_without_a_compiler_the_error_says_what_to_install(python, store):
    assert "apt install gcc" in python(FAILING, TVM_REDUCE_CACHE=store, PATH="")


def test_a_store_that_cannot_be_written_names_the_variable(python):
    assert "TVM_REDUCE_CACHE" in python(FAILING, TVM_REDUCE_CACHE="/sys/kernel/store")
    assert "TVM_REDUCE_CACHE" in command("/sys/kernel/store", "tune", status=1)


def test_a_folder_that_others_can_write_is_refused(python, store):
    python(CALL, TVM_REDUCE_CACHE=store)
    next(store.glob("libraries-*")).chmod(0o777)
    assert "other users can write" in python(FAILING, TVM_REDUCE_CACHE=store)


def test_a_full_disk_loses_nothing(python, store):
    """A limit on file sizes makes writes fail halfway, as a full disk does."""
    code = f"""
import resource
from tvm_reduce.cpu import host
from tvm_reduce.runtime import records
tr.sum(np.ones(3))
record = records.Record("winner", "x" * 3000, "", "", {{}}, 1)
records.append(host(), [record])
resource.setrlimit(resource.RLIMIT_FSIZE, (4000, -1))
{FAILING}
try: records.append(host(), [record])
except OSError as error: print(error)
resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
records.append(host(), [record])
print(len(list(records.read(records.user_log(host()), "winner"))))
{CALL}"""
    library, log, kept, result = python(code, TVM_REDUCE_CACHE=store).splitlines()
    assert "TVM_REDUCE_CACHE" in library and "TVM_REDUCE_CACHE" in log
    assert (kept, result) == ("2", RIGHT)
    assert not list(store.rglob(".partial*"))


@pytest.mark.parametrize(
    ("libraries", "number"), [(1, signal.SIGKILL), (9, signal.SIGKILL), (5, signal.SIGINT)]
)
def test_an_interrupted_build_leaves_a_working_store(python, store, libraries, number):
    build = start(store, "build", "--op", "var")
    wait_until(lambda: len(list(store.rglob("*.so"))) >= libraries)
    before = {path: path.read_bytes() for path in store.rglob("*.so")}
    os.kill(build.pid, number)
    assert "Traceback" not in build.communicate(timeout=60)[0]
    wait_until(lambda: not processes_using(store), 10)
    assert python(CALL, TVM_REDUCE_CACHE=store) == RIGHT
    assert all(path.read_bytes() == content for path, content in before.items())
