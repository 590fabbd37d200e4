"""Cross-built libraries, and the package itself, under qemu-aarch64. See scripts/arm."""

import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from commands import CALL as CALL_ON_HOST, RIGHT, command, run_with_library

import tvm_reduce as tr
from tvm_reduce.store.bundle import BundleError

ROOT = Path(__file__).parents[1]
PYTHON = ROOT / "build/arm/python"
IS_FULL = bool(os.environ.get("TVM_REDUCE_TEST_ALL_OF_ARM"))
pytestmark = [
    pytest.mark.xdist_group("arm"),
    pytest.mark.skipif(not PYTHON.exists(), reason="run scripts/arm_setup"),
]
run = partial(run_with_library, python=[PYTHON])
OPS = () if IS_FULL else ("var",)
THE_TABLE = f"""
import exported, hashlib
exported.install(path)
from shapes import LAYOUTS
from table import TABLE, check, sample
from views import fenced
small = [((rows, n), axis) for rows in (1, 37) for n in (2, 3, 7, 13, 14, 65) for axis in (0, 1)]
for name in {OPS} or TABLE:
    for number, (shape, axis) in enumerate([*list(LAYOUTS.values())[:-1], *small]):
        x = fenced(sample(shape, name=name, offset=1), at_end=number % 4)
        if is_checked:
            check(name, x, axis)
        if not (name.startswith("nanarg") and np.isnan(x).all(axis).any()):
            bits = b"".join(np.asarray(each).tobytes() for each in TABLE[name].results(x, axis))
            print(name, shape, hashlib.sha256(bits).hexdigest())
"""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("arm")
    options = ("--target=neoverse-n1", "--dtype=float32", *(f"--op={op}" for op in OPS))
    command(
        os.environ["TVM_REDUCE_CACHE"], "build", *options, "--output", folder, "--wheel", folder
    )
    return folder


def test_it_passes_the_table_beside_unreadable_pages_with_equal_bits_on_any_threads(built):
    first, *others = (
        run(
            f"is_checked = {threads == 1}" + THE_TABLE,
            built / "neoverse-n1.so",
            TVM_REDUCE_NUM_THREADS=str(threads),
        )
        for threads in (1, 2, 3)
    )
    assert others == [first, first] and len(first.splitlines()) > 30


CALL = """
import tvm_ffi
x, out = np.float32([1e-20, -1e-20]), np.empty((), "float32")
var = tvm_ffi.load_module(path)["var"]
"""


def test_flush_to_zero_is_neither_obeyed_nor_changed(built):
    code = """
import ctypes
libm = ctypes.CDLL("libm.so.6")
flushing, after = (ctypes.c_uint * 2)(1 << 24), (ctypes.c_uint * 2)()
libm.fesetenv(flushing)
var(x, None, 0, out)
libm.fegetenv(after)
print(out.view("int32"), after[0] == flushing[0])
"""
    assert run(CALL + code, built / "neoverse-n1.so") == "71362 True"  # 1e-40


def test_other_cpus_refuse_it(built):
    with pytest.raises(BundleError, match="neoverse-n1 needs an aarch64 CPU"):
        tr.load(built)
    with pytest.raises(AssertionError, match="needs asimddp, which this CPU lacks"):
        run(CALL + "var(x, None, 0, out)", built / "neoverse-n1.so", ARM_CPU="cortex-a53")
    assert list(built.glob("*-linux_aarch64.whl"))


def test_a_cross_compiler_in_cc_is_not_used_for_the_host(python, store):
    assert python(CALL_ON_HOST, TVM_REDUCE_CACHE=store, CC="aarch64-linux-gnu-gcc") == RIGHT


def test_without_the_cross_compiler_the_error_names_its_package(store):
    said = command(store, "build", "--target=aarch64", "--op=sum", status=1, PATH="")
    assert "apt install gcc-aarch64-linux-gnu" in said


@pytest.mark.skipif(not IS_FULL, reason="takes ten minutes; run scripts/arm --full")
def test_the_package_installs_builds_and_tunes(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, True, shutil.ignore_patterns(".*", "build", "*.so"))
    headers = PYTHON.parent / "root/usr/include"
    environment = os.environ | {
        "CC": "aarch64-linux-gnu-gcc",
        "CPPFLAGS": f"-I{next(headers.glob('python3*'))} -idirafter {headers}",
        "TVM_REDUCE_CACHE": str(tmp_path / "store"),
    }
    output = partial(subprocess.check_output, cwd=tmp_path, env=environment, text=True)
    pip = (sys.executable, "-m", "pip", "--python", PYTHON, "install", "--no-compile")
    output([*pip, "--quiet", "--target", site, source, "xgboost-cpu"])
    environment["PYTHONPATH"] = str(site)
    code = """
import numpy as np, tvm_reduce as tr
for dtype in ("float32", "float64", "float16", "uint8"):
    print(tr.var((np.arange(3003) % 7).astype(dtype).reshape(3, 1001), 1)[0])
"""
    assert output([PYTHON, "-c", code]).split() == ["4.0"] * 4
    tuned = output([PYTHON, "-m", "tvm_reduce", "tune", "--minutes=3", "--op=sum"])
    assert "tasks beat their defaults" in tuned
    assert output([PYTHON, "-c", code]).split() == ["4.0"] * 4
