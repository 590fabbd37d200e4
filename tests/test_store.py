import grp
import os
import pwd
import shutil
import signal
import stat
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from commands import CALL, RIGHT, command, processes_using, start, wait_until

import tvm_reduce as tr

FAILING = f"try: {CALL}\nexcept (OSError, RuntimeError) as error: print(error)"
PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
(TVM_VERSION,) = (
    each.partition("==")[2] for each in PROJECT["dependencies"] if each.startswith("apache-tvm==")
)


@pytest.mark.full
def test_eight_processes_on_an_empty_store(python, store):
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda _: python(CALL, TVM_REDUCE_CACHE=store), range(8)))
    assert results == [RIGHT] * 8
    assert not processes_using(store)
    assert {stat.S_IMODE(each.stat().st_mode) for each in (store, *store.iterdir())} == {0o700}


def test_a_damaged_library_is_rebuilt(python, store):
    python(CALL, TVM_REDUCE_CACHE=store)
    kernel = next(store.rglob("var*.so"))
    for damaged in (kernel.read_bytes()[:5000], b""):
        kernel.write_bytes(damaged)
        assert python(CALL, TVM_REDUCE_CACHE=store) == RIGHT


def test_without_a_compiler_the_error_says_what_to_install(python, store):
    assert "apt install gcc" in python(FAILING, TVM_REDUCE_CACHE=store, PATH="")


def test_a_store_that_cannot_be_written_names_the_variable(python):
    assert "TVM_REDUCE_CACHE" in python(FAILING, TVM_REDUCE_CACHE="/sys/kernel/store")
    assert "TVM_REDUCE_CACHE" in command("/sys/kernel/store", "tune", status=1)


def test_the_default_store_is_in_the_user_s_cache_folder(python, tmp_path):
    for caches, root in [("", ".cache"), (tmp_path / "caches", "caches")]:
        python(FAILING, TVM_REDUCE_CACHE="", HOME=tmp_path, XDG_CACHE_HOME=caches, PATH="")
        assert (tmp_path / root / "tvm_reduce").is_dir()


def test_a_folder_that_others_can_write_is_refused(python, store):
    python(CALL, TVM_REDUCE_CACHE=store)
    next(store.glob("libraries-*")).chmod(0o777)
    assert "other users can write" in python(FAILING, TVM_REDUCE_CACHE=store)


@pytest.mark.parametrize(("name", "mode"), [("", 0o777), ("", 0o1777), ("tuning", 0o757)])
def test_a_root_or_tuning_folder_that_anyone_can_write_is_refused(python, store, name, mode):
    store.mkdir(mode=0o700)
    (store / name).mkdir(exist_ok=True)
    (store / name).chmod(mode)
    error = python(FAILING, TVM_REDUCE_CACHE=store, PATH="")
    assert "other users can write" in error and "chmod" in error and "TVM_REDUCE_CACHE" in error
    assert not list(store.glob("libraries-*"))


def test_a_root_may_be_writable_by_the_user_s_own_group(python, store):
    user = pwd.getpwuid(os.geteuid())
    group = grp.getgrgid(user.pw_gid)
    if group.gr_name != user.pw_name or group.gr_mem:
        pytest.skip("this user has no private group")
    store.mkdir()
    store.chmod(0o775)
    assert "needs a C compiler" in python(FAILING, TVM_REDUCE_CACHE=store, PATH="")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
@pytest.mark.parametrize(
    ("owner", "group", "cause"), [(0, 5678, "other users can write"), (1234, 0, "another user")]
)
def test_a_root_of_another_user_or_group_is_refused(python, store, owner, group, cause):
    store.mkdir()
    store.chmod(0o770)
    os.chown(store, owner, group)
    assert cause in python(FAILING, TVM_REDUCE_CACHE=store, PATH="")


def test_a_full_disk_loses_nothing(python, store):
    """A limit on file sizes makes writes fail halfway, as a full disk does."""
    code = f"""
import resource
from tvm_reduce.cpu import host
from tvm_reduce.store import records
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


@pytest.mark.sampled(3)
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


@pytest.fixture
def package(tmp_path):
    """A copy of the package, which the `python` fixture imports in place of the real one."""
    return shutil.copytree(Path(tr.__file__).parent, tmp_path / "tvm_reduce")


def replace_in(package, old, new):
    (path,) = (each for each in package.rglob("*.py") if old in each.read_text())
    path.write_text(path.read_text().replace(old, new))


@pytest.fixture
def name_sought(python, store):
    """The file name of the first library that a call looks for. Without `cc`, none is built."""
    code = """
        import os, sys
        def note(event, arguments):
            if event == "open" and str(arguments[0]).startswith(os.environ["TVM_REDUCE_CACHE"]):
                print(os.path.basename(arguments[0]))
        sys.addaudithook(note)
        x = np.ones((3, 1000), "float32")
        try: {}
        except RuntimeError: pass
    """

    def run(call="tr.var(x, 1)"):
        # Cached bytecode would hide an edit that keeps a file's size, within the same second.
        variables = {"TVM_REDUCE_CACHE": store, "PATH": "", "PYTHONDONTWRITEBYTECODE": 1}
        names = python(code.format(call), **variables).split()
        return next(name for name in names if name.endswith(".so"))

    return run


def test_a_name_depends_on_the_sources_that_shape_the_code(package, name_sought):
    names = [name_sought()]
    assert name_sought() == names[0]
    for source in (
        "expr/program.py",
        "ops/stages.py",
        "kernel.py",
        "codegen/nest.py",
        "schedules/rows.py",
    ):
        (package / source).write_text((package / source).read_text() + "\n")
        names.append(name_sought())
    assert len(set(names)) == len(names)


def test_a_name_depends_on_the_order_of_arguments(package, name_sought):
    call = "tr.affine_channel(x, x[0], x[0])"
    before = name_sought(call)
    start = "def affine_channel(x: Element, "
    replace_in(
        package,
        start + "scale: PerOutput, bias: PerOutput",
        start + "bias: PerOutput, scale: PerOutput",
    )
    assert name_sought(call) != before


def test_a_name_depends_on_the_order_of_results(package, name_sought):
    """One result is computed from the other, so the steps are the same in either order."""
    original = "return state.mean(), state.variance(correction)"
    doubled_last = "return state.mean(), state.mean() * 2"
    replace_in(package, original, doubled_last)
    before = name_sought("tr.mean_var(x, 1)")
    replace_in(package, doubled_last, "return state.mean() * 2, state.mean()")
    assert name_sought("tr.mean_var(x, 1)") != before


def test_a_name_depends_on_the_pinned_tvm_and_no_other_builds(package, name_sought, python, store):
    before = name_sought()
    replace_in(package, f'"{TVM_VERSION}"', '"0.1"')
    assert name_sought() != before
    assert f"apache-tvm==0.1, but {TVM_VERSION}" in python(FAILING, TVM_REDUCE_CACHE=store)


def test_an_upgrade_under_a_running_program_stores_nothing(package, python, store):
    code = f"""
import os
path, os.environ["PATH"] = os.environ["PATH"], ""
{FAILING}
os.environ["PATH"] = path
with open("tvm_reduce/kernel.py", "a") as source: print(file=source)
{FAILING}"""
    assert "restart Python" in python(code, TVM_REDUCE_CACHE=store)
    assert not list(store.rglob("*.so"))


@pytest.mark.parametrize("damaged", [False, True])
def test_a_library_that_another_process_stored_first_is_not_replaced(python, store, damaged):
    """The other process finishes as this one starts its worker."""
    code = f"""
import os, sys
def overtake(event, arguments):
    if event == "subprocess.Popen" and os.path.exists("finished"):
        os.replace("finished", os.environ["LIBRARY"])
sys.addaudithook(overtake)
{CALL}"""
    python(CALL, TVM_REDUCE_CACHE=store)
    library = next(store.rglob("var*.so"))
    with library.open("rb") as in_use:
        library.rename(store.parent / "finished")
        if damaged:
            library.write_bytes(b"")
        assert python(code, TVM_REDUCE_CACHE=store, LIBRARY=library) == RIGHT
        assert os.path.samestat(library.stat(), os.fstat(in_use.fileno()))
