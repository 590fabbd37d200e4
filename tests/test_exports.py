"""An exported library, called through TVM's runtime without the package."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from commands import command, run_with_library as run

from tvm_reduce.ops.declare import FUNCTIONS

TESTS = Path(__file__).parent
pytestmark = pytest.mark.xdist_group("exports")


@pytest.fixture(scope="module")
def functions(pytestconfig):
    usual = ["sum", "mean", "max", "var", "softmax"]
    return list(FUNCTIONS) if pytestconfig.getoption("full") else usual


@pytest.fixture(scope="module")
def library(tmp_path_factory, functions):
    """In float32, for this CPU."""
    folder, ops = tmp_path_factory.mktemp("exported"), (f"--op={name}" for name in functions)
    command(os.environ["TVM_REDUCE_CACHE"], "build", *ops, "--dtype=float32", "--output", folder)
    (path,) = folder.glob("*.so")
    return path


LOAD = "import tvm\nlibrary = tvm.runtime.load_module(path)\n"
THE_TABLE = """
import hashlib
from shapes import LAYOUTS
from table import TABLE, check, sample
others = [((70, 7), 1), ((3000, 3000), 1)]
for name in names or TABLE:
    for shape, axis in [*list(LAYOUTS.values())[:-1], *others[: 1 + (name in ("var", "softmax"))]]:
        x = sample(shape, name=name, offset=1)
        for view in (x, x[..., ::-2].T)[: 1 + (x.size < 50_000)]:
            check(name, view, axis)
            results = TABLE[name].results(view, axis)
            bits = b"".join(np.asarray(each).tobytes() for each in results)
            print(name, view.shape, hashlib.sha256(bits).hexdigest())
"""


def test_the_exports_pass_the_table_with_the_bits_of_the_python_api(library, functions):
    code = f"names = {[] if functions == list(FUNCTIONS) else functions}" + THE_TABLE
    exported = run("import exported\nexported.install(path)\n" + code, library)
    assert exported.splitlines() == run(code, library, without_package=False).splitlines()
    assert len(exported.splitlines()) > 25 * len(functions)


def test_only_the_functions_are_exported_and_no_python_is_needed(library, functions):
    symbols = subprocess.check_output(["nm", "-D", library], text=True)
    assert set(re.findall(r" T __tvm_ffi_(\w+)", symbols)) == set(functions)
    assert not re.search(r" _?Py|TVMBackend", symbols)


def test_results_may_keep_their_axes_be_wider_or_overlap(library):
    code = """
x = np.arange(6, dtype="float32").reshape(2, 3)
kept, narrow, nothing = np.empty((2, 1), "float32"), np.empty((), "float16"), np.empty(3, "float32")
library["sum"](x, (1,), kept), library["sum"](x, None, narrow), library["mean"](x[:0], 0, nothing)
library["sum"](x, tvm.runtime.ShapeTuple([0]), x[1])
print(kept.tolist(), narrow, nothing, x[1])
"""
    assert run(LOAD + code, library) == "[[3.0], [12.0]] 15.0 [nan nan nan] [3. 5. 7.]"


BAD_CALLS = {
    "var(x.astype('f8'), 1, 0, out)": "TypeError: this library was not built for this call",
    "var(x.astype('c8'), 1, 0, out)": "TypeError: x must have a dtype of real floats",
    "var(x, 1, 0, out.view('i4'))": "TypeError: out has dtype int32",
    "var(x, 0, 0, out)": "ValueError: out must have shape (4,), not (3,)",
    "var(x, 2, 0, out)": "ValueError: axis 2 is out of bounds",
    "var(x, (1, -1), 0, out)": "ValueError: repeated axis",
    "var(x, 1.0, 0, out)": "TypeError: axis must hold only ints",
    "var(x, 1, out)": "TypeError: the arguments must be those of var(x, axis, correction, out)",
    "var(x, 1, 'one', out)": "TypeError: correction must be a real number",
    "var(x, 1, 0, None)": "TypeError: out must be a tensor",
    "var(None, 1, 0, out)": "TypeError: x must be a tensor",
    "var(elsewhere, 1, 0, out)": "ValueError: x is not in CPU memory",
    "max(x[:, :0], 1, out)": "ValueError: x has no elements",
    "vector_norm(x, float('nan'), 1, out)": "ValueError: ord has a value that means nothing",
    "rms_norm(out, None, 0, -1.0, out)": "ValueError: eps is NaN, or out of range",
    "rms_norm(out, x[0], 0, 0.0, out)": "ValueError: weight must have shape (3,)",
    "cross_entropy(x, np.arange(2, 5), 1, -100, 'none', out)": "IndexError: target 4 is out",
    "cross_entropy(x, np.arange(3), 1, -100, 'the largest', out)": "ValueError: reduction has",
}


def test_a_bad_call_is_an_error_and_writes_nothing(library, functions):
    calls = {call: error for call, error in BAD_CALLS.items() if call.split("(")[0] in functions}
    code = f"""
import ctypes, tvm_ffi
x, out = np.ones((3, 4), "float32"), np.full(3, 7, "float32")
capsule, pointer = x.__dlpack__(), ctypes.pythonapi.PyCapsule_GetPointer
pointer.restype, pointer.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]
ctypes.c_int32.from_address(pointer(capsule, b"dltensor") + 8).value = 2  # As if on a GPU.
elsewhere = tvm_ffi.from_dlpack(capsule)  # Unlike tvm.runtime, it takes any alignment.
for call in {list(calls)}:
    name, _, arguments = call.partition("(")
    try: library[name](*eval("(" + arguments))
    except Exception as error: print(type(error).__name__ + ":", error)
assert out.tolist() == [7, 7, 7]
"""
    for found, expected in zip(run(LOAD + code, library).splitlines(), calls.values(), strict=True):
        assert found.startswith(expected)


FAILING = """
try: library["var"](np.ones(9, "float32"), 0, 0, np.empty((), "float32"))
except RuntimeError as error: print(error)
"""


@pytest.mark.parametrize("damage", ["cut short", "a flipped bit"])
def test_a_damaged_library_says_so(library, tmp_path, damage):
    content = bytearray(library.read_bytes())
    content[len(content) // 2] ^= 4
    (tmp_path / "own.so").write_bytes(
        content[: len(content) // 2] if damage == "cut short" else content
    )
    assert "this library is damaged" in run(LOAD + FAILING, tmp_path / "own.so")


def test_it_is_a_good_guest(library):
    code = """
import os
x, out = np.ones((2000, 1000), "float32"), np.empty((), "float32")
def works(): return library["sum"](x, None, out) or out == x.size
threads, affinity = len(os.listdir("/proc/self/task")), os.sched_getaffinity(0)
assert works() and os.sched_getaffinity(0) == affinity
print(len(os.listdir("/proc/self/task")) - threads)
if not (child := os.fork()):
    os._exit(int(not works()))
print(os.waitpid(child, 0)[1], works())
"""
    assert run(LOAD + code, library, TVM_REDUCE_NUM_THREADS="3") == "2\n0 True"
    assert run(LOAD + code, library, TVM_REDUCE_NUM_THREADS="3", OMP_PROC_BIND="true")


def test_the_c_example_runs_as_the_page_says(library, tmp_path):
    docs = TESTS.parent / "docs"
    (script,) = (
        each
        for each in re.findall("```sh\n(.*?)```", (docs / "deployment.md").read_text(), re.DOTALL)
        if "example.c" in each
    )
    shutil.copy(docs / "example.c", tmp_path)
    (tmp_path / "bundle").symlink_to(library.parent)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    output = subprocess.check_output(
        ["sh", "-ec", script], cwd=tmp_path, env={"PATH": path}, text=True
    )
    assert sorted(output.splitlines()) == [
        f"variance {n * n}, probability 0.003333" for n in range(4)
    ]
    assert (
        "python"
        not in subprocess.check_output(["readelf", "-d", tmp_path / "example"], text=True)
        .partition("PATH")[0]
        .lower()
    )
