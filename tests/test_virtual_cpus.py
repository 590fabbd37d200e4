"""Older and virtual x86 CPUs, under qemu. scripts/arm_setup installs it."""

import os
import shutil
import sys

import pytest
from commands import command, run_with_library

from tvm_reduce.cpu import X86, host

pytestmark = pytest.mark.skipif(
    not shutil.which("qemu-x86_64") or host().architecture is not X86, reason="needs qemu"
)
VIRTUAL = (
    "qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt,+xsave,+avx,+avx2,+fma,+f16c,+bmi1,+bmi2,+movbe,+abm"
)
CORE_KERNELS = """
import ml_dtypes
from table import check, sample
from tvm_reduce.cpu import host
for name in ("norm 2", "var", "log_softmax", "batch_norm_stats", "affine_channel"):
    check(name, sample((9, 301)), 1)
check("var", sample((9, 301), "bfloat16"), 1)
print(host().level)
"""


def emulated(cpu):
    return "qemu-x86_64", "-cpu", cpu, sys.executable


@pytest.mark.parametrize(
    ("cpu", "level"),
    [
        ("Nehalem", "x86-64-v2"),
        ("Haswell", "x86-64-v3"),
        (VIRTUAL, "x86-64-v3"),
    ],
)
def test_the_right_target_is_chosen_and_the_core_kernels_are_right(cpu, level):
    """The worker is not emulated, so LLVM names a newer CPU than the one that runs the code."""
    assert run_with_library(CORE_KERNELS, "", False, emulated(cpu)) == level


def test_a_library_for_a_newer_cpu_is_refused(tmp_path):
    options = ("--op=max", "--dtype=uint8", "--target=x86-64-v3", "--output", tmp_path)
    command(os.environ["TVM_REDUCE_CACHE"], "build", *options)
    code = """
        sys.modules["torch"] = None
        import os, tvm_ffi, tvm_reduce as tr
        x, out = np.arange(9, dtype="uint8"), np.empty((), "uint8")
        for use in (tr.load, lambda _: tvm_ffi.load_module(path)["max"](x, None, out)):
            try:
                use(os.path.dirname(path))
            except RuntimeError as error:
                print(error)
    """
    found = run_with_library(code, tmp_path / "x86-64-v3.so", False, emulated("Nehalem"))
    by_package, by_itself = found.splitlines()
    assert "x86-64-v3 needs abm, avx, avx2" in by_package
    assert by_itself == "this library was built for x86-64-v3, and needs abm, which this CPU lacks"
